"""Baking, tested on a source whose textures encode position, so that the expected color is known everywhere."""

import io

import bpy
import numpy as np
import pytest
import trimesh
from PIL import Image
from scipy import ndimage

from progrip_blender.bpy_utils import mesh_arrays
from progrip_blender.bpy_utils.compat import enable_shader_nodes
from progrip_blender.editing import corrections
from progrip_blender.extraction import reader
from progrip_blender.instancing import baking, builder
from progrip_blender.materials import textures
from progrip_blender.options import BuildOptions
from progrip_blender.progress import run_to_completion
from progrip_blender.scene import export
from progrip_blender.storage import schema, source_objects
from progrip_core.geometry.arrays import normalize_vectors
from progrip_core.geometry.mesh import Mesh
from progrip_core.geometry.proximity import SurfaceQuery
from progrip_core.geometry.transforms import transform_points
from progrip_core.program import Part, Program
from progrip_core.result import MeshedPart, Result
from progrip_core.texturing.atlas import attach_texture_atlas
from progrip_core.texturing.correspondence import compute_source_correspondence
from tests.fixtures import scene_models as models
from tests.fixtures.ui_models import select_objects

pytestmark = [pytest.mark.usefixtures("scene"), pytest.mark.slow]

IMAGE_SIZE = 256
ISLAND_SIZE = 16  # Pixels along the UV island of one face.
POSES = np.array([np.eye(4), [[-1, 0, 0, 3], [0, 0, -1, 0], [0, 1, 0, 0], [0, 0, 0, 1]]])
NORMAL_OFFSET = np.array([0.2, -0.3, 0.25])  # World-space offset of every normal.


def compute_expected_color(points):
    return (points + 1) / (5, 2, 2)


def compute_tangent_frames(points, uvs):
    """Return the tangent and bitangent (T, 2, 3) of each triangle."""
    tangents, bitangents = np.linalg.solve(np.diff(uvs, axis=1), np.diff(points, axis=1)).swapaxes(0, 1)
    tangents = normalize_vectors(tangents)
    return np.stack([tangents, normalize_vectors(bitangents - (bitangents * tangents).sum(1)[:, None] * tangents)], 1)


def add_image_node(material, name, colors, target):
    image = bpy.data.images.new(name, IMAGE_SIZE, IMAGE_SIZE, is_data=name != "color")
    image.pixels.foreach_set(np.dstack([colors, np.ones((IMAGE_SIZE, IMAGE_SIZE))]).astype(np.float32).ravel())
    image.pack()
    node = material.node_tree.nodes.new("ShaderNodeTexImage")
    node.image = image
    material.node_tree.links.new(node.outputs["Color"], target)
    return node


