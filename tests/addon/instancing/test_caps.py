"""Caps have their own shading and a plain color, and leave the surface beside them as it was."""

import bpy
import numpy as np
import pytest

from progrip_blender.bpy_utils import mesh_arrays
from progrip_blender.bpy_utils.compat import enable_shader_nodes
from progrip_blender.instancing.baking import read_image_pixels
from progrip_blender.storage import schema
from progrip_core.geometry.proximity import SurfaceQuery
from progrip_core.program import Program
from progrip_core.result import Result
from progrip_core.texturing.atlas import attach_texture_atlas
from tests.fixtures import scene_models as models
from tests.fixtures.capped_meshes import HALF_TURN, make_capped_half

pytestmark = pytest.mark.usefixtures("scene")


def create_textured_sphere():
    bpy.ops.mesh.primitive_uv_sphere_add(segments=16, ring_count=8)
    sphere = bpy.context.object
    sphere.data.shade_smooth()
    material = bpy.data.materials.new("Grid")
    tree = enable_shader_nodes(material)
    texture = tree.nodes.new("ShaderNodeTexImage")
    texture.image = bpy.data.images.new("Grid", 64, 64)
    texture.image.generated_type = "COLOR_GRID"
    tree.links.new(texture.outputs[0], tree.nodes["Principled BSDF"].inputs[0])
    sphere.data.materials.append(material)
    return sphere


def convert_to_halves(sphere, is_linked):
    def infer_halves(source):
        if is_linked:
            halves = [make_capped_half(source, 1, [np.eye(4), HALF_TURN])]
        else:
            halves = [make_capped_half(source, side) for side in (1, -1)]
        halves = attach_texture_atlas(source, SurfaceQuery(source.mesh), halves, lambda stage, fraction: None)
        return Result(Program([half.part for half in halves]), halves)

    models.convert_with_oracle([sphere], infer_halves)
    return models.get_mesh_objects()


def read_arrays_and_cap_corners(obj):
    arrays = mesh_arrays.read_mesh_arrays(obj.evaluated_get(bpy.context.evaluated_depsgraph_get()).data, [])
    return arrays, arrays.layers[schema.CAP_ATTRIBUTE_NAME].values[arrays.mesh.corner_faces, 0]


def test_caps_on_unlinked_parts_leave_surface_and_materials_unchanged():
    sphere = create_textured_sphere()
    models.add_random_attribute(sphere, "Paint", "FLOAT_COLOR", "POINT")
    source = mesh_arrays.read_mesh_arrays(sphere.data, [])
    for obj, side in zip(convert_to_halves(sphere, is_linked=False), (1, -1), strict=True):
        arrays, is_cap = read_arrays_and_cap_corners(obj)
        faces = np.flatnonzero(side * source.mesh.face_centers[:, 2] > 0)
        corners = source.mesh.get_face_corners(faces)
        np.testing.assert_array_equal(schema.read_instance_record(obj).faces, faces)
        np.testing.assert_array_equal(arrays.layers["UVMap"].values[~is_cap], source.layers["UVMap"].values[corners])
        np.testing.assert_array_equal(
            arrays.layers["Paint"].values[arrays.mesh.corners[~is_cap]],
            source.layers["Paint"].values[source.mesh.corners[corners]],
        )
        np.testing.assert_allclose(arrays.normals[~is_cap], source.normals[corners], atol=5e-4)
        np.testing.assert_allclose(arrays.normals[is_cap], np.tile((0, 0, -side), (48, 1)), atol=5e-4)
        assert 0 < np.ptp(arrays.layers["UVMap"].values[is_cap], axis=0).max() < 2 / 64
    assert (bpy.data.materials.keys(), bpy.data.images.keys()) == (["Grid"], ["Grid"])


@pytest.mark.slow
def test_caps_on_linked_parts_are_plain_and_need_no_modifier():
    halves = convert_to_halves(create_textured_sphere(), is_linked=True)
    assert len(models.get_mesh_datablocks()) == 1
    assert len({obj.material_slots[0].material for obj in halves}) == 2
    for obj in halves:
        assert not obj.modifiers
        arrays, is_cap = read_arrays_and_cap_corners(obj)
        image = obj.material_slots[0].material.node_tree.nodes["Image Texture"].image
        centers = arrays.layers["UVMap"].values[is_cap].reshape(-1, 3, 2).mean(1)
        columns, rows = (centers * image.size[:]).astype(np.int64).T
        assert np.ptp(read_image_pixels(image)[rows, columns], axis=0).max() == 0


@pytest.mark.slow
def test_caps_on_linked_parts_keep_each_instance_vertex_colors():
    sphere = create_textured_sphere()
    positions = mesh_arrays.read_attribute_values(sphere.data.attributes["position"])
    colors = np.c_[positions / 2 + 0.5, np.ones(len(positions))]
    mesh_arrays.write_attribute_layer(sphere.data, "Paint", mesh_arrays.AttributeLayer("POINT", "FLOAT_COLOR", colors))
    halves = convert_to_halves(sphere, is_linked=True)
    assert len(models.get_mesh_datablocks()) == 1
    for obj in halves:
        arrays, is_cap = read_arrays_and_cap_corners(obj)
        vertices = arrays.mesh.corners[~is_cap]
        expected = arrays.mesh.vertices[vertices] @ np.array(obj.matrix_world)[:3, :3].T / 2 + 0.5
        np.testing.assert_allclose(arrays.layers["Paint"].values[vertices, :3], expected, atol=1e-4)
