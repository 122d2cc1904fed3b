import numpy as np
import pytest

from progrip_core.fused.collars import CollarConfig, attach_collars
from progrip_core.fused.linking import Linker, LinkingConfig
from progrip_core.fused.verification import LinkTest, VerificationConfig
from progrip_core.geometry.topology import is_watertight
from progrip_core.geometry.transforms import make_affine, transform_points
from tests.fixtures.fused_meshes import close_labels, compute_box_sdf, describe_solid, mesh_sdf

pytestmark = pytest.mark.slow
POSITIONS = np.array([-0.3, 0.0, 0.3])
TOLERANCE = 0.009


@pytest.fixture(scope="module")
def solid():
    """A plate with three equal posts along z."""

    def compute_sdf(points):
        posts = [compute_box_sdf(points, (x, 0, 0.1), (0.05, 0.05, 0.2)) for x in POSITIONS]
        return np.min([compute_box_sdf(points, (0, 0, -0.1), (0.495, 0.2, 0.03)), *posts], axis=0)

    return describe_solid(mesh_sdf(compute_sdf, 110))


def link_posts(solid, cut_heights):
    volume, samples = solid
    centers = volume.mesh.face_centers
    posts = np.abs(centers[:, :1] - POSITIONS).argmin(1)
    closed = close_labels(volume, samples, (posts + 1) * (centers[:, 2] > np.take(cut_heights, posts)))
    linker = Linker(LinkTest(volume, 1.0, 0.0, None, VerificationConfig()), LinkingConfig())
    poses = make_affine(np.tile(np.eye(3), (3, 1, 1)), POSITIONS[:, None] * [1, 0, 0])
    linker.add_family([closed.segments[label] for label in (1, 2, 3)], poses)
    attach_collars(linker, closed, CollarConfig())
    return linker.parts


def test_collar_lower_cut_on_an_instance_is_covered_within_the_tolerance(solid):
    (part,) = link_posts(solid, [0.0, 0.0, -0.017])
    extended = part.extended_prototype
    assert is_watertight(extended.mesh.triangles)
    points = transform_points(np.linalg.inv(part.poses[2]), part.segments[2].probes.points)
    assert part.segments[0].segment.query.find_closest_points(points)[0].max() > TOLERANCE
    assert extended.query.find_closest_points(points)[0].max() <= part.comparisons[2].error + 1e-9 <= TOLERANCE
    borrowed = np.flatnonzero(~np.isin(extended.vertex_indices, part.segments[0].segment.vertex_indices))
    assert solid[0].compute_signed_distances(extended.mesh.vertices[borrowed]).max() < 0


def test_collar_lower_cut_on_the_prototype_needs_none(solid):
    (part,) = link_posts(solid, [-0.017, 0.0, 0.0])
    assert len(part.segments) == 3
    assert part.extended_prototype is None


def test_collar_cut_far_from_the_joint_stays_unlinked(solid):
    assert [len(part.segments) for part in link_posts(solid, [0.03, 0.03, -0.03])] == [2, 1]
