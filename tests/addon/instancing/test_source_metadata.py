"""Properties, vertex groups, material slots, asset marks and render settings reach the parts."""

import bpy
import pytest

from progrip_blender.bpy_utils.collection_membership import exclude_from_light_linking, find_light_excluded_objects
from progrip_blender.storage import source_objects
from tests.fixtures.scene_evaluation import finalize_and_reload
from tests.fixtures.scene_models import (
    add_materials,
    add_scene_object,
    assert_corners_equal,
    convert_with_oracle,
    create_joined_boxes,
    get_mesh_objects,
    read_visible_corners,
)

pytestmark = pytest.mark.usefixtures("scene")


def test_build_result_metadata_survives_source_deletion(tmp_path):
    model = create_joined_boxes()
    for owner in (model, model.data):
        owner["mass"] = 2.5
        owner.id_properties_ui("mass").update(description="In kilograms", min=0, max=9)
    model.property_overridable_library_set('["mass"]', True)
    model.vertex_groups.new(name="Empty")
    add_materials(model, [1] * 28)
    model.cycles.is_caustics_caster = True
    model.lineart.usage = "EXCLUDE"
    finalize_and_reload(convert_with_oracle([model]), tmp_path)
    proxy = bpy.data.objects["Model"]
    assert proxy.is_property_overridable_library('["mass"]')
    assert len(proxy.children) == 4
    for obj in proxy.children:
        for owner in (proxy, obj.data):
            settings = owner.id_properties_ui("mass").as_dict()
            assert (owner["mass"], settings["description"], settings["max"]) == (2.5, "In kilograms", 9)
        assert obj.vertex_groups.keys() == ["Empty"]
        assert sorted(obj.material_slots.keys()) == ["Felt", "Oak", "Steel"]
        assert (obj.cycles.is_caustics_caster, obj.lineart.usage) == (True, "EXCLUDE")
    assert set(read_visible_corners()["material"].ravel()) == {"Steel"}


def test_build_result_conflicting_mesh_property_moves_to_proxy():
    models = [create_joined_boxes(name=name) for name in ("First", "Second")]
    for model in models:
        model.data["label"] = model.name
    convert_with_oracle(models)
    assert {obj.data["label"] for obj in get_mesh_objects()} == {"First"}
    assert bpy.data.objects["Second root"]["label"] == "Second"


def test_build_result_asset_is_appended_with_its_parts(tmp_path):
    model = create_joined_boxes()
    model.asset_mark()
    model.asset_data.description = "Four boxes"
    model.asset_data.tags.new("crate")
    expected_corners = read_visible_corners()
    finalize_and_reload(convert_with_oracle([model]), tmp_path)
    asset_data = bpy.data.objects["Model"].asset_data
    assert (asset_data.description, asset_data.tags.keys()) == ("Four boxes", ["crate"])
    bpy.ops.wm.read_homefile(use_empty=True, use_factory_startup=True)
    bpy.ops.wm.append(directory=str(tmp_path / "scene.blend" / "Object"), filename="Model")
    assert_corners_equal(expected_corners, read_visible_corners())


@pytest.mark.parametrize("weighted_vertices", [[], [0, 1], [8, 9]])
def test_build_result_live_modifier_keeps_vertex_group_without_members(weighted_vertices):
    model = create_joined_boxes()
    model.vertex_groups.new(name="Thick").add(weighted_vertices, 1, "REPLACE")
    solidify = model.modifiers.new("Shell", "SOLIDIFY")
    solidify.vertex_group = "Thick"
    solidify.thickness = 0.1
    expected_corners = read_visible_corners()
    convert_with_oracle([model], uvs="separate")
    assert_corners_equal(expected_corners, read_visible_corners(), [])


def test_build_result_light_linking_exclusion_is_kept_and_restored():
    model = create_joined_boxes()
    receivers = bpy.data.collections.new("Receivers")
    add_scene_object("Lamp", bpy.data.lights.new("Lamp", "SUN")).light_linking.receiver_collection = receivers
    receivers.objects.link(model)
    exclude_from_light_linking(receivers, model)
    result = convert_with_oracle([model])
    assert receivers.children[:] == [result]
    assert receivers.collection_children[0].light_linking.link_state == "EXCLUDE"
    source_objects.restore_sources(bpy.context, result)
    assert find_light_excluded_objects(receivers) == {model}
