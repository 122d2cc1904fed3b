"""The executors against programs that were worked out by hand."""

import numpy as np
import pytest

from progrip_core.languages.registry import get_language
from tests.fixtures.shape_programs import BRACE_PROGRAM, CARVED_PROGRAM, TABLE_PROGRAM, fill_regions

X, Y, Z = np.indices((32, 32, 32)) + 0.5


def execute_text(name, text):
    language = get_language(name)
    return language.execute_programs([language.parse_program(text)])[0].numpy()


def test_csg2d_square_has_its_circumradius():
    expected = np.zeros((64, 64), bool)
    expected[29:51, 13:35] = True  # Half of the side is 16 / sqrt(2) = 11.3.
    np.testing.assert_array_equal(execute_text("csg2d", "square(24, 40, 16)"), expected)


def test_csg2d_circle_and_triangle_have_their_pixel_rows():
    circle = execute_text("csg2d", "circle(8, 8, 8)")
    assert circle.sum(1)[:8].tolist() == [6, 10, 12, 14, 14, 16, 16, 16]
    assert circle.sum() == 208
    triangle = execute_text("csg2d", "triangle(32, 32, 8)")  # The apex is at row 24, and the base at row 36.
    assert triangle.sum(1)[23:37].tolist() == [0, 0, 2, 2, 4, 6, 6, 8, 8, 10, 10, 12, 14, 0]


@pytest.mark.parametrize(
    ("operator", "columns"), [("union", (13, 43)), ("intersection", (21, 35)), ("difference", (13, 21))]
)
def test_csg2d_operators_on_two_squares_give_rectangles(operator, columns):
    expected = np.zeros((64, 64), bool)
    expected[21:43, slice(*columns)] = True
    np.testing.assert_array_equal(
        execute_text("csg2d", f"{operator}(square(24, 32, 16), square(32, 32, 16))"), expected
    )


def test_csg3d_nested_program_matches_its_inequalities():
    dome = ((X - 16) / 10) ** 2 + ((Y - 16) / 10) ** 2 + ((Z - 17.5) / 13.5) ** 2 < 1
    cutter = ((X - 22.5) / 8.5) ** 2 + ((Y - 16) / 14) ** 2 + ((Z - 20) / 10) ** 2 < 1
    expected = (fill_regions(np.s_[1:31, 5:27, 1:12]) | dome) & ~fill_regions(np.s_[1:9, 9:20, 4:12])
    expected &= ~(fill_regions(np.s_[12:31, 1:31, 16:24]) & cutter)
    np.testing.assert_array_equal(execute_text("csg3d", CARVED_PROGRAM), expected)


def test_shapeassembly_attach_squeeze_reflect_and_translate_give_a_table():
    # The bounding box is [1, 31] x [6, 26] x [8, 24]. c2 is centered on (1 + 30 * 4/32, 6 + 20 * 5/32) = (4.75, 9.1).
    top = np.s_[1:31, 6:26, 22:24]
    squeezed_legs = [np.s_[x : x + 4, 8:10, 8:22] for x in (3, 25)]
    repeated_legs = [np.s_[x : x + 2, 24:26, 8:22] for x in (1, 15, 29)]
    expected = fill_regions(top, *squeezed_legs, *repeated_legs)
    np.testing.assert_array_equal(execute_text("shapeassembly", TABLE_PROGRAM), expected)


def test_shapeassembly_second_attachment_rotates_and_stretches():
    along, across = ((X - 16) + 3 * (Z - 16)) / 10**0.5, (3 * (X - 16) - (Z - 16)) / 10**0.5
    brace = (abs(along) < 1000**0.5 / 2) & (abs(across) < 1.5) & (abs(Y - 16) < 2)
    np.testing.assert_array_equal(execute_text("shapeassembly", BRACE_PROGRAM), brace | brace[::-1])


def test_execute_programs_batch_equals_single_programs(language):
    rng = np.random.default_rng(0)
    programs = [language.sample_program(rng) for _ in range(12)]
    for program, shape in zip(programs, language.execute_programs(programs), strict=True):
        assert shape.shape == language.grid_shape
        assert shape.any()
        assert shape.equal(language.execute_programs([program])[0])
