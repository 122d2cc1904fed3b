"""Point ordering, nearest-neighbor search and row gathering on tensors."""

import torch
from scipy.spatial import cKDTree
from torch import Tensor
from torch.nn.functional import pad

MIN_DISTANCE = 1e-6  # guards divisions by the distance between two points
# Cells along the cloud's longest side in each round of `compute_progressive_order`. Weights are trained on this order.
PROGRESSIVE_GRID_RESOLUTIONS = (3, 5, 8, 12, 18, 27, 40, 60, 90)
MAX_PAIR_COUNT = 2**27  # pairwise distances that a GPU holds at a time
TOPK_GROUP_SIZE = 12  # distances that are reduced to their minimum before `topk`


def compute_progressive_order(points: Tensor, normals: Tensor) -> Tensor:
    """Order points so that every prefix covers the surface evenly, and thin parts densely.

    Each round selects one point for each grid cell and each dominant normal direction in it. A panel has one such
    direction and a rod has several, so slats and casters are well represented in a short prefix.

    Args:
        points: (P, 3) positions in random order.
        normals: (P, 3) normals.

    Returns:
        A (P,) int64 permutation.
    """
    point_count = len(points)
    unit_points = points - points.amin(0)
    unit_points = unit_points / unit_points.max().clamp_min(1e-12)
    dominant_axes = normals.abs().argmax(1)
    directions = 2 * dominant_axes + (normals.gather(1, dominant_axes[:, None])[:, 0] > 0)

    bucket_count = 16 * point_count + 1
    indices = torch.arange(point_count, device=points.device)
    is_ranked = torch.zeros(point_count, dtype=torch.bool, device=points.device)
    ranks = indices + point_count * len(PROGRESSIVE_GRID_RESOLUTIONS)
    for round_index, resolution in enumerate(PROGRESSIVE_GRID_RESOLUTIONS):
        x, y, z = (unit_points * resolution).long().unbind(1)
        cells = (x * (resolution + 1) + y) * (resolution + 1) + z
        buckets = (cells * 6 + directions) % bucket_count
        min_ranks = ranks.new_full((bucket_count,), torch.iinfo(ranks.dtype).max)
        min_ranks.scatter_reduce_(0, buckets, ranks, "amin")
        is_selected = (min_ranks[buckets] == ranks) & ~is_ranked
        ranks = torch.where(is_selected, indices + point_count * round_index, ranks)
        is_ranked |= is_selected
    return ranks.argsort()


def find_nearest_neighbors(queries: Tensor, points: Tensor, count: int) -> Tensor:
    """Return the (Q, count) indices of the (P, D) points nearest to (Q, D) queries, nearest first.

    Both inputs may have a leading batch axis.
    """
    if points.device.type != "cpu":  # brute force is far faster than a tree on a GPU, and ten times slower on a CPU
        return find_nearest_neighbors_brute_force(queries, points, count)
    if points.dim() == 3:
        return torch.stack([find_nearest_neighbors(*pair, count) for pair in zip(queries, points, strict=True)])
    tree = cKDTree(points.detach().numpy(), balanced_tree=False)
    _, indices = tree.query(queries.detach().numpy(), count, workers=torch.get_num_threads())
    return torch.from_numpy(indices.reshape(len(queries), count))


@torch.no_grad()
def find_nearest_neighbors_brute_force(queries: Tensor, points: Tensor, count: int) -> Tensor:
    """Find nearest neighbors with one matrix product: |p|² - 2 q·p ranks the points as their distances do."""
    keys = torch.cat([-2 * points, points.square().sum(-1, keepdim=True)], -1)
    chunk_size = max(1, MAX_PAIR_COUNT // keys[..., 0].numel())
    chunks = pad(queries, (0, 1), value=1).split(chunk_size, -2)
    with torch.autocast(points.device.type, enabled=False):
        return torch.cat([_find_smallest(chunk @ keys.mT, count) for chunk in chunks], -2)


def _find_smallest(values: Tensor, count: int) -> Tensor:
    """`topk` is slow on long rows. The smallest values all lie in the groups that have the smallest minima."""
    group_count = values.shape[-1] // TOPK_GROUP_SIZE
    if group_count < 2 * count or values.shape[-1] % TOPK_GROUP_SIZE:
        return values.topk(count, largest=False).indices
    minima = values.unflatten(-1, (TOPK_GROUP_SIZE, group_count)).amin(-2)
    groups = minima.topk(count, largest=False, sorted=False).indices
    candidates = (groups[..., None] + group_count * torch.arange(TOPK_GROUP_SIZE, device=values.device)).flatten(-2)
    return candidates.gather(-1, values.gather(-1, candidates).topk(count, largest=False).indices)


def gather_rows(values: Tensor, indices: Tensor) -> Tensor:
    """Return `values[indices]`. The backward pass of `index_select` is several times faster on a CPU."""
    return values.index_select(0, indices.flatten()).unflatten(0, indices.shape)


def gather_batched_rows(values: Tensor, indices: Tensor) -> Tensor:
    """Return the (B, Q, ...) rows of (B, N, ...) values at (B, Q) indices."""
    batch_offsets = values.shape[1] * torch.arange(len(values), device=values.device)
    return gather_rows(values.flatten(0, 1), indices + batch_offsets[:, None])


def estimate_signed_distances(
    queries: Tensor, points: Tensor, normals: Tensor, count: int = 6
) -> tuple[Tensor, Tensor]:
    """Estimate distances to the surface that an oriented point cloud samples.

    Args:
        queries: (Q, 3) positions.
        points: (P, 3) positions of the cloud.
        normals: (P, 3) outward unit normals.
        count: Number of neighbors that vote on the sign.

    Returns:
        (Q,) distances in the units of `points`, negative inside, and the (Q,) index of each query's nearest point.
    """
    neighbors = find_nearest_neighbors(queries, points, count)
    offsets = queries[:, None] - gather_rows(points, neighbors)
    distances = offsets.norm(dim=-1).clamp_min(MIN_DISTANCE)
    plane_distances = (offsets * gather_rows(normals, neighbors)).sum(-1)
    signs = (plane_distances / distances**4).sum(1).sign()
    return signs * (plane_distances[:, 0].abs() + distances[:, 0]) / 2, neighbors[:, 0]
