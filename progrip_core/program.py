"""The shape program: parts, each with a scale, a shape and a set of poses (paper, section 3.1)."""

import math
from collections import Counter
from dataclasses import dataclass, field, replace
from typing import Literal

import numpy as np

from progrip_core.geometry.arrays import FloatArray, IntArray
from progrip_core.geometry.boxes import align_axes_to_world, compute_canonical_axes
from progrip_core.geometry.mesh import Mesh
from progrip_core.geometry.transforms import make_affine, make_reflections, make_rotations

REMAINDER_NAME = "Remainder"
_SCALE_EPSILON = 1e-9  # A scale this close to 1 is a rounding error.
_FULL_TURN_TOLERANCE = 1e-5  # Relative; covers an angle that was stored in single precision.

PatternKind = Literal["row", "ring", "mirror"]


@dataclass(frozen=True, eq=False)
class Part:
    """A shape with M instances. Instance j maps a point p to `rotations[j] @ (sizes[j] * p) + translations[j]`."""

    name: str
    scale: FloatArray  # (3,) s: half extents of the part's box, which is centered on its origin
    translations: FloatArray  # (M, 3) t
    rotations: FloatArray  # (M, 3, 3) R: proper rotations
    sizes: FloatArray  # (M, 3): 1 unless the instance is scaled; a negative x mirrors it
    existence: FloatArray  # (M,) probabilities; an instance below 0.5 is not built
    errors: FloatArray  # (M,) Hausdorff distance of each instance from the input; NaN if not measured
    latent: FloatArray | None = None  # z, for an implicit part: (channels, n, n, n) float32
    mesh: Mesh | None = None  # for a source part: the artist's faces, in the part's frame

    @classmethod
    def from_matrices(
        cls,
        name: str,
        scale: FloatArray,
        matrices: FloatArray,
        errors: FloatArray,
        latent: FloatArray | None = None,
        mesh: Mesh | None = None,
    ) -> "Part":
        """Build a part whose instances all exist from (M, 4, 4) matrices without shear."""
        linear = matrices[:, :3, :3]
        sizes = np.linalg.norm(linear, axis=1)
        sizes[:, 0] *= np.sign(np.linalg.det(linear))
        rotations = linear / sizes[:, None]
        return cls(name, scale, matrices[:, :3, 3], rotations, sizes, np.ones(len(matrices)), errors, latent, mesh)

    @property
    def matrices(self) -> FloatArray:
        """Transforms from the part's frame to the model's, (M, 4, 4)."""
        matrices = np.tile(np.eye(4), (len(self.translations), 1, 1))
        matrices[:, :3, :3] = self.rotations * self.sizes[:, None]
        matrices[:, :3, 3] = self.translations
        return matrices


@dataclass(frozen=True, eq=False)
class Assembly:
    """K instances with the same relative poses in each of A occurrences, such as the components of a caster."""

    name: str
    matrices: FloatArray  # (A, 4, 4) the pose of each occurrence
    parts: IntArray  # (K,) the part of each member
    copies: IntArray  # (A, K) instance index within that part, for each occurrence


@dataclass(frozen=True, eq=False)
class Pattern:
    """A translation, rotation or reflection that is repeated. A grid is a row that is nested in another row."""

    kind: PatternKind
    count: int  # 2 for a mirror pair
    axis: FloatArray  # (3,) unit direction of a row, axis of a ring, or normal of a mirror plane
    origin: FloatArray  # (3,) center of a row, or a point on the axis or the plane
    spacing: float  # a row's distance between neighbors, a ring's angle in radians; 0 for a mirror pair

    @property
    def is_closed(self) -> bool:
        """Whether it is a ring whose instances are spread over a full turn."""
        return self.kind == "ring" and math.isclose(self.count * self.spacing, math.tau, rel_tol=_FULL_TURN_TOLERANCE)

    def compute_matrices(self, indices: IntArray) -> FloatArray:
        """Return the maps (N, 4, 4) from the pattern's first instance to those at `indices` (N,)."""
        if self.kind == "row":
            return make_affine(np.tile(np.eye(3), (len(indices), 1, 1)), np.outer(indices * self.spacing, self.axis))
        if self.kind == "ring":
            return make_rotations(self.axis, self.origin, indices * self.spacing)
        return np.where(indices[:, None, None] % 2, make_reflections(self.axis, self.origin), np.eye(4))


