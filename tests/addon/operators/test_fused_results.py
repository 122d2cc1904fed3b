"""The corrections and Join to One Mesh on the closed parts of a fused mesh."""

import bpy
import numpy as np
import pytest

from progrip_blender.editing import near_misses
from progrip_blender.instancing.caps import get_cap_mask
from progrip_blender.storage import queries, schema, source_objects
from progrip_blender.ui import summary
from tests.fixtures import scene_models as models
from tests.fixtures.fused_scenes import (
    STOOL_CELL_SIZE,
    compute_cap_area,
    compute_expected_uvs,
    create_fused_stool,
    read_arrays,
    read_world_solid,
)
from tests.fixtures.ui_models import get_instance_counts, get_instance_groups, get_last_result, ops, select_objects

pytestmark = pytest.mark.slow

LEG_SECTION_AREA = 0.1**2 - (4 - np.pi) * 0.03**2
LEG_VOLUME = 0.55 * LEG_SECTION_AREA


@pytest.fixture(scope="module")
def stool_blend_path(addon, tmp_path_factory):
    bpy.ops.wm.read_homefile(use_empty=True, use_factory_startup=True)
    select_objects(create_fused_stool())
    ops.infer()
    bpy.ops.wm.save_as_mainfile(filepath=str(path := tmp_path_factory.mktemp("fused") / "stool.blend"))
    return str(path)


@pytest.fixture
def stool(stool_blend_path):
    """The three linked legs, the leg with the knob, the seat and the source."""
    bpy.ops.wm.open_mainfile(filepath=stool_blend_path)
    assert get_instance_counts() == [3, 1, 1]
    legs, *others = get_instance_groups()
    knob_leg, seat = sorted((obj for (obj,) in others), key=lambda obj: len(obj.data.polygons))
    legs.sort(key=lambda obj: queries.get_instance_record(obj).error)
    return legs, knob_leg, seat, schema.get_source_objects(get_last_result())[0]


def assert_all_closed():
    for obj in models.get_mesh_objects():
        assert read_world_solid(obj).is_volume, obj.name


def assert_join_restores_source(source):
    expected = read_arrays(source)
    ops.join()
    (joined,) = models.get_mesh_objects()
    actual = read_arrays(joined)
    assert read_world_solid(joined).is_volume
    np.testing.assert_array_equal(actual.mesh.corners, expected.mesh.corners)
    np.testing.assert_allclose(actual.mesh.vertices, expected.mesh.vertices, atol=1e-6)
    np.testing.assert_array_equal(actual.layers["UVMap"].values, expected.layers["UVMap"].values)
    np.testing.assert_array_equal(actual.face_material_indices, expected.face_material_indices)
    assert list(joined.data.materials) == list(source.data.materials)
    assert not joined.data.has_custom_normals


def join_to_solid(body_count=1):
    ops.join()
    (joined,) = models.get_mesh_objects()
    solid = read_world_solid(joined)
    assert solid.is_volume
    assert solid.body_count == body_count
    return joined, solid


def read_surface_corners(obj):
    """The position, the UV error and the material name of each corner that is not on a cap."""
    evaluated = obj.evaluated_get(bpy.context.evaluated_depsgraph_get())
    arrays = read_arrays(evaluated)
    points = read_world_solid(evaluated).vertices[arrays.mesh.corners]
    is_surface = ~get_cap_mask(arrays)[arrays.mesh.corner_faces]
    uv_errors = np.abs(arrays.layers["UVMap"].values - compute_expected_uvs(points)).max(1)
    names = np.array([slot.material.name for slot in obj.material_slots])
    corner_materials = names[arrays.face_material_indices[arrays.mesh.corner_faces]]
    return points[is_surface], uv_errors[is_surface], corner_materials[is_surface]


def assert_appearance_matches_position(obj, tolerance):
    points, uv_errors, materials = read_surface_corners(obj)
    assert uv_errors.max() < tolerance
    assert set(materials[points[:, 2] < -0.04]) == {"Steel"}
    assert set(materials[points[:, 2] > 0.04]) == {"Oak"}


def test_join_after_entering_edit_mode_restores_the_source_faces(stool):
    legs, _, seat, source = stool
    assert_all_closed()
    select_objects(legs[1], seat)
    bpy.ops.object.mode_set(mode="EDIT")
    bpy.ops.object.mode_set(mode="OBJECT")
    assert_join_restores_source(source)


