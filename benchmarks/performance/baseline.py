"""Time `progrip convert --find loose --jobs 1` and the baseline on the saved track, in parallel on one core each."""

import argparse
import json
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from benchmarks.harness import (
    BASELINE_COMMAND,
    PROGRIP_EXECUTABLE,
    add_case_options,
    find_case_paths,
    get_affinity_prefix,
    get_core_count,
    print_table,
    read_report_entries,
    time_command,
)

INSTANCING_STAGES = ("read", "infer", "build")  # all stages between import and export, as for the baseline


def main() -> None:
    """Run the benchmark and print its table."""
    parser = argparse.ArgumentParser(description=__doc__)
    add_case_options(parser)
    case_paths = find_case_paths(parser.parse_args(), "saved")
    with tempfile.TemporaryDirectory() as progrip_directory, tempfile.TemporaryDirectory() as baseline_directory:
        options = ["--find", "loose", "--jobs", "1", "--format", "glb"]
        commands = [
            [*get_affinity_prefix(0), *BASELINE_COMMAND, *case_paths, "--out", baseline_directory],
            [*get_affinity_prefix(1), PROGRIP_EXECUTABLE, "convert", *case_paths, "--out", progrip_directory, *options],
        ]
        baseline_total, progrip_total = ThreadPoolExecutor(min(2, get_core_count())).map(time_command, commands)
        baseline_seconds = json.loads(Path(baseline_directory, "seconds.json").read_text())
        progrip_seconds = {
            Path(entry["input"]).stem: sum(entry["seconds"][stage] for stage in INSTANCING_STAGES)
            for entry in read_report_entries(Path(progrip_directory))
        }
    closest_name = min(progrip_seconds, key=lambda name: baseline_seconds[name] / progrip_seconds[name])
    rows = [
        (f"Whole process, {len(case_paths)} models", baseline_total, progrip_total),
        ("Instancing alone", sum(baseline_seconds.values()), sum(progrip_seconds.values())),
        (
            f"Instancing of the closest model, {closest_name}",
            baseline_seconds[closest_name],
            progrip_seconds[closest_name],
        ),
    ]
    print_table(["Seconds", "Baseline", "ProGRIP", "Speedup"], [(*row, row[1] / row[2]) for row in rows])
    slower_names = [name for name, seconds in progrip_seconds.items() if baseline_seconds[name] < seconds]
    print("Models on which the baseline is faster:", ", ".join(slower_names) or "none")


if __name__ == "__main__":
    main()
