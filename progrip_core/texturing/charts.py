"""UV unwrapping by box projection, with shelf packing and rasterization of the charts."""

from dataclasses import dataclass

import numpy as np
from scipy import ndimage
from scipy.sparse import csr_array

from progrip_core.geometry.arrays import BoolArray, FloatArray, IntArray, concatenate_ranges, cross, normalize_vectors
from progrip_core.geometry.labels import label_connected_components, relabel_consecutive
from progrip_core.geometry.mesh import Mesh

# (6, 3, 3) the right, up and view directions of each side of a box.
VIEW_FRAMES = np.array([np.roll(np.eye(3), axis, 1) * [[sign], [1], [sign]] for axis in range(3) for sign in (1, -1)])


@dataclass(frozen=True)
class ChartConfig:
    """Parameters of unwrapping."""

    margin: int = 3  # Pixels around each chart that continue its surface, for texture filtering.
    min_projection_cosine: float = 0.3  # Limits the stretch of a pixel on a steep triangle.
    view_cosine_factor: float = 1.5  # Faces get a stricter limit, since their triangles may tilt further.
    smoothing_steps: int = 3  # Keeps noisy normals from producing tiny charts.
    face_normal_weight: float = 0.2  # Breaks ties of the smoothed normal.
    max_attempts: int = 5  # Of overlap removal, and of packing; both usually converge in two.
    shrink_factor: float = 0.97  # Margins do not shrink with the charts.
    packing_overhead: float = 1.1  # The area that shelves waste.


DEFAULT_CHART_CONFIG = ChartConfig()


@dataclass(frozen=True)
class ChartLayout:
    """The placement of a mesh's faces in one image."""

    corner_positions: FloatArray  # (C, 2) in pixels.
    pixel_triangles: IntArray  # (height, width) the triangle on or beside each pixel, or -1.
    is_covered: BoolArray  # (height, width) whether the pixel's center is on a triangle.
    pixel_gradients: FloatArray  # (T, 2, 3) the displacement on each triangle for one pixel right and one up.


def unwrap_mesh(mesh: Mesh, longest_side: int, config: ChartConfig = DEFAULT_CHART_CONFIG) -> ChartLayout:
    """Lay out `mesh` at one pixel per unit, or less if the image would exceed `longest_side` pixels."""
    views = _select_views(mesh, config)
    projected = np.einsum("cij,cj->ci", VIEW_FRAMES[views[mesh.corner_faces], :2], mesh.vertices[mesh.corners])
    layers = np.zeros(len(views), np.int64)
    attempt = 1
    while True:
        face_keys = layers * len(VIEW_FRAMES) + views
        nodes = relabel_consecutive(face_keys[mesh.corner_faces] * len(mesh.vertices) + mesh.corners)
        charts = label_connected_components(nodes.max() + 1, nodes, nodes[mesh.next_corners])[nodes]
        positions, is_rotated, scale, shape = _pack_charts(projected, charts, longest_side, config)
        pixels, triangles = _rasterize_triangles(positions[mesh.triangle_corners], shape[1])
        image = np.full(shape, -1, np.int32)
        image.ravel()[pixels] = triangles
        # A helical chart overlaps itself. The faces that lose their pixels move to another chart.
        faces = mesh.triangle_faces[triangles]
        visible_faces = mesh.triangle_faces[image.ravel()[pixels]]
        is_occluded = np.bincount(faces[faces != visible_faces], minlength=len(views)) > 1
        if not is_occluded.any() or attempt >= config.max_attempts:
            break
        layers += is_occluded
        attempt += 1

    frames = VIEW_FRAMES[views[mesh.triangle_faces]]
    view_normals = np.einsum("tij,tj->ti", frames, normalize_vectors(mesh.triangle_area_vectors))
    slopes = view_normals[:, :2] / view_normals[:, 2:].clip(config.min_projection_cosine)
    gradients = frames[:, :2] - slopes[..., None] * frames[:, 2:]
    gradients = np.where(is_rotated[mesh.triangle_corners[:, :1], None], gradients[:, ::-1] * [[1], [-1]], gradients)
    is_covered = image >= 0
    image = _dilate_charts(image, positions[mesh.triangle_corners], config.margin)
    return ChartLayout(positions, image, is_covered, gradients / scale)


