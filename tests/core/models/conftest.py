import pytest
import torch

from progrip_core.models.weights import load_model


@pytest.fixture
def model():
    torch.manual_seed(0)
    return load_model(device="cpu")
