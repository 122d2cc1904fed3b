"""The legacy code page of a text file, which the file does not declare."""

import re
from collections.abc import Callable
from contextlib import suppress

from charset_normalizer import from_bytes

# The Windows code pages, in order of preference. 932 is Japanese, 936 and 950 Chinese, and 949 Korean.
CODE_PAGES = ("cp1252", "cp1250", "cp1251", "cp932", "gbk", "cp950", "cp949", "cp1253", "cp1254", "cp1257", "cp874")

_NON_ASCII_LINE = re.compile(rb"(?m)^[^\x80-\xff\n]*+[\x80-\xff].*")
_NON_ASCII_RUN = re.compile(rb"[\x80-\xff]{3}")  # rare in Western European text


def extract_legacy_lines(data: bytes) -> bytes:
    """Return the non-ASCII lines of text in a legacy code page, or nothing if the text is ASCII or Unicode."""
    if data.isascii() or b"\0" in data:  # UTF-16 and UTF-32 have zero bytes.
        return b""
    with suppress(UnicodeDecodeError):
        data.decode()
        return b""
    return b"\n".join(dict.fromkeys(_NON_ASCII_LINE.findall(data.replace(b"\r", b"\n"))))


def select_code_page(lines: bytes, is_confirmed: Callable[[str], bool]) -> tuple[str, bool]:
    """Return the code page of `lines`, and whether it is confirmed or only a guess from their letters.

    Args:
        lines: The result of `extract_legacy_lines`.
        is_confirmed: Tests the decoded `lines`, for example by whether a file that they name exists.
    """
    for code_page in CODE_PAGES:
        with suppress(UnicodeDecodeError):
            if is_confirmed(lines.decode(code_page)):
                return code_page, True
    match = from_bytes(lines, cp_isolation=list(CODE_PAGES)).best() if _NON_ASCII_RUN.search(lines) else None
    return match.encoding if match else CODE_PAGES[0], False
