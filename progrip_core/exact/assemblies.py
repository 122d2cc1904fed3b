"""Detection of assemblies: sets of instances that recur with the same relative poses."""

from dataclasses import dataclass

import numpy as np
from scipy.spatial import KDTree

from progrip_core.exact.tolerance import EPSILON
from progrip_core.geometry.arrays import FloatArray, IntArray, compute_norms
from progrip_core.geometry.labels import group_indices
from progrip_core.geometry.proximity import SurfaceQuery
from progrip_core.geometry.transforms import transform_points
from progrip_core.program import Assembly, Part


@dataclass(frozen=True)
class AssemblyConfig:
    """Thresholds of assembly detection."""

    contact_margin: float = 0.1  # Of the smaller radius; members are often modeled with a small gap.
    max_neighbors: int = 32  # Per instance; keeps the contact graph linear in size.
    max_members: int = 64  # Bounds the cost of growing one assembly.
    position_tolerance: float = 0.005  # Of a member's radius, added to twice the instances' errors.
    frame_tolerance_factor: float = 4  # Of the model tolerance; two poses and two centers contribute errors.


DEFAULT_ASSEMBLY_CONFIG = AssemblyConfig()


def find_assemblies(
    parts: list[Part], tolerance: float, config: AssemblyConfig = DEFAULT_ASSEMBLY_CONFIG
) -> list[Assembly]:
    """Grow assemblies from the rarest parts, adding the adjacent instances that all occurrences have in common.

    Args:
        parts: The program's parts. Only those with a mesh and several instances can be members.
        tolerance: The model's tolerance, in model units.
        config: Detection thresholds.

    Returns:
        Disjoint assemblies, which index into `parts`.
    """
    repeated = [index for index, part in enumerate(parts) if len(part.translations) > 1 and part.mesh]
    if len(repeated) < 2:
        return []
    graph = _ContactGraph(parts, repeated, tolerance, config)
    member_tables = []
    for index in sorted(repeated, key=lambda index: (len(parts[index].translations), -parts[index].scale.prod())):
        while (members := graph.grow_assembly(index)) is not None:
            graph.is_unassigned[members] = False
            member_tables.append(members)
    return [
        Assembly(
            f"Assembly {number}" if len(member_tables) > 1 else "Assembly",
            graph.compute_occurrence_poses(members),
            graph.part_indices[members[0]],
            graph.instance_indices[members],
        )
        for number, members in enumerate(member_tables, start=1)
    ]


