"""Procedural shapes whose patterns are known. They are in no training set. Z is up."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import SupportsInt

import numpy as np
import trimesh
from scipy.spatial.transform import Rotation
from trimesh import Trimesh

from progrip_core.geometry.arrays import FloatArray
from progrip_core.geometry.transforms import make_affine
from progrip_core.program import Pattern

X, Y, Z = np.eye(3)
ORIGIN = np.zeros(3)


@dataclass(frozen=True)
class PatternSolid:
    """A solid with its patterns, outermost first. With `offsets` (M, 3), its instances are irregular instead."""

    mesh: Trimesh
    patterns: tuple[Pattern, ...] = ()
    offsets: FloatArray | None = None

    @property
    def matrices(self) -> FloatArray:
        """The poses (M, 4, 4), with the innermost pattern's index varying fastest."""
        offsets = ORIGIN[None] if self.offsets is None else self.offsets
        matrices = make_affine(np.tile(np.eye(3), (len(offsets), 1, 1)), offsets)
        for pattern in reversed(self.patterns):
            matrices = (pattern.compute_matrices(np.arange(pattern.count))[:, None] @ matrices).reshape(-1, 4, 4)
        return matrices


def make_row(count: SupportsInt, step: FloatArray) -> Pattern:
    """Return a row with the translation `step` (3,)."""
    return Pattern("row", int(count), step / np.linalg.norm(step), ORIGIN, float(np.linalg.norm(step)))


def make_ring(count: SupportsInt, angle: float | None = None) -> Pattern:
    """Return a ring about the Z axis, which is closed unless `angle` is given."""
    return Pattern("ring", int(count), Z, ORIGIN, angle or 2 * np.pi / int(count))


def make_mirror(normal: FloatArray) -> Pattern:
    """Return a mirror pair whose plane contains the origin."""
    return Pattern("mirror", 2, normal, ORIGIN, 0.0)


def create_box(center: tuple[float, ...], sides: tuple[float, ...], angles: tuple[float, ...] = (0, 0, 0)) -> Trimesh:
    """Create a box that is rotated by the XYZ Euler `angles`."""
    return trimesh.creation.box(sides, make_affine(Rotation.from_euler("xyz", angles).as_matrix(), np.array(center)))


def create_rod(start: tuple[float, ...], end: tuple[float, ...], radius: float) -> Trimesh:
    """Create a cylinder."""
    return trimesh.creation.cylinder(radius, segment=[start, end], sections=16)


def create_fence(rng: np.random.Generator) -> list[PatternSolid]:
    """Create pickets, each with two bolts, on a rail."""
    count = rng.integers(5, 12)
    spacing = rng.uniform(0.17, 0.22)
    row = make_row(count, spacing * X)
    length = spacing * (count - 1)
    return [
        PatternSolid(create_box((0, 0, 0.5), (0.1, 0.04, 1)), (row,)),
        PatternSolid(create_rod((0, 0, 0.2), (0, -0.13, 0.2), 0.028), (row, make_row(2, 0.6 * Z))),
        PatternSolid(create_box((length / 2, 0.045, 0.5), (length + 0.3, 0.06, 0.12))),
    ]


def create_ladder(rng: np.random.Generator) -> list[PatternSolid]:
    """Create rungs between two rails."""
    count = rng.integers(4, 9)
    width = rng.uniform(0.2, 0.3)
    height = 0.25 * (count + 1)
    return [
        PatternSolid(create_rod((-width, 0, 0.25), (width, 0, 0.25), 0.028), (make_row(count, 0.25 * Z),)),
        PatternSolid(create_box((width, 0, height / 2), (0.05, 0.11, height)), (make_mirror(X),)),
    ]


def create_pegboard(rng: np.random.Generator) -> list[PatternSolid]:
    """Create a grid of pegs on a board."""
    counts = rng.integers(3, 6, 2)
    width, depth = counts * [0.25, 0.32]
    grid = (make_row(counts[0], 0.25 * X), make_row(counts[1], 0.32 * Y))
    return [
        PatternSolid(create_rod((0.125, 0.16, 0), (0.125, 0.16, rng.uniform(0.25, 0.4)), 0.045), grid),
        PatternSolid(create_box((width / 2, depth / 2, 0), (width, depth, 0.08))),
    ]


