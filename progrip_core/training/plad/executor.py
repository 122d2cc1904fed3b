"""The executor, which turns a program into occupancy and oriented surface samples."""

from dataclasses import dataclass

import numpy as np
import torch

from progrip_core.geometry.arrays import BoolArray, FloatArray, IntArray, normalize_vectors
from progrip_core.geometry.mesh import Mesh
from progrip_core.geometry.sampling import sample_surface
from progrip_core.geometry.transforms import transform_points
from progrip_core.implicit.meshing import evaluate_logit_grid, extract_isosurface
from progrip_core.models.boxes import OrientedBoxes
from progrip_core.models.decoder import LatentTable, OccupancyDecoder, compute_program_occupancy
from progrip_core.program import Part, Program
from progrip_core.training.plad.sampled_shape import SampledShape, SampledShapeConfig


@dataclass(frozen=True)
class ExecutorConfig:
    """The resolution of execution, which is coarser than that of output meshes but sufficient for scoring."""

    surface_point_count: int = 20_000  # Before hidden points are removed.
    cell_size: float = 0.015  # Fraction of the shape's longest side.
    max_grid_resolution: int = 40
    min_cells_per_latent_cell: float = 1.5  # So that a small part still resolves its latent grid.
    occlusion_distance: float = SampledShapeConfig.occlusion_distance


DEFAULT_EXECUTOR_CONFIG = ExecutorConfig()


@torch.no_grad()
def is_inside_program(decoder: OccupancyDecoder, program: Program, queries: FloatArray) -> BoolArray:
    """Return whether each of `queries` (Q, 3) is inside the union of the program's instances."""
    to_tensor = next(decoder.parameters()).new_tensor
    instance_parts = _get_instance_parts(program)
    poses = np.concatenate([part.matrices for part in program.parts])
    half_extents = np.array([part.scale for part in program.parts])[instance_parts]
    boxes = OrientedBoxes(to_tensor(half_extents), to_tensor(poses[:, :3, 3]), to_tensor(poses[:, :3, :3]))
    latents = LatentTable([to_tensor(part.latent) for part in program.parts])
    part_indices = to_tensor(instance_parts)
    existence = torch.ones_like(part_indices)
    occupancy = compute_program_occupancy(decoder, latents, part_indices.long(), boxes, existence, to_tensor(queries))
    return occupancy.cpu().numpy() > 0.5


def sample_program_surface(
    decoder: OccupancyDecoder, program: Program, config: ExecutorConfig = DEFAULT_EXECUTOR_CONFIG
) -> SampledShape:
    """Sample the boundary of the union of all instances, with labels. It has no points if every part is empty."""
    meshes = [_extract_part_mesh(decoder, part, config) for part in program.parts]
    areas = np.array([mesh.triangle_areas.sum() for mesh in meshes])
    if not areas.any():
        return SampledShape(np.zeros((0, 3)), np.zeros((0, 3)))
    instance_parts = _get_instance_parts(program)
    total_area = areas[instance_parts].sum()
    part_samples = []
    for part_index in np.flatnonzero(areas):
        mesh = meshes[part_index]
        poses = program.parts[part_index].matrices
        points_per_instance = int(config.surface_point_count * areas[part_index] / total_area + 1)
        local_points, triangle_indices = sample_surface(mesh, points_per_instance * len(poses))
        local_normals = normalize_vectors(mesh.triangle_area_vectors[triangle_indices])
        points = transform_points(poses, local_points.reshape(len(poses), -1, 3))
        normals = local_normals.reshape(len(poses), -1, 3) @ poses[:, :3, :3].swapaxes(1, 2)
        instance_labels = np.repeat(np.flatnonzero(instance_parts == part_index), points_per_instance)
        part_samples.append((points.reshape(-1, 3), normals.reshape(-1, 3), instance_labels))
    points, normals, instance_labels = map(np.concatenate, zip(*part_samples, strict=True))
    is_hidden = is_inside_program(decoder, program, points + config.occlusion_distance * normals)
    visible = np.random.default_rng(0).permutation(np.flatnonzero(~is_hidden))
    return SampledShape(points[visible], normals[visible], instance_labels[visible], instance_parts)


def _get_instance_parts(program: Program) -> IntArray:
    return np.repeat(np.arange(len(program.parts), dtype=np.int64), [len(part.translations) for part in program.parts])


def _extract_part_mesh(decoder: OccupancyDecoder, part: Part, config: ExecutorConfig) -> Mesh:
    latent = next(decoder.parameters()).new_tensor(part.latent)
    resolution = np.ceil(2 * part.scale / config.cell_size).clip(max=config.max_grid_resolution)
    resolution = resolution.clip(config.min_cells_per_latent_cell * latent.shape[-1]).astype(np.int64)
    return Mesh.from_faces(*extract_isosurface(evaluate_logit_grid(decoder, latent, resolution), part.scale))
