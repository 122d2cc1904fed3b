"""`progrip evaluate --language`: the reconstruction score of each shape, before and after the polish."""

import json
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from torch import Tensor
from tqdm import tqdm

from progrip_core import __version__
from progrip_core.data.rasters import read_rasters
from progrip_core.data.readers import MeshReader
from progrip_core.evaluation.runner import REPORT_FILENAME, REPORT_VERSION, validate_output_directory
from progrip_core.files import write_atomically
from progrip_core.languages.decoding import search_programs
from progrip_core.languages.network import RecognitionNetwork
from progrip_core.languages.polish import polish_program

MEAN_COLUMNS = ("network", "final", "tokens", "seconds")


def measure_shape(network: RecognitionNetwork, shape: Tensor, is_polished: bool = True) -> dict[str, Any]:
    """Return the score of the network's program, and the final program with its score, length and CPU time."""
    language = network.language
    start_time = time.process_time()
    (initial,) = search_programs(network, shape[None].to(network.device))
    program = polish_program(language, shape, initial) if is_polished else initial
    return {
        "seconds": time.process_time() - start_time,
        "network": language.compute_score(shape, initial),
        "final": language.compute_score(shape, program),
        "tokens": len(program),
        "program": language.format_program(program),
    }


def average_measurements(rows: Sequence[dict[str, Any]]) -> dict[str, float]:
    """Return the mean of each numeric field of `measure_shape`."""
    return {column: float(np.mean([row[column] for row in rows])) for column in MEAN_COLUMNS}


def evaluate_language(
    network: RecognitionNetwork,
    directory: Path,
    output_directory: Path,
    is_polished: bool,
    reader: MeshReader,
    log: Callable[[str], None] = tqdm.write,
) -> dict[str, Any]:
    """Score the test shapes below `directory`. Write the report to `output_directory`, and return it."""
    language = network.language
    names, shapes, failures = read_rasters(language, directory, "test", reader, log)
    validate_output_directory(output_directory)
    rows = [measure_shape(network, shape, is_polished) for shape in tqdm(shapes, "Converting", disable=None)]
    report = {
        "version": REPORT_VERSION,
        "progrip": __version__,
        "language": language.name,
        "metric": language.metric.name,
        "polished": is_polished,
        "mean": average_measurements(rows),
        "shapes": dict(zip(names, rows, strict=True)),
        "failed": failures,
    }
    write_atomically(output_directory / REPORT_FILENAME, json.dumps(report, indent=1).encode() + b"\n")
    return report


def format_language_report(report: dict[str, Any]) -> str:
    """Summarize a report of `evaluate_language` in one line."""
    mean = report["mean"]
    polished = f", {mean['final']:.3f} polished" if report["polished"] else ""
    return (
        f"{report['language']} on {len(report['shapes'])} shapes: mean {report['metric']} {mean['network']:.3f} "
        f"from the network{polished}, with {mean['tokens']:.0f} tokens in {mean['seconds']:.1f} s of CPU time each"
    )
