"""One UV layout for each resampled part, and the source location of each pixel of each of its instances."""

from dataclasses import dataclass, field, replace

import numpy as np

from progrip_core.geometry.arrays import BoolArray, FloatArray, IntArray, compute_norms, dot, normalize_vectors
from progrip_core.geometry.mesh import Mesh
from progrip_core.geometry.proximity import SurfaceQuery
from progrip_core.geometry.transforms import transform_points
from progrip_core.result import Atlas, MeshedPart, ProgressCallback, Source, UVLayout
from progrip_core.texturing.charts import ChartConfig, unwrap_mesh

PIXELS_PER_BATCH = 100_000
INT8_UNIT = 127  # The value of 1 in `Atlas.tangent_rotations`.
BAKING_PROGRESS = 0.9
EPSILON = 1e-300


@dataclass(frozen=True)
class AtlasConfig:
    """Thresholds of texture baking."""

    oversampling: float = 1.25  # Baked pixels are filtered twice.
    min_model_pixels: int = 512  # Along the model, for sharp boundaries between a palette's colors.
    min_part_pixels: int = 32  # Along a part, whose source UVs may have no area.
    max_image_size: int = 4096  # Every graphics card and viewer loads this.
    max_total_pixels: int = 20_000_000  # In all charts. A finely tiled texture would otherwise exhaust the memory.
    max_density_faces: int = 2000  # Enough to estimate the texel density.
    # Distances from a cap's rim, as fractions of the model size, between which the cap fades from the color of the
    # nearest surface, which hides a gap at the rim, to a plain color.
    cap_fade_range: tuple[float, float] = (0.004, 0.012)
    block_size: int = 4  # Pixels along a block whose UVs are interpolated where they are continuous; must be even.
    max_interpolation_error: float = 0.4  # In source pixels, at a block's center. Any seam exceeds it.
    charts: ChartConfig = field(default_factory=ChartConfig)


DEFAULT_ATLAS_CONFIG = AtlasConfig()


@dataclass(frozen=True, eq=False)
class _Instance:
    """The surface that supplies the pixels of one instance."""

    uv_field: "_UVField"
    pose: FloatArray  # (4, 4) from the part's mesh to the source.
    source_faces: IntArray  # (F,) under each face of the part's mesh.

    @property
    def is_textured(self) -> bool:
        return bool(self.uv_field.face_pixels[self.source_faces].any())


def attach_texture_atlas(
    source: Source,
    surface: SurfaceQuery,
    meshed_parts: list[MeshedPart],
    progress: ProgressCallback,
    config: AtlasConfig = DEFAULT_ATLAS_CONFIG,
) -> list[MeshedPart]:
    """Return `meshed_parts` with an atlas on each textured instance of a linked or implicit part.

    A part that occurs once and has the source's faces keeps the source's UVs.
    """
    if source.corner_uvs is None or source.face_pixels is None:
        return meshed_parts
    uv_field = _UVField(source, surface)
    part_instances: dict[MeshedPart, list[_Instance]] = {}
    for meshed_part in meshed_parts:
        if len(meshed_part.origins) > 1 or meshed_part.part.mesh is None:
            pairs = zip(meshed_part.part.matrices, meshed_part.origins, strict=True)
            part_instances[meshed_part] = [_Instance(uv_field, pose, item.faces) for pose, item in pairs]
    min_density = config.min_model_pixels / source.mesh.size
    densities = {part: _select_density(instances, min_density, config) for part, instances in part_instances.items()}
    pixel_counts = {
        part: part.mesh.triangle_areas.sum() * density**2 * len(part.origins) for part, density in densities.items()
    }
    total_count = max(sum(pixel_counts.values()), 1)

    baked_parts = {}
    completed_count = 0.0
    for part, instances in part_instances.items():
        progress("Baking textures", BAKING_PROGRESS + (1 - BAKING_PROGRESS) * completed_count / total_count)
        density = densities[part] * min(1, np.sqrt(config.max_total_pixels / total_count))
        atlases = _build_atlases(part.mesh, part.cap_face_count, instances, density, config)
        correspondences = [replace(item, baked=atlas) for item, atlas in zip(part.origins, atlases, strict=True)]
        baked_parts[part] = replace(part, origins=correspondences)
        completed_count += pixel_counts[part]
    return [baked_parts.get(part, part) for part in meshed_parts]


