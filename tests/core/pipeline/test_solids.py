import numpy as np
import pytest
import trimesh

from progrip_core.geometry.mesh import Mesh
from progrip_core.pipeline.solids import close_face_sets, compute_solid_union
from tests.fixtures.exact_meshes import make_box, transform_mesh

CUBE = make_box(1, 1, 1)


def convert_to_trimesh(mesh):
    return trimesh.Trimesh(mesh.vertices, mesh.triangles, process=False)


def unite_meshes(meshes, is_cap=None):
    mesh = Mesh.concatenate(meshes)
    face_operands = np.repeat(np.arange(len(meshes)), [len(operand.face_sizes) for operand in meshes])
    is_cap = np.zeros(len(face_operands), bool) if is_cap is None else is_cap(mesh.face_centers)
    return mesh, *compute_solid_union(mesh, face_operands, is_cap)


def test_solid_union_of_overlapping_cubes_keeps_uncut_quads_and_locates_every_corner():
    mesh, union, correspondence = unite_meshes([CUBE, transform_mesh(CUBE, (0.5, 0.5, 0.5))])
    assert convert_to_trimesh(union).is_volume
    assert convert_to_trimesh(union).volume == pytest.approx(15 / 8 * convert_to_trimesh(CUBE).volume)
    assert (union.face_sizes == 4).sum() == 6
    located = np.einsum("ck,ckd->cd", correspondence.weights, mesh.vertices[mesh.corners[correspondence.corners]])
    np.testing.assert_allclose(located, union.vertices[union.corners], atol=1e-6)


def test_solid_union_with_coincident_caps_welds_them_exactly():
    cut_position = CUBE.vertices[:, 0].max()
    meshes = [CUBE, transform_mesh(CUBE, (1, 0, 0))]
    _, union, _ = unite_meshes(meshes, lambda centers: np.isclose(centers[:, 0], cut_position))
    assert (len(union.vertices), union.face_sizes.tolist()) == (12, [4] * 10)
    assert convert_to_trimesh(union).is_volume


@pytest.mark.parametrize("is_open", [False, True])
def test_solid_union_with_open_or_inside_out_operand_keeps_its_faces(is_open):
    other = transform_mesh(CUBE, (0.5, 0.5, 0.5))
    other = other.select_faces(np.arange(5)) if is_open else Mesh(other.vertices, other.corners[::-1], other.face_sizes)
    mesh, _, correspondence = unite_meshes([CUBE, other])
    assert sorted(correspondence.faces) == list(range(len(mesh.face_sizes)))


@pytest.mark.slow
def test_close_face_sets_on_complementary_sets_yields_solids_that_fill_the_mesh():
    sphere = trimesh.creation.icosphere(3)
    is_top = sphere.triangles_center[:, 2] > 0.3
    face_sets = [np.flatnonzero(is_top), np.flatnonzero(~is_top)]
    solids = close_face_sets(Mesh.from_faces(sphere.vertices, sphere.faces), face_sets)
    for faces, (mesh, correspondence, cap_face_count) in zip(face_sets, solids, strict=True):
        assert convert_to_trimesh(mesh).is_volume
        np.testing.assert_array_equal(correspondence.faces[:-cap_face_count], faces)
    assert sum(convert_to_trimesh(mesh).volume for mesh, _, _ in solids) == pytest.approx(sphere.volume)
