"""What each stage adds on the fused track, and what the decoder adds to plain boxes."""

import argparse
import tempfile
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path

import torch
import trimesh
from tqdm.contrib.concurrent import process_map

from benchmarks import scoring
from benchmarks.datasets import artist_models
from benchmarks.harness import add_case_options, find_case_paths, get_core_count, print_table
from progrip_core.geometry.mesh import Mesh
from progrip_core.models.decoder import MAX_PART_EXTENT
from progrip_core.pipeline.inference import infer
from progrip_core.result import Result, Source
from progrip_core.settings import Settings

COLUMNS = ["recall", "stray%", "off%", "f@1%", "iou"]
CATEGORIES = ("chair", "table", "airplane", "other")
IMPLICIT_SETTINGS = Settings(geometry="implicit")
Converter = Callable[[Source], Result]


def infer_boxes(source: Source) -> Result:
    """Convert with implicit geometry, and replace each part's mesh by its box."""
    result = infer(source, IMPLICIT_SETTINGS)
    parts = []
    for meshed in result.built:
        box = trimesh.creation.box(2 * MAX_PART_EXTENT * meshed.part.scale)
        parts.append(replace(meshed, mesh=Mesh.from_faces(box.vertices, box.faces)))
    return replace(result, built=parts)


ABLATION_VARIANTS: dict[str, Converter] = {
    "network": partial(infer, settings=Settings(refine=False)),
    "both": infer,
    "implicit-network": partial(infer, settings=replace(IMPLICIT_SETTINGS, refine=False)),
    "implicit": partial(infer, settings=IMPLICIT_SETTINGS),
    "boxes": infer_boxes,
}


def score_converter(case_path: Path, convert: Converter) -> scoring.Scores:
    """Convert one case on one thread, and score the result."""
    torch.set_num_threads(1)
    mesh = artist_models.triangulate_polygons(*artist_models.read_polygons(case_path))
    scene = trimesh.Scene()
    for part_index, meshed in enumerate(convert(Source(Mesh.from_faces(mesh.vertices, mesh.faces))).built):
        name = str(part_index)
        scene.geometry[name] = trimesh.Trimesh(meshed.mesh.vertices, meshed.mesh.triangles, process=False)
        for instance_index, matrix in enumerate(meshed.part.matrices):
            scene.graph.update(f"{name}.{instance_index}", matrix=matrix, geometry=name)
    with tempfile.TemporaryDirectory() as directory:
        output_path = Path(directory, "result.glb")
        scene.export(output_path)
        return scoring.score_case(case_path, output_path)


def main() -> None:
    """Run the benchmark and print its table."""
    parser = argparse.ArgumentParser(description=__doc__)
    add_case_options(parser)
    parser.add_argument("--stages", nargs="+", choices=ABLATION_VARIANTS, default=list(ABLATION_VARIANTS))
    arguments = parser.parse_args()
    case_paths = find_case_paths(arguments, "fused")
    table = []
    for stage in arguments.stages:
        score_case = partial(score_converter, convert=ABLATION_VARIANTS[stage])
        rows = process_map(score_case, case_paths, max_workers=get_core_count(), disable=None)
        for prefix in (*CATEGORIES, ""):
            if selected := [row for path, row in zip(case_paths, rows, strict=True) if path.stem.startswith(prefix)]:
                summary = scoring.summarize_scores(selected)
                table.append([stage, prefix or "all", *(summary.get(name, "") for name in COLUMNS)])
    print_table(["Stage", "Models", *COLUMNS], table)


if __name__ == "__main__":
    main()
