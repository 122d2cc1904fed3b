from dataclasses import replace

import numpy as np
import pytest
import trimesh
from hypothesis import given
from hypothesis import strategies as st

from progrip_core.fused.predictions import predict_surface
from progrip_core.fused.proposals import ProposalConfig, Proposals
from progrip_core.geometry.arrays import compute_norms, normalize_vectors
from progrip_core.geometry.mesh import Mesh
from progrip_core.geometry.point_cloud import SurfaceSamples, embed_oriented_points
from progrip_core.models import weights
from tests.fixtures.fused_meshes import compute_box_sdf, make_fused_table, mesh_sdf

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def predictions():
    """On two blocks that stand apart."""

    def compute_sdf(points):
        large = compute_box_sdf(points, (-0.3, 0, 0), (0.15, 0.1, 0.2))
        return np.minimum(large, compute_box_sdf(points, (0.3, 0, 0), (0.1, 0.1, 0.1)))

    return predict_surface(mesh_sdf(compute_sdf), weights.load_model(device="cpu"))


def select_one_block(superpoints):
    return superpoints.points[:, np.ptp(superpoints.points, axis=0).argmax()] > 0.1


def sample_wire():
    """So thin that many samples share a cell of the lookup grid."""
    rod = trimesh.creation.cylinder(0.006, 1)
    points, faces = trimesh.sample.sample_surface(rod, 40_000, seed=0)
    return SurfaceSamples(points, rod.face_normals[faces])


def test_confidence_pinhole_barely_lowers_that_of_a_free_standing_block(predictions):
    masks = np.tile(select_one_block(predictions.superpoints), (2, 1))
    masks[1, masks[1].argmax()] = False
    whole, with_pinhole = Proposals(predictions, ProposalConfig()).compute_confidences(masks)
    assert with_pinhole > 0.6 * whole > 0


@given(seed=st.integers(0, 1000))
def test_despeckling_pinhole_or_speck_restores_the_mask(predictions, seed):
    mask = select_one_block(predictions.superpoints)
    corrupted = mask ^ (np.arange(len(mask)) == np.random.default_rng(seed).integers(len(mask)))
    np.testing.assert_array_equal(predictions.superpoints.despeckle_masks(corrupted[None])[0], mask)


@pytest.mark.parametrize("is_thin", [False, True])
def test_grid_lookup_is_nearly_as_close_as_the_tree(predictions, is_thin):
    samples = sample_wire() if is_thin else predictions.superpoints.samples
    rng = np.random.default_rng(0)
    points = samples.points[:2000] + rng.normal(0, 0.002, (2000, 3)).astype(np.float32)
    normals = normalize_vectors(samples.normals[:2000] + rng.normal(0, 0.05, (2000, 3))).astype(np.float32)
    embedded = embed_oriented_points(points, normals)
    distances = compute_norms(samples.tree.data[samples.find_nearest_by_grid(points, normals, exact=True)] - embedded)
    assert np.quantile(distances - samples.tree.query(embedded)[0], 0.95) < samples.spacing / 2


def test_segmentation_noisy_table_keeps_the_top_whole():
    clean = make_fused_table()
    normals = trimesh.Trimesh(clean.vertices, clean.triangles, process=False).vertex_normals
    noise = np.random.default_rng(0).normal(0, 0.001, (len(normals), 1))
    noisy = predict_surface(
        Mesh.from_faces(clean.vertices + normals * noise, clean.triangles), weights.load_model(device="cpu")
    )
    assert np.bincount(noisy.segmentation[0].numpy(), noisy.superpoints.areas).max() > 0.55


def test_prediction_cache_is_keyed_by_the_hole_mask_and_the_tessellation():
    mesh = make_fused_table()
    model = weights.load_model(device="cpu")
    closed = predict_surface(mesh, model)
    assert predict_surface(mesh, model, np.zeros(len(mesh.vertices), bool)) is closed
    assert not closed.superpoints.samples.is_near_boundary.any()
    hole_mask = np.ones(len(mesh.vertices), bool)
    with_holes = predict_surface(mesh, model, hole_mask)
    assert with_holes.superpoints.samples.is_near_boundary.all()
    flipped = replace(mesh, tessellation=mesh.triangle_corners[:, ::-1])
    assert predict_surface(flipped, model, hole_mask) is not with_holes
