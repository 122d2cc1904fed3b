import numpy as np
import pytest

from train.segmenter_data.scenes import SceneConfig, SceneSampler


@pytest.mark.parametrize("layout", ["attachment_probability", "arrangement_probability"])
def test_sample_scene_several_objects_is_normalized_and_labeled(table, layout):
    probabilities = {"smooth_probability": 0, "attachment_probability": 0} | {layout: 1}
    sampler = SceneSampler([table], SceneConfig(**probabilities))
    scenes = [sampler.sample_scene(np.random.default_rng(seed)) for seed in range(8)]
    assert max(scene.object_labels.max() for scene in scenes) >= 2
    for soup, object_labels, _ in scenes:
        assert np.ptp(soup.triangles, axis=(0, 1)).max() == pytest.approx(1)
        assert soup.labels[soup.instance_starts].tolist() == list(range(len(object_labels)))


def test_sample_scene_no_models_is_reproducible():
    first, second = (SceneSampler([]).sample_scene(np.random.default_rng(3)) for _ in range(2))
    np.testing.assert_array_equal(first.soup.triangles, second.soup.triangles)
