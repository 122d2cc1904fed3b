"""Generated and Object texture coordinates survive conversion."""

import bpy
import numpy as np
import pytest

from progrip_blender.bpy_utils.compat import enable_shader_nodes
from progrip_blender.storage import schema, source_objects
from tests.fixtures.scene_models import (
    add_materials,
    add_scene_object,
    convert_with_oracle,
    create_joined_boxes,
    get_mesh_datablocks,
)

pytestmark = pytest.mark.usefixtures("scene")


def render_with_cycles(scene, path):
    scene.render.engine = "CYCLES"
    scene.render.filepath = str(path)
    scene.render.resolution_x = scene.render.resolution_y = 48
    scene.cycles.samples = 1
    scene.cycles.use_denoising = False
    bpy.ops.render.render(write_still=True)
    return np.array(bpy.data.images.load(str(path)).pixels)


@pytest.mark.slow
@pytest.mark.parametrize("coordinates", [None, "Generated", "Object"])
def test_material_remapper_procedural_texture_renders_unchanged(scene, tmp_path, coordinates):
    model = create_joined_boxes()
    add_materials(model, [0] * 28, ["Marble"])
    tree = enable_shader_nodes(bpy.data.materials["Marble"])
    nodes = tree.nodes
    links = tree.links
    noise = nodes.new("ShaderNodeTexNoise")
    links.new(noise.outputs["Color"], nodes["Material Output"].inputs["Surface"])
    if coordinates:
        links.new(nodes.new("ShaderNodeTexCoord").outputs[coordinates], noise.inputs["Vector"])
    scene.camera = add_scene_object("Camera", bpy.data.cameras.new("Camera"))
    scene.camera.location = 6, 0, 22
    before = render_with_cycles(scene, tmp_path / "before.png")
    node_count = len(nodes)
    collection = convert_with_oracle([model])
    assert before.reshape(-1, 4)[:, 0].max() > 0.3
    assert np.abs(render_with_cycles(scene, tmp_path / "after.png") - before).max() < 0.01
    assert (len(get_mesh_datablocks()), len(nodes)) == (1, node_count)
    assert "Marble on parts" in schema.read_notes(collection)[0]
    source_objects.delete_sources(collection)
    assert bpy.data.materials.keys() == ["Marble"]
