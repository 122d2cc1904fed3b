"""From labeled samples to a partition of the mesh, with borders on existing edges and, where possible, in creases."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from scipy.sparse import csr_array
from scipy.sparse.csgraph import dijkstra

from progrip_core.fused.partition import Partition
from progrip_core.geometry.arrays import (
    BoolArray,
    FloatArray,
    IntArray,
    apply_blockwise,
    compute_norms,
    cross,
    dot,
    factorize_keys,
    normalize_vectors,
)
from progrip_core.geometry.clipping import ClippableMesh
from progrip_core.geometry.labels import hash_rows
from progrip_core.geometry.mesh import compute_edge_lengths
from progrip_core.geometry.min_cut import solve_min_cut
from progrip_core.geometry.point_cloud import SurfaceSamples
from progrip_core.geometry.topology import encode_edge_keys
from progrip_core.geometry.transforms import transform_points

BISECTION_COUNT = 4


@dataclass(frozen=True)
class CuttingConfig:
    """Lengths are fractions of the model's longest side, and areas fractions of its total area."""

    band_width: float = 0.02  # How far a border may move to reach a crease.
    snap_distance: float = 0.02  # Moving a border this far costs half of what a crease saves.
    min_split_distance: float = 0.014  # An edge is split only where a border crosses it this far from both ends.
    max_split_concavity: float = 0.1  # Nor is it split in a crease, which has edges of its own to follow.
    crease_cost: float = 0.25  # Of cutting along a crease, relative to smooth surface.
    crease_angle: float = 0.8  # Radians. A concave dihedral angle of this size is a full crease.
    max_node_count: int = 200_000  # A mesh with more triangles is cut between clusters of them.
    cluster_size: float = 0.003
    min_island_area: float = 0.0012  # Of an island other than a segment's largest.
    min_unlinked_area: float = 0.003  # Of an island of an unlinked segment.
    max_instance_growth: float = 0.05  # A larger island, relative to a linked neighbor, would spoil its link.
    max_border_smoothness: float = 0.4  # Two unlinked segments are one if their border is smoother on average,
    max_neck_ratio: float = 3.0  # unless it is a neck: its squared length is below this times the smaller one's area.
    min_segment_area: float = 0.001  # An instance that fails the link test and is smaller is not worth an object.
    capacity_resolution: float = 20_000  # Integer steps of the solver for each unit of length.


class LabelField:
    """Labels on surface samples, looked up at any point of the surface.

    Attributes:
        labels: (N,) of each sample.
        alternatives: (N,) the label across the nearest border, or the sample's own if no border is near.
        depths: (N,) geodesic distance to that border, at most the band width.
    """

    def __init__(self, samples: SurfaceSamples, labels: IntArray, config: CuttingConfig) -> None:
        """Measure the distance of each sample from the borders between `labels`."""
        self.samples = samples
        self.labels = labels
        self.config = config
        self.alternatives = labels.copy()
        self.depths = np.full(len(labels), config.band_width)
        is_other = labels[samples.neighbors] != labels[:, None]
        border = np.flatnonzero(is_other[:, :5].any(1))
        if len(border):
            first, second = samples.cut_costs.nonzero()
            lengths = compute_norms(samples.points[first] - samples.points[second]) + 1e-9
            is_same = labels[first] == labels[second]
            graph = csr_array((lengths[is_same], (first[is_same], second[is_same])), shape=(len(labels),) * 2)
            distances, _, sources = dijkstra(graph, True, border, True, limit=config.band_width, min_only=True)
            band = np.flatnonzero(sources >= 0)
            across = samples.neighbors[sources[band], is_other[sources[band]].argmax(1)]
            self.alternatives[band] = labels[across]
            self.depths[band] = distances[band]

    def find_samples(self, points: FloatArray, normals: FloatArray) -> IntArray:
        """Return the nearest sample to each of the (Q, 3) oriented points, which are in model space."""
        samples = self.samples
        to_samples = np.linalg.inv(samples.to_model)
        points = transform_points(to_samples, points).astype(np.float32)
        normals = normalize_vectors(normals @ samples.to_model[:3, :3]).astype(np.float32)
        if not len(points):
            return np.zeros(0, np.int64)
        return apply_blockwise(lambda *block: samples.find_nearest_by_grid(*block, exact=True), points, normals)

    def compute_smoothness(self, partition: Partition, pairs: IntArray) -> FloatArray:
        """Return, for these columns of `partition.half_edge_pairs`, 1 on smooth surface and down to 0 in a crease."""
        first, second = normalize_vectors(partition.area_vectors[partition.neighbors[:, pairs]])
        starts, ends = partition.mesh.vertices[np.stack(partition.get_endpoints(partition.half_edge_pairs[0, pairs]))]
        is_concave = dot(cross(first, second), ends - starts) < 0
        angles = np.arccos(dot(first, second).clip(-1, 1)) * is_concave
        concavity = self.samples.concavity[self.find_samples((starts + ends) / 2, first + second)]
        return (1 - (np.minimum(angles / self.config.crease_angle, 1) + concavity) / 2) ** 2


