"""Validation and normalization of OBJ files and their material libraries."""

import re
from pathlib import Path, PureWindowsPath

import bpy

from progrip_core.errors import ProgripError
from progrip_core.validation import validate_triangle_count

from ..georeference import Y_UP_TO_Z_UP
from .code_pages import extract_legacy_lines, select_code_page
from .common import TRUNCATED_MESSAGE, PreflightResult, normalize_text, recenter_vertex_lines, validate_vertex_lines

_NUMERIC_STATEMENT = re.compile(rb"(?m)^[ \t]*(?!newmtl|map_)\w+(?:[ \t]+-?\d+(?:,\d+)?)+[ \t]*$")
_DEFAULT_GROUP_NAMES = {b"default", b"off", b"null", b"(null)"}
# Group 1 is the keyword with its options, and group 2 is the file name.
_TEXTURE_STATEMENT = re.compile(
    r"(?im)^([ \t]*(?:map_\w+|bump|disp|refl)"
    r"(?:[ \t]+-(?:(?:type|imfchan)[ \t]+\w+|[a-z_]+(?:[ \t]+(?:on|off|[-+]?[\d.]+(?:e[-+]?\d+)?)(?=\s))*))*"
    r"[ \t]+)(.*\S)"
)


def validate_obj(path: Path, copy_path: Path) -> PreflightResult:
    """Check an OBJ file, and write it to `copy_path` with one merged library if Blender would misread either."""
    data = path.read_bytes()
    decoder = _TextDecoder()
    text = _join_continued_lines(decoder.decode_obj(data, path))
    face_count = text.count(b"\nf ")
    validate_triangle_count(face_count)
    if not re.search(rb"(?:^|\n)[ \t]*v[ \t]", text):
        raise ValueError("no vertex statement")
    validate_vertex_lines(text, b"v")
    if _ends_in_partial_face(text):
        raise ProgripError(TRUNCATED_MESSAGE)

    text, origin = recenter_vertex_lines(text, b"v")
    result = PreflightResult(path, face_count, notes=decoder.notes, origin=Y_UP_TO_Z_UP @ origin)
    result.group_count = len(set(re.findall(rb"\ng[ \t]++(.*\S)", b"\n" + text)) - _DEFAULT_GROUP_NAMES)
    result.object_names = [name.decode() for name in re.findall(rb"\no[ \t]++(.*\S)", b"\n" + text)]
    needs_copy = text != data
    libraries: dict[Path, bytes] = {}
    for name in _find_library_names(text):
        library_paths = _find_material_libraries(path, name)
        if not library_paths:
            result.sidecar_paths.append(path.parent / name)
            result.notes.append(f'The material library "{name}" is missing.')
            continue
        result.sidecar_paths += library_paths
        needs_copy |= library_paths[0] != path.parent / name  # Blender would not find it
        for library_path in library_paths:
            library_data = library_path.read_bytes()
            libraries[library_path] = _replace_decimal_commas(decoder.decode_library(library_data, library_path))
            needs_copy |= libraries[library_path] != library_data

    if needs_copy:
        merged = b"\n".join(_resolve_texture_paths(library, file.parent) for file, library in libraries.items())
        copy_path.with_name("materials.mtl").write_bytes(merged + b"\n")
        copy_path.write_bytes(b"mtllib materials.mtl\n" + text + b"\n")
        result.path = copy_path
    return result


class _TextDecoder:
    """Converts an OBJ file and its libraries to UTF-8. Those that are not Unicode share one code page."""

    def __init__(self) -> None:
        self.notes: list[str] = []
        self._code_page = ""

    def decode_obj(self, data: bytes, path: Path) -> bytes:
        if not (lines := extract_legacy_lines(data)):
            return normalize_text(data)
        # The libraries' texture names are evidence too, if the OBJ file itself names no non-ASCII file.
        ascii_names = filter(str.isascii, _find_library_names(data))
        library_paths = [file for name in ascii_names for file in _find_material_libraries(path, name)]
        lines = b"\n".join([lines, *(extract_legacy_lines(file.read_bytes()) for file in library_paths)])
        self._select_code_page(lines, {path.parent, *(file.parent for file in library_paths)})
        return self._decode(data)

    def decode_library(self, data: bytes, path: Path) -> bytes:
        if not (lines := extract_legacy_lines(data)):
            return normalize_text(data)
        if not self._code_page:
            self._select_code_page(lines, {path.parent})
        return self._decode(data)

    def _select_code_page(self, lines: bytes, directories: set[Path]) -> None:
        def names_existing_file(text: str) -> bool:
            names = [*_find_library_names(text.encode()), *(match[2] for match in _TEXTURE_STATEMENT.finditer(text))]
            return any(
                _resolve_windows_path(directory, variant).is_file()
                for name in names
                for variant in (name.strip('"'), PureWindowsPath(name.strip('"')).name)
                for directory in directories
                if not variant.isascii()
            )

        self._code_page, is_confirmed = select_code_page(lines, names_existing_file)
        if not is_confirmed and re.search(rb"(?m)^[ \t]*[^#\s]", lines):  # Comments do not matter.
            self.notes.append(f"The names are not UTF-8, and were read as {self._code_page}.")

    def _decode(self, data: bytes) -> bytes:
        return normalize_text(data.decode(self._code_page, errors="replace").encode())


def _find_library_names(text: bytes) -> list[str]:
    arguments = dict.fromkeys(re.findall(rb"mtllib[ \t]+([^\r\n]*\S)", text))
    return [argument.decode(errors="replace").strip('"') for argument in arguments]


def _join_continued_lines(text: bytes) -> bytes:
    """Join lines that end in a backslash, except comments, where it ends a Windows directory name."""
    if b"\\\n" not in text:
        return text
    return re.sub(rb"(#.*)\\\n", rb"\1\n", text).replace(b"\\\n", b" ")


def _ends_in_partial_face(text: bytes) -> bool:
    last_line = text.rstrip().rpartition(b"\n")[2]
    tokens = last_line.partition(b"#")[0].split()
    if tokens[:1] != [b"f"]:
        return False
    corners = tokens[1:]
    return len(corners) < 3 or (not text.endswith(b"\n") and corners[-1].count(b"/") < corners[0].count(b"/"))


def _find_material_libraries(obj_path: Path, argument: str) -> list[Path]:
    """Resolve an `mtllib` argument, which is one name with spaces or several names.

    Like Blender's importer, this also tries the name of the OBJ file.
    """
    names = [argument, *argument.split(), PureWindowsPath(argument).name, f"{obj_path.stem}.mtl"]
    return list(filter(Path.is_file, (_resolve_windows_path(obj_path.parent, name) for name in names)))


def _replace_decimal_commas(library: bytes) -> bytes:
    return _NUMERIC_STATEMENT.sub(lambda match: match[0].replace(b",", b"."), library)


def _resolve_texture_paths(library: bytes, directory: Path) -> bytes:
    def resolve_statement(match: re.Match[str]) -> str:
        return match[1] + str(_resolve_windows_path(directory, match[2].strip('"')))

    return _TEXTURE_STATEMENT.sub(resolve_statement, library.decode()).encode()


def _resolve_windows_path(directory: Path, name: str) -> Path:
    """Resolve `name` case-insensitively and with either path separator."""
    return Path(bpy.path.resolve_ncase(str(directory / name.replace("\\", "/"))))
