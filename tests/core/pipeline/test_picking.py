"""Masks at a point of a fused table, and cutting them out."""

from dataclasses import replace

import numpy as np
import pytest

from progrip_core.errors import ProgripError
from progrip_core.fused.predictions import SurfacePredictions
from progrip_core.geometry.mesh import Mesh
from progrip_core.pipeline import picking
from progrip_core.pipeline.inference import infer
from progrip_core.result import Source
from progrip_core.settings import Settings
from tests.fixtures.fused_meshes import LEG_POSITIONS, make_fused_table

pytestmark = pytest.mark.slow

LEG_POINTS = [np.array([x + 0.035, y, -0.05]) for x, y in LEG_POSITIONS]


def ignore_progress(stage, fraction):
    pass


def prepare_table():
    return picking.prepare_picking(Source(make_fused_table()), 0, Settings(), ignore_progress)


def cut_table(*clicks):
    return picking.cut_picked_part(Source(make_fused_table()), 0, list(clicks), Settings(), ignore_progress)


def test_compute_hover_mask_on_a_leg_is_that_leg():
    key, face_patches = prepare_table()
    centers = make_fused_table().face_centers
    expected = (centers[:, 0] < 0) & (centers[:, 1] < 0) & (centers[:, 2] < 0.24)
    mask, level = picking.compute_hover_mask(key, LEG_POINTS[0], 0, None)
    assert level == 0
    assert (mask[face_patches] & expected).sum() > 0.9 * (mask[face_patches] | expected).sum()


def test_compute_hover_mask_clamps_the_level_and_resets_it_outside_the_scope():
    key, _ = prepare_table()
    smallest, min_level = picking.compute_hover_mask(key, LEG_POINTS[0], -99, None)
    largest, max_level = picking.compute_hover_mask(key, LEG_POINTS[0], 99, None)
    assert -8 < min_level <= 0 < max_level < 8
    assert largest.sum() > 2 * smallest.sum()
    assert picking.compute_hover_mask(key, LEG_POINTS[3], 1, smallest)[1] == 0
    assert picking.compute_hover_mask("another key", LEG_POINTS[0], 0, None) is None


def test_picking_and_other_granularities_do_not_run_the_encoder_again(monkeypatch):
    prepare_table()
    monkeypatch.setattr(SurfacePredictions, "__init__", lambda *_: pytest.fail("The encoder ran again"))
    result, indices = cut_table((LEG_POINTS[0], 0, False))
    assert [len(result.built[index].origins) for index in indices] == [4]
    assert len(infer(Source(make_fused_table()), Settings(granularity=0.7)).built) > 1


def test_granularity_on_two_fused_objects_does_not_run_the_encoder_again(monkeypatch):
    table = make_fused_table()
    triangles = np.vstack([table.triangles, table.triangles + len(table.vertices)])
    mesh = Mesh.from_faces(np.vstack([table.vertices, table.vertices * (1, 1.3, 0.9) + (2, 0, 0)]), triangles)
    source = Source(mesh, face_objects=np.repeat([0, 1], len(table.triangles)))
    infer(source, Settings(link=False, cap=False))
    monkeypatch.setattr(SurfacePredictions, "__init__", lambda *_: pytest.fail("The encoder ran again"))
    assert len(infer(source, Settings(link=False, cap=False, granularity=0.6)).built) > 2


def test_cut_picked_part_that_the_network_does_not_propose_finds_its_instances(monkeypatch):
    key, _ = prepare_table()
    predictions = picking._pickers[key]._segmenter._predictions
    masks = predictions.masks
    low_scores = replace(masks, instance_scores=masks.instance_scores / 10, union_scores=masks.union_scores / 10)
    monkeypatch.setattr(predictions, "masks", low_scores)
    result, indices = cut_table((LEG_POINTS[0], 0, False))
    assert [len(result.built[index].origins) for index in indices] == [4]


def test_cut_picked_part_with_everything_subtracted_raises():
    with pytest.raises(ProgripError, match="Nothing is left"):
        cut_table((LEG_POINTS[0], 0, False), (LEG_POINTS[0], 0, True))
