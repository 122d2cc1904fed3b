"""Co-segmentation of a part's instances: borders that are short, lie in creases and agree between instances."""

from dataclasses import dataclass

import numpy as np
from scipy.sparse import block_diag
from scipy.sparse.csgraph import connected_components

from progrip_core.fused.instance_search import InstanceHypothesis
from progrip_core.fused.proposals import Proposals
from progrip_core.geometry.arrays import BoolArray, IntArray
from progrip_core.geometry.labels import count_label_occurrences
from progrip_core.geometry.min_cut import solve_min_cut
from progrip_core.geometry.point_cloud import OrientedPoints
from progrip_core.geometry.registration import find_correspondences


@dataclass(frozen=True)
class SegmentationConfig:
    """Weights of the minimum cut. Separating two neighboring samples on smooth surface costs 1."""

    max_voter_count: int = 4  # The other instances that vote on each sample.
    unary_weight: float = 1.6
    network_weight: float = 0.6  # The rest of a sample's evidence comes from the instance's footprint.
    max_outer_evidence: float = 0.2  # Beyond the first ring of superpoints around the footprint.
    border_weight: float = 0.5  # Superpoints are coarse, so at a footprint's border the creases count for more.
    excluded_evidence: float = -3.0  # For a sample that another part has claimed, or that another instance lacks.
    min_island_fraction: float = 0.04  # Of the instance's samples.


def segment_instances(
    proposals: Proposals, hypothesis: InstanceHypothesis, is_free: BoolArray, config: SegmentationConfig
) -> list[IntArray]:
    """Return the sample indices of each instance, in and around its mask.

    Each instance that exposes a location votes on it. A location that another instance lacks is excluded.

    Args:
        proposals: Gives the network's evidence.
        hypothesis: The M poses and masks.
        is_free: (N,) the samples that no part has claimed.
        config: Weights.
    """
    superpoints = proposals.superpoints
    samples = superpoints.samples
    masks = hypothesis.masks
    poses = hypothesis.poses
    inner_zones = superpoints.dilate_masks(masks)
    evidence = config.network_weight * proposals.compute_membership(masks) + (1 - config.network_weight) * (
        2 * masks - 1
    )
    evidence = np.where(inner_zones, evidence, np.minimum(evidence, config.max_outer_evidence))
    evidence *= np.where(inner_zones & superpoints.dilate_masks(~masks), config.border_weight, 1)
    zones = [np.flatnonzero(zone[superpoints.sample_labels]) for zone in superpoints.dilate_masks(inner_zones)]

    gains = []
    for instance, zone in enumerate(zones):
        voters = np.unique(np.append(instance, np.linspace(0, len(poses) - 1, config.max_voter_count).astype(np.int64)))
        points = OrientedPoints(samples.points[zone], samples.normals[zone])
        relative_poses = poses[voters] @ np.linalg.inv(poses[instance])
        nearest, residuals, is_hidden = find_correspondences(samples, points, relative_poses, exact=True)
        is_exposed = (residuals < hypothesis.inlier_distance / 2 + 0.001) | (voters == instance)[:, None]
        votes = np.where(is_free[nearest], evidence[voters[:, None], superpoints.sample_labels[nearest]], -1)
        is_lacking = ((residuals > hypothesis.inlier_distance) & ~is_hidden).any(0)
        mean_votes = (votes * is_exposed).sum(0) / is_exposed.sum(0)
        gains.append(np.where(is_lacking | ~is_free[zone], config.excluded_evidence, mean_votes))
    costs = block_diag([samples.cut_costs[zone][:, zone] for zone in zones], "csr")
    is_inside = solve_min_cut(config.unary_weight * np.concatenate(gains), costs)

    instances = np.repeat(np.arange(len(zones)), [len(zone) for zone in zones])[is_inside]
    selected = np.concatenate(zones)[is_inside]
    islands = connected_components(costs[is_inside][:, is_inside], directed=False)[1]
    is_kept = count_label_occurrences(islands) >= config.min_island_fraction * count_label_occurrences(instances)
    is_kept &= is_free[selected]
    instances = instances[is_kept]
    selected = selected[is_kept]

    # A sample that two instances select goes to the one with the better evidence.
    order = np.argsort(-evidence[instances, superpoints.sample_labels[selected]], kind="stable")
    selected, first = np.unique(selected[order], return_index=True)
    return [selected[instances[order][first] == instance] for instance in range(len(zones))]
