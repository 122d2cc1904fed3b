import numpy as np
import pytest
import trimesh

from train.remeshing import RemeshingConfig, sample_remeshed_surface


@pytest.mark.parametrize(
    ("style", "expected_radius"), [({}, 0.52), ({"is_sharp": True}, 0.5025), ({"blur_sigma": 1.0}, 0.52)]
)
def test_sample_remeshed_surface_nested_spheres_gives_outer_offset(style, expected_radius):
    outer = trimesh.creation.icosphere(3, 0.5).triangles
    triangles = np.concatenate([outer, 0.5 * outer])
    config = RemeshingConfig(resolution=40, **style)
    points, normals, faces = sample_remeshed_surface(triangles, 1000, np.random.default_rng(0), config)
    radii = np.linalg.norm(points, axis=1)
    assert len(points) > 950
    assert faces.max() < len(outer)
    np.testing.assert_allclose(radii, expected_radius, atol=0.008)
    assert np.quantile((normals * points).sum(1) / radii, 0.05) > 0.9
