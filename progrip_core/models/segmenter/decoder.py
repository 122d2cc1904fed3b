"""The segmenter's decoder: three iteratively refined, self-scored masks for each prompt point."""

from enum import IntEnum
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from progrip_core.models.layers import create_mlp, expand_quadratic_form
from progrip_core.models.point_ops import gather_batched_rows
from progrip_core.models.segmenter.config import SegmenterConfig
from progrip_core.models.segmenter.encoder import QUADRATIC_TERM_COUNT, SegmenterEncoding, compute_quadratic_terms

MASKS_PER_PROMPT = 3
STAGE_COUNT = 3
GROUP_CHANNELS = 64
ELLIPSOID_PARAMETER_COUNT = 3 + 9 + 1  # center offset, matrix and gain
MASK_STATISTIC_COUNT = 24


class MaskScore(IntEnum):
    """The columns of `MaskPrediction.score_logits`."""

    INSTANCE_IOU = 0  # the IoU with the prompt's instance
    INSTANCE_MATCH = 1  # whether that IoU passes about 0.7
    REPEATED = 2  # whether what the mask covers occurs more than once
    UNION_IOU = 3  # the best IoU with the prompt's instance, assembly or object


class MaskPrediction(NamedTuple):
    """The decoder's output for Q = A * MASKS_PER_PROMPT queries, of which each prompt has consecutive ones."""

    stage_logits: list[Tensor]  # (B, Q, M) on the middle level for each intermediate stage, then (B, Q, P)
    score_logits: Tensor  # (B, Q, len(MaskScore))
    group_logits: Tensor  # (B, Q, M) whether a point lies on any occurrence of what the mask covers


