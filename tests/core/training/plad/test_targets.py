import numpy as np
import torch

from progrip_core.data.labeled_cloud import LabeledCloud
from progrip_core.training.plad import targets
from progrip_core.training.plad.sampled_shape import SampledShape
from tests.fixtures.finetuning import sample_boxes


def test_link_targets_keep_verified_and_reject_harmful_links():
    lengths = [0.5, 0.5, 0.62, 0.5, 0.62]
    points, normals, components = sample_boxes(
        *(((0.05, 0.08, z), (0.22 * k - 0.45, 0, 0)) for k, z in enumerate(lengths))
    )
    part_labels = np.array([0, 0, 0, 1, 2])[components]
    cloud = LabeledCloud(
        *(torch.tensor(a).float() for a in (points, normals)), *map(torch.tensor, (components, part_labels))
    )
    view = targets.GeneratorInput(cloud.points, cloud.normals, torch.empty(0), cloud.instance_labels)
    links = targets.compute_link_targets(view, cloud, SampledShape(points, normals), 0.2, torch.zeros(5, 5))
    assert links.probabilities[0, 1:].tolist() == [1, 1, 0.5, 0]
    assert links.loss_weights[0, 3] < links.loss_weights[0, 1] < links.loss_weights[0, 4]
