"""Validation of FBX files, and the metadata and precision that Blender's importers discard."""

import re
from pathlib import Path

import numpy as np

from progrip_core.errors import ProgripError
from progrip_core.geometry.arrays import FloatArray

from ...bpy_utils.compat import has_native_fbx_importer
from ...bpy_utils.custom_properties import select_scalar_properties
from .. import fbx_document
from ..fbx_document import FbxDocument, find_elements, get_properties
from .common import PreflightResult, normalize_text, read_prefix, validate_finite_coordinates
from .fbx_nodes import recenter_models

_ASCII_VERTICES = re.compile(rb"\bVertices:\s*(?:\*\d+\s*\{\s*a:)?\s*([-+.\d][-+.,\deE\s]*\d)")
_ASCII_HEADER_END = re.compile(rb"(?m)^(?!FBXHeaderExtension)\w+:|\Z")  # the second top-level element
_USER_PROPERTY_LENGTH = 5  # a name, type, label, flags, and one value


def validate_fbx(path: Path, copy_path: Path) -> PreflightResult:
    """Check an FBX file's signature, and write a copy to `copy_path` if it is text but not plain UTF-8.

    For the legacy importer, the file must be binary, complete and finite too.
    """
    if b"FBX" not in read_prefix(path).replace(b"\0", b""):
        raise ValueError("no FBX signature")
    result = PreflightResult(path)
    if _is_binary(path):
        header = fbx_document.read_binary_header(path)
        for positions in () if has_native_fbx_importer() else read_fbx_positions(path):
            validate_finite_coordinates(positions)
    elif has_native_fbx_importer():
        data = path.read_bytes()
        if (text := normalize_text(data)) != data.replace(b"\r\n", b"\n"):
            copy_path.write_bytes(text)
            result.path = copy_path
            result.sidecar_paths = _find_textures(fbx_document.parse_text_document(text), path.parent)
        header = fbx_document.parse_text_document(_ASCII_HEADER_END.split(text, maxsplit=1)[0])
    else:
        raise ProgripError("The file is ASCII FBX, which needs Blender 4.5 or newer. Or export it as binary FBX")
    result.scene_properties = _read_scene_properties(header)
    return result


def write_recentered_copy(preflight: PreflightResult, copy_path: Path) -> bool:
    """If the models are distant, make `preflight` refer to a copy with them at the origin, and return True."""
    if _is_binary(preflight.path):
        document = fbx_document.read_binary_document(preflight.path)
    else:
        document = fbx_document.parse_text_document(preflight.path.read_bytes())
    preflight.origin = recenter_models(document.root)
    if preflight.origin.any():
        preflight.sidecar_paths += _find_textures(document, preflight.path.parent)
        fbx_document.write_document(document, copy_path)
        preflight.path = copy_path
    return bool(preflight.origin.any())


def read_fbx_positions(path: Path) -> list[FloatArray]:
    """Return each mesh's (V, 3) float64 positions, which Blender's importers round to float32."""
    if not _is_binary(path):
        arrays = (text.split(b",") for text in _ASCII_VERTICES.findall(normalize_text(path.read_bytes())))
        return [np.array(values, np.float64).reshape(-1, 3) for values in arrays]
    sections = fbx_document.read_binary_document(path).root.elems
    elements = (element for section in sections for record in section.elems for element in record.elems)
    return [np.array(element.props, np.float64).reshape(-1, 3) for element in elements if element.id == b"Vertices"]


def _find_textures(document: FbxDocument, directory: Path) -> list[Path]:
    """Return the existing files of the relative texture paths, which an importer cannot resolve from a copy."""
    elements = find_elements(document.root, b"Objects", b"Texture", b"RelativeFilename")
    paths = (directory / element.props[0].decode(errors="replace").replace("\\", "/") for element in elements)
    return [path for path in paths if path.is_file()]


def _is_binary(path: Path) -> bool:
    return read_prefix(path).startswith(fbx_document.BINARY_SIGNATURE)


def _read_scene_properties(header: FbxDocument) -> dict[str, object]:
    """Return the user properties of the document, such as its copyright notice."""
    properties = {
        name.decode(errors="replace"): entry.props[-1]
        for info in find_elements(header.root, b"FBXHeaderExtension", b"SceneInfo")
        for name, entry in get_properties(info).items()
        if entry.id == b"P" and len(entry.props) == _USER_PROPERTY_LENGTH and b"U" in entry.props[3]
    }
    return select_scalar_properties(
        {
            name: value.decode(errors="replace") if isinstance(value, bytes) else value
            for name, value in properties.items()
        }
    )
