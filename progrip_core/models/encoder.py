"""The point encoder of weights versions 1 and 2, which predicts a logit for each pair of points."""

from dataclasses import dataclass

import torch
from torch import Tensor, nn

from progrip_core.models import mask_nms
from progrip_core.models.layers import (
    PAIR_FEATURE_COUNT,
    EdgeConv,
    TransformerLayer,
    build_neighbor_graph,
    compute_input_features,
    compute_pair_features,
    create_mlp,
    expand_quadratic_form,
)
from progrip_core.models.mask_nms import DEFAULT_NMS_CONFIG, MaskNmsConfig
from progrip_core.models.mask_proposals import MaskProposals, validate_single_cloud

LEVEL_STRIDES = (1, 4, 20)  # a level has the leading P // stride points
FINE_CHANNELS = 40
MIDDLE_CHANNELS = 80
COARSE_CHANNELS = 128
ATTENTION_HEAD_COUNT = 4
ATTENTION_LAYER_COUNT = 3
EMBEDDING_CHANNELS = 16


@dataclass(frozen=True)
class PointEncoding:
    """Per-point outputs. `queries[i] @ keys[j]` is the logit that points i and j lie on one instance."""

    features: Tensor  # (B, P, FINE_CHANNELS)
    centers: Tensor  # (B, P, 3) the center of the bounding box of the point's instance
    repetition_logits: Tensor  # (B, P) the logit that the point's part has several instances
    queries: Tensor  # (B, P, C)
    keys: Tensor  # (B, P, C)

    def slice_batch(self, start: int, stop: int) -> "PointEncoding":
        """Return the encoding of the clouds from `start` up to `stop`."""
        return PointEncoding(*(tensor[start:stop] for tensor in vars(self).values()))


class PairwiseMaskProposer(nn.Module):
    """The mask methods of `MaskProposer` for networks that return a `PointEncoding`."""

    @torch.no_grad()
    def decode_prompts(
        self, encoding: PointEncoding, prompt_indices: Tensor, config: MaskNmsConfig = DEFAULT_NMS_CONFIG
    ) -> MaskProposals:
        """Return one mask for each of (A,) points of a batch of one cloud, scored by its self-consistency.

        Pairwise logits describe neither unions nor other instances, so the union scores are the instance scores, and
        each group is the mask itself.
        """
        validate_single_cloud(encoding.features)
        queries = encoding.queries[:, prompt_indices]
        seed_queries = encoding.queries[:, : config.seed_point_count]
        scores = mask_nms.compute_self_consistency(
            mask_nms.compute_comparison_masks(queries, encoding.keys, config),
            mask_nms.compute_comparison_masks(seed_queries, encoding.keys, config),
        )[0]
        logits = queries[0] @ encoding.keys[0].T
        return MaskProposals(logits, scores, scores, encoding.repetition_logits[0, prompt_indices].sigmoid(), logits)

    def propose_masks(self, encoding: PointEncoding, config: MaskNmsConfig = DEFAULT_NMS_CONFIG) -> MaskProposals:
        """Return the masks of the seed points of a batch of one cloud."""
        seed_count = min(config.seed_point_count, encoding.keys.shape[1])
        return self.decode_prompts(encoding, torch.arange(seed_count, device=encoding.keys.device), config)

    def segment_points(self, encoding: PointEncoding, max_segment_count: int) -> tuple[Tensor, Tensor]:
        """Partition each cloud into (B, P) labels from 0, with (B, P) confidence flags."""
        return mask_nms.segment_points(encoding.queries, encoding.keys, max_segment_count)