def create_textured_cubes(material_count=1):
    """Create two cubes whose faces are separate UV islands, with random orientations and materials."""
    cube = trimesh.creation.box((2, 2, 2)).subdivide()
    rng = np.random.default_rng(0)
    joined = trimesh.util.concatenate([cube.copy().apply_transform(pose) for pose in POSES])
    data = bpy.data.meshes.new("Scan")
    data.from_pydata(joined.vertices.tolist(), [], joined.faces.tolist())
    cells = (
        np.stack(
            np.divmod(
                rng.permutation((IMAGE_SIZE // ISLAND_SIZE) ** 2)[: len(joined.faces)], IMAGE_SIZE // ISLAND_SIZE
            ),
            1,
        )
        * ISLAND_SIZE
    )
    pixel_coordinates = cells[:, None] + np.array([rng.permutation([(2, 2), (14, 2), (2, 14)]) for _ in cells])
    mesh_arrays.write_attribute_layer(
        data, "UVMap", mesh_arrays.AttributeLayer("CORNER", "FLOAT2", pixel_coordinates.reshape(-1, 2) / IMAGE_SIZE)
    )
    data.uv_layers["UVMap"].active_render = True
    slots = rng.integers(material_count, size=len(cells))
    normal_offsets = compute_tangent_frames(joined.triangles, pixel_coordinates) @ NORMAL_OFFSET
    data.polygons.foreach_set("material_index", slots.astype(np.int32))
    for material_index in range(material_count):
        colors = np.zeros((IMAGE_SIZE, IMAGE_SIZE, 3))
        normals = np.ones((IMAGE_SIZE, IMAGE_SIZE, 3))
        for face in np.flatnonzero(slots == material_index):
            x, y = np.mgrid[:ISLAND_SIZE, :ISLAND_SIZE] + cells[face, :, None, None]
            pixel_to_world = np.linalg.solve(np.c_[pixel_coordinates[face], np.ones(3)], joined.triangles[face])
            colors[y, x] = compute_expected_color(np.dstack([x + 0.5, y + 0.5, np.ones_like(x)]) @ pixel_to_world).clip(
                0, 1
            )
            normals[y, x, :2] = normal_offsets[face] / 2 + 0.5
        material = bpy.data.materials.new(f"Material {material_index}")
        tree = enable_shader_nodes(material)
        shader = tree.nodes["Principled BSDF"]
        normal_map = tree.nodes.new("ShaderNodeNormalMap")
        tree.links.new(normal_map.outputs[0], shader.inputs["Normal"])
        add_image_node(material, "color", colors, shader.inputs["Base Color"])
        add_image_node(material, "normal", normals, normal_map.inputs["Color"])
        data.materials.append(material)
    return models.add_scene_object("Scan", data)


def infer_coarse_cubes(source):
    """Return one part with larger faces than the source's, as for implicit geometry."""
    cube = trimesh.creation.box((2, 2, 2))
    surface = SurfaceQuery(source.mesh)
    mesh = Mesh.from_faces(cube.vertices, cube.faces)
    part = Part.from_matrices("Cube", np.ones(3), POSES, np.zeros(2))
    meshed_parts = [
        MeshedPart(part, mesh, [compute_source_correspondence(source, surface, mesh, pose) for pose in POSES])
    ]
    return Result(Program([part]), attach_texture_atlas(source, surface, meshed_parts, lambda stage, done: None))


def read_pixels(image):
    return np.array(image.pixels[:]).reshape(*image.size[:][::-1], 4)


def sample_scene():
    """Return the position, color and normal map error at sample points on every face."""
    rows = []
    weights = np.random.default_rng(0).dirichlet(np.full(3, 2), 40)
    for obj in models.get_mesh_objects():
        evaluated = obj.evaluated_get(bpy.context.evaluated_depsgraph_get())
        arrays = mesh_arrays.read_mesh_arrays(evaluated.data, [])
        points = transform_points(np.array(obj.matrix_world), arrays.mesh.vertices[arrays.mesh.triangles])
        uvs = arrays.layers[arrays.active_layer_names.render_uv].values[arrays.mesh.triangle_corners]
        for corners, triangle_uvs, slot in zip(
            points, uvs, arrays.face_material_indices[arrays.mesh.triangle_faces], strict=True
        ):
            samples = {}
            for texture in textures.find_bakeable_textures(
                obj.material_slots[slot].material, arrays.active_layer_names.render_uv
            ):
                pixels = baking.read_image_pixels(texture.node.image)
                size = np.array(texture.node.image.size)
                coordinates = ((weights @ triangle_uvs) * size - 0.5)[:, ::-1].T
                values = np.stack(
                    [ndimage.map_coordinates(pixels[..., channel], coordinates, order=1) for channel in range(3)], 1
                )
                samples[texture.is_normal_map] = (
                    values,
                    compute_tangent_frames(corners[None], triangle_uvs[None] * size)[0] @ NORMAL_OFFSET,
                )
            rows.append(np.c_[weights @ corners, samples[False][0], samples[True][0][:, :2] * 2 - 1 - samples[True][1]])
    return np.split(np.concatenate(rows), [3, 6], axis=1)


def assert_textures_match():
    points, colors, normal_offsets = sample_scene()
    assert np.quantile(np.abs(colors - compute_expected_color(points)), 0.99) < 0.02
    assert np.quantile(np.abs(normal_offsets), 0.95) < 0.03


@pytest.mark.skipif(
    "convention" not in bpy.types.ShaderNodeNormalMap.bl_rna.properties,
    reason="this Blender supports only OpenGL normal maps",
)
def test_baking_directx_normal_map_rotates_with_inverted_green():
    def flip_green(image):
        image.pixels.foreach_set((read_pixels(image) * (1, -1, 1, 1) + (0, 1, 0, 0)).astype(np.float32).ravel())

    source = create_textured_cubes()
    source.data.materials[0].node_tree.nodes["Normal Map"].convention = "DIRECTX"
    flip_green(bpy.data.images["normal"])
    models.convert_with_oracle([source], infer_coarse_cubes)
    for name in ("normal", "normal Cube 1", "normal Cube 2"):
        flip_green(bpy.data.images[name])
    assert_textures_match()


@pytest.mark.parametrize("material_count", [1, 3])
def test_baking_multiple_materials_reproduces_textures_and_keeps_originals(material_count):
    source = create_textured_cubes(material_count)
    before = {image: read_pixels(image) for image in bpy.data.images}
    assert_textures_match()
    result = models.convert_with_oracle([source], infer_coarse_cubes)
    assert_textures_match()
    assert len({obj.data for obj in models.get_mesh_objects()}) == 1
    new_images = [image for image in bpy.data.images if image not in before]
    assert sorted((image.name, image.colorspace_settings.name, bool(image.packed_file)) for image in new_images) == [
        ("color Cube 1", "sRGB", True),
        ("color Cube 2", "sRGB", True),
        ("normal Cube 1", "Non-Color", True),
        ("normal Cube 2", "Non-Color", True),
    ]
    assert [(len(obj.material_slots), len(obj.modifiers)) for obj in models.get_mesh_objects()] == [(1, 0), (1, 0)]
    assert all(np.array_equal(read_pixels(image), pixels) for image, pixels in before.items())
    assert "images (4)" in schema.read_notes(result)[-1]
    source_objects.restore_sources(bpy.context, result)
    assert set(bpy.data.images) == set(before)
    assert len(bpy.data.materials) == material_count


@pytest.mark.parametrize("suffix", [".blend", ".glb"])
def test_baking_after_file_round_trip_keeps_textures(tmp_path, suffix):
    source_objects.delete_sources(models.convert_with_oracle([create_textured_cubes()], infer_coarse_cubes))
    path = str(tmp_path / f"scan{suffix}")
    bpy.ops.wm.save_as_mainfile(filepath=path, copy=True) if suffix == ".blend" else export.export(bpy.context, path)
    bpy.ops.wm.read_homefile(use_empty=True, use_factory_startup=True)
    (bpy.ops.wm.open_mainfile if suffix == ".blend" else bpy.ops.import_scene.gltf)(filepath=path)
    assert_textures_match()


def test_baking_mapped_image_in_node_group_reproduces_texture():
    source = create_textured_cubes()
    tree = source.data.materials[0].node_tree
    group = bpy.data.node_groups.new("Paint", "ShaderNodeTree")
    group.interface.new_socket("Vector", in_out="INPUT", socket_type="NodeSocketVector")
    group.interface.new_socket("Color", in_out="OUTPUT", socket_type="NodeSocketColor")
    group_input, inner, group_output = map(group.nodes.new, ("NodeGroupInput", "ShaderNodeTexImage", "NodeGroupOutput"))
    group.links.new(group_input.outputs[0], inner.inputs[0])
    group.links.new(inner.outputs[0], group_output.inputs[0])
    inner.image = bpy.data.images["color"]
    inner.image.pixels.foreach_set(np.roll(read_pixels(inner.image), IMAGE_SIZE // 4, 1).astype(np.float32).ravel())
    tree.nodes.remove(next(node for node in tree.nodes if getattr(node, "image", None) == inner.image))
    uvs, mapping, outer = map(tree.nodes.new, ("ShaderNodeTexCoord", "ShaderNodeMapping", "ShaderNodeGroup"))
    outer.node_tree = group
    mapping.inputs["Location"].default_value = (0.25, -2, 0)
    tree.links.new(uvs.outputs["UV"], mapping.inputs[0])
    tree.links.new(mapping.outputs[0], outer.inputs[0])
    tree.links.new(outer.outputs[0], tree.nodes["Principled BSDF"].inputs["Base Color"])
    result = models.convert_with_oracle([source], infer_coarse_cubes)
    assert_textures_match()
    assert inner.image.name == "color"
    source_objects.restore_sources(bpy.context, result)
    assert list(bpy.data.node_groups) == [group]


def test_baking_procedural_uv_use_is_skipped():
    source = create_textured_cubes()
    tree = source.data.materials[0].node_tree
    uvs = tree.nodes.new("ShaderNodeTexCoord")
    noise = tree.nodes.new("ShaderNodeTexNoise")
    tree.links.new(uvs.outputs["UV"], noise.inputs["Vector"])
    tree.links.new(noise.outputs[0], tree.nodes["Principled BSDF"].inputs["Roughness"])
    models.convert_with_oracle([source], infer_coarse_cubes)
    assert (len(bpy.data.images), len(bpy.data.materials)) == (2, 1)


def test_baking_shared_uvs_uses_first_instance_pixels():
    models.convert_with_oracle([create_textured_cubes()], infer_coarse_cubes, uvs="share")
    points, colors, _ = sample_scene()
    first = np.where(points[:, :1] > 1.5, transform_points(np.linalg.inv(POSES[1]), points), points)
    assert np.quantile(np.abs(colors - compute_expected_color(first)), 0.99) < 0.02


def test_baking_when_canceled_leaves_no_image():
    snapshot = reader.read_snapshot(bpy.context, [create_textured_cubes()])
    steps = builder.build_result_incrementally(
        bpy.context, snapshot, infer_coarse_cubes(snapshot.source), BuildOptions()
    )
    while not next(steps):
        pass
    assert len(bpy.data.images) == 6
    steps.close()
    assert (len(bpy.data.images), len(bpy.data.materials)) == (2, 1)


def test_baking_after_uv_map_rename_and_join_keeps_textures():
    models.convert_with_oracle([create_textured_cubes()], infer_coarse_cubes)
    instances = models.get_mesh_objects()
    instances[0].data.uv_layers[0].name = "Renamed"
    assert_textures_match()
    select_objects(*instances)
    bpy.ops.object.join()
    assert len(models.get_mesh_objects()) == 1
    assert_textures_match()


@pytest.mark.parametrize(("exporter", "suffix"), [("gltf", ".glb"), ("fbx", ".fbx")])
def test_baking_with_blender_exporter_defaults_keeps_textures(tmp_path, exporter, suffix):
    source_objects.delete_sources(models.convert_with_oracle([create_textured_cubes()], infer_coarse_cubes))
    path = str(tmp_path / f"scan{suffix}")
    embedding = {"path_mode": "COPY", "embed_textures": True} if exporter == "fbx" else {}
    getattr(bpy.ops.export_scene, exporter)(filepath=path, **embedding)
    bpy.ops.wm.read_homefile(use_empty=True, use_factory_startup=True)
    getattr(bpy.ops.import_scene, exporter)(filepath=path)
    assert_textures_match()


@pytest.mark.parametrize(("mark_size", "material_count"), [(0, 1), (3, 2)])
def test_baking_shares_material_only_if_pixels_agree(mark_size, material_count):
    source = create_textured_cubes()
    pixels = np.random.default_rng(0).normal(0.5, 0.005, (IMAGE_SIZE, IMAGE_SIZE, 4)).astype(np.float32)
    pixels[..., 3] = 1
    bpy.data.images["normal"].pixels.foreach_set(np.tile(np.float32([0.5, 0.5, 1, 1]), IMAGE_SIZE**2))
    uvs = mesh_arrays.read_attribute_values(source.data.attributes["UVMap"])
    column, row = (uvs[-3:].mean(0) * IMAGE_SIZE).astype(int)
    pixels[row : row + mark_size, column : column + mark_size, :3] = 0
    bpy.data.images["color"].pixels.foreach_set(pixels.ravel())
    models.convert_with_oracle([source], infer_coarse_cubes)
    assert len({obj.material_slots[0].material for obj in models.get_mesh_objects()}) == material_count
    assert len(bpy.data.images) == 2 + 2 * material_count


def test_baking_separate_uv_mode_gives_each_image_set_a_mesh():
    models.convert_with_oracle([create_textured_cubes()], infer_coarse_cubes, uvs="separate")
    assert len(models.get_mesh_datablocks()) == 2
    assert_textures_match()


def test_baking_materials_with_other_settings_stay_apart():
    source = create_textured_cubes(2)
    source.data.materials[1].node_tree.nodes["Principled BSDF"].inputs["Metallic"].default_value = 1
    models.convert_with_oracle([source], infer_coarse_cubes)
    materials = [slot.material for obj in models.get_mesh_objects() for slot in obj.material_slots]
    assert {each.node_tree.nodes["Principled BSDF"].inputs["Metallic"].default_value for each in materials} == {0, 1}


def test_baking_jpeg_source_gives_jpeg_that_survives_saving(tmp_path):
    source = create_textured_cubes()
    Image.fromarray((read_pixels(bpy.data.images["color"])[::-1, :, :3] * 255).round().astype(np.uint8)).save(
        tmp_path / "color.jpg", quality=100, subsampling=0
    )
    bpy.data.images["color"].user_remap(bpy.data.images.load(str(tmp_path / "color.jpg")))
    models.convert_with_oracle([source], infer_coarse_cubes)
    bpy.ops.wm.save_as_mainfile(filepath=str(tmp_path / "scan.blend"), copy=True)
    bpy.ops.wm.open_mainfile(filepath=str(tmp_path / "scan.blend"))
    baked_images = [image for image in bpy.data.images if image.get(schema.BAKED_PROPERTY)]
    formats = [Image.open(io.BytesIO(image.packed_file.data)).format for image in baked_images]
    assert formats == ["JPEG", "JPEG", "PNG", "PNG"]
    assert_textures_match()


@pytest.mark.usefixtures("addon")
def test_link_instances_with_other_faces_bakes_across_seams():
    source = create_textured_cubes()
    face_count = len(source.data.polygons)
    result = models.convert_with_oracle([source], models.make_partition_oracle(*np.split(np.arange(face_count), 2)))
    prototype, instance = models.get_mesh_objects()
    select_objects(prototype)
    bpy.ops.object.mode_set(mode="EDIT")
    bpy.ops.mesh.select_all(action="SELECT")
    bpy.ops.mesh.poke()
    bpy.ops.object.mode_set(mode="OBJECT")
    run_to_completion(corrections.link_instances(bpy.context, result, prototype, [instance]))
    assert instance.data == prototype.data
    assert not instance.modifiers
    assert_textures_match()
