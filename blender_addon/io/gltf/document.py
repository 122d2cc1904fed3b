"""A glTF document in memory: its JSON, and the bytes of each buffer view."""

import base64
import json
import struct
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any
from urllib.parse import unquote

from progrip_core.errors import ProgripError

JsonObject = dict[str, Any]
Bytes = bytes | memoryview

MESHOPT_EXTENSIONS = ("EXT_meshopt_compression", "KHR_meshopt_compression")
ALIGNMENT_BYTES = 4

_GLB_HEADER = struct.Struct("<4sII")  # magic, version, file length
_CHUNK_HEADER = struct.Struct("<I4s")  # length, type
_MAX_GLB_BYTES = 2**32 - 1


@dataclass
class GltfDocument:
    """A document whose buffers are split into views, so that views can be added and removed.

    Attributes:
        root: The JSON. The `buffer` and `byteOffset` of its views are assigned by `write_glb`.
        view_data: The stored bytes of each buffer view, which are compressed if it has a meshopt extension.
        trailing_chunks: The GLB chunks of other types than JSON and BIN, with their headers.
        has_restored_integers: Whether the file writes integers as 12.0, which is valid but which Blender rejects.
    """

    root: JsonObject = field(default_factory=lambda: {"asset": {"version": "2.0"}})
    view_data: list[Bytes] = field(default_factory=list)
    trailing_chunks: bytes = b""
    has_restored_integers: bool = False

    def get_elements(self, collection: str) -> list[JsonObject]:
        """Return a top-level array such as "nodes", or an empty list if it is absent."""
        return self.root.get(collection, [])

    def add_element(self, collection: str, element: JsonObject) -> int:
        """Append to a top-level array, and return the element's index."""
        self.root.setdefault(collection, []).append(element)
        return len(self.root[collection]) - 1

    def add_view(self, data: Bytes, **properties: Any) -> int:
        """Append a buffer view, and return its index."""
        self.view_data.append(data)
        return self.add_element("bufferViews", {"buffer": 0, "byteLength": len(data), **properties})

    def iterate_primitives(self) -> Iterator[JsonObject]:
        """Yield the primitives of all meshes."""
        for mesh in self.get_elements("meshes"):
            yield from mesh["primitives"]

    def get_external_paths(self, directory: Path) -> list[Path]:
        """Return the files that its buffers and images refer to, given the directory of its own file."""
        resources = [*self.get_elements("buffers"), *self.get_elements("images")]
        return [path for resource in resources if (path := get_external_path(resource, directory))]

    def remove_extension_declaration(self, name: str) -> None:
        """Remove an extension from `extensionsUsed` and `extensionsRequired`."""
        for key in ("extensionsUsed", "extensionsRequired"):
            if name in self.root.get(key, ()):
                self.root[key] = [other for other in self.root[key] if other != name]
                if not self.root[key]:
                    del self.root[key]


def get_extension(element: JsonObject, *names: str) -> JsonObject | None:
    """Return the first of the named extensions that the element has."""
    extensions = element.get("extensions", {})
    return next((extensions[name] for name in names if name in extensions), None)


def remove_extension(element: JsonObject, *names: str) -> None:
    """Remove the named extensions from an element, and `extensions` itself if that empties it."""
    if get_extension(element, *names) is not None:
        element["extensions"] = {name: value for name, value in element["extensions"].items() if name not in names}
        if not element["extensions"]:
            del element["extensions"]


def compute_json_key(value: Any) -> str:
    """Return a string that is equal for equal JSON values."""
    return json.dumps(value, sort_keys=True)


def get_external_path(resource: JsonObject, directory: Path) -> Path | None:
    """Return the file that a buffer or an image refers to, or None if it is embedded."""
    uri = resource.get("uri", "data:")
    return None if uri.startswith("data:") else directory / unquote(uri)


def decode_data_uri(uri: str) -> bytes:
    """Return the content of a base64 data URI."""
    return base64.b64decode(uri.partition(",")[2])


def read_document(path: Path) -> GltfDocument:
    """Read a .gltf or .glb file with its buffers. External images are not read.

    Raises:
        ProgripError: If the file or a buffer is missing or truncated.
        ValueError: If the file is not glTF.
    """
    content = path.read_bytes()
    if content.startswith(b"glTF"):
        text, binary_chunk, trailing_chunks = _split_chunks(memoryview(content))
    elif path.suffix.lower() == ".glb":
        raise ValueError(f"magic is {content[:4]!r}")
    else:
        text, binary_chunk, trailing_chunks = content, b"", b""
    document = GltfDocument(_parse_json(text), trailing_chunks=trailing_chunks)
    if any(isinstance(accessor["count"], float) for accessor in document.get_elements("accessors")):
        document.root = _restore_integers(document.root)
        document.has_restored_integers = True
    buffers = [_read_buffer(buffer, path.parent, binary_chunk) for buffer in document.get_elements("buffers")]
    for view in document.get_elements("bufferViews"):
        stored_range = get_extension(view, *MESHOPT_EXTENSIONS) or view
        start = stored_range.get("byteOffset", 0)
        data = buffers[stored_range["buffer"]][start : start + stored_range["byteLength"]]
        if len(data) < stored_range["byteLength"]:
            raise ProgripError(f"The file is cut short: buffer view {len(document.view_data)} exceeds its buffer")
        document.view_data.append(data)
    return document


