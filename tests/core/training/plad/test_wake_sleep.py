import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from progrip_core.training.plad.wake_sleep import ProgramKDE


@pytest.mark.slow
@given(st.integers(0, 1000))
def test_program_kde_sample_keeps_instances_and_rigid_poses(search_result, seed):
    sample = ProgramKDE([search_result])(np.random.default_rng(seed))
    for part, original in zip(sample.parts, search_result.parts, strict=True):
        np.testing.assert_allclose(np.abs(part.sizes), np.ones_like(original.sizes))
        np.testing.assert_allclose(np.linalg.det(part.rotations), 1)
        extents, original_extents = (np.abs(item.rotations) @ item.scale for item in (part, original))
        assert 1e-4 < np.abs(np.log(extents / original_extents)).max() < 0.5
