import shutil
import sys
from copy import deepcopy

import numpy as np
import pytest

from progrip_blender.cli import main
from progrip_core.errors import ProgripError
from progrip_core.models import weights
from progrip_core.training.plad import finetune
from progrip_core.training.plad.checkpoint import PladCheckpoint
from progrip_core.training.plad.domain import DomainConfig
from progrip_core.training.plad.finetune import FinetuningConfig, Tuning
from progrip_core.training.plad.loop import PladConfig, PladState, PladTrainer, ProgramScore
from tests.fixtures.distributed import run_in_two_processes
from tests.fixtures.finetuning import find_changed_modules


@pytest.mark.slow
def test_finetune_model_interrupted_run_resumes(shapes, tmp_path):
    config = FinetuningConfig(validation_view_count=1, domain=DomainConfig(point_count=800, replays_per_example=0))
    output_path = tmp_path / "new" / "tuned"
    tuning = Tuning(0.16, weights=weights.SMALL_WEIGHTS_PATH, device="cpu")
    clock = iter(range(999)).__next__
    lines = []

    def interrupt_after_first_round(line):
        if line.startswith("Minute") and "best programs" in line:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        finetune.finetune_model(shapes, output_path, tuning, interrupt_after_first_round, config, clock)
    assert [path.name for path in output_path.parent.iterdir()] == ["tuned.checkpoint"]
    before, after = finetune.finetune_model(shapes, output_path, tuning, lines.append, config, clock)
    assert lines[1].startswith("Resuming")
    assert after.fit >= before.fit > 70
    assert after.reuse + PladConfig.reuse_tolerance >= before.reuse > 0.5
    assert list(output_path.parent.iterdir()) == [output_path]
    assert weights.compute_decoder_fingerprint(weights.load_model(output_path)) == weights.compute_decoder_fingerprint(
        weights.load_model()
    )


@pytest.mark.slow
@pytest.mark.parametrize("path", finetune.SHIPPED_WEIGHTS_PATHS, ids=lambda path: path.stem)
def test_select_shipped_weights_checkpoint_resumes_from_the_weights_that_it_started_from(path, tmp_path):
    PladCheckpoint(tmp_path / "checkpoint", "run").save(PladState(), weights.load_model(path, "cpu"))
    assert finetune._select_shipped_weights(tmp_path / "checkpoint") == path


@pytest.mark.slow
def test_finetune_command_two_processes_write_one_file(shapes, tmp_path):
    instrumentation = """import functools, itertools, sys
from progrip_blender.cli import main
from progrip_core.training.distributed import ProcessGroup
from progrip_core.training.plad import domain, finetune, loop
config = finetune.FinetuningConfig(
    validation_view_count=1,
    training_time_fraction=8 / 60,
    domain=domain.DomainConfig(point_count=800, replays_per_example=0),
    loop=loop.PladConfig(0, round_count=1, pairs_per_batch=1),
)
finetune.finetune_model = functools.partial(finetune.finetune_model, config=config, clock=itertools.count().__next__)
average_parameters = ProcessGroup.average_parameters
def average_and_print(self, network):
    local_sum = sum(weight.double().sum().item() for weight in network.parameters())
    average_parameters(self, network)
    print("step", local_sum, sum(weight.double().sum().item() for weight in network.parameters()))
ProcessGroup.average_parameters = average_and_print
sys.exit(main(sys.argv[1:]))"""
    directory = shapes[0].path.parent
    output_path = tmp_path / "out" / "tuned"
    options = [
        "--out",
        output_path,
        "--weights",
        weights.SMALL_WEIGHTS_PATH,
        "--minutes",
        "1",
        "--precision",
        "bf16",
        "--device",
        "cpu",
        "--cache",
        tmp_path / "c",
    ]
    outputs = run_in_two_processes([sys.executable, "-c", instrumentation, "finetune", directory, *options])
    first, second = (np.loadtxt([line[5:] for line in lines if line[:4] == "step"], ndmin=2) for lines in outputs)
    assert len(first) and (first[:, 0] != second[:, 0]).all() and (first[:, 1] == second[:, 1]).all()
    assert [sum(line.startswith("Held out, after") for line in lines) for lines in outputs] == [1, 0]
    assert list(output_path.parent.iterdir()) == [output_path]
    assert find_changed_modules(weights.load_model(output_path, "cpu")) <= {"encoder", "generator"}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("score", "links_after", "strength"),
    [
        (ProgramScore(95, 5, 0.7), [9], 1),
        (ProgramScore(95, 5, 0.7), [5, 9], 0.5),
        (ProgramScore(95, 5, 0.7), [5, 5], 0),
        (ProgramScore(89, 1, 0.7), [], 0),
        (ProgramScore(99, 5, 0.5), [], 0),
    ],
)
def test_finetune_model_worse_score_or_fewer_links_is_rejected(
    shapes, tmp_path, monkeypatch, score, links_after, strength
):
    def run_rounds(trainer):
        trainer.network.generator.spread.bias.data += 1
        history = [(0, ProgramScore(90, 5, 0.7)), (1, ProgramScore(95, 5, 0.7))]
        trainer.state = PladState(history=history, best_state_dict=deepcopy(trainer.network.state_dict()))
        yield trainer.state

    links = iter([9, *links_after])
    monkeypatch.setattr(PladTrainer, "run_rounds", run_rounds)
    monkeypatch.setattr(finetune, "compute_mean_score", lambda *_: score)
    monkeypatch.setattr(finetune, "count_default_links", lambda *_: np.array([next(links)]))
    _, after = finetune.finetune_model(shapes, tmp_path / "tuned", Tuning(device="cpu"), lambda line: None)
    tuned, shipped = (weights.load_model(path, "cpu").generator.spread.bias for path in (tmp_path / "tuned", None))
    assert (tuned - shipped).mean().item() == pytest.approx(strength, abs=0.01)
    assert after.fit == (95 if strength else 90)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--out", "start"], "initial"),
        (["--out", "notes.txt"], "does not hold weights"),
        (["--out", "."], "is a directory"),
        (["--out", "notes.txt/tuned"], "Cannot write"),
        (["--weights", "notes.txt"], "cannot be read"),
        (["--methods", "rl", "st"], "--methods"),
        (["--minutes", "nan"], "minutes"),
        (["--charge", "0"], "points"),
        ([], "no directory"),
    ],
)
def test_finetune_command_invalid_arguments_changes_no_file(tmp_path, monkeypatch, capsys, options, message):
    monkeypatch.chdir(tmp_path)
    shutil.copy(weights.DEFAULT_WEIGHTS_PATH, "start")
    (tmp_path / "notes.txt").write_text("mine")
    assert main(["finetune", "meshes", "--out", "tuned", "--weights", "start", *options]) == 2
    assert message in capsys.readouterr().err
    assert sorted(path.name for path in tmp_path.iterdir()) == ["notes.txt", "start"]
    assert (tmp_path / "notes.txt").read_text() == "mine"


@pytest.mark.slow
def test_finetune_model_one_shape_raises(shapes, tmp_path):
    with pytest.raises(ProgripError, match="at least 2"):
        finetune.finetune_model(shapes.subset([0]), tmp_path / "tuned", Tuning())
