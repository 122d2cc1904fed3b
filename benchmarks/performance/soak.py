"""Convert 500 files, a tenth of them invalid, and kill the run twice. Each valid one must be converted once."""

import argparse
import contextlib
import subprocess
import tempfile
import time
from collections import defaultdict
from pathlib import Path

import psutil

from benchmarks.datasets import synthetic
from benchmarks.harness import PROGRIP_EXECUTABLE, print_table, read_report_entries

EXTENSIONS = ("obj", "stl", "ply", "glb", "off")
POLL_INTERVAL_SECONDS = 0.5


def write_inputs(input_directory: Path, file_count: int) -> set[str]:
    """Write the input files, and return the stems of the valid ones."""
    for index in range(file_count):
        path = input_directory / f"directory {index % 7}" / f"{index}.{EXTENSIONS[index % 11 % len(EXTENSIONS)]}"
        path.parent.mkdir(parents=True, exist_ok=True)
        synthetic.create_loose_mesh(3000, index).export(path)
        if index % 10 == 0:
            path.write_bytes([b"", path.read_bytes()[:1001], b"<html>Not found</html>"][index % 3])
    return {str(index) for index in range(file_count) if index % 10}


def read_resident_megabytes(process: psutil.Process) -> int:
    """Return the resident memory of a process and its descendants, or 0 if one has exited."""
    with contextlib.suppress(psutil.NoSuchProcess):
        return sum(member.memory_info().rss for member in (process, *process.children(recursive=True))) >> 20
    return 0


def main() -> None:
    """Run the benchmark and print its table."""
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--files", type=int, default=500)
    arguments, options = parser.parse_known_args()
    with tempfile.TemporaryDirectory() as input_directory, tempfile.TemporaryDirectory() as output_name:
        valid_names = write_inputs(Path(input_directory), arguments.files)
        output_directory = Path(output_name)
        modification_times: dict[str, set[int]] = defaultdict(set)  # the observed modification times of each output
        rows: list[tuple[object, ...]] = []
        command = [PROGRIP_EXECUTABLE, "convert", input_directory, "--out", output_name]
        command += ["--format", "glb", "--jobs", "1", *options]
        for kill_threshold in (len(valid_names) // 10, len(valid_names) // 4, None):
            process = psutil.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
            initial_count = len(modification_times)
            memory_samples = []
            is_running = True
            while is_running:
                time.sleep(POLL_INTERVAL_SECONDS)
                if kill_threshold and len(modification_times) >= kill_threshold:
                    process.kill()
                is_running = process.poll() is None
                for program in output_directory.glob("directory*/*.progrip"):
                    with contextlib.suppress(FileNotFoundError):
                        modification_times[program.stem].add(program.with_suffix(".glb").stat().st_mtime_ns)
                if is_running and len(modification_times) > initial_count:
                    memory_samples.append(read_resident_megabytes(process))
            quarter_length = len(memory_samples) // 4 + 1
            outcome = "killed" if kill_threshold else f"exit code {process.returncode}"
            converted_count = len(modification_times) - initial_count
            initial_peak = max(memory_samples[:quarter_length])
            final_peak = max(memory_samples[-quarter_length:])
            rows.append((len(rows) + 1, outcome, converted_count, initial_peak, final_peak))
        failed_entries = [entry for entry in read_report_entries(output_directory) if entry["status"] == "failed"]
    print_table(["Run", "End", "Converted", "Peak MB, first quarter", "Peak MB, last quarter"], rows)
    converted_once = {name for name, times in modification_times.items() if len(times) == 1}
    success_count = len(converted_once & valid_names)
    print(f"{success_count} of {len(valid_names)} valid files were converted once, and {len(failed_entries)} failed")
    raise SystemExit(converted_once != valid_names or len(failed_entries) != arguments.files - len(valid_names))


if __name__ == "__main__":
    main()
