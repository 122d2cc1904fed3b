"""Location of cut or posed faces on the source mesh, for the transfer of UVs, colors and materials."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from progrip_core.geometry.arrays import (
    TINY,
    BoolArray,
    FloatArray,
    IntArray,
    apply_blockwise,
    compute_norms,
    factorize_keys,
)
from progrip_core.geometry.clipping import ClippableMesh
from progrip_core.geometry.labels import group_indices, label_vertex_components
from progrip_core.geometry.mesh import Mesh
from progrip_core.geometry.proximity import SurfaceQuery
from progrip_core.geometry.transforms import transform_points
from progrip_core.geometry.winding import has_reversed_winding
from progrip_core.result import Source, SourceCorrespondence

BARYCENTRIC_EPSILON = 1e-9
UV_EPSILON = 1e-6
# (2, 3) the change of barycentric weights for a step along two perpendicular axes of an equilateral triangle.
BARYCENTRIC_AXES = np.array([[1, -0.5, -0.5], [0, 0.75**0.5, -(0.75**0.5)]])


@dataclass(frozen=True)
class CorrespondenceConfig:
    """Thresholds of the source correspondence."""

    seam_jump_ratio: float = 0.6  # Of a corner's UV distance to its face center; distortion stays below this.
    max_local_edge_ratio: float = 4.0  # An edge this many source triangles long may cross surface that no end samples.
    max_uv_stretch: float = 1.5  # An edge that is longer in UV space, relative to the source's scale, may cross a seam.
    cap_patch_radius: float = 0.1  # In barycentric units. A cap shows a patch of texture that is nearly one color.


DEFAULT_CORRESPONDENCE_CONFIG = CorrespondenceConfig()


class SourceLocations(NamedTuple):
    """Where the leading faces of a cut mesh lie on the source. The faces after them are caps."""

    intact_faces: IntArray  # The source face that each of the first faces is, corner for corner.
    fragment_triangles: IntArray  # The source triangle that contains each of the next faces, which are triangles.


def restore_polygons(mesh: Mesh, clipped: ClippableMesh, in_place_count: int) -> tuple[Mesh, SourceLocations]:
    """Rebuild the polygons that no cut touched.

    Args:
        mesh: The source mesh.
        clipped: Triangles cut from it.
        in_place_count: The number of leading triangles of `clipped` that still lie on their source triangles.

    Returns:
        The polygon mesh, and the source location of its faces that are in place.
    """
    source_triangles = clipped.source_triangles
    is_in_place = np.arange(len(clipped.triangles)) < in_place_count
    is_intact = is_in_place & apply_blockwise(
        lambda new, old: (clipped.vertices.take(new, 0) == mesh.vertices.take(mesh.triangles[old], 0)).all((1, 2)),
        clipped.triangles,
        source_triangles,
    )
    source_faces = mesh.triangle_faces[source_triangles]
    is_face_intact = np.bincount(source_faces[is_intact], minlength=len(mesh.face_sizes)) == mesh.face_sizes - 2
    is_face_intact[mesh.corner_faces[mesh.repeated_corners]] = False  # A polygon pinched by welding stays triangulated.
    is_restored = is_intact & is_face_intact[source_faces]
    restored_faces = np.flatnonzero(is_face_intact)

    corner_vertices = np.zeros(len(mesh.corners), np.int64)
    corners = mesh.triangle_corners[source_triangles[is_restored]]
    corner_vertices[corners] = clipped.triangles[is_restored]
    polygon_corners = mesh.get_face_corners(restored_faces)
    triangles = clipped.triangles[~is_restored]
    tessellation = mesh.get_face_tessellation(restored_faces)
    if tessellation is not None:  # `clipped` is oriented outward, but each face keeps its source winding.
        is_reversed = has_reversed_winding(mesh.triangle_corners[source_triangles[~is_restored]])
        triangles = np.where(is_reversed, triangles[:, ::-1], triangles)
        tessellation = np.where(has_reversed_winding(tessellation), tessellation[:, ::-1], tessellation)
        tessellation = np.concatenate([tessellation, len(polygon_corners) + np.arange(triangles.size).reshape(-1, 3)])
    face_sizes = np.append(mesh.face_sizes[restored_faces], np.full(len(triangles), 3))
    restored = Mesh(clipped.vertices, np.append(corner_vertices[polygon_corners], triangles), face_sizes, tessellation)
    return restored, SourceLocations(restored_faces, source_triangles[is_in_place & ~is_restored])


def compute_instance_correspondences(
    source: Source,
    surface: SurfaceQuery,
    mesh: Mesh,
    locations: SourceLocations,
    poses: FloatArray,
    config: CorrespondenceConfig = DEFAULT_CORRESPONDENCE_CONFIG,
) -> list[SourceCorrespondence]:
    """Locate each instance of a cut mesh on the source. Each cap maps into one source triangle beside its rim.

    Args:
        source: The input model.
        surface: Closest-point queries on `source.mesh`.
        mesh: The prototype, in model space, from `restore_polygons`.
        locations: The other output of `restore_polygons`.
        poses: (M, 4, 4) from the prototype to each instance. The first is the identity.
        config: Thresholds.
    """
    face_count = len(locations.intact_faces) + len(locations.fragment_triangles)
    corner_count = len(mesh.corners) - 3 * (len(mesh.face_sizes) - face_count)
    uncapped = Mesh(mesh.vertices, mesh.corners[:corner_count], mesh.face_sizes[:face_count])
    anchors, cap_indices, cap_weights = _parameterize_caps(uncapped, mesh.corners[corner_count:].reshape(-1, 3), config)
    correspondences = []
    for index, pose in enumerate(poses):
        if index:
            correspondence = compute_source_correspondence(source, surface, uncapped, pose, config)
        else:
            correspondence = _locate_prototype(source.mesh, uncapped, locations)
        if len(anchors):
            triangles = surface.find_closest_points(transform_points(pose, anchors))[1][cap_indices]
            correspondence = _append_triangles(source.mesh, correspondence, triangles, cap_weights)
        correspondences.append(correspondence)
    return correspondences


def compute_source_correspondence(
    source: Source,
    surface: SurfaceQuery,
    mesh: Mesh,
    pose: FloatArray,
    config: CorrespondenceConfig = DEFAULT_CORRESPONDENCE_CONFIG,
) -> SourceCorrespondence:
    """Locate each face and corner of a posed mesh on the source, by closest points.

    Args:
        source: The input model.
        surface: Closest-point queries on `source.mesh`.
        mesh: The mesh to locate.
        pose: (4, 4) from `mesh` to the source.
        config: Seam thresholds.

    Returns:
        A barycentric correspondence in which no face straddles a UV seam.
    """
    source_mesh = source.mesh
    _, vertex_triangles, closest_points = surface.find_closest_points(transform_points(pose, mesh.vertices))
    vertex_weights = _snap_weights(source_mesh.compute_barycentric_weights(vertex_triangles, closest_points))
    vertex_corners = source_mesh.triangle_corners.take(vertex_triangles, 0).astype(np.int32)
    corners = vertex_corners.take(mesh.corners, 0)
    weights = vertex_weights.take(mesh.corners, 0)
    face_triangles = vertex_triangles[mesh.corners[mesh.face_starts]]
    if not source.has_appearance and source.corner_uvs is None:  # Any nearby face will do.
        return SourceCorrespondence(source_mesh.triangle_faces[face_triangles], corners, weights)

    is_ambiguous = _find_ambiguous_faces(source, mesh, vertex_triangles, vertex_weights, closest_points, config)
    faces = np.flatnonzero(is_ambiguous)
    face_triangles[faces] = surface.find_closest_points(transform_points(pose, _compute_centers(mesh, faces)))[1]
    if source.corner_uvs is not None:
        # A corner whose UV is far from the extrapolation of its face's triangle lies across a seam.
        rows = mesh.get_face_corners(faces)
        references = face_triangles[faces].repeat(mesh.face_sizes[faces])
        reference_corners = source_mesh.triangle_corners[references]
        extrapolated = source_mesh.compute_barycentric_weights(references, closest_points[mesh.corners[rows]])
        uvs = source.corner_uvs.take(np.stack([reference_corners, corners[rows]]), 0)
        expected, actual = np.einsum("snk,snkd->snd", np.stack([extrapolated, weights[rows]]), uvs)
        max_jumps = config.seam_jump_ratio * compute_norms(expected - uvs[0].mean(1)) + UV_EPSILON
        crosses_seam = compute_norms(actual - expected) > max_jumps
        corners[rows[crosses_seam]] = reference_corners[crosses_seam]
        weights[rows[crosses_seam]] = _snap_weights(extrapolated[crosses_seam])
    return SourceCorrespondence(source_mesh.triangle_faces[face_triangles], corners, weights)


def restrict_to_one_object(
    source: Source, correspondence: SourceCorrespondence, mesh: Mesh, pose: FloatArray
) -> SourceCorrespondence:
    """Locate a posed mesh again if its barycentric `correspondence` spans several objects, on the most sampled one.

    Where objects touch or overlap, some of the closest points are on a neighbor, which has other attributes.
    """
    if source.face_objects is None:
        return correspondence
    sampled_faces = np.append(correspondence.faces, source.mesh.corner_faces[correspondence.corners[:, 0]])
    objects, sample_counts = np.unique(source.face_objects[sampled_faces], return_counts=True)
    if len(objects) == 1:
        return correspondence
    faces = np.flatnonzero(source.face_objects == objects[sample_counts.argmax()])
    object_source = source.select_faces(faces, source.mesh.select_faces(faces))
    local = compute_source_correspondence(object_source, SurfaceQuery(object_source.mesh), mesh, pose)
    return local.map_indices(faces, source.mesh.get_face_corners(faces).astype(np.int32))


def _find_ambiguous_faces(
    source: Source,
    mesh: Mesh,
    triangles: IntArray,
    weights: FloatArray,
    points: FloatArray,
    config: CorrespondenceConfig,
) -> BoolArray:
    """Return (F,) the faces that may span a seam or a material boundary, given each vertex's closest source point."""
    starts = mesh.corners
    ends = starts[mesh.next_corners]
    lengths = apply_blockwise(
        lambda start, end: compute_norms(points.take(start, 0) - points.take(end, 0)), starts, ends
    )
    triangle_sizes = np.sqrt(2 * source.mesh.triangle_areas[triangles])
    is_ambiguous = lengths > config.max_local_edge_ratio * triangle_sizes[starts]
    if source.face_materials is not None:
        materials = source.face_materials[source.mesh.triangle_faces[triangles]]
        is_ambiguous |= materials[starts] != materials[ends]
    if source.corner_uvs is not None:
        triangle_uvs = source.corner_uvs.take(source.mesh.triangle_corners.take(triangles, 0), 0)
        (u0, v0), (u1, v1) = np.diff(triangle_uvs, axis=1).transpose(1, 2, 0)
        uv_scales = np.sqrt(np.abs(u0 * v1 - v0 * u1)) / triangle_sizes.clip(TINY)
        uvs = np.einsum("vk,vkd->vd", weights, triangle_uvs)
        uv_lengths = compute_norms(uvs.take(starts, 0) - uvs.take(ends, 0))
        is_ambiguous |= uv_lengths > config.max_uv_stretch * uv_scales[starts] * lengths + UV_EPSILON
    return np.logical_or.reduceat(is_ambiguous, mesh.face_starts)


