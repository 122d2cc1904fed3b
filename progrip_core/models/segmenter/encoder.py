"""The segmenter's encoder: a three-level point U-Net with a transformer at its coarsest level."""

from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from progrip_core.models.layers import (
    EXTENDED_PAIR_FEATURE_COUNT,
    EdgeConv,
    build_neighbor_graph,
    compute_input_features,
    create_mlp,
)
from progrip_core.models.segmenter.config import SegmenterConfig

LEVEL_STRIDES = (1, 4, 16)  # a level has the leading P // stride points
HEAD_COUNT = 4
BLOCKS_PER_EDGE_CONV = 3  # attention blocks before each EdgeConv at the coarse level
SYMMETRY_FREQUENCIES = (4, 7, 12, 20, 33, 55)  # radians per unit length
UPSAMPLING_NORMAL_WEIGHT = 0.004  # keeps the two sides of a thin wall apart
QUADRATIC_TERM_COUNT = 9


class SegmenterEncoding(NamedTuple):
    """The encoder's output for (B, P) points, of which the leading M = P // 4 form the middle level."""

    points: Tensor  # (B, P, 3)
    features: Tensor  # (B, P, widths[0])
    context: Tensor  # (B, M, widths[1])
    context_indices: Tensor  # (B, P) each point's nearest row of `context`
    centers: Tensor  # (B, P, 3) each point's vote for the center of its instance's bounding box
    embeddings: Tensor  # (B, P, embedding_width)
    # (B, P, embedding_width + 20): the embedding, the quadratic terms of the center vote and of the position, the
    # squared norm of the embedding, and 1. A mask's logits are linear in these.
    keys: Tensor

    def slice_batch(self, start: int, stop: int) -> "SegmenterEncoding":
        """Return the encoding of the clouds from `start` up to `stop`."""
        return SegmenterEncoding(*(tensor[start:stop] for tensor in self))


def compute_quadratic_terms(vectors: Tensor) -> Tensor:
    """Return the (..., 9) monomials x, y, z, xx, yy, zz, xy, yz, zx of (..., 3) vectors."""
    return torch.cat([vectors, vectors * vectors, vectors * vectors.roll(-1, -1)], -1)


class ExtendedEdgeConv(EdgeConv):
    """An EdgeConv on the extended pair features."""

    pair_feature_count = EXTENDED_PAIR_FEATURE_COUNT
    projection_name = "source"


class RotaryAttentionBlock(nn.Module):
    """Global self-attention in which half of each head's channels carry a rotary encoding of position."""

    def __init__(self, width: int) -> None:
        """`width` must be a multiple of 4 * HEAD_COUNT."""
        super().__init__()
        self.qkv = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 3 * width))
        self.output = nn.Linear(width, width)
        self.update = create_mlp(width, 3 * width, width)
        pair_count = width // HEAD_COUNT // 4
        directions = torch.eye(3)[torch.arange(HEAD_COUNT * pair_count) % 3].view(HEAD_COUNT, pair_count, 3)
        self.frequencies = nn.Parameter(directions * torch.logspace(-0.8, 0.6, pair_count)[:, None])

    def forward(self, tokens: Tensor, points: Tensor) -> Tensor:
        """Update (B, N, width) tokens that lie at (B, N, 3) points."""
        query, key, value = self.qkv(tokens).unflatten(-1, (3, HEAD_COUNT, -1)).permute(2, 0, 3, 1, 4)
        angles = 10 * (points[:, None, :, None] * self.frequencies[:, None]).sum(-1)
        cosines = angles.cos()
        sines = angles.sin()

        def rotate_channels(vectors: Tensor) -> Tensor:
            x, y, *unrotated = (1.5 * functional.rms_norm(vectors.float(), [vectors.shape[-1]])).chunk(4, -1)
            return torch.cat([x * cosines - y * sines, x * sines + y * cosines, *unrotated], -1).to(value.dtype)

        attended = functional.scaled_dot_product_attention(rotate_channels(query), rotate_channels(key), value)
        tokens = tokens + self.output(attended.transpose(1, 2).flatten(2))
        return tokens + self.update(tokens)


