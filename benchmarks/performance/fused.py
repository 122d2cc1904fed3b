"""On the fused track: warm inference time against V-HACD, per-part against full-grid execution, and file size."""

import argparse
import time
from collections.abc import Callable
from typing import TypeVar

import numpy as np
import torch
import vhacdx
from tqdm import tqdm

from benchmarks.datasets import artist_models
from benchmarks.harness import add_case_options, find_case_paths, print_table
from progrip_core import program_file
from progrip_core.fused.predictions import clear_prediction_cache
from progrip_core.geometry.mesh import Mesh
from progrip_core.geometry.transforms import transform_points
from progrip_core.implicit.meshing import (
    DECODE_BATCH_SIZE,
    compute_grid_resolution,
    evaluate_logit_grid,
    extract_isosurface,
)
from progrip_core.models import weights
from progrip_core.models.decoder import decode_latents
from progrip_core.pipeline.inference import infer
from progrip_core.program import Program
from progrip_core.result import Source
from progrip_core.settings import Settings

GRID_RESOLUTION = 128  # along the longest side, for both execution methods
PLY_VERTEX_BYTES = 12
PLY_TRIANGLE_BYTES = 13
T = TypeVar("T")


def time_call(function: Callable[..., T], *arguments: object) -> tuple[float, T]:
    """Call a function with an empty prediction cache. Return its wall time in seconds and its result."""
    clear_prediction_cache()
    start_time = time.perf_counter()
    result = function(*arguments)
    return time.perf_counter() - start_time, result


def mesh_each_part(program: Program, mesh: Mesh) -> None:
    """Execute a program as ProGRIP does: one grid and one isosurface for each part."""
    decoder = weights.load_model(device="cpu").decoder
    for part in program.parts:
        resolution = compute_grid_resolution(part.scale, mesh.size / GRID_RESOLUTION)
        extract_isosurface(evaluate_logit_grid(decoder, torch.tensor(part.latent), resolution), part.scale)


def evaluate_full_grid(program: Program, mesh: Mesh) -> None:
    """Evaluate equations 1 and 2 directly: every instance at every grid point, without meshing."""
    decoder = weights.load_model(device="cpu").decoder
    cell_size = mesh.size / GRID_RESOLUTION
    axis_coordinates = [
        np.arange(lower - cell_size, upper + 2 * cell_size, cell_size)
        for lower, upper in zip(mesh.vertices.min(0), mesh.vertices.max(0), strict=True)
    ]
    grid = np.stack(np.meshgrid(*axis_coordinates), -1).reshape(-1, 3).astype(np.float32)
    union_logits = torch.full((len(grid),), -torch.inf)
    for part in program.parts:
        latent = torch.tensor(part.latent)[None]
        for world_to_local in np.diag([*1 / part.scale, 1]) @ np.linalg.inv(part.matrices):
            local_points = torch.from_numpy(transform_points(world_to_local.astype(np.float32), grid))
            batches = local_points.split(DECODE_BATCH_SIZE)
            logits = torch.cat([decode_latents(decoder, latent, batch[None])[0] for batch in batches])
            union_logits = union_logits.maximum(logits)


def measure_mesh(mesh: Mesh) -> list[float]:
    """Return one mesh's values for the columns of the table."""
    faces = np.column_stack([mesh.face_sizes, mesh.triangles]).ravel().astype(np.uint32)
    vhacd_seconds = time_call(vhacdx.compute_vhacd, mesh.vertices, faces)[0]
    source_seconds = time_call(infer, Source(mesh))[0]
    implicit_seconds, result = time_call(infer, Source(mesh), Settings(geometry="implicit"))
    per_part_seconds, full_grid_seconds = (
        time_call(method, result.program, mesh)[0] for method in (mesh_each_part, evaluate_full_grid)
    )
    ply_bytes = PLY_VERTEX_BYTES * len(mesh.vertices) + PLY_TRIANGLE_BYTES * len(mesh.triangles)
    return [
        vhacd_seconds,
        source_seconds,
        implicit_seconds,
        full_grid_seconds / per_part_seconds,
        ply_bytes / len(program_file.dumps(result.program)),
    ]


def main() -> None:
    """Run the benchmark and print its table."""
    parser = argparse.ArgumentParser(description=__doc__)
    add_case_options(parser)
    parser.add_argument("--every", type=int, default=1, help="the stride through the cases")
    arguments = parser.parse_args()
    fused_meshes = [
        artist_models.triangulate_polygons(*artist_models.read_polygons(case))
        for case in find_case_paths(arguments, "fused")[:: arguments.every]
    ]
    meshes = [Mesh.from_faces(fused.vertices, fused.faces) for fused in fused_meshes]
    infer(Source(meshes[0]), Settings(geometry="implicit"))  # loads the network before the timing
    medians = np.median([measure_mesh(mesh) for mesh in tqdm(meshes, disable=None)], axis=0).tolist()
    header = ["V-HACD, s", "Source, s", "Implicit, s", "Whole grid / executor", "PLY / .progrip"]
    print_table(["Models", *header], [[len(meshes), *medians]])


if __name__ == "__main__":
    main()
