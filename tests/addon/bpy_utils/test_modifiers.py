"""Per-component modifiers stay live on the parts."""

from pathlib import Path

import bpy
import pytest

from progrip_blender.bpy_utils import modifiers
from progrip_blender.extraction import reader
from progrip_blender.storage import schema
from tests.fixtures.scene_models import (
    BOX_FACES,
    add_random_attribute,
    assert_corners_equal,
    convert_with_oracle,
    create_joined_boxes,
    get_mesh_objects,
    read_visible_corners,
)

pytestmark = pytest.mark.usefixtures("scene")


@pytest.mark.parametrize("modifier_type", sorted(modifiers.PER_COMPONENT_MODIFIERS.keys() - {"TRIANGULATE"}))
@pytest.mark.parametrize("scale", [(3, 3, 3), (1, 2, 3)])
def test_copy_modifiers_per_component_type_stays_live(modifier_type, scale):
    model = create_joined_boxes(smooth=True)
    model.scale = scale
    add_random_attribute(model, "crease_edge", "FLOAT", "EDGE")
    model.modifiers.new("Live", modifier_type)
    before = read_visible_corners()
    collection = convert_with_oracle([model])
    assert_corners_equal(
        before, read_visible_corners(), [] if modifier_type == "WIREFRAME" else ["normal"], tolerance=1e-3
    )
    assert all(
        obj.modifiers[-1].type == modifier_type and len(obj.data.polygons) == len(BOX_FACES)
        for obj in get_mesh_objects()
    )
    assert not schema.get_result_record(collection)["notes"]


@pytest.mark.parametrize(("method", "expected"), [("BEAUTY", ("Split",)), ("FIXED", ())])
def test_triangulate_modifier_fixed_diagonal_is_not_live(method, expected):
    model = create_joined_boxes()
    model.modifiers.new("Split", "TRIANGULATE").quad_method = method
    assert reader.read_snapshot(bpy.context, [model]).source_objects[0].live_modifiers == expected


def test_copy_modifiers_smooth_by_angle_stays_live():
    model = create_joined_boxes(smooth=True)
    libraries = Path(bpy.utils.system_resource("DATAFILES")).glob("assets/*/*.blend")
    (library,) = [path for path in libraries if path.stem in ("smooth_by_angle", "geometry_nodes_essentials")]
    with bpy.data.libraries.load(str(library)) as (_, loaded):
        loaded.node_groups = ["Smooth by Angle"]
    model.modifiers.new("Smooth by Angle", "NODES").node_group = loaded.node_groups[0]
    modifiers.set_modifier_input(model.modifiers[0], "Angle", 3.0)
    before = read_visible_corners()
    convert_with_oracle([model])
    assert_corners_equal(before, read_visible_corners())
    assert (
        [obj.modifiers.keys() for obj in get_mesh_objects()]
        == [model.modifiers.keys()] * 4
        == [["Smooth by Angle"]] * 4
    )
