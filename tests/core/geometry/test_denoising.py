import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.spatial import cKDTree

from progrip_core.geometry.arrays import dot, normalize_vectors
from progrip_core.geometry.denoising import denoise_oriented_points

POINT_COUNT = 3000
seeds = st.integers(0, 1000)


def sample_board(rng, thickness):
    """Sample both sides of a board about as densely as inference samples a fused mesh."""
    sides = rng.choice([-1.0, 1.0], (POINT_COUNT, 1))
    return np.hstack([rng.uniform(0, 0.3, (POINT_COUNT, 2)), sides * thickness / 2]), sides * [0, 0, 1]


def denoise_points(points, normals):
    return denoise_oriented_points(
        points.astype(np.float32), normals.astype(np.float32), cKDTree(points).query(points, 13)[1]
    )


@pytest.mark.slow
@settings(max_examples=10)
@given(seed=seeds, thickness=st.sampled_from([0.008, 0.05]), noise=st.sampled_from([0, 0.0007]))
def test_denoising_outlier_normals_are_corrected(seed, thickness, noise):
    rng = np.random.default_rng(seed)
    points, expected_normals = sample_board(rng, thickness)
    normals = normalize_vectors(expected_normals + rng.normal(0, 150 * noise, expected_normals.shape))
    normals[:60] = normalize_vectors(expected_normals[:60] + rng.normal(0, 1, (60, 3)) * [3, 3, 0])
    _, filtered_normals = denoise_points(points + expected_normals * rng.normal(0, noise, (POINT_COUNT, 1)), normals)
    assert np.mean(dot(filtered_normals, expected_normals)[:60] > 0.9) > 0.9
    assert np.mean(dot(filtered_normals, expected_normals) > 0.95) > 0.99


@pytest.mark.slow
@settings(max_examples=10)
@given(seed=seeds, thickness=st.sampled_from([0, 0.001, 0.008]))
def test_denoising_thin_wall_keeps_both_sides(seed, thickness):
    points, normals = sample_board(np.random.default_rng(seed), thickness)
    filtered_points, filtered_normals = denoise_points(points, normals)
    np.testing.assert_allclose(filtered_points, points, atol=1e-6)
    assert np.mean(dot(filtered_normals, normals) > 0.999) > 0.99


def test_denoising_shallow_step_keeps_riser():
    along, across = np.random.default_rng(0).uniform(0, 0.3, (2, POINT_COUNT))
    height = np.clip(across - 0.15, 0, 0.004)
    on_wall = (height > 0.001) & (height < 0.003)
    normals = np.where(((height > 0) & (height < 0.004))[:, None], [0, -1.0, 0], [0, 0, 1.0])
    _, filtered_normals = denoise_points(np.column_stack([along, across - height, height]), normals)
    assert dot(filtered_normals, normals)[on_wall].min() > 0.9
