"""Closed solids for corrections: capping a subset of the source's faces, and the boolean union of parts."""

from dataclasses import dataclass, field, replace

import numpy as np
from manifold3d import Manifold, Mesh64
from scipy.spatial import cKDTree

from progrip_core.fused.membranes import MembraneBuilder, MembraneConfig
from progrip_core.fused.partition import Partition
from progrip_core.fused.segments import close_segments
from progrip_core.geometry.arrays import BoolArray, FloatArray, IntArray, dot, factorize_keys, normalize_vectors
from progrip_core.geometry.clipping import ClippableMesh
from progrip_core.geometry.labels import (
    group_indices,
    label_connected_components,
    label_vertex_components,
    relabel_consecutive,
)
from progrip_core.geometry.mesh import Mesh
from progrip_core.geometry.point_cloud import SurfaceSamples
from progrip_core.geometry.proximity import SurfaceQuery
from progrip_core.geometry.sampling import DEFAULT_SAMPLE_COUNT, sample_surface
from progrip_core.geometry.topology import encode_edge_keys, weld_vertices
from progrip_core.geometry.winding import WindingVolume
from progrip_core.result import Source, SourceCorrespondence
from progrip_core.texturing.correspondence import compute_instance_correspondences, restore_polygons


@dataclass(frozen=True)
class SolidConfig:
    """Lengths are fractions of the mesh's longest side."""

    weld_tolerance: float = 1e-5  # Closes the seams of a polygon soup, and covers float32 rounding.
    cap_offset: float = 1e-4  # Caps that coincide must overlap by more than rounding, or a slit would remain.
    max_sliver_thickness: float = 5e-4  # Where two rims cross, the union can detach slivers about this thin.
    max_sliver_area: float = 1e-3  # Of the squared size. A larger thin component is a part, such as a leaf.
    max_fill_round_count: int = 4  # Filling a pinched vertex can pinch another.
    membranes: MembraneConfig = field(default_factory=MembraneConfig)


DEFAULT_SOLID_CONFIG = SolidConfig()


def close_face_sets(
    mesh: Mesh, face_sets: list[IntArray], config: SolidConfig = DEFAULT_SOLID_CONFIG
) -> list[tuple[Mesh, SourceCorrespondence, int]]:
    """Extract each set of faces, with caps where it is cut from the rest of `mesh`.

    Returns:
        For each set: its mesh, the correspondence to `mesh`, and the number of caps, which are its last faces.
    """
    volume = WindingVolume(weld_vertices(mesh, np.zeros_like(mesh.face_sizes), config.weld_tolerance * mesh.size))
    points, triangles = sample_surface(volume.mesh, DEFAULT_SAMPLE_COUNT)
    samples = SurfaceSamples(points, normalize_vectors(volume.mesh.triangle_area_vectors[triangles]))
    builder = MembraneBuilder(volume, samples, config.membranes)
    partition = Partition(ClippableMesh.from_mesh(volume.mesh))
    solids = []
    for faces in face_sets:
        partition.labels = np.isin(mesh.triangle_faces, faces).astype(np.int64)
        _fill_pinched_vertices(partition, config.max_fill_round_count)
        (segment,) = close_segments(partition, np.ones(1, np.int64), builder).values()
        surface_count = segment.surface_triangle_count
        closed, correspondence = _locate_triangles(volume.mesh, volume.surface, segment.mesh, surface_count)
        solids.append((closed, correspondence, len(segment.mesh.triangles) - surface_count))
    return solids


def compute_solid_union(
    mesh: Mesh, face_operands: IntArray, is_cap: BoolArray, config: SolidConfig = DEFAULT_SOLID_CONFIG
) -> tuple[Mesh, SourceCorrespondence]:
    """Compute the union of the operands that are closed. The others, and faces that nothing cuts, stay as they are.

    Args:
        mesh: All operands.
        face_operands: (F,) the operand of each face.
        is_cap: (F,) the faces that close a cut.
        config: Thresholds.

    Returns:
        The union, and its correspondence to `mesh`.
    """
    mesh = weld_vertices(mesh, face_operands, config.weld_tolerance * mesh.size)
    mesh, face_operands, is_joint = _weld_coincident_rims(mesh, face_operands, is_cap, config)
    is_cap_triangle = (is_cap & ~is_joint)[mesh.triangle_faces]
    caps, cap_vertices = ClippableMesh.from_mesh(mesh).select_triangles(is_cap_triangle)
    vertices = mesh.vertices.copy()
    vertices[cap_vertices] += config.cap_offset * mesh.size * caps.compute_vertex_normals()
    mesh = replace(mesh, vertices=vertices)

    triangles = ClippableMesh.from_mesh(mesh).select_triangles(~is_joint[mesh.triangle_faces])[0]
    solids = []
    outputs = []
    for group in group_indices(face_operands[mesh.triangle_faces[triangles.source_triangles]]):
        operand = triangles.select_triangles(group)[0]
        (solids if _is_solid(operand) else outputs).append(operand)
    if solids:
        union = _align_corners(mesh, _remove_overlaps(ClippableMesh.concatenate(solids)))
        outputs.append(_remove_cap_residue(union, is_cap_triangle, config))
    output = ClippableMesh.concatenate(outputs)
    return _locate_triangles(mesh, SurfaceQuery(mesh), output, len(output.triangles))


