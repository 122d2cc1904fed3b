"""Text summaries and preview.html. All text from input files is escaped, and the page allows no scripts."""

from collections.abc import Iterable
from html import escape
from urllib.parse import quote

from ..formatting import format_count, format_object_counts
from .job import ConversionRecord, get_preview_filename

_PAGE_HEADER = """<!doctype html>
<html lang="en">
<meta charset="utf-8">
<meta http-equiv="Content-Security-Policy" content="script-src 'none'">
<meta name="viewport" content="width=device-width, initial-scale=1">
<title>ProGRIP preview</title>
<style>
body { font: 15px/1.4 system-ui, sans-serif; margin: 1.5rem; color: #222; background: #f3f3f1 }
main { display: grid; gap: 1rem; grid-template-columns: repeat(auto-fill, minmax(min(32rem, 100%), 1fr)) }
section { background: white; border-radius: 6px; padding: 0 1rem; overflow-wrap: anywhere }
.failed { border-left: 5px solid #c0392b; grid-column: 1 / -1 }
h2 { font-size: 1rem }
img { width: 100%; aspect-ratio: 2 }
</style>
<h1>ProGRIP preview</h1>
<p>Before on the left, after on the right. Objects of one color share one mesh; gray does not repeat.</p>
"""


def format_record_summary(record: ConversionRecord) -> str:
    """Summarize a successful conversion in one line."""
    if record.scores:
        return ", ".join([record.language, *(f"{metric} {score:.3f}" for metric, score in record.scores.items())])
    if not record.parts:
        return "written with no mesh converted"
    summary = (
        f"{format_object_counts(record.copies, record.parts)}, "
        f"{format_count(record.faces_after, 'face')} stored for {record.faces_before:,}"
    )
    if record.worst_error is not None:
        summary += f", moved at most {100 * record.worst_error / record.size:.2f}%"
    return summary


def render_preview_page(records: Iterable[ConversionRecord]) -> str:
    """Return an HTML page with one section for each record, failures first."""
    sorted_records = sorted(records, key=lambda record: (record.status != "failed", record.output))
    sections = "".join(map(_render_section, sorted_records))
    return f"{_PAGE_HEADER}<main>\n{sections}</main>\n"


def _render_section(record: ConversionRecord) -> str:
    image = ""
    if record.status == "failed":
        title = record.input
        lines = [str(record.error)]
    else:
        title = record.output
        lines = [format_record_summary(record), *record.notes]
        preview_filename = get_preview_filename(record.output)
        if preview_filename in record.written:
            url = quote(preview_filename, errors="surrogateescape")
            image = f'<img src="{url}" alt="Before and after" loading="lazy">'
    paragraphs = "".join(f"<p>{escape(line)}</p>" for line in lines)
    return f'<section class="{escape(record.status)}"><h2>{escape(title)}</h2>{image}{paragraphs}</section>\n'
