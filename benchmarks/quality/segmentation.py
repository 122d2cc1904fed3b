"""Segmentation mIoU with implicit geometry, on procedural shapes or on model-labelled training models."""

import argparse
import time
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.datasets.labeled import LABELING_RULES, SHAPE_FAMILIES, build_artist_case, build_procedural_case
from benchmarks.harness import print_table
from progrip_core.data.readers import PreparedShape
from progrip_core.evaluation.label_voting import MajorityVoteLabeler
from progrip_core.evaluation.measurement import ShapeMeasurement, measure_shape
from progrip_core.geometry.mesh import Mesh
from progrip_core.settings import Settings

COLUMNS = {
    "own_miou": "By object",
    "part_miou": "By part",
    "miou": "Voted",
    "parts": "Parts",
    "objects": "Objects",
    "seconds": "CPU s",
}
HELD_OUT_NAMES = list(LABELING_RULES)[2::3]


def measure_case(name: str, form: str, cache_directory: Path) -> ShapeMeasurement:
    """Segment one form of a case, which is built and cached on first use."""
    if not (path := cache_directory / f"{name}.npz").exists():
        family, _, seed = name.partition("_")
        arrays: Any = build_artist_case(name) if name in LABELING_RULES else build_procedural_case(family, int(seed))
        np.savez(path, **arrays)
    case = np.load(path)
    empty = np.zeros(0)
    shape = PreparedShape(name, path, np.eye(4), case[f"{form}_points"], case["normals"], empty, empty, case["labels"])
    mesh = None if form == "points" else Mesh.from_faces(case[form], case[f"{form}_faces"])
    start_time = time.process_time()
    result = measure_shape(shape, mesh, Settings(geometry="implicit"))
    result.scores["seconds"] = time.process_time() - start_time
    return result


def main() -> None:
    """Run the benchmark and print its table."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("forms", nargs="+", choices=["skin", "smooth", "pieces", "points"], help="the input forms")
    parser.add_argument("--real", action="store_true", help="the artists' models; needs Debian's apt-get and dpkg")
    parser.add_argument("--count", type=int, default=8, help="procedural shapes of a family, at least 2; default: 8")
    parser.add_argument("--cases", type=Path, default=Path("out/labelled"), help="default: out/labelled")
    arguments = parser.parse_args()
    arguments.cases.mkdir(parents=True, exist_ok=True)

    def compute_row(form: str, family: str) -> list[object]:
        artist_names = [name for name in LABELING_RULES if name.startswith(family)]
        names = artist_names if arguments.real else [f"{family}_{seed}" for seed in range(arguments.count)]
        shapes = [measure_case(name, form, arguments.cases) for name in names]
        # Each shape is labeled by the votes of all the others.
        scores = [
            MajorityVoteLabeler.fit(shapes[:index] + shapes[index + 1 :]).compute_scores(shape)
            for index, shape in enumerate(shapes)
        ]
        columns = [[shape_scores[key] for shape_scores in scores] for key in COLUMNS]
        held_out_scores = [
            shape_scores["part_miou"]
            for name, shape_scores in zip(names, scores, strict=True)
            if name in HELD_OUT_NAMES
        ]
        return [form, family, *(float(np.mean(column)) for column in [*columns, held_out_scores] if column)]

    rows = (compute_row(form, family) for form in arguments.forms for family in SHAPE_FAMILIES)
    print_table(["Input", "Shapes", *COLUMNS.values(), *["By part, held out"] * arguments.real], rows)


if __name__ == "__main__":
    main()
