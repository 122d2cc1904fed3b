"""Oriented bounding boxes: the local axes that an artist would give a mesh."""

import itertools
from dataclasses import dataclass

import numpy as np

from progrip_core.geometry.arrays import CYCLIC_NEXT, FloatArray, compute_norms, cross, normalize_vectors
from progrip_core.geometry.mesh import Mesh

_SIGNED_PERMUTATIONS = np.array(
    [
        np.eye(3)[list(order)] * signs
        for order in itertools.permutations(range(3))
        for signs in itertools.product((1, -1), repeat=3)
    ]
)
BOX_ROTATIONS = _SIGNED_PERMUTATIONS[np.linalg.det(_SIGNED_PERMUTATIONS) > 0]  # The 24 rotations of a cube.
BOX_SYMMETRIES = np.concatenate([BOX_ROTATIONS, -BOX_ROTATIONS])  # The last 24 are improper.


@dataclass(frozen=True)
class BoxConfig:
    """Thresholds for choosing the axes of a box."""

    max_point_count: int = 2000  # Vertices that are measured; more do not change the choice.
    max_instance_count: int = 24  # Instances whose world axes are candidates.
    world_area_ratio: float = 1.01  # Box surface area that is accepted in exchange for world axes.
    rounded_area_ratio: float = 1.25  # The same for a rounded shape, which has no distinct box.
    flat_cosine: float = 0.9999  # A triangle whose normal is this close to an axis is a side of the box.
    min_flat_fraction: float = 0.55  # A shape with less of its area on sides of the box is rounded.
    aligned_cosine: float = 0.99999  # A principal axis this close to a world axis is aligned with it.
    instance_order_penalty: float = 1e-4  # Relative area added per instance index, so that ties go to the first.
    area_quantiles: tuple[float, ...] = (0, 0.02, 0.1, 0.3, 0.6)  # Triangles that propose frames, largest first.
    min_frame_sine: float = 0.1  # Two directions that are closer to parallel define no stable frame.


DEFAULT_BOX_CONFIG = BoxConfig()


def compute_canonical_axes(mesh: Mesh, matrices: FloatArray, config: BoxConfig = DEFAULT_BOX_CONFIG) -> FloatArray:
    """Find the axes of a tight bounding box, preferring axes that align one instance with the world.

    Args:
        mesh: Prototype mesh.
        matrices: Instance transforms, (M, 4, 4). At least one is not mirrored.
        config: Thresholds.

    Returns:
        A rotation (3, 3) whose columns are the axes.
    """
    points = mesh.vertices[:: 1 + len(mesh.vertices) // config.max_point_count]
    points = points - points.mean(0)
    principal_axes = np.linalg.eigh(points.T @ points)[1]
    mesh_frames = np.concatenate([principal_axes[None], _propose_face_frames(mesh, principal_axes, config)])
    world_frames = _extract_rotations(matrices, config).swapaxes(1, 2)

    extents = np.ptp(np.concatenate([mesh_frames, world_frames]).swapaxes(1, 2) @ points.T, axis=2)
    box_areas = (extents * extents[:, CYCLIC_NEXT]).sum(1)
    mesh_frame_areas, world_frame_areas = np.split(box_areas, [len(mesh_frames)])
    axes = mesh_frames[mesh_frame_areas.argmin()]

    is_aligned = np.abs(principal_axes.T @ world_frames).max((1, 2)) > config.aligned_cosine
    area_ratios = np.where(
        _is_rounded(mesh, axes, config) & is_aligned, config.rounded_area_ratio, config.world_area_ratio
    )
    is_tight = world_frame_areas / area_ratios <= mesh_frame_areas.min()
    if is_tight.any():
        costs = world_frame_areas * (1 + config.instance_order_penalty * np.arange(len(world_frames)))
        axes = world_frames[np.where(is_tight, costs, np.inf).argmin()]
    return align_axes_to_world(axes, matrices, config)


def align_axes_to_world(axes: FloatArray, matrices: FloatArray, config: BoxConfig = DEFAULT_BOX_CONFIG) -> FloatArray:
    """Permute and flip the columns of `axes` (3, 3) to minimize the rotation of the instances `matrices` (M, 4, 4)."""
    candidates = axes * np.sign(np.linalg.det(axes)) @ BOX_ROTATIONS
    traces = np.einsum("mij,nji->nm", _extract_rotations(matrices, config), candidates)
    # Lexicographic order: the least rotated instance, then the mean over instances, then the first instance.
    scores = traces.max(1).round(6) + 1e-7 * traces.mean(1) + 1e-8 * traces[:, 0]
    return candidates[scores.argmax()]


def _is_rounded(mesh: Mesh, axes: FloatArray, config: BoxConfig) -> bool:
    """Test whether little area faces along `axes`. The axis with the most is ignored, for a cylinder's caps."""
    is_flat = np.abs(mesh.triangle_area_vectors @ axes) > config.flat_cosine * mesh.triangle_areas[:, None]
    flat_areas = np.sort(mesh.triangle_areas @ is_flat)
    return bool(flat_areas[:2].sum() < config.min_flat_fraction * (mesh.triangle_areas.sum() - flat_areas[2]))


def _extract_rotations(matrices: FloatArray, config: BoxConfig) -> FloatArray:
    """Return the rotations (K, 3, 3) of the first few matrices, omitting the mirrored ones."""
    linear = matrices[: config.max_instance_count, :3, :3]
    left, _, right = np.linalg.svd(linear[np.linalg.det(linear) > 0])
    return left @ right


def _propose_face_frames(mesh: Mesh, principal_axes: FloatArray, config: BoxConfig) -> FloatArray:
    """Return frames (K, 3, 3) spanned by a triangle's normal and one of its edges or a principal axis."""
    area_order = np.argsort(-mesh.triangle_areas)
    triangles = area_order[np.unique((len(area_order) * np.array(config.area_quantiles)).astype(np.int64))]
    corners = mesh.vertices[mesh.triangles[triangles]]
    edges = normalize_vectors(corners - corners[:, CYCLIC_NEXT]).reshape(-1, 3)
    normals = normalize_vectors(mesh.triangle_area_vectors[triangles])
    x_axes = np.concatenate([np.repeat(normals, 3, axis=0), np.repeat(principal_axes.T, len(normals), axis=0)])
    y_axes = cross(x_axes, np.concatenate([edges, np.tile(normals, (3, 1))]))
    is_stable = compute_norms(y_axes) > config.min_frame_sine
    x_axes = x_axes[is_stable]
    y_axes = normalize_vectors(y_axes[is_stable])
    return np.stack([x_axes, y_axes, cross(x_axes, y_axes)], axis=2)
