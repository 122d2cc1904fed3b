import numpy as np
import pytest
import trimesh
from hypothesis import given
from hypothesis import strategies as st

from progrip_core.fused.voids import fill_voids
from progrip_core.geometry.mesh import Mesh
from tests.fixtures.fused_meshes import close_labels, describe_solid


@pytest.fixture(scope="module")
def sphere():
    mesh = trimesh.creation.icosphere(2, 0.5)
    return describe_solid(Mesh.from_faces(mesh.vertices, mesh.faces))


def close_sectors(sphere, directions):
    return list(close_labels(*sphere, (sphere[0].mesh.face_centers @ directions).argmax(1)).segments.values())


def compute_volume(segments):
    return sum(segment.query.signed_volume for segment in segments)


def test_fill_voids_six_patches_of_a_sphere_get_their_core_back(sphere):
    segments = close_sectors(sphere, np.hstack([np.eye(3), -np.eye(3)]))
    expected = sphere[0].surface.signed_volume
    assert compute_volume(segments) < 0.9 * expected
    is_fixed = np.arange(6) != 4
    filled = fill_voids(segments, is_fixed, np.zeros(6, bool), 0.002)
    assert compute_volume(filled) == pytest.approx(expected)
    assert [after is before for after, before in zip(filled, segments, strict=True)] == is_fixed.tolist()


def test_fill_voids_only_fixed_segments_changes_nothing(sphere):
    segments = close_sectors(sphere, np.hstack([np.eye(3), -np.eye(3)]))
    assert fill_voids(segments, np.ones(6, bool), np.zeros(6, bool), 0.002) == segments


def test_fill_voids_defective_segment_is_the_host_however_thin_the_void(sphere):
    segments = close_sectors(sphere, np.hstack([np.eye(3), -np.eye(3)]))
    is_defective = np.arange(6) == 2
    filled = fill_voids(segments, np.zeros(6, bool), is_defective, np.inf)
    assert [after is not before for after, before in zip(filled, segments, strict=True)] == is_defective.tolist()


@given(seed=st.integers(0, 10_000), count=st.integers(3, 6))
def test_fill_voids_random_partition_stays_closed_and_keeps_its_surface(sphere, seed, count):
    segments = close_sectors(sphere, np.random.default_rng(seed).normal(size=(3, count)))
    no_segments = np.zeros(len(segments), bool)
    filled = fill_voids(segments, no_segments, no_segments, 0.002)
    assert compute_volume(filled) >= compute_volume(segments) - 1e-12
    for before, after in zip(segments, filled, strict=True):
        assert not after.mesh.compute_boundary_mask().any()
        np.testing.assert_array_equal(after.surface.triangles, before.surface.triangles)
