"""Random edits of a model that keep its congruent instances congruent, or nearly so."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from scipy.spatial import cKDTree

from progrip_core.geometry.arrays import FloatArray
from train.segmenter_data.soup import TriangleSoup, create_soup, split_soup

ASPECT_OFFSET = 0.003  # keeps the log extents of a flat instance finite


@dataclass(frozen=True)
class ShapeAugmentationConfig:
    """Probabilities and magnitudes of the edits. Lengths are fractions of the model's longest side."""

    max_edited_group_count: int = 12  # Leaves enough of a detailed model to keep it plausible.
    min_edited_area_fraction: float = 0.001  # Smaller instances get too few points to matter.
    deletion_probability: float = 0.07  # For each group; teaches that no part is guaranteed.
    max_deleted_area_fraction: float = 0.15  # The main body stays.
    replacement_probability_range: tuple[float, float] = (0.2, 0.7)  # For each group; drawn once for a model.
    min_axis_alignment: float = 0.6  # An oblique instance does not fill its axis-aligned box.
    max_replaced_instance_count: int = 24  # Bounds the triangle count.
    donor_candidate_count: int = 150  # Donors of the most similar proportions, which need little stretching.
    donor_overlap: float = 0.006  # A replacement grows by this, so that it still touches its neighbors.
    thickening_probability: float = 0.6  # For each group.
    thickening_log_normal: tuple[float, float] = (0.05, 0.22)  # Mean and deviation; thickening preserves contacts.
    max_thickened_deviation: float = 0.06  # Only the thin axes of an instance are scaled.
    stretch_log_deviation: float = 0.17  # Of each axis of the model.
    isotropic_probability: float = 0.6  # X and Z share a factor, which keeps rings of instances congruent.
    height_warp_probability: float = 0.3  # A piecewise linear map of Y changes the proportions of legs and backs.
    height_warp_log_deviation: float = 0.3  # Of the slope of each piece.
    taper_probability: float = 0.15  # Splays legs and posts.
    taper_deviation: float = 0.25  # Relative change of width per unit of height.


DEFAULT_SHAPE_AUGMENTATION_CONFIG = ShapeAugmentationConfig()


def _compute_aspects(extents: FloatArray) -> FloatArray:
    log_extents = np.log(np.sort(extents, axis=-1) + ASPECT_OFFSET)
    return log_extents[..., :2] - log_extents[..., 2:]


class DonorIndex:
    """Closed components that can replace others, searchable by their proportions."""

    def __init__(self, donors: Sequence[FloatArray]) -> None:
        """Index at least one component, each given as (T, 3, 3) triangles."""
        self.donors = donors
        self.tree = cKDTree(_compute_aspects(np.array([np.ptp(donor, axis=(0, 1)) for donor in donors])))

    def sample_donor(self, extents: FloatArray, candidate_count: int, rng: np.random.Generator) -> FloatArray:
        """Draw a donor with about the (3,) `extents`, randomly mirrored, in the unit cube, short axis first."""
        _, candidates = self.tree.query(_compute_aspects(extents), min(candidate_count, len(self.donors)))
        donor = self.donors[rng.choice(np.atleast_1d(candidates))]
        lower = donor.min((0, 1))
        upper = donor.max((0, 1))
        unit_donor = (donor - (lower + upper) / 2) / (upper - lower + 1e-6)
        return unit_donor[..., np.argsort(upper - lower)] * rng.choice([-1, 1], 3)


def replace_parts(
    soup: TriangleSoup,
    donors: DonorIndex,
    rng: np.random.Generator,
    config: ShapeAugmentationConfig = DEFAULT_SHAPE_AUGMENTATION_CONFIG,
) -> TriangleSoup:
    """Replace some groups of axis-aligned congruent instances with donors, and delete a few groups."""
    moments = soup.compute_moments()
    groups = moments.group_congruent()
    area_fractions = moments.areas / moments.areas.sum()
    variances = np.diagonal(moments.covariances, axis1=1, axis2=2)
    alignments = np.linalg.det(moments.covariances).clip(0) / variances.prod(1).clip(1e-18)
    lower, upper = soup.compute_bounds()
    extents = upper - lower
    centers = (lower + upper) / 2
    mirror_signs = np.where((centers < -0.01) & [True, False, True], -1, 1)  # as in a model symmetric in X and Z

    instances = split_soup(soup)
    is_kept = np.ones(len(instances), bool)
    replacement_probability = rng.uniform(*config.replacement_probability_range)
    editable_groups = np.unique(groups[area_fractions > config.min_edited_area_fraction])
    for group in rng.permutation(editable_groups)[: config.max_edited_group_count]:
        members = np.flatnonzero(groups == group)
        is_minor = area_fractions[members].sum() < config.max_deleted_area_fraction
        is_aligned = alignments[members].min() > config.min_axis_alignment
        is_replaceable = is_aligned and len(members) <= config.max_replaced_instance_count
        if rng.random() < config.deletion_probability and is_minor:
            is_kept[members] = False
        elif rng.random() < replacement_probability and is_replaceable:
            donor = donors.sample_donor(extents[group], config.donor_candidate_count, rng)
            for member in members:
                axis_ranks = np.argsort(np.argsort(np.round(extents[member], 3), kind="stable"))
                scales = mirror_signs[member] * (extents[member] + config.donor_overlap)
                instances[member] = donor[..., axis_ranks] * scales + centers[member]
    return create_soup([instances[index] for index in np.flatnonzero(is_kept)]) if is_kept.any() else soup


def thicken_parts(
    soup: TriangleSoup, rng: np.random.Generator, config: ShapeAugmentationConfig = DEFAULT_SHAPE_AUGMENTATION_CONFIG
) -> TriangleSoup:
    """Thicken or thin each group of congruent instances across its long axis."""
    moments = soup.compute_moments()
    instance_count = len(moments.areas)
    is_thickened = rng.random(instance_count) < config.thickening_probability
    log_factors = rng.normal(*config.thickening_log_normal, instance_count) * is_thickened
    variances, axes = np.linalg.eigh(moments.covariances)
    thinness = np.where(variances < config.max_thickened_deviation**2, 1 - variances / (variances[:, 2:] + 1e-12), 0)
    scales = np.exp(log_factors[moments.group_congruent(), None] * thinness)
    matrices = (axes * scales[:, None]) @ axes.swapaxes(1, 2)
    centroids = moments.centroids[soup.labels, None]
    return soup.with_triangles((soup.triangles - centroids) @ matrices[soup.labels] + centroids)


def warp_axes(
    soup: TriangleSoup, rng: np.random.Generator, config: ShapeAugmentationConfig = DEFAULT_SHAPE_AUGMENTATION_CONFIG
) -> TriangleSoup:
    """Change the proportions of a normalized model, assuming that Y is up."""
    scales = np.exp(rng.normal(0, config.stretch_log_deviation, 3))
    if rng.random() < config.isotropic_probability:
        scales[2] = scales[0]
    triangles = soup.triangles * scales
    if rng.random() < config.height_warp_probability:
        knots, spacing = np.linspace(-1, 1, 9, retstep=True)
        slopes = np.exp(rng.normal(0, config.height_warp_log_deviation, len(knots)))
        triangles[..., 1] = np.interp(triangles[..., 1], knots, spacing * np.cumsum(slopes))
    if rng.random() < config.taper_probability:
        heights = triangles[..., 1:2] - triangles[..., 1].mean()
        triangles[..., ::2] *= 1 + rng.normal(0, config.taper_deviation) * heights
    return soup.with_triangles(triangles)
