"""Permutation-equivariant layers that the point networks and the transformers share."""

from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from progrip_core.models.point_ops import MIN_DISTANCE, find_nearest_neighbors, gather_rows

PAIR_FEATURE_COUNT = 12
EXTENDED_PAIR_FEATURE_COUNT = 16
_HEIGHT_FEATURE_INDEX = 10  # the pair feature that measures a neighbor's height above the tangent plane


def create_mlp(input_width: int, hidden_width: int, output_width: int) -> nn.Sequential:
    """Create a layer normalization followed by a two-layer perceptron."""
    return nn.Sequential(
        nn.LayerNorm(input_width),
        nn.Linear(input_width, hidden_width),
        nn.ReLU(),
        nn.Linear(hidden_width, output_width),
    )


def compute_pair_features(offsets: Tensor, normals: Tensor, neighbor_normals: Tensor) -> Tensor:
    """Describe the relative position and orientation of pairs of oriented points.

    Args:
        offsets: (..., 3) vectors from each point to its neighbor.
        normals: (..., 3) unit normals of the points.
        neighbor_normals: (..., 3) unit normals of the neighbors.

    Returns:
        (..., PAIR_FEATURE_COUNT) features.
    """
    # Coordinate axis first: a CPU sums three long rows far faster than many rows of three.
    offsets, normals, neighbor_normals = (
        vectors.movedim(-1, 0).contiguous() for vectors in (offsets, normals, neighbor_normals)
    )
    distance = offsets.square().sum(0).sqrt().clamp_min(MIN_DISTANCE)
    direction = offsets / distance
    log_distance = distance.log1p()
    slope = (direction * normals).sum(0)
    neighbor_slope = (direction * neighbor_normals).sum(0)
    normal_cosine = (normals * neighbor_normals).sum(0)
    concavities = [slope.relu(), (-neighbor_slope).relu(), (slope - neighbor_slope).relu()]
    heights = [slope * log_distance, neighbor_slope * log_distance]
    features = [*(direction * log_distance), log_distance, normal_cosine, slope, neighbor_slope, *concavities, *heights]
    return torch.stack(features).movedim(0, -1).contiguous()


class NeighborGraph(NamedTuple):
    """Edges from each of (B, Q) query points to its K nearest among (B, P) source points, nearest first."""

    indices: Tensor  # (B, Q, K) int64 indices into the B * P flattened source points
    features: Tensor  # (B, Q, K, F) pair features


def build_neighbor_graph(
    queries: Tensor, sources: Tensor, neighbor_count: int, normal_weight: float = 0.0, extended: bool = False
) -> NeighborGraph:
    """Build a k-nearest-neighbor graph, with offsets measured relative to the mean neighborhood radius.

    Args:
        queries: (B, Q, 6) positions and unit normals.
        sources: (B, P, 6) positions and unit normals.
        neighbor_count: Neighbors for each query, K. It is limited to P.
        normal_weight: The distance that a unit difference between two normals counts as.
        extended: Whether to add the features that detect shallow steps, for EXTENDED_PAIR_FEATURE_COUNT in all.
    """
    query_keys, source_keys = (
        torch.cat([cloud[..., :3], normal_weight * cloud[..., 3:]], -1) if normal_weight else cloud[..., :3]
        for cloud in (queries, sources)
    )
    batch_size, source_count = sources.shape[:2]
    batch_offsets = source_count * torch.arange(batch_size, device=sources.device)
    indices = find_nearest_neighbors(query_keys, source_keys, min(neighbor_count, source_count))
    indices = indices + batch_offsets[:, None, None]

    neighbors = gather_rows(sources.flatten(0, 1), indices)
    offsets = neighbors[..., :3] - queries[:, :, None, :3]
    mean_radius = offsets[:, :, -1].norm(dim=-1).mean(1).clamp_min(MIN_DISTANCE)
    normals = queries[:, :, None, 3:]
    features = compute_pair_features(offsets * (2 / mean_radius[:, None, None, None]), normals, neighbors[..., 3:])
    if extended:
        step_height = (2 * features[..., _HEIGHT_FEATURE_INDEX, None]).abs().tanh()
        features = torch.cat([features, step_height, normals - neighbors[..., 3:]], -1)
    return NeighborGraph(indices, features)


def compute_input_features(cloud: Tensor) -> Tensor:
    """Return the (..., 9) input features of (..., 6) positions and normals."""
    return torch.cat([4 * cloud[..., :3], cloud[..., 3:], cloud[..., 3:].abs()], -1)