def test_join_after_mesh_edit_unites_the_solids_and_keeps_unedited_faces(stool):
    legs, _, _, source = stool
    expected = read_world_solid(source)
    for vertex in legs[0].data.vertices:
        position = legs[0].matrix_world @ vertex.co
        position.z -= 0.1 * (position.z < -0.25)
        vertex.co = legs[0].matrix_world.inverted() @ position
    joined, solid = join_to_solid()
    assert solid.volume - expected.volume == pytest.approx(3 * 0.1 * LEG_SECTION_AREA, rel=0.1)
    assert compute_cap_area(joined) < 0.5 * LEG_SECTION_AREA
    assert (solid.triangles_center[:, 2] > 0.25).sum() == (expected.triangles_center[:, 2] > 0.25).sum()


@pytest.mark.parametrize("has_source", [True, False])
def test_join_after_material_edit_keeps_it_in_one_solid(stool, has_source):
    _, knob_leg, _, source = stool
    expected_volume = read_world_solid(source).volume
    instance_uv_error = max(read_surface_corners(obj)[1].max() for obj in models.get_mesh_objects())
    if has_source:
        knob_leg.data.materials.append(bpy.data.materials.new("Felt"))
        min(knob_leg.data.polygons, key=lambda face: abs((knob_leg.matrix_world @ face.center).z)).material_index = 2
    else:
        source_objects.delete_sources(get_last_result())
    joined, solid = join_to_solid()
    assert solid.volume == pytest.approx(expected_volume, rel=0.005)
    assert not has_source or (solid.euler_number, compute_cap_area(joined)) == (2, 0)
    assert_appearance_matches_position(joined, 1e-5 if has_source else instance_uv_error + 2e-4)
    assert sum(joined.data.materials[face.material_index].name == "Felt" for face in joined.data.polygons) == has_source


@pytest.mark.parametrize("is_deleted", [False, True])
def test_join_after_removing_a_leg_closes_its_socket(stool, is_deleted):
    legs, _, _, source = stool
    expected_volume = read_world_solid(source).volume - is_deleted * LEG_VOLUME
    if is_deleted:
        bpy.data.objects.remove(legs[1])
    else:
        legs[1].location.z -= 0.2
    assert join_to_solid(2 - is_deleted)[1].volume == pytest.approx(expected_volume, rel=0.01)


def test_join_after_replace_part_unites_the_replacement(stool):
    legs, _, _, _ = stool
    bpy.ops.mesh.primitive_cylinder_add(location=(3, 0, 0), depth=8)
    donor = bpy.context.object
    select_objects(legs[0])
    ops.replace_part(donor=donor.name)
    bpy.data.objects.remove(donor)
    for obj in legs:
        obj.location.z += 0.02
    join_to_solid()


def test_link_near_miss_on_whole_part_replaces_its_object_and_keeps_its_appearance(stool):
    legs, knob_leg, _, _ = stool
    ((near_miss, _),) = near_misses.get_unresolved_near_misses(get_last_result()).values()
    assert near_miss.error == pytest.approx(0.025, abs=0.008)
    (label,) = summary.get_result_summary(bpy.context, get_last_result()).near_miss_labels.values()
    assert label.startswith(f"{knob_leg.data.name} like {legs[0].data.name}: ".replace("Stool ", ""))
    knob_leg.name = "Front leg"
    expected_center = read_world_solid(knob_leg).center_mass
    ops.link_near_miss()
    assert get_instance_counts() == [4, 1]
    assert (knob_leg.name, knob_leg.data) == ("Front leg", legs[0].data)
    np.testing.assert_allclose(read_world_solid(knob_leg).center_mass, expected_center, atol=0.01)
    assert_appearance_matches_position(knob_leg, 0.03)
    assert not near_misses.get_unresolved_near_misses(get_last_result())
    assert_all_closed()
    _, solid = join_to_solid()
    assert solid.vertices[solid.vertices[:, 2] < 0.1, 0].max() < 0.34  # The knob is gone.


def test_link_selected_on_near_miss_resolves_it(stool):
    legs, knob_leg, _, _ = stool
    expected_cap_area = compute_cap_area(legs[0])
    select_objects(legs[0], knob_leg)
    ops.link_selected()
    assert get_instance_counts() == [4, 1]
    assert compute_cap_area(knob_leg) == pytest.approx(expected_cap_area)
    assert not near_misses.get_unresolved_near_misses(get_last_result())
    assert_appearance_matches_position(knob_leg, 0.03)
    assert_all_closed()


def test_revert_and_make_unique_keep_parts_closed_and_unedited(stool):
    legs, _, seat, source = stool
    select_objects(legs[1], seat)
    ops.revert()
    select_objects(legs[2])
    ops.make_unique()
    assert get_instance_counts() == [1] * 5
    assert_all_closed()
    assert read_world_solid(legs[1]).volume == pytest.approx(LEG_VOLUME, rel=0.1)
    assert_appearance_matches_position(legs[1], 1e-5)
    assert_join_restores_source(source)


