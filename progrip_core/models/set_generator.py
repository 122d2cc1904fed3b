"""The paper's own layout (section 3.1): one global feature, N parts by M poses, and no reflections."""

from dataclasses import dataclass

import torch
from torch import Tensor, nn

from progrip_core.geometry.boxes import BOX_ROTATIONS, BOX_SYMMETRIES
from progrip_core.models.boxes import MIN_HALF_EXTENT, OrientedBoxes, quaternion_vectors_to_matrices
from progrip_core.models.decoder import LATENT_CHANNELS, LATENT_GRID_EXTENT, LATENT_RESOLUTION, create_grid_points
from progrip_core.models.decomposer import GLOBAL_ENCODER_POINT_COUNT, GlobalEncoder, compute_squared_face_distances
from progrip_core.models.devices import to_tensor_like
from progrip_core.models.encoder import PairwiseMaskProposer, PointEncoding
from progrip_core.models.generator import (
    TOKEN_CHANNELS,
    ProgramPrediction,
    create_transformer,
    create_zero_initialized_head,
)
from progrip_core.models.layers import create_mlp

MAX_SLOT_COUNT = 32  # of parts, and of poses
MAX_HALF_EXTENT = 0.6  # where the shape's longest side is 1
ABSENT_BOX_COST = 1e3  # a squared distance beyond any within a shape


@dataclass(frozen=True)
class SetPrediction:
    """The programs of a batch. Instance k is pose k % M of part k // M."""

    boxes: OrientedBoxes  # (B, N * M)
    existence: Tensor  # (B, N * M) logits
    tokens: Tensor  # (B, N, TOKEN_CHANNELS) each part's latent z as a vector


class SingleSegmentEncoder(PairwiseMaskProposer):
    """The encoder of the paper's layout, whose free queries need no segments."""

    feature_width = 3

    def forward(self, points: Tensor, normals: Tensor) -> PointEncoding:
        """Return an encoding that puts all (B, P, 3) points in one segment."""
        ones = torch.ones_like(points[..., :1])
        return PointEncoding(normals, points, ones[..., 0], ones, ones)


class SetGenerator(nn.Module):
    """Predicts a fixed set of parts and poses from learned queries."""

    def __init__(self, part_count: int, pose_count: int) -> None:
        """Create the layers. Their attribute names are keys in weights files."""
        super().__init__()
        self.encoder = GlobalEncoder()
        self.part_queries = nn.Parameter(torch.randn(part_count, TOKEN_CHANNELS))
        self.geometry_transformer = create_transformer()
        self.scale_head = create_mlp(TOKEN_CHANNELS, TOKEN_CHANNELS, 3)
        self.latent_head = create_zero_initialized_head(LATENT_CHANNELS * LATENT_RESOLUTION**3)
        self.pose_queries = nn.Parameter(torch.randn(pose_count, TOKEN_CHANNELS))
        self.pose_transformer = create_transformer()
        self.pose_head = create_mlp(TOKEN_CHANNELS, 2 * TOKEN_CHANNELS, 3 + 3 + 1)

    @property
    def parts(self) -> Tensor:
        """The (N * M,) part of each instance."""
        pose_count = len(self.pose_queries)
        return torch.arange(len(self.part_queries) * pose_count, device=self.part_queries.device) // pose_count

    def predict_sets(self, points: Tensor, normals: Tensor) -> SetPrediction:
        """Predict the programs of (B, P, 3) points and normals."""
        _, shape_features = self.encoder(points, normals)
        tokens = self.part_queries + shape_features[:, None]
        for layer in self.geometry_transformer:
            tokens = layer(tokens)
        poses = (tokens[:, :, None] + self.pose_queries).flatten(0, 1)
        for layer in self.pose_transformer:
            poses = layer(poses)
        translations, rotations, existence = self.pose_head(poses).view(len(points), -1, 7).split([3, 3, 1], -1)
        scales = MIN_HALF_EXTENT + MAX_HALF_EXTENT * (self.scale_head(tokens) - 2).sigmoid()
        axes = quaternion_vectors_to_matrices(0.1 * rotations.flatten(0, 1)).unflatten(0, rotations.shape[:2])
        boxes = OrientedBoxes(scales[:, self.parts], 0.3 * translations, axes)
        return SetPrediction(boxes, existence[..., 0] - 1, tokens)

    def compute_latent_grids(self, tokens: Tensor) -> Tensor:
        """Map (N, TOKEN_CHANNELS) tokens to (N, LATENT_CHANNELS, n, n, n) latents, as residuals on a solid box."""
        depths = LATENT_GRID_EXTENT - create_grid_points(LATENT_RESOLUTION, None, tokens.device).abs().amax(1)
        latents = 0.3 * self.latent_head(tokens).unflatten(1, (LATENT_CHANNELS, -1)) + depths
        return latents.unflatten(2, (LATENT_RESOLUTION,) * 3)

    def forward(self, points: Tensor, normals: Tensor, features: Tensor, labels: Tensor) -> ProgramPrediction:
        """Predict the program of (P, 3) points and normals; `features` and `labels` are unused.

        The training shapes share one orientation, so all 24 are tried, and the one whose boxes fit best is kept.
        """
        rotations = to_tensor_like(BOX_ROTATIONS, points)
        points = points[:GLOBAL_ENCODER_POINT_COUNT] @ rotations
        normals = normals[:GLOBAL_ENCODER_POINT_COUNT] @ rotations
        sets = self.predict_sets(points, normals)
        existence = sets.existence - sets.existence.amax(1, keepdim=True).clamp_max(0)  # at least one instance exists
        costs = compute_squared_face_distances(sets.boxes, points, normals)
        costs = costs + ABSENT_BOX_COST * (existence < 0)[..., None]
        best = int(costs.amin(1).sqrt().mean(1).argmin())

        rotated = sets.boxes[best]
        boxes = OrientedBoxes(rotated.scales, rotated.centers @ rotations[best].T, rotations[best] @ rotated.axes)
        parts = self.parts
        return ProgramPrediction(
            parts=parts,
            prototype_indices=torch.arange(0, len(parts), len(self.pose_queries), device=parts.device),
            boxes=boxes,
            existence=existence[best],
            tokens=sets.tokens[best],
            similarity_logits=(parts[:, None] == parts).float() - 0.5,
            symmetry_logits=points.new_zeros(len(parts), len(BOX_SYMMETRIES)),
            anchors=boxes,
        )

    def predict_latents(self, prediction: ProgramPrediction, points: Tensor, normals: Tensor, labels: Tensor) -> Tensor:
        """Return each part's latent, which depends on `prediction` alone."""
        return self.compute_latent_grids(prediction.tokens)
