"""User options that control how a result is built in Blender."""

from dataclasses import dataclass
from typing import Literal

UvMode = Literal["keep", "share", "separate"]


@dataclass(frozen=True)
class BuildOptions:
    """How to turn an inference result into Blender objects.

    Attributes:
        uvs: Treatment of instances whose UVs, colors or other attributes differ. "keep" links them and restores each
            one's attributes with a modifier, "share" gives all of them the first instance's attributes, and
            "separate" creates one mesh per appearance variant. Materials are preserved in every mode.
        flip_mirrored: Give mirrored instances a second, reflected mesh and a positive scale.
        points: Instance all but the first instance of each part on points, instead of creating objects.
        name: Name of the result collection. None derives it from the first source object.
    """

    uvs: UvMode = "keep"
    flip_mirrored: bool = False
    points: bool = False
    name: str | None = None
