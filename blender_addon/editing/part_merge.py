"""Merging parts wherever their instances meet as the selected ones do."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from bpy.types import Collection, Context, Object

from progrip_core.errors import ProgripError
from progrip_core.geometry.arrays import FloatArray
from progrip_core.geometry.transforms import inverse_transform_points, transform_points

from ..bpy_utils import datablocks, transforms
from ..bpy_utils.accessors import get_mesh, get_view_layer
from ..progress import ProgressGenerator
from ..storage import pins, queries, schema
from . import linking, merge, objects, ownership


@dataclass(frozen=True)
class PartMergeConfig:
    """Thresholds for finding the groups of objects that resemble the selected one."""

    max_distance_change: float = 0.1  # Between the centers of two members, as a fraction of the larger one's size.
    distance_tie: float = 0.01  # Changes of that distance which differ by less are equally good.
    max_size_change: float = 0.15  # Of an unlinked object that stands in for a member, as a fraction of its size.
    contact_margin: float = 0.01  # Of the model's size. Boxes this close touch.


DEFAULT_CONFIG = PartMergeConfig()


class _Box(NamedTuple):
    """An object's bounding box, in its own axes."""

    world_matrix: FloatArray  # (4, 4)
    corners: FloatArray  # (8, 3) in the object's coordinates
    center: FloatArray  # (3,) in world space
    extents: FloatArray  # (3,) ascending, in world units


def merge_parts(
    context: Context, result: Collection, selected: list[Object], config: PartMergeConfig = DEFAULT_CONFIG
) -> ProgressGenerator[list[Object]]:
    """Merge `selected` into one object, do likewise at the other instances, and link the merged objects that match.

    Returns:
        The merged objects, first that of `selected`. They take the name of its first object's part.
    """
    if len(selected) < 2:
        raise ProgripError("Select one copy of each part to merge, where they meet")
    groups = _find_groups(result, selected, config)
    members = [obj for group in groups for obj in group]
    if any(len({merge.find_motion_root(obj) for obj in group}) > 1 for group in groups):
        raise ProgripError(
            "Some of these are animated or constrained apart from the others, and one mesh cannot do that"
        )
    objects.validate_rebuild(result, members)
    objects.validate_unreferenced(members)

    name = datablocks.get_base_name(get_mesh(selected[0]))
    slack = 2 * float(np.fmax.reduce([0.0, *(queries.get_instance_record(obj).error for obj in members)]))
    is_edited = bool(ownership.find_edited(result, members))
    member_matrices = [[transforms.get_world_matrix(obj) for obj in group[: len(selected)]] for group in groups]
    merged = yield from merge.merge_groups(context, result, groups, [name] * len(groups))

    get_view_layer(context).update()
    frames = {
        obj: list(np.linalg.inv(transforms.get_world_matrix(obj)) @ matrices)
        for obj, matrices in zip(merged, member_matrices, strict=True)
    }
    yield from linking.link_matching_instances(context, result, frames, slack)
    pins.pin_instances(result, merged)
    instance_by_mesh = {get_mesh(obj): obj for obj in merged}
    for mesh_data in instance_by_mesh:
        mesh_data.name = f"ProGRIP {mesh_data.session_uid}"  # Frees the name for the first of them.
        if is_edited:
            schema.mark_mesh_edited(mesh_data)
    for obj in instance_by_mesh.values():
        ownership.give_unique_name(result, obj, name)
    return merged


def _find_groups(result: Collection, selected: list[Object], config: PartMergeConfig) -> list[list[Object]]:
    """Return `selected` and each group like it, in corresponding order, followed by other instances that touch."""
    instances_by_mesh = queries.group_instances_by_mesh(result)
    boxes = {obj: _read_box(obj) for instances in instances_by_mesh.values() for obj in instances}
    unlinked = [instances[0] for instances in instances_by_mesh.values() if len(instances) == 1]
    anchor, *partners = sorted(selected, key=lambda obj: -len(instances_by_mesh[get_mesh(obj)]))
    groups = [[anchor, *partners]]
    used = set(selected)

    def find_partner(instance: Object, example: Object, taken: list[Object]) -> Object | None:
        """Return the free object that lies to `instance` as `example` lies to the anchor."""
        box = boxes[example]
        size_limit = config.max_size_change * box.extents[-1]
        look_alikes = [obj for obj in unlinked if np.abs(boxes[obj].extents - box.extents).max() < size_limit]
        expected = transform_points(
            boxes[instance].world_matrix, inverse_transform_points(boxes[anchor].world_matrix, box.center[None])
        )[0]
        # The pose of a symmetric part is ambiguous, so the distance decides, and the position only breaks ties.
        distance = np.linalg.norm(expected - boxes[instance].center)
        size = max(box.extents[-1], boxes[anchor].extents[-1])
        changes = {
            obj: abs(np.linalg.norm(boxes[obj].center - boxes[instance].center) - distance) / size
            for obj in (*instances_by_mesh[get_mesh(example)], *look_alikes)
            if obj not in taken
        }
        max_change = min(config.max_distance_change, min(changes.values(), default=0) + config.distance_tie)
        candidates = [obj for obj, change in changes.items() if change <= max_change and obj not in used]
        return min(candidates, key=lambda obj: np.linalg.norm(boxes[obj].center - expected), default=None)

    for instance in instances_by_mesh[get_mesh(anchor)]:
        group = [instance]
        for example in partners if instance not in used else ():
            if partner := find_partner(instance, example, group):
                group.append(partner)
        if len(group) == len(selected):
            groups.append(group)
            used.update(group)

    margin = config.contact_margin * schema.get_result_record(result)["size"]
    hosts = {obj: group for group in groups for obj in group}
    for mesh_data in dict.fromkeys(map(get_mesh, selected)):
        for obj in (each for each in instances_by_mesh[mesh_data] if each not in used):
            touched = [
                host for host in hosts if host.data != mesh_data and _do_boxes_touch(boxes[obj], boxes[host], margin)
            ]
            if touched:
                distances = [np.linalg.norm(boxes[host].center - boxes[obj].center) for host in touched]
                hosts[touched[np.argmin(distances)]].append(obj)
    return groups


def _read_box(obj: Object) -> _Box:
    world_matrix = transforms.get_world_matrix(obj)
    corners = np.array(obj.bound_box, np.float64)
    extents = np.sort(np.ptp(corners, axis=0) * np.linalg.norm(world_matrix[:3, :3], axis=0))
    return _Box(world_matrix, corners, transform_points(world_matrix, corners).mean(0), extents)


def _do_boxes_touch(first: _Box, second: _Box, margin: float) -> bool:
    """Test that no face normal of either box separates them by more than `margin`, in world units."""
    axes = np.hstack([first.world_matrix[:3, :3], second.world_matrix[:3, :3]])
    axes /= np.linalg.norm(axes, axis=0)
    first_spans, second_spans = (transform_points(box.world_matrix, box.corners) @ axes for box in (first, second))
    gaps = np.maximum(first_spans.min(0) - second_spans.max(0), second_spans.min(0) - first_spans.max(0))
    return bool(gaps.max() <= margin)