def test_set_master_on_resampled_instance_keeps_parts_closed(stool):
    legs, _, _, _ = stool
    select_objects(legs[2])
    ops.set_master()
    assert get_instance_counts() == [3, 1, 1]
    assert compute_cap_area(legs[0]) >= 0.9 * LEG_SECTION_AREA
    errors = [queries.get_instance_record(obj).error for obj in legs]
    assert errors[2] < 1e-6 < max(errors) < 2 * STOOL_CELL_SIZE  # A rim can differ by one split face on each side.
    assert_all_closed()
    assert_appearance_matches_position(legs[0], 0.02)
    join_to_solid()


def test_dissolve_merges_instances_into_their_neighbor(stool):
    legs, knob_leg, seat, source = stool
    select_objects(legs[0])
    ops.dissolve()
    assert set(models.get_mesh_objects()) == {knob_leg, seat}
    assert_all_closed()
    assert read_world_solid(seat).body_count == 1
    assert compute_cap_area(seat) < 2 * LEG_SECTION_AREA
    assert_join_restores_source(source)


def test_infer_on_capped_part_keeps_it_closed_and_unedited(stool):
    legs, _, seat, source = stool
    select_objects(legs[0])
    ops.dissolve()
    select_objects(seat)
    ops.infer(link=False)
    assert get_instance_counts() == [1] * 5
    assert len(schema.find_results(bpy.context.scene)) == 1
    assert_all_closed()
    seat = max(models.get_mesh_objects(), key=lambda obj: len(obj.data.polygons))
    assert compute_cap_area(seat) > 3.6 * LEG_SECTION_AREA
    assert_join_restores_source(source)


def test_find_copies_on_capped_part_links_closed_instances(stool):
    legs, _, seat, source = stool
    leg_center = read_world_solid(legs[0]).center_mass
    select_objects(legs[0])
    ops.dissolve()
    select_objects(seat)
    bpy.ops.object.mode_set(mode="EDIT")
    bpy.ops.mesh.select_all(action="DESELECT")
    bpy.ops.object.mode_set(mode="OBJECT")
    for face in seat.data.polygons:
        center = seat.matrix_world @ face.center
        face.select = bool(center.z < 0.19 and np.linalg.norm(center[:2] - leg_center[:2]) < 0.1)
    bpy.ops.object.mode_set(mode="EDIT")
    ops.find_copies()
    assert get_instance_counts() == [3, 1, 1]
    assert_all_closed()
    assert_join_restores_source(source)


@pytest.mark.parametrize(("settings", "expected_counts"), [({"link": False}, [1] * 5), ({"cap": False}, [3, 1, 1])])
def test_run_again_without_link_or_cap_still_joins_to_the_source(stool, settings, expected_counts):
    source = stool[-1]
    ops.run_again(**settings)
    assert get_instance_counts() == expected_counts
    assert {read_world_solid(obj).is_volume for obj in models.get_mesh_objects()} == {"link" in settings}
    assert_join_restores_source(source)


def test_import_program_of_fused_result_yields_closed_parts(stool, tmp_path):
    expected_volumes = sorted(read_world_solid(obj).volume for obj in models.get_mesh_objects())
    ops.export_program(filepath=str(tmp_path / "stool.progrip"))
    bpy.ops.wm.read_homefile(use_empty=True, use_factory_startup=True)
    ops.import_program(filepath=str(tmp_path / "stool.progrip"))
    assert get_instance_counts() == [3, 1, 1]
    assert_all_closed()
    volumes = sorted(read_world_solid(obj).volume for obj in models.get_mesh_objects())
    np.testing.assert_allclose(volumes, expected_volumes, rtol=1e-4)
    ops.join()
    assert_all_closed()


def test_infer_fused_legs_have_origins_at_seat(stool):
    legs, *_ = stool
    origins = np.array([obj.matrix_world.translation for obj in legs])
    np.testing.assert_allclose(np.abs(origins), [[0.28, 0.2, 0.2]] * len(legs), atol=STOOL_CELL_SIZE)


def test_retopologize_part_fused_legs_stay_closed_and_capped(stool):
    legs, *_ = stool
    select_objects(legs[0])
    ops.retopologize_part(faces=200)
    assert len(legs[1].data.polygons) <= 200
    assert_all_closed()
    assert compute_cap_area(legs[1]) == pytest.approx(LEG_SECTION_AREA, rel=0.5)
