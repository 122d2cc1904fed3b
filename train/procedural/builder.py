"""A builder of random programs: bars, boards and tubes, in mirrored, linear and radial arrays. Y is up."""

from collections.abc import Sequence
from typing import Any, TypeAlias

import numpy as np
import torch
from scipy.spatial.transform import Rotation
from torch import Tensor

from progrip_core.geometry.arrays import FloatArray, IntArray
from train.procedural.primitives import PointCloudPrimitive, ProceduralProgram, SweptPrimitive

Vector: TypeAlias = Sequence[float] | FloatArray
X, Y, Z = np.eye(3)
IDENTITY_POSES = np.eye(4)[None]
MIRROR_X = np.stack([np.eye(4), np.diag([-1.0, 1, 1, 1])])
MIRROR_Z = np.stack([np.eye(4), np.diag([1.0, 1, -1, 1])])
ROUND_EXPONENT = 2.0
SQUARE_EXPONENT = 30.0
JOINT_OVERLAP = 0.004  # solids extend this far past their ends, so that touching ones fuse
MIN_RADIUS = 0.004  # thinner solids vanish in remeshing


def compose_poses(outer: FloatArray, inner: FloatArray) -> FloatArray:
    """Return the (A * B, 4, 4) products of (A, 4, 4) outer and (B, 4, 4) inner poses."""
    return (outer[:, None] @ inner).reshape(-1, 4, 4)


MIRROR_XZ = compose_poses(MIRROR_X, MIRROR_Z)


def create_linear_array(count: int, step: Vector, centered: bool = True) -> FloatArray:
    """Return (count, 4, 4) translations `step` apart, centered on the origin or starting from it."""
    poses = np.tile(np.eye(4), (count, 1, 1))
    poses[:, :3, 3] = np.outer(np.arange(count) - centered * (count - 1) / 2, step)
    return poses


def create_radial_array(
    count: int, axis: FloatArray = Y, center: Vector = (0, 0, 0), arc: float = 2 * np.pi
) -> FloatArray:
    """Return (count, 4, 4) rotations about `axis` through `center`, spread over `arc` radians."""
    poses = np.tile(np.eye(4), (count, 1, 1))
    poses[:, :3, :3] = Rotation.from_rotvec(np.outer(np.arange(count) * arc / count, axis)).as_matrix()
    poses[:, :3, 3] = center - poses[:, :3, :3] @ center
    return poses


