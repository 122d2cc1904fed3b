"""The origins of a result's objects."""

import numpy as np
import pytest

from benchmarks.datasets import pattern_shapes as shapes
from tests.fixtures import pattern_models as models
from tests.fixtures.ui_models import get_instance_groups, get_world_vertices, ops

pytestmark = pytest.mark.slow
CORNERS = (shapes.make_mirror(shapes.X), shapes.make_mirror(shapes.Y))


def convert_and_get_instances(*solids):
    models.create_object(solids)
    ops.infer(find="loose")
    return get_instance_groups()[0]


def get_origins(instances):
    return np.array([obj.matrix_world.translation for obj in instances])


@pytest.mark.parametrize("leg_height", [0.7, 0.74])
def test_infer_leg_has_origin_under_top_and_stays_attached_when_scaled(leg_height):
    leg = shapes.create_box((0.5, 0.3, leg_height / 2), (0.06, 0.06, leg_height))
    top = shapes.create_box((0, 0, 0.75), (1.2, 0.8, 0.1))
    legs = convert_and_get_instances(shapes.PatternSolid(leg, CORNERS), shapes.PatternSolid(top))
    np.testing.assert_allclose(np.abs(get_origins(legs)), [[0.5, 0.3, 0.7]] * 4, atol=1e-5)
    legs[0].scale *= 0.5
    assert get_world_vertices(legs[0])[:, 2].max() >= 0.7 - 1e-5


def test_infer_rung_between_equal_rails_has_origin_at_center():
    rungs = convert_and_get_instances(*models.create_shape("ladder"))
    np.testing.assert_allclose(get_origins(rungs)[:, :2], 0, atol=1e-5)


def test_infer_wheel_with_odd_side_count_has_origin_on_axle():
    wheel = shapes.trimesh.creation.cylinder(0.2, segment=[(0.5, 0.3, 0), (0.5, 0.4, 0)], sections=7)
    body = shapes.create_box((0, 0, 0.2), (1.6, 0.6, 0.3))
    wheels = convert_and_get_instances(shapes.PatternSolid(wheel, CORNERS), shapes.PatternSolid(body))
    np.testing.assert_allclose(np.abs(get_origins(wheels)), [[0.5, 0.35, 0]] * 4, atol=1e-5)
    for obj in wheels:  # One of its own axes is the axle.
        assert np.abs(np.array(obj.matrix_world)[1, :3]).max() == pytest.approx(1, abs=1e-5)
