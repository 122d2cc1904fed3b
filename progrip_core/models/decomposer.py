"""Stage 0's network, after CubeSeg (Yang and Chen 2021): boxes, and a soft assignment of each point to one."""

from dataclasses import dataclass

import torch
from torch import Tensor, nn

from progrip_core.models.boxes import MIN_HALF_EXTENT, OrientedBoxes, quaternion_vectors_to_matrices
from progrip_core.models.decoder import create_grid_points
from progrip_core.models.generator import TOKEN_CHANNELS, create_transformer, create_zero_initialized_head
from progrip_core.models.layers import create_mlp

GLOBAL_ENCODER_POINT_COUNT = 768
BOX_COUNT = 27  # one for each node of a 3 x 3 x 3 lattice
KEY_CHANNELS = 32
LATTICE_EXTENT = 0.7  # where the shape spans -1 to 1
MIN_SHAPE_HALF_EXTENT = 0.15  # a flatter shape is not stretched further onto the lattice
FACE_DISTANCE_SCALE = 0.03  # at this distance from a box's face, a point's assignment to it halves
MIN_ASSIGNMENT_LOGIT = -20  # smaller probabilities are denormal, and slow to compute with


@dataclass(frozen=True)
class BoxDecomposition:
    """K boxes for each of B clouds of P points."""

    boxes: OrientedBoxes  # (B, K)
    existence: Tensor  # (B, K) logits
    assignments: Tensor  # (B, K, P) probabilities that sum to 1 over the boxes


def compute_squared_face_distances(
    boxes: OrientedBoxes, points: Tensor, normals: Tensor, normal_offsets: Tensor | float = 0.0
) -> Tensor:
    """Measure from each point to the face of each box whose normal is closest to the point's.

    Args:
        boxes: (B, K) boxes.
        points: (B, P, 3) positions.
        normals: (B, P, 3) unit normals.
        normal_offsets: How far a point moves along its normal before it is projected, which penalizes tilted faces.

    Returns:
        (B, K, P) squared distances.
    """
    inverse_rotations = boxes.axes.mT.flatten(1, 2)
    scales = boxes.scales[..., None]
    # Coordinate axis before point axis: a CPU is far faster on three long rows than on many rows of three.
    local_points = (inverse_rotations @ points.mT).unflatten(1, (-1, 3)) - boxes.axes.mT @ boxes.centers[..., None]
    local_normals = (inverse_rotations @ normals.mT).unflatten(1, (-1, 3))
    with torch.no_grad():
        is_face_axis = (local_normals.abs() - local_normals.abs().amax(2, keepdim=True)).sign_().add_(1)
        offset_points = local_points + normal_offsets * local_normals
        is_outside = (offset_points.abs() - scales).sign_().relu_()
        # On each axis, -1 or 1 where the projection lies on a face of the box, and 0 where it lies between the two.
        sides = is_face_axis * local_normals.sign() + (1 - is_face_axis) * is_outside * offset_points.sign()
        is_between = 1 - sides.abs()
    residuals = sides * scales - local_points + is_between * (local_points + normal_offsets * local_normals)
    return residuals.square().sum(2)


class GlobalEncoder(nn.Module):
    """A PointNet that gives a feature for each point and one for the whole shape."""

    def __init__(self) -> None:
        """Create the layers. Their attribute names are keys in weights files."""
        super().__init__()
        self.read = nn.Sequential(
            nn.Linear(24, TOKEN_CHANNELS), nn.ReLU(), nn.Linear(TOKEN_CHANNELS, TOKEN_CHANNELS), nn.ReLU()
        )
        self.summarise = create_mlp(8 * TOKEN_CHANNELS, 2 * TOKEN_CHANNELS, TOKEN_CHANNELS)

    def encode_points(self, points: Tensor, normals: Tensor) -> Tensor:
        """Return (B, P, TOKEN_CHANNELS) features of (B, P, 3) points and normals."""
        phases = torch.cat([6 * points, 14 * points], -1)
        inputs = [4 * points, 4 * points.abs(), phases.sin(), phases.cos(), normals, normals.abs()]
        return self.read(torch.cat(inputs, -1))

    def forward(self, points: Tensor, normals: Tensor) -> tuple[Tensor, Tensor]:
        """Return the point features and a (B, TOKEN_CHANNELS) shape feature. Pooling by octant preserves layout."""
        features = self.encode_points(points, normals)
        octant_weights = (8 * create_grid_points(2, 1, points.device) @ points.mT).softmax(-1)
        return features, self.summarise((octant_weights @ features).flatten(1))


