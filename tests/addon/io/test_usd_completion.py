"""Names, animation and point instancers of a USD input, in Blender and in the other formats."""

import bpy
import numpy as np
import pytest

from progrip_blender.scene import export
from tests.fixtures.model_import import import_content
from tests.fixtures.scene_models import capture_file_state
from tests.fixtures.usd_stages import HEADER, format_mesh

pytestmark = pytest.mark.usefixtures("scene")
PROTOTYPE = f'class Xform "Prototype" {{\n{format_mesh("Shape", wedge_count=1)}}}\n'
FOREST = """def PointInstancer "Forest" {
    point3f[] positions = [(3, 0, 0), (6, 0, 0), (9, 0, 0)]
    int[] protoIndices = [0, 0, 0]
    rel prototypes = </Forest/Tree>
    def Xform "Tree" (references = </Prototype>) {
    }
}
"""


def format_instance(name, target="Prototype", body=""):
    return f'def Xform "{name}" (instanceable = true\nreferences = </{target}>) {{\n{body}\n}}\n'


def import_prims(directory, *prims, header=HEADER):
    import_content(directory, "a.usda", header + PROTOTYPE + "".join(prims))


def export_and_import(path):
    state = capture_file_state()
    export.export(bpy.context, path)
    assert capture_file_state() == state
    import_content(path.parent, path.name, path.read_bytes())


def read_mesh_locations():
    """Return the sorted x coordinates of the origins of the visible meshes."""
    instances = bpy.context.evaluated_depsgraph_get().object_instances
    return sorted(instance.matrix_world.translation.x for instance in instances if instance.object.type == "MESH")


def test_import_usd_nested_instances_keep_their_names(tmp_path):
    pair = f'class Xform "Pair" {{\n{format_instance("Left")}{format_instance("Right")}}}\n'
    import_prims(tmp_path, pair, format_instance("Chair"), format_instance("Seats", "Pair"))
    assert sorted(bpy.data.objects.keys()) == ["Chair", "Left", "Right", "Seats"]
    assert not any(obj.keys() for obj in bpy.data.objects)


@pytest.mark.parametrize(
    "extension", [None, *(pytest.param(item, marks=pytest.mark.slow) for item in (".glb", ".fbx"))]
)
def test_import_usd_nested_animation_becomes_keyframes(tmp_path, extension):
    """The stage declares no time range, and has 10 time codes per second."""
    motion = "double3 xformOp:translate.timeSamples = {0: (0, 0, 0), 20: (4, 0, 0)}\n"
    motion += 'uniform token[] xformOpOrder = ["xformOp:translate"]\n'
    cart = f'def Xform "Cart" {{\n{motion}{format_instance("Load", body=motion)}}}'
    import_prims(tmp_path, cart, header="#usda 1.0\n(\nmetersPerUnit = 1\ntimeCodesPerSecond = 10\n)\n")
    assert not any(obj.constraints for obj in bpy.data.objects)
    if extension:
        export_and_import(tmp_path / f"b{extension}")
    scene = bpy.context.scene
    frame_rate = scene.render.fps / scene.render.fps_base
    for seconds, expected_x in ((0, 0), (1, 4), (2, 8)):
        scene.frame_set(scene.frame_start + round(seconds * frame_rate))
        np.testing.assert_allclose(read_mesh_locations(), [expected_x], atol=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("extension", [".glb", ".fbx", ".usdc"])
def test_export_imported_point_instancer_writes_each_instance(tmp_path, extension):
    import_prims(tmp_path, FOREST)
    export_and_import(tmp_path / f"b{extension}")
    np.testing.assert_allclose(read_mesh_locations(), [3, 6, 9], atol=1e-5)
    assert sum(obj.type == "MESH" for obj in bpy.data.objects) == 3
