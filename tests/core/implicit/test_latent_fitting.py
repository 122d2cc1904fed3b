import numpy as np
import pytest
import trimesh

from progrip_core.geometry.mesh import Mesh
from progrip_core.geometry.winding import WindingVolume
from progrip_core.implicit.latent_fitting import LatentFittingConfig, find_outliers
from progrip_core.implicit.targets import build_targets_from_meshes
from progrip_core.models.decoder import MAX_PART_EXTENT
from progrip_core.program import make_canonical_part

pytestmark = pytest.mark.slow

CONFIG = LatentFittingConfig()
RADIUS = 0.5


@pytest.fixture(scope="module")
def sphere_target():
    sphere = trimesh.creation.icosphere(4, RADIUS)
    mesh = Mesh.from_faces(sphere.vertices, sphere.faces)
    part = make_canonical_part("Sphere", mesh, np.eye(4)[None], np.zeros(1), np.eye(3))
    return build_targets_from_meshes([part], WindingVolume(mesh))[0]


def make_sphere_logits(target, radius):
    axis = np.linspace(-MAX_PART_EXTENT, MAX_PART_EXTENT, CONFIG.outlier_grid_size)
    points = np.stack(np.meshgrid(axis, axis, axis, indexing="ij"), -1) * target.scale
    return 100 * (radius - np.linalg.norm(points, axis=-1))


@pytest.mark.parametrize("offset", [-0.005, 0, 0.005])
def test_find_outliers_deviation_within_limit_returns_none(sphere_target, offset):
    assert len(find_outliers(make_sphere_logits(sphere_target, RADIUS + offset), sphere_target, CONFIG)) == 0


@pytest.mark.parametrize(("radius", "expected_radii"), [(0.52, [0.5, 0.52]), (0.48, [0.5]), (0, [0.5])])
def test_find_outliers_deviation_beyond_limit_returns_visible_points(sphere_target, radius, expected_radii):
    outliers = find_outliers(make_sphere_logits(sphere_target, radius), sphere_target, CONFIG)
    assert np.unique(np.linalg.norm(outliers, axis=1).round(2)).tolist() == expected_radii