def _select_views(mesh: Mesh, config: ChartConfig) -> IntArray:
    """Return the (F,) index into VIEW_FRAMES that best suits each face and its neighborhood."""
    points = mesh.vertices[mesh.corners]
    area_vectors = np.add.reduceat(cross(points, points[mesh.next_corners]), mesh.face_starts)
    shape = (len(mesh.face_sizes), len(mesh.vertices))
    incidence = csr_array((np.ones(len(points)), (mesh.corner_faces, mesh.corners)), shape)
    smoothed = area_vectors
    for _ in range(config.smoothing_steps):
        smoothed = incidence @ (incidence.T @ smoothed)
    cosines = normalize_vectors(area_vectors) @ VIEW_FRAMES[:, 2].T
    scores = normalize_vectors(smoothed) @ VIEW_FRAMES[:, 2].T + config.face_normal_weight * cosines
    return np.where(cosines > config.view_cosine_factor * config.min_projection_cosine, scores, -np.inf).argmax(1)


def _pack_charts(
    projected: FloatArray, charts: IntArray, longest_side: int, config: ChartConfig
) -> tuple[FloatArray, BoolArray, float, tuple[int, int]]:
    """Return each corner's position and whether its chart is rotated to landscape, the scale, and the image shape."""
    order = np.argsort(charts, kind="stable")
    starts = np.flatnonzero(np.diff(charts[order], prepend=-1))
    lower = np.minimum.reduceat(projected[order], starts)
    upper = np.maximum.reduceat(projected[order], starts)
    is_rotated = ((upper - lower).argmax(1) == 1)[charts]
    rotated = np.column_stack([projected[:, 1] - lower[charts, 1], upper[charts, 0] - projected[:, 0]])
    local_positions = np.where(is_rotated[:, None], rotated, projected - lower[charts])
    extents = np.sort(upper - lower)[:, ::-1]
    scale = 1.0
    origins, shape = _pack_shelves(extents, config)
    for _ in range(config.max_attempts - 1):
        if max(shape) <= longest_side:
            break
        scale *= config.shrink_factor * longest_side / max(shape)
        origins, shape = _pack_shelves(extents * scale, config)
    return local_positions * scale + origins[charts] + config.margin + 0.5, is_rotated, scale, shape


def _pack_shelves(extents: FloatArray, config: ChartConfig) -> tuple[IntArray, tuple[int, int]]:
    """Pack (N, 2) widths and heights with margins, tallest first; return their origins and the image shape."""
    sizes = np.ceil(extents).astype(np.int64) + 2 * config.margin + 1
    order = np.argsort(-sizes[:, 1], kind="stable")
    width = int(max(sizes[:, 0].max(), np.sqrt(config.packing_overhead * sizes.prod(1).sum())))
    offsets = np.concatenate([[0], np.cumsum(sizes[order, 0])])
    origins = np.zeros_like(sizes)
    start = 0
    height = 0
    while start < len(order):
        end = int(np.searchsorted(offsets, offsets[start] + width, "right")) - 1
        origins[order[start:end], 0] = offsets[start:end] - offsets[start]
        origins[order[start:end], 1] = height
        height += int(sizes[order[start], 1])
        start = end
    return origins, (height, width)


def _rasterize_triangles(positions: FloatArray, width: int) -> tuple[IntArray, IntArray]:
    """Return the flat index of each pixel whose center is in one of the (T, 3, 2) triangles, and that triangle."""
    positions = np.take_along_axis(positions, positions[..., 1:].argsort(1), 1) - 0.5
    first_rows, end_rows = np.ceil(positions[:, [0, 2], 1]).astype(np.int64).T
    triangles = np.repeat(np.arange(len(positions)), end_rows - first_rows)
    rows = concatenate_ranges(first_rows, end_rows - first_rows)
    bottom, middle, top = positions[triangles].swapaxes(0, 1)

    def intersect_rows(start: FloatArray, end: FloatArray) -> FloatArray:
        return start[:, 0] + (rows - start[:, 1]) * (end[:, 0] - start[:, 0]) / (end[:, 1] - start[:, 1])

    is_lower = (rows < middle[:, 1])[:, None]
    short_edge = intersect_rows(np.where(is_lower, bottom, middle), np.where(is_lower, middle, top))
    starts, ends = np.ceil(np.sort([intersect_rows(bottom, top), short_edge], axis=0)).astype(np.int64)
    pixels = concatenate_ranges(rows * width + starts, ends - starts)
    return pixels, np.repeat(triangles.astype(np.int32), ends - starts)


def _dilate_charts(image: IntArray, positions: FloatArray, margin: int) -> IntArray:
    """Grow the charts by `margin` pixels. Slivers may cover no pixel center, so their key points are marked first."""
    edge_midpoints = (positions + np.roll(positions, 1, 1)) / 2
    for points in (positions.mean(1), *positions.swapaxes(0, 1), *edge_midpoints.swapaxes(0, 1)):
        columns, rows = points.astype(np.int64).T
        image[rows, columns] = np.where(image[rows, columns] < 0, np.arange(len(rows)), image[rows, columns])
    for _ in range(margin):
        image = np.where(image < 0, ndimage.maximum_filter(image, 3), image)
    return image
