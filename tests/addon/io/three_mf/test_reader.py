import bpy
import numpy as np
import pytest

from progrip_core.errors import ProgripError
from tests.fixtures import three_mf_samples as samples
from tests.fixtures.batch_samples import VERTICES
from tests.fixtures.gltf_samples import encode_image
from tests.fixtures.model_import import import_content

ITEM = '<item objectid="9"/>'
MATERIALS = """
<basematerials id="1"><base name="Red" displaycolor="#FF000080"/>
<base name="Gray" displaycolor="#808080"/></basematerials>
<m:colorgroup id="2"><m:color color="#00FF00"/><m:color color="#000080"/></m:colorgroup>
<m:texture2d id="3" path="/3D/Textures/wood.png" contenttype="image/png" tilestyleu="clamp" filter="nearest"/>
<m:texture2dgroup id="4" texid="3"><m:tex2coord u="0.25" v="0.5"/><m:tex2coord u="1" v="2"/></m:texture2dgroup>
<m:compositematerials id="5" matid="1" matindices="0 1"><m:composite values="0.5 0.5"/></m:compositematerials>
<m:multiproperties id="6" pids="1 4"><m:multi pindices="0 1"/></m:multiproperties>
"""
TEXTURES = {"3D/Textures/wood.png": encode_image("blue")}


def import_package(directory, *model_arguments, members=None, **model_options):
    path = samples.write_package(directory / "a.3mf", samples.format_model(*model_arguments, **model_options), members)
    return import_content(directory, path.name, path.read_bytes())


@pytest.mark.parametrize(("unit", "meters"), [("millimeter", 0.001), ("inch", 0.0254), ("micron", 1e-6)])
def test_import_components_become_linked_objects_in_meters(tmp_path, unit, meters):
    matrices = np.array(
        [np.eye(4)[:3], [[-1, 0, 0, 9], [0, 1, 0, 0], [0, 0, 1, 2]], [[1, 0.5, 0, 0], [0, 1, 0, 20], [0, 0, 2, 0]]]
    )
    components = "".join(
        f'<component objectid="1" transform="{" ".join(map(str, matrix.T.ravel()))}"/>' for matrix in matrices
    )
    resources = samples.format_mesh(1, 'name="Bolt"')
    resources += f'<object id="9" name="Frame" partnumber="F-1"><components>{components}</components></object>'
    item = '<item objectid="9" transform="1 0 0 0 1 0 0 0 1 0 0 5"/>'
    assert import_package(tmp_path, resources, item, unit, '<metadata name="Copyright">© Test</metadata>') == []
    (mesh,) = bpy.data.meshes
    objects = [obj for obj in bpy.data.objects["Frame"].children_recursive if obj.data]
    objects.sort(key=lambda obj: obj.name)
    assert [obj.name for obj in objects] == ["Bolt", "Bolt.001", "Bolt.002"]
    for obj, matrix in zip(objects, matrices, strict=True):
        expected = VERTICES[:4] @ matrix[:, :3].T + matrix[:, 3] + (0, 0, 5)
        actual = np.array([obj.matrix_world @ vertex.co for vertex in mesh.vertices]) / meters
        np.testing.assert_allclose(actual, expected, atol=1e-4)
    assert (bpy.context.scene["copyright"], bpy.data.objects["Frame"]["part_number"]) == ("© Test", "F-1")


