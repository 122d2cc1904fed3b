import numpy as np
import pytest
import torch

from train.procedural.builder import ProgramBuilder
from train.procedural.primitives import sample_union_surface


def test_sample_union_surface_overlapping_solids_omits_interior():
    builder = ProgramBuilder(np.random.default_rng(0), [], torch.device("cpu"))
    builder.add_board((0, 0, 0), (0.2, 0.3, 0.4))
    builder.add_bar((0, 0, 0), (1, 0, 0), 0.05)
    cloud = sample_union_surface(builder.program)
    assert cloud.points[cloud.instance_labels == 1, 0].min().item() == pytest.approx(0.204, abs=0.005)