def _fill_pinched_vertices(partition: Partition, max_round_count: int) -> None:
    """Give label 1 all triangles around each vertex that its border passes twice, where caps would not be manifold."""
    mesh = partition.mesh
    for _ in range(max_round_count):
        half_edges = partition.find_cut_half_edges()
        starts, _ = partition.get_endpoints(half_edges[partition.labels[half_edges // 3] == 1])
        is_pinched = np.bincount(starts, minlength=len(mesh.vertices)) > 1
        if not is_pinched.any():
            return
        partition.labels[is_pinched[mesh.triangles].any(1)] = 1


def _locate_triangles(
    mesh: Mesh, surface: SurfaceQuery, triangles: ClippableMesh, surface_count: int
) -> tuple[Mesh, SourceCorrespondence]:
    """Restore the polygons of `triangles`, whose first `surface_count` lie on `mesh`, and map them to `mesh`."""
    restored, locations = restore_polygons(mesh, triangles, surface_count)
    (correspondence,) = compute_instance_correspondences(Source(mesh), surface, restored, locations, np.eye(4)[None])
    return restored, correspondence


def _is_solid(operand: ClippableMesh) -> bool:
    """Test whether each edge is used equally often in both directions, and the enclosed volume is positive."""
    starts = operand.triangles.ravel()
    ends = np.roll(operand.triangles, -1, 1).ravel()
    if np.bincount(factorize_keys(encode_edge_keys(starts, ends))[1], np.sign(ends - starts)).any():
        return False
    return bool(_compute_signed_volumes(operand.mesh).sum() > 0)


def _weld_coincident_rims(
    mesh: Mesh, face_operands: IntArray, is_cap: BoolArray, config: SolidConfig
) -> tuple[Mesh, IntArray, BoolArray]:
    """Undo each cut whose two sides have not moved, which is exact where a boolean operation would leave slivers.

    Returns:
        The mesh with those rims welded, (F,) the operands merged across them, and (F,) the caps to drop.
    """
    vertex_count = len(mesh.vertices)
    is_cap_corner = is_cap[mesh.corner_faces]
    rim = np.intersect1d(mesh.corners[is_cap_corner], mesh.corners[~is_cap_corner])
    pairs = rim[cKDTree(mesh.vertices[rim]).query_pairs(config.weld_tolerance * mesh.size, output_type="ndarray")]
    vertex_operands = np.zeros(vertex_count, np.int64)
    vertex_operands[mesh.corners] = face_operands[mesh.corner_faces]
    pairs = pairs[vertex_operands[pairs[:, 0]] != vertex_operands[pairs[:, 1]]]

    cap_edges = np.stack([mesh.corners, mesh.corners[mesh.next_corners]], 1)[is_cap_corner]
    cuts = label_connected_components(vertex_count, *np.concatenate([cap_edges, pairs]).T)
    is_unmoved = np.isin(cuts, np.setdiff1d(cuts[rim], cuts[np.setdiff1d(rim, pairs)]))
    pairs = pairs[is_unmoved[pairs[:, 0]]]
    targets = np.arange(vertex_count, dtype=np.int64)
    np.minimum.at(targets, pairs[:, 1], pairs[:, 0])
    merged_operands = label_connected_components(int(face_operands.max()) + 1, *vertex_operands[pairs].T)
    is_joint = is_cap & is_unmoved[mesh.corners[mesh.face_starts]]
    return replace(mesh, corners=targets[mesh.corners]), merged_operands[face_operands], is_joint


def _remove_overlaps(solids: ClippableMesh) -> ClippableMesh:
    face_ids = solids.source_triangles.astype(np.uint64)
    manifold = Manifold(Mesh64(solids.vertices, solids.triangles.astype(np.uint64), face_id=face_ids))
    union = manifold.remove_overlaps().to_mesh64()
    return ClippableMesh(
        np.array(union.vert_properties), np.array(union.tri_verts, np.int64), np.array(union.face_id, np.int64)
    )


def _remove_cap_residue(union: ClippableMesh, is_cap_triangle: BoolArray, config: SolidConfig) -> ClippableMesh:
    """Drop the components that arise between two caps that differ: voids, which are mostly cap, and slivers."""
    mesh = union.mesh
    components = relabel_consecutive(label_vertex_components(len(mesh.vertices), mesh.triangles)[mesh.triangles[:, 0]])
    volumes = np.bincount(components, _compute_signed_volumes(mesh)) / mesh.size**3
    areas = np.bincount(components, mesh.triangle_areas) / mesh.size**2
    cap_areas = np.bincount(components, mesh.triangle_areas * is_cap_triangle[union.source_triangles]) / mesh.size**2
    is_void = (volumes < 0) & np.greater(cap_areas, areas / 2)
    is_thin = np.abs(volumes) < config.max_sliver_thickness * areas / 2
    is_sliver = is_thin & (cap_areas > 0) & (areas < config.max_sliver_area)
    return union.select_triangles(~(is_void | is_sliver)[components])[0]


def _compute_signed_volumes(mesh: Mesh) -> FloatArray:
    """Return (T,) the volume of the tetrahedron between each triangle and vertex 0."""
    offsets = mesh.vertices[mesh.triangles[:, 0]] - mesh.vertices[0]
    return dot(offsets, mesh.triangle_area_vectors) / 3


def _align_corners(mesh: Mesh, fragments: ClippableMesh) -> ClippableMesh:
    """Rotate each triangle to start where its source triangle does, so that an uncut one is recognized as such."""
    first_points = mesh.vertices[mesh.triangles[fragments.source_triangles, :1]]
    shifts = (fragments.vertices[fragments.triangles] == first_points).all(2).argmax(1)
    triangles = np.take_along_axis(fragments.triangles, (shifts[:, None] + np.arange(3)) % 3, 1)
    return replace(fragments, triangles=triangles)
