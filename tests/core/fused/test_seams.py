import numpy as np
import pytest

from progrip_core.fused.probes import ProbeConfig, ProbedSegment
from progrip_core.fused.seams import SeamConfig, find_capped_probes, find_groove_points
from progrip_core.geometry.transforms import make_affine
from tests.fixtures.fused_meshes import close_labels, compute_box_sdf, describe_solid, mesh_sdf

pytestmark = pytest.mark.slow


def find_seams(solid, labels, prototype_label, instance_label, offset):
    """Return the numbers of capped probes and of groove points."""
    segments = close_labels(*solid, labels).segments
    prototype, instance = (
        ProbedSegment(segments[label], 1.0, ProbeConfig()) for label in (prototype_label, instance_label)
    )
    inverse = make_affine(np.eye(3), np.array([-offset, 0, 0]))
    projection = instance.project(prototype.segment.query, inverse)
    capped = find_capped_probes(prototype, instance, projection, inverse, SeamConfig())
    return capped.sum(), len(find_groove_points(prototype, instance, inverse, solid[0].surface, SeamConfig()).points)


def test_find_capped_probes_socket_shows_only_if_the_prototype_has_it():
    def compute_sdf(points):
        posts = [compute_box_sdf(points, (x, 0, 0), (0.08, 0.08, 0.3)) for x in (-0.3, 0.3)]
        return np.min([compute_box_sdf(points, (-0.3, 0.2, 0), (0.04, 0.2, 0.06)), *posts], axis=0)

    solid = describe_solid(mesh_sdf(compute_sdf, 110))
    centers = solid[0].mesh.face_centers
    labels = np.where(centers[:, 1] > 0.088, 0, 1 + (centers[:, 0] > 0))
    assert find_seams(solid, labels, 1, 2, 0.6)[0] > 50
    assert find_seams(solid, labels, 2, 1, -0.6)[0] == 0


def test_find_groove_points_rounded_end_leaves_a_groove_at_a_flush_cut():
    def compute_sdf(points):
        short = compute_box_sdf(points, (-0.3, 0, -0.15), (0.07, 0.07, 0.138)) - 0.007
        return np.minimum(short, compute_box_sdf(points, (0.3, 0, 0), (0.07, 0.07, 0.288)) - 0.007)

    solid = describe_solid(mesh_sdf(compute_sdf, 110))
    centers = solid[0].mesh.face_centers
    labels = np.where(centers[:, 0] < 0, 1, 2 * (centers[:, 2] < -0.004))
    assert find_seams(solid, labels, 1, 2, 0.6)[1] > SeamConfig().max_groove_sample_count
    assert find_seams(solid, labels, 2, 2, 0)[1] == 0
