"""Validation of the package of a 3MF file. lib3mf validates its content."""

import re
import zipfile
from pathlib import Path

from progrip_core.errors import ProgripError

from ..inventory import format_names
from .common import PreflightResult

_MODEL_MEMBER = re.compile(r"\[Content_Types]\.xml|.*\.(model|rels)|3D/.*\.(png|jpe?g|texture)|.*/", re.IGNORECASE)


def validate_three_mf(path: Path, max_bytes: int) -> PreflightResult:
    """Check that a package unpacks to at most `max_bytes`, and note its members other than models and textures."""
    try:
        with zipfile.ZipFile(path) as package:
            members = package.infolist()
    except zipfile.BadZipFile as error:
        raise ValueError(error) from error
    if (unpacked_bytes := sum(member.file_size for member in members)) > max_bytes:
        raise ProgripError(f"The file unpacks to {unpacked_bytes:,} bytes, and the limit is {max_bytes:,}")
    result = PreflightResult(path)
    if other_names := [member.filename for member in members if not _MODEL_MEMBER.fullmatch(member.filename)]:
        result.notes.append(f"Not read: thumbnails, slicer settings or other attachments, {format_names(other_names)}.")
    return result
