"""The semantics of ShapeAssembly: where each statement puts its cuboid and its copies, in voxel coordinates."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from progrip_core.geometry.arrays import FloatArray, IntArray
from progrip_core.languages.bitmasks import VOXEL_RESOLUTION

AXES = ("x", "y", "z")
FACES = ("left", "right", "front", "back", "bottom", "top")  # The lower and the upper face on each axis.
LATERAL_AXES = ([1, 2], [0, 2], [0, 1])  # Of u and v, for a face on each axis.
UV_STEP_COUNT = 32  # u and v run from 0 to this across a face.
MAX_COPY_COUNT = 4
GRID_CENTER = VOXEL_RESOLUTION // 2
_IDENTITY = np.eye(3)


class Attachment(NamedTuple):
    """A point on the face of an earlier cuboid. Target 0 is the bounding box, whose faces are used from inside."""

    target: int
    u: int
    v: int


class Symmetry(NamedTuple):
    """A reflection across the grid's middle if `copy_count` is 0, or else copies that are `step` voxels apart."""

    axis: int
    copy_count: int = 0
    step: int = 0


class Statement(NamedTuple):
    """One cuboid. The center of its `face` is at `attachment`."""

    size: tuple[int, ...]
    face: int  # An index into FACES.
    attachment: Attachment
    second_attachment: Attachment | None = None  # Of the opposite face's center. It rotates and stretches the cuboid.
    squeeze_target: int | None = None  # The opposite face reaches this cuboid's plane, which only stretches it.
    symmetry: Symmetry | None = None


@dataclass(frozen=True, eq=False)
class Cuboid:
    """An oriented box."""

    center: FloatArray  # (3,)
    size: FloatArray  # (3,)
    rotation: FloatArray | None = None  # (3, 3). None if it is aligned with the voxels.

    @classmethod
    def from_planes(cls, planes: FloatArray | IntArray) -> "Cuboid":
        """Create the cuboid between the lower and upper `planes` (3, 2)."""
        return cls((planes[:, 0] + planes[:, 1]) / 2, planes[:, 1] - planes[:, 0] + 0.0)

    @cached_property
    def planes(self) -> IntArray:
        """The lower and upper planes (3, 2), if the rotation is ignored."""
        return np.rint(self.center[:, None] + self.size[:, None] * (-0.5, 0.5)).astype(np.int64)


def create_bounding_box(size: Sequence[int]) -> Cuboid:
    """Return the cuboid of `size` at the center of the grid."""
    return Cuboid(np.full(3, float(GRID_CENTER)), np.array(size, float))


def get_target_side(face: int, target: int) -> int:
    """Return whether a cuboid's `face` meets the lower (0) or the upper (1) face of `target`."""
    return face % 2 if target == 0 else 1 - face % 2


def locate_attachment(cuboids: Sequence[Cuboid], face: int, attachment: Attachment) -> FloatArray:
    """Return the point (3,) at which a cuboid's `face` is attached."""
    target = cuboids[attachment.target]
    fractions = [attachment.u / UV_STEP_COUNT - 0.5, attachment.v / UV_STEP_COUNT - 0.5]
    fractions.insert(face // 2, get_target_side(face, attachment.target) - 0.5)
    offset = target.size * fractions
    return target.center + (offset if target.rotation is None else target.rotation @ offset)


def place_cuboid(statement: Statement, cuboids: Sequence[Cuboid]) -> Cuboid:
    """Place a cuboid after `cuboids`. Unless it is rotated, it is rounded to whole voxels and clipped to the grid."""
    axis, side = divmod(statement.face, 2)
    size = np.array(statement.size, float)
    start = locate_attachment(cuboids, statement.face, statement.attachment)
    end = start.copy()
    end[axis] += (1 - 2 * side) * size[axis]
    if statement.second_attachment:
        end = locate_attachment(cuboids, statement.face ^ 1, statement.second_attachment)
    elif statement.squeeze_target is not None:
        attachment = statement.attachment._replace(target=statement.squeeze_target)
        end[axis] = locate_attachment(cuboids, statement.face ^ 1, attachment)[axis]
    center = (start + end) / 2
    direction = end - start
    length = float(direction @ direction) ** 0.5
    size[axis] = max(length, 1)
    if length > abs(direction[axis]) + 1e-9:
        return Cuboid(center, size, _rotate_axis_onto_line(axis, direction / length))
    size = np.rint(size)
    lower = np.minimum(np.floor(center - size / 2 + 0.5), VOXEL_RESOLUTION - 1)
    upper = np.minimum(np.maximum(lower + size, 1), VOXEL_RESOLUTION)
    lower = np.maximum(lower, 0)
    return Cuboid((lower + upper) / 2, upper - lower)


def place_cuboids(bounding_size: Sequence[int], statements: Sequence[Statement]) -> list[Cuboid]:
    """Return the bounding box, and then the cuboid of each statement."""
    cuboids = [create_bounding_box(bounding_size)]
    for statement in statements:
        cuboids.append(place_cuboid(statement, cuboids))
    return cuboids


def apply_symmetry(cuboid: Cuboid, symmetry: Symmetry | None) -> list[Cuboid]:
    """Return `cuboid` and its copies. A translated copy whose center is outside the grid is omitted."""
    if symmetry is None:
        return [cuboid]
    unit = _IDENTITY[symmetry.axis]
    if symmetry.copy_count:
        centers = (cuboid.center + index * symmetry.step * unit for index in range(1, symmetry.copy_count + 1))
        copies = [
            Cuboid(center, cuboid.size, cuboid.rotation) for center in centers if center @ unit < VOXEL_RESOLUTION
        ]
        return [cuboid, *copies]
    signs = 1 - 2 * unit
    # A cuboid is its own mirror image, so reflecting its frame too leaves a proper rotation.
    rotation = None if cuboid.rotation is None else signs[:, None] * cuboid.rotation * signs
    return [cuboid, Cuboid(GRID_CENTER + signs * (cuboid.center - GRID_CENTER), cuboid.size, rotation)]


def _rotate_axis_onto_line(axis: int, direction: FloatArray) -> FloatArray:
    """Return the smallest rotation (3, 3) that makes `axis` parallel to the unit vector `direction` (Rodrigues)."""
    direction = direction if direction[axis] >= 0 else -direction
    generator = np.outer(direction, _IDENTITY[axis]) - np.outer(_IDENTITY[axis], direction)
    return _IDENTITY + generator + generator @ generator / (1 + direction[axis])
