"""Detection of a result's patterns, and their present state after the user has moved its objects."""

from collections.abc import Generator
from dataclasses import dataclass

import numpy as np
from bpy.types import Collection, Context, Object

from progrip_core.errors import ProgripError
from progrip_core.geometry.arrays import FloatArray
from progrip_core.geometry.transforms import transform_points
from progrip_core.patterns.detection import PatternDetector
from progrip_core.patterns.editing import transform_pattern
from progrip_core.program import Pattern

from ..bpy_utils import transforms
from ..bpy_utils.accessors import get_mesh, get_view_layer
from ..bpy_utils.mesh_arrays import read_mesh_arrays
from ..storage import pattern_records, queries, schema
from ..storage.pattern_records import Membership

MOTION_TOLERANCE = 1e-4  # Relative difference below which two objects have moved as one.


@dataclass(frozen=True)
class PatternState:
    """Patterns that are connected by common members, in present world coordinates."""

    patterns: dict[int, Pattern]
    indices: dict[Object, dict[int, int]]  # As in `Membership`.

    def get_members(self, pattern_index: int) -> list[Object]:
        """Return the objects that follow the pattern."""
        return [obj for obj, indices in self.indices.items() if pattern_index in indices]


def find_patterns(context: Context, result: Collection) -> Generator[None, None, int]:
    """Replace the stored patterns with those of the present poses, and return their number. Yields after each part."""
    get_view_layer(context).update()
    point_meshes = queries.group_instancers_by_mesh(result)
    part_objects: dict[object, list[Object]] = {}  # A part has one mesh for each appearance variant and handedness.
    for mesh_data, instances in queries.group_instances_by_mesh(result).items():
        part_index, _ = queries.get_part_index_and_frame(mesh_data)
        if mesh_data not in point_meshes:
            part_objects.setdefault(mesh_data if part_index < 0 else part_index, []).extend(instances)
    parts = [instances for instances in part_objects.values() if len(instances) > 1]

    record = schema.get_result_record(result)
    detector = PatternDetector(record["tolerance"], record["size"])
    memberships = {}
    for instances in sorted(parts, key=lambda instances: -instances[0].dimensions.length):
        frames = np.array([queries.get_part_index_and_frame(get_mesh(obj))[1] for obj in instances])
        world_matrices = np.array([transforms.get_world_matrix(obj) for obj in instances])
        mesh = read_mesh_arrays(get_mesh(instances[0]), []).mesh
        for group in detector.add_part(0, mesh, world_matrices @ frames @ np.linalg.inv(frames[0])):
            for indices, member in np.ndenumerate(group.copies):
                pattern_indices = dict(zip(group.patterns, indices, strict=True))
                memberships[instances[member]] = Membership(pattern_indices, world_matrices[member])
        yield
    for obj in pattern_records.read_memberships(result).keys() | memberships.keys():
        pattern_records.write_membership(obj, memberships.get(obj))
    pattern_records.write_patterns(result, dict(enumerate(detector.patterns)))
    return len(detector.patterns)


def read_pattern_state(result: Collection, pattern_index: int) -> PatternState:
    """Return a pattern and those that are nested with it, or raise ProgripError if it has no members."""
    for state in read_pattern_states(result):
        if pattern_index in state.patterns:
            return state
    raise ProgripError(f'"{result.name}" has no pattern with the index {pattern_index}')


def read_pattern_states(result: Collection) -> list[PatternState]:
    """Return all patterns that have members. Where most members have moved as one, the patterns move with them."""
    patterns = pattern_records.read_patterns(result)
    memberships = pattern_records.read_memberships(result)
    components = {index: {index} for index in patterns}
    for nesting in {tuple(membership.indices) for membership in memberships.values()}:
        if patterns.keys() >= set(nesting):
            component = set[int]().union(*(components[index] for index in nesting))
            components |= dict.fromkeys(component, component)
    members: dict[int, dict[Object, Membership]] = {}  # By the lowest pattern index of their component.
    for obj, membership in memberships.items():
        if patterns.keys() >= membership.indices.keys():
            members.setdefault(min(components[next(iter(membership.indices))]), {})[obj] = membership

    states = []
    for first_index, component_members in sorted(members.items()):
        motion = _estimate_common_motion(component_members, schema.get_result_record(result)["size"])
        moved = {index: transform_pattern(patterns[index], motion) for index in sorted(components[first_index])}
        states.append(PatternState(moved, {obj: member.indices for obj, member in component_members.items()}))
    return states


def write_pattern_state(context: Context, result: Collection, state: PatternState) -> None:
    """Store the patterns of `state`, and the present world matrices of their members."""
    get_view_layer(context).update()
    pattern_records.write_patterns(result, pattern_records.read_patterns(result) | state.patterns)
    for obj, indices in state.indices.items():
        pattern_records.write_membership(obj, Membership(indices, transforms.get_world_matrix(obj)))


def _estimate_common_motion(memberships: dict[Object, Membership], model_size: float) -> FloatArray:
    """Return the similarity (4, 4) that most objects have undergone since they were stored, or else the identity."""
    stored = np.array([membership.world_matrix for membership in memberships.values()])
    present = np.array([transforms.get_world_matrix(obj) for obj in memberships])
    if np.array_equal(stored, present):
        return np.eye(4)
    motion = np.median(present @ np.linalg.pinv(stored), axis=0)
    position_errors = transform_points(motion, stored[:, :3, 3]) - present[:, :3, 3]
    scale = transforms.compute_mean_scale(motion)
    is_explained = np.abs(position_errors).max(1) <= MOTION_TOLERANCE * model_size * scale
    return motion if scale > 0 and is_explained.mean() > 0.5 else np.eye(4)
