"""Closed segments: the triangles of one label, with the membranes that make them a solid."""

from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np
from scipy.sparse import csr_array

from progrip_core.fused.membranes import Membrane, MembraneBuilder
from progrip_core.fused.partition import Partition
from progrip_core.geometry.arrays import FloatArray, IntArray, cross, factorize_keys, normalize_vectors
from progrip_core.geometry.clipping import ClippableMesh
from progrip_core.geometry.hole_filling import trace_loops
from progrip_core.geometry.labels import group_indices, label_vertex_components
from progrip_core.geometry.proximity import SurfaceQuery
from progrip_core.geometry.transforms import transform_points
from progrip_core.geometry.winding import WindingVolume


@dataclass(frozen=True)
class SkirtConfig:
    """How a linked part's caps reach into its neighbors."""

    min_gap: float = 0.0003  # Of the model's size. A narrower gap at the rim does not show, and needs no skirt.
    length_per_gap: float = 1.5
    slope: float = 0.2  # Depth under the surface, per unit of distance along it. A steeper skirt shows as a groove.
    max_drop: float = 0.7  # Of its length: how much further its edge may sink, to stay under a convex surface.
    smoothing_round_count: int = 3  # Evens out the directions along a jagged rim.
    length_fractions: tuple[float, ...] = (1, 0.5, 0.2)  # Tried in turn where a skirt would pierce a thin wall.
    max_pose_count: int = 8


@dataclass(frozen=True, eq=False)
class Segment:
    """A mesh in model space whose first triangles are the input's own. The others are caps."""

    mesh: ClippableMesh
    surface_triangle_count: int
    rim_edges: IntArray  # (2, E) start and end vertices of the capped half-edges
    vertex_indices: IntArray  # in the partition's mesh, of as many leading vertices
    # the triangles that stand out of the input, of each membrane that does so on more than a negligible area
    protruding_triangles: IntArray = field(default_factory=lambda: np.zeros(0, np.int64))

    @classmethod
    def from_triangles(cls, mesh: ClippableMesh, triangles: IntArray) -> "Segment":
        """Make a segment without caps."""
        surface, used = mesh.select_triangles(triangles)
        return cls(surface, len(triangles), np.zeros((2, 0), np.int64), used)

    @cached_property
    def surface(self) -> ClippableMesh:
        """The input's own triangles, on the vertices of the whole segment."""
        count = self.surface_triangle_count
        return ClippableMesh(self.mesh.vertices, self.mesh.triangles[:count], self.mesh.source_triangles[:count])

    @cached_property
    def surface_area(self) -> float:
        """The area of the input's own triangles, in model units."""
        return float(self.query.mesh.triangle_areas[: self.surface_triangle_count].sum())

    @cached_property
    def query(self) -> SurfaceQuery:
        """Moments of the closed surface, and distances to it."""
        return SurfaceQuery(self.mesh.mesh)

    def is_sliver(self, max_thickness: float, min_cap_fraction: float) -> bool:
        """Return whether this is only a patch of a wall, with a cap of nearly its own area just behind it."""
        cap_area = self.query.area - self.surface_area
        return (
            cap_area > min_cap_fraction * self.surface_area
            and self.query.signed_volume < max_thickness * self.surface_area
        )

    def split_components(self) -> list["Segment"]:
        """Return a segment for each connected component of the closed surface."""
        vertex_labels = label_vertex_components(len(self.mesh.vertices), self.mesh.triangles)
        groups = group_indices(vertex_labels[self.mesh.triangles[:, 0]])
        if len(groups) == 1:
            return [self]
        segments = []
        for triangles in groups:
            mesh, used = self.mesh.select_triangles(triangles)
            rim_edges = self.rim_edges[:, vertex_labels[self.rim_edges[0]] == vertex_labels[used[0]]]
            count = np.count_nonzero(triangles < self.surface_triangle_count)
            vertex_indices = self.vertex_indices[used[used < len(self.vertex_indices)]]
            segments.append(Segment(mesh, int(count), np.searchsorted(used, rim_edges), vertex_indices))
        return segments


