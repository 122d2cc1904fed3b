"""The double-precision origin of a model whose coordinates are too large for Blender's float32.

An import subtracts the origin and stores it in the scene. An export adds it again as the translation of a root node.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from progrip_core.geometry.arrays import FloatArray
from progrip_core.geometry.transforms import make_affine
from progrip_core.program import Program

ORIGIN_PROPERTY = "progrip_origin"  # On the scene: the input's coordinates of Blender's origin, with Z up.
Y_UP_TO_Z_UP = np.array([[1.0, 0, 0], [0, 0, -1], [0, 1, 0]])


@dataclass(frozen=True)
class GeoreferenceConfig:
    """The distances from the origin at which a model is moved."""

    max_relative_distance: float = 1e4  # In model sizes. Beyond it, rounding approaches the smallest default tolerance.
    max_absolute_distance: float = 1e5  # Beyond it, float32 rounds a coordinate in meters by millimeters.
    min_relative_distance: float = 10  # In model sizes. Moving a closer model gains less than one digit.
    min_node_distance: float = 1e4  # Node translations do not give the model's size, so closer ones are never moved.


DEFAULT_CONFIG = GeoreferenceConfig()


class TransformNode(NamedTuple):
    """A node of a transform hierarchy."""

    parent_index: int | None  # less than the node's own index
    local_matrix: FloatArray  # (4, 4) float64, for column vectors
    has_mesh: bool
    is_static_group: bool  # Whether it has no content and no animation, so that its children can move instead of it.


def select_origin(points: FloatArray, config: GeoreferenceConfig = DEFAULT_CONFIG) -> FloatArray:
    """Return a round (3,) point near the center of (N, 3) `points`, or zero if float32 is precise enough for them."""
    if not len(points):
        return np.zeros(3)
    bounds = np.array([(column.min(), column.max()) for column in points.T], np.float64)
    center = bounds.mean(1)
    size = float(np.ptp(bounds, axis=1).max())
    distance = np.abs(center).max()
    max_distance = min(config.max_relative_distance * size, config.max_absolute_distance)
    if not distance > max(max_distance, config.min_relative_distance * size):
        return np.zeros(3)
    decimals = -int(np.floor(np.log10(size))) if size else 0
    # Representable in float32, so that Blender subtracts it from a float32 location exactly.
    return center.round(decimals).astype(np.float32).astype(np.float64)


def compute_node_shifts(
    nodes: Sequence[TransformNode], config: GeoreferenceConfig = DEFAULT_CONFIG
) -> tuple[FloatArray, dict[int, FloatArray]]:
    """Find the translations that move a distant hierarchy to the origin and leave no large translation in it.

    Returns:
        The (3,) origin, and by node index the (3,) vector to add to the node's translation in its parent's space.
    """
    if max((np.abs(node.local_matrix[:3, 3]).max() for node in nodes), default=0) < config.min_node_distance:
        return np.zeros(3), {}
    world_matrices: dict[int | None, FloatArray] = {None: np.eye(4)}
    for index, node in enumerate(nodes):
        world_matrices[index] = world_matrices[node.parent_index] @ node.local_matrix
    mesh_positions = [world_matrices[index][:3, 3] for index, node in enumerate(nodes) if node.has_mesh]
    origin = select_origin(np.array(mesh_positions), config)
    if np.abs(origin).max() < config.min_node_distance:
        return np.zeros(3), {}
    shifts = {}
    unmoved_indices: set[int | None] = {None}
    for index, node in enumerate(nodes):
        if node.parent_index not in unmoved_indices:
            continue
        position = world_matrices[index][:3, 3]
        if node.is_static_group and np.linalg.norm(position) < np.linalg.norm(position - origin):
            unmoved_indices.add(index)
        else:
            shifts[index] = -np.linalg.pinv(world_matrices[node.parent_index][:3, :3]) @ origin
    return origin, shifts


def get_scene_origin(scene: Any) -> FloatArray:
    """Return the (3,) offset that has been subtracted from the scene's coordinates."""
    return np.array(scene.get(ORIGIN_PROPERTY, (0, 0, 0)), np.float64)


def add_scene_origin(scene: Any, origin: FloatArray) -> None:
    """Record that the (3,) offset `origin` has been subtracted from the scene's coordinates."""
    if origin.any():
        scene[ORIGIN_PROPERTY] = (get_scene_origin(scene) + origin).tolist()


def compute_rounding_error(points: FloatArray) -> float:
    """Return the largest distance by which float32 can move a point in the bounding box of (N, 3) `points`."""
    return float(np.linalg.norm(np.spacing(np.abs(points).max(0).astype(np.float32)).astype(np.float64)) / 2)


def translate_program(program: Program, offset: FloatArray) -> Program:
    """Return the program with the (3,) `offset` added to every pose."""
    matrix = make_affine(np.eye(3), offset)
    parts = [replace(part, translations=part.translations + offset) for part in program.parts]
    assemblies = [replace(assembly, matrices=matrix @ assembly.matrices) for assembly in program.assemblies]
    patterns = [replace(pattern, origin=pattern.origin + offset) for pattern in program.patterns]
    return replace(program, parts=parts, assemblies=assemblies, patterns=patterns)
