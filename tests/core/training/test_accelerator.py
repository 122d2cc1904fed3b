"""GPU results must equal CPU results. Without a GPU, a simulated device enforces the device rules."""

import os
import subprocess
import sys

import numpy as np
import pytest
import torch

from progrip_core.data.augmentation import augment_cloud
from progrip_core.models import devices, weights
from progrip_core.training import objectives
from progrip_core.training.examples import create_training_example
from progrip_core.training.plad.finetune import Tuning
from progrip_core.training.trainer import map_tensors
from progrip_core.training.unsupervised import UnsupervisedConfig
from tests.fixtures.training_shapes import count_table_instances, create_table_mesh, sample_table_cloud

needs_gpu = pytest.mark.skipif(not torch.accelerator.is_available(), reason="there is no GPU")


@pytest.fixture(scope="module")
def directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("tables")
    for height in (0.3, 0.4, 0.5):
        create_table_mesh(height).export(directory / f"{height}.obj")
    return directory


def run_in_subprocess(call):
    """Run `call` in a new process, since Accelerate keeps the first device that a process selects."""
    imports = """from pathlib import PosixPath, WindowsPath
from progrip_core.data.dataset import prepare_dataset
from progrip_core.training.config import StageSchedule
from progrip_core.training.plad.finetune import Tuning, finetune_model
from progrip_core.training.unsupervised import UnsupervisedConfig, train_unsupervised
"""
    return subprocess.run([sys.executable, "-c", imports + call], stdout=subprocess.PIPE, text=True, check=True).stdout


@pytest.mark.slow
def test_simulated_gpu_all_paths_follow_device_rules():
    command = [sys.executable, "-m", "tests.fixtures.simulated_gpu"]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    run = subprocess.run(command, env=environment, capture_output=True, text=True, check=False)
    assert run.returncode == 0, run.stderr


@pytest.mark.slow
@needs_gpu
def test_losses_on_gpu_equal_cpu():
    torch.manual_seed(0)
    rng = np.random.default_rng(0)
    examples = [create_training_example(augment_cloud(sample_table_cloud(), rng), "occupancy", 3600) for _ in range(5)]
    expected = objectives.compute_anchored_losses(weights.load_model(device="cpu"), examples)
    model = weights.load_model()
    actual = objectives.compute_anchored_losses(model, map_tensors(examples, lambda tensor: tensor.to(model.device)))
    for name in expected.keys() - {"mask", "score", "group"}:  # which draw their prompts at random
        assert (actual[name].cpu() / expected[name]).median().item() == pytest.approx(1, abs=0.02), name


@pytest.mark.slow
@needs_gpu
@pytest.mark.parametrize(("refine", "instances"), [(True, [1, 4]), (False, [1, 1, 4])])
def test_inference_on_gpu_finds_four_legs(refine, instances):
    assert count_table_instances(None, refine) == count_table_instances("cpu", refine) == instances


@pytest.mark.slow
@needs_gpu
@pytest.mark.parametrize("slots", [None, (3, 4)])
def test_train_unsupervised_on_gpu_writes_loadable_weights(directory, tmp_path, slots):
    output_path = tmp_path / "weights"
    options = UnsupervisedConfig(
        step_count=8, slots=slots, batch_size=3, precision="bf16", job_count=1, cache_directory=tmp_path
    )
    assert f"on {devices.select_device().type}" in run_in_subprocess(
        f"train_unsupervised({directory!r}, {output_path!r}, {options!r})"
    )
    assert weights.load_model(output_path, "cpu", allow_paper_layout=True).slots == slots


@pytest.mark.slow
@needs_gpu
@pytest.mark.parametrize("tuning", [Tuning(0.3, precision="bf16"), Tuning(0.3, ("rl",))])
def test_finetune_model_on_gpu_keeps_decoder(directory, tmp_path, tuning):
    output_path = tmp_path / "weights"
    assert "Held out, after" in run_in_subprocess(
        f"finetune_model(prepare_dataset({directory!r}, {tmp_path!r}, 1), {output_path!r}, {tuning!r})"
    )
    assert weights.compute_decoder_fingerprint(
        weights.load_model(output_path, "cpu")
    ) == weights.compute_decoder_fingerprint(weights.load_model())
