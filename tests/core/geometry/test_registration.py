import numpy as np
import pytest
from scipy.spatial.transform import Rotation

from progrip_core.geometry.mesh import Mesh
from progrip_core.geometry.proximity import SurfaceQuery
from progrip_core.geometry.registration import refine_pose_icp
from progrip_core.geometry.transforms import make_affine, transform_points
from tests.fixtures.exact_meshes import make_box


@pytest.mark.parametrize("size", [1e-4, 1, 1e4])
@pytest.mark.parametrize("scale", [1, 1.02])
def test_icp_perturbed_box_recovers_pose(size, scale):
    box = make_box(size, 2 * size, 3 * size)
    expected = make_affine(scale * Rotation.from_rotvec([0.02, -0.03, 0.01]).as_matrix(), np.full(3, 0.02 * size))
    target = Mesh(transform_points(expected, box.vertices), box.corners, box.face_sizes)
    pose = refine_pose_icp(SurfaceQuery(box), SurfaceQuery(target), np.eye(4), scale != 1, iteration_count=8)
    np.testing.assert_allclose(transform_points(pose, box.vertices), target.vertices, atol=1e-5 * size)