def write_glb(document: GltfDocument, path: Path) -> None:
    """Write the document with all of its views in the binary chunk.

    Raises:
        ProgripError: If it exceeds the size limit of the format.
    """
    blocks = _lay_out_buffers(document)
    # Lone surrogates are valid in JSON only as escapes.
    text = json.dumps(document.root, separators=(",", ":"), ensure_ascii=False).encode(errors="backslashreplace")
    text += b" " * (-len(text) % ALIGNMENT_BYTES)
    chunks: list[Bytes] = [_CHUNK_HEADER.pack(len(text), b"JSON"), text]
    binary_length = sum(map(len, blocks))
    file_length = _GLB_HEADER.size + sum(map(len, chunks)) + len(document.trailing_chunks)
    file_length += _CHUNK_HEADER.size + binary_length if blocks else 0
    if file_length > _MAX_GLB_BYTES:
        raise ProgripError(f"Cannot write {path.name}: it has {file_length:,} bytes, and a GLB holds at most 4 GiB")
    if blocks:
        chunks += [_CHUNK_HEADER.pack(binary_length, b"BIN\0"), *blocks]
    with path.open("wb") as file:
        file.writelines([_GLB_HEADER.pack(b"glTF", 2, file_length), *chunks, document.trailing_chunks])


def _parse_json(text: bytes) -> JsonObject:
    try:
        return json.loads(text)  # detects UTF-8, UTF-16 and UTF-32
    except UnicodeDecodeError:
        return json.loads(text.decode("cp1252", errors="replace"))


def _restore_integers(value: Any) -> Any:
    """Convert the whole numbers outside `extras` to integers."""
    if isinstance(value, dict):
        return {key: child if key == "extras" else _restore_integers(child) for key, child in value.items()}
    if isinstance(value, list):
        return list(map(_restore_integers, value))
    return int(value) if isinstance(value, float) and value.is_integer() and abs(value) <= _MAX_GLB_BYTES else value


def _split_chunks(content: memoryview) -> tuple[bytes, Bytes, bytes]:
    """Return a GLB's JSON text, its binary chunk, and its other chunks with their headers."""
    _, _, file_length = _GLB_HEADER.unpack_from(content)
    if len(content) < file_length:
        raise ProgripError(f"The file is cut short: it has {len(content):,} of {file_length:,} bytes")
    chunks: dict[bytes, Bytes] = {}
    trailing_chunks = b""
    offset = _GLB_HEADER.size
    while offset < file_length:
        length, chunk_type = _CHUNK_HEADER.unpack_from(content, offset)
        end = offset + _CHUNK_HEADER.size + length
        if end > len(content):
            raise ProgripError(f"The file is cut short: the chunk at byte {offset:,} exceeds it")
        if chunk_type in (b"JSON", b"BIN\0"):
            chunks[chunk_type] = content[end - length : end]
        else:
            trailing_chunks += content[offset:end]
        offset = end
    return bytes(chunks[b"JSON"]), chunks.get(b"BIN\0", b""), trailing_chunks


def _read_buffer(buffer: JsonObject, directory: Path, binary_chunk: Bytes) -> memoryview:
    if (get_extension(buffer, *MESHOPT_EXTENSIONS) or {}).get("fallback"):
        return memoryview(b"")
    if not (path := get_external_path(buffer, directory)):
        return memoryview(decode_data_uri(buffer["uri"]) if "uri" in buffer else binary_chunk)
    if not path.is_file():
        raise ProgripError(f"The buffer file {path.name} is missing")
    if path.stat().st_size < buffer["byteLength"]:
        raise ProgripError(f"The buffer file {path.name} is cut short")
    return memoryview(path.read_bytes())


def _lay_out_buffers(document: GltfDocument) -> list[Bytes]:
    """Assign each view its range in buffer 0, and return the blocks of that buffer.

    A compressed view also gets a range in buffer 1, which has no data and receives the decoder's output.
    """
    blocks: list[Bytes] = []
    lengths = [0, 0]

    def allocate_range(byte_range: JsonObject, buffer_index: int) -> None:
        byte_range["buffer"] = buffer_index
        if lengths[buffer_index] or "byteOffset" in byte_range:
            byte_range["byteOffset"] = lengths[buffer_index]
        lengths[buffer_index] += byte_range["byteLength"] + -byte_range["byteLength"] % ALIGNMENT_BYTES

    used_extensions = set()
    for view, data in zip(document.get_elements("bufferViews"), document.view_data, strict=True):
        blocks += [data, bytes(-len(data) % ALIGNMENT_BYTES)]
        compression = get_extension(view, *MESHOPT_EXTENSIONS)
        allocate_range(compression or view, 0)
        if compression:
            allocate_range(view, 1)
            used_extensions |= view["extensions"].keys() & MESHOPT_EXTENSIONS

    first_buffer = next(iter(document.root.pop("buffers", [])), {})
    first_buffer.pop("uri", None)
    remove_extension(first_buffer, *MESHOPT_EXTENSIONS)
    if blocks:
        document.add_element("buffers", first_buffer | {"byteLength": lengths[0]})
    if used_extensions:
        fallback = {name: {"fallback": True} for name in sorted(used_extensions)}
        document.add_element("buffers", {"byteLength": lengths[1], "extensions": fallback})
        required = [*document.root.get("extensionsRequired", []), *fallback]
        document.root["extensionsRequired"] = list(dict.fromkeys(required))
    for name in set(MESHOPT_EXTENSIONS) - used_extensions:
        document.remove_extension_declaration(name)
    return blocks
