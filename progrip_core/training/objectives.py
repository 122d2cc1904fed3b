"""The named losses of a batch in stages 1 and 2."""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import binary_cross_entropy_with_logits as cross_entropy

from progrip_core.data.labeled_cloud import MIN_INSTANCE_POINT_COUNT, LabeledCloud, concatenate_clouds, stack_clouds
from progrip_core.geometry.boxes import BOX_SYMMETRIES
from progrip_core.models.boxes import OrientedBoxes
from progrip_core.models.decoder import LatentTable, compute_program_occupancy
from progrip_core.models.devices import to_tensor_like
from progrip_core.models.encoder import PointEncoding
from progrip_core.models.generator import ProgramPrediction
from progrip_core.models.label_ops import (
    compute_label_mismatch,
    count_points_sharing_label,
    reduce_by_label,
    select_indices_by_label,
)
from progrip_core.models.model import ProgripModel
from progrip_core.models.point_ops import gather_rows
from progrip_core.models.segmenter.encoder import SegmenterEncoding
from progrip_core.models.segmenter.network import Segmenter
from progrip_core.training.examples import TrainingExample
from progrip_core.training.losses import compute_matching_losses, compute_occupancy_loss
from progrip_core.training.pairwise_losses import PAIRWISE_LOSS_WEIGHTS, compute_pairwise_losses
from progrip_core.training.segmenter_losses import (
    DEFAULT_SEGMENTER_LOSS_CONFIG,
    LEVEL_COUNT,
    SEGMENTER_LOSS_WEIGHTS,
    HierarchyTargets,
    SegmenterLossConfig,
    compute_segmenter_losses,
    sample_prompts,
)

MAX_SEGMENT_COUNT = 40
# The keys are column names in training logs.
PROGRAM_LOSS_WEIGHTS = {"matching": 0.2, "likeness": 0.1, "frame": 1.0, "occupancy": 2.0}
LOSS_WEIGHTS = PAIRWISE_LOSS_WEIGHTS | SEGMENTER_LOSS_WEIGHTS | PROGRAM_LOSS_WEIGHTS


@dataclass(frozen=True)
class ObjectiveConfig:
    """Sampling and thresholds of the losses."""

    prompt_count: int = 32  # Points of each cloud whose masks are trained.
    size_exponent: float = -0.65  # Between sampling by area (0) and equally from each instance (-1).
    repeated_bonus: float = 1.5  # Extra weight of repeated parts, since only they can be linked.
    min_repeat_ratio: float = 1.3  # A part with this many times an instance's points has another visible instance.
    min_match_iou: float = 0.5  # Above this, a segment corresponds to one instance only.
    symmetry_source_count: int = 16  # Points of a prototype that are mapped onto each instance.
    symmetry_target_count: int = 48  # Points of the instance that they are measured against.
    segmenter: SegmenterLossConfig = DEFAULT_SEGMENTER_LOSS_CONFIG


DEFAULT_OBJECTIVE_CONFIG = ObjectiveConfig()


def create_flat_targets(
    clouds: list[LabeledCloud], config: ObjectiveConfig = DEFAULT_OBJECTIVE_CONFIG
) -> HierarchyTargets:
    """Return targets whose every level is the instance, with prompts that favor small and repeated parts."""
    instances = torch.stack([cloud.instance_labels for cloud in clouds])
    parts = torch.stack([cloud.part_labels for cloud in clouds])
    sizes = count_points_sharing_label(instances)
    is_repeated = count_points_sharing_label(parts) > config.min_repeat_ratio * sizes
    is_large = sizes >= MIN_INSTANCE_POINT_COUNT / 2
    weights = sizes**config.size_exponent * is_large * (1 + config.repeated_bonus * is_repeated) + 1e-9
    nodes, groups, repeat_flags = (
        column[:, None].expand(-1, LEVEL_COUNT, -1) for column in (instances, parts, is_repeated)
    )
    return HierarchyTargets(nodes, groups, repeat_flags, weights)


