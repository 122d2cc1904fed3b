"""Normalization of ASCII USD files. The importer module validates the coordinates of all USD formats."""

import re
from pathlib import Path

from .common import PreflightResult, normalize_text, read_prefix

_ASSET_REFERENCE = re.compile(rb"@([^@\n]{1,200})@")


def validate_usd(path: Path, copy_path: Path) -> PreflightResult:
    """List the assets of an ASCII USD file, and write a copy to `copy_path` if the file is not plain UTF-8."""
    if b"#usda" not in read_prefix(path, 32).replace(b"\0", b""):
        return PreflightResult(path)
    data = path.read_bytes()
    text = normalize_text(data)
    asset_paths = {reference: path.parent / reference.decode() for reference in _ASSET_REFERENCE.findall(text)}
    result = PreflightResult(path, sidecar_paths=list(asset_paths.values()))
    if text != data.replace(b"\r\n", b"\n"):
        for reference, asset_path in asset_paths.items():
            text = text.replace(b"@%b@" % reference, f"@{asset_path.as_posix()}@".encode())
        copy_path.write_bytes(text)
        result.path = copy_path
    return result