def create_wheel(rng: np.random.Generator) -> list[PatternSolid]:
    """Create spokes between a hub and a rim."""
    return [
        PatternSolid(
            create_rod((0.1, 0, 0), (0.92, 0, 0), rng.uniform(0.03, 0.045)), (make_ring(rng.integers(5, 13)),)
        ),
        PatternSolid(create_rod((0, 0, -0.12), (0, 0, 0.12), 0.22)),
        PatternSolid(trimesh.creation.annulus(0.9, 1, 0.16, sections=64)),
    ]


def create_chair_base(rng: np.random.Generator) -> list[PatternSolid]:
    """Create a ring of arms, each with a mirrored pair of wheels on an axle."""
    ring = make_ring(rng.choice([3, 5, 6]))
    radius = rng.uniform(0.7, 0.9)
    return [
        PatternSolid(create_box((radius / 2 + 0.08, 0, 0.2), (radius, 0.1, 0.12)), (ring,)),
        PatternSolid(create_rod((radius, 0.045, 0.1), (radius, 0.13, 0.1), 0.13), (ring, make_mirror(Y))),
        PatternSolid(create_rod((0, 0, 0.1), (0, 0, 0.9), 0.16)),
    ]


def create_roof(rng: np.random.Generator) -> list[PatternSolid]:
    """Create a sloping row of slats on a rafter, mirrored."""
    count = rng.integers(4, 7)
    slope = rng.uniform(0.4, 0.7)
    direction = np.array([np.cos(slope), 0, -np.sin(slope)])
    mirror = make_mirror(X)
    length = 0.2 * count + 0.15
    slat = create_box(tuple(0.25 * direction + 0.06 * Z), (0.11, 0.9, 0.05), (0, slope, 0))
    return [
        PatternSolid(slat, (mirror, make_row(count, 0.2 * direction))),
        PatternSolid(create_box(tuple((length / 2 + 0.04) * direction), (length, 0.1, 0.1), (0, slope, 0)), (mirror,)),
        PatternSolid(create_rod((0, -0.6, 0), (0, 0.6, 0), 0.1)),
    ]


def create_table(rng: np.random.Generator) -> list[PatternSolid]:
    """Create four splayed legs under a rectangular top."""
    x, y = rng.uniform([0.5, 0.25], [0.7, 0.35])
    return [
        PatternSolid(create_rod((x, y, 0.7), (x + 0.08, y + 0.08, 0), 0.04), (make_mirror(X), make_mirror(Y))),
        PatternSolid(create_box((0, 0, 0.7), (2 * x + 0.25, 2 * y + 0.25, 0.07))),
    ]


def create_spindle_back(rng: np.random.Generator) -> list[PatternSolid]:
    """Create an arc of leaning spindles on a round seat."""
    arc = make_ring(rng.integers(5, 9), rng.uniform(0.3, 0.42))
    return [
        PatternSolid(create_rod((0.42, 0, 0), (0.52, 0, 0.7), 0.026), (arc,)),
        PatternSolid(create_rod((0, 0, -0.04), (0, 0, 0.04), 0.5)),
    ]


def create_irregular_rack(rng: np.random.Generator) -> list[PatternSolid]:
    """Create pegs in a line at distances that all differ, which is no pattern."""
    gaps = rng.permutation(0.14 * 1.35 ** np.arange(5))
    positions = np.cumsum([0, *gaps])
    length = gaps.sum()
    return [
        PatternSolid(create_rod((0, 0, 0), (0.08, 0, 0.35), 0.035), offsets=np.outer(positions, X)),
        PatternSolid(create_box((length / 2, 0, 0), (length + 0.25, 0.25, 0.08))),
    ]


SHAPE_FACTORIES: dict[str, Callable[[np.random.Generator], list[PatternSolid]]] = {
    "fence": create_fence,
    "ladder": create_ladder,
    "pegboard": create_pegboard,
    "wheel": create_wheel,
    "chair base": create_chair_base,
    "roof": create_roof,
    "table": create_table,
    "spindle back": create_spindle_back,
    "irregular rack": create_irregular_rack,
}
