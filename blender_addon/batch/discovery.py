"""Expansion of input arguments into files, and assignment of a unique output name to each."""

import glob
import os
import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from itertools import count, takewhile
from pathlib import Path, PurePosixPath

from progrip_core.errors import ProgripError
from progrip_core.files import walk_files

from ..io.formats import INPUT_EXTENSIONS
from .job import ConversionRecord, get_file_size

_SURROGATE_ESCAPE = re.compile("[\udc80-\udcff]")  # file name bytes that are not UTF-8, which exporters cannot write


def find_inputs(
    arguments: Sequence[str],
    output_directory: Path,
    previous_records: Iterable[ConversionRecord],
    extensions: Sequence[str] = INPUT_EXTENSIONS,
) -> dict[Path, PurePosixPath]:
    """Expand files, directories and glob patterns, the latter two to the files with `extensions`.

    Directories and patterns exclude earlier outputs. A missing file is included, so that only its own job fails.

    Returns:
        For each absolute input path, its path relative to the directory or pattern that matched it.

    Raises:
        ProgripError: If a directory or pattern matches no model.
    """
    previous_outputs = {output_directory / name for record in previous_records for name in record.written}
    inputs: dict[Path, PurePosixPath] = {}
    for argument in arguments:
        path = Path(argument).expanduser()
        root = _get_literal_prefix(path)
        if path.is_dir():
            root = path
            matches = [path]
        elif root == path or os.path.lexists(path):
            inputs.setdefault(_resolve_parent(path), PurePosixPath(path.name))
            continue
        else:
            names = glob.iglob(str(path.relative_to(root)), root_dir=root, recursive=True)  # noqa: PTH207
            matches = sorted(root / name for name in names)
        # An output directory inside the input directory contains results, not inputs.
        excludes_output_directory = not root.resolve().is_relative_to(output_directory)
        files = {_resolve_parent(file): file for match in matches for file in _walk_models(match, extensions)}
        model_paths = [
            file
            for file in files
            if file not in previous_outputs
            and not (excludes_output_directory and file.is_relative_to(output_directory))
        ]
        if not model_paths:
            raise ProgripError(f"There is no model in {argument}. ProGRIP reads {', '.join(extensions)}")
        for file in model_paths:
            inputs.setdefault(file, PurePosixPath(files[file].relative_to(root).as_posix()))
    return inputs


def assign_output_names(
    inputs: dict[Path, PurePosixPath], previous_records: Sequence[ConversionRecord]
) -> dict[Path, str]:
    """Return each input's relative path without its extension.

    Collisions are resolved by the input's directory, then by its extension, then by a number. A name that
    `previous_records` assigns to another input is never reused.
    """
    records_by_key: dict[str, list[ConversionRecord]] = defaultdict(list)
    for record in previous_records:
        records_by_key[_get_collision_key(PurePosixPath(record.output).with_suffix(""))].append(record)

    def is_available(name: str, path: Path) -> bool:
        key = _get_collision_key(name)
        return key not in used_keys and all(_is_record_of(record, path) for record in records_by_key.get(key, []))

    output_names: dict[Path, str] = {}
    used_keys: set[str] = set()
    # Inputs without a collision are named first, so that they keep their names.
    for group in sorted(_group_colliding_inputs(inputs, previous_records), key=len):
        common_directory = Path(os.path.commonpath([path.parent for path in group]))
        for path in sorted(inputs.keys() & group):
            has_sibling = any(other != path and other.parent == path.parent for other in group)
            stem = f"{path.stem}_{path.suffix[1:].lower()}" if has_sibling else path.stem
            subdirectory = path.parent.relative_to(common_directory).as_posix()
            base_name = _SURROGATE_ESCAPE.sub("_", str(inputs[path].parent / subdirectory / stem))
            candidates = (f"{base_name}_{number}" if number > 1 else base_name for number in count(1))
            output_names[path] = next(name for name in candidates if is_available(name, path))
            used_keys.add(_get_collision_key(output_names[path]))
    return output_names


def _is_record_of(record: ConversionRecord, path: Path) -> bool:
    """Return whether `path` is the record's input, also if it has been moved with its name and size unchanged."""
    previous_path = Path(record.input)
    if previous_path == path:
        return True
    signature = record.read.get(record.input)
    has_same_size = signature is not None and signature[0] == get_file_size(path)
    return previous_path.name == path.name and has_same_size and not previous_path.exists()


def _group_colliding_inputs(
    inputs: dict[Path, PurePosixPath], previous_records: Iterable[ConversionRecord]
) -> list[list[Path]]:
    groups: dict[str, list[Path]] = defaultdict(list)
    for path, relative_path in inputs.items():
        groups[_get_collision_key(relative_path.parent / relative_path.stem)].append(path)
    # The output of chair.fbx must not replace an earlier run's output of chair.obj from the same directory.
    for record in previous_records:
        path = Path(record.input)
        group = groups.get(_get_collision_key(PurePosixPath(record.output).with_suffix("")), [])
        if path not in inputs and any(path.parent == other.parent for other in group) and path.exists():
            group.append(path)
    return list(groups.values())


def _get_literal_prefix(pattern: Path) -> Path:
    """Return the leading components of `pattern` that contain no wildcard."""
    components = pattern.parts[1:] if pattern.anchor else pattern.parts
    return Path(pattern.anchor, *takewhile(lambda component: glob.escape(component) == component, components))


def _resolve_parent(path: Path) -> Path:
    """Make `path` absolute without following a symbolic link in its last component."""
    return path.parent.resolve() / path.name


def _walk_models(path: Path, extensions: Sequence[str]) -> Iterator[Path]:
    """Yield the model files below `path`, and unreadable directories so that each is reported by name."""
    return (entry for entry in walk_files(path) if entry.suffix.lower() in extensions or entry.is_dir())


def _get_collision_key(name: str | PurePosixPath) -> str:
    """Fold case and Unicode normalization, which Windows and macOS file systems ignore."""
    return unicodedata.normalize("NFC", str(name)).casefold()
