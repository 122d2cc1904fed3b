"""PLAD on twenty chairs, scored on the test chairs: its methods at equal time, or one whole `progrip finetune`."""

import argparse
import time
from copy import deepcopy
from dataclasses import replace
from functools import partial
from pathlib import Path

from matplotlib.figure import Figure

from benchmarks import scoring
from benchmarks.harness import print_table
from benchmarks.quality import ablation
from benchmarks.quality.unsupervised import prepare_dataset_from_paths
from progrip_core.data.dataset import ShapeDataset
from progrip_core.models import weights
from progrip_core.pipeline.inference import infer
from progrip_core.settings import Settings
from progrip_core.training.plad.checkpoint import PladCheckpoint
from progrip_core.training.plad.domain import ProgripDomain
from progrip_core.training.plad.finetune import SampledShapeCache, Tuning, create_validation_views, finetune_model
from progrip_core.training.plad.loop import PladConfig, PladMethod, PladState, PladTrainer, ProgramScore
from progrip_core.training.plad.wake_sleep import ProgramKDE

TRAINING_SHAPE_COUNT = 20
VALIDATION_VIEW_COUNT = 24
METHODS: dict[str, tuple[PladMethod, ...]] = {
    "ST + LEST + WS": ("st", "lest", "ws"),
    "ST": ("st",),
    "LEST": ("lest",),
    "WS": ("ws",),
    "RL": ("rl",),
}
Curves = dict[str, list[tuple[float, ProgramScore]]]


def compare_methods(
    training_set: ShapeDataset, test_set: ShapeDataset, weights_path: Path, seconds: float, output_directory: Path
) -> Curves:
    """Return each method's validation curve on `test_set`. A method ends with its last weights, not its best."""
    shapes = list(SampledShapeCache.from_dataset(training_set))
    test_cases = create_validation_views(
        SampledShapeCache.from_dataset(test_set), weights.load_model(weights_path, "cpu"), VALIDATION_VIEW_COUNT
    )

    def create_trainer(name: str, config: PladConfig, state: PladState) -> tuple[PladTrainer, PladCheckpoint]:
        domain = ProgripDomain(weights.load_model(weights_path, "cpu"), config.length_penalty)
        checkpoint = PladCheckpoint(output_directory / f"{name}.checkpoint", f"{weights_path} {config}")
        state = checkpoint.restore(domain.model) if checkpoint.path.exists() else state
        trainer = PladTrainer(domain, domain.model, ProgramKDE, shapes, test_cases, config, state, time.process_time)
        return trainer, checkpoint

    # The first search is the same for all methods. Its time counts toward each budget, except that of RL.
    search_trainer, checkpoint = create_trainer("search", PladConfig(1e6), PladState())
    rounds = search_trainer.run_rounds()
    while len(search_trainer.state.last_search_rounds) < len(shapes):
        checkpoint.save(next(rounds), search_trainer.network)
    initial_curve = [(0.0, search_trainer.state.history[0][1])]
    search_seconds = search_trainer.state.search_seconds
    curves = {}
    print(
        f"The search took {search_seconds:.0f} s, and its programs score {search_trainer.compute_best_program_score()}",
        flush=True,
    )
    for name, methods in METHODS.items():
        state = PladState() if name == "RL" else replace(deepcopy(search_trainer.state), seconds=search_seconds)
        trainer, checkpoint = create_trainer(
            name, PladConfig(seconds, methods), replace(state, history=initial_curve.copy())
        )
        for state in trainer.run_rounds():
            checkpoint.save(state, trainer.network)
            print(name, *state.history[-1], flush=True)
        search_curve = [] if name == "RL" else [(search_seconds, initial_curve[0][1])]
        curves[name] = initial_curve + search_curve + trainer.state.history[1:]
    return curves


def report_curves(curves: Curves, figure_path: Path) -> None:
    """Print the final scores, and plot the curves."""
    final_scores = {"Pretrained": curves["RL"][0][1]} | {name: curve[-1][1] for name, curve in reversed(curves.items())}
    pretrained_error = 100 - final_scores["Pretrained"].fit
    rows = [
        [name, score.fit, f"{1 - (100 - score.fit) / pretrained_error:.0%}", score.length, score.reuse]
        for name, score in final_scores.items()
    ]
    print_table(["Method", "f@1%", "Error reduction", "Parts", "Links kept"], rows)
    figure = Figure((6.4, 3.6), layout="constrained")
    axes = figure.subplots()
    axes.axhline(final_scores["Pretrained"].fit, color="gray", linestyle=":", label="Pretrained")
    for name, curve in curves.items():
        axes.plot([seconds for seconds, _ in curve], [score.fit for _, score in curve], marker=".", label=name)
    axes.set(xlabel="CPU seconds", ylabel="f@1% on the test chairs")
    axes.legend()
    figure.savefig(figure_path, dpi=100)


def score_weights(weights_paths: list[Path], cases: list[Path]) -> None:
    """Print the benchmark's scores for the unrefined predictions of each weights file."""
    columns = ["f@1%", "iou", "recall"]
    table = []
    for weights_path in weights_paths:
        convert = partial(infer, settings=Settings("implicit", refine=False, weights=str(weights_path)))
        summary = scoring.summarize_scores([ablation.score_converter(case, convert) for case in cases])
        table.append([weights_path.name, *(summary[column] for column in columns)])
    print_table(["Weights", *columns], table)


def main() -> None:
    """Run the benchmark and print its table."""
    parser = argparse.ArgumentParser(description=__doc__)
    add_argument = parser.add_argument
    add_argument("figure", choices=["methods", "finetune", "score"], help="score: only score --weights")
    add_argument("--cases", type=Path, default=Path("out/cases"), help="with train and fused; default: out/cases")
    add_argument(
        "--weights",
        type=Path,
        default=weights.DEFAULT_WEIGHTS_PATH,
        help="the pretrained network; default: the shipped one",
    )
    add_argument("--seconds", type=float, default=330, help="of CPU time for each of the methods; default: 330")
    add_argument("--minutes", type=float, default=20, help="of wall time, for finetune; default: 20")
    add_argument("--out", type=Path, default=Path("out/finetuning"), help="holds the runs, which resume from there")
    arguments = parser.parse_args()
    training_paths = sorted(arguments.cases.glob("train/chair/*.obj"))[:TRAINING_SHAPE_COUNT]
    test_cases = sorted(arguments.cases.glob("fused/chair-*.obj"))
    if arguments.figure == "methods":
        curves = compare_methods(
            prepare_dataset_from_paths(training_paths),
            prepare_dataset_from_paths(test_cases),
            arguments.weights,
            arguments.seconds,
            arguments.out,
        )
        report_curves(curves, arguments.out / "finetuning.png")
    elif arguments.figure == "finetune":
        finetuned_path = arguments.out / "tuned.safetensors"
        tuning = Tuning(arguments.minutes, weights=arguments.weights)
        finetune_model(
            prepare_dataset_from_paths(training_paths),
            finetuned_path,
            tuning,
            partial(print, flush=True),
        )
        print(f"{time.process_time() / 60:.1f} minutes of CPU time", flush=True)
        score_weights([arguments.weights, finetuned_path], test_cases)
    else:
        score_weights([arguments.weights], test_cases)


if __name__ == "__main__":
    main()