def expand_quadratic_form(centers: Tensor, matrices: Tensor) -> tuple[Tensor, Tensor]:
    """Return (..., 3, 3) A and (..., 3) b with `|M (x - c)|² = x·Ax - 2 b·x + b·c`, for matrices M and centers c."""
    metrics = (matrices[..., :, None] * matrices[..., None, :]).sum(-3)
    return metrics, (metrics * centers[..., None, :]).sum(-1)


class MaxAggregation(torch.autograd.Function):
    """`(sources[indices] + pair_features @ weight.T).amax(1)`. Fusing it saves a third of a training step on a CPU."""

    @staticmethod
    def forward(ctx: Any, sources: Tensor, weight: Tensor, indices: Tensor, pair_features: Tensor) -> Tensor:
        """Return (Q, C) maxima from (P, C) sources, a (C, F) weight, (Q, K) indices and (Q, K, F) pair features."""
        query_count, neighbor_count = indices.shape
        messages = sources.index_select(0, indices.flatten()).addmm_(pair_features.flatten(0, 1), weight.T)
        # Channels-last pooling is the only argmax that torch vectorizes on a CPU.
        image = messages.view(query_count, 1, neighbor_count, -1).permute(0, 3, 1, 2)
        maxima, argmax = functional.max_pool2d(image, (1, neighbor_count), return_indices=True)
        ctx.save_for_backward(indices, pair_features, argmax.flatten(1))
        ctx.source_count = len(sources)
        return maxima.flatten(1)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        """Route each channel's gradient to the neighbor that gave the maximum."""
        (gradient,) = gradients
        indices, pair_features, argmax = ctx.saved_tensors
        width = gradient.shape[1]
        source_gradient = gradient.new_zeros(ctx.source_count, width)
        source_gradient.scatter_add_(0, indices.gather(1, argmax), gradient)
        message_gradient = gradient.new_zeros(*indices.shape, width).scatter_(1, argmax[:, None], gradient[:, None])
        return source_gradient, message_gradient.flatten(0, 1).T @ pair_features.flatten(0, 1), None, None


class EdgeConv(nn.Module):
    """Max-pool the messages from each point's neighbors, then update the point with a residual perceptron."""

    pair_feature_count = PAIR_FEATURE_COUNT
    projection_name = "send"  # the source projection's key in weights files

    def __init__(self, width: int, source_width: int, message_width: int) -> None:
        """Set the channel counts of the updated points, of their neighbors and of the messages."""
        super().__init__()
        projection = nn.Sequential(nn.LayerNorm(source_width), nn.Linear(source_width, message_width))
        self.add_module(self.projection_name, projection)
        self.pair = nn.Linear(self.pair_feature_count, message_width, bias=False)
        self.update = create_mlp(width + message_width, 2 * width, width)

    def forward(self, features: Tensor, sources: Tensor, graph: NeighborGraph) -> Tensor:
        """Update (B, Q, width) features from (B, P, source_width) source features."""
        projected = self.get_submodule(self.projection_name)(sources).flatten(0, 1)
        # Autocast does not convert the arguments of a custom autograd function.
        weight = 2 * self.pair.weight.to(projected.dtype)
        pair_features = graph.features.flatten(0, 1).to(projected.dtype)
        messages = MaxAggregation.apply(projected, weight, graph.indices.flatten(0, 1), pair_features)
        return features + self.update(torch.cat([features, messages.unflatten(0, features.shape[:2])], -1))


class TransformerLayer(nn.Module):
    """A pre-normalized self-attention layer with an additive attention bias."""

    def __init__(self, width: int, head_count: int) -> None:
        """`width` must be a multiple of `head_count`."""
        super().__init__()
        self.head_count = head_count
        self.project = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 3 * width))
        self.merge = nn.Linear(width, width)
        self.update = create_mlp(width, 2 * width, width)

    def forward(self, tokens: Tensor, bias: Tensor | None = None) -> Tensor:
        """Update (B, N, width) tokens. `bias` broadcasts to (B, head_count, N, N)."""
        query, key, value = self.project(tokens).unflatten(-1, (3, self.head_count, -1)).permute(2, 0, 3, 1, 4)
        scores = query * query.shape[-1] ** -0.5 @ key.mT
        attended = (scores if bias is None else scores + bias).softmax(-1) @ value
        tokens = tokens + self.merge(attended.transpose(1, 2).flatten(2))
        return tokens + self.update(tokens)
