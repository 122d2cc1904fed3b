"""The visible exterior of a mesh whose longest side is 1: oriented samples and containment tests."""

from dataclasses import dataclass

import numpy as np
from scipy import ndimage

from progrip_core.geometry.arrays import BoolArray, FloatArray, IntArray, normalize_vectors
from progrip_core.geometry.clipping import ClippableMesh
from progrip_core.geometry.mesh import Mesh
from progrip_core.geometry.proximity import SurfaceQuery
from progrip_core.geometry.sampling import sample_surface
from progrip_core.geometry.topology import weld_vertices
from progrip_core.geometry.winding import WindingVolume


@dataclass(frozen=True)
class ExteriorConfig:
    """Parameters of exterior extraction. Lengths are fractions of the mesh's longest side."""

    voxel_resolution: int = 180  # Voxels per unit length.
    margin_voxels: int = 3  # Exceeds the dilated surface, so the exterior is connected around the mesh.
    samples_per_voxel_face: int = 5  # Dense enough that the rasterized surface has no leak after dilation.
    max_sample_count: int = 1_500_000  # Bounds memory for meshes with a huge area.
    surface_offset: float = 0.004  # About the thickness that a voxel remesh adds.
    min_probe_clearance: float = 0.7  # In surface offsets; a nearer probe gives an unreliable normal.
    normal_offset: float = 2e-4  # Step to either side of a face for a containment test.
    weld_tolerance: float = 1e-6  # Closes only gaps from float32 rounding.
    interior_sample_count: int = 1000  # Faces that are tested for an interior behind them.
    min_interior_fraction: float = 0.99  # Below this, the mesh has double-sided sheets.


DEFAULT_EXTERIOR_CONFIG = ExteriorConfig()


class WatertightExterior:
    """The exact exterior of a watertight mesh, as inference sees it."""

    def __init__(self, volume: WindingVolume, config: ExteriorConfig = DEFAULT_EXTERIOR_CONFIG) -> None:
        """Wrap the volume of a watertight mesh."""
        self.mesh = volume.mesh
        self._volume = volume
        self._config = config

    def contains(self, points: FloatArray) -> BoolArray:
        """Test which of (N, 3) points are inside."""
        return self._volume.contains(points)

    def sample_exterior(self, count: int, rng: np.random.Generator) -> tuple[FloatArray, FloatArray, IntArray]:
        """Return up to `count` shuffled points (N, 3), their outward normals (N, 3) and their triangles (N,)."""
        points, triangles = sample_surface(self.mesh, count)
        normals = normalize_vectors(self.mesh.triangle_area_vectors[triangles])
        is_exposed = ~self.contains(points + self._config.normal_offset * normals)
        return points[is_exposed], normals[is_exposed], triangles[is_exposed]


class OffsetExterior:
    """The outer offset surface of any mesh, which gives sheets two sides and a volume."""

    def __init__(self, mesh: Mesh, config: ExteriorConfig = DEFAULT_EXTERIOR_CONFIG) -> None:
        """Voxelize the mesh and flood-fill its exterior."""
        resolution = config.voxel_resolution
        self._config = config
        self._surface = SurfaceQuery(mesh)
        self._grid_origin = mesh.vertices.min(0) - config.margin_voxels / resolution

        sample_count = mesh.triangle_areas.sum() * resolution**2 * config.samples_per_voxel_face
        samples = sample_surface(mesh, int(np.clip(sample_count, 1, config.max_sample_count)))[0]
        grid_shape = (np.ptp(mesh.vertices, axis=0) * resolution).astype(np.int64) + 2 * config.margin_voxels + 1
        is_surface = np.zeros(grid_shape, bool)
        is_surface[tuple(self._get_voxels(np.vstack([samples, mesh.vertices])).T)] = True
        regions = ndimage.label(~ndimage.binary_dilation(is_surface))[0]
        self._is_exterior = regions == regions[0, 0, 0]

    def contains(self, points: FloatArray) -> BoolArray:
        """Test which of (N, 3) points are inside."""
        config = self._config
        is_inside = ~self._is_in_exterior_voxel(points)
        candidates = points[is_inside]
        distances, _, closest_points = self._surface.find_closest_points(candidates)
        # The voxel shell is thicker than the offset. A point in it is outside if an exterior voxel lies just beyond it.
        directions = normalize_vectors(candidates - closest_points)
        probes = closest_points + directions * config.margin_voxels / config.voxel_resolution
        is_inside[is_inside] = (distances < config.surface_offset) | ~self._is_in_exterior_voxel(probes)
        return is_inside

    def sample_exterior(self, count: int, rng: np.random.Generator) -> tuple[FloatArray, FloatArray, IntArray]:
        """Return up to `count` shuffled points (N, 3), their outward normals (N, 3) and their triangles (N,)."""
        config = self._config
        shell_voxels = np.argwhere(ndimage.binary_dilation(self._is_exterior) & ~self._is_exterior)
        grid_positions = rng.choice(shell_voxels, count) + rng.random((count, 3))
        probes = grid_positions / config.voxel_resolution + self._grid_origin
        distances, triangles, closest_points = self._surface.find_closest_points(probes)
        is_valid = distances > config.min_probe_clearance * config.surface_offset
        normals = normalize_vectors(probes - closest_points)[is_valid]
        return closest_points[is_valid] + config.surface_offset * normals, normals, triangles[is_valid]

    def _get_voxels(self, points: FloatArray) -> IntArray:
        return ((points - self._grid_origin) * self._config.voxel_resolution).astype(np.int64)

    def _is_in_exterior_voxel(self, points: FloatArray) -> BoolArray:
        indices = np.ravel_multi_index(tuple(self._get_voxels(points).T), self._is_exterior.shape, "clip")
        return self._is_exterior.take(indices)


def build_watertight_exterior(
    mesh: Mesh, config: ExteriorConfig = DEFAULT_EXTERIOR_CONFIG
) -> WatertightExterior | None:
    """Return the exact exterior, or None if the mesh has holes or double-sided sheets, which enclose no volume."""
    mesh = weld_vertices(mesh, np.zeros(len(mesh.face_sizes), np.int64), config.weld_tolerance)
    if ClippableMesh.from_mesh(mesh).compute_boundary_mask().any():
        return None
    volume = WindingVolume(mesh)
    points, triangles = sample_surface(volume.mesh, config.interior_sample_count)
    normals = normalize_vectors(volume.mesh.triangle_area_vectors[triangles])
    has_interior = volume.contains(points - config.normal_offset * normals)
    return WatertightExterior(volume, config) if has_interior.mean() > config.min_interior_fraction else None