def _compute_centers(mesh: Mesh, faces: IntArray) -> FloatArray:
    return Mesh(mesh.vertices, mesh.corners[mesh.get_face_corners(faces)], mesh.face_sizes[faces]).face_centers


def _locate_prototype(source_mesh: Mesh, mesh: Mesh, locations: SourceLocations) -> SourceCorrespondence:
    """Return the correspondence of faces that are in place. Only fragments of faces need barycentric weights."""
    faces, triangles = locations
    intact = SourceCorrespondence(faces, source_mesh.get_face_corners(faces))
    if not len(triangles):
        return intact
    points = mesh.vertices[mesh.corners[len(intact.corners) :]]
    weights = _snap_weights(source_mesh.compute_barycentric_weights(triangles.repeat(3), points))
    return _append_triangles(source_mesh, intact, triangles, weights)


def _append_triangles(
    source_mesh: Mesh, correspondence: SourceCorrespondence, triangles: IntArray, weights: FloatArray
) -> SourceCorrespondence:
    """Append T triangular faces, each within one of the (T,) source `triangles` at (3T, 3) `weights`."""
    count = len(correspondence.corners)
    corners = np.empty((count + len(weights), 3), np.int32)
    corners[:count] = correspondence.corners[:, None] if correspondence.weights is None else correspondence.corners
    corners[count:] = source_mesh.triangle_corners[triangles.repeat(3)]
    all_weights = np.empty(corners.shape, np.float32)
    all_weights[:count] = (1, 0, 0) if correspondence.weights is None else correspondence.weights
    all_weights[count:] = weights
    faces = np.append(correspondence.faces, source_mesh.triangle_faces[triangles])
    return SourceCorrespondence(faces, corners, all_weights)


