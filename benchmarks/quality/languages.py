"""PLAD on its own shape languages: each fine-tuning method at equal CPU time, and the shipped weights with the polish.

Each finished run is stored in the output directory, so the same command resumes.
"""

import argparse
import json
import time
from collections.abc import Callable
from copy import deepcopy
from functools import cache, partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from matplotlib.figure import Figure
from torch import Tensor

from benchmarks.harness import print_table
from progrip_core.evaluation.languages import average_measurements, measure_shape
from progrip_core.files import write_atomically
from progrip_core.languages.decoding import decode_programs, search_programs
from progrip_core.languages.language import Language
from progrip_core.languages.network import RecognitionNetwork
from progrip_core.languages.registry import LANGUAGE_CLASSES, get_language
from progrip_core.languages.weights import compute_checksum, load_network
from progrip_core.training.distributed import create_accelerator
from progrip_core.training.languages.commands import augment_shapes
from progrip_core.training.languages.domain import create_language_trainer
from progrip_core.training.languages.pretraining import pretrain_network
from progrip_core.training.plad.config import PladMethod
from train.furniture_shapes import FurnitureSplits, load_furniture
from train.train_language import TRAINING_SECONDS

MIX = "LEST+ST+WS"
METHODS: dict[str, tuple[PladMethod, ...]] = {
    "RL": ("rl",),
    "ST": ("st",),
    "LEST": ("lest",),
    "WS": ("ws",),
    "LEST+ST": ("lest", "st"),
    MIX: ("lest", "st", "ws"),
}
SMALL_DATA_METHODS = ("RL", MIX)  # Also run in 2D on a tenth of the models.
RUN_SECONDS = {"csg2d": 12.0, "csg3d": 30.0, "shapeassembly": 60.0}
SEED_COUNTS = {2: 3, 3: 1}  # By the number of dimensions.
CURVE_POINT_COUNT = 10
EARLY_FRACTION = 0.2  # Of the time, at which the mix is compared with the final score of RL.
Run = dict[str, Any]


def measure_errors(network: RecognitionNetwork, shapes: Tensor, uses_search: bool = True) -> dict[str, float]:
    """Return the mean error of the greedy programs, and optionally of the beam search that `convert` starts from."""
    with torch.inference_mode():
        programs = {"greedy": [program for (program,) in decode_programs(network.decoder, network(shapes))]}
        if uses_search:
            programs["search"] = search_programs(network, shapes)
        return {mode: network.language.compute_errors(shapes, items).mean().item() for mode, items in programs.items()}


def run_method(
    pretrained: RecognitionNetwork, splits: FurnitureSplits, method: str, seed: int, seconds: float, data_divisor: int
) -> Run:
    """Fine-tune a copy of `pretrained`, and test its last weights. The clock stops while the test shapes are scored."""
    network = RecognitionNetwork(pretrained.language, pretrained.config)
    network.load_state_dict(pretrained.state_dict())
    model_indices = np.random.default_rng(seed).permutation(len(splits.training))[::data_divisor]
    shapes = augment_shapes(splits.training[model_indices.tolist()].flatten(0, 1))
    test_shapes = splits.test.flatten(0, 1)
    paused_seconds = 0.0
    # No weights are selected, so the loop validates on a single model.
    trainer = create_language_trainer(
        network, shapes, splits.validation[0], seconds, METHODS[method], seed=seed,
        clock=lambda: time.process_time() - paused_seconds,
    )  # fmt: skip
    curve = []
    early_state_dict = pretrained.state_dict()
    for state in trainer.run_rounds():
        pause_time = time.process_time()
        weights_seconds = state.history[-1][0]  # A search leaves the weights as they were after the last round.
        if weights_seconds <= EARLY_FRACTION * seconds:
            early_state_dict = deepcopy(network.state_dict())
        is_due = weights_seconds >= min(len(curve) + 1, CURVE_POINT_COUNT) / CURVE_POINT_COUNT * seconds
        if is_due and (not curve or weights_seconds > curve[-1][0]):
            curve.append((weights_seconds, measure_errors(network, test_shapes, uses_search=False)["greedy"]))
        paused_seconds += time.process_time() - pause_time
    run: Run = {"curve": curve, "seconds": trainer.state.seconds, "final": measure_errors(network, test_shapes)}
    if method == MIX:
        network.load_state_dict(early_state_dict)
        run["early"] = measure_errors(network, test_shapes)
    return run


def load_or_compute(path: Path, compute: Callable[[], Any]) -> Any:
    """Return the JSON value at `path`, after computing and writing it if there is none."""
    if not path.exists():
        write_atomically(path, json.dumps(compute()).encode(), parents=True)
    return json.loads(path.read_bytes())


