"""Moving, adding and removing the objects of a pattern when its parameters change."""

import math
from collections import Counter
from dataclasses import dataclass, replace

import numpy as np
from bpy.types import Collection, Context, Object

from progrip_core.errors import ProgripError
from progrip_core.geometry.arrays import FloatArray
from progrip_core.program import Pattern

from ..bpy_utils import transforms
from ..bpy_utils.accessors import get_view_layer
from ..bpy_utils.parenting import group_children_by_parent
from ..storage import queries, schema
from . import objects
from .patterns import PatternState, write_pattern_state

MAX_NEW_OBJECT_COUNT = 20_000  # Blender takes time quadratic in their number to name them.


@dataclass(frozen=True, eq=False)
class PatternMember:
    """An object at one index of a pattern."""

    obj: Object
    index: int
    outer_matrix: FloatArray  # (4, 4) by which the enclosing patterns move this occurrence of the pattern.
    world_matrix: FloatArray  # (4, 4)


def apply_pattern(
    context: Context, result: Collection, state: PatternState, pattern_index: int, changed: Pattern
) -> None:
    """Make the members of a pattern follow `changed`. Each keeps its own deviation from the pattern.

    Raises:
        ProgripError: An object cannot be moved or deleted without loss. The scene is unchanged.
    """
    pattern = state.patterns[pattern_index]
    members = collect_members(result, state, pattern_index)
    kept = [member for member in members if member.index < changed.count]
    removed = [member.obj for member in members if member.index >= changed.count]
    member_counts = Counter(member.index for member in members)
    # New indices repeat the complete ones in turn, so that differences in appearance keep alternating.
    template_indices = sorted(index for index, count in member_counts.items() if count == max(member_counts.values()))
    new_object_count = (changed.count - pattern.count) * member_counts[template_indices[0]]
    if new_object_count > MAX_NEW_OBJECT_COUNT:
        raise ProgripError(f"A count of {changed.count:,} adds {new_object_count:,} objects. Use Make Procedural")
    if not kept:
        raise ProgripError(f"The first {changed.count} copies of this pattern were deleted. Press Find Patterns")
    validate_members([member.obj for member in members], removed)

    inverse_steps = pattern.compute_matrices(-np.arange(pattern.count))
    steps = changed.compute_matrices(np.arange(changed.count))

    def compute_world_matrix(member: PatternMember, index: int) -> FloatArray:
        motion = member.outer_matrix @ steps[index] @ inverse_steps[member.index] @ np.linalg.inv(member.outer_matrix)
        return motion @ member.world_matrix

    world_matrices = {member.obj: compute_world_matrix(member, member.index) for member in kept}
    additions = []
    for index in range(pattern.count, changed.count):
        template_index = template_indices[index % len(template_indices)]
        templates = [member for member in members if member.index == template_index]
        additions.append((index, {member.obj: compute_world_matrix(member, index) for member in templates}))
    bases = _compute_bases(world_matrices)
    added_bases = [_compute_bases(matrices, world_matrices) for _, matrices in additions]

    indices = dict(state.indices)
    for obj in removed:
        indices.pop(obj, None)
    for (index, _), template_bases in zip(additions, added_bases, strict=True):
        duplicates = {template: _duplicate_object(template) for template in template_bases}
        for template, duplicate in duplicates.items():
            if template.parent in duplicates:
                _replace_parent(duplicate, duplicates[template.parent])
            _set_basis(duplicate, template_bases[template])
            if template in state.indices:
                indices[duplicate] = state.indices[template] | {pattern_index: index}
    for obj, basis in bases.items():
        _set_basis(obj, basis)
    remove_members(context, removed, kept[0].obj)
    write_pattern_state(context, result, PatternState(state.patterns | {pattern_index: changed}, indices))


def collect_members(result: Collection, state: PatternState, pattern_index: int) -> list[PatternMember]:
    """Return the objects of a pattern, and each empty of an assembly whose children are all at one of its indices."""
    members = {}
    for obj in state.get_members(pattern_index):
        outer_matrix = np.eye(4)
        for outer_index, position in state.indices[obj].items():
            if outer_index == pattern_index:
                members[obj] = PatternMember(obj, position, outer_matrix, transforms.get_world_matrix(obj))
                break
            outer_matrix = outer_matrix @ state.patterns[outer_index].compute_matrices(np.array([position]))[0]

    children_by_parent = group_children_by_parent()
    proxies = {entry.get("stand_in") for entry in schema.get_source_entries(result)}
    queue = list(members.values())
    for member in queue:
        parent = member.obj.parent
        if not parent or parent in members or parent in proxies:
            continue
        is_assembly = parent.type == "EMPTY" and schema.has_record(parent)
        siblings = (members.get(child) for child in children_by_parent[parent])
        if is_assembly and all(sibling and _is_same_position(sibling, member) for sibling in siblings):
            members[parent] = replace(member, obj=parent, world_matrix=transforms.get_world_matrix(parent))
            queue.append(members[parent])
    return queue


def validate_members(members: list[Object], removed: list[Object]) -> None:
    """Raise ProgripError unless `members` can be moved, and those in `removed` can be deleted."""
    for obj in members:
        if objects.is_animated(obj) or obj.parent_type != "OBJECT":
            raise ProgripError(f'"{obj.name}" is animated or constrained, so its pattern cannot change')
    if removed:
        objects.validate_unreferenced(removed)


def remove_members(context: Context, removed: list[Object], new_parent: Object) -> None:
    """Delete objects. Their other children move to `new_parent`, and stay where they are."""
    if removed:
        get_view_layer(context).update()
        objects.remove_objects(removed, new_parent)


def _is_same_position(first: PatternMember, second: PatternMember) -> bool:
    return first.index == second.index and np.array_equal(first.outer_matrix, second.outer_matrix)


def _compute_bases(
    world_matrices: dict[Object, FloatArray], moved_parents: dict[Object, FloatArray] | None = None
) -> dict[Object, FloatArray]:
    """Return the `matrix_basis` that gives each object its world matrix, once its parent has been moved too."""
    bases = {}
    for obj, world_matrix in world_matrices.items():
        bases[obj] = world_matrix
        if parent := obj.parent:
            parent_matrix = world_matrices.get(parent, (moved_parents or {}).get(parent))
            parent_matrix = transforms.get_world_matrix(parent) if parent_matrix is None else parent_matrix
            bases[obj] = np.linalg.pinv(parent_matrix @ np.array(obj.matrix_parent_inverse)) @ world_matrix
        if not transforms.compute_mean_scale(bases[obj]) or transforms.has_shear(bases[obj]):
            raise ProgripError(f'"{obj.name}" or its parent is scaled unevenly or to zero. Apply that scale first')
    return bases


def _set_basis(obj: Object, basis: FloatArray) -> None:
    transforms.clear_delta_transforms(obj)
    transforms.set_matrix_basis(obj, basis)


def _replace_parent(obj: Object, parent: Object) -> None:
    parent_inverse = obj.matrix_parent_inverse.copy()
    obj.parent = parent
    obj.matrix_parent_inverse = parent_inverse


def _duplicate_object(template: Object) -> Object:
    """Create a linked duplicate. It replaces no faces of the source."""
    duplicate = template.copy()
    for collection in template.users_collection:
        collection.objects.link(duplicate)
    if schema.read_instance_record(duplicate):
        no_faces = queries.UNKNOWN_INSTANCE_RECORD.faces
        objects.update_instance_record(duplicate, faces=no_faces, error=math.nan, digest="")
    return duplicate
