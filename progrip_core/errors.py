"""User-facing errors."""

import traceback
from pathlib import Path


class ProgripError(Exception):
    """Invalid input or an unsupported request. The one-line message is shown without a traceback."""


def format_error(error: Exception) -> str:
    """Return a one-line message for the user. For an unexpected exception, it includes the source location."""
    if isinstance(error, ProgripError):
        return str(error)
    if isinstance(error, OSError):
        return f"{error.strerror or error}{f': {Path(error.filename).name}' if error.filename else ''}"
    if isinstance(error, MemoryError):
        return "Out of memory. Close other programs, or convert less at a time"
    frame = traceback.extract_tb(error.__traceback__)[-1]
    last_line = str(error).strip().rpartition("\n")[2]
    return f"ProGRIP failed ({type(error).__name__} at {Path(frame.filename).name}:{frame.lineno}: {last_line})"
