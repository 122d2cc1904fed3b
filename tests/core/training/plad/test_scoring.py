import numpy as np
import pytest

from progrip_core.training.plad.sampled_shape import SampledShape
from progrip_core.training.plad.scoring import compute_link_recall, compute_shape_f_score
from tests.fixtures.finetuning import sample_boxes


@pytest.mark.parametrize(("shift", "score"), [(0, 100), (0.008, 100), (0.012, 0), (0.5, 0)])
def test_shape_f_score_offset_plane_uses_surface_distance(shift, score):
    points = np.random.default_rng(0).random((2, 9000, 3)) * (1, 1, 0)
    normals = np.tile([0, 0, 1.0], (9000, 1))
    shifted = SampledShape(points[0] + shift * normals, normals)
    assert compute_shape_f_score(shifted, SampledShape(points[1], normals)) == pytest.approx(score, abs=1)


@pytest.mark.parametrize(
    ("instances", "parts", "fraction"),
    [([0, 1, 2, 3], [5, 5, 5, 5], 1), ([3, 2, 1, 0], [0, 0, 1, 1], 0.5), ([0, 0, 0, 1], [0, 0], 0)],
)
def test_link_recall_relabeled_instances_counts_covered_links(instances, parts, fraction):
    points, normals, components = sample_boxes(*(((0.1, 0.1, 0.5), (0.3 * k, 0, 0)) for k in range(4)), count=2000)
    target = SampledShape(points, normals, components, np.array([0, 0, 0, 1]))
    predicted = SampledShape(points, normals, np.array(instances)[components], np.array(parts))
    assert compute_link_recall(predicted, target) == fraction


@pytest.mark.parametrize(("parts", "fraction"), [([0, 1, 0, 1], 1), ([0, 1, 0, 2], 0.5), ([0, 0, 1, 1], 0)])
def test_link_recall_split_instances_counts_by_area(parts, fraction):
    points, normals, components = sample_boxes(*(((0.1, 0.1, 0.5), (x, 0, 0)) for x in (0, 0.3)))
    halves = SampledShape(points, normals, 2 * components + (points[:, 2] > 0), np.array(parts))
    target = SampledShape(points, normals, components, np.array([0, 0]))
    assert compute_link_recall(halves, target) == pytest.approx(fraction, abs=0.03)
