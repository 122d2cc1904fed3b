"""A partition of a mesh's triangles into segments, with the adjacency needed to merge them and to trace their cuts."""

from copy import copy

import numpy as np
from scipy.sparse import csr_array

from progrip_core.geometry.arrays import BoolArray, FloatArray, IntArray, compute_norms, factorize_keys
from progrip_core.geometry.clipping import ClippableMesh
from progrip_core.geometry.labels import hash_rows, label_connected_components
from progrip_core.geometry.topology import encode_edge_keys, sort_edge_keys

UNLINKED_PREFERENCE = 3.0  # A scrap would spoil a link, so a border with an unlinked segment counts this much more.


class Partition:
    """A label for each of T triangles. Half-edge 3t + k runs from corner k of triangle t to the next corner.

    Attributes:
        mesh: Welded, with every triangle facing outward.
        labels: (T,) the segment of each triangle.
        released_labels: (T,) the segment that first gave the triangle up in `release_regions`, or -1.
        areas: (T,) fractions of the total area.
        half_edge_pairs: (2, E) half-edges that share an edge. The triangles of a non-manifold edge form a chain.
        neighbors: (2, E) their triangles.
    """

    def __init__(self, mesh: ClippableMesh) -> None:
        """Start with one segment, labeled 0."""
        self.mesh = mesh
        self.labels = np.zeros(len(mesh.triangles), np.int64)
        self.released_labels = np.full(len(mesh.triangles), -1)
        self.area_vectors = mesh.mesh.triangle_area_vectors
        areas = compute_norms(self.area_vectors)
        self.areas = areas / areas.sum()
        self.checksums = (hash_rows(*mesh.triangles.T) >> np.uint64(40)).astype(np.float64) + 1  # Their sums are exact.
        order, is_repeated = sort_edge_keys(encode_edge_keys(mesh.triangles, np.roll(mesh.triangles, -1, 1)).ravel())
        self.half_edge_pairs = np.stack([order[:-1][is_repeated], order[1:][is_repeated]])
        self.neighbors = self.half_edge_pairs // 3
        self._edge_ids = np.cumsum(~is_repeated)[is_repeated]

    def get_endpoints(self, half_edges: IntArray) -> tuple[IntArray, IntArray]:
        """Return the start and end vertices of the half-edges."""
        corners = self.mesh.triangles.ravel()
        return corners[half_edges], corners[half_edges - half_edges % 3 + (half_edges + 1) % 3]

    def compute_edge_lengths(self, pairs: IntArray) -> FloatArray:
        """Return the length, in model units, of the edge of each of these columns of `half_edge_pairs`."""
        starts, ends = self.get_endpoints(self.half_edge_pairs[0, pairs])
        return compute_norms(self.mesh.vertices[ends] - self.mesh.vertices[starts])

    def find_border_pairs(self, labels: IntArray) -> IntArray:
        """Return the columns of `half_edge_pairs` whose triangles differ in the (T,) `labels`."""
        return np.flatnonzero(np.not_equal(*labels.astype(np.int32).take(self.neighbors)))

    def label_islands(self, labels: IntArray) -> IntArray:
        """Return (T,) the edge-connected components of equal `labels`."""
        is_inner = labels[self.neighbors[0]] == labels[self.neighbors[1]]
        return label_connected_components(len(labels), *self.neighbors[:, is_inner])

    def find_changed_labels(self, previous: "Partition") -> IntArray:
        """Return the labels whose triangles differ from those in an earlier state of this partition."""
        count = max(self.labels.max(), previous.labels.max()) + 1
        before, after = (np.bincount(each.labels, each.checksums, count) for each in (previous, self))
        return np.flatnonzero(before != after)

    def find_cut_half_edges(self) -> IntArray:
        """Return the half-edges along which a segment was cut from another, without the input's open edges."""
        is_cut = np.isin(self._edge_ids, self._edge_ids[self.find_border_pairs(self.labels)])
        half_edges, first = np.unique(self.half_edge_pairs[:, is_cut], return_index=True)
        edge_ids = np.tile(self._edge_ids[is_cut], 2)[first].astype(np.int64)
        # Two opposite half-edges of one segment cancel on a non-manifold edge.
        groups = factorize_keys(edge_ids * (self.labels.max() + 1) + self.labels[half_edges // 3])[1]
        starts, ends = self.get_endpoints(half_edges)
        directions = np.sign(ends - starts)
        survivors = np.flatnonzero(directions * np.bincount(groups, directions)[groups] > 0)
        return half_edges[survivors[np.unique(groups[survivors], return_index=True)[1]]]

    def absorb_regions(
        self, regions: IntArray, is_absorbed: BoolArray, is_linked: BoolArray, max_growth: float = np.inf
    ) -> bool:
        """Give some regions the label of the neighbor with the longest shared border.

        Args:
            regions: (T,) the region of each triangle, numbered from 0. A region has one label.
            is_absorbed: (R,) the regions to absorb. Of two such neighbors, only the smaller joins the other.
            is_linked: For each label, whether it is an instance of a repeated part.
            max_growth: Such an instance takes only regions below this fraction of its area.

        Returns:
            Whether any label changed.
        """
        pairs = self.find_border_pairs(regions)
        sources, targets = np.hstack([regions[self.neighbors[:, pairs]], regions[self.neighbors[::-1, pairs]]])
        region_labels = np.zeros(len(is_absorbed), np.int64)
        region_labels[regions] = self.labels
        areas = np.bincount(regions, self.areas, len(is_absorbed))
        size_ranks = np.argsort(np.argsort(areas, kind="stable"))
        is_allowed = is_absorbed[sources] & (~is_absorbed[targets] | (size_ranks[targets] > size_ranks[sources]))
        is_allowed &= ~is_linked[region_labels[targets]] | (areas[sources] < max_growth * areas[targets])
        if not is_allowed.any():
            return False
        weights = np.tile(self.compute_edge_lengths(pairs), 2) + np.finfo(np.float32).tiny
        weights *= np.where(is_linked[region_labels[targets]], 1, UNLINKED_PREFERENCE)
        moved, rows = factorize_keys(sources[is_allowed])
        borders = csr_array((weights[is_allowed], (rows, targets[is_allowed])))
        parents = np.arange(len(is_absorbed))
        parents[moved] = borders.argmax(axis=1).ravel()
        while (parents != parents[parents]).any():
            parents = parents[parents]
        self.labels = region_labels[parents][regions]
        return True

    def release_regions(
        self,
        fields: dict[int, tuple[IntArray, FloatArray]],
        min_distance: float,
        receivers: list[BoolArray],
        ranks: IntArray | None = None,
    ) -> "Partition":
        """Return a partition in which some segments have given regions at their borders to their neighbors.

        Args:
            fields: For each of those labels, vertex indices and a value at each that is positive on the regions.
            min_distance: An edge is split at the zero level only this far from both of its ends, in model units.
            receivers: Masks of labels, in order of preference. A region that touches none of them is not released.
            ranks: If given, a label releases only to labels of a higher rank.
        """
        mesh = self.mesh
        values = np.full(mesh.triangles.shape, -np.inf)
        for label, (vertices, field) in fields.items():
            triangles = np.flatnonzero(self.labels == label)
            values[triangles] = field[np.searchsorted(vertices, mesh.triangles[triangles])]
        touched = np.flatnonzero((values > 0).any(1))
        values = values[touched]

        following = np.roll(values, -1, 1)
        rows, sides = np.nonzero((values > 0) != (following > 0))
        starts, ends = self.get_endpoints(3 * touched[rows] + sides)
        vectors = mesh.vertices[ends] - mesh.vertices[starts]
        fractions = values[rows, sides] / (values[rows, sides] - following[rows, sides])
        # The region grows to a vertex that is near the zero level, but it is never left smaller than it is.
        lengths = compute_norms(vectors)
        margins = np.minimum(min_distance / lengths.clip(np.finfo(np.float32).tiny), 0.5)
        is_from_region = values[rows, sides] > 0
        is_split = np.where(is_from_region, fractions < 1 - margins, fractions > margins) & (lengths > 2 * min_distance)
        points = mesh.vertices[starts] + fractions.clip(margins, 1 - margins)[:, None] * vectors
        keys, first = np.unique(encode_edge_keys(starts, ends)[is_split], return_index=True)
        split_mesh, parents = mesh.split_edges_with_parents(keys, points[is_split][first])
        result = Partition(split_mesh) if len(keys) else copy(self)
        result.labels = self.labels[parents]

        in_region = np.zeros(mesh.triangles.shape, bool)
        in_region[touched] = values > 0
        children = np.flatnonzero(in_region.any(1)[parents])
        region_corners = np.where(in_region, mesh.triangles, -1)[parents[children]]
        released = children[(split_mesh.triangles[children, :, None] == region_corners[:, None]).any((1, 2))]
        result.released_labels = self.released_labels[parents]
        first_released = released[result.released_labels[released] < 0]
        result.released_labels[first_released] = result.labels[first_released]
        result._flood_labels(released, receivers, ranks)
        return result

    def undo_releases(self, is_undone: BoolArray) -> "Partition":
        """Return a partition in which the labels in this mask have back what they released to one another."""
        is_undone = is_undone & (np.bincount(self.labels, minlength=len(is_undone)) > 0)
        is_returned = (self.released_labels >= 0) & is_undone[self.released_labels] & is_undone[self.labels]
        result = copy(self)
        result.labels = np.where(is_returned, self.released_labels, self.labels)
        return result

    def _flood_labels(self, triangles: IntArray, receivers: list[BoolArray], ranks: IntArray | None) -> None:
        """Give these triangles the label of the nearest one across a border. Those that reach none keep theirs."""
        is_open = np.zeros(len(self.labels), bool)
        is_open[triangles] = True
        first, second = self.neighbors[:, is_open[self.neighbors].any(0)]
        sources = np.append(first, second)
        targets = np.append(second, first)
        original = self.labels.copy()
        for is_eligible in receivers:
            while True:  # One ring of triangles at a time.
                labels = self.labels[sources]
                is_step = ~is_open[sources] & is_open[targets] & (labels != original[targets]) & is_eligible[labels]
                if ranks is not None:
                    is_step &= ranks[labels] > ranks[original[targets]]
                if not is_step.any():
                    break
                self.labels[targets[is_step]] = labels[is_step]
                is_open[targets[is_step]] = False