def _parameterize_caps(
    uncapped: Mesh, cap_triangles: IntArray, config: CorrespondenceConfig
) -> tuple[FloatArray, IntArray, FloatArray]:
    """Project each of the K connected caps along its normal into the middle of a triangle.

    Args:
        uncapped: The faces that are not caps, on the vertices of the whole mesh.
        cap_triangles: (T, 3) vertex indices.
        config: The size of the projection.

    Returns:
        The center of the largest face at each cap's rim, (K, 3), the cap of each triangle, (T,), and the barycentric
        weights of the triangles' corners, (3T, 3).
    """
    cap_indices = np.zeros(len(cap_triangles), np.int64)
    weights = np.zeros((len(cap_triangles), 3, 3), np.float32)
    if not len(cap_triangles):
        return np.zeros((0, 3)), cap_indices, weights.reshape(-1, 3)
    vertices, local_triangles = factorize_keys(cap_triangles)
    labels = label_vertex_components(len(vertices), local_triangles)
    vertex_labels = np.full(len(uncapped.vertices), -1, np.int64)
    vertex_labels[vertices] = labels
    rim_corners = np.flatnonzero(vertex_labels[uncapped.corners] >= 0)
    rim_labels = vertex_labels[uncapped.corners[rim_corners]]
    rim_faces = uncapped.select_faces(np.searchsorted(uncapped.face_starts, rim_corners, "right") - 1)
    rim_areas = compute_norms(rim_faces.compute_face_area_vectors())

    anchors = []
    for index, triangles in enumerate(group_indices(labels[local_triangles[:, 0]])):
        is_adjacent = rim_labels == labels[local_triangles[triangles[0], 0]]
        anchors.append(rim_faces.face_centers[np.where(is_adjacent, rim_areas, -1).argmax()])
        points = uncapped.vertices[cap_triangles[triangles].ravel()]
        points -= points.mean(0)
        projected = points @ np.linalg.eigh(points.T @ points)[1][:, 1:]
        projected *= config.cap_patch_radius / max(compute_norms(projected).max(), TINY)
        cap_indices[triangles] = index
        weights[triangles] = (1 / 3 + projected @ BARYCENTRIC_AXES).reshape(-1, 3, 3)
    return np.array(anchors), cap_indices, weights.reshape(-1, 3)


def _snap_weights(weights: FloatArray) -> FloatArray:
    rounded = weights.round()
    return np.where(np.abs(weights - rounded) < BARYCENTRIC_EPSILON, rounded, weights).astype(np.float32)