def close_segments(partition: Partition, labels: IntArray, builder: MembraneBuilder) -> dict[int, Segment]:
    """Return the closed segment of each of these labels that has triangles."""
    half_edges = partition.find_cut_half_edges()
    builder.set_mesh(partition.mesh, np.concatenate(partition.get_endpoints(half_edges)))
    half_edge_labels = partition.labels[half_edges // 3]
    selected = np.flatnonzero(np.isin(partition.labels, labels, kind="table"))
    segments = {}
    for group in group_indices(partition.labels[selected]):
        triangles = selected[group]
        label = int(partition.labels[triangles[0]])
        segments[label] = _close_segment(partition, triangles, half_edges[half_edge_labels == label], builder)
    return segments


def _close_segment(
    partition: Partition, triangles: IntArray, half_edges: IntArray, builder: MembraneBuilder
) -> Segment:
    starts, ends = partition.get_endpoints(half_edges)
    source_triangles = np.zeros(len(partition.mesh.vertices), np.int64)
    source_triangles[starts] = source_triangles[ends] = partition.mesh.source_triangles[half_edges // 3]
    loops = trace_loops(partition.mesh.vertices, ends, starts)  # A cap runs against the triangles that it closes.
    if builder.volume.is_boundary_vertex.any():  # A sheet has no inside for a membrane to span.
        loops = [loop for loop in loops if _is_on_solid(builder.volume, source_triangles[loop])]
    membranes = builder.close_loops(loops)

    surface, used = partition.mesh.select_triangles(triangles)
    vertices = [surface.vertices]
    faces = [surface.triangles]
    sources = [surface.source_triangles]
    is_protruding = [np.zeros(len(triangles), bool)]
    for membrane in membranes:
        vertex_count = sum(map(len, vertices))
        vertices.append(membrane.vertices[len(membrane.rim) :])
        indices = np.append(np.searchsorted(used, membrane.rim), vertex_count + np.arange(len(vertices[-1])))
        faces.append(indices[membrane.triangles])
        sources.append(source_triangles[_find_rim_vertices(membrane)])
        is_protruding.append(membrane.is_protruding & (membrane.protruding_area > builder.config.max_protruding_area))
    is_capped = np.isin(starts, np.concatenate([starts[:0], *loops]))
    is_capped &= np.isin(ends, np.concatenate([ends[:0], *loops]))
    return Segment(
        ClippableMesh(np.concatenate(vertices), np.concatenate(faces), np.concatenate(sources)),
        len(triangles),
        np.searchsorted(used, np.stack([starts, ends])[:, is_capped]),
        used,
        np.flatnonzero(np.concatenate(is_protruding)),
    )


def _is_on_solid(volume: WindingVolume, triangles: IntArray, max_ray_count: int = 16) -> bool:
    return bool(volume.has_backing_surface(triangles[:: 1 + len(triangles) // max_ray_count]).mean() > 0.3)


def _find_rim_vertices(membrane: Membrane) -> IntArray:
    """Return (T,) a vertex of the rim for each of the membrane's triangles, its own if it has one."""
    return membrane.rim.take(membrane.triangles.min(1), mode="clip")


def extend_caps(
    segment: Segment, poses: FloatArray, length: float, volume: WindingVolume, config: SkirtConfig
) -> Segment:
    """Push the caps into the neighbors behind a skirt, so that no gap shows where an instance's rim is a little off.

    Args:
        segment: The prototype.
        poses: (M, 4, 4) from the prototype to each instance.
        length: Of the skirt, in model units.
        volume: The input, inside which the skirt stays at each pose.
        config: The skirt's shape.
    """
    mesh = segment.mesh
    if not segment.rim_edges.size:
        return segment
    rim, (starts, ends) = factorize_keys(segment.rim_edges)
    points = mesh.vertices[rim]
    normals = segment.surface.compute_vertex_normals()[rim]
    edge_indices = np.tile(np.arange(len(starts)), 2)
    incidence = csr_array((np.ones(len(edge_indices)), (np.append(starts, ends), edge_indices)))
    tangents = normalize_vectors(incidence @ cross(points[ends] - points[starts], normals[starts] + normals[ends]))
    directions = tangents - config.slope * normals
    for _ in range(config.smoothing_round_count):
        directions = incidence @ (incidence.T @ directions)
    directions = normalize_vectors(directions)

    poses = poses[: config.max_pose_count]
    tips = points.copy()
    pending = np.arange(len(points))
    for fraction in config.length_fractions:
        tips[pending] = points[pending] + fraction * length * directions[pending]
        heights = volume.compute_signed_distances(transform_points(poses, tips[pending])).max(0)
        drops = (heights + config.slope * fraction * length).clip(0, config.max_drop * fraction * length)
        tips[pending] -= drops[:, None] * normals[pending]
        heights = volume.compute_signed_distances(transform_points(poses, tips[pending]))
        pending = pending[heights.max(0) > length / 10]
        if not len(pending):
            break

    moved = np.arange(len(mesh.vertices))
    moved[rim] = len(mesh.vertices) + np.arange(len(rim))
    start, end = segment.rim_edges
    skirt = np.stack([end, start, moved[start], end, moved[start], moved[end]], 1).reshape(-1, 3)
    count = segment.surface_triangle_count
    vertex_sources = np.zeros(len(mesh.vertices), np.int64)
    vertex_sources[mesh.triangles[:count]] = mesh.source_triangles[:count, None]
    extended = ClippableMesh(
        np.concatenate([mesh.vertices, tips]),
        np.concatenate([mesh.triangles[:count], moved[mesh.triangles[count:]], skirt]),
        np.append(mesh.source_triangles, vertex_sources[start].repeat(2)),
    )
    return replace(segment, mesh=extended)
