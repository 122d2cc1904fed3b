import pytest

from tests.fixtures.exact_meshes import (
    displace_vertex,
    flip_faces,
    infer_and_validate,
    join_meshes,
    make_rock,
    make_table,
    transform_mesh,
)

ROCK = make_rock(0)


def make_pair(second):
    return join_meshes(ROCK, transform_mesh(second, (3, 0, 0)))


@pytest.mark.parametrize(
    ("mesh", "settings", "expected_text"),
    [
        (ROCK, {}, "one connected piece"),
        (make_table(), {"find": "loose"}, "--find all"),
        (make_pair(make_rock(1)), {}, "its 2 pieces"),
        (make_pair(displace_vertex(ROCK, 0, (0.02, 0.02, 0.02))), {}, "closest copy differs"),
        (make_pair(ROCK), {"smallest_part": 90}, "Smallest Part (90%)"),
        (make_pair(flip_faces(ROCK)), {}, "--flip-inside-out"),
    ],
)
def test_explain_missing_links_nothing_linked_names_cause(mesh, settings, expected_text):
    (note,) = infer_and_validate(mesh, **settings).notes
    assert note.startswith("Nothing is linked") and expected_text in note


@pytest.mark.parametrize("link", [True, False])
def test_explain_missing_links_linked_or_disabled_adds_no_note(link):
    assert infer_and_validate(make_pair(ROCK), link=link).notes == []
