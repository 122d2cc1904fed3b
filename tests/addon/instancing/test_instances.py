"""Unsafe instances are not linked."""

import pytest

from tests.fixtures.scene_models import (
    assert_corners_equal,
    convert_with_oracle,
    create_joined_boxes,
    get_mesh_objects,
    infer_box_result,
    make_partition_oracle,
    read_visible_corners,
)

pytestmark = pytest.mark.usefixtures("scene")


def test_collect_scene_parts_live_modifier_prevents_cuts():
    model = create_joined_boxes()
    model.modifiers.new("Round", "SUBSURF")
    before = read_visible_corners()
    convert_with_oracle([model], make_partition_oracle(range(3), range(3, 14), range(14, 28)))
    assert_corners_equal(before, read_visible_corners())
    assert len(get_mesh_objects()) == 2


def test_collect_scene_parts_scaled_error_above_tolerance_is_unlinked():
    def infer(source):
        result = infer_box_result(source)
        result.program.parts[0].errors[3] = 0.99 * result.program.tolerance
        return result

    model = create_joined_boxes()
    model.scale.z = 3  # The longest side is horizontal, so the model size is unchanged.
    before = read_visible_corners()
    convert_with_oracle([model], infer)
    assert_corners_equal(before, read_visible_corners())
    assert sorted(obj.data.users for obj in get_mesh_objects()) == [1, 3, 3, 3]
