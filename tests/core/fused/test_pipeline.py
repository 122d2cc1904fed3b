import numpy as np
import pytest
from scipy.spatial.transform import Rotation

from progrip_core.fused.pipeline import NO_REPEATS_NOTE
from progrip_core.fused.predictions import clear_prediction_cache
from progrip_core.geometry.mesh import Mesh
from progrip_core.geometry.topology import is_watertight
from progrip_core.geometry.transforms import transform_points
from progrip_core.geometry.winding import WindingVolume
from progrip_core.pipeline.inference import infer
from progrip_core.result import Source
from progrip_core.settings import Settings
from tests.fixtures.fused_meshes import (
    LEG_POSITIONS,
    compute_box_sdf,
    compute_vertex_distances,
    flatten_result,
    get_instance_counts,
    get_most_instanced_part,
    make_fused_rock,
    make_fused_stand,
    make_fused_table,
    mesh_sdf,
)

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def result():
    return infer(Source(make_fused_table()))


def test_table_gives_one_top_and_four_legs_in_place(result):
    assert get_instance_counts(result) == [4, 1]
    legs = get_most_instanced_part(result).part
    np.testing.assert_allclose(sorted(legs.translations[:, :2].round(1).tolist()), np.round(sorted(LEG_POSITIONS), 1))
    np.testing.assert_allclose(np.sort(legs.scale), [0.04, 0.04, 0.255], atol=0.012)


def test_table_moves_no_point_beyond_the_reported_error(result):
    error = result.program.tolerance
    assert 0 < error <= 0.009 * make_fused_table().size
    assert compute_vertex_distances(make_fused_table(), flatten_result(result)).max() <= error + 2e-4
    heights = WindingVolume(make_fused_table()).compute_signed_distances(flatten_result(result).vertices)
    assert heights.max() <= error + 2e-4
    assert heights.min() > -0.018  # A cap reaches into its neighbor.


def test_table_parts_are_closed_and_capped_in_the_creases(result):
    assert all(is_watertight(each.mesh.triangles) for each in result.built)
    legs = get_most_instanced_part(result)
    cap_points = legs.mesh.vertices[legs.mesh.triangles[-legs.cap_face_count :].ravel()]
    assert np.abs(transform_points(legs.part.matrices, cap_points)[..., 2] - 0.245).max() < 0.02


def test_table_without_caps_has_open_parts():
    parts = infer(Source(make_fused_table()), Settings(cap=False)).built
    assert [(each.cap_face_count, is_watertight(each.mesh.triangles)) for each in parts] == [(0, False)] * 2


def test_table_without_links_keeps_each_face_once_and_in_place():
    mesh = make_fused_table()
    unlinked = infer(Source(mesh), Settings(link=False, cap=False))
    assert get_instance_counts(unlinked) == [1] * 5
    assert flatten_result(unlinked).triangle_areas.sum() == pytest.approx(mesh.triangle_areas.sum())
    assert compute_vertex_distances(flatten_result(unlinked), mesh).max() < 1e-9


def test_table_legs_below_the_smallest_part_stay_unlinked():
    assert max(get_instance_counts(infer(Source(make_fused_table()), Settings(smallest_part=60)))) == 1


def test_table_same_input_gives_the_same_result(result):
    clear_prediction_cache()
    repeated = infer(Source(make_fused_table()))
    np.testing.assert_array_equal(flatten_result(repeated).vertices, flatten_result(result).vertices)


def test_table_tight_tolerance_links_nothing_and_suggests_the_legs():
    strict = infer(Source(make_fused_table()), Settings(tolerance=0.0001))
    assert get_instance_counts(strict) == [1] * 5
    assert len({near_miss.replaced_part for near_miss in strict.near_misses}) == 3
    for near_miss in strict.near_misses:
        suggested = transform_points(near_miss.matrix, strict.built[near_miss.part].mesh.vertices)
        replaced = strict.built[near_miss.replaced_part].part
        assert 0 < near_miss.error < 0.02
        np.testing.assert_allclose((suggested.min(0) + suggested.max(0)) / 2, replaced.translations[0], atol=0.02)


def test_table_network_alone_links_legs_without_errors():
    legs = get_most_instanced_part(infer(Source(make_fused_table()), Settings(refine=False))).part
    assert len(legs.errors) == 4
    assert np.isnan(legs.errors[1:]).all()


def test_table_slightly_bent_keeps_its_legs_linked():
    vertices = make_fused_table().vertices
    bend = 0.003 * np.sin(vertices @ np.array([[5, 2, 7], [3, -6, 2], [4, 5, -3]]) + 1)
    assert get_instance_counts(infer(Source(Mesh.from_faces(vertices + bend, make_fused_table().triangles))))[0] == 4


