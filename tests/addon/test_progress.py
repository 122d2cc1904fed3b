"""Mapping and draining generators."""

import pytest

from progrip_blender.progress import map_generator, run_to_completion


def generate_indices(events):
    try:
        yield from range(3)
        return "result"
    finally:
        events.append("closed")


def test_run_to_completion_on_mapped_generator_visits_each_item_and_returns_the_value():
    events = []
    assert run_to_completion(map_generator(generate_indices(events), events.append)) == "result"
    assert events == [0, 1, 2, "closed"]


def test_map_generator_when_closed_closes_the_inner_generator():
    events = []
    inner = generate_indices(events)
    outer = map_generator(inner, str)
    assert next(outer) == "0"
    outer.close()
    assert events == ["closed"]


def test_map_generator_when_conversion_raises_closes_the_inner_generator():
    events = []
    inner = generate_indices(events)
    with pytest.raises(ZeroDivisionError):
        next(map_generator(inner, lambda index: 1 / index))
    assert events == ["closed"]