def _create_edge_convs(width: int, depth: int) -> nn.ModuleList:
    return nn.ModuleList(ExtendedEdgeConv(width, width, 3 * width // 4) for _ in range(depth))


class SegmenterEncoder(nn.Module):
    """A U-Net whose levels are prefixes of the cloud, so the point count can change after training."""

    def __init__(self, config: SegmenterConfig) -> None:
        """Create the layers. Their attribute names are keys in weights files; 0 is the fine level."""
        super().__init__()
        fine, middle, coarse = config.widths
        fine_depth, middle_depth = config.local_depths
        coarse_input_width = 9 + 3 * len(SYMMETRY_FREQUENCIES)
        self.embed = nn.ModuleList([nn.Linear(9, fine), nn.Linear(9, middle), nn.Linear(coarse_input_width, coarse)])
        self.encode0 = _create_edge_convs(fine, fine_depth)
        self.down1 = ExtendedEdgeConv(middle, fine, 3 * middle // 4)
        self.down2 = ExtendedEdgeConv(coarse, middle, 3 * coarse // 4)
        self.encode1 = _create_edge_convs(middle, middle_depth)
        self.transformer = nn.ModuleList(RotaryAttentionBlock(coarse) for _ in range(config.transformer_depth))
        self.local2 = nn.ModuleList(
            ExtendedEdgeConv(coarse, coarse, 128) for _ in range(config.transformer_depth // BLOCKS_PER_EDGE_CONV)
        )
        self.up1 = ExtendedEdgeConv(middle, coarse, middle)
        self.up0 = ExtendedEdgeConv(fine, middle, fine)
        self.decode1 = _create_edge_convs(middle, middle_depth)
        self.decode0 = _create_edge_convs(fine, fine_depth)
        self.head = create_mlp(fine, 128, config.embedding_width + 3)
        self.context_norm = nn.LayerNorm(middle)

    def forward(self, points: Tensor, normals: Tensor) -> SegmenterEncoding:
        """Encode (B, P, 3) points and unit normals in progressive order, centered, with a longest side of 1."""
        cloud = torch.cat([points, normals], -1)
        _, middle_cloud, coarse_cloud = (
            cloud[:, : max(1, cloud.shape[1] // stride)].contiguous() for stride in LEVEL_STRIDES
        )
        fine_graph = build_neighbor_graph(cloud, cloud, 12, extended=True)
        middle_graph = build_neighbor_graph(middle_cloud, middle_cloud, 16, extended=True)
        upsampling_graph = build_neighbor_graph(cloud, middle_cloud, 4, UPSAMPLING_NORMAL_WEIGHT, extended=True)

        fine = self.embed[0](compute_input_features(cloud))
        for layer in self.encode0:
            fine = layer(fine, fine, fine_graph)
        middle = self.embed[1](compute_input_features(middle_cloud))
        middle = self.down1(middle, fine, build_neighbor_graph(middle_cloud, cloud, 12, extended=True))
        for layer in self.encode1:
            middle = layer(middle, middle, middle_graph)

        coarse = self._encode_coarse_level(coarse_cloud, middle_cloud, middle)

        middle = self.up1(middle, coarse, build_neighbor_graph(middle_cloud, coarse_cloud, 6, extended=True))
        for layer in self.decode1:
            middle = layer(middle, middle, middle_graph)
        fine = self.up0(fine, middle, upsampling_graph)
        for layer in self.decode0:
            fine = layer(fine, fine, fine_graph)
        return self._build_encoding(points, fine, middle, upsampling_graph.indices[..., 0] % middle.shape[1])

    def _encode_coarse_level(self, cloud: Tensor, middle_cloud: Tensor, middle: Tensor) -> Tensor:
        points = cloud[..., :3].contiguous()
        # Cosines are equal at mirrored positions, which lets attention find a part's mirror images.
        cosines = [(frequency * points).cos() for frequency in SYMMETRY_FREQUENCIES]
        tokens = self.embed[2](torch.cat([compute_input_features(cloud), *cosines], -1)).float()
        tokens = self.down2(tokens, middle, build_neighbor_graph(cloud, middle_cloud, 16, extended=True))
        graph = build_neighbor_graph(cloud, cloud, 12, extended=True)
        for block_count, block in enumerate(self.transformer, 1):
            tokens = block(tokens, points)
            if block_count % BLOCKS_PER_EDGE_CONV == 0:
                tokens = self.local2[block_count // BLOCKS_PER_EDGE_CONV - 1](tokens, tokens, graph)
        return tokens

    def _build_encoding(
        self, points: Tensor, fine: Tensor, middle: Tensor, context_indices: Tensor
    ) -> SegmenterEncoding:
        hidden = self.head[:-1](fine)
        with torch.autocast(points.device.type, enabled=False):  # mask logits are small differences of large terms
            outputs = self.head[-1](hidden.float())
        embeddings = outputs[..., :-3]
        centers = points + 0.1 * outputs[..., -3:]
        squared_norms = embeddings.square().sum(-1, keepdim=True)
        quadratic_terms = [compute_quadratic_terms(centers), compute_quadratic_terms(points)]
        keys = torch.cat([embeddings, *quadratic_terms, squared_norms, torch.ones_like(squared_norms)], -1)
        context = self.context_norm(middle.float())
        return SegmenterEncoding(points, fine, context, context_indices, centers, embeddings, keys)
