"""Meshing of implicit parts: marching cubes once for each part, on a grid over its box."""

from dataclasses import dataclass

import fast_simplification
import igl
import numpy as np
import torch
from skimage.measure import marching_cubes
from torch import Tensor

from progrip_core.errors import ProgripError
from progrip_core.geometry.arrays import FloatArray, IntArray
from progrip_core.geometry.labels import label_vertex_components
from progrip_core.geometry.mesh import Mesh
from progrip_core.geometry.topology import is_watertight
from progrip_core.models import weights
from progrip_core.models.decoder import (
    EMPTY_LOGIT,
    LATENT_CHANNELS,
    LATENT_GRID_EXTENT,
    MAX_PART_EXTENT,
    OccupancyDecoder,
)
from progrip_core.program import Program
from progrip_core.settings import Settings

DECODE_BATCH_SIZE = 16_384  # Points whose activations fit in the CPU cache.
PADDING_LOGIT = 50 * EMPTY_LOGIT  # So negative that the surface closes at the walls of the box.


@dataclass(frozen=True)
class MeshingConfig:
    """Parameters of isosurface extraction and decimation."""

    # Cells per axis: enough for a thin part's cross-section, and bounded in memory.
    min_cell_count: int = 10
    max_cell_count: int = 160
    points_per_latent_node: float = 1.5  # Resolves the latent's detail...
    extra_point_count: int = 4  # ...even at its lowest resolution.
    min_logit_magnitude: float = 0.02  # Values nearer 0 give degenerate triangles.
    min_island_fraction: float = 0.004  # Of the part's vertices; smaller islands are noise.
    max_thin_fraction: float = 0.1  # Of the occupied cells; with more in one-cell walls, the mesh would have holes.
    thin_axis_divisor: float = 8  # Axes with at least the largest thin count over this are refined.
    decimation_aggressiveness: int = 5  # Below the library's default, for better triangles.


DEFAULT_MESHING_CONFIG = MeshingConfig()


@torch.no_grad()
def evaluate_logit_grid(decoder: OccupancyDecoder, latent: Tensor, counts: IntArray) -> FloatArray:
    """Decode a (C, R, R, R) latent at (3,) `counts` points, which include the box's walls to keep edges sharp."""
    axes = [torch.linspace(-MAX_PART_EXTENT, MAX_PART_EXTENT, count, device=latent.device) for count in counts]
    nodes = torch.arange(latent.shape[-1], device=latent.device)
    features = latent
    for coordinates in axes:  # Separable trilinear interpolation.
        node_coordinates = (coordinates[:, None] / LATENT_GRID_EXTENT + 1) / 2 * nodes[-1]
        node_weights = (1 - (node_coordinates - nodes).abs()).relu()
        features = torch.tensordot(features, node_weights, ([1], [1]))
    points = torch.stack(torch.meshgrid(*axes, indexing="ij")).flatten(1).T
    batches = zip(features.flatten(1).T.split(DECODE_BATCH_SIZE), points.split(DECODE_BATCH_SIZE), strict=True)
    logits = [decoder.compute_unclipped_logits(*batch) for batch in batches]
    return torch.cat(logits).view(*counts).cpu().numpy()


def extract_isosurface(
    logits: FloatArray, scale: FloatArray, config: MeshingConfig = DEFAULT_MESHING_CONFIG
) -> tuple[FloatArray, IntArray]:
    """Return (V, 3) vertices and (T, 3) triangles of the closed zero level set, in a box of half-extents `scale`."""
    if logits.max() <= 0:
        return np.zeros((0, 3)), np.zeros((0, 3), np.int64)
    cell_counts = np.array(logits.shape) - 1
    magnitude = config.min_logit_magnitude
    logits = np.where(np.abs(logits) < magnitude, np.copysign(magnitude, logits), logits)
    padded_logits = np.pad(logits, 1, constant_values=PADDING_LOGIT)
    vertices, triangles = marching_cubes(padded_logits, 0, gradient_direction="ascent")[:2]
    islands = label_vertex_components(len(vertices), triangles)
    is_kept = np.bincount(islands)[islands] >= config.min_island_fraction * len(vertices)
    new_indices = np.cumsum(is_kept, dtype=np.int64) - 1
    normalized_vertices = (vertices[is_kept] - 1) / cell_counts * 2 - 1
    return normalized_vertices * MAX_PART_EXTENT * scale, new_indices[triangles[is_kept[triangles[:, 0]]]]


