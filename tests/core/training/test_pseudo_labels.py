import numpy as np
import pytest
import torch

from progrip_core.training.pseudo_labels import PseudoLabeledCloudSampler
from tests.fixtures.training_runs import create_trainer
from tests.fixtures.training_shapes import compute_depth_in_table


@pytest.mark.slow
def test_pseudo_labels_trained_decomposer_finds_top_and_four_legs(shapes, tmp_path):
    trainer = create_trainer(shapes, tmp_path, steps=130)
    trainer.train()
    cloud = PseudoLabeledCloudSampler(shapes, trainer.model, tmp_path).load_cloud(1)
    points = cloud.points + torch.tensor([0, -0.23, 0])
    assert np.abs(compute_depth_in_table(points.numpy())).max() < 1e-3
    is_leg = points[:, 1] < -0.1
    quadrants = (points[:, 0] > 0) * 2 + (points[:, 2] > 0)
    legs = [cloud.instance_labels[is_leg & (quadrants == quadrant)] for quadrant in range(4)]
    assert len({int(leg.mode().values) for leg in legs}) == 4
    assert min((leg == leg.mode().values).float().mean() for leg in legs) > 0.9
    part_label = cloud.part_labels[is_leg].mode().values
    assert (cloud.part_labels[is_leg] == part_label).float().mean() > 0.9
    assert (cloud.part_labels[points[:, 1] > 0.039] == part_label).float().mean() < 0.1
