"""Every instance keeps its appearance."""

from dataclasses import replace

import bpy
import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from scipy.spatial import cKDTree

from progrip_blender.bpy_utils import mesh_arrays
from progrip_blender.extraction import reader
from progrip_blender.instancing import override_nodes
from progrip_blender.instancing.config import InstancingConfig
from progrip_blender.storage import schema
from progrip_core.program import Program
from progrip_core.result import MeshedPart, Result, SourceCorrespondence
from tests.fixtures.scene_models import (
    BOX_CORNER_COUNT,
    BOX_FACES,
    DEFAULT_POSES,
    add_materials,
    add_random_attribute,
    add_scene_object,
    assert_corners_equal,
    convert_with_oracle,
    create_joined_boxes,
    create_random_pose,
    get_mesh_datablocks,
    get_mesh_objects,
    infer_box_result,
    read_visible_corners,
)

pytestmark = pytest.mark.usefixtures("scene")


DATA_TYPES = [
    "FLOAT",
    "INT",
    "INT8",
    "BOOLEAN",
    "FLOAT2",
    "FLOAT_VECTOR",
    "FLOAT_COLOR",
    "BYTE_COLOR",
    "QUATERNION",
    "FLOAT4X4",
]


def add_uniform_uv_map(obj, name="UVMap"):
    """Add a UV map that is identical on every instance."""
    vertices = np.array([loop.vertex_index % 8 for loop in obj.data.loops])
    mesh_arrays.write_attribute_layer(
        obj.data, name, mesh_arrays.AttributeLayer("CORNER", "FLOAT2", np.c_[vertices % 3, vertices // 3] / 3)
    )


def test_variants_equal_appearance_needs_no_modifier_or_custom_normals():
    model = create_joined_boxes(smooth=True)
    add_uniform_uv_map(model)
    before = read_visible_corners()
    convert_with_oracle([model])
    assert_corners_equal(before, read_visible_corners())
    assert len(get_mesh_objects()) == 4
    assert not any(obj.modifiers for obj in get_mesh_objects())
    (data,) = get_mesh_datablocks()
    assert not data.has_custom_normals
    assert not data.validate()


@pytest.mark.parametrize("domain", ["POINT", "EDGE", "FACE", "CORNER"])
@pytest.mark.parametrize("flip", [False, True])
def test_variants_every_attribute_type_is_preserved_on_one_mesh(domain, flip):
    model = create_joined_boxes()
    for data_type in DATA_TYPES:
        add_random_attribute(model, f"a long name, as long as Blender lets it be: {data_type}", data_type, domain)
    before = read_visible_corners()
    convert_with_oracle([model], flip_mirrored=flip)
    assert_corners_equal(before, read_visible_corners())
    assert len(get_mesh_datablocks()) == 1 + flip


def test_variants_non_overridable_attribute_is_preserved():
    model = create_joined_boxes()
    add_random_attribute(model, "pairs", "INT32_2D", "POINT")
    before = read_visible_corners()
    convert_with_oracle([model])
    assert_corners_equal(before, read_visible_corners())


def test_variants_string_attribute_is_preserved():
    model = create_joined_boxes()
    for element in model.data.attributes.new("label", "STRING", "FACE").data:
        element.value = b"oak" if isinstance(element.value, bytes) else "oak"
    convert_with_oracle([model])
    (data,) = get_mesh_datablocks()
    assert {element.value for element in data.attributes["label"].data} <= {b"oak", "oak"}


@pytest.mark.parametrize(("uvs", "mesh_count", "modifier_count"), [("keep", 1, 3), ("share", 1, 0), ("separate", 4, 0)])
def test_variants_uv_mode_determines_mesh_and_modifier_counts(uvs, mesh_count, modifier_count):
    model = create_joined_boxes()
    add_random_attribute(model, "Atlas", "FLOAT2", "CORNER")
    add_uniform_uv_map(model, "Tiles")
    add_random_attribute(model, "Dirt", "BYTE_COLOR", "CORNER")
    add_random_attribute(model, "Wear", "FLOAT_COLOR", "POINT")
    model.data.uv_layers["Tiles"].active_render = True
    model.data.color_attributes.default_color_name = model.data.color_attributes.active_color_name = "Wear"
    before = read_visible_corners()
    convert_with_oracle([model], uvs=uvs)
    assert_corners_equal(before, read_visible_corners(), ["Tiles"] if uvs == "share" else None)
    assert len(get_mesh_datablocks()) == mesh_count
    assert sum(map(override_nodes.has_override_modifier, get_mesh_objects())) == modifier_count
    for data in get_mesh_datablocks():
        assert [(uv.name, uv.active_render) for uv in data.uv_layers] == [("Atlas", False), ("Tiles", True)]
        assert sorted(data.color_attributes.keys()) == ["Dirt", "Wear"]
        assert data.color_attributes.default_color_name == data.color_attributes.active_color_name == "Wear"


def test_overrides_after_mesh_edit_are_preserved():
    model = create_joined_boxes()
    add_random_attribute(model, "UVMap", "FLOAT2", "CORNER")
    before = read_visible_corners()
    convert_with_oracle([model])
    bpy.context.view_layer.objects.active = get_mesh_objects()[1]
    bpy.ops.object.mode_set(mode="EDIT")
    bpy.ops.mesh.select_all(action="SELECT")
    bpy.ops.mesh.sort_elements(type="REVERSE", elements={"VERT", "FACE"})
    bpy.ops.object.mode_set(mode="OBJECT")
    assert_corners_equal(before, read_visible_corners())


def test_variants_seams_creases_and_sharp_edges_are_preserved():
    model = create_joined_boxes(smooth=True)
    for name, data_type in (("crease_edge", "FLOAT"), ("sharp_edge", "BOOLEAN")):
        add_random_attribute(model, name, data_type, "EDGE")
    for edge in model.data.edges:
        edge.use_seam = sorted(vertex_index % 8 for vertex_index in edge.vertices) == [0, 1]
    before = read_visible_corners()
    convert_with_oracle([model])
    assert_corners_equal(before, read_visible_corners(), before.keys() - {"position"})
    (data,) = get_mesh_datablocks()
    assert sum(edge.use_seam for edge in data.edges) == 1


def test_variants_differing_custom_normals_are_preserved():
    model = create_joined_boxes(smooth=True)
    normals = mesh_arrays.read_corner_normals(model.data) + np.random.default_rng(0).normal(
        0, 0.2, (4 * BOX_CORNER_COUNT, 3)
    )
    model.data.normals_split_custom_set((normals / np.linalg.norm(normals, axis=1, keepdims=True)).tolist())
    before = read_visible_corners()
    convert_with_oracle([model])
    assert_corners_equal(before, read_visible_corners())
    assert len(get_mesh_datablocks()) == (1 if bpy.app.version >= (4, 5) else 4)


def test_variants_vertex_groups_are_preserved():
    model = create_joined_boxes()
    for index in range(4):
        model.vertex_groups.new(name=f"Leg {index}").add(range(8 * index, 8 * index + 5), 0.25 * (index + 1), "REPLACE")
    model.vertex_groups.new(name="Weightless").add(range(0, 32, 8), 0.0, "REPLACE")
    before = read_visible_corners()
    convert_with_oracle([model])
    assert_corners_equal(before, read_visible_corners())
    (data,) = get_mesh_datablocks()
    zero_weight_group = get_mesh_objects()[0].vertex_groups["Weightless"].index
    assert [
        member.weight for vertex in data.vertices for member in vertex.groups if member.group == zero_weight_group
    ] == [0]


@pytest.mark.slow
@settings(suppress_health_check=[HealthCheck.function_scoped_fixture], max_examples=15)
@given(
    st.lists(st.booleans(), min_size=2, max_size=6),
    st.integers(0, 999),
    st.sampled_from(["keep", "separate"]),
    st.booleans(),
)
def test_variants_random_materials_and_uvs_are_preserved(mirrors, seed, uvs, flip):
    bpy.data.batch_remove([*bpy.data.objects, *bpy.data.collections])
    model = create_joined_boxes(
        [create_random_pose(seed + index, mirror) for index, mirror in enumerate(mirrors)], smooth=bool(seed % 2)
    )
    add_materials(model, np.random.default_rng(seed).integers(0, 3, len(mirrors) * len(BOX_FACES)))
    add_random_attribute(model, "UVMap", "FLOAT2", "CORNER", seed)
    before = read_visible_corners()
    convert_with_oracle([model], uvs=uvs, flip_mirrored=flip)
    assert_corners_equal(before, read_visible_corners())
    assert len(get_mesh_datablocks()) == (len(mirrors) if uvs == "separate" else len(set(mirrors)) if flip else 1)
    assert not flip or all(min(obj.scale) > 0 for obj in get_mesh_objects())


def test_variants_different_layer_sets_use_one_mesh():
    plain = create_joined_boxes(DEFAULT_POSES[:2], "Plain")
    textured = create_joined_boxes(DEFAULT_POSES[2:], "Textured")
    add_random_attribute(textured, "UVMap", "FLOAT2", "CORNER")
    add_materials(textured, [1] * 14)
    before = read_visible_corners()
    convert_with_oracle([plain, textured])
    assert_corners_equal(before, read_visible_corners())
    assert len(get_mesh_datablocks()) == 1


def make_resampling_oracle(implicit, error=0.01):
    """Return an inference function that imitates a fused mesh: barycentric correspondences with random noise."""

    def infer(source):
        (meshed,) = infer_box_result(source).built
        rng = np.random.default_rng(0)
        next_corners = source.mesh.next_corners
        correspondences = []
        for correspondence in meshed.origins:
            corners = np.stack(
                [
                    correspondence.corners,
                    next_corners[correspondence.corners],
                    next_corners[next_corners[correspondence.corners]],
                ],
                1,
            )
            noise = rng.uniform(5e-4, 1e-3, (BOX_CORNER_COUNT, 2))
            correspondences.append(
                SourceCorrespondence(correspondence.faces, corners, np.c_[1 - noise.sum(1), noise].astype(np.float32))
            )
        part = replace(meshed.part, mesh=None, latent=np.ones((2, 3, 3, 3), np.float32)) if implicit else meshed.part
        part = replace(part, errors=np.full(len(correspondences), error))
        return Result(Program([part]), [MeshedPart(part, meshed.mesh, correspondences)])

    return infer


@pytest.mark.parametrize("implicit", [False, True])
def test_variants_resampled_instances_override_only_above_tolerance(implicit):
    model = create_joined_boxes(smooth=True)
    add_uniform_uv_map(model)
    add_random_attribute(model, "sharp_edge", "BOOLEAN", "EDGE")
    atlas = mesh_arrays.read_attribute_values(model.data.attributes["UVMap"])
    atlas[-BOX_CORNER_COUNT:] += 0.5
    mesh_arrays.write_attribute_layer(model.data, "UVMap", mesh_arrays.AttributeLayer("CORNER", "FLOAT2", atlas))
    convert_with_oracle([model], make_resampling_oracle(implicit))
    assert [override_nodes.has_override_modifier(obj) for obj in get_mesh_objects()] == [False, False, False, True]
    assert read_visible_corners()["UVMap"].max() == pytest.approx(2 / 3 + 0.5, abs=2e-3)
    assert len(get_mesh_datablocks()) == 1


def test_variants_implicit_part_has_angle_shading_and_latent():
    collection = convert_with_oracle([create_joined_boxes(smooth=True)], make_resampling_oracle(implicit=True))
    (data,) = get_mesh_datablocks()
    assert not data.has_custom_normals
    assert sum(edge.use_edge_sharp for edge in data.edges) == 12
    assert np.array_equal(schema.read_part_records(collection)[0].latent, np.ones((2, 3, 3, 3)))


def test_variants_point_cloud_source_builds_geometry():
    (meshed,) = infer_box_result(reader.read_snapshot(bpy.context, [create_joined_boxes()]).source).built
    before = read_visible_corners()
    bpy.data.batch_remove(bpy.data.objects)
    cloud = add_scene_object("Cloud", bpy.data.meshes.new("Cloud"))
    cloud.data.from_pydata(before["position"][:, :3].tolist(), [], [])
    part = replace(meshed.part, mesh=None)
    convert_with_oracle([cloud], lambda source: Result(Program([part]), [MeshedPart(part, meshed.mesh, [])]))
    assert_corners_equal(before, read_visible_corners(), [])
    assert cloud not in get_mesh_objects()


@pytest.mark.parametrize(("uvs", "mesh_count"), [("keep", 4), ("separate", 8)])
def test_variants_above_override_limit_use_further_meshes(uvs, mesh_count):
    model = create_joined_boxes([create_random_pose(index) for index in range(16)])
    add_random_attribute(model, "UVMap", "FLOAT2", "CORNER")
    repeated_uvs = np.tile(
        mesh_arrays.read_attribute_values(model.data.attributes["UVMap"])[: 8 * BOX_CORNER_COUNT], (2, 1)
    )
    mesh_arrays.write_attribute_layer(model.data, "UVMap", mesh_arrays.AttributeLayer("CORNER", "FLOAT2", repeated_uvs))
    before = read_visible_corners()
    convert_with_oracle([model], config=InstancingConfig(max_overrides_per_mesh=2), uvs=uvs)
    assert_corners_equal(before, read_visible_corners())
    assert len(get_mesh_datablocks()) == mesh_count


def test_variants_retessellated_surface_keeps_shading():
    model = create_joined_boxes(smooth=True)
    for face in model.data.polygons[-len(BOX_FACES) :]:
        face.use_smooth = False
    before = read_visible_corners()
    convert_with_oracle([model], make_resampling_oracle(implicit=False, error=0.0))
    assert_corners_equal(before, read_visible_corners(), ["normal"])


def test_variants_flipped_face_keeps_shading():
    def infer(source):
        result = infer_box_result(source)
        result.built[0].origins[1].corners[:4] = BOX_CORNER_COUNT + np.array([0, 3, 2, 1])
        return result

    model = create_joined_boxes(smooth=True)
    model.data.polygons[len(BOX_FACES)].flip()
    model.data.update()
    before = read_visible_corners()
    convert_with_oracle([model], infer)
    after = read_visible_corners()
    nearest = cKDTree(after["position"]).query(before["position"])[1]
    assert np.abs((before["normal"] * after["normal"][nearest]).sum(1)).min() > 0.999