def partition_mesh(mesh: ClippableMesh, field: LabelField, is_linked: BoolArray) -> Partition:
    """Label every triangle. No vertex moves.

    Args:
        mesh: Welded, with every triangle facing outward.
        field: The samples' labels.
        is_linked: For each label, whether it is an instance of a repeated part.
    """
    partition = Partition(_split_crossed_edges(mesh, field))
    _cut_band(partition, field)
    absorb_islands(partition, is_linked, field.config)
    _restore_cut_ends(partition, field, is_linked)
    return partition


def absorb_islands(partition: Partition, is_linked: BoolArray, config: CuttingConfig) -> None:
    """Merge each small island into a neighbor. The largest island of a linked instance stays, however small."""
    while True:
        islands = partition.label_islands(partition.labels)
        areas = np.bincount(islands, partition.areas)
        labels = np.zeros(len(areas), np.int64)
        labels[islands] = partition.labels
        largest_areas = np.zeros(len(is_linked))
        np.maximum.at(largest_areas, labels, areas)
        limits = np.minimum(largest_areas[labels], config.min_island_area)
        is_small = areas < np.where(is_linked[labels], limits, config.min_unlinked_area)
        if not partition.absorb_regions(islands, is_small, is_linked, config.max_instance_growth):
            break

    # An island that touches the rest only at vertices has no border to be absorbed across.
    is_isolated = is_small[islands]
    is_isolated[
        np.isin(islands, islands[partition.neighbors[:, partition.find_border_pairs(islands)]], kind="table")
    ] = False
    if is_isolated.any():
        vertex_labels = np.full(len(partition.mesh.vertices), -1)
        vertex_labels[partition.mesh.triangles[~is_isolated]] = partition.labels[~is_isolated, None]
        host_labels = np.full(len(areas), -1)
        np.maximum.at(host_labels, islands[is_isolated], vertex_labels[partition.mesh.triangles[is_isolated]].max(1))
        partition.labels = np.where(host_labels[islands] >= 0, host_labels[islands], partition.labels)


def merge_flush_segments(partition: Partition, field: LabelField, is_linked: BoolArray) -> None:
    """Undo the cuts between unlinked segments that follow neither a crease nor a neck, or that bound a scrap."""
    config = field.config
    pairs = partition.find_border_pairs(partition.labels)
    pairs = pairs[~is_linked[partition.labels[partition.neighbors[:, pairs]]].any(0)]
    sides = partition.labels[partition.neighbors[:, pairs]]
    lengths = partition.compute_edge_lengths(pairs) / np.sqrt(compute_norms(partition.area_vectors).sum())
    smooth_lengths = lengths * field.compute_smoothness(partition, pairs)
    parents = np.arange(len(is_linked))
    areas = np.bincount(partition.labels, partition.areas, len(parents))
    while True:  # A merge changes the borders of the merged segment, so the smoothest pair goes first.
        first, second = np.sort(parents[sides], axis=0)
        keys, groups = factorize_keys(first * len(parents) + second)
        first, second = np.divmod(keys, len(parents))
        borders = np.bincount(groups, lengths) + np.finfo(np.float32).tiny
        smoothness = np.bincount(groups, smooth_lengths) / borders
        smaller_areas = np.minimum(areas[first], areas[second])
        is_flush = (smoothness > config.max_border_smoothness) & (borders**2 > config.max_neck_ratio * smaller_areas)
        scores = (first != second) * np.where(is_flush, smoothness, (smaller_areas < config.min_segment_area) * borders)
        if not scores.any():
            break
        best = scores.argmax()
        parents[parents == second[best]] = first[best]
        areas[first[best]] += areas[second[best]]
    partition.labels = parents[partition.labels]


def _restore_cut_ends(partition: Partition, field: LabelField, is_linked: BoolArray) -> None:
    """Give a proposed instance back the end that the search cut off to make it fit, as from a longer bar.

    Such an end is a smaller unlinked island, most of whose border is a smooth one with that instance.
    """
    islands = partition.label_islands(partition.labels)
    pairs = partition.find_border_pairs(islands)
    if not len(pairs):
        return
    own, other = np.hstack([partition.neighbors[:, pairs], partition.neighbors[::-1, pairs]])
    lengths = np.tile(partition.compute_edge_lengths(pairs), 2)
    smooth_lengths = lengths * np.tile(field.compute_smoothness(partition, pairs), 2)
    areas = np.bincount(islands, partition.areas)
    is_candidate = ~is_linked[partition.labels[own]] & is_linked[partition.labels[other]]
    is_candidate &= areas[islands[own]] < areas[islands[other]]
    shape = (len(areas), len(is_linked))
    smooth_borders = csr_array((smooth_lengths * is_candidate, (islands[own], partition.labels[other])), shape=shape)
    borders = np.bincount(islands[own], lengths, len(areas))
    is_end = smooth_borders.max(axis=1).toarray().ravel() > field.config.max_border_smoothness * borders
    partition.labels = np.where(is_end[islands], smooth_borders.argmax(axis=1).ravel()[islands], partition.labels)