def test_import_triangle_properties_become_materials_uvs_and_colors(tmp_path):
    triangles = ["", 'pid="2" p1="0" p2="1" p3="0"', 'pid="4" p1="0" p2="1" p3="1"', 'pid="5" p1="0"']
    mesh_text = samples.format_mesh(9, 'pid="1" pindex="0"', triangles)
    assert import_package(tmp_path, MATERIALS + mesh_text, ITEM, members=TEXTURES) == []
    (mesh,) = bpy.data.meshes
    materials = [mesh.materials[face.material_index] for face in mesh.polygons]
    assert [material.name for material in materials] == ["Red", "Vertex colors", "wood", "Red + Gray"]
    np.testing.assert_allclose(materials[0].diffuse_color, (1, 0, 0, 128 / 255), atol=1e-3)
    colors = [corner.color_srgb[:3] for corner in mesh.color_attributes[0].data[3:5]]
    np.testing.assert_allclose(colors, [(0, 1, 0), (0, 0, 128 / 255)], atol=1e-6)
    assert [corner.vector[:] for corner in mesh.uv_layers[0].uv[6:8]] == [(0.25, 0.5), (1, 2)]
    node = materials[2].node_tree.nodes["Image Texture"]
    assert (node.extension, node.interpolation, node.image.pixels[:4]) == ("EXTEND", "Closest", (0, 0, 1, 1))


def test_import_slicer_project_reads_other_model_parts_and_names_what_it_skips(tmp_path):
    part = samples.format_model(samples.format_mesh(1, triangle_attributes=['paint_color="8"']), "")
    members = {"3D/Objects/part.model": part, "Metadata/project.config": "{}"}
    component = '<component objectid="1" p:path="/3D/Objects/part.model"/>'
    group = f'<object id="9" name="Clip"><components>{component}</components></object>'
    notes = import_package(tmp_path, group, ITEM, metadata='<metadata name="x:Version">1</metadata>', members=members)
    assert len(bpy.data.objects["Clip"].data.polygons) == 4
    for note, expected in zip(notes, ('"Metadata/project.config"', 'the metadata "Version"', "painting"), strict=True):
        assert note.startswith("Not read") and expected in note


def test_import_layered_material_keeps_top_layer_and_unused_object_is_hidden(tmp_path):
    resources = MATERIALS + samples.format_mesh(9, 'pid="6" pindex="0"') + samples.format_mesh(10, 'name="Spare"')
    notes = import_package(tmp_path, resources, ITEM, members=TEXTURES)
    assert notes == ["Not read: the lower layers of layered materials."]
    assert bpy.data.objects["a"].data.uv_layers[0].uv[0].vector[:] == (1, 2)
    assert [obj.name for obj in bpy.context.visible_objects] == ["a"]


def format_doubling_groups(depth):
    component = '<component objectid="{0}"/>'
    template = f'<object id="{{1}}"><components>{component * 2}</components></object>'
    return samples.format_mesh(1) + "".join(template.format(index, index + 1) for index in range(1, depth))


@pytest.mark.parametrize(
    ("resources", "item", "expected_error"),
    [
        (samples.format_mesh(9, vertices=np.full((4, 3), np.nan)), ITEM, "Coordinates"),
        (samples.format_mesh(9, faces=[[0, 1, 7]]), ITEM, "index"),
        (samples.format_mesh(9)[:-30], ITEM, "damaged"),
        (format_doubling_groups(21), '<item objectid="21"/>', "limit is 1,000,000"),
    ],
    ids=["nan", "index", "truncated", "nested"],
)
def test_import_invalid_model_raises(tmp_path, resources, item, expected_error):
    with pytest.raises(ProgripError, match=expected_error):
        import_package(tmp_path, resources, item)


def test_import_other_content_raises(tmp_path):
    with pytest.raises(ProgripError, match="is not 3MF"):
        import_content(tmp_path, "a.3mf", "<html>404</html>")


def test_import_two_sided_triangle_keeps_both_sides_with_their_materials(tmp_path):
    faces = [(0, 1, 2), (2, 1, 0)]
    mesh_text = samples.format_mesh(9, 'pid="1" pindex="0"', ["", 'pid="1" p1="1"'], VERTICES[:3], faces)
    assert import_package(tmp_path, MATERIALS + mesh_text, ITEM, members=TEXTURES) == []
    (mesh,) = bpy.data.meshes
    normals = {mesh.materials[face.material_index].name: face.normal for face in mesh.polygons}
    assert normals["Red"].dot(normals["Gray"]) == pytest.approx(-1)
    assert not mesh.validate()
