"""Replacement of a pattern's objects with a modifier."""

from collections.abc import Iterable

import bpy
import numpy as np
from bpy.types import Collection, Context, Object
from mathutils import Matrix

from progrip_core.errors import ProgripError

from ..bpy_utils import datablocks, transforms
from ..bpy_utils.accessors import get_mesh
from ..instancing.pattern_nodes import add_pattern_modifier
from ..storage import pattern_records, queries, schema
from .pattern_edits import collect_members, remove_members, validate_members
from .patterns import PatternState


def make_procedural(context: Context, result: Collection, state: PatternState, pattern_index: int) -> Object:
    """Keep the first object of each part in a pattern, and generate the others with a modifier on a new object.

    The rows and rings that are nested with the pattern become inputs too, with all of their parts.

    Returns:
        The object that has the modifier.

    Raises:
        ProgripError: An object cannot be deleted without loss. The scene is unchanged.
    """
    members = _find_dependent_members(state, pattern_index)
    prototypes = {obj: tuple(state.indices[obj]) for obj in members if not any(state.indices[obj].values())}
    _validate_members_are_reproduced(state, members, prototypes)
    patterns = {index: state.patterns[index] for nesting in prototypes.values() for index in nesting}
    member_state = PatternState(patterns, {obj: state.indices[obj] for obj in members})
    candidates = (member for index in patterns for member in collect_members(result, member_state, index))
    removed = list(dict.fromkeys(member.obj for member in candidates if member.index))
    validate_members(members, removed)

    first = max(prototypes, key=lambda obj: obj.dimensions.length)
    name = f"{datablocks.get_base_name(get_mesh(first))} pattern"
    host = bpy.data.objects.new(name, bpy.data.meshes.new(name))
    host[schema.PROPERTY_NAME] = {}
    datablocks.copy_display_settings(first, host)
    for collection in first.users_collection:
        collection.objects.link(host)
    if parent := _find_common_ancestor(members):
        host.parent = parent
        host.matrix_parent_inverse = Matrix(np.linalg.pinv(transforms.get_world_matrix(parent)).tolist())
    add_pattern_modifier(host, patterns, prototypes)
    remove_members(context, removed, first)
    for obj in prototypes:
        pattern_records.write_membership(obj, None)
    return host


def _validate_members_are_reproduced(state: PatternState, members: list[Object], prototypes: Iterable[Object]) -> None:
    """Raise ProgripError for a member whose part is not among the first objects of its patterns."""
    keys = {obj: (queries.get_part_index_and_frame(get_mesh(obj))[0], tuple(state.indices[obj])) for obj in members}
    reproduced_keys = {keys[obj] for obj in prototypes}
    for obj, key in keys.items():
        if key not in reproduced_keys:
            raise ProgripError(f'"{obj.name}" is not linked to the first copy of its pattern. Press Find Patterns')


def _find_dependent_members(state: PatternState, pattern_index: int) -> list[Object]:
    """Return the members of a pattern, and of every row or ring that shares a member with it, transitively."""
    nestings = {tuple(indices) for indices in state.indices.values()}
    selected = [pattern_index]
    for index in selected:
        nested = {other for nesting in nestings if index in nesting for other in nesting}
        selected += [other for other in nested if other not in selected and state.patterns[other].kind != "mirror"]
    return [obj for obj, indices in state.indices.items() if not indices.keys().isdisjoint(selected)]


def _find_common_ancestor(members: list[Object]) -> Object | None:
    ancestor = members[0].parent
    while ancestor and not set(members) <= set(ancestor.children_recursive):
        ancestor = ancestor.parent
    return ancestor
