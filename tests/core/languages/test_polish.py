import numpy as np
import pytest
import torch

from progrip_core.languages.box_search import find_best_box
from progrip_core.languages.polish import PolishConfig, polish_program
from progrip_core.languages.registry import get_language
from tests.fixtures.shape_programs import TABLE_PROGRAM, fill_regions


def test_find_best_box_two_blocks_returns_the_larger():
    gains = 2 * torch.from_numpy(fill_regions(np.s_[2:20, 3:9, 1:31], np.s_[25:30, 20:30, 5:9])).float() - 1
    assert find_best_box(gains, np.random.default_rng(0)).tolist() == [[2, 20], [3, 9], [1, 31]]


@pytest.mark.slow
def test_propose_edits_random_programs_stay_valid(language):
    rng = np.random.default_rng(0)
    shape = language.execute_programs([language.sample_program(rng)])[0]
    edited = [item for _ in range(30) for item in language.propose_edits(shape, language.sample_program(rng), rng)]
    assert len(edited) >= 20
    for program in edited:
        language.grammar.validate_program(program)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "initial", "expected"),
    [
        ("csg2d", "triangle(8, 8, 8)", "difference(circle(32, 32, 28), square(32, 32, 16))"),
        ("csg3d", "box(1, 2, 1, 2, 1, 2)", "difference(box(1, 31, 5, 27, 1, 20), box(5, 25, 9, 22, 3, 20))"),
        ("shapeassembly", "bbox(30, 20, 16); cuboid(c1, 1, 1, 1); attach(c1, top, bbox, 0, 0)", TABLE_PROGRAM),
    ],
)
def test_polish_program_from_a_wrong_program_reaches_the_shape(name, initial, expected):
    language = get_language(name)
    shapes = language.execute_programs([language.parse_program(expected)])
    program = polish_program(language, shapes[0], language.parse_program(initial), PolishConfig(100))
    assert language.execute_programs([program]).equal(shapes)
