"""The error of implicit instances: how far their union deviates from the source surface, in both directions."""

from dataclasses import dataclass

import igl
import numpy as np

from progrip_core.geometry.arrays import FloatArray, normalize_vectors
from progrip_core.geometry.clipping import ClippableMesh
from progrip_core.geometry.mesh import Mesh
from progrip_core.geometry.proximity import SurfaceQuery
from progrip_core.geometry.sampling import sample_surface
from progrip_core.geometry.winding import WindingVolume
from progrip_core.program import Part


@dataclass(frozen=True)
class DeviationConfig:
    """Parameters of the error measurement. Lengths are fractions of the model size."""

    source_sample_count: int = 10_000  # Resolves a lost feature of about 0.01% of the area.
    normal_offset: float = 2e-4  # From a face, to test whether another component covers it.


DEFAULT_DEVIATION_CONFIG = DeviationConfig()


def measure_instance_errors(
    parts: list[Part], meshes: list[Mesh], volume: WindingVolume, config: DeviationConfig = DEFAULT_DEVIATION_CONFIG
) -> list[FloatArray]:
    """Return the (M,) instance errors of each part, in model units.

    An instance's error is the largest distance from one of its vertices outside `volume` to the source surface, or
    from an exposed source point that no instance contains to this instance, if it is the nearest one.

    Args:
        parts: Provide the instance poses.
        meshes: The watertight mesh of each part, in the part's frame.
        volume: The source solid.
        config: Sampling parameters.
    """
    instances = [
        ClippableMesh.from_mesh(mesh).apply_pose(pose)
        for part, mesh in zip(parts, meshes, strict=True)
        for pose in part.matrices
    ]
    errors = np.array([_measure_protrusion(instance.vertices, volume) for instance in instances])

    union = ClippableMesh.concatenate(instances).mesh
    uncovered_points = _sample_uncovered_surface(union, volume, config)
    if len(uncovered_points):
        distances, triangles, _ = SurfaceQuery(union).find_closest_points(uncovered_points)
        triangle_ends = np.cumsum([len(instance.triangles) for instance in instances], dtype=np.int64)
        np.maximum.at(errors, np.searchsorted(triangle_ends, triangles, side="right"), distances)
    return np.split(errors, np.cumsum([len(part.matrices) for part in parts])[:-1])


def _measure_protrusion(vertices: FloatArray, volume: WindingVolume) -> float:
    """Return the largest distance from the source surface to any of the (V, 3) `vertices` outside `volume`."""
    exterior_vertices = vertices[~volume.contains_by_ray_casting(vertices)]
    return float(volume.surface.find_closest_points(exterior_vertices)[0].max()) if len(exterior_vertices) else 0.0


def _sample_uncovered_surface(union: Mesh, volume: WindingVolume, config: DeviationConfig) -> FloatArray:
    """Return (N, 3) points on the exposed source surface that lie outside `union`."""
    size = volume.mesh.size
    points, triangles = sample_surface(volume.mesh, config.source_sample_count)
    offsets = config.normal_offset * size * normalize_vectors(volume.mesh.triangle_area_vectors[triangles])
    origin = union.vertices[0]  # libigl's winding numbers are float32.
    unit_vertices = (union.vertices - origin) / size
    unit_points = (points - origin) / size
    winding_numbers = igl.fast_winding_number(unit_vertices, union.triangles.astype(np.int64), unit_points)
    is_covered = np.asarray(winding_numbers) > 0.5
    return points[~is_covered & ~volume.contains_by_ray_casting(points + offsets)]
