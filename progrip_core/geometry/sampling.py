"""Area-weighted surface sampling."""

import numpy as np

from progrip_core.geometry.arrays import FloatArray, IntArray
from progrip_core.geometry.mesh import Mesh

DEFAULT_SAMPLE_COUNT = 40_000


def sample_surface(mesh: Mesh, sample_count: int) -> tuple[FloatArray, IntArray]:
    """Draw stratified, area-weighted samples with a fixed seed. They are shuffled, so any prefix is a sample too.

    Args:
        mesh: Surface to sample.
        sample_count: Number of samples, N.

    Returns:
        Points (N, 3) in model units, and triangle indices (N,).
    """
    rng = np.random.default_rng(0)
    cumulative_areas = np.cumsum(mesh.triangle_areas)
    positions = (rng.permutation(sample_count) + 0.5) / sample_count * cumulative_areas[-1]
    weights = rng.dirichlet(np.ones(3), sample_count)
    return sample_by_cumulative_area(mesh.vertices, mesh.triangles, cumulative_areas, positions, weights)


def sample_by_cumulative_area(
    vertices: FloatArray,
    triangles: IntArray,
    cumulative_areas: FloatArray,
    positions: FloatArray,
    barycentric_weights: FloatArray,
) -> tuple[FloatArray, IntArray]:
    """Map positions along the cumulative area to surface points (inverse transform sampling).

    Args:
        vertices: Vertex positions, (V, 3).
        triangles: Vertex indices, (T, 3).
        cumulative_areas: Cumulative sum of the triangle areas in any unit, (T,).
        positions: Values from 0 to the total area in that unit, which select the triangles, (N,).
        barycentric_weights: Location of each sample in its triangle, (N, 3).

    Returns:
        Points (N, 3), and indices into `triangles` (N,).
    """
    indices = np.searchsorted(cumulative_areas, positions).clip(max=len(triangles) - 1)
    corners = vertices.take(triangles.take(indices, 0), 0)
    return np.einsum("nk,nkd->nd", barycentric_weights, corners), indices