def compare_methods(
    language: Language, get_splits: Callable[[], FurnitureSplits], directory: Path, scale: float
) -> tuple[dict[str, float], dict[str, list[Run]]]:
    """Return the errors of the pretrained network, and each method's run for each seed."""
    dimension_count = len(language.grid_shape)
    checkpoint_path = directory / "pretraining.checkpoint"
    seconds = scale * TRAINING_SECONDS[language.name][0]
    pretrained, _ = pretrain_network(
        language, checkpoint_path, create_accelerator("cpu"), seconds, clock=time.process_time
    )
    initial = load_or_compute(
        directory / "pretrained.json", lambda: measure_errors(pretrained, get_splits().test.flatten(0, 1))
    )

    def compute_run(method: str, seed: int, data_divisor: int) -> Run:
        return run_method(pretrained, get_splits(), method, seed, scale * RUN_SECONDS[language.name], data_divisor)

    variants = {method: (method, 1) for method in METHODS}
    if dimension_count == 2:
        variants |= {f"{method}, 10% of the data": (method, 10) for method in SMALL_DATA_METHODS}
    runs: dict[str, list[Run]] = {name: [] for name in variants}
    for seed in range(SEED_COUNTS[dimension_count]):
        for name, (method, divisor) in variants.items():
            path = directory / f"{method}-data{100 // divisor}-seed{seed}.json"
            runs[name].append(load_or_compute(path, partial(compute_run, method, seed, divisor)))
    return initial, runs


def report_methods(language: Language, initial: dict[str, float], runs: dict[str, list[Run]]) -> None:
    """Print each method's score, with the standard deviation over seeds, and how much of the error it removed."""

    def format_cells(errors_by_seed: list[dict[str, float]]) -> list[str]:
        cells = []
        for mode, initial_error in initial.items():
            errors = [item[mode] for item in errors_by_seed]
            deviation = f" ± {np.std(errors, ddof=1):.3f}" if len(errors) > 1 else ""
            score = language.metric.convert_to_score(float(np.mean(errors)))
            cells += [f"{score:.3f}{deviation}", f"{1 - np.mean(errors) / initial_error:z.0%}"]
        return cells

    rows = [["Pretrained", *format_cells([initial])]]
    rows += [[name, *format_cells([run["final"] for run in items])] for name, items in runs.items()]
    rows.append([f"{MIX}, 20% of the time", *format_cells([run["early"] for run in runs[MIX]])])
    metric = language.metric.name
    print_table([language.name, f"Greedy {metric}", "Error cut", f"Beam {metric}", "Error cut"], rows)


def plot_curves(axes: Any, language: Language, initial: dict[str, float], runs: dict[str, list[Run]]) -> None:
    """Plot the greedy score against CPU time, averaged over the seeds."""
    axes.axhline(language.metric.convert_to_score(initial["greedy"]), color="gray", linestyle=":", label="Pretrained")
    for name, items in runs.items():
        method = name.partition(",")[0]
        times = np.linspace(0, np.mean([run["seconds"] for run in items]), 2 * CURVE_POINT_COUNT + 1)
        errors = [np.interp(times, *np.transpose([(0, initial["greedy"]), *run["curve"]])) for run in items]
        scores = list(map(language.metric.convert_to_score, np.mean(errors, 0)))
        axes.plot(times, scores, "-" if name == method else "--", color=f"C{list(METHODS).index(method)}", label=name)
    axes.set(title=language.name, xlabel="CPU seconds", ylabel=f"Held-out {language.metric.name}, greedy")


def measure_shipped_weights(language: Language, get_splits: Callable[[], FurnitureSplits], directory: Path) -> list:
    """Return a table row of the shipped weights on each test model's first view, as `convert` runs them."""
    network = load_network(language, device="cpu")
    path = directory / f"shipped-{compute_checksum(network.state_dict(), language)[:8]}.json"
    rows = load_or_compute(path, lambda: [measure_shape(network, shape) for shape in get_splits().test[:, 0]])
    means = average_measurements(rows)
    return [language.name, language.metric.name, len(rows), *means.values(), max(row["seconds"] for row in rows)]


def main() -> None:
    """Run the benchmark on one core, print its tables and write its plot."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("paths", nargs="+", type=Path, help=".lib files, or directories of them or of meshes")
    parser.add_argument("--out", type=Path, default=Path("out/languages"), help="default: %(default)s")
    parser.add_argument("--languages", nargs="+", choices=LANGUAGE_CLASSES, default=list(LANGUAGE_CLASSES))
    parser.add_argument("--scale", type=float, default=1, help="multiplies each time budget")
    parser.add_argument("--only", choices=["methods", "shipped"], help="run one half of the benchmark")
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    figure = Figure(figsize=(4.5 * len(arguments.languages), 4), layout="constrained")
    shipped_rows = []
    for index, language in enumerate(map(get_language, arguments.languages)):
        get_splits = cache(partial(load_furniture, language, arguments.paths))
        directory = arguments.out / f"{language.name}-scale{arguments.scale:g}"
        if arguments.only != "shipped":
            initial, runs = compare_methods(language, get_splits, directory, arguments.scale)
            report_methods(language, initial, runs)
            plot_curves(figure.add_subplot(1, len(arguments.languages), index + 1), language, initial, runs)
        if arguments.only != "methods":
            shipped_rows.append(measure_shipped_weights(language, get_splits, directory))
    if figure.axes:
        figure.legend(*figure.axes[0].get_legend_handles_labels(), loc="outside lower center", ncols=5, frameon=False)
        figure.savefig(arguments.out / "languages.png", dpi=80)
    if shipped_rows:
        header = ["Language", "Metric", "Shapes", "Network", "Polished", "Tokens", "CPU seconds", "Slowest"]
        print_table(header, shipped_rows)


if __name__ == "__main__":
    main()
