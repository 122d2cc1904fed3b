"""File discovery and atomic writes."""

import os
import secrets
from collections.abc import Iterator
from pathlib import Path

from progrip_core.errors import ProgripError


def walk_files(path: Path) -> Iterator[Path]:
    """Yield the files below a directory depth first in sorted order, or `path` itself if it is not a directory.

    Symbolic links are followed, and each directory is visited once. Hidden entries and the metadata that macOS adds to
    archives are skipped. An unreadable directory or a broken link is yielded, so that the caller can report it.
    """
    visited: set[Path] = set()

    def walk_entry(entry: Path) -> Iterator[Path]:
        if not (entry.is_dir() and os.access(entry, os.R_OK | os.X_OK)):
            yield entry
        elif (resolved := entry.resolve()) not in visited:
            visited.add(resolved)
            for child in sorted(entry.iterdir()):
                if not child.name.startswith(".") and child.name != "__MACOSX":
                    yield from walk_entry(child)

    return walk_entry(path)


def write_atomically(path: Path, data: bytes, parents: bool = False) -> None:
    """Write a file completely or not at all, even with concurrent writers.

    Args:
        path: Destination, which is replaced if it exists.
        data: File contents.
        parents: Whether to create missing parent directories.

    Raises:
        ProgripError: If the file cannot be written.
    """
    temporary_path = path.with_name(f".{secrets.token_hex(6)}.partial")
    try:
        if parents:
            path.parent.mkdir(parents=True, exist_ok=True)
        try:
            with temporary_path.open("wb") as file:
                file.write(data)
                file.flush()
                os.fsync(file)
            temporary_path.replace(path)
        finally:
            temporary_path.unlink(missing_ok=True)
    except OSError as error:
        raise ProgripError(f"Cannot write {path}: {error.strerror}") from error