class BoxDecomposer(nn.Module):
    """Each box starts from a node of a lattice over the shape, and learns which points to claim."""

    def __init__(self) -> None:
        """Create the layers. Their attribute names are keys in checkpoints."""
        super().__init__()
        self.encoder = GlobalEncoder()
        self.slots = nn.Parameter(0.5 * torch.randn(BOX_COUNT, TOKEN_CHANNELS))
        self.read_region = nn.Linear(TOKEN_CHANNELS + 1, TOKEN_CHANNELS)
        self.transformer = create_transformer()
        self.claim_head = create_zero_initialized_head(KEY_CHANNELS + 3 + 3 + 1)
        self.key = nn.Linear(TOKEN_CHANNELS, KEY_CHANNELS)
        self.read_spread = nn.Linear(9 + 9 + 3 + 1, TOKEN_CHANNELS)
        self.box_head = create_zero_initialized_head(3 + 3)
        self.existence_head = create_mlp(TOKEN_CHANNELS, 16, 1)

    def forward(self, points: Tensor, normals: Tensor, iteration_count: int = 1) -> BoxDecomposition:
        """Decompose (B, P, 3) points and normals in progressive order.

        Each of `iteration_count` rounds shifts the assignments toward the boxes whose faces fit the points.
        """
        features, shape_features = self.encoder(
            points[:, :GLOBAL_ENCODER_POINT_COUNT], normals[:, :GLOBAL_ENCODER_POINT_COUNT]
        )
        positions = (points / points.abs().amax(1, keepdim=True).clamp_min(MIN_SHAPE_HALF_EXTENT)).mT
        lattice = create_grid_points(3, LATTICE_EXTENT, points.device)
        tokens = self._encode_boxes(features, shape_features, positions, lattice)
        if points.shape[1] > GLOBAL_ENCODER_POINT_COUNT:
            features = self.encoder.encode_points(points, normals)
        prior_logits = self._compute_assignment_logits(tokens, features, positions, lattice)

        logits = prior_logits
        for _ in range(iteration_count):
            with torch.no_grad():
                boxes, _ = self._predict_boxes(tokens, _normalize_assignments(logits), points, normals)
                squared_distances = compute_squared_face_distances(boxes, points, normals)
            logits = prior_logits - (1 + squared_distances / FACE_DISTANCE_SCALE**2).log()
        assignments = _normalize_assignments(logits)
        boxes, existence = self._predict_boxes(tokens, assignments, points, normals)
        return BoxDecomposition(boxes, existence, assignments)

    def _encode_boxes(self, features: Tensor, shape_features: Tensor, positions: Tensor, lattice: Tensor) -> Tensor:
        """Return a (B, K, TOKEN_CHANNELS) token for each lattice node, from the (B, 3, P) positions near it."""
        proximity = 2 * lattice @ positions - positions.square().sum(1, keepdim=True) - lattice.square().sum(1)[:, None]
        proximity = proximity[..., :GLOBAL_ENCODER_POINT_COUNT]
        regions = torch.cat([(6 * proximity).softmax(-1) @ features, proximity.amax(-1, keepdim=True)], -1)
        tokens = self.slots + shape_features[:, None] + self.read_region(regions)
        for layer in self.transformer:
            tokens = layer(tokens)
        return tokens

    def _compute_assignment_logits(
        self, tokens: Tensor, features: Tensor, positions: Tensor, lattice: Tensor
    ) -> Tensor:
        """Return (B, K, P) logits: a feature affinity plus an axis-aligned Gaussian near each lattice node."""
        queries, offsets, log_precisions, bias = self.claim_head(tokens).split([KEY_CHANNELS, 3, 3, 1], -1)
        means = lattice + 0.1 * offsets
        precisions = 5 * (0.2 * log_precisions).clamp(-4, 4).exp()
        queries = torch.cat([0.3 * queries, 2 * precisions * means, -precisions], -1)
        keys = torch.cat([self.key(features).mT, positions, positions.square()], 1)
        return queries @ keys + bias - (precisions * means.square()).sum(-1, keepdim=True)

    def _predict_boxes(
        self, tokens: Tensor, assignments: Tensor, points: Tensor, normals: Tensor
    ) -> tuple[OrientedBoxes, Tensor]:
        """Return boxes at the weighted means of their points, sized by their deviations, and existence logits."""
        mass = assignments.sum(-1, keepdim=True)
        outer_products = [(vectors[..., :, None] * vectors[..., None, :]).flatten(-2) for vectors in (points, normals)]
        moments = assignments @ torch.cat([points, *outer_products], -1) / (mass + 1e-6)
        centers, point_moments, normal_moments = moments.split([3, 9, 9], -1)
        covariances = point_moments.unflatten(-1, (3, 3)) - centers[..., :, None] * centers[..., None, :]
        variances = covariances.diagonal(0, -2, -1).clamp_min(0) + MIN_HALF_EXTENT**2
        statistics = [
            4 * covariances.flatten(-2) / variances.sum(-1, keepdim=True),
            4 * normal_moments,
            variances.log() / 4 + 1.5,
            mass.log1p() / 2,
        ]
        tokens = tokens + self.read_spread(torch.cat(statistics, -1).detach())

        rotations, stretches = self.box_head(tokens).split(3, -1)
        axes = quaternion_vectors_to_matrices(0.05 * rotations.flatten(0, 1)).unflatten(0, rotations.shape[:2])
        local_variances = (axes * (covariances @ axes)).sum(-2).clamp_min(0) + MIN_HALF_EXTENT**2
        # The half extent is 1 standard deviation for two parallel walls, and 1.7 along a bar.
        scales = local_variances.sqrt() * (1.4 + 0.5 * (0.3 * stretches).tanh())
        return OrientedBoxes(scales, centers, axes), self.existence_head(tokens.detach())[..., 0]


def _normalize_assignments(logits: Tensor) -> Tensor:
    return (logits - logits.amax(1, keepdim=True).detach()).clamp_min(MIN_ASSIGNMENT_LOGIT).softmax(1)
