import numpy as np
import pytest
import torch

from train.segmenter_data.batches import augment_clouds, stack_samples
from train.segmenter_data.fusion import FusionConfig, build_validation_sample, fuse_scene
from train.segmenter_data.samples import SampleConfig, score_partition
from train.segmenter_data.scenes import create_scene

pytestmark = pytest.mark.slow
SAMPLE_CONFIG = SampleConfig(point_count=3000, surface_point_count=12_000)


@pytest.fixture(scope="module")
def table_sample(table):
    return build_validation_sample(table, SAMPLE_CONFIG)


def test_validation_sample_table_joins_each_foot_to_its_leg(table_sample):
    assert [len(np.unique(labels)) for labels in table_sample.node_labels] == [9, 5, 1]
    assert [len(np.unique(labels)) for labels in table_sample.group_labels] == [3, 2, 1]
    is_below_top = table_sample.points[:, 1] < 0.15
    assert table_sample.is_repeated[:2, is_below_top].all()
    assert not table_sample.is_repeated[2].any()


def test_score_partition_true_and_trivial_partitions(table_sample):
    instances = table_sample.node_labels[0]
    assert score_partition(instances, table_sample) == (1, 1)
    assert score_partition(np.zeros_like(instances), table_sample)[0] == 0


def test_fuse_scene_two_objects_with_crop_gives_normalized_batch(table):
    soup = table.to_soup()
    scene = create_scene([soup, soup.with_triangles(soup.triangles + np.array([0, 0, 0.8]))])
    config = FusionConfig(max_voxel_count=3e5, hole_probability=1, multiple_object_crop_probability=1)
    samples = fuse_scene(scene, SAMPLE_CONFIG, np.random.default_rng(0), config)
    points, normals, targets = stack_samples(samples, torch.device("cpu"))
    points, normals = augment_clouds(points, normals)
    assert targets.node_labels.shape == (2, 3, 3000)
    assert targets.node_labels[0, 2].unique().tolist() == [0, 1]
    assert targets.is_repeated[0, 2].all()
    torch.testing.assert_close((points.amax(1) - points.amin(1)).amax(1), torch.ones(2))
    torch.testing.assert_close(normals.norm(dim=-1), torch.ones(2, 3000))
