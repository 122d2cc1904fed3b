from dataclasses import replace

import numpy as np
import pytest
import torch

from progrip_core.data.augmentation import augment_cloud
from progrip_core.models import weights
from progrip_core.models.model import ProgripModel
from progrip_core.training import objectives
from progrip_core.training.examples import create_training_example
from progrip_core.training.pseudo_labels import UnlabeledCloudSampler
from tests.fixtures.training_runs import SynchronizationCounter


@pytest.mark.slow
@pytest.mark.parametrize("slots", [None, (3, 4)])
def test_batched_losses_equal_unbatched_without_more_synchronization(shapes, slots):
    torch.manual_seed(0)
    model = ProgripModel(slots) if slots else weights.load_model(device="cpu")
    losses = objectives.compute_paper_losses if slots else objectives.compute_anchored_losses
    rng = np.random.default_rng(0)
    clouds = [augment_cloud(UnlabeledCloudSampler(shapes)(rng), rng) for _ in range(3)]
    clouds = [replace(item, instance_labels=(item.points[:, 0] > 0).long()) for item in clouds]
    examples = [create_training_example(cloud, "occupancy", 800) for cloud in clouds]
    counts = []
    unbatched_losses = [losses(model, [example]) for example in examples]
    for size in (1, 3):
        with SynchronizationCounter() as counter:
            batch_losses = losses(model, examples[:size])
        counts.append(counter.count)
    assert counts[0] == counts[1] < (5 if slots else 25)
    for name in batch_losses.keys() - {"mask", "score", "group"}:  # which draw their prompts at random
        torch.testing.assert_close(
            batch_losses[name], torch.cat([item[name] for item in unbatched_losses]), rtol=1e-3, atol=1e-4
        )