class _ContactGraph:
    """Instances as nodes, described by centroids and second moments, which a part's symmetries leave unchanged.

    `members` denotes an (A, K) table of node indices: A occurrences of an assembly with K members each.
    """

    def __init__(self, parts: list[Part], repeated: list[int], tolerance: float, config: AssemblyConfig) -> None:
        self.tolerance = tolerance
        self.config = config
        repeated_parts = [parts[index] for index in repeated]
        counts = [len(part.translations) for part in repeated_parts]
        self.part_indices = np.repeat(repeated, counts)
        self.instance_indices = np.concatenate([np.arange(count) for count in counts])
        self.matrices = np.concatenate([part.matrices for part in repeated_parts])
        self.errors = np.repeat([part.errors.max() for part in repeated_parts], counts)
        self.is_unassigned = np.ones(len(self.part_indices), bool)

        surfaces = [SurfaceQuery(part.mesh) for part in repeated_parts if part.mesh]
        local_centers = np.repeat([surface.center for surface in surfaces], counts, 0)
        local_axes = np.repeat([surface.axes * surface.standard_deviations for surface in surfaces], counts, 0)
        linear = self.matrices[:, :3, :3]
        self.centers = transform_points(self.matrices, local_centers[:, None])[:, 0]
        self.scaled_axes = linear @ local_axes
        self.radii = np.linalg.norm(self.scaled_axes, axis=(1, 2)).clip(EPSILON)

        boxes = linear * np.repeat([part.scale for part in repeated_parts], counts, 0)[:, None]
        margins = config.contact_margin * self.radii
        self.neighbors = _find_box_contacts(self.matrices[:, :3, 3], boxes, margins, config.max_neighbors)

    def grow_assembly(self, part_index: int) -> IntArray | None:
        """Return the members of the largest assembly around all or most unassigned instances of one part."""
        members = np.flatnonzero((self.part_indices == part_index) & self.is_unassigned)[:, None]
        if len(members) < 2:
            return None
        while members.shape[1] < self.config.max_members and (extended := self._add_member(members)) is not None:
            members = extended
        return members if members.shape[1] > 1 else None

    def compute_occurrence_poses(self, members: IntArray) -> FloatArray:
        """Return (A, 4, 4) poses at the first member, oriented like the first member that rotates with the assembly."""
        linear = self.matrices[members][..., :3, :3]
        rotations = linear / compute_norms(linear.swapaxes(2, 3))[:, :, None]
        local_offsets = (self.centers[members] - self.centers[members[:, :1]])[:, None] @ rotations
        variation = np.ptp(local_offsets, axis=0).max((1, 2))
        is_inconsistent = variation > self.config.frame_tolerance_factor * self.tolerance
        poses = self.matrices[members[:, 0]]
        poses[:, :3, :3] = rotations[:, is_inconsistent.argmin()]
        poses[:, :3, 0] *= np.sign(np.linalg.det(poses))[:, None]
        return poses

    def _add_member(self, members: IntArray) -> IntArray | None:
        """Append a column. Only the second member may drop occurrences, and at most half of them."""
        occurrence_count = len(members)
        is_second_member = members.shape[1] == 1
        rows, nodes = self._find_exclusive_neighbors(members)
        invariants = self._compute_pose_invariants(members[rows], nodes)
        errors = self.errors[nodes] + self.errors[members[0]].max()
        tolerances = 2 * errors + self.config.position_tolerance * self.radii[nodes]
        best: IntArray | None = None
        for same_part in group_indices(self.part_indices[nodes]):
            if len(same_part) < (2 if is_second_member else occurrence_count):
                continue
            for reference in same_part[: self.config.max_neighbors]:
                differences = np.abs(invariants[same_part] - invariants[reference]).max(1)
                matches = same_part[differences <= tolerances[reference]]
                matches = matches[np.unique(rows[matches], return_index=True)[1]]
                if len(matches) == occurrence_count:
                    return np.column_stack([members, nodes[matches]])
                best_count = 1 if best is None else len(best)
                if is_second_member and 2 * len(matches) >= occurrence_count and len(matches) > best_count:
                    best = np.column_stack([members[rows[matches]], nodes[matches]])
        return best

    def _find_exclusive_neighbors(self, members: IntArray) -> tuple[IntArray, IntArray]:
        """Return the occurrence and node index of each unassigned node that touches exactly one occurrence."""
        node_count = len(self.part_indices)
        neighbors = self.neighbors[members].reshape(len(members), -1)
        rows, columns = np.nonzero((neighbors >= 0) & self.is_unassigned[neighbors] & ~np.isin(neighbors, members))
        rows, nodes = np.divmod(np.unique(rows * node_count + neighbors[rows, columns]), node_count)
        is_exclusive = np.bincount(nodes)[nodes] == 1
        return rows[is_exclusive], nodes[is_exclusive]

    def _compute_pose_invariants(self, members: IntArray, nodes: IntArray) -> FloatArray:
        """Return (N, 4K + 1) lengths that describe the pose of (N,) `nodes` relative to (N, K) `members`."""
        offsets = self.centers[members] - self.centers[nodes, None]
        node_axes = self.scaled_axes[nodes]
        member_axes = self.scaled_axes[members]
        distances = compute_norms(offsets)
        normalizers = distances + self.radii[members]
        node_projections = compute_norms(offsets @ node_axes) / normalizers
        member_projections = compute_norms(np.einsum("nki,nkij->nkj", offsets, member_axes)) / normalizers
        alignments = np.linalg.norm(member_axes.swapaxes(2, 3) @ node_axes[:, None], axis=(2, 3)) / self.radii[members]
        return np.column_stack([distances, node_projections, member_projections, alignments, self.radii[nodes]])


def _find_box_contacts(centers: FloatArray, boxes: FloatArray, margins: FloatArray, max_neighbors: int) -> IntArray:
    """Return (N, K) indices of the boxes that each box touches, padded with -1. Half-axes are (N, 3, 3) columns."""
    count = len(centers)
    nearest = KDTree(centers).query(centers, min(max_neighbors, count))[1]
    first = np.repeat(np.arange(count, dtype=np.int64), nearest.shape[1])
    second = nearest.ravel()
    radii = np.linalg.norm(boxes, axis=(1, 2)) + margins
    spheres_overlap = compute_norms(centers[first] - centers[second]) < radii[first] + radii[second]
    is_candidate = (first != second) & spheres_overlap
    first = first[is_candidate]
    second = second[is_candidate]

    # Separating axis test on the face normals of both boxes.
    box_axes = np.linalg.svd(boxes)[0]
    axes = np.concatenate([box_axes[first], box_axes[second]], axis=2).swapaxes(1, 2)
    extents = np.abs(axes @ np.concatenate([boxes[first], boxes[second]], axis=2)).sum(2)
    gaps = np.abs(np.einsum("nai,ni->na", axes, centers[first] - centers[second])) - extents
    is_contact = gaps.max(1) <= np.minimum(margins[first], margins[second])
    first = first[is_contact]
    second = second[is_contact]

    rows, nodes = np.divmod(np.unique([first * count + second, second * count + first]), count)
    columns = np.arange(len(rows)) - np.searchsorted(rows, rows)
    neighbors = np.full((count, min(columns.max(initial=0) + 1, 2 * max_neighbors)), -1, np.int64)
    is_stored = columns < neighbors.shape[1]
    neighbors[rows[is_stored], columns[is_stored]] = nodes[is_stored]
    return neighbors