class DecoderStage(nn.Module):
    """Predict a mask from a query, then update the query with what the mask covers.

    A mask's logit falls with a point's squared distance from the mask's centroid in three spaces: the embeddings, the
    center votes and the positions. The last two distances are measured in predicted ellipsoids.
    """

    def __init__(self, config: SegmenterConfig) -> None:
        """Create the layers. Their attribute names are keys in weights files."""
        super().__init__()
        self.embedding_width = config.embedding_width
        width = config.query_width
        self.mask_head = create_mlp(width, width, config.embedding_width + 2 * ELLIPSOID_PARAMETER_COUNT + 2)
        nn.init.zeros_(self.mask_head[-1].get_parameter("weight"))
        self.read = nn.Linear(2 * config.widths[1] + config.embedding_width + MASK_STATISTIC_COUNT, width)
        self.update = create_mlp(width, 2 * width, width)

    def forward(
        self, queries: Tensor, prompt_points: Tensor, centroids: Tensor, keys: Tensor, context: Tensor
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Run one refinement.

        Args:
            queries: (B, Q, query_width).
            prompt_points: (B, Q, 3) positions.
            centroids: (B, Q, embedding_width + 6) the embedding, center vote and position at each mask's center.
            keys: (B, N, embedding_width + 20) the encoding's keys of the N >= M leading points.
            context: (B, M, widths[1]).

        Returns:
            The updated queries, the updated centroids and (B, Q, N) mask logits.
        """
        context_count = context.shape[1]
        parameters = self.mask_head(queries).float()
        with torch.autocast(queries.device.type, enabled=False):  # the logits are small differences of large terms
            logits = self._compute_mask_coefficients(parameters, centroids) @ keys.mT
            masks = logits[..., :context_count].detach().clamp_min(-20).sigmoid()
            uncertainty = masks * (1 - masks)
            mass = masks.sum(-1, keepdim=True)
            uncertain_mass = uncertainty.sum(-1, keepdim=True)
            mean_embeddings, moments = self._pool_keys(masks, mass, keys[:, :context_count], centroids)
            statistics = _compute_mask_statistics(moments.detach(), prompt_points, mass, uncertain_mass)
        interior_context = (masks @ context) / (mass + 0.1)
        boundary_context = (uncertainty @ context) / (uncertain_mass + 0.1)
        drift = mean_embeddings - centroids[..., : self.embedding_width]
        queries = queries + self.read(torch.cat([interior_context, boundary_context, drift, statistics], -1))
        centroids = torch.cat([mean_embeddings, moments[..., :3].flatten(-2)], -1)
        return queries + self.update(queries), centroids, logits

    def _split_centroids(self, centroids: Tensor) -> tuple[Tensor, Tensor]:
        """Return the (B, Q, embedding_width) embeddings, and the (B, Q, 2, 3) center votes and positions."""
        return centroids[..., : self.embedding_width], centroids[..., self.embedding_width :].unflatten(-1, (2, 3))

    def _compute_mask_coefficients(self, parameters: Tensor, centroids: Tensor) -> Tensor:
        """Return the (B, Q, embedding_width + 20) vectors whose products with the keys are the mask logits."""
        embedding_offsets, ellipsoids, bias, sharpness = parameters.split(
            [self.embedding_width, 2 * ELLIPSOID_PARAMETER_COUNT, 1, 1], -1
        )
        embeddings, centers = self._split_centroids(centroids)
        embeddings = embeddings + 0.3 * embedding_offsets
        sharpness = (0.5 * sharpness).sigmoid()

        center_offsets, matrices, gains = ellipsoids.unflatten(-1, (2, ELLIPSOID_PARAMETER_COUNT)).split([3, 9, 1], -1)
        vote_scales, position_scales = (2.5 * (0.2 * gains).tanh()).exp().unbind(-2)
        scales = torch.stack([6 * vote_scales, position_scales], -2)  # votes cluster more tightly than positions
        matrices = (0.5 * matrices.unflatten(-1, (3, 3)) + torch.eye(3, device=matrices.device)) * scales[..., None]
        centers = centers + 0.02 * center_offsets
        metrics, linear_terms = expand_quadratic_form(centers, matrices)
        square_terms = metrics.diagonal(dim1=-2, dim2=-1)
        cross_terms = metrics.roll(-1, -1).diagonal(dim1=-2, dim2=-1)
        quadratic_coefficients = torch.cat([2 * linear_terms, -square_terms, -2 * cross_terms], -1).flatten(-2)

        ellipsoid_constants = (linear_terms * centers).sum(-1, keepdim=True).sum(-2)
        constants = 3 + 2 * bias - ellipsoid_constants - sharpness * embeddings.square().sum(-1, keepdim=True)
        return torch.cat([2 * sharpness * embeddings, quadratic_coefficients, -sharpness, constants], -1)

    def _pool_keys(self, masks: Tensor, mass: Tensor, keys: Tensor, centroids: Tensor) -> tuple[Tensor, Tensor]:
        """Return each mask's mean embedding, and the (B, Q, 2, 9) moments of its center votes and positions."""
        embeddings, centers = self._split_centroids(centroids)
        # The previous centroid counts as one point, so an empty mask leaves it unchanged.
        prior = torch.cat([embeddings, compute_quadratic_terms(centers).flatten(-2)], -1)
        means = (masks @ keys[..., : prior.shape[-1]] + prior) / (mass + 1)
        moments = means[..., self.embedding_width :].unflatten(-1, (2, QUADRATIC_TERM_COUNT))
        return means[..., : self.embedding_width], moments


def _compute_mask_statistics(moments: Tensor, prompt_points: Tensor, mass: Tensor, uncertain_mass: Tensor) -> Tensor:
    """Return (B, Q, MASK_STATISTIC_COUNT) features of each mask's shape, size and sharpness, scaled to about 1."""
    means = moments[..., :3]
    covariances = (moments - compute_quadratic_terms(means))[..., 3:]
    deviations = (covariances[..., :3].clamp_min(0) + 1e-5).sqrt()
    correlations = covariances[..., 3:] / (deviations * deviations.roll(-1, -1))
    prompt_offsets = (means - prompt_points[..., None, :]) / (deviations[..., 1:, :] + 0.02)
    shape = torch.cat([deviations.log() / 2 + 2, correlations.clamp(-1, 1), prompt_offsets.clamp(-4, 4)], -1)
    log_mass = (mass + 1).log() / 3 - 1
    uncertain_fraction = uncertain_mass / (mass + 1)
    sharpness = [4 * uncertain_fraction, (uncertain_fraction + 0.01).log() / 2 + 1]
    return torch.cat([shape.flatten(-2), log_mass, *sharpness, 3 * means[..., 1, :].abs()], -1)


class MaskDecoder(nn.Module):
    """Decodes prompts independently of one another, so any number can be decoded at any time."""

    def __init__(self, config: SegmenterConfig) -> None:
        """Create the layers. Their attribute names are keys in weights files."""
        super().__init__()
        fine_width, context_width, _ = config.widths
        width = config.query_width
        self.embed = create_mlp(fine_width + context_width, width, MASKS_PER_PROMPT * width)
        self.stages = nn.ModuleList(DecoderStage(config) for _ in range(STAGE_COUNT))
        self.score_head = create_mlp(width, width, len(MaskScore))
        self.group_query = create_mlp(width, width, GROUP_CHANNELS)
        self.group_key = create_mlp(context_width, context_width, GROUP_CHANNELS)

    def forward(self, encoding: SegmenterEncoding, prompt_indices: Tensor) -> MaskPrediction:
        """Predict masks at the (B, A) int64 indices of prompt points."""
        prompt_context = gather_batched_rows(encoding.context, encoding.context_indices.gather(1, prompt_indices))
        prompt_features = gather_batched_rows(encoding.features, prompt_indices).float()
        prompt_features = functional.layer_norm(prompt_features, prompt_features.shape[-1:])
        queries = self.embed(torch.cat([prompt_features, prompt_context], -1)).float()
        queries = queries.unflatten(-1, (MASKS_PER_PROMPT, -1)).flatten(1, 2)

        columns = (encoding.embeddings, encoding.centers, encoding.points)
        centroids = torch.cat([gather_batched_rows(column, prompt_indices) for column in columns], -1)
        centroids = centroids.repeat_interleave(MASKS_PER_PROMPT, 1)
        prompt_points = centroids[..., -3:].detach()
        context_keys = encoding.keys[:, : encoding.context.shape[1]].contiguous()
        stage_logits = []
        for stage in self.stages:
            keys = encoding.keys if stage is self.stages[-1] else context_keys
            queries, centroids, logits = stage(queries, prompt_points, centroids, keys, encoding.context)
            stage_logits.append(logits)
        group_logits = (self.group_query(queries) @ self.group_key(encoding.context).mT).float() / 4 - 2
        return MaskPrediction(stage_logits, self.score_head(queries).float(), group_logits)
