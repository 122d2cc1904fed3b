"""Moving a joint, where instances meet their neighbors differently, to where the instances still agree.

A leg that enters a curved seat is exposed further than its opposite, and a scanner fills the gap behind each wheel in
another way. That surface belongs to the joint, so it goes to the neighbor. It is never dropped, and nothing moves.
"""

from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np

from progrip_core.fused.closing import ClosedPartition
from progrip_core.fused.cutting import CuttingConfig, absorb_islands
from progrip_core.fused.joint_excess import JointConfig, measure_joint_excess
from progrip_core.fused.linking import order_prototypes
from progrip_core.fused.probes import ProbedSegment
from progrip_core.fused.verification import LinkTest
from progrip_core.geometry.arrays import BoolArray, FloatArray, IntArray

# `measure_joint_excess` of a prototype and of an instance. Empty if no border would make the two agree.
PairExcess = tuple[FloatArray, ...]


@dataclass(frozen=True)
class ReconciliationConfig:
    """The rounds in which the prototype yields, and the other instances follow it."""

    unlinked_round_count: int = 2  # These give surface only to unlinked neighbors.
    linked_round_count: int = 3  # These give to any, which may spoil its link, so only what no collar can cover.
    ranked_round_count: int = 3  # These give only to later families, which ends any exchange between two of them.
    min_split_distance: float = 0.002  # Of the longest side. An edge is split only this far from both ends.
    min_kept_fraction: float = 0.8  # Of its initial area, or of its family's median. A smaller segment gives no more.
    # The tolerance shrinks to the first of these that a border can meet, to move a fillet that failed as a feature.
    feature_tolerance_fractions: tuple[float, ...] = (0.5, 0.8)
    max_prototype_count: int = 3  # For one proposed part.
    joints: JointConfig = field(default_factory=JointConfig)


class Family(NamedTuple):
    """The M proposed instances of one part, the most exposed one first."""

    labels: IntArray  # (M,) in the partition
    poses: FloatArray  # (M, 4, 4) from a common frame to each, in model space


def select_closed_families(closed: ClosedPartition, families: list[Family]) -> list[Family]:
    """Close the proposed instances, and return the families that still have several, without the lost instances."""
    closed.close_linked_segments()
    masks = [np.isin(family.labels, list(closed.segments)) for family in families]
    return [
        Family(labels[mask], poses[mask])
        for (labels, poses), mask in zip(families, masks, strict=True)
        if mask.sum() > 1
    ]