@dataclass(frozen=True, eq=False)
class PatternGroup:
    """Instances of one part that follow one pattern, or several nested ones. Groups can share a pattern.

    Up to the part's own symmetry and the tolerance, the pose of `copies[i, j]` is
    `outer.compute_matrices([i]) @ inner.compute_matrices([j])` times that of `copies[0, 0]`.
    """

    part: int  # index in `Program.parts`
    patterns: tuple[int, ...]  # indices in `Program.patterns`, outermost first
    copies: IntArray  # instance indices within the part, with one axis of length `count` for each pattern


@dataclass(frozen=True, eq=False)
class Program:
    """The parts of a model, and the assemblies and patterns that their instances form."""

    parts: list[Part]
    assemblies: list[Assembly] = field(default_factory=list)
    tolerance: float = 0.0  # largest accepted error, in model units
    decoder: str = ""  # fingerprint of the decoder that the latents were made for
    patterns: list[Pattern] = field(default_factory=list)
    pattern_groups: list[PatternGroup] = field(default_factory=list)


@dataclass(frozen=True)
class NamingConfig:
    """Aspect ratios of a part's box that select its name."""

    elongated_ratio: float = 4  # Length to width, above which a part is a bar or a slat.
    slat_ratio: float = 3  # Width to thickness, above which an elongated part is a slat.
    panel_ratio: float = 6  # Width to thickness, above which any other part is a panel.


DEFAULT_NAMING_CONFIG = NamingConfig()


def generate_part_names(parts: list[Part], config: NamingConfig = DEFAULT_NAMING_CONFIG) -> list[str]:
    """Name each part after its proportions, with a number if needed, as in "Bar 2". Remainders keep that name."""
    base_names = [
        REMAINDER_NAME if part.name.startswith(REMAINDER_NAME) else _classify_proportions(part, config)
        for part in parts
    ]
    totals = Counter(base_names)
    numbers = Counter[str]()
    names = []
    for base_name in base_names:
        numbers[base_name] += 1
        names.append(
            f"{base_name} {numbers[base_name]:0{len(str(totals[base_name]))}}" if totals[base_name] > 1 else base_name
        )
    return names


def _classify_proportions(part: Part, config: NamingConfig) -> str:
    thickness, width, length = np.sort(part.scale)
    if length > config.elongated_ratio * width:
        return "Slat" if width > config.slat_ratio * thickness else "Bar"
    return "Panel" if width > config.panel_ratio * thickness else "Part"


def make_canonical_part(
    name: str, mesh: Mesh, matrices: FloatArray, errors: FloatArray, axes: FloatArray | None = None
) -> Part:
    """Build a part whose mesh is centered in its oriented bounding box.

    Args:
        name: Name of the part.
        mesh: Prototype in any frame.
        matrices: Transforms from that frame to each instance, (M, 4, 4).
        errors: Error of each instance in model units, (M,).
        axes: Axes of the box as columns, (3, 3); computed from the mesh if None.
    """
    axes = compute_canonical_axes(mesh, matrices) if axes is None else align_axes_to_world(axes, matrices)
    local_vertices = mesh.vertices @ axes
    lower = local_vertices.min(0)
    upper = local_vertices.max(0)
    poses = matrices @ make_affine(axes, axes @ (lower + upper) / 2)
    part = Part.from_matrices(
        name, (upper - lower) / 2, poses, errors, mesh=replace(mesh, vertices=local_vertices - (lower + upper) / 2)
    )
    is_unit_scale = np.abs(np.abs(part.sizes) - 1) < _SCALE_EPSILON
    return replace(part, sizes=np.where(is_unit_scale, np.sign(part.sizes), part.sizes))
