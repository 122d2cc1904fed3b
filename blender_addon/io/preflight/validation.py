"""The checks that apply to every input file, and dispatch to the validator of its format."""

import json
import os
import struct
import zlib
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from progrip_core.errors import ProgripError

from ..formats import INPUT_EXTENSIONS, USD_EXTENSIONS
from . import fbx, gltf, obj, off, ply, stl, three_mf, usd
from .common import PreflightResult

GIBIBYTE = 2**30

# A validator takes the input path and a path at which it may write a normalized copy.
_VALIDATORS: dict[str, Callable[[Path, Path], PreflightResult]] = {
    ".blend": lambda path, _: PreflightResult(path),
    ".fbx": fbx.validate_fbx,
    ".glb": gltf.validate_gltf,
    ".gltf": gltf.validate_gltf,
    ".obj": obj.validate_obj,
    ".off": off.validate_off,
    ".ply": ply.validate_ply,
    ".stl": stl.validate_stl,
    **dict.fromkeys(USD_EXTENSIONS, usd.validate_usd),
}
_PARSE_ERRORS = (ValueError, LookupError, TypeError, AttributeError, AssertionError, struct.error, zlib.error)


@dataclass(frozen=True)
class PreflightConfig:
    """Limits on an input file."""

    max_file_bytes: int = 8 * GIBIBYTE  # Text formats are read into memory whole, and copied more than once.


DEFAULT_CONFIG = PreflightConfig()


def validate_input_file(
    path: Path, scratch_directory: Path, config: PreflightConfig = DEFAULT_CONFIG
) -> PreflightResult:
    """Validate a model file, and write a normalized copy to `scratch_directory` if Blender would misread it.

    Raises:
        ProgripError: If the file is missing, unreadable, empty, too large, malformed or of an unsupported format.
    """
    if not path.exists():
        raise ProgripError("There is no such file")
    if not os.access(path, os.R_OK):
        raise ProgripError("There is no permission to read the file")
    extension = path.suffix.lower()
    if extension not in INPUT_EXTENSIONS:
        raise ProgripError(f'The extension "{extension}" is not supported. ProGRIP reads {", ".join(INPUT_EXTENSIONS)}')
    file_size = path.stat().st_size
    if not file_size:
        raise ProgripError("The file is empty")
    if file_size > config.max_file_bytes:
        limit = config.max_file_bytes / GIBIBYTE
        raise ProgripError(f"The file size is {file_size / GIBIBYTE:.1f} GiB, and the limit is {limit:g} GiB")
    try:
        if extension == ".3mf":
            return three_mf.validate_three_mf(path, config.max_file_bytes)
        return _VALIDATORS[extension](path, scratch_directory / path.name)
    except json.JSONDecodeError as error:
        raise ProgripError(f"The file's JSON is damaged or cut short ({error})") from error
    except _PARSE_ERRORS as error:
        raise ProgripError(f"The file is damaged or cut short, or is not {extension[1:].upper()}") from error
