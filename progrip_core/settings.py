"""The user settings of inference."""

from dataclasses import dataclass
from typing import Literal

GeometryMode = Literal["source", "implicit"]
FindMode = Literal["all", "loose"]


@dataclass(frozen=True)
class Settings:
    """The user settings of one inference run."""

    geometry: GeometryMode = "source"  # keep the source faces, or decode each part from a latent
    find: FindMode = "all"  # "loose": match only separate components
    refine: bool = True  # False: the network's own program, for the whole mesh
    tolerance: float | None = None  # percent of the model's longest side; None: chosen from the mesh
    smallest_part: float = 0.0  # percent of the longest side; smaller repeats stay in the remainder
    stretch: bool = False  # also link instances that are stretched along the part's axes
    inside_out: bool = False  # also link instances whose faces point inward, which flips them outward
    cap: bool = True  # cap the cuts in a fused mesh, so that each part is watertight
    part_faces: int = 3000  # maximum triangle count of one implicit part
    weights: str | None = None  # a safetensors file; None: the shipped weights
    device: str | None = None  # a torch device; None: CUDA, MPS or the CPU, whichever is available
    link: bool = True  # False: only partition the mesh into whole parts, which moves nothing
    granularity: float = 0.5  # on a fused mesh: from 0, a few large parts, to 1, many small ones
