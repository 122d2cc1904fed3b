import numpy as np
import pytest
import trimesh
from hypothesis import given
from hypothesis import strategies as st

from progrip_core.geometry.mesh import Mesh
from progrip_core.geometry.topology import is_watertight
from tests.fixtures.fused_meshes import close_labels, compute_box_sdf, create_closed_partition, describe_solid, mesh_sdf


@pytest.fixture(scope="module")
def sphere():
    mesh = trimesh.creation.icosphere(2, 0.5)
    return describe_solid(Mesh.from_faces(mesh.vertices, mesh.faces))


@given(seed=st.integers(0, 10_000), count=st.integers(2, 6))
def test_closing_random_partition_gives_solids_that_cover_each_triangle_once(sphere, seed, count):
    volume, samples = sphere
    labels = (volume.mesh.face_centers @ np.random.default_rng(seed).normal(size=(3, count))).argmax(1)
    segments = close_labels(volume, samples, labels).segments.values()
    assert all(is_watertight(segment.mesh.triangles) for segment in segments)
    covered = np.concatenate([segment.surface.source_triangles for segment in segments])
    np.testing.assert_array_equal(np.sort(covered), np.arange(len(labels)))


def test_closing_one_cut_gives_both_sides_the_same_membrane(sphere):
    volume, samples = sphere
    segments = close_labels(volume, samples, (volume.mesh.face_centers[:, 2] > 0.2).astype(int)).segments.values()
    assert sum(segment.query.signed_volume for segment in segments) == pytest.approx(volume.surface.signed_volume)


def test_closing_ring_on_a_plate_spans_an_annulus_and_leaves_its_opening_free():
    def compute_sdf(points):
        ring = np.maximum(
            np.abs(np.hypot(points[..., 0], points[..., 1]) - 0.3) - 0.05, np.abs(points[..., 2] - 0.05) - 0.1
        )
        return np.minimum(ring, compute_box_sdf(points, (0, 0, -0.05), (0.495, 0.495, 0.045)))

    volume, samples = describe_solid(mesh_sdf(compute_sdf, 64))
    labels = (volume.mesh.face_centers[:, 2] > 0.012).astype(int)
    plate, ring = close_labels(volume, samples, labels).segments.values()
    assert is_watertight(ring.mesh.triangles)
    assert ring.query.find_closest_points(np.zeros((1, 3)))[0][0] > 0.2
    assert len(plate.split_components()) == 1


def test_closing_patch_of_a_flat_wall_is_undone():
    volume, samples = describe_solid(mesh_sdf(lambda points: compute_box_sdf(points, 0, (0.495, 0.3, 0.2)), 40))
    is_patch = np.linalg.norm(volume.mesh.face_centers - (0, 0, 0.2), axis=1) < 0.15
    assert list(close_labels(volume, samples, is_patch.astype(int)).segments) == [0]


def test_close_all_segments_patch_between_linked_segments_takes_their_caps_and_spoils_no_link():
    volume, samples = describe_solid(mesh_sdf(lambda points: compute_box_sdf(points, 0, (0.495, 0.3, 0.2)), 40))
    x, y, z = volume.mesh.face_centers.T
    labels = np.where((z > 0.19) & (np.abs(x) < 0.3) & (np.abs(y) < 0.2), 0, 1 + (x > 0))
    labels[(labels > 0) & (z < 0) & (np.abs(x) < 0.2)] = 3
    closed = create_closed_partition(volume, samples, labels, linked_labels=[1, 2])
    closed.close_linked_segments()
    linked = list(closed.segments.values())
    segments = closed.close_all_segments()
    assert len(linked) == 2
    assert all(segment in segments for segment in linked)
    assert all(is_watertight(segment.mesh.triangles) for segment in segments)
    assert sum(segment.query.signed_volume for segment in segments) == pytest.approx(volume.surface.signed_volume)


def test_close_linked_segments_sliver_is_unlinked_and_its_linked_neighbor_is_unchanged():
    volume, samples = describe_solid(mesh_sdf(lambda points: compute_box_sdf(points, 0, (0.495, 0.3, 0.2)), 40))
    centers = volume.mesh.face_centers
    labels = np.where(np.linalg.norm(centers - (0.2, 0, 0.2), axis=1) < 0.15, 2, centers[:, 0] > 0.1)
    closed = create_closed_partition(volume, samples, labels, linked_labels=[1, 2])
    closed.close_linked_segments()
    assert closed.is_linked.tolist() == [False, True, False]
    np.testing.assert_array_equal(closed.partition.labels, labels)


def test_update_changed_labels_discards_only_their_segments(sphere):
    volume, samples = sphere
    discarded = []
    closed = close_labels(volume, samples, np.digitize(volume.mesh.face_centers[:, 2], [-0.2, 0.2]), discarded)
    bottom, middle, top = closed.segments.values()
    vertices = top.vertex_indices
    field = 0.3 - volume.mesh.vertices[vertices, 2]
    closed.update(closed.partition.release_regions({2: (vertices, field)}, 0.002, [np.ones(3, bool)]))
    assert discarded == [middle, top]
    closed.close_all_segments()
    assert closed.segments[0] is bottom
    assert closed.segments[2].surface.vertices[:, 2].min() == pytest.approx(0.3, abs=0.003)
    assert sum(segment.surface_area for segment in closed.segments.values()) == pytest.approx(volume.surface.area)


def create_release_fields(volume, samples):
    """A sphere's partition at z = 0.2, and the fields with which its top releases the band below z = 0.3."""
    closed = close_labels(volume, samples, (volume.mesh.face_centers[:, 2] > 0.2).astype(int))
    vertices = closed.segments[1].vertex_indices
    return closed.partition, {1: (vertices, 0.3 - volume.mesh.vertices[vertices, 2])}


@pytest.mark.parametrize(("ranks", "is_released"), [([1, 0], True), ([0, 1], False), ([0, 0], False)])
def test_release_regions_with_ranks_gives_only_to_a_higher_rank(sphere, ranks, is_released):
    before, fields = create_release_fields(*sphere)
    after = before.release_regions(fields, 0.002, [np.ones(2, bool)], np.array(ranks))
    assert (after.areas @ after.labels < before.areas @ before.labels - 0.01) == is_released


@pytest.mark.parametrize(("is_undone", "is_restored"), [([True, True], True), ([False, True], False)])
def test_undo_releases_returns_surface_only_between_undone_labels(sphere, is_undone, is_restored):
    before, fields = create_release_fields(*sphere)
    after = before.release_regions(fields, 0.002, [np.ones(2, bool)]).undo_releases(np.array(is_undone))
    assert (after.areas @ after.labels == pytest.approx(before.areas @ before.labels)) == is_restored
