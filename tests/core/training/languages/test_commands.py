"""`train`, `finetune` and `evaluate` with `--language`."""

import itertools
import json
from dataclasses import replace

import numpy as np
import pytest
import torch
import trimesh
from PIL import Image

from examples.tiers_language import Tiers
from progrip_core.cli import main
from progrip_core.errors import ProgripError
from progrip_core.languages.network import NetworkConfig, RecognitionNetwork
from progrip_core.languages.registry import get_language
from progrip_core.languages.weights import get_shipped_weights_path, load_network
from progrip_core.training.languages import commands
from progrip_core.training.languages.domain import LANGUAGE_LOOP_CONFIG, LanguageDomainConfig, create_language_trainer
from tests.fixtures.shape_programs import create_table_mesh

pytestmark = pytest.mark.slow
# For a clock that advances by a second per call.
SMALL_CONFIG = LanguageDomainConfig(
    learning_rate=1e-2,
    reinforce_learning_rate=1e-2,
    autoencoder_batch_size=4,
    autoencoder_sample_count=16,
    loop=replace(
        LANGUAGE_LOOP_CONFIG,
        round_count=1,
        max_round_seconds=7,
        pairs_per_batch=4,
        pairs_per_method=4,
        policy_shape_count=4,
    ),
)


@pytest.fixture
def image_directory(tmp_path):
    (tmp_path / "images").mkdir()
    for index, image in enumerate(create_circles()):
        Image.fromarray(image.numpy()).save(tmp_path / "images" / f"{index}.png")
    return tmp_path / "images"


def create_circles():
    return get_language("csg2d").execute_programs([[("circle", 32, 32, radius)] for radius in (20, 24, 28)])


def create_small_network(language):
    torch.manual_seed(0)
    return RecognitionNetwork(language, NetworkConfig(width=16, head_count=2, decoder_layer_count=1, patch_width=8))


@pytest.mark.parametrize("methods", [("lest", "st", "ws"), ("rl",)])
def test_language_trainer_fourth_language_improves(methods):
    shapes = Tiers().execute_programs([(1, 26, 26, 31), (1, 28, 28, 30)])
    network = create_small_network(Tiers())
    trainer = create_language_trainer(network, shapes, shapes, 50, methods, SMALL_CONFIG, itertools.count().__next__)
    *_, state = trainer.run_rounds()
    assert state.history[-1][1].fit > state.history[0][1].fit + 0.05


def test_finetune_language_interrupted_run_resumes_only_with_the_same_shapes(tmp_path):
    def interrupt_after_checkpoint(message):
        if message.startswith("Minute"):
            raise KeyboardInterrupt

    def run_finetuning(shapes, log):
        pretraining = replace(commands.PRETRAINING_CONFIG, checkpoint_seconds=10)
        config = commands.LanguageRunConfig(
            30, device="cpu", pretraining=pretraining, domain=SMALL_CONFIG, log=log, clock=itertools.count().__next__
        )
        network = create_small_network(get_language("csg2d"))
        return commands.finetune_language(network, shapes[:2], shapes[2:], tmp_path / "tuned", config)

    with pytest.raises(KeyboardInterrupt):
        run_finetuning(create_circles(), interrupt_after_checkpoint)
    with pytest.raises(ProgripError, match="other shapes"):
        run_finetuning(create_circles().flip(0), print)
    messages = []
    before, after = run_finetuning(create_circles(), messages.append)
    assert messages[1].startswith("Resuming")
    assert after.fit >= before.fit
    assert [path.name for path in tmp_path.iterdir()] == ["tuned"]


def test_train_finetune_and_evaluate_commands_on_images(image_directory, tmp_path, capsys):
    (image_directory / "broken.png").write_text("no image")
    common = [str(image_directory), "--language", "csg2d", "--device", "cpu", "--out"]
    assert main(["train", *common, str(tmp_path / "trained"), "--steps", "1", "--batch", "2"]) == 0
    tuning = ["--weights", str(tmp_path / "trained"), "--minutes", "0.002", "--methods", "st"]
    assert main(["finetune", *common, str(tmp_path / "tuned"), *tuning]) == 0
    assert sorted(path.name for path in tmp_path.iterdir()) == ["images", "trained", "tuned"]
    assert load_network(get_language("csg2d"), tmp_path / "tuned").config == NetworkConfig()
    assert main(["evaluate", *common, str(tmp_path / "scores"), "--no-refine"]) == 1
    report = json.loads((tmp_path / "scores/evaluation.json").read_bytes())
    assert (list(report["shapes"]), list(report["failed"])) == (["0.png", "1.png", "2.png"], ["broken.png"])
    assert report["mean"]["network"] < 1
    assert "Skipped broken.png" in capsys.readouterr().out


def test_evaluate_command_on_a_mesh_reports_a_program_with_its_iou(tmp_path):
    mesh = create_table_mesh()
    trimesh.Trimesh(mesh.vertices, mesh.triangles).export(tmp_path / "table.stl")
    assert main(["evaluate", str(tmp_path), "--language", "shapeassembly", "--out", str(tmp_path)]) == 0
    row = json.loads((tmp_path / "evaluation.json").read_bytes())["shapes"]["table.stl"]
    assert row["final"] == 1 > row["network"]
    assert "reflect" in row["program"] or "translate" in row["program"]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["train", "--preset", "paper"], "--preset does not apply to --language csg2d"),
        (["train", "--steps", "0"], "at least 1"),
        (["finetune", "--no-encoder"], "--no-encoder does not apply"),
        (["finetune", "--methods", "rl", "st"], "cannot be combined"),
        (["finetune", "--out", "notes.txt"], "will not be replaced"),
        (["finetune", "--out", str(get_shipped_weights_path(get_language("csg2d")))], "shipped weights"),
        (["evaluate", "--language", "csg3d"], "csg3d reads .obj"),
    ],
)
def test_commands_invalid_arguments_change_no_file(image_directory, tmp_path, monkeypatch, capsys, arguments, message):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "notes.txt").write_text("mine")
    assert main([arguments[0], "images", "--language", "csg2d", "--out", "new", *arguments[1:]]) == 2
    assert message in capsys.readouterr().err
    assert sorted(path.name for path in tmp_path.iterdir()) == ["images", "notes.txt"]


def test_augment_shapes_voxels_keep_their_heights_in_8_distinct_orientations():
    shape = torch.from_numpy(np.random.default_rng(0).random((1, 8, 8, 8)) < 0.5)
    variants = commands.augment_shapes(shape)
    assert len(variants.unique(dim=0)) == 8
    assert (variants.sum((1, 2)) == shape.sum((1, 2))).all()
