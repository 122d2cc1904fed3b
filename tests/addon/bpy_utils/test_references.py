"""Every pointer to a source follows it to its proxy and back."""

import bpy
import numpy as np
import pytest

from progrip_blender.bpy_utils.compat import enable_shader_nodes
from progrip_blender.editing import merge
from progrip_blender.progress import run_to_completion
from progrip_blender.storage import source_objects, source_view
from progrip_core.errors import ProgripError
from tests.fixtures.scene_evaluation import add_driver, finalize_and_reload, reload_file
from tests.fixtures.scene_models import add_scene_object, convert_with_oracle, create_joined_boxes, create_random_pose

pytestmark = pytest.mark.usefixtures("scene")


def add_pointers(model):
    camera = add_scene_object("Camera", bpy.data.cameras.new("Camera"))
    camera.constraints.new("TRACK_TO").target = model
    camera.constraints.new("LIMIT_LOCATION").space_object = model
    camera.data.dof.focus_object = model
    add_driver(camera.data, "lens", model, "location.x")
    camera["subject"] = model
    bpy.context.scene["shot"] = {"cast": [{"lead": model}]}
    bpy.context.view_layer["subject"] = model
    add_driver(bpy.context.scene, "gravity", model, "scale.z", 0)
    bpy.ops.object.armature_add()
    bpy.context.object.pose.bones[0].constraints.new("COPY_LOCATION").target = model
    other = create_joined_boxes(name="Other")
    other.modifiers.new("Mirror", "MIRROR").mirror_object = model
    other.modifiers.new("Project", "UV_PROJECT").projectors[0].object = model
    material = bpy.data.materials.new("Projected")
    other.data.materials.append(material)
    node = enable_shader_nodes(material).nodes.new("ShaderNodeTexCoord")
    node.name = "Coordinates"
    node.object = model
    add_driver(node.outputs[0], "default_value", model, "location.y", 0)


def read_pointers():
    objects = bpy.data.objects
    camera = objects["Camera"]
    tree = bpy.data.materials["Projected"].node_tree
    return {
        camera.constraints[0].target,
        camera.constraints[1].space_object,
        camera.data.dof.focus_object,
        camera["subject"],
        bpy.context.scene["shot"]["cast"][0]["lead"],
        bpy.context.view_layer["subject"],
        objects["Armature"].pose.bones[0].constraints[0].target,
        objects["Other"].modifiers["Mirror"].mirror_object,
        objects["Other"].modifiers["Project"].projectors[0].object,
        tree.nodes["Coordinates"].object,
        *(
            owner.animation_data.drivers[0].driver.variables[0].targets[0].id
            for owner in (camera.data, tree, bpy.context.scene)
        ),
    }


@pytest.fixture
def result():
    model = create_joined_boxes()
    model.location = 3, 1, 2
    add_pointers(model)
    return convert_with_oracle([model])


def test_retarget_references_after_source_deletion_point_at_proxy(result, tmp_path):
    finalize_and_reload(result, tmp_path)
    (proxy,) = read_pointers()
    assert (proxy.name, proxy.type, len(proxy.children)) == ("Model", "EMPTY", 4)
    np.testing.assert_allclose(proxy.matrix_world.translation, (3, 1, 2))


def test_retarget_references_source_view_and_restore_point_back(result, tmp_path):
    (result,) = reload_file(tmp_path)
    source = bpy.data.objects["Model"]
    source_view.show_source(bpy.context, result)
    assert read_pointers() == {source}
    source_view.show_result(bpy.context, result)
    assert read_pointers() == {bpy.data.objects["Model root"]}
    source_objects.restore_sources(bpy.context, result)
    assert read_pointers() == {source}


def test_retarget_references_between_sources_link_proxies_and_keep_sources():
    leader = create_joined_boxes(name="Leader")
    follower = create_joined_boxes(name="Follower")
    follower.constraints.new("COPY_LOCATION").target = leader
    add_driver(leader, "location", leader, "scale.x", 2)
    convert_with_oracle([leader, follower])
    leader_proxy = bpy.data.objects["Leader root"]
    assert bpy.data.objects["Follower root"].constraints[0].target == leader_proxy
    assert leader_proxy.animation_data.drivers[0].driver.variables[0].targets[0].id == leader_proxy
    assert follower.constraints[0].target == leader


def test_retarget_references_hook_keeps_rest_pose():
    model = create_joined_boxes()
    hook = create_joined_boxes(name="Hooked").modifiers.new("Hook", "HOOK")
    hook.object = model
    model.location.z = 5
    convert_with_oracle([model])
    assert hook.object.name == "Model root"
    np.testing.assert_array_equal(hook.matrix_inverse, np.eye(4))


def test_retarget_references_grease_pencil_layer_keeps_parent_and_pose(tmp_path):
    model = create_joined_boxes()
    model.location = 3, 1, 2
    bpy.context.view_layer.update()
    is_legacy = bpy.app.version < (4, 3)
    (bpy.ops.object.gpencil_add if is_legacy else bpy.ops.object.grease_pencil_add)()
    drawing_name = bpy.context.object.name
    matrix_name = "matrix_inverse" if is_legacy else "matrix_parent_inverse"
    layer = bpy.context.object.data.layers.new("Notes")
    layer.parent = model
    expected_matrix = np.array(getattr(layer, matrix_name))
    model.location.x = 5
    finalize_and_reload(convert_with_oracle([model]), tmp_path)
    layer = bpy.data.objects[drawing_name].data.layers["Notes"]
    assert (layer.parent.name, layer.parent.type, len(layer.parent.children)) == ("Model", "EMPTY", 4)
    np.testing.assert_allclose(getattr(layer, matrix_name), expected_matrix, atol=1e-6)
    assert layer.parent.location[:] == (5, 1, 2)


def test_join_result_referenced_instance_raises():
    models = [create_joined_boxes([create_random_pose(0)], name) for name in ("First", "Second")]
    add_scene_object("Follower").constraints.new("COPY_LOCATION").target = models[1]
    result = convert_with_oracle(models)
    with pytest.raises(ProgripError, match=r'"Second".*"Follower"'):
        run_to_completion(merge.join_result(bpy.context, result))