def _bisect_edges(
    starts: FloatArray,
    ends: FloatArray,
    min_distance: float,
    is_on_start_side: Callable[[IntArray, FloatArray], BoolArray],
) -> tuple[IntArray, FloatArray]:
    """Find where a border crosses edges, if that is at least `min_distance` from both ends.

    Args:
        starts: (E, 3) one end of each edge.
        ends: (E, 3) the other.
        min_distance: In the same units.
        is_on_start_side: Given (Q,) edge indices and a point on each, tells which lie before the border.

    Returns:
        The (K,) indices of the crossed edges, and the (K, 3) crossing points.
    """
    margins = min_distance * normalize_vectors(ends - starts)
    rows = np.flatnonzero(compute_norms(ends - starts) > 2 * min_distance)
    rows = rows[is_on_start_side(rows, starts[rows] + margins[rows])]
    rows = rows[~is_on_start_side(rows, ends[rows] - margins[rows])]
    low = starts[rows] + margins[rows]
    high = ends[rows] - margins[rows]
    for _ in range(BISECTION_COUNT):
        middle = (low + high) / 2
        is_before = is_on_start_side(rows, middle)[:, None]
        low = np.where(is_before, middle, low)
        high = np.where(is_before, high, middle)
    return rows, (low + high) / 2


def _split_crossed_edges(mesh: ClippableMesh, field: LabelField) -> ClippableMesh:
    """Insert a vertex where a border on smooth surface crosses a long edge far from both ends."""
    min_distance = field.config.min_split_distance * field.samples.size
    triangles, sides = np.nonzero(compute_edge_lengths(mesh.vertices, mesh.triangles) > 2 * min_distance)
    corners = mesh.triangles[triangles, (sides + np.arange(3)[:, None]) % 3]
    keys, first = np.unique(encode_edge_keys(corners[0], corners[1]), return_index=True)
    starts, ends, apexes = mesh.vertices[corners[:, first]]
    normals = cross(ends - starts, apexes - starts)
    start_labels = field.labels[field.find_samples(starts, normals)]

    def is_on_start_side(rows: IntArray, points: FloatArray) -> BoolArray:
        return field.labels[field.find_samples(points, normals[rows])] == start_labels[rows]

    rows, points = _bisect_edges(starts, ends, min_distance, is_on_start_side)
    is_smooth = field.samples.concavity[field.find_samples(points, normals[rows])] < field.config.max_split_concavity
    return mesh.split_edges(keys[rows[is_smooth]], points[is_smooth])


def _cut_band(partition: Partition, field: LabelField) -> None:
    """Label the triangles by one minimum cut, in which each one near a border chooses between two labels."""
    config = field.config
    size = field.samples.size
    mesh = partition.mesh
    centroids = apply_blockwise(lambda triangles: mesh.vertices[triangles].mean(1), mesh.triangles)
    nodes = np.arange(len(centroids))
    if len(nodes) > config.max_node_count:
        cells = np.floor(centroids / (config.cluster_size * size)).astype(np.int64)
        nodes = partition.label_islands(hash_rows(*cells.T))
    weights = compute_norms(partition.area_vectors) / size**2 + np.finfo(np.float32).tiny
    membership = csr_array((weights, (nodes, np.arange(len(nodes)))))
    node_areas = membership.sum(1)
    nearest = field.find_samples(membership @ centroids / node_areas[:, None], membership @ partition.area_vectors)

    current = field.labels[nearest]
    options = np.sort([current, field.alternatives[nearest]], axis=0)
    is_open = options[0] != options[1]
    flip_costs = node_areas * (field.depths[nearest] + field.samples.spacing / 2) / config.snap_distance**2
    gains = np.where(current == options[1], flip_costs, -flip_costs)

    first, second = nodes[partition.neighbors]
    pairs = np.flatnonzero((first != second) & (is_open[first] | is_open[second]))
    first = first[pairs]
    second = second[pairs]
    factors = config.crease_cost + (1 - config.crease_cost) * field.compute_smoothness(partition, pairs)
    costs = factors * partition.compute_edge_lengths(pairs) / size
    # The Potts energy of each pair, as unary terms and a cut cost (Kolmogorov and Zabih 2004).
    (e00, e01), (e10, e11) = costs * (options[:, None, first] != options[None, :, second])
    gains -= np.bincount(first, (e10 + e11 - e00 - e01) / 2, len(gains))
    gains -= np.bincount(second, (e01 + e11 - e00 - e10) / 2, len(gains))
    cut_costs = csr_array((((e01 + e10 - e00 - e11) / 2).clip(0), (first, second)), shape=(len(gains),) * 2)
    band = np.flatnonzero(is_open)
    cut_costs = (cut_costs + cut_costs.T)[band][:, band]
    if len(band):
        choices = solve_min_cut(gains[band], cut_costs, config.capacity_resolution)
        current[band] = options[choices.astype(np.int64), band]
    partition.labels = current[nodes]