@pytest.mark.parametrize("geometry", ["source", "implicit"])
def test_table_knob_on_one_leg_is_neither_lost_nor_repeated(geometry):
    mesh = make_fused_table(knob_offset=0.04)
    built = flatten_result(infer(Source(mesh), Settings(geometry=geometry)))
    assert compute_vertex_distances(mesh, built).max() < 0.015
    assert not ((built.vertices[:, 0] < -0.43) & (built.vertices[:, 2] < 0.2)).any()


def test_table_noisy_rotated_distant_and_inverted_keeps_its_legs_linked():
    mesh = make_fused_table()
    noise = np.random.default_rng(0).normal(0, 7e-4, mesh.vertices.shape)
    vertices = (mesh.vertices + noise) @ Rotation.random(None, 5).as_matrix()
    is_kept = np.linalg.norm(mesh.face_centers - (0.41, 0.22, 0), axis=1) > 0.02
    assert (
        get_instance_counts(infer(Source(Mesh.from_faces(1000 * vertices + 1e6, mesh.triangles[is_kept, ::-1]))))[0]
        == 4
    )


@pytest.mark.parametrize("geometry", ["source", "implicit"])
def test_table_flipped_doubled_and_degenerate_faces_keep_its_legs_linked(geometry):
    faces = make_fused_table().triangles
    faces = np.where(np.random.default_rng(0).random((len(faces), 1)) < 0.3, faces[:, ::-1], faces)
    mesh = Mesh.from_faces(make_fused_table().vertices, np.concatenate([faces, faces[:20], faces[50:90, [0, 0, 1]]]))
    converted = infer(Source(mesh), Settings(geometry=geometry))
    assert get_instance_counts(converted)[0] == 4
    assert np.quantile(compute_vertex_distances(mesh, flatten_result(converted)), 0.99) < 0.01


def test_table_zero_length_edges_leave_no_degenerate_face():
    mesh = make_fused_table()
    vertices = mesh.vertices.copy()
    vertices[mesh.triangles[::100, 0]] = vertices[mesh.triangles[::100, 1]]
    converted = infer(Source(Mesh.from_faces(vertices, mesh.triangles)))
    assert get_instance_counts(converted)[0] == 4
    for built in converted.built:
        assert (built.mesh.triangles != np.roll(built.mesh.triangles, 1, axis=1)).all()
        assert np.bincount(built.mesh.corners, minlength=len(built.mesh.vertices)).all()


def add_stud(points, distances):
    return np.minimum(
        distances, np.maximum(np.hypot(points[..., 0], points[..., 1]) - 0.025, np.abs(points[..., 2]) - 0.155)
    )


def lengthen_post(points, distances):
    return np.maximum(np.hypot(points[..., 0], points[..., 1]) - 0.07, np.abs(points[..., 2] - 0.02) - 0.17)


@pytest.mark.parametrize("modify", [add_stud, lengthen_post])
def test_stand_with_one_different_post_keeps_it_whole_and_suggests_it(modify):
    mesh = make_fused_stand(lambda index, points, distances: modify(points, distances) if index == 3 else distances)
    converted = infer(Source(mesh))
    assert get_instance_counts(converted) == [3, 1, 1]
    (near_miss,) = converted.near_misses
    post = converted.built[near_miss.replaced_part].part
    np.testing.assert_allclose(post.translations[0, :2], LEG_POSITIONS[3], atol=0.01)
    assert 2 * post.scale.max() > 0.27


def test_separate_components_are_linked_whole():
    def compute_sdf(points):
        folded = np.concatenate([np.abs(points[..., :1]) - 0.3, points[..., 1:]], -1)
        seat = compute_box_sdf(folded, (0, 0, 0), (0.15, 0.15, 0.03))
        return np.minimum(seat, compute_box_sdf(folded, (0, 0.12, 0.15), (0.1, 0.03, 0.15)))

    assert get_instance_counts(infer(Source(mesh_sdf(compute_sdf, 130)))) == [2]


@pytest.mark.parametrize("half_extents", [(0.5, 0.3, 0.2), (0.5, 0.3, 0.02)])
def test_plain_block_comes_back_whole(half_extents):
    assert get_instance_counts(infer(Source(mesh_sdf(lambda points: compute_box_sdf(points, 0, half_extents))))) == [1]


def test_rock_comes_back_whole():
    converted = infer(Source(make_fused_rock()))
    assert converted.notes == [NO_REPEATS_NOTE]
    assert [len(each.mesh.face_sizes) for each in converted.built] == [len(make_fused_rock().face_sizes)]


def test_granularity_zero_leaves_small_knobs_on_their_posts():
    def add_knob(index, points, distances):
        return np.minimum(distances, np.linalg.norm(points - (0, 0, 0.19), axis=-1) - 0.045)

    source = Source(make_fused_stand(add_knob))
    coarse, fine = (get_instance_counts(infer(source, Settings(granularity=value))) for value in (0, 1))
    assert sum(coarse) <= 5
    assert fine == [4, 4, 1]
