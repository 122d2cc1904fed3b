import numpy as np
import pytest
import torch

from train.procedural.builder import ProgramBuilder
from train.procedural.families import RIGID_FAMILY_WEIGHTS, SMOOTH_FAMILY_WEIGHTS
from train.procedural.primitives import sample_union_surface


@pytest.mark.parametrize("build_shape", [*RIGID_FAMILY_WEIGHTS, *SMOOTH_FAMILY_WEIGHTS])
def test_family_random_seeds_give_valid_clouds(build_shape):
    for seed in range(6):
        builder = ProgramBuilder(np.random.default_rng(seed), [], torch.device("cpu"))
        build_shape(builder)
        cloud = sample_union_surface(builder.program)
        assert len(cloud.points) > 2000
        assert cloud.points.isfinite().all()
        torch.testing.assert_close(cloud.normals.norm(dim=1), torch.ones(len(cloud.points)))
