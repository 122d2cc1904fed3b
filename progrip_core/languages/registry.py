"""The languages by name. The command line and Blender read this module, so it must not import torch."""

from functools import cache
from pkgutil import resolve_name
from typing import TYPE_CHECKING

from progrip_core.errors import ProgripError

if TYPE_CHECKING:
    from progrip_core.languages.language import Language

DEFAULT_LANGUAGE = "progrip"  # It has its own network and commands, and is not in LANGUAGE_CLASSES.
LANGUAGE_CLASSES = {
    "csg2d": "progrip_core.languages.csg2d:Csg2d",
    "csg3d": "progrip_core.languages.csg3d:Csg3d",
    "shapeassembly": "progrip_core.languages.shape_assembly:ShapeAssembly",
}
IMAGE_LANGUAGES = ("csg2d",)  # The others read meshes.
IMAGE_EXTENSIONS = (".png", ".jpg", ".jpeg", ".bmp", ".gif", ".tif", ".tiff", ".webp")


@cache
def get_language(name: str) -> "Language":
    """Return the one instance of the language `name`."""
    if name not in LANGUAGE_CLASSES:
        raise ProgripError(f"The language must be one of {', '.join(LANGUAGE_CLASSES)}, got {name!r}")
    return resolve_name(LANGUAGE_CLASSES[name])()
