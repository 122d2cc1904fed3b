"""The additions to an exported file."""

from dataclasses import dataclass
from typing import Any

from progrip_core.geometry.arrays import FloatArray

from ..bpy_utils.custom_properties import RECORD_PROPERTY, get_custom_property_names, select_scalar_properties

ROOT_NODE_NAME = "Georeference"


@dataclass(frozen=True)
class FileAdditions:
    """What the exported scene has been stripped of, and the file must have."""

    origin: FloatArray  # (3,) float64 with Z up: the translation of the root
    hidden_objects: set[Any]


def read_scalar_properties(datablock: Any) -> dict[str, Any]:
    """Return the user's strings, numbers and booleans on a datablock, such as a scene's copyright notice."""
    names = (name for name in get_custom_property_names(datablock) if not name.startswith(RECORD_PROPERTY))
    return select_scalar_properties({name: datablock[name] for name in names})
