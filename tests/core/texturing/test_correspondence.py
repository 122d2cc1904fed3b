import numpy as np
import trimesh

from progrip_core.geometry.arrays import compute_norms
from progrip_core.geometry.clipping import ClippableMesh
from progrip_core.geometry.mesh import Mesh
from progrip_core.geometry.proximity import SurfaceQuery
from progrip_core.geometry.topology import encode_edge_keys
from progrip_core.result import Source
from progrip_core.texturing.correspondence import (
    compute_instance_correspondences,
    compute_source_correspondence,
    restore_polygons,
    restrict_to_one_object,
)
from tests.fixtures.capped_meshes import HALF_TURN, make_capped_half, make_sphere


def interpolate_corners(values, correspondence):
    return np.einsum("ck,ckd->cd", correspondence.weights, values[correspondence.corners])


def test_compute_instance_correspondences_intact_faces_need_no_query_or_weights():
    mesh = make_sphere()
    faces = np.arange(10, 50)
    restored, locations = restore_polygons(mesh, ClippableMesh.from_mesh(mesh).select_triangles(faces)[0], len(faces))
    (correspondence,) = compute_instance_correspondences(Source(mesh), None, restored, locations, np.eye(4)[None])
    assert correspondence.weights is None
    np.testing.assert_array_equal(correspondence.faces, faces)
    np.testing.assert_array_equal(
        mesh.vertices[mesh.corners[correspondence.corners]], restored.vertices[restored.corners]
    )


def test_compute_instance_correspondences_split_faces_are_interpolated():
    mesh = make_sphere()
    edge = mesh.triangles[0, :2]
    split = ClippableMesh.from_mesh(mesh).split_edges(
        encode_edge_keys(edge[:1], edge[1:]), mesh.vertices[edge].mean(0, keepdims=True)
    )
    restored, locations = restore_polygons(mesh, split, len(split.triangles))
    (correspondence,) = compute_instance_correspondences(Source(mesh), None, restored, locations, np.eye(4)[None])
    assert len(locations.fragment_triangles) == 4
    points = interpolate_corners(mesh.vertices[mesh.corners], correspondence)
    np.testing.assert_allclose(points, restored.vertices[restored.corners], atol=1e-6)


def test_compute_instance_correspondences_cap_maps_into_one_face_of_its_instance():
    mesh = make_sphere()
    half = make_capped_half(Source(mesh), 1, [np.eye(4), HALF_TURN])
    for correspondence, side in zip(half.origins, (1, -1), strict=True):
        (face,) = np.unique(correspondence.faces[-half.cap_face_count :])
        assert side * mesh.face_centers[face, 2] > 0
        weights = correspondence.weights[-3 * half.cap_face_count :]
        assert weights.min() > 0.2
        assert np.abs(np.linalg.det(weights.reshape(-1, 3, 3))).min() > 1e-4


def test_compute_source_correspondence_other_tessellation_has_no_face_across_seam():
    mesh = make_sphere()
    uvs = mesh.vertices[mesh.corners, :2] + 10 * (mesh.face_centers[mesh.corner_faces, :1] > 0.3)
    ball = trimesh.creation.icosphere(3)
    target = Mesh.from_faces(ball.vertices, ball.faces)
    correspondence = compute_source_correspondence(Source(mesh, corner_uvs=uvs), SurfaceQuery(mesh), target, np.eye(4))
    target_uvs = interpolate_corners(uvs, correspondence)
    assert np.ptp(target_uvs) > 10
    assert compute_norms(target_uvs - target_uvs[target.next_corners]).max() < 0.5


def test_restrict_to_one_object_overlapping_objects_samples_only_the_main_one():
    neighbor = trimesh.creation.icosphere(2, 0.3).apply_translation((1.3, 0, 0))
    joined = trimesh.util.concatenate([neighbor, trimesh.creation.icosphere(2)])
    mesh = Mesh.from_faces(joined.vertices, joined.faces)
    objects = (np.arange(len(joined.faces)) >= len(neighbor.faces)).astype(np.int64)
    source = Source(mesh, objects, face_materials=objects)
    sphere = trimesh.creation.icosphere(3)
    target = Mesh.from_faces(sphere.vertices, sphere.faces)
    pose = np.diag([1.1, 1.1, 1.1, 1])
    spanning = compute_source_correspondence(source, SurfaceQuery(mesh), target, pose)
    assert set(objects[spanning.faces]) == {0, 1}

    restricted = restrict_to_one_object(source, spanning, target, pose)
    assert objects[restricted.faces].all()
    points = interpolate_corners(mesh.vertices[mesh.corners], restricted)
    np.testing.assert_allclose(points, target.vertices[target.corners], atol=0.03)