def compute_instance_atlases(
    mesh: Mesh,
    sources: list[Source],
    poses: list[FloatArray],
    source_faces: list[IntArray],
    config: AtlasConfig = DEFAULT_ATLAS_CONFIG,
) -> list[Atlas | None]:
    """Unwrap `mesh`, and locate its pixels on one source for each instance.

    Args:
        mesh: The part's mesh, with F faces.
        sources: The surface and UVs of each instance.
        poses: (4, 4) from `mesh` to each source.
        source_faces: For each source, (F,) its face under each face of `mesh`.
        config: Thresholds.

    Returns:
        Each instance's atlas, or None if it has no texture.
    """
    instances = [
        _Instance(_UVField(source, SurfaceQuery(source.mesh)), pose, faces)
        for source, pose, faces in zip(sources, poses, source_faces, strict=True)
    ]
    max_density = np.sqrt(config.max_total_pixels / max(len(instances) * mesh.triangle_areas.sum(), EPSILON))
    return _build_atlases(mesh, 0, instances, min(_select_density(instances, 0, config), max_density), config)


def _select_density(instances: list[_Instance], min_density: float, config: AtlasConfig) -> float:
    """Return the pixels per unit of the part's mesh, or 0 if no instance is textured."""
    densities = [
        max(min_density, instance.uv_field.estimate_texel_density(instance.source_faces, config))
        * float(compute_norms(instance.pose[:3, 0]))
        for instance in instances
        if instance.is_textured
    ]
    return config.oversampling * max(densities, default=0)


def _build_atlases(
    mesh: Mesh, cap_face_count: int, instances: list[_Instance], density: float, config: AtlasConfig
) -> list[Atlas | None]:
    if not any(instance.is_textured for instance in instances):
        return [None] * len(instances)
    density = max(density, config.min_part_pixels / max(mesh.size, EPSILON))
    model_size = instances[0].uv_field.mesh.size / float(compute_norms(instances[0].pose[:3, 0]))
    sampler = _LayoutSampler(mesh, cap_face_count, density, model_size, config)
    return [sampler.build_atlas(instance) if instance.is_textured else None for instance in instances]