class ProgramBuilder:
    """Accumulates a random program. Each `add_` method adds one solid with an instance at each of `poses`."""

    def __init__(self, rng: np.random.Generator, ornaments: list[tuple[Tensor, Tensor]], device: torch.device) -> None:
        """Start an empty program. `ornaments` holds (N, 3) points and normals of components to decorate with."""
        self.rng = rng
        self.ornaments = ornaments
        self.device = device
        self.program: ProceduralProgram = []
        self.labels: list[tuple[int, str, float]] = []  # first solid, label and minimum height
        # Most bars of a shape share one style.
        self.section_exponent = self.sample_choice(
            ROUND_EXPONENT, ROUND_EXPONENT, 4.0, SQUARE_EXPONENT, SQUARE_EXPONENT, SQUARE_EXPONENT
        )

    def set_label(self, name: str, min_height: float = -np.inf) -> None:
        """Set the semantic label of the solids that follow, for benchmarks. Below `min_height` they are "leg"."""
        self.labels.append((len(self.program), name, min_height))

    def get_point_labels(self, points: FloatArray, solid_indices: IntArray) -> np.ndarray:
        """Return the (N,) semantic labels of (N, 3) points that lie on the solids at (N,) `solid_indices`."""
        first_solids, names, min_heights = map(np.array, zip(*self.labels, strict=True))
        label_indices = np.searchsorted(first_solids, solid_indices, "right") - 1
        return np.where(points[:, 1] > min_heights[label_indices], names[label_indices], "leg")

    def sample_uniform(self, low: float, high: float) -> float:
        """Draw a number between `low` and `high`."""
        return float(self.rng.uniform(low, high))

    def sample_integer(self, low: int, high: int) -> int:
        """Draw an integer from `low` to `high`, inclusive."""
        return int(self.rng.integers(low, high + 1))

    def sample_bernoulli(self, probability: float) -> bool:
        """Return True with `probability`."""
        return self.rng.random() < probability

    def sample_uniform_or_zero(self, probability: float, low: float, high: float) -> float:
        """Draw a number between `low` and `high` with `probability`, and otherwise return 0."""
        return self.sample_bernoulli(probability) * self.sample_uniform(low, high)

    def sample_choice(self, *options: Any) -> Any:
        """Draw one of `options` uniformly."""
        return options[self.rng.integers(len(options))]

    def add_sweep(
        self, path: FloatArray, radii: FloatArray, poses: FloatArray, side: Vector, section_exponent: float
    ) -> None:
        """Add a `SweptPrimitive`. `radii` broadcasts to (K, 2) for a (K, 3) path."""
        radii = np.broadcast_to(radii, (len(path), 2)).clip(MIN_RADIUS)
        self.program.append(
            (SweptPrimitive(path, radii, np.asarray(side, float), section_exponent, self.device), poses)
        )

    def add_bar(
        self,
        start: Vector,
        end: Vector,
        radii: Vector | float,
        poses: FloatArray = IDENTITY_POSES,
        profile: str = "even",
        side: Vector | None = None,
        bend: Vector = (0, 0, 0),
        section_exponent: float | None = None,
    ) -> None:
        """Add a sweep from `start` to `end`.

        Args:
            start: (3,) position.
            end: (3,) position.
            radii: One or two semi-axes of the cross-section.
            poses: (M, 4, 4) transforms of the instances.
            profile: How the radii vary along the bar: "even", "tapered", "turned" (lathed), "bulging" or "padded".
            side: (3,) direction of the first semi-axis; by default the world axis most orthogonal to the bar.
            bend: (3,) the greatest displacement from a straight line.
            section_exponent: Of the superellipse; by default that of the profile or of the whole shape.
        """
        axis = np.subtract(end, start) + 1e-6
        length = np.linalg.norm(axis)
        is_straight = profile in ("even", "tapered") and not np.any(bend)
        t = np.linspace(0, 1, 2 if is_straight else 21 if profile == "turned" else 13)[:, None]
        if profile in ("padded", "bulging"):
            t = (1 - np.cos(np.pi * t)) / 2
        exponent = self.sample_uniform(3, 10) if profile == "padded" else self.sample_uniform(1.7, 3)
        radius_factors = {
            "even": np.ones_like(t),
            "tapered": 1 - t * self.sample_uniform(0.2, 0.7),
            "turned": np.interp(t, np.sort(self.rng.random(12)), self.rng.uniform(0.55, 1.35, 12)),
        }.get(profile, (1.001 - np.abs(2 * t - 1) ** exponent) ** (1 / exponent))
        bend_factors = self.sample_choice(4 * t * (1 - t), 4 * t * (1 - t), np.sin(2 * np.pi * t) / 2)
        path = start + axis * (t + (2 * t - 1) * JOINT_OVERLAP / length) + bend_factors * bend
        side = np.eye(3)[np.abs(axis).argmin()] if side is None else side
        section_exponent = section_exponent or (
            ROUND_EXPONENT if profile in ("turned", "bulging") else self.section_exponent
        )
        self.add_sweep(path, np.multiply(radii, radius_factors), poses, side, section_exponent)

    def add_strut(self, start: Vector, end: Vector, radius: float, poses: FloatArray = IDENTITY_POSES) -> None:
        """Add a bar in one of the styles of legs and spindles."""
        profile = self.sample_choice("even", "even", "even", "tapered", "turned")
        radii = self.rng.permutation(
            [radius, radius * (1 + self.sample_uniform_or_zero(0.3 * (profile != "turned"), 0.2, 1.2))]
        )
        bend = (
            self.rng.normal(size=3)
            * self.sample_uniform_or_zero(0.2, 0.01, 0.07)
            * np.linalg.norm(np.subtract(end, start))
        )
        self.add_bar(start, end, radii, poses, profile, bend=bend)

    def add_board(
        self, center: Vector, half_extents: Vector, poses: FloatArray = IDENTITY_POSES, is_padded: bool = False
    ) -> None:
        """Add an axis-aligned box, or with `is_padded` a cushion."""
        thin_axis, middle_axis, long_axis = np.argsort(half_extents)
        half_axis = np.eye(3)[long_axis] * half_extents[long_axis]
        radii = np.take(half_extents, [thin_axis, middle_axis]) + JOINT_OVERLAP
        profile, section_exponent = ("padded", self.sample_uniform(3, 8)) if is_padded else ("even", SQUARE_EXPONENT)
        self.add_bar(
            center - half_axis,
            center + half_axis,
            radii,
            poses,
            profile,
            np.eye(3)[thin_axis],
            section_exponent=section_exponent,
        )

    def add_disc(
        self, center: Vector, axis: FloatArray, radius: float, half_thickness: float, poses: FloatArray = IDENTITY_POSES
    ) -> None:
        """Add a cylinder along the unit vector `axis`."""
        self.add_bar(
            center - axis * half_thickness,
            center + axis * half_thickness,
            radius,
            poses,
            self.sample_choice("even", "padded"),
            section_exponent=ROUND_EXPONENT,
        )

    def add_tube(
        self, corners: Sequence[Vector], radius: float, poses: FloatArray = IDENTITY_POSES, side: Vector = X
    ) -> None:
        """Add a tube along the rounded polyline through `corners`, which lies in a plane orthogonal to `side`."""
        path = np.array(corners, float)
        for cut_fraction in (self.sample_uniform(0.05, 0.3), 0.25):
            pairs = np.stack(
                [path[:-1] + cut_fraction * np.diff(path, axis=0), path[1:] - cut_fraction * np.diff(path, axis=0)], 1
            )
            path = np.vstack([path[:1], pairs.reshape(-1, 3)[1:-1], path[-1:]])
        self.add_sweep(
            path,
            np.array([radius * (1 + self.sample_uniform_or_zero(0.3, 0, 1.5)), radius]),
            poses,
            side,
            self.section_exponent,
        )

    def add_torus(
        self, center: Vector, axis: FloatArray, radius: float, thickness: float, poses: FloatArray = IDENTITY_POSES
    ) -> None:
        """Add a ring around the world axis `axis`, with minor radius `thickness`."""
        angles = np.linspace(0, 2.06 * np.pi, 22)[:, None]
        path = center + radius * (np.cos(angles) * np.roll(axis, 1) + np.sin(angles) * np.roll(axis, 2))
        self.add_sweep(path, np.array(thickness), poses, axis, self.section_exponent)

    def add_ornament(self, center: Vector, radius: float, poses: FloatArray = IDENTITY_POSES) -> None:
        """Add a knob, a foot or a fitting: one of `ornaments`, or a short bar."""
        if self.ornaments and self.sample_bernoulli(0.5):
            points, normals = self.ornaments[self.rng.integers(len(self.ornaments))]
            self.program.append((PointCloudPrimitive(points, normals, np.array(center), radius), poses))
            return
        half_axis = self.sample_choice(X, Y, Y, Z) * radius
        profile = self.sample_choice("even", "tapered", "turned", "bulging", "padded")
        self.add_bar(center - half_axis, center + half_axis, radius * self.sample_uniform(0.5, 1.1), poses, profile)
