"""The Draco and meshopt codecs. Their packages are imported on first use, since most files need neither."""

import importlib
from typing import Any

import numpy as np

from progrip_core.errors import ProgripError

from .document import MESHOPT_EXTENSIONS, Bytes, GltfDocument, JsonObject, get_extension, remove_extension

DRACO_EXTENSION = "KHR_draco_mesh_compression"


def decode_view(document: GltfDocument, view_index: int) -> Bytes:
    """Return the uncompressed bytes of a buffer view."""
    data = document.view_data[view_index]
    if not (compression := get_extension(document.root["bufferViews"][view_index], *MESHOPT_EXTENSIONS)):
        return data
    layout = (compression["count"], compression["byteStride"], compression["mode"], compression.get("filter", "NONE"))
    try:
        return _import_codec("meshopt").decode_gltf_buffer(bytes(data), *layout).tobytes()
    except RuntimeError as error:
        raise ValueError(f"buffer view {view_index} is not valid meshopt data") from error


def replace_view_data(document: GltfDocument, view_index: int, data: Bytes) -> None:
    """Give a buffer view new, uncompressed bytes."""
    view = document.root["bufferViews"][view_index]
    remove_extension(view, *MESHOPT_EXTENSIONS)
    view["byteLength"] = len(data)
    document.view_data[view_index] = data


def encode_view(document: GltfDocument, view_index: int, element_bytes: int, is_index: bool, extension: str) -> None:
    """Compress a view of vertex attributes or of indices without loss, if that saves space.

    Args:
        document: The document to modify.
        view_index: An uncompressed view.
        element_bytes: The stride of its vertices, or the size of its indices.
        is_index: Whether it holds indices.
        extension: One of MESHOPT_EXTENSIONS.
    """
    data = document.view_data[view_index]
    if len(data) % element_bytes or not (element_bytes in (2, 4) if is_index else element_bytes % 4 == 0):
        return
    mode = "INDICES" if is_index else "ATTRIBUTES"
    rows = np.frombuffer(data, np.uint8).reshape(-1, element_bytes)
    encoded = _import_codec("meshopt").encode_gltf_buffer(
        rows.view(f"<u{element_bytes}")[:, 0] if is_index else rows, mode
    )
    compression = {
        "buffer": 0,
        "byteLength": len(encoded),
        "byteStride": element_bytes,
        "count": len(rows),
        "mode": mode,
    }
    if len(encoded) + len(str({extension: compression})) < len(data):
        document.root["bufferViews"][view_index].setdefault("extensions", {})[extension] = compression
        document.view_data[view_index] = encoded


def decode_draco(document: GltfDocument, compression: JsonObject) -> tuple[np.ndarray, dict[str, np.ndarray]]:
    """Return the indices (C,) and the attributes (V, width) that a primitive's Draco extension holds."""
    codec = _import_codec("DracoPy")
    try:
        decoded = codec.decode(bytes(document.view_data[compression["bufferView"]]))
    except (codec.FileTypeException, codec.EncodingFailedException) as error:
        raise ValueError(f"buffer view {compression['bufferView']} is not valid Draco data") from error
    values = {attribute["unique_id"]: attribute["data"] for attribute in decoded.attributes}
    attributes = {name: values[unique_id] for name, unique_id in compression["attributes"].items()}
    indices = np.ravel(decoded.faces) if hasattr(decoded, "faces") else np.arange(len(decoded.points))
    return indices, attributes


def _import_codec(package: str) -> Any:
    try:
        return importlib.import_module(package)
    except ImportError:
        raise ProgripError(
            f"The file is compressed, and its decoder, the package {package}, is not installed in this Python"
        ) from None