class _UVField:
    """The source's UVs, extended to space by closest-point projection."""

    def __init__(self, source: Source, surface: SurfaceQuery) -> None:
        zeros = np.zeros(len(source.mesh.face_sizes), np.int64)
        self.mesh = source.mesh
        self.surface = surface
        self.uvs = np.zeros((len(self.mesh.corners), 2), np.float32) if source.corner_uvs is None else source.corner_uvs
        self.face_pixels = zeros if source.face_pixels is None else source.face_pixels
        self.face_materials = zeros if source.face_materials is None else source.face_materials

    def query_points(self, points: FloatArray, default_faces: IntArray) -> tuple[FloatArray, IntArray]:
        """Return the UV and triangle of the closest source point to each of (N, 3) `points`.

        Where that point has no texture, return the center of one triangle of its entry in (N,) `default_faces`.
        """
        _, triangles, closest_points = self.surface.find_closest_points(points)
        weights = self.mesh.compute_barycentric_weights(triangles, closest_points)
        is_untextured = self.face_pixels[self.mesh.triangle_faces[triangles]] == 0
        triangles[is_untextured] = self._get_first_triangles(default_faces[is_untextured])
        weights[is_untextured] = 1 / 3
        corner_uvs = self.uvs.take(self.mesh.triangle_corners.take(triangles, 0), 0)
        return np.nan_to_num(np.einsum("nk,nkd->nd", weights, corner_uvs)), triangles

    def compute_uv_frames(self, triangles: IntArray) -> tuple[FloatArray, FloatArray]:
        """Return the (N, 2, 3) directions of U and V, and the (N,) areas in UV space."""
        edges = np.diff(self.mesh.vertices.take(self.mesh.triangles.take(triangles, 0), 0), axis=1)
        uv_edges = np.diff(self.uvs.take(self.mesh.triangle_corners.take(triangles, 0), 0), axis=1)
        (u0, v0), (u1, v1) = uv_edges.transpose(1, 2, 0)
        determinants = u0 * v1 - v0 * u1
        adjugates = np.moveaxis(np.sign(determinants) * [[v1, -v0], [-u1, u0]], -1, 0)
        return adjugates @ edges, np.abs(determinants) / 2

    def estimate_texel_density(self, faces: IntArray, config: AtlasConfig) -> float:
        """Return the pixels per model unit on source `faces`."""
        faces = faces[self.face_pixels[faces] > 0]
        faces = faces[:: 1 + len(faces) // config.max_density_faces]
        triangles = self._get_first_triangles(faces)
        pixel_area = np.nan_to_num(self.compute_uv_frames(triangles)[1]) @ self.face_pixels[faces].astype(np.int64) ** 2
        return float(np.sqrt(pixel_area / max(self.mesh.triangle_areas[triangles].sum(), EPSILON)))

    def _get_first_triangles(self, faces: IntArray) -> IntArray:
        return self.mesh.face_starts[faces] - 2 * faces


class _LayoutSampler:
    """A part's UV layout, with the position of each of its N used pixels in the part's frame."""

    def __init__(self, mesh: Mesh, cap_face_count: int, density: float, model_size: float, config: AtlasConfig) -> None:
        charts = unwrap_mesh(replace(mesh, vertices=mesh.vertices * density), config.max_image_size, config.charts)
        height, width = charts.pixel_triangles.shape
        pixels = np.flatnonzero(charts.pixel_triangles >= 0).astype(np.int32)
        self._config = config
        self._pixels = pixels
        self._width = width
        self._triangles = charts.pixel_triangles.take(pixels)
        self._triangle_faces = mesh.triangle_faces
        self._gradients = charts.pixel_gradients / density
        self._tangent_frames = _orthonormalize_frames(self._gradients)
        first_pixels = charts.corner_positions[mesh.triangle_corners[:, 0]] - 0.5
        first_points = mesh.vertices[mesh.triangles[:, 0]]
        self._plane_origins = first_points - np.einsum("tk,tkd->td", first_pixels, self._gradients)

        is_cap = self._triangles >= len(mesh.triangles) - cap_face_count  # Caps are triangles.
        cap_weights = np.zeros(len(pixels), np.float32)
        if cap_face_count:
            rim_distances = _compute_rim_distances(mesh, cap_face_count, self._compute_points(np.flatnonzero(is_cap)))
            cap_weights[is_cap] = np.interp(rim_distances / model_size, config.cap_fade_range, (0, 1))
        corner_uvs = (charts.corner_positions / (width, height)).astype(np.float32)
        is_exposed = ~is_cap & charts.is_covered.take(pixels)
        self._layout = UVLayout((width, height), corner_uvs, pixels, is_exposed, cap_weights)
        self._block_pixels, self._block_probes = _find_blocks(charts.pixel_triangles >= 0, config.block_size)

    def build_atlas(self, instance: _Instance) -> Atlas:
        """Look up each pixel of one instance. Only probes, and blocks with a seam, need a closest-point query."""
        count = len(self._layout.pixels)
        atlas = Atlas(
            self._layout, np.empty((count, 2), np.float32), np.empty(count, np.int16), np.empty((count, 2, 2), np.int8)
        )
        resolutions = np.empty(count, np.float32)
        is_pending = np.ones(count, bool)
        is_pending[self._block_probes] = False
        self._query_pixels(instance, np.flatnonzero(~is_pending), atlas, resolutions)

        probes = self._block_probes
        probe_uvs = atlas.uvs.take(probes, 0)
        errors = compute_norms(probe_uvs[:, :4].mean(1) - probe_uvs[:, 4]) * resolutions[probes[:, 4]]
        materials = atlas.materials[probes]
        is_continuous = (errors <= self._config.max_interpolation_error) & (materials == materials[:, 4:]).all(1)
        block_pixels = self._block_pixels[is_continuous]
        atlas.uvs[block_pixels] = _compute_bilinear_weights(self._config.block_size) @ probe_uvs[is_continuous, :4]
        atlas.materials[block_pixels] = materials[is_continuous, 4:]
        atlas.tangent_rotations[block_pixels] = atlas.tangent_rotations[probes[is_continuous, 4:]]
        is_pending[block_pixels] = False
        self._query_pixels(instance, np.flatnonzero(is_pending), atlas, resolutions)
        return atlas

    def _compute_points(self, indices: IntArray) -> FloatArray:
        triangles = self._triangles[indices]
        rows, columns = np.divmod(self._pixels[indices, None], self._width)
        gradients = self._gradients.take(triangles, 0)
        return self._plane_origins.take(triangles, 0) + columns * gradients[:, 0] + rows * gradients[:, 1]

    def _query_pixels(self, instance: _Instance, indices: IntArray, atlas: Atlas, resolutions: FloatArray) -> None:
        """Fill these rows of `atlas`, and of (N,) `resolutions` with the source's pixels per UV unit."""
        uv_field = instance.uv_field
        for start in range(0, len(indices), PIXELS_PER_BATCH):
            batch = indices[start : start + PIXELS_PER_BATCH]
            triangles = self._triangles[batch]
            points = self._compute_points(batch)
            default_faces = instance.source_faces[self._triangle_faces[triangles]]
            uvs, source_triangles = uv_field.query_points(transform_points(instance.pose, points), default_faces)
            faces = uv_field.mesh.triangle_faces[source_triangles]
            atlas.uvs[batch] = uvs
            atlas.materials[batch] = uv_field.face_materials[faces]
            resolutions[batch] = uv_field.face_pixels[faces]

            # A run of pixels on the same pair of triangles shares one rotation.
            is_run_start = np.append(True, (np.diff(triangles) != 0) | (np.diff(source_triangles) != 0))
            directions = uv_field.compute_uv_frames(source_triangles[is_run_start])[0]
            local_directions = (directions.reshape(-1, 3) @ instance.pose[:3, :3]).reshape(-1, 2, 3)
            frames = self._tangent_frames.take(triangles[is_run_start], 0)
            rotations = frames @ _orthonormalize_frames(local_directions).swapaxes(1, 2)
            quantized = np.rint(INT8_UNIT * np.nan_to_num(rotations)).astype(np.int8)
            atlas.tangent_rotations[batch] = quantized.take(np.cumsum(is_run_start, dtype=np.int64) - 1, 0)


def _compute_rim_distances(mesh: Mesh, cap_face_count: int, points: FloatArray) -> FloatArray:
    """Return the distance from (N, 3) `points` to the faces of the surface that touch a cap."""
    is_cap_vertex = np.bincount(mesh.corners[-3 * cap_face_count :], minlength=len(mesh.vertices)) > 0
    touches_cap = np.logical_or.reduceat(is_cap_vertex[mesh.corners], mesh.face_starts)
    rim_faces = np.flatnonzero(touches_cap[:-cap_face_count])
    return SurfaceQuery(mesh.select_faces(rim_faces)).find_closest_points(points)[0]


def _find_blocks(is_used: BoolArray, size: int) -> tuple[IntArray, IntArray]:
    """Tile a (height, width) mask with square blocks, and keep the B blocks that it covers.

    Returns:
        Indices among the used pixels: each block's pixels in row-major order, (B, size * size), and its probes,
        (B, 5). These are its four corners, which it shares with its neighbors, and then its center.
    """
    indices = np.where(is_used, np.cumsum(is_used, dtype=np.int32).reshape(is_used.shape) - 1, -1)
    windows = np.lib.stride_tricks.sliding_window_view(indices, (size + 1, size + 1))[::size, ::size]
    windows = windows[windows.min((2, 3)) >= 0]
    probes = windows[:, [0, 0, size, size, size // 2], [0, size, 0, size, size // 2]]
    return windows[:, :size, :size].reshape(-1, size * size), probes


def _compute_bilinear_weights(size: int) -> FloatArray:
    """Return (size * size, 4) the weight of each corner of a block at each of its pixels."""
    fractions = np.arange(size, dtype=np.float32) / size
    weights = np.stack([1 - fractions, fractions], 1)
    return np.kron(weights, weights)


def _orthonormalize_frames(frames: FloatArray) -> FloatArray:
    """Apply Gram-Schmidt to (N, 2, 3) U and V directions, which gives a normal map's tangent and bitangent."""
    tangents = normalize_vectors(frames[:, 0])
    bitangents = normalize_vectors(frames[:, 1] - dot(frames[:, 1], tangents)[:, None] * tangents)
    return np.stack([tangents, bitangents], 1)
