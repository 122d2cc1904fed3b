"""Text formatting for user-facing messages."""

from collections.abc import Mapping


def format_count(count: int, noun: str, plural: str = "") -> str:
    """Format `count` with its noun, as in "1,200 parts". `plural` defaults to `noun` plus "s"."""
    if count != 1:
        noun = plural or f"{noun}s"
    return f"{count:,} {noun}"


def format_object_counts(object_count: int, part_count: int) -> str:
    """Format the size of a result, as in "7 objects from 4 parts". A part that occurs once is an object too."""
    objects = format_count(object_count, "object")
    if object_count == part_count:
        return f"{objects}, nothing linked"
    return f"{objects} from {format_count(part_count, 'part')}"


def describe_growth(added_bytes: int, causes: Mapping[str, int], default_cause: str) -> list[str]:
    """Return a note if `added_bytes` is positive. It lists the `causes` whose value is nonzero, or `default_cause`."""
    if added_bytes <= 0:
        return []
    listed_causes = "; ".join(cause for cause, count in causes.items() if count) or default_cause
    return [f"The output is {added_bytes:,} bytes larger than the input, for {listed_causes}."]
