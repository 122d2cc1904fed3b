"""Thresholds of pattern detection."""

import math
from dataclasses import dataclass


@dataclass(frozen=True)
class PatternDetectionConfig:
    """Thresholds of pattern detection. "The tolerance" bounds an instance's distance from its regular position."""

    pose_tolerance_factor: float = 0.65  # Of the program's tolerance. A pose averages out the errors of its surface.
    min_relative_tolerance: float = 4e-3  # Of the model size. Artists place instances less exactly than they copy them.
    max_neighbor_fraction: float = 0.15  # The tolerance is at most this fraction of the distance between neighbors.
    link_tolerance_factor: float = 2.0  # Both ends of a step between two instances may be off by the tolerance.
    relative_shape_tolerance: float = 0.04  # Of the part's radius; covers a cylinder's facets at another rotation.
    hull_direction_count: int = 200  # Directions whose extreme vertices represent the part's convex hull.
    support_direction_count: int = 32  # Directions in which two instances' extents are compared.

    seed_count: int = 4  # Instances whose neighbors propose patterns in one round.
    neighbor_count: int = 12
    screening_count: int = 64  # Instances around a seed that rank its proposals.
    max_evaluated_count: int = 8  # Proposals of each kind that are tested on all instances.
    batch_instance_count: int = 256  # Proposals are tested together until they map this many instances in total.
    refinement_count: int = 3  # Fits of a ring to its links. Three neighbors define its axis poorly.
    max_failed_round_count: int = 3  # Consecutive rounds without a pattern that end the search of a part.
    max_shared_candidate_count: int = 64  # Earlier patterns of one kind and count that a new one is compared with.

    min_arc_count: int = 4  # Any two equal steps lie on a circle.
    min_arc_angle: float = math.radians(15)  # A flatter arc is an irregular row.
    # Short patterns occur by chance among many instances, so they must cover a fraction of those that are left.
    min_pair_coverage: float = 0.75
    min_triple_coverage: float = 0.25
    # A longer one with less coverage must be regular within this fraction of its step for each instance beyond three.
    max_sparse_residual: float = 0.004

    max_instance_count: int = 20_000  # Parts with more instances are not searched.
    # Each round costs the number of instances that it searches, or the minimum. The budget is for one part.
    search_budget: int = 200_000
    min_round_cost: int = 1000


DEFAULT_PATTERN_DETECTION_CONFIG = PatternDetectionConfig()
