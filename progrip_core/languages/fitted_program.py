"""The result of a conversion, as Blender receives it. Blender loads this module, so it must not import torch."""

from dataclasses import dataclass, field

from progrip_core.geometry.arrays import FloatArray


@dataclass(frozen=True)
class Solid:
    """A primitive with its instances, or an operator on the two solids before it in a postfix sequence."""

    kind: str  # box, ellipsoid, union, intersection or difference
    size: FloatArray | None = None  # Side lengths of a primitive's bounding box, (3,).
    poses: FloatArray | None = None  # Rigid transform of each instance of the centered primitive, (M, 4, 4).


@dataclass(frozen=True)
class FittedProgram:
    """A program that approximates a mesh or an image."""

    language: str
    text: str
    metric: str  # iou or distance
    score: float
    solids: list[Solid] = field(default_factory=list)  # Of a 3D program, in voxel coordinates.
    to_model: FloatArray | None = None  # From voxel coordinates to those of the mesh, (4, 4).

    def format_file(self) -> str:
        """Return the text, after a comment with the language and the score."""
        return f"# {self.language}, {self.metric} {self.score:.3f}\n{self.text}"