def decimate_mesh(vertices: FloatArray, triangles: IntArray, max_face_count: int, config: MeshingConfig) -> Mesh:
    """Reduce a watertight mesh to at most `max_face_count` triangles, keeping it watertight."""
    if len(triangles) <= max_face_count:
        return Mesh.from_faces(vertices, triangles)
    extent = np.abs(vertices).max()
    new_vertices, new_triangles = fast_simplification.simplify(
        vertices / extent, triangles, target_count=max_face_count, agg=config.decimation_aggressiveness
    )[:2]
    if len(new_triangles) > max_face_count or not is_watertight(new_triangles.astype(np.int64)):
        # The fast method can pinch a thin wall. QSlim preserves the topology, but takes ten times as long.
        new_vertices, new_triangles = igl.qslim(vertices / extent, triangles, max_face_count)[:2]
    return Mesh.from_faces(new_vertices * extent, new_triangles)


def compute_grid_resolution(
    scale: FloatArray, cell_size: float, config: MeshingConfig = DEFAULT_MESHING_CONFIG
) -> IntArray:
    """Return (3,) grid point counts for a box of half-extents `scale`, in the units of `cell_size`."""
    cell_counts = np.ceil(2 * MAX_PART_EXTENT * scale / cell_size)
    return np.clip(cell_counts, config.min_cell_count, config.max_cell_count).astype(np.int64) + 1


def mesh_part(
    decoder: OccupancyDecoder,
    latent: Tensor,
    scale: FloatArray,
    max_face_count: int,
    config: MeshingConfig = DEFAULT_MESHING_CONFIG,
) -> Mesh:
    """Mesh a (C, R, R, R) latent in a box of (3,) half-extents `scale`, with at most `max_face_count` triangles."""
    box_area = 8 * (scale @ np.roll(scale, 1))
    min_point_count = int(config.points_per_latent_node * latent.shape[-1]) + config.extra_point_count
    counts = np.maximum(compute_grid_resolution(scale, np.sqrt(box_area / max_face_count), config), min_point_count)
    logits = evaluate_logit_grid(decoder, latent, counts)
    is_inside = np.pad(logits > 0, 1)
    thin_counts = np.array(
        [(~np.roll(is_inside, 1, axis) & ~np.roll(is_inside, -1, axis))[is_inside].sum() for axis in range(3)]
    )
    if thin_counts.max() > config.max_thin_fraction * is_inside.sum():
        is_thin_axis = thin_counts > thin_counts.max() / config.thin_axis_divisor
        counts = np.where(is_thin_axis, 2 * counts, counts).clip(max=config.max_cell_count)
        logits = evaluate_logit_grid(decoder, latent, counts)
    vertices, triangles = extract_isosurface(logits, scale, config)
    return decimate_mesh(vertices, triangles, max_face_count, config)


def mesh_parts(
    program: Program, settings: Settings | None = None, config: MeshingConfig = DEFAULT_MESHING_CONFIG
) -> list[Mesh]:
    """Return each part's mesh in its own frame. A part without a latent keeps its stored mesh.

    Raises:
        ProgripError: If a part has no geometry, or the latents belong to other weights.
    """
    settings = settings or Settings()
    meshes = []
    for part in program.parts:
        if part.latent is None:
            if part.mesh is None:
                raise ProgripError(f"The part {part.name!r} has neither faces nor a latent")
            meshes.append(part.mesh)
            continue
        model = weights.load_model(settings.weights, settings.device, allow_paper_layout=True)
        fingerprint = weights.compute_decoder_fingerprint(model)
        if program.decoder != fingerprint or len(part.latent) != LATENT_CHANNELS:
            raise ProgripError(
                "This program's latents were made with other weights: choose those weights to mesh it "
                f"(program decoder {program.decoder}, loaded decoder {fingerprint})"
            )
        latent = torch.tensor(part.latent, dtype=torch.float32, device=model.device)
        meshes.append(mesh_part(model.decoder, latent, part.scale, settings.part_faces, config))
    return meshes