def compute_segmentation_losses(
    model: ProgripModel,
    encoding: SegmenterEncoding | PointEncoding,
    clouds: list[LabeledCloud],
    config: ObjectiveConfig = DEFAULT_OBJECTIVE_CONFIG,
) -> dict[str, Tensor]:
    """Return the (B,) losses of the encoder of `model`, given its encoding of B clouds. Call it outside autocast."""
    targets = create_flat_targets(clouds, config)
    prompt_indices = sample_prompts(targets.prompt_weights, config.prompt_count)
    if isinstance(encoding, PointEncoding):
        return compute_pairwise_losses(encoding, stack_clouds(clouds)[0], prompt_indices, targets)
    assert isinstance(model.encoder, Segmenter)
    prediction = model.encoder.decoder(encoding, prompt_indices)
    return compute_segmenter_losses(encoding, prediction, prompt_indices, targets, config.segmenter)


def match_segments_to_instances(labels: Tensor, cloud: LabeledCloud) -> tuple[Tensor, Tensor]:
    """Match each of the S segments in (P,) `labels` to the instance of `cloud` with which it has the highest IoU.

    Returns:
        (S,) those IoUs, and (S, S) whether two segments match different instances of one part.
    """
    segment_count = int(labels.max()) + 1
    instance_count = int(cloud.instance_labels.max()) + 1
    pair_keys = labels * instance_count + cloud.instance_labels
    intersections = torch.bincount(pair_keys, minlength=segment_count * instance_count).view(segment_count, -1)
    unions = intersections.sum(0) + intersections.sum(1, keepdim=True) - intersections
    iou, instances = (intersections / unions).max(1)
    parts = cloud.part_labels.new_zeros(instance_count).scatter(0, cloud.instance_labels, cloud.part_labels)[instances]
    return iou, compute_label_mismatch(instances) & ~compute_label_mismatch(parts)


def compute_similarity_loss(
    prediction: ProgramPrediction,
    cloud: LabeledCloud,
    labels: Tensor,
    shape_indices: Tensor,
    config: ObjectiveConfig = DEFAULT_OBJECTIVE_CONFIG,
) -> Tensor:
    """Return (S,) cross-entropies whose target is that two segments match instances of one part."""
    iou, is_similar = match_segments_to_instances(labels, cloud)
    is_similar &= torch.minimum(iou, iou[:, None]) > config.min_match_iou
    # Where neither segment matches an instance, the labels say nothing about the pair.
    is_known = (torch.maximum(iou, iou[:, None]) > config.min_match_iou) & ~compute_label_mismatch(shape_indices)
    weights = is_known.float().fill_diagonal_(0) * (1 + is_similar)
    return cross_entropy(prediction.similarity_logits, is_similar.float(), weights, reduction="none").sum(1)


def compute_symmetry_loss(
    prediction: ProgramPrediction, points: Tensor, labels: Tensor, config: ObjectiveConfig = DEFAULT_OBJECTIVE_CONFIG
) -> Tensor:
    """Return the (S,) expected regret, in relative Chamfer distance, of the symmetry that maps a prototype."""
    anchors = prediction.anchors
    indices = select_indices_by_label(labels, len(prediction.parts), config.symmetry_target_count)
    local_points = anchors.to_local(points[indices]) * anchors.scales[:, None]
    sources = local_points[prediction.prototype_indices[prediction.parts], None, : config.symmetry_source_count]
    mapped = sources @ to_tensor_like(BOX_SYMMETRIES, points).mT
    distances = torch.cdist(mapped.flatten(1, 2), local_points).amin(-1)
    errors = distances.unflatten(1, (-1, config.symmetry_source_count)).mean(-1)
    regrets = (errors - errors.amin(1, keepdim=True)) / anchors.scales.mean(1, keepdim=True)
    return (prediction.symmetry_logits.softmax(1) * regrets).sum(1)


def compute_execution_loss(
    model: ProgripModel,
    latents: Tensor,
    parts: Tensor,
    boxes: OrientedBoxes,
    existence: Tensor,
    shape_indices: Tensor,
    samples: Tensor,
) -> Tensor:
    """Equation 7 on executed programs.

    Args:
        model: Provides the occupancy decoder.
        latents: (N, C, n, n, n) the latent of each part.
        parts: (S,) the part of each instance.
        boxes: (S,) the box of each instance.
        existence: (S,) logits.
        shape_indices: (S,) the shape of each instance.
        samples: (B, Q, 4) positions and target occupancies.

    Returns:
        (B,) losses.
    """
    occupancy = compute_program_occupancy(
        model.decoder, LatentTable(latents), parts, boxes, existence.sigmoid(), samples[..., :3], shape_indices
    )
    return compute_occupancy_loss(occupancy.nan_to_num(), samples[..., 3])


