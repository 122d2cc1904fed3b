import numpy as np
import pytest

from progrip_core.training.plad.sampled_shape import create_fused_shape
from tests.fixtures.finetuning import sample_boxes
from tests.fixtures.training_shapes import compute_depth_in_table


@pytest.mark.slow
def test_create_fused_shape_adjacent_components_removes_gap(shapes, shape):
    assert np.abs(compute_depth_in_table(shape.points + shapes[1].to_file[:3, 3])).max() < 0.005
    points, normals, _ = sample_boxes(((1, 0.2, 1), (0, 0.101, 0)), ((1, 0.2, 1), (0, -0.101, 0)), count=24_000)
    stack = create_fused_shape(points, normals)
    gap_point_counts = [
        np.count_nonzero((abs(cloud[:, 1]) < 0.002) & (abs(cloud).max(1) < 0.49)) for cloud in (points, stack.points)
    ]
    assert gap_point_counts[1] < 0.1 * gap_point_counts[0]
    sheet = sample_boxes(((1, 0.002, 1), (0, 0, 0)))
    assert len(create_fused_shape(*sheet[:2]).points) == len(sheet[0])
