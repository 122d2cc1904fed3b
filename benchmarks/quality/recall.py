"""Convert tracks of the benchmark and print their scores. Options not listed here go to `progrip convert`."""

import argparse
import subprocess
from pathlib import Path

from tqdm.contrib.concurrent import process_map

from benchmarks import scoring
from benchmarks.harness import (
    BASELINE_COMMAND,
    PROGRIP_EXECUTABLE,
    add_case_options,
    find_case_paths,
    get_core_count,
    print_table,
)

TRACKS = ["saved", "welded", "boolean", "boolean-tuning", "modeled", "fused", "scan", "bent"]
COLUMNS = ["recall", "off%", "stray%", "clutter", "f@1%", "iou", "reuse", "stored", "failed"]


def main() -> None:
    """Run the benchmark and print its table."""
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("tracks", nargs="+", choices=TRACKS)
    add_case_options(parser)
    parser.add_argument("--out", type=Path, default=Path("out/results"), help="default: out/results")
    parser.add_argument("--peer", action="store_true", help="run the baseline instead of ProGRIP")
    parser.add_argument("--score-only", action="store_true", help="score the GLB files that are in OUT/TRACK")
    parser.add_argument("--each", action="store_true", help="a row for each model too")
    arguments, options = parser.parse_known_args()

    table = []
    for track in arguments.tracks:
        case_paths = find_case_paths(arguments, track)
        output_directory = arguments.out / (f"{track}-peer" if arguments.peer else track)
        result_paths = [output_directory / f"{case.stem}.glb" for case in case_paths]
        if not arguments.score_only:
            for stale_path in result_paths:
                stale_path.unlink(missing_ok=True)
            progrip_command = [PROGRIP_EXECUTABLE, "convert", "--format", "glb", *options]
            command = BASELINE_COMMAND if arguments.peer else progrip_command
            subprocess.run([*command, "--out", output_directory, *case_paths], stdout=subprocess.DEVNULL, check=False)
        rows = process_map(
            scoring.score_case, case_paths, result_paths, max_workers=get_core_count(), unit="model", disable=None
        )
        scores_by_name = {case.stem: row for case, row in zip(case_paths, rows, strict=True)}
        categories = sorted({name.partition("-")[0] for name in scores_by_name})
        for group in [*(scores_by_name if arguments.each else []), *categories, "all"]:
            summary = scoring.summarize_scores(
                [row for name, row in scores_by_name.items() if group in (name, name.split("-")[0], "all")]
            )
            table.append([track, group, *(summary.get(column, "") for column in COLUMNS)])
    print_table(["Track", "Models", *COLUMNS], table)


if __name__ == "__main__":
    main()