def _get_target_boxes(examples: list[TrainingExample]) -> list[OrientedBoxes]:
    return [example.boxes for example in examples if example.boxes is not None]


def _get_occupancy_samples(examples: list[TrainingExample]) -> list[Tensor]:
    return [example.samples for example in examples if example.samples is not None]


def compute_program_losses(
    model: ProgripModel, features: Tensor, labels: Tensor, is_confident: Tensor, examples: list[TrainingExample]
) -> dict[str, Tensor]:
    """Return the generator's (B,) losses on the encoder's own segments, as it receives them in inference.

    Args:
        model: The network.
        features: (B, P, C) the encoder's features.
        labels: (B, P) the segments of each cloud, from 0.
        is_confident: (B, P) the points that the generator reads.
        examples: The B examples, all with boxes.
    """
    segment_counts = labels.amax(1) + 1
    shape_indices = torch.repeat_interleave(segment_counts)
    point_indices = is_confident.flatten().nonzero()[:, 0]
    labels = (labels + (segment_counts.cumsum(0) - segment_counts)[:, None]).flatten()[point_indices]
    cloud = concatenate_clouds([example.cloud for example in examples])[point_indices]
    features = gather_rows(features.flatten(0, 1), point_indices)
    prediction = model.anchored_generator(cloud.points, cloud.normals, features, labels, shape_indices)

    matching = compute_matching_losses(
        prediction.boxes, prediction.existence, segment_counts.tolist(), _get_target_boxes(examples)
    )
    losses = {"matching": matching / segment_counts}
    similarity = compute_similarity_loss(prediction, cloud, labels, shape_indices)
    losses["likeness"] = reduce_by_label(similarity, shape_indices, len(examples), "mean")
    symmetry = compute_symmetry_loss(prediction, cloud.points, labels)
    losses["frame"] = reduce_by_label(symmetry, shape_indices, len(examples), "mean")
    if samples := _get_occupancy_samples(examples):
        latents = model.generator.predict_latents(prediction, cloud.points, cloud.normals, labels)
        losses["occupancy"] = compute_execution_loss(
            model,
            latents,
            prediction.parts,
            prediction.boxes,
            prediction.existence,
            shape_indices,
            torch.stack(samples),
        )
    return losses


def compute_anchored_losses(model: ProgripModel, examples: list[TrainingExample]) -> dict[str, Tensor]:
    """Return the default layout's losses. The examples that have boxes must all be of one stage."""
    examples = sorted(examples, key=lambda example: example.boxes is None)
    clouds = [example.cloud for example in examples]
    encoding = model.encoder(*stack_clouds(clouds))
    with torch.autocast(model.device.type, enabled=False):  # only the encoder tolerates low precision
        losses = compute_segmentation_losses(model, encoding, clouds)
        if program_count := len(_get_target_boxes(examples)):
            encoding = encoding.slice_batch(0, program_count)
            labels, is_confident = model.encoder.segment_points(encoding, MAX_SEGMENT_COUNT)
            losses |= compute_program_losses(model, encoding.features, labels, is_confident, examples[:program_count])
    return losses


def compute_paper_losses(model: ProgripModel, examples: list[TrainingExample]) -> dict[str, Tensor]:
    """Return the (B,) losses of the paper's layout. The examples must all be of one stage."""
    with torch.autocast(model.device.type, enabled=False):
        sets = model.set_generator.predict_sets(*stack_clouds([example.cloud for example in examples]))
        shape_count, instance_count = sets.existence.shape
        part_count = sets.tokens.shape[1]
        boxes = sets.boxes.flatten_batch()
        existence = sets.existence.flatten()
        matching = compute_matching_losses(
            boxes, existence, [instance_count] * shape_count, _get_target_boxes(examples)
        )
        losses = {"matching": matching / part_count}
        if samples := _get_occupancy_samples(examples):
            latents = model.set_generator.compute_latent_grids(sets.tokens.flatten(0, 1))
            instances = torch.arange(len(existence), device=model.device)
            parts = instances // (instance_count // part_count)
            losses["occupancy"] = compute_execution_loss(
                model, latents, parts, boxes, existence, instances // instance_count, torch.stack(samples)
            )
    return losses
