import numpy as np
import pytest
import trimesh

from train.segmenter_data.shape_augmentation import (
    DonorIndex,
    ShapeAugmentationConfig,
    replace_parts,
    thicken_parts,
    warp_axes,
)

CONFIG = ShapeAugmentationConfig(deletion_probability=0, replacement_probability_range=(1, 1), thickening_probability=1)


def replace_with_cones(soup, rng, config):
    return replace_parts(soup, DonorIndex([trimesh.creation.cone(0.1, 0.4).triangles]), rng, config)


@pytest.mark.parametrize("augment", [replace_with_cones, thicken_parts, warp_axes])
def test_augmentation_table_changes_shape_and_keeps_groups(table, augment):
    soup = table.to_soup()
    moments = soup.compute_moments()
    for seed in range(4):
        augmented = augment(soup, np.random.default_rng(seed), CONFIG).compute_moments()
        assert not np.allclose(augmented.areas, moments.areas)
        assert augmented.group_congruent().tolist() == moments.group_congruent().tolist()
