import numpy as np
import trimesh
from hypothesis import given, settings
from hypothesis import strategies as st

from progrip_core.geometry.arrays import dot
from progrip_core.geometry.clipping import ClippableMesh
from progrip_core.geometry.mesh import Mesh
from progrip_core.geometry.topology import encode_edge_keys
from progrip_core.geometry.winding import WindingVolume
from progrip_core.texturing.correspondence import restore_polygons


@settings(max_examples=15)
@given(st.integers(0, 10_000), st.sampled_from([0, 0.5, 1]), st.sampled_from([0, 0.3, 1]))
def test_winding_volume_flipped_and_duplicate_faces_point_outward(seed, flip_fraction, duplicate_fraction):
    rng, sphere = np.random.default_rng(seed), trimesh.creation.icosphere(1)
    centers = np.array([(0, 0, 0), (1.2, 0, 0), (0, 4, 0)]) + 1e5
    combined = trimesh.util.concatenate([sphere.copy().apply_translation(center) for center in centers])
    faces = np.where(rng.random((len(combined.faces), 1)) < flip_fraction, combined.faces[:, ::-1], combined.faces)[:-2]
    faces = np.concatenate([faces, faces[rng.random(len(faces)) < duplicate_fraction, ::-1]])
    volume = WindingVolume(Mesh.from_faces(combined.vertices, faces))
    assert (dot(volume.mesh.triangle_area_vectors, volume.mesh.face_centers - centers[faces[:, 0] // 42]) > 0).all()
    np.testing.assert_allclose(volume.winding_number(centers[[0, 2]] - (0.3, 0, 0)), 1, atol=0.1)
    assert not volume.contains(centers + np.array([0, 0, 1.2])).any()


def test_restore_polygons_inverted_source_keeps_source_winding():
    sphere = trimesh.creation.icosphere(1)
    volume = WindingVolume(Mesh.from_faces(sphere.vertices, sphere.faces[:, ::-1]))
    keys = encode_edge_keys(*sphere.faces[:1, :2].T)
    split = ClippableMesh.from_mesh(volume.mesh).split_edges(keys, sphere.vertices[sphere.faces[0, :2]].mean(0)[None])
    mesh = restore_polygons(volume.mesh, split, len(split.triangles))[0]
    for variant in (mesh, Mesh(mesh.vertices, mesh.corners, mesh.face_sizes)):
        assert (dot(variant.triangle_area_vectors, variant.face_centers) < 0).all()


def test_restore_polygons_repeated_vertex_is_triangulated():
    vertices = np.random.default_rng(0).normal(size=(5, 3))
    mesh = Mesh(vertices, np.array([0, 1, 2, 3, 0, 1, 1, 4, 1, 0, 2, 3, 0, 4]), np.array([4, 4, 6]))
    cleaned = ClippableMesh.from_mesh(mesh).remove_degenerate_triangles()
    rebuilt = restore_polygons(mesh, cleaned, len(cleaned.triangles))[0]
    assert rebuilt.face_sizes.tolist() == [4] + [3] * 5
    assert not len(rebuilt.repeated_corners)
    np.testing.assert_allclose(rebuilt.triangle_areas.sum(), mesh.triangle_areas.sum())
