"""The generator's training targets, derived from a shape and its program, and their losses."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import binary_cross_entropy_with_logits, softplus

from progrip_core.data.labeled_cloud import LabeledCloud
from progrip_core.geometry.arrays import BoolArray, FloatArray, IntArray
from progrip_core.geometry.boxes import BOX_SYMMETRIES
from progrip_core.models.boxes import fit_oriented_boxes
from progrip_core.models.generator import DESCRIPTOR_POINT_COUNT, compute_symmetry_mismatch
from progrip_core.models.label_ops import count_points_sharing_label, select_indices_by_label
from progrip_core.models.model import ProgripModel
from progrip_core.training.objectives import compute_execution_loss, compute_symmetry_loss, match_segments_to_instances
from progrip_core.training.plad.sampled_shape import SampledShape

# The weight of "length" is about the loss that one percentage point of F-score corresponds to.
GENERATOR_LOSS_WEIGHTS = {"links": 0.1, "frame": 1.0, "occupancy": 4.0, "length": 0.08}


@dataclass(frozen=True)
class TargetConfig:
    """Thresholds of the generator's targets. Lengths are fractions of the shape's longest side."""

    query_offset_stds: tuple[float, ...] = (0.006, 0.015, 0.04)  # Around surface points.
    query_counts: tuple[int, ...] = (1500, 2500, 2500)  # For each of `query_offset_stds`.
    uniform_query_count: int = 2500
    interior_query_repeats: int = 3  # A spurious cavity has little volume but much surface area.
    queries_per_step: int = 3000
    probe_point_count: int = 48  # Points of a segment that are transferred to test a link.
    max_probe_mismatch: float = 3.0  # Pairs with a higher symmetry mismatch are not worth testing.
    protrusion_distance: float = 0.008  # Just below the F-score's threshold.
    min_instance_iou: float = 0.4  # Above it, a segment represents an instance.
    # The following are in units of the length penalty.
    verified_link_weight: float = 4.0
    link_error_tolerance: float = 2.0  # F-score that an unverified link may cost.
    max_link_weight: float = 12.0  # Keeps one harmful link from dominating a step.


DEFAULT_TARGET_CONFIG = TargetConfig()


@dataclass(frozen=True)
class GeneratorInput:
    """The P points that the encoder segments with confidence."""

    points: Tensor  # (P, 3)
    normals: Tensor  # (P, 3)
    features: Tensor  # (P, C)
    labels: Tensor  # (P,) segment indices below S.


@dataclass(frozen=True)
class LinkTargets:
    """Targets (S, S) for each pair of segments."""

    probabilities: Tensor  # That both are instances of one part.
    loss_weights: Tensor
    is_verified: Tensor  # Whether the program links them.


@dataclass(frozen=True)
class GeneratorExample:
    """An encoded shape with its targets, which can be replayed without the encoder."""

    generator_input: GeneratorInput
    links: LinkTargets
    occupancy_samples: Tensor  # (Q, 4) positions, and 1 where they are inside the program.


def sample_program_occupancy(
    shape: SampledShape,
    covered_indices: IntArray,
    contains: Callable[[FloatArray], BoolArray],
    config: TargetConfig = DEFAULT_TARGET_CONFIG,
) -> FloatArray:
    """Sample occupancy near the surface and uniformly in the bounding box.

    Args:
        shape: Shape to sample around.
        covered_indices: Indices of the shape's points that the program reconstructs.
        contains: The program's inside test.
        config: Distribution of the queries.

    Returns:
        (Q, 4) positions and their occupancy, 0 or 1.
    """
    rng = np.random.default_rng(0)
    offset_stds = np.repeat(config.query_offset_stds, config.query_counts)
    near = rng.normal(shape.points[rng.choice(covered_indices, len(offset_stds))], offset_stds[:, None])
    uniform = rng.uniform(shape.points.min(0), shape.points.max(0), (config.uniform_query_count, 3))
    queries = np.vstack([near, uniform])
    is_inside = contains(queries)
    is_far = np.append(offset_stds == offset_stds.max(), np.ones(len(uniform), bool))
    repeats = np.where(is_inside & is_far, config.interior_query_repeats, 1)
    return np.column_stack([queries, is_inside]).repeat(repeats, 0)


def compute_protrusion_fractions(
    inputs: GeneratorInput, shape: SampledShape, config: TargetConfig = DEFAULT_TARGET_CONFIG
) -> Tensor:
    """Return the fraction (S, S) of a segment that leaves `shape` when aligned to another, in the worse direction."""
    segment_count = int(inputs.labels.max()) + 1
    boxes = fit_oriented_boxes(inputs.points, inputs.labels, segment_count)
    segment_points = inputs.points[select_indices_by_label(inputs.labels, segment_count, DESCRIPTOR_POINT_COUNT)]
    mismatch, symmetry_indices = compute_symmetry_mismatch(boxes, segment_points).sum(-1).min(-1)
    sources, destinations = (mismatch < config.max_probe_mismatch).nonzero(as_tuple=True)
    symmetries = segment_points.new_tensor(BOX_SYMMETRIES)[symmetry_indices[sources, destinations]]
    rotations = boxes.axes[destinations] @ symmetries @ boxes.axes[sources].mT
    offsets = segment_points[sources, : config.probe_point_count] - boxes.centers[sources, None]
    probes = offsets @ rotations.mT + boxes.centers[destinations, None]
    is_outside = shape.compute_signed_distances(probes.cpu().numpy().reshape(-1, 3)) > config.protrusion_distance
    pair_fractions = probes.new_tensor(is_outside.reshape(-1, config.probe_point_count).mean(1))
    fractions = torch.ones_like(mismatch).index_put((sources, destinations), pair_fractions)
    return torch.maximum(fractions, fractions.T)


def compute_link_targets(
    inputs: GeneratorInput,
    cloud: LabeledCloud,
    shape: SampledShape,
    length_penalty: float,
    initial_logits: Tensor,
    config: TargetConfig = DEFAULT_TARGET_CONFIG,
) -> LinkTargets:
    """Compute the target probability that each pair of segments is linked.

    The program's links have target 1 even if their segments are inexact, or training would trade true links for fit.
    The search misses some instances, so any other pair keeps its initial probability unless linking it harms the fit.

    Args:
        inputs: Points with S segments.
        cloud: The same points with the program's labels.
        shape: The whole shape, in the same coordinates.
        length_penalty: Percentage points of F-score per part.
        initial_logits: Link logits (S, S) of the generator before fine-tuning.
        config: Thresholds and weights.
    """
    ious, is_same_part = match_segments_to_instances(inputs.labels, cloud)
    is_verified = is_same_part & (torch.minimum(ious, ious[:, None]) > config.min_instance_iou)
    area_fractions = torch.bincount(inputs.labels) / len(inputs.labels)
    smaller_fractions = torch.minimum(area_fractions, area_fractions[:, None])
    f_score_losses = 100 * compute_protrusion_fractions(inputs, shape, config) * smaller_fractions
    excess_errors = f_score_losses / length_penalty - config.link_error_tolerance
    probabilities = torch.where(is_verified, 1, initial_logits.sigmoid() * (excess_errors < 0))
    loss_weights = torch.where(is_verified, config.verified_link_weight, excess_errors.clamp(1, config.max_link_weight))
    return LinkTargets(probabilities, loss_weights.fill_diagonal_(0), is_verified)


def compute_generator_losses(
    model: ProgripModel, example: GeneratorExample, length_penalty: float, config: TargetConfig = DEFAULT_TARGET_CONFIG
) -> dict[str, Tensor]:
    """Return the scalar losses that GENERATOR_LOSS_WEIGHTS names."""
    inputs = example.generator_input
    links = example.links
    prediction = model.generator(inputs.points, inputs.normals, inputs.features, inputs.labels)
    latents = model.generator.predict_latents(prediction, inputs.points, inputs.normals, inputs.labels)
    query_indices = torch.randint(len(example.occupancy_samples), (config.queries_per_step,), device=model.device)
    samples = example.occupancy_samples[query_indices]
    parts = prediction.parts
    existence = prediction.existence
    is_linked = links.is_verified.any(1)
    pair_loss = binary_cross_entropy_with_logits(
        prediction.similarity_logits, links.probabilities, links.loss_weights, reduction="sum"
    )
    # Penalizing the existence of unlinked single segments removes fragments that do not improve the fit.
    expected_single_count = (existence.sigmoid() * (count_points_sharing_label(parts) == 1) * ~is_linked).sum()
    existence_loss = config.verified_link_weight * (softplus(-existence) * is_linked).sum()
    batch_indices = torch.zeros_like(parts)
    return {
        "length": length_penalty * expected_single_count,
        "links": (pair_loss + existence_loss) / len(parts),
        "frame": compute_symmetry_loss(prediction, inputs.points, inputs.labels).mean(),
        "occupancy": compute_execution_loss(
            model, latents, parts, prediction.boxes, existence, batch_indices, samples[None]
        )[0],
    }
