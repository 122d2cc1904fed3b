"""A text or binary FBX file as a tree of elements. Binary files use the parser and writer of Blender's exporter."""

import re
import struct
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

BINARY_SIGNATURE = b"Kaydara FBX Binary"
NAME_SEPARATOR = b"\0\1"  # between an object's name and its class in a binary file

_HEADER = struct.Struct("<23xI")  # the signature, and the version
_MIN_64_BIT_VERSION = 7500  # From this version, offsets have 8 bytes instead of 4.
_END_RECORD = bytes(25)
_TEXT_TOKEN = re.compile(
    rb';[^\n]*|(?P<key>[A-Za-z_][\w|]*):|"(?P<string>[^"]*)"|(?P<brace>[{}])|(?P<number>-?\d[\d.eE+-]*(?![^\s,{}]))'
    rb"|(?P<raw>\*\d+\s*\{[^}]*\}|[^\s,{}]+)"
)
_WRITERS_BY_TYPE_CODE = {
    **{"B": "bool", "C": "char", "Z": "int8", "Y": "int16", "I": "int32", "L": "int64", "F": "float32", "D": "float64"},
    **{"R": "bytes", "S": "string", "b": "bool_array", "c": "byte_array", "i": "int32_array", "l": "int64_array"},
    **{"f": "float32_array", "d": "float64_array"},
}


class FbxElement(NamedTuple):
    """A record, with the field names of Blender's parser."""

    id: bytes
    props: list[Any]  # In a text file, an array or a bare word is its source text, with the type code R.
    props_type: bytearray  # one type code for each of `props`
    elems: list["FbxElement"]


class FbxDocument(NamedTuple):
    """The content of a file."""

    root: FbxElement
    binary_version: int | None  # None for a text file


def create_element(identifier: bytes, type_codes: str, *values: Any) -> FbxElement:
    """Return an element without children."""
    return FbxElement(identifier, list(values), bytearray(type_codes.encode()), [])


def find_elements(element: FbxElement, *identifiers: bytes) -> list[FbxElement]:
    """Return the descendants at a path of identifiers."""
    elements = [element]
    for identifier in identifiers:
        elements = [child for parent in elements for child in parent.elems if child.id == identifier]
    return elements


def get_properties(element: FbxElement) -> dict[bytes, FbxElement]:
    """Return the entries of an object's property table by name. The values are the last of an entry's `props`."""
    tables = (table for table in element.elems if table.id in (b"Properties70", b"Properties60"))
    return {entry.props[0]: entry for table in tables for entry in table.elems}


def set_property(element: FbxElement, header: Sequence[bytes], type_codes: str, *values: Any) -> None:
    """Add or replace an entry of an object's property table. `header` is its name, type, label and flags."""
    name, type_name, _, flags = header
    if tables := find_elements(element, b"Properties60"):
        entry = create_element(b"Property", f"SSS{type_codes}", name, type_name, flags, *values)
    else:
        entry = create_element(b"P", f"SSSS{type_codes}", *header, *values)
        if not (tables := find_elements(element, b"Properties70")):
            tables = [create_element(b"Properties70", "")]
            element.elems.extend(tables)
    tables[0].elems[:] = [*(other for other in tables[0].elems if other.props[0] != name), entry]


def read_binary_document(path: Path) -> FbxDocument:
    """Parse a binary file, and raise ValueError if it is malformed."""
    from io_scene_fbx.parse_fbx import parse  # importable only after bpy has started

    try:
        return FbxDocument(*parse(str(path)))
    except OSError as error:  # the parser's exception type for malformed data
        raise ValueError(error) from error


def read_binary_header(path: Path) -> FbxDocument:
    """Parse only the first element of a binary file, which holds its metadata."""
    with path.open("rb") as file, tempfile.TemporaryDirectory() as directory:
        (version,) = _HEADER.unpack(file.read(_HEADER.size))
        end_offset = int.from_bytes(file.read(8 if version >= _MIN_64_BIT_VERSION else 4), "little")
        file.seek(0)
        header_path = Path(directory, "header.fbx")
        header_path.write_bytes(file.read(min(end_offset, path.stat().st_size)) + _END_RECORD)
        return read_binary_document(header_path)


def parse_text_document(text: bytes) -> FbxDocument:
    """Parse UTF-8 text, which may end before its last closing braces."""
    stack = [create_element(b"", "")]
    element = stack[0]
    for token in _TEXT_TOKEN.finditer(text):
        if token["key"]:
            element = create_element(token["key"], "")
            stack[-1].elems.append(element)
        elif token["brace"] == b"{":
            stack.append(element)
        elif token["brace"] and len(stack) > 1:
            stack.pop()
        elif token["number"]:
            is_integer = token["number"].removeprefix(b"-").isdigit()
            element.props.append(int(token["number"]) if is_integer else float(token["number"]))
            element.props_type.extend(b"L" if is_integer else b"D")
        elif token.lastgroup in ("string", "raw"):
            element.props.append(token[token.lastgroup])
            element.props_type.extend(b"S" if token.lastgroup == "string" else b"R")
    return FbxDocument(stack[0], None)


def write_document(document: FbxDocument, path: Path) -> None:
    """Write a document in the encoding that it was read from."""
    if document.binary_version is None:
        version = find_elements(document.root, b"FBXHeaderExtension", b"FBXVersion")[0].props[0]
        signature = b"; FBX %d.%d.0 project file\n" % (version // 1000, version % 1000 // 100)
        path.write_bytes(b"".join([signature, *_format_elements(document.root.elems)]))
    else:
        from io_scene_fbx import encode_bin

        encode_bin.write(str(path), _encode_element(document.root), document.binary_version)


def _format_elements(elements: list[FbxElement]) -> Iterator[bytes]:
    formats = {ord("S"): b'"%s"', ord("R"): b"%s"}
    for element in elements:
        values = zip(element.props, element.props_type, strict=True)
        yield element.id + b": " + b",".join(formats.get(code, b"%r") % value for value, code in values)
        if element.elems or not element.props:
            yield from (b" {\n", *_format_elements(element.elems), b"}")
        yield b"\n"


def _encode_element(element: FbxElement) -> Any:
    """Convert a tree of the parser's elements to the writer's."""
    from io_scene_fbx import encode_bin

    encoded = encode_bin.FBXElem(element.id)
    for value, type_code in zip(element.props, element.props_type, strict=True):
        getattr(encoded, f"add_{_WRITERS_BY_TYPE_CODE[chr(type_code)]}")(value)
    encoded.elems.extend(map(_encode_element, element.elems))
    return encoded
