"""The geometry and pose transformers (paper, section 3.1), with their queries anchored in segments."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import normalize, softplus

from progrip_core.geometry.boxes import BOX_SYMMETRIES
from progrip_core.models.boxes import OrientedBoxes, fit_oriented_boxes, quaternion_vectors_to_matrices
from progrip_core.models.decoder import LATENT_CHANNELS, LATENT_RESOLUTION, create_grid_points
from progrip_core.models.devices import to_tensor_like
from progrip_core.models.label_ops import compute_label_mismatch, reduce_by_label, select_indices_by_label
from progrip_core.models.layers import TransformerLayer, create_mlp

TOKEN_CHANNELS = 64
TRANSFORMER_HEAD_COUNT = 4
TRANSFORMER_LAYER_COUNT = 2
DESCRIPTOR_RESOLUTION = 4  # nodes on each axis of the distance grid that describes a segment
DESCRIPTOR_EXTENT = 0.8  # of that grid, where the segment's box ends at 1
DESCRIPTOR_POINT_COUNT = 96
DESCRIPTOR_SCALE_OFFSET = 0.006  # added to half extents, so that thin segments compare by their other axes
LATENT_POINT_COUNT = 256
MASKED_LOGIT = -1e4
REFLECTION_PENALTY = 0.02  # a symmetric part takes a rotation rather than an equally good reflection


@dataclass(frozen=True)
class ProgramPrediction:
    """N parts and their S instances. Each segment anchors one instance, so neither number has a fixed limit."""

    parts: Tensor  # (S,) the part of each instance
    prototype_indices: Tensor  # (N,) the instance that gives each part its box
    boxes: OrientedBoxes  # (S,) the scale s of the instance's part, with the instance's t and R
    existence: Tensor  # (S,) logits
    tokens: Tensor  # (N, TOKEN_CHANNELS) the geometry transformer's output for each part
    similarity_logits: Tensor  # (S, S) logits that two segments are instances of one part
    symmetry_logits: Tensor  # (S, 48) logits of the symmetry of its anchor box that an instance takes
    anchors: OrientedBoxes  # (S,) the segments' own boxes


def create_zero_initialized_head(output_width: int) -> nn.Sequential:
    """Create a head on tokens whose output starts at zero, and so leaves its anchor unchanged."""
    head = create_mlp(TOKEN_CHANNELS, TOKEN_CHANNELS, output_width)
    for parameter in head[-1].parameters():
        nn.init.zeros_(parameter)
    return head


def create_transformer() -> nn.ModuleList:
    """Create the layers of a transformer on tokens."""
    return nn.ModuleList(
        TransformerLayer(TOKEN_CHANNELS, TRANSFORMER_HEAD_COUNT) for _ in range(TRANSFORMER_LAYER_COUNT)
    )


def compute_symmetry_mismatch(anchors: OrientedBoxes, points: Tensor) -> Tensor:
    """Compare each segment i with each segment j under the 48 symmetries of j's box.

    Args:
        anchors: (S,) the segments' boxes.
        points: (S, K, 3) points of each segment.

    Returns:
        (S, S, 48, 2) distances between the log extents, and between the distance grids.
    """
    symmetries = to_tensor_like(BOX_SYMMETRIES, points)
    nodes = create_grid_points(DESCRIPTOR_RESOLUTION, DESCRIPTOR_EXTENT, points.device)
    grids = torch.cdist(nodes[None], anchors.to_local(points)).amin(-1)
    permuted_grids = grids[:, torch.cdist(nodes @ symmetries.mT, nodes[None]).argmin(-1)]
    log_scales = (anchors.scales + DESCRIPTOR_SCALE_OFFSET).log()
    permuted_log_scales = torch.einsum("sa,fab->sfb", log_scales, symmetries.abs())
    scale_distances = torch.cdist(log_scales, permuted_log_scales.flatten(0, 1), p=1)
    grid_distances = torch.cdist(grids, permuted_grids.flatten(0, 1)) / 2
    return torch.stack([scale_distances, grid_distances], -1).unflatten(1, (-1, len(symmetries)))


def group_segments(similarity_logits: Tensor, sizes: Tensor) -> tuple[Tensor, Tensor]:
    """Greedily cluster segments, starting from the one that is similar to the most others.

    Args:
        similarity_logits: (S, S) logits that two segments are instances of one part.
        sizes: (S,) int64 point counts, which break ties.

    Returns:
        The (S,) part of each segment, and the (N,) prototype segment of each part.
    """
    probabilities = similarity_logits.detach().sigmoid().cpu().numpy()
    np.fill_diagonal(probabilities, 1)
    is_similar = probabilities > 0.5
    parts = np.full(len(probabilities), -1, np.int64)
    prototypes: list[int] = []
    for segment in np.argsort(-(probabilities * is_similar).sum(1) - 1e-6 * sizes.cpu().numpy(), kind="stable"):
        if parts[segment] < 0:
            parts[(parts < 0) & is_similar[segment]] = len(prototypes)
            prototypes.append(int(segment))
    return sizes.new_tensor(parts), sizes.new_tensor(np.array(prototypes, np.int64))


class AnchoredGenerator(nn.Module):
    """Predicts a program from a segmented cloud: one instance for each segment, grouped into parts."""

    def __init__(self, feature_width: int = 0) -> None:
        """Create the layers. Their attribute names are keys in weights files.

        Args:
            feature_width: Channels of the encoder's features to read. With 0, the generator depends on the segments'
                geometry alone, so one trained generator works with any segmenter.
        """
        super().__init__()
        self.feature_width = feature_width
        self.read_point = create_mlp(feature_width + 6, TOKEN_CHANNELS, TOKEN_CHANNELS // 2)
        self.read_segment = nn.Linear(TOKEN_CHANNELS + 7, TOKEN_CHANNELS)
        self.geometry_transformer = create_transformer()
        self.compare = create_mlp(TOKEN_CHANNELS, TOKEN_CHANNELS, 16)
        self.likeness = nn.Sequential(nn.Linear(2 * 16 + 5, 32), nn.ReLU(), nn.Linear(32, 1))
        self.scale_head = create_zero_initialized_head(3)
        self.read_copy = nn.Linear(2 * TOKEN_CHANNELS + 3, TOKEN_CHANNELS)
        self.pose_transformer = create_transformer()
        self.pose_head = create_zero_initialized_head(3 + 3 + 1 + 3)
        self.read_node = nn.Sequential(nn.Linear(14, 32), nn.ReLU(), nn.Linear(32, 16))
        self.read_part = nn.Linear(TOKEN_CHANNELS, 16)
        self.spread = nn.Conv3d(16, 16, 3, padding=1)
        self.latent_head = nn.Sequential(nn.Linear(32, 32), nn.ReLU(), nn.Linear(32, LATENT_CHANNELS))

    def forward(
        self, points: Tensor, normals: Tensor, features: Tensor, labels: Tensor, shape_indices: Tensor | None = None
    ) -> ProgramPrediction:
        """Predict the program of one cloud, or of several concatenated clouds.

        Args:
            points: (P, 3) positions.
            normals: (P, 3) unit normals.
            features: (P, C) the encoder's features, of which the leading `feature_width` are read.
            labels: (P,) segments from 0 to S - 1, none of them empty.
            shape_indices: (S,) the cloud of each segment, if there are several.
        """
        sizes = torch.bincount(labels)
        is_other_shape = compute_label_mismatch(torch.zeros_like(sizes) if shape_indices is None else shape_indices)
        anchors = fit_oriented_boxes(points, labels, len(sizes))
        descriptor_points = points[select_indices_by_label(labels, len(sizes), DESCRIPTOR_POINT_COUNT)]
        mismatch = compute_symmetry_mismatch(anchors, descriptor_points)

        size_fractions = sizes / (sizes * ~is_other_shape).sum(1)
        tokens = self._encode_segments(anchors, points, normals, features, labels, size_fractions)
        for layer in self.geometry_transformer:
            tokens = layer(tokens[None], MASKED_LOGIT * is_other_shape)[0]
        similarity_logits = self._compare_segments(tokens, mismatch, sizes) + MASKED_LOGIT * is_other_shape
        parts, prototypes = group_segments(similarity_logits, sizes)
        scales = anchors.scales[prototypes] * (0.1 * self.scale_head(tokens[prototypes])).exp()

        instances = torch.arange(len(sizes), device=points.device)
        mismatch = mismatch[prototypes[parts], instances]
        is_prototype = prototypes[parts] == instances
        pose_inputs = [tokens, tokens[prototypes[parts]], mismatch.amin(1), is_prototype[:, None]]
        poses = self.read_copy(torch.cat(pose_inputs, 1))
        for layer in self.pose_transformer:  # the instances of one part attend only to one another
            poses = layer(poses[None], MASKED_LOGIT * compute_label_mismatch(parts))[0]
        centroid_weights, rotations, existence, mismatch_weights = self.pose_head(poses).split([3, 3, 1, 3], 1)

        symmetries = to_tensor_like(BOX_SYMMETRIES, points)
        is_reflection = (torch.linalg.det(symmetries) < 0).expand(len(instances), -1)
        costs = torch.cat([mismatch, REFLECTION_PENALTY * is_reflection[..., None]], -1)
        symmetry_logits = -(costs * 20 * softplus(mismatch_weights)[:, None]).sum(-1)
        axes = anchors.axes @ quaternion_vectors_to_matrices(0.01 * rotations) @ symmetries[symmetry_logits.argmax(1)]

        # Outliers shift a box, and a hidden end shifts a centroid. The head interpolates between the two.
        centroids = reduce_by_label(points, labels, len(sizes), "mean")
        centroid_offsets = ((centroids - anchors.centers)[:, None] @ axes.detach())[:, 0]
        mean_offsets = reduce_by_label(centroid_offsets, parts, len(prototypes), "mean")
        shifts = centroid_weights.mean(1, keepdim=True) * (centroid_offsets - mean_offsets[parts])
        centers = anchors.centers + (axes @ shifts[..., None])[..., 0]
        return ProgramPrediction(
            parts=parts,
            prototype_indices=prototypes,
            boxes=OrientedBoxes(scales[parts], centers, axes),
            existence=existence[:, 0] + 2,
            tokens=tokens[prototypes],
            similarity_logits=similarity_logits,
            symmetry_logits=symmetry_logits,
            anchors=anchors,
        )

    def _encode_segments(
        self,
        anchors: OrientedBoxes,
        points: Tensor,
        normals: Tensor,
        features: Tensor,
        labels: Tensor,
        size_fractions: Tensor,
    ) -> Tensor:
        """Return a (S, TOKEN_CHANNELS) token for each segment that is invariant to the signs of its box's axes."""
        boxes = anchors[labels]
        local_cloud = torch.cat([boxes.to_local(points[:, None]), normals[:, None] @ boxes.axes], -1)[:, 0].abs()
        encoded = self.read_point(torch.cat([features[:, : self.feature_width], local_cloud], 1))
        pooled = [reduce_by_label(encoded, labels, len(size_fractions), reduction) for reduction in ("mean", "amax")]
        layout = [anchors.scales.log() / 2, size_fractions[:, None].log() / 3, 3 * anchors.centers.abs()]
        return self.read_segment(torch.cat(pooled + layout, 1))

    def _compare_segments(self, tokens: Tensor, mismatch: Tensor, sizes: Tensor) -> Tensor:
        """Return symmetric (S, S) similarity logits, as a learned residual on the geometric mismatch."""
        descriptors = self.compare(tokens)
        log_sizes = sizes.log()[:, None]
        min_mismatch = torch.cat([mismatch.amin(2), mismatch.sum(-1).amin(2, keepdim=True)], -1)
        symmetric_mismatch = min_mismatch + min_mismatch.transpose(0, 1)
        pair_features = [
            (descriptors - descriptors[:, None]).abs(),
            descriptors + descriptors[:, None],
            3 * (log_sizes - log_sizes[:, None]).abs(),
            (log_sizes + log_sizes[:, None]) / 10,
            symmetric_mismatch,
        ]
        return self.likeness(torch.cat(pair_features, -1))[..., 0] + 3 - 4 * symmetric_mismatch[..., 2]

    def encode_latents(
        self, boxes: OrientedBoxes, points: Tensor, normals: Tensor, tokens: Tensor | None = None
    ) -> Tensor:
        """Encode the surface in each of N boxes as a latent z.

        Args:
            boxes: (N,) boxes.
            points: (N, K, 3) surface points of each box.
            normals: (N, K, 3) unit normals.
            tokens: Optional (N, TOKEN_CHANNELS) outputs of the geometry transformer.

        Returns:
            (N, LATENT_CHANNELS, n, n, n) latents, where n is LATENT_RESOLUTION.
        """
        grid_shape = (LATENT_RESOLUTION,) * 3
        nodes = create_grid_points(LATENT_RESOLUTION, None, points.device)
        local_points = boxes.to_local(points)
        local_normals = normalize(normals @ boxes.axes * boxes.scales[:, None], dim=-1)
        nearest = torch.cdist(nodes[None], local_points.detach()).argmin(-1)[..., None].expand(-1, -1, 3)
        offsets = nodes - local_points.gather(1, nearest)
        nearest_normals = local_normals.gather(1, nearest)
        signed_distances = (offsets * nearest_normals).sum(-1, keepdim=True)

        vectors = [offsets, nearest_normals, nodes.expand_as(offsets), nodes.abs().expand_as(offsets)]
        features = self.read_node(torch.cat([*vectors, 2 * signed_distances, offsets.norm(dim=-1, keepdim=True)], -1))
        if tokens is not None:
            features = features + 0.1 * self.read_part(tokens)[:, None]
        convolved = self.spread(features.relu().unflatten(1, grid_shape).movedim(-1, 1)).flatten(2).mT
        # The latent is a learned residual on the depth below the nearest point's tangent plane.
        latents = 0.3 * self.latent_head(torch.cat([features, convolved.relu()], -1)) - 2 * signed_distances.tanh()
        return latents.mT.unflatten(2, grid_shape)

    def predict_latents(self, prediction: ProgramPrediction, points: Tensor, normals: Tensor, labels: Tensor) -> Tensor:
        """Return each part's latent as the mean over its instances, so that no single noisy segment decides it."""
        parts = prediction.parts
        indices = select_indices_by_label(labels, len(parts), LATENT_POINT_COUNT)
        latents = self.encode_latents(prediction.boxes, points[indices], normals[indices], prediction.tokens[parts])
        return reduce_by_label(latents, parts, len(prediction.tokens), "mean")
