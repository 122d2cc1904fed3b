"""Time one job on one core against `--jobs 2` on two. Options not listed here go to `progrip convert`."""

import argparse
import tempfile

from benchmarks.harness import (
    PROGRIP_EXECUTABLE,
    add_case_options,
    find_case_paths,
    get_affinity_prefix,
    print_table,
    time_command,
)


def main() -> None:
    """Run the benchmark and print its table."""
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    add_case_options(parser)
    parser.add_argument("--track", default="fused")
    parser.add_argument("--files", type=int, default=16, help="the number of cases, evenly spaced in the track")
    arguments, options = parser.parse_known_args()
    all_paths = find_case_paths(arguments, arguments.track)
    case_paths = sorted({all_paths[index * len(all_paths) // arguments.files] for index in range(arguments.files)})
    rows = []
    for job_count in (1, 2):
        with tempfile.TemporaryDirectory() as output_directory:
            command = [*get_affinity_prefix(*range(job_count)), PROGRIP_EXECUTABLE, "convert", *case_paths]
            seconds = time_command([*command, "--out", output_directory, "--jobs", job_count, *options])
            rows.append((job_count, seconds))
    header = ["Jobs and cores", f"Seconds for {len(case_paths)} {arguments.track} models", "Speedup"]
    print_table(header, [(job_count, seconds, rows[0][1] / seconds) for job_count, seconds in rows])


if __name__ == "__main__":
    main()