class PointEncoder(PairwiseMaskProposer):
    """A U-Net on points in progressive order, whose coarser levels are prefixes of the cloud."""

    feature_width = FINE_CHANNELS

    def __init__(self) -> None:
        """Create the layers. Their attribute names are keys in weights files."""
        super().__init__()
        self.enter = nn.ModuleList(nn.Linear(9, width) for width in (FINE_CHANNELS, MIDDLE_CHANNELS, COARSE_CHANNELS))
        self.fine_in = EdgeConv(FINE_CHANNELS, FINE_CHANNELS, 32)
        self.fine_out = EdgeConv(FINE_CHANNELS, FINE_CHANNELS, 32)
        self.to_middle = EdgeConv(MIDDLE_CHANNELS, FINE_CHANNELS, 64)
        self.to_coarse = EdgeConv(COARSE_CHANNELS, MIDDLE_CHANNELS, 96)
        self.middle_in = nn.ModuleList(EdgeConv(MIDDLE_CHANNELS, MIDDLE_CHANNELS, 64) for _ in range(2))
        self.middle_out = nn.ModuleList(EdgeConv(MIDDLE_CHANNELS, MIDDLE_CHANNELS, 64) for _ in range(2))
        self.from_coarse = EdgeConv(MIDDLE_CHANNELS, COARSE_CHANNELS, 80)
        self.from_middle = EdgeConv(FINE_CHANNELS, MIDDLE_CHANNELS, 48)
        self.attention_bias = nn.Linear(PAIR_FEATURE_COUNT, ATTENTION_HEAD_COUNT)
        self.attention = nn.ModuleList(
            TransformerLayer(COARSE_CHANNELS, ATTENTION_HEAD_COUNT) for _ in range(ATTENTION_LAYER_COUNT)
        )
        self.head = create_mlp(FINE_CHANNELS, 96, EMBEDDING_CHANNELS + 3 + 9 + 2)

    def forward(self, points: Tensor, normals: Tensor) -> PointEncoding:
        """Encode (B, P, 3) points and unit normals in progressive order, centered, with a longest side of 1."""
        cloud = torch.cat([points, normals], -1)
        levels = [cloud[:, : max(1, cloud.shape[1] // stride)] for stride in LEVEL_STRIDES]
        _, middle_cloud, coarse_cloud = levels
        fine, middle, coarse = (
            embed(compute_input_features(level)) for embed, level in zip(self.enter, levels, strict=True)
        )
        fine_graph = build_neighbor_graph(cloud, cloud, 10)
        middle_graph = build_neighbor_graph(middle_cloud, middle_cloud, 12)

        fine = self.fine_in(fine, fine, fine_graph)
        middle = self.to_middle(middle, fine, build_neighbor_graph(middle_cloud, cloud, 12))
        for layer in self.middle_in:
            middle = layer(middle, middle, middle_graph)
        coarse = self.to_coarse(coarse, middle, build_neighbor_graph(coarse_cloud, middle_cloud, 16))

        bias = self._compute_attention_bias(coarse_cloud)
        for layer in self.attention:
            coarse = layer(coarse, bias)

        middle = self.from_coarse(middle, coarse, build_neighbor_graph(middle_cloud, coarse_cloud, 6))
        for layer in self.middle_out:
            middle = layer(middle, middle, middle_graph)
        fine = self.from_middle(fine, middle, build_neighbor_graph(cloud, middle_cloud, 4, normal_weight=0.01))
        fine = self.fine_out(fine, fine, fine_graph)
        with torch.autocast(points.device.type, enabled=False):  # the logits are small differences of large terms
            return self._build_encoding(points, fine.float())

    def _compute_attention_bias(self, cloud: Tensor) -> Tensor:
        points, normals = cloud[:, None].split(3, -1)
        offsets = 8 * (points - points.transpose(1, 2))
        pair_features = compute_pair_features(offsets, normals.transpose(1, 2), normals)
        return 3 * self.attention_bias(pair_features).permute(0, 3, 1, 2).contiguous()

    def _build_encoding(self, points: Tensor, features: Tensor) -> PointEncoding:
        """Factor the logit `bias - |e_i - e_j|² - |M_i (c_i - c_j)|²` of embeddings e and centers c as a product."""
        embeddings, offsets, matrices, bias, repetition = self.head(features).split(
            [EMBEDDING_CHANNELS, 3, 9, 1, 1], -1
        )
        centers = points + 0.1 * offsets
        matrices = 8 * (matrices.unflatten(-1, (3, 3)) + torch.eye(3, device=points.device))
        metrics, linear_terms = expand_quadratic_form(centers, matrices)
        squared_norms = embeddings.square().sum(-1, keepdim=True)
        constants = 3 + 2 * bias - squared_norms - (linear_terms * centers).sum(-1, keepdim=True)
        ones = torch.ones_like(bias)
        queries = torch.cat([2 * embeddings, 2 * linear_terms, -metrics.flatten(-2), -ones, constants], -1)
        outer_products = (centers[..., :, None] * centers[..., None, :]).flatten(-2)
        keys = torch.cat([embeddings, centers, outer_products, squared_norms, ones], -1)
        return PointEncoding(features, centers, repetition[..., 0], queries, keys)
