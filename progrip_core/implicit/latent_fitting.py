"""Per-shape optimization of part latents under the occupancy loss, with the decoder fixed."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import binary_cross_entropy_with_logits
from torch.optim.adam import adam

from progrip_core.geometry.arrays import BoolArray, FloatArray, compute_norms, select_quasirandom_indices
from progrip_core.geometry.mesh import Mesh
from progrip_core.geometry.proximity import SurfaceQuery
from progrip_core.implicit.latents import quantize_latent
from progrip_core.implicit.meshing import evaluate_logit_grid, extract_isosurface
from progrip_core.implicit.target_field import TargetField
from progrip_core.models.decoder import (
    CLIPPING_SLOPE,
    LATENT_GRID_EXTENT,
    LATENT_RESOLUTION,
    MAX_PART_EXTENT,
    OccupancyDecoder,
    create_grid_points,
    decode_latents,
    resample_latent,
)


class FittingRound(NamedTuple):
    """One level of the coarse-to-fine schedule."""

    resolution: int  # Latent nodes per axis.
    sample_count: int  # Samples near the surface.
    max_error: float  # A part with a larger surface error continues to the next round.
    max_outlier_count: int  # So does a part with more outliers.
    wall_thickness: float  # Given to the thin walls of parts that lost surface in the previous round.


@dataclass(frozen=True)
class LatentFittingConfig:
    """Parameters of latent fitting. Lengths are fractions of the model size."""

    # Most parts stop early, which keeps programs small.
    rounds: tuple[FittingRound, ...] = (
        FittingRound(LATENT_RESOLUTION, 2400, 0.0024, 0, 0),
        FittingRound(17, 9000, 0.0045, 0, 0),
        FittingRound(17, 9000, 0.0045, 2, 0),  # Removes a small protrusion without a larger latent.
        FittingRound(33, 26_000, 1, 8, 0.007),
        FittingRound(33, 26_000, 1, 8, 0.013),
    )
    error_quantile: float = 0.95  # Ignores sharp edges, which no resolution reproduces.
    surface_logit: float = 1.5  # Only samples this close to the surface measure its error.
    max_lost_fraction: float = 0.008  # Of the surface; more shows as holes.
    coverage_probe_count: int = 1000  # Resolves `max_lost_fraction`.
    coverage_depths: tuple[float, ...] = (-0.003, 0, 0.002, 0.004, 0.008)  # Tolerates a slightly displaced wall.
    max_deviation: float = 0.01  # Between the decoded surface and the source; a more distant point is an outlier.
    outlier_fraction: float = 0.05  # Of the samples; lies around the previous round's outliers.
    outlier_grid_size: int = 32  # Points per axis that decode the surface; about the finest latent's resolution.
    outlier_probe_count: int = 4000  # Of the target's surface; about as many as the decoded surface has vertices.
    normal_offset: float = 2e-4  # From a probe, to test whether another component covers it.
    noise_scales: tuple[float, ...] = (0, 0.15, 0.3, 0.7)  # In cells; covers the decoder's transition band.
    max_inset: float = 0.004  # Noise-free samples lie just inside, or a thin wall would contain almost none.
    wall_inset: float = 1e-3  # Of the box's half-extent; keeps samples strictly inside it.
    interior_fraction: float = 0.2  # Of the samples; keeps thick parts solid.
    interior_noise_scale: float = 0.3  # In cells; fills the gaps between interior points.
    logits_per_cell: float = 5.0  # About the steepest transition that a latent can represent.
    # Limits the transition in very thin or large parts. One too steep for the latent moves the surface outward.
    logit_length_range: tuple[float, float] = (3e-4, 0.004)
    step_count: int = 36  # The network's latent is a close initialization.
    batch_count: int = 3  # Minibatches make steps cheaper.
    learning_rate: float = 0.25  # Decays linearly to 0.
    adam_betas: tuple[float, float] = (0.75, 0.95)  # Short averages suit the few steps.
    adam_epsilon: float = 0.03  # Large, so that nodes without samples do not drift.
    bending_weight: float = 0.03  # Suppresses ripples between samples.


class _Samples(NamedTuple):
    points: FloatArray  # (N, 3) in the part's normalized box.
    logits: FloatArray  # (N,) target values.
    logit_lengths: FloatArray  # (N,) the distance that one logit stands for.
    is_near_surface: BoolArray  # (N,)


def fit_latents(
    decoder: OccupancyDecoder, latents: list[Tensor], targets: list[TargetField], config: LatentFittingConfig
) -> list[FloatArray]:
    """Optimize each (C, R, R, R) latent for its target, raising R where needed, and return them quantized."""
    rng = np.random.default_rng(0)
    latents = list(latents)
    targets = list(targets)
    pending = list(range(len(targets)))
    incomplete: list[int] = []
    outliers = [np.zeros((0, 3))] * len(targets)
    for round_index, fitting_round in enumerate(config.rounds):
        if not pending:
            break
        for index in incomplete:
            targets[index] = targets[index].thicken_walls(fitting_round.wall_thickness)
        initial = torch.stack([resample_latent(latents[index], fitting_round.resolution) for index in pending])
        samples = [_draw_samples(targets[index], outliers[index], fitting_round, rng, config) for index in pending]
        points, logits, logit_lengths, is_near_surface = (
            initial.new_tensor(np.stack(column)) for column in zip(*samples, strict=True)
        )
        fitted = _optimize_latents(decoder, initial, points, logits, config)
        for index, latent in zip(pending, fitted, strict=True):
            latents[index] = latent
        if round_index == len(config.rounds) - 1:
            break

        for index in pending:
            logit_grid = evaluate_logit_grid(decoder, latents[index], np.full(3, config.outlier_grid_size))
            outliers[index] = find_outliers(logit_grid, targets[index], config)
        errors = (decode_latents(decoder, fitted, points) - logits).abs() * logit_lengths
        errors = errors.where((logits.abs() < config.surface_logit) & (is_near_surface > 0), torch.nan)
        part_errors = errors.cpu().nanquantile(config.error_quantile, dim=1).tolist()
        incomplete = [
            index
            for index in pending
            if _compute_lost_fraction(decoder, latents[index], targets[index], config) > config.max_lost_fraction
        ]
        has_outliers = [len(outlier_points) > fitting_round.max_outlier_count for outlier_points in outliers]
        pending = [
            index
            for index, error in zip(pending, part_errors, strict=True)
            if error > fitting_round.max_error or index in incomplete or has_outliers[index]
        ]
    return [quantize_latent(latent) for latent in latents]


def find_outliers(logits: FloatArray, target: TargetField, config: LatentFittingConfig) -> FloatArray:
    """Return the (N, 3) points, in the part's frame, where the zero level set of `logits` exceeds `max_deviation`.

    They are its vertices outside the model, and exposed points of the target's surface far from it. The loss
    underweights both, because they are a small fraction of the samples.
    """
    vertices, triangles = extract_isosurface(logits, target.scale)
    surface = target.part_surface
    probes = select_quasirandom_indices(surface.tree.n, config.outlier_probe_count)
    if not len(triangles):
        return surface.points[probes]
    distances = SurfaceQuery(Mesh.from_faces(vertices, triangles)).find_closest_points(surface.points[probes])[0]
    missed = probes[distances > config.max_deviation]
    is_hidden = target.is_inside_all_instances(surface.points[missed] + config.normal_offset * surface.normals[missed])
    protrusions = target.select_protruding_points(vertices, config.max_deviation)
    return np.concatenate([protrusions, surface.points[missed[~is_hidden]]])


def _compute_lost_fraction(
    decoder: OccupancyDecoder, latent: Tensor, target: TargetField, config: LatentFittingConfig
) -> float:
    """Return the fraction of the surface with no occupancy behind it, as on a wall much thinner than a cell."""
    surface = target.part_surface
    indices = select_quasirandom_indices(surface.tree.n, config.coverage_probe_count)
    depths = np.array(config.coverage_depths)
    probes = (surface.points[indices] - depths[:, None, None] * surface.normals[indices]) / target.scale
    logits = decode_latents(decoder, latent[None], latent.new_tensor(probes.reshape(1, -1, 3)))
    return float((logits.view(len(depths), -1).amax(0) < 0).float().mean())


def _draw_samples(
    target: TargetField,
    outliers: FloatArray,
    fitting_round: FittingRound,
    rng: np.random.Generator,
    config: LatentFittingConfig,
) -> _Samples:
    """Draw shuffled samples near the surface and `outliers`, in the interior, and one in each latent cell."""
    resolution = fitting_round.resolution
    count = fitting_round.sample_count
    surface = target.part_surface
    cell_size = 2 * LATENT_GRID_EXTENT / (resolution - 1)
    grid_points = create_grid_points(resolution, None, torch.device("cpu")).numpy()
    grid_points = grid_points + rng.uniform(-cell_size / 2, cell_size / 2, (resolution**3, 3))

    # Uniform over the surface in the normalized box, where the end of a bar is as large as its side.
    weights = compute_norms(surface.normals * target.scale)
    indices = rng.choice(len(weights), count, p=weights / weights.sum())
    noise_scales = rng.choice(config.noise_scales, (count, 1))
    insets = (noise_scales == 0) * rng.uniform(0, config.max_inset, (count, 1))
    points = (surface.points[indices] - insets * surface.normals[indices]) / target.scale
    points += rng.normal(size=(count, 3)) * noise_scales * cell_size

    anchors = rng.permutation(target.interior_points)[: int(count * config.interior_fraction)]
    if len(outliers):
        anchors = np.concatenate([anchors, rng.choice(outliers, int(count * config.outlier_fraction))])
    anchor_noise = rng.normal(size=anchors.shape) * config.interior_noise_scale * cell_size
    points[: len(anchors)] = anchors / target.scale + anchor_noise

    order = rng.permutation(count + len(grid_points))
    # Beyond the box, a sample has no gradient. On the wall, it suppresses the spikes that end there.
    max_extent = MAX_PART_EXTENT - config.wall_inset
    points = np.concatenate([points, grid_points])[order].clip(-max_extent, max_extent)
    depths, normals = target.compute_depths(points * target.scale)
    logit_lengths = compute_norms(normals * target.scale) * cell_size / config.logits_per_cell
    logit_lengths = logit_lengths.clip(*config.logit_length_range)
    return _Samples(points, depths / logit_lengths, logit_lengths, (len(anchors) <= order) & (order < count))


@torch.enable_grad()
def _optimize_latents(
    decoder: OccupancyDecoder, initial: Tensor, points: Tensor, logits: Tensor, config: LatentFittingConfig
) -> Tensor:
    point_batches = points.chunk(config.batch_count, 1)
    occupancy_batches = logits.sigmoid().chunk(config.batch_count, 1)
    # A clipped logit has no gradient, so exterior samples are not clipped. Otherwise, a surface that overshoots to the
    # wall of the box would stay there.
    logit_limits = CLIPPING_SLOPE * (MAX_PART_EXTENT - points.abs().amax(-1))
    logit_limits[logits < -config.surface_logit] = torch.inf
    limit_batches = logit_limits.chunk(config.batch_count, 1)
    latents = initial.clone().requires_grad_()
    # The functional form, because constructing `torch.optim.Adam` imports `torch._dynamo`, which takes seconds.
    adam_step = torch.zeros(())
    first_moment = torch.zeros_like(initial)
    second_moment = torch.zeros_like(initial)
    for step in range(config.step_count):
        batch = step % len(point_batches)
        predicted = decode_latents(decoder.compute_unclipped_logits, latents, point_batches[batch])
        predicted = predicted.minimum(limit_batches[batch])
        loss = binary_cross_entropy_with_logits(predicted, occupancy_batches[batch], reduction="sum")
        bending_energy = sum(latents.diff(2, dim=axis).square().sum() for axis in (2, 3, 4))
        (gradient,) = torch.autograd.grad(loss + config.bending_weight * bending_energy, latents)
        adam(
            params=[latents.detach()],
            grads=[gradient],
            exp_avgs=[first_moment],
            exp_avg_sqs=[second_moment],
            max_exp_avg_sqs=[],
            state_steps=[adam_step],
            amsgrad=False,
            beta1=config.adam_betas[0],
            beta2=config.adam_betas[1],
            lr=config.learning_rate * (1 - step / config.step_count),
            weight_decay=0,
            eps=config.adam_epsilon,
            maximize=False,
        )
    return latents.detach()
