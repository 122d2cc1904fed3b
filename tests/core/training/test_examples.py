import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from progrip_core.data.augmentation import augment_cloud
from progrip_core.models.point_ops import estimate_signed_distances
from progrip_core.training.examples import OccupancySamplingConfig, sample_occupancy_targets
from progrip_core.training.pseudo_labels import UnlabeledCloudSampler


@pytest.mark.slow
@given(st.integers(0, 5))
def test_occupancy_targets_augmented_cloud_stay_consistent(shapes, seed):
    torch.manual_seed(seed)
    cloud = augment_cloud(UnlabeledCloudSampler(shapes)(rng := np.random.default_rng(seed)), rng)
    samples = sample_occupancy_targets(cloud)[: OccupancySamplingConfig.samples_per_group]
    distances = estimate_signed_distances(samples[:, :3], cloud.points, cloud.normals)[0]
    assert ((distances < 0) == samples[:, 3]).float().mean() > 0.93
