from pathlib import Path

import numpy as np
import pytest

from progrip_core.errors import ProgripError
from progrip_core.languages.registry import get_language
from tests.fixtures.shape_programs import TABLE_PROGRAM


def test_parse_program_inverts_format_program(language):
    rng = np.random.default_rng(1)
    for program in (language.sample_program(rng) for _ in range(40)):
        assert language.parse_program(language.format_program(program)) == program


@pytest.mark.parametrize(
    "text",
    [
        "\ufeff" + TABLE_PROGRAM.replace("\n", "\r\n"),
        TABLE_PROGRAM.replace("\n", "  # note\n\n").replace(", ", ","),
        "".join(f"    {line}\n" for line in TABLE_PROGRAM.splitlines()),
    ],
)
def test_parse_program_other_layouts_give_the_same_program(text):
    language = get_language("shapeassembly")
    assert language.format_program(language.parse_program(text)) == TABLE_PROGRAM


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("csg2d", "", "one expression, got 0"),
        ("csg2d", "circle(8, 8, 9)", "out of range"),
        ("csg2d", "circle(8, 8, 8.0)", "non-negative integer"),
        ("csg2d", "union(circle(8, 8, 8))", "at least 2 operands"),
        ("csg2d", "union(circle(8, 8, 8), 3)", "got 3"),
        ("csg2d", f"union({'circle(8, 8, 8), ' * 8})", "15 tokens"),
        ("csg2d", "\ncircle(8, 8, 8", "Line 2"),
        ("csg3d", "box(1, 2, 3, 4, 5, 32)", "32 is out of range"),
        ("csg3d", "box(9, 2, 3, 4, 5, 6)", "2 is out of range or not allowed after box 9"),
        ("csg3d", "box(1, 2, 3)", "incomplete"),
        ("csg3d", "union(box(1, 2, 3), box(1, 2, 3, 4, 5, 6))", "number of arguments"),
        ("csg3d", "cone(1, 2, 3, 4, 5, 6)", "'cone'"),
        ("csg3d", "import os", "expected a call"),
        ("shapeassembly", "bbox(30, 20, 16)", "incomplete"),
        ("shapeassembly", TABLE_PROGRAM.replace("top, c1, 1,", "top, c3, 1,"), "'c3' is out of range"),
        ("shapeassembly", TABLE_PROGRAM.replace("reflect(c2", "reflect(c1"), r"Expected reflect\(c2, x\)"),
        ("shapeassembly", TABLE_PROGRAM.replace("x, 2, 14", "x, 5, 14"), "5 is out of range"),
    ],
)
def test_parse_program_malformed_text_raises(name, text, message):
    with pytest.raises(ProgripError, match=message):
        get_language(name).parse_program(text)


def test_docs_page_on_a_fourth_language_quotes_the_tested_example():
    root = Path(__file__).parents[3]
    assert (root / "examples/tiers_language.py").read_text() in (root / "docs/development/languages.md").read_text()
