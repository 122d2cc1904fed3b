import numpy as np
import pytest
import trimesh
from hypothesis import given, settings
from hypothesis import strategies as st

from progrip_core.geometry.arrays import compute_norms
from progrip_core.geometry.mesh import Mesh
from progrip_core.geometry.proximity import SurfaceQuery
from progrip_core.result import Source
from progrip_core.texturing.atlas import AtlasConfig, attach_texture_atlas
from progrip_core.texturing.charts import unwrap_mesh
from tests.fixtures.capped_meshes import HALF_TURN, make_capped_half, make_sphere


def assert_pixels_map_to_faces(mesh, longest_side):
    """Assert that the layout's gradients map the pixel under each triangle's center back to that center."""
    layout = unwrap_mesh(mesh, longest_side)
    assert max(layout.pixel_triangles.shape) <= longest_side
    positions = layout.corner_positions[mesh.triangle_corners].mean(1)
    triangles = layout.pixel_triangles[tuple(positions.astype(int).T[::-1])]
    offsets = np.einsum("tk,tkd->td", positions - positions[triangles], layout.pixel_gradients[triangles])
    assert (triangles >= 0).all()
    assert (
        compute_norms(mesh.face_centers[triangles] + offsets - mesh.face_centers).max()
        < compute_norms(layout.pixel_gradients).max()
    )


@pytest.mark.slow
@settings(max_examples=8)
@given(st.integers(0, 10_000), st.sampled_from([200, 2000]))
def test_unwrap_mesh_noisy_sphere_gives_each_face_pixels(seed, longest_side):
    rng = np.random.default_rng(seed)
    ball = trimesh.creation.icosphere(2)
    vertices = (ball.vertices + rng.normal(0, 0.04, ball.vertices.shape)) * rng.uniform(20, 120, 3)
    assert_pixels_map_to_faces(Mesh.from_faces(vertices, ball.faces), longest_side)


def test_unwrap_mesh_helix_has_no_overlap():
    angles = np.arange(60) * 0.3
    rails = [np.c_[radius * np.cos(angles), radius * np.sin(angles), 5 * angles] for radius in (30, 60)]
    faces = np.arange(59)[:, None, None] + np.array([(0, 60, 61), (0, 61, 1)])
    assert_pixels_map_to_faces(Mesh.from_faces(np.concatenate(rails), faces.reshape(-1, 3)), 2000)


def bake_halves(**config_fields):
    """Return a linked and an unlinked half of a sphere that has a UV seam of three pixels."""
    mesh = make_sphere()
    seam_offsets = 3 / 64 * (mesh.face_centers[mesh.corner_faces, :1] > 0.3)
    uvs = mesh.vertices[mesh.corners] @ [(1, 0), (0, 1), (0.5, 0.5)] + seam_offsets
    source = Source(mesh, corner_uvs=uvs, face_pixels=np.full(len(mesh.face_sizes), 64))
    halves = [make_capped_half(source, 1, [np.eye(4), HALF_TURN]), make_capped_half(source, -1)]
    config = AtlasConfig(min_model_pixels=1, **config_fields)
    return attach_texture_atlas(source, SurfaceQuery(mesh), halves, lambda stage, fraction: None, config)


def test_attach_texture_atlas_gives_one_layout_to_linked_parts_only():
    linked, unlinked = bake_halves()
    first, second = (correspondence.baked for correspondence in linked.origins)
    assert first.layout is second.layout
    assert not np.allclose(first.uvs, second.uvs, atol=0.1)
    assert unlinked.origins[0].baked is None


def test_attach_texture_atlas_interpolation_does_not_cross_seams():
    interpolated = bake_halves()[0].origins[1].baked
    exact = bake_halves(max_interpolation_error=-1)[0].origins[1].baked
    errors = 64 * compute_norms(interpolated.uvs - exact.uvs)[exact.layout.is_exposed]
    assert (errors > 0).mean() > 0.3
    assert errors.max() < 1


def test_attach_texture_atlas_above_pixel_budget_reduces_density():
    default_count, reduced_count = (
        bake_halves(**fields)[0].origins[0].baked.layout.is_exposed.sum()
        for fields in ({}, {"max_total_pixels": 10_000})
    )
    assert 1000 < reduced_count < 10_000 / 2 < default_count
