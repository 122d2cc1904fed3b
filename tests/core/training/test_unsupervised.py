import subprocess
import time
from dataclasses import replace

import numpy as np
import pytest
import torch

from progrip_blender.cli import main
from progrip_core.errors import ProgripError
from progrip_core.geometry.mesh import Mesh
from progrip_core.models import weights
from progrip_core.models.model import ProgripModel
from progrip_core.pipeline.inference import infer
from progrip_core.result import Source
from progrip_core.settings import Settings
from progrip_core.training import checkpoints
from progrip_core.training.unsupervised import train_unsupervised
from tests.fixtures.distributed import run_in_two_processes
from tests.fixtures.training_runs import create_command
from tests.fixtures.training_shapes import create_table_mesh


@pytest.mark.slow
def test_paper_layout_rotated_input_gives_rotated_program(paper_weights):
    mesh = create_table_mesh()
    positions = []
    for rotation in (np.eye(3), np.eye(3)[[1, 2, 0]]):
        source = Source(Mesh.from_faces(mesh.vertices @ rotation, mesh.faces))
        settings = Settings(geometry="implicit", refine=False, weights=str(paper_weights), part_faces=100)
        parts = infer(source, settings).program.parts
        assert len(parts) <= 3
        assert all(len(part.matrices) <= 4 and (np.linalg.det(part.matrices) > 0).all() for part in parts)
        positions.append(np.concatenate([part.matrices[:, :3, 3] for part in parts]) @ rotation.T)
    np.testing.assert_allclose(*positions, atol=0.05)
    with pytest.raises(ProgripError, match="--geometry implicit --no-refine"):
        infer(source, replace(settings, refine=True))


@pytest.mark.slow
def test_train_unsupervised_killed_run_resumes_to_equal_weights(
    directory, unsupervised_config, paper_weights, tmp_path
):
    output_path = tmp_path / "weights"
    messages = []
    blocking_code = """step = trainer.Trainer.train_step
trainer.Trainer.train_step = lambda run, batch: input() if run.state.step == 8 else step(run, batch)"""
    command = create_command(directory, output_path, replace(unsupervised_config, checkpoint_seconds=0), blocking_code)
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.DEVNULL) as process:
        path = tmp_path / "weights.run" / "program.safetensors"
        model = ProgripModel(unsupervised_config.slots)
        while process.poll() is None and not (path.exists() and checkpoints.load_checkpoint(path, model, []).step == 8):
            time.sleep(0.2)
        process.kill()
    assert not output_path.exists()
    with pytest.raises(ProgripError, match="--preset"):
        train_unsupervised(directory, output_path, replace(unsupervised_config, slots=None))
    train_unsupervised(directory, output_path, unsupervised_config, log=messages.append)
    assert "Resuming from step 12" in messages
    resumed, uninterrupted = (
        weights.load_model(item, "cpu", allow_paper_layout=True).state_dict() for item in (output_path, paper_weights)
    )
    torch.testing.assert_close(resumed, uninterrupted, rtol=0, atol=0)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["weights", "weights.png"]


@pytest.mark.slow
def test_train_unsupervised_two_processes_keep_equal_weights(directory, unsupervised_config, tmp_path):
    instrumentation = """task_config = tasks.TaskConfig(anchored_point_count=400)
tasks.create_anchored_task = functools.partial(tasks.create_anchored_task, config=task_config)
step = trainer.Trainer.train_step
def step_and_print(run, batch):
    step(run, batch)
    drawn = getattr(batch[0], "cloud", batch[0]).points.sum().item()
    print("step", drawn, sum(weight.double().sum().item() for weight in run.model.parameters()))
trainer.Trainer.train_step = step_and_print"""
    command = create_command(
        directory,
        tmp_path / "weights",
        replace(unsupervised_config, slots=None, step_count=3, batch_size=2, precision="bf16"),
        instrumentation,
    )
    outputs = run_in_two_processes(command)
    first, second = (np.loadtxt([line[5:] for line in lines if line.startswith("step")]) for lines in outputs)
    assert (first[:, 0] != second[:, 0]).all()
    assert (first[:, 1] == second[:, 1]).all()
    assert len(set(first[:, 1])) == 4
    assert weights.load_model(tmp_path / "weights", "cpu").slots is None


@pytest.mark.slow
def test_train_unsupervised_existing_weights_are_backed_up(directory, unsupervised_config, paper_weights, tmp_path):
    (output_path := tmp_path / "weights").write_bytes(paper_weights.read_bytes())
    train_unsupervised(directory, output_path, replace(unsupervised_config, minutes=0.001))
    assert (tmp_path / "weights.1").read_bytes() == paper_weights.read_bytes() != output_path.read_bytes()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("nowhere --out w", "no directory"),
        ("empty --out w", "holds no shape"),
        ("empty --out empty", "is a directory"),
        ("empty --out mine.txt", "will not be replaced"),
        ("empty --out mine.txt/w", "Cannot write"),
        ("empty --out taken", "not from a run"),
        ("empty --out w --minutes 0", "minutes"),
        ("empty --out w --steps 0", "--steps"),
        ("empty --out w --slots 2 2", "--preset paper"),
        ("empty --out w --preset paper --slots 0 99", "from 1 to"),
        ("empty --out w --device nothing", "cannot be used"),
    ],
)
def test_train_command_invalid_arguments_changes_no_file(arguments, message, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    for name in ("empty", "cache", "taken.run", "taken.run/mine"):
        (tmp_path / name).mkdir()
    (tmp_path / "mine.txt").write_text("mine")
    before = sorted(tmp_path.rglob("*"))
    assert main(["train", "--cache", "cache", *arguments.split()]) == 2
    assert message in capsys.readouterr().err
    assert sorted(tmp_path.rglob("*")) == before
    assert (tmp_path / "mine.txt").read_text() == "mine"
