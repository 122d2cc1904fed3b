"""Access to lib3mf, and the conventions that the reader and the writer share."""

import importlib
import sys
from collections.abc import Iterator, Sequence
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from progrip_core.errors import ProgripError

BUILD_ITEM_PROPERTY = "3mf_build_item"  # On an object that is printed separately from the others.
OBJECT_TYPE_PROPERTY = "3mf_type"  # On a mesh that is not of the type "model", such as a support.
PART_NUMBER_PROPERTY = "part_number"
VERTEX_COLOR_MATERIAL_NAME = "Vertex colors"


class LengthUnit(NamedTuple):
    """A unit of a 3MF file."""

    library_name: str  # in lib3mf's ModelUnit
    meters: float


# By the name in Blender's `UnitSettings.length_unit`.
LENGTH_UNITS = {
    "MICROMETERS": LengthUnit("MicroMeter", 1e-6),
    "MILLIMETERS": LengthUnit("MilliMeter", 1e-3),
    "CENTIMETERS": LengthUnit("CentiMeter", 1e-2),
    "METERS": LengthUnit("Meter", 1.0),
    "INCHES": LengthUnit("Inch", 0.0254),
    "FEET": LengthUnit("Foot", 0.3048),
}
# By the `extension` of an Image Texture node: the name in lib3mf's TextureTileStyle.
TILE_STYLES = {"REPEAT": "Wrap", "MIRROR": "Mirror", "EXTEND": "Clamp", "CLIP": "NoTileStyle"}


@cache
def import_library() -> Any:
    """Return the module lib3mf, which is imported on first use since the small zip lacks it."""
    search_paths = list(sys.path)
    try:
        return importlib.import_module("lib3mf")
    except ImportError:
        raise ProgripError("3MF needs the package lib3mf, which pip and the full zips install") from None
    finally:
        sys.path[:] = search_paths  # It appends its own directory, which an extension must not do.


def create_model() -> Any:
    """Return an empty model."""
    return _get_wrapper().CreateModel()


def read_model(path: Path) -> tuple[Any, list[str]]:
    """Return the model in a file, and the reader's distinct warnings.

    Raises:
        ProgripError: If the file is invalid.
    """
    model = create_model()
    reader = model.QueryReader("3mf")
    try:
        reader.ReadFromFile(str(path))
    except import_library().ELib3MFException as error:
        raise ProgripError(f"The file is damaged or cut short, or is not 3MF ({error})") from error
    return model, list(dict.fromkeys(reader.GetWarning(index)[1] for index in range(reader.GetWarningCount())))


def iterate_items(iterator: Any) -> Iterator[Any]:
    """Yield the resources or build items of a lib3mf iterator."""
    while iterator.MoveNext():
        yield iterator.GetCurrent()


def convert_to_array(structures: Sequence[Any], dtype: type, width: int) -> np.ndarray:
    """Return (N, width) the fields of N ctypes structures."""
    return np.frombuffer(b"".join(map(bytes, structures)), dtype).reshape(-1, width)


def convert_to_structures(structure_type: Any, values: np.ndarray, dtype: type) -> Any:
    """Return a ctypes array with one structure for each row of `values`."""
    return (structure_type * len(values)).from_buffer_copy(np.ascontiguousarray(values, dtype))


def set_scene_unit(scene: Any, unit_name: str) -> None:
    """Make a scene display, and export to 3MF, a unit in LENGTH_UNITS."""
    scene.unit_settings.system = "IMPERIAL" if unit_name in ("INCHES", "FEET") else "METRIC"
    scene.unit_settings.length_unit = unit_name


@cache
def _get_wrapper() -> Any:
    return import_library().get_wrapper()
