"""Shared benchmark helpers: case selection, process timing and Markdown tables."""

import argparse
import json
import os
import subprocess
import sys
import time
from collections.abc import Iterable, Sequence
from itertools import chain
from pathlib import Path
from typing import Any

PROGRIP_EXECUTABLE = str(Path(sys.executable).with_name("progrip"))
BASELINE_COMMAND = [sys.executable, str(Path(__file__).with_name("baseline.py"))]


def add_case_options(parser: argparse.ArgumentParser) -> None:
    """Add the options that `find_case_paths` reads."""
    parser.add_argument("--cases", type=Path, default=Path("out/cases"), help="default: out/cases")
    parser.add_argument("--only", default="*", help="a pattern for the models' names, such as 'chair-*'")


def find_case_paths(arguments: argparse.Namespace, track: str) -> list[Path]:
    """Return the selected OBJ files of a track, or exit if there are none."""
    paths = sorted((arguments.cases / track).resolve().glob(f"{arguments.only}.obj"))
    return paths or sys.exit(f"No case in {arguments.cases / track}: run python -m benchmarks.datasets.build_cases")


def get_core_count() -> int:
    """Return the number of cores available to this process."""
    return len(os.sched_getaffinity(0))


def get_affinity_prefix(*core_indices: int) -> list[str]:
    """Return a command prefix that pins a process to cores. The indices wrap around the available cores."""
    cores = sorted(os.sched_getaffinity(0))
    return ["taskset", "-c", ",".join(str(cores[index % len(cores)]) for index in core_indices)]


def time_command(command: Sequence[object]) -> float:
    """Run a command, which must succeed, and return its wall time in seconds."""
    start_time = time.perf_counter()
    subprocess.run(list(map(str, command)), check=True, stdout=subprocess.DEVNULL)
    return time.perf_counter() - start_time


def read_report_entries(output_directory: Path) -> list[dict[str, Any]]:
    """Return the file entries of a report.json."""
    return json.loads((output_directory / "report.json").read_bytes())["files"]


def print_table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """Print a Markdown table, with three significant digits for small floats."""
    for row in chain([header, ["---"] * len(header)], rows):
        print("|", " | ".join(map(_format_cell, row)), "|")
    print(flush=True)


def _format_cell(value: object) -> str:
    if isinstance(value, float) and value < 999:
        return f"{value:.3g}"
    return f"{value:,.0f}" if isinstance(value, int | float) else str(value)