class Reconciler:
    """Moves the joints at which the instances of each family differ. Earlier families go first."""

    def __init__(
        self, closed: ClosedPartition, families: list[Family], test: LinkTest, config: ReconciliationConfig
    ) -> None:
        """`reconcile_joints` updates `closed`."""
        self._closed = closed
        self._families = families
        self._test = test
        self._config = config
        self._uses_collars = False
        self._pairs: dict[tuple[ProbedSegment, ProbedSegment], tuple[PairExcess, bool]] = {}

    def reconcile_joints(self, cutting: CuttingConfig) -> None:
        """Run the rounds. An instance that agrees with no other in the end gets its surface back."""
        closed = self._closed
        config = self._config
        min_areas = config.min_kept_fraction * self._compute_areas()
        for labels, _ in self._families:
            min_areas[labels] = np.minimum(min_areas[labels], np.median(min_areas[labels]))
        min_split_distance = config.min_split_distance * self._test.size
        ranked_start = config.unlinked_round_count + config.linked_round_count
        for round_index in range(ranked_start + config.ranked_round_count):
            if round_index == config.unlinked_round_count:
                self._uses_collars = True
                self._pairs = {}
            if fields := self._collect_fields(self._compute_areas() > min_areas):
                receivers = [~closed.is_linked, np.full_like(closed.is_linked, self._uses_collars)]
                round_ranks = self._rank_labels() if round_index >= ranked_start else None
                closed.update(closed.partition.release_regions(fields, min_split_distance, receivers, round_ranks))

        is_undone = np.ones_like(closed.is_linked)
        for family in select_closed_families(closed, self._families):
            is_undone[family.labels] = ~self._measure_family(family)[1]
        restored = closed.partition.undo_releases(is_undone)
        # An island would spoil an instance that agrees by now, so that takes only one too small to be an object.
        absorb_islands(restored, closed.is_linked, replace(cutting, max_instance_growth=0))
        absorb_islands(restored, closed.is_linked, replace(cutting, min_unlinked_area=cutting.min_segment_area))
        closed.update(restored)

    def _rank_labels(self) -> IntArray:
        """Return the index of each label's family. Unlinked labels come after all families."""
        is_linked = self._closed.is_linked
        ranks = np.full(len(is_linked), len(self._families))
        for rank, (labels, _) in enumerate(self._families):
            ranks[labels[is_linked[labels]]] = rank
        return ranks

    def _compute_areas(self) -> FloatArray:
        partition = self._closed.partition
        return np.bincount(partition.labels, partition.areas, len(self._closed.is_linked))

    def _collect_fields(self, is_adjustable: BoolArray) -> dict[int, tuple[IntArray, FloatArray]]:
        """Return the vertex indices and the excess, by label, of the segments that must give up surface."""
        closed = self._closed
        families = select_closed_families(closed, self._families)
        current = set(closed.segments.values())
        self._pairs = {pair: value for pair, value in self._pairs.items() if {each.segment for each in pair} <= current}
        fields = {}
        is_released = np.zeros(len(closed.partition.mesh.vertices), bool)
        for family in families:
            labels = family.labels.tolist()
            vertex_indices = [closed.segments[label].vertex_indices for label in labels]
            # A part that is about to receive surface waits, or two neighbors would swap their differences.
            if self._uses_collars and is_released[np.concatenate(vertex_indices)].any():
                continue
            for index, excess in self._measure_family(family)[0].items():
                if excess.max() > 0 and is_adjustable[labels[index]]:
                    fields[labels[index]] = vertex_indices[index], excess
                    is_released[vertex_indices[index][excess > 0]] = True
        return fields

    def _measure_family(self, family: Family) -> tuple[dict[int, FloatArray], BoolArray]:
        """Return the excess by instance index, and (M,) whether each instance is within the tolerance of another."""
        segments = [self._test.get_probed(self._closed.segments[label]) for label in family.labels.tolist()]
        excesses: dict[int, FloatArray] = {}
        is_agreed = np.zeros(len(segments), bool)
        pending = order_prototypes(segments)
        for _ in range(self._config.max_prototype_count):
            if len(pending) < 2:
                break
            first, *others = pending
            inverse = np.linalg.inv(family.poses[first])
            pending = []
            for index in others:
                pair = segments[first], segments[index]
                if pair not in self._pairs:
                    self._pairs[pair] = self._measure_pair(
                        *pair, family.poses[index] @ inverse, family.poses[others] @ inverse
                    )
                excess, is_within_tolerance = self._pairs[pair]
                is_agreed[[first, index]] |= is_within_tolerance
                if excess:
                    excesses[first] = np.maximum(excesses.get(first, excess[0]), excess[0])
                    excesses[index] = excess[1]
                else:
                    pending.append(index)
        return excesses, is_agreed

    def _measure_pair(
        self, prototype: ProbedSegment, instance: ProbedSegment, pose: FloatArray, family_poses: FloatArray
    ) -> tuple[PairExcess, bool]:
        """Return what the two must give up to be linked, and whether they are within the tolerance already."""
        test = self._test
        config = self._config.joints

        def measure_side(
            segment: ProbedSegment, other: ProbedSegment, step: FloatArray, collar_poses: FloatArray, tolerance: float
        ) -> FloatArray | None:
            """Try without a collar too, since one that covers the base of a stub detaches its tip from the joint."""
            for poses in (collar_poses, None) if self._uses_collars else (None,):
                if (excess := measure_joint_excess(segment, other, step, poses, tolerance, test, config)) is not None:
                    return excess
            return None

        def measure_excess(tolerance: float) -> PairExcess:
            forward = measure_side(prototype, instance, pose, np.eye(4)[None], tolerance)
            if forward is None:
                return ()
            backward = measure_side(instance, prototype, np.linalg.inv(pose), family_poses, tolerance)
            return () if backward is None else (forward, backward)

        # No border could satisfy a much tighter tolerance, and the suggestions should still have small errors.
        tolerance = max(test.get_tolerance(instance.segment), test.get_default_tolerance(instance.segment))
        excess = measure_excess(tolerance)
        if not excess or _is_positive(excess):
            return excess, False
        if test.get_comparison(prototype, instance, pose).is_match:
            return excess, True
        for fraction in self._config.feature_tolerance_fractions:
            if _is_positive(excess := measure_excess(fraction * tolerance)):
                return excess, True
        return (), True


def _is_positive(excess: PairExcess) -> bool:
    return any(each.max() > 0 for each in excess)
