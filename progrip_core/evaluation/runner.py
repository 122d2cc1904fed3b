"""`progrip evaluate`: the paper's metrics and per-point labels for a directory of shapes."""

import io
import json
from collections import defaultdict
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from dataclasses import asdict, replace
from functools import partial
from multiprocessing import get_context
from pathlib import Path

import numpy as np
from tqdm import tqdm

from progrip_core.data.dataset import ShapeDataset, prepare_dataset
from progrip_core.data.discovery import MESH_EXTENSIONS, SCENE_EXTENSIONS, discover_entries
from progrip_core.data.readers import MeshReader, PreparedShape, read_mesh
from progrip_core.errors import ProgripError
from progrip_core.evaluation.config import EvaluationConfig
from progrip_core.evaluation.label_voting import MajorityVoteLabeler
from progrip_core.evaluation.measurement import ShapeMeasurement, measure_shape
from progrip_core.files import write_atomically
from progrip_core.geometry.arrays import IntArray
from progrip_core.geometry.transforms import transform_points
from progrip_core.models import weights
from progrip_core.validation import validate_settings

REPORT_VERSION = 1
REPORT_FILENAME = "evaluation.json"
TABLE_COLUMNS = {  # The title and the format specification of each score.
    "iou": ("IoU", ".3f"),
    "f_score": ("F@0.01", ".2f"),
    "miou": ("mIoU", ".3f"),
    "own_miou": ("own mIoU", ".3f"),
    "part_miou": ("by part", ".3f"),
    "parts": ("parts", ".1f"),
    "objects": ("objects", ".1f"),
    "links": ("links", ".1f"),
    "bytes": ("bytes", ".0f"),
}


def evaluate_directory(
    directory: Path,
    output_directory: Path,
    config: EvaluationConfig,
    reader: MeshReader = read_mesh,
    log: Callable[[str], None] = tqdm.write,
) -> dict:
    """Convert and score the test shapes of a dataset.

    Args:
        directory: Root of the dataset. Each top-level subdirectory is a category.
        output_directory: Receives `evaluation.json`, and `NAME.segments.npz` for each scored shape.
        config: Options.
        reader: Reads one mesh file.
        log: Receives a message for each shape that fails.

    Returns:
        The contents of `evaluation.json`.
    """
    _validate_arguments(config, output_directory)
    test_shapes, voting_shapes = _prepare_splits(directory, config, reader, log)
    categories = _assign_categories(test_shapes.names + voting_shapes.names)
    rows: dict[str, dict] = {}
    failures: dict[str, str] = {}

    def measure_category(
        shapes: ShapeDataset, category: str, max_count: int | None = None
    ) -> dict[int, ShapeMeasurement]:
        measurements = {}
        indices = [index for index, name in enumerate(shapes.names) if categories[name] == category][:max_count]
        for index in tqdm(indices, "Converting", disable=None, leave=False):
            shape = shapes[index]
            is_mesh_file = shape.path.suffix.lower() in MESH_EXTENSIONS + SCENE_EXTENSIONS
            try:
                mesh = pool.submit(reader, shape.path).result() if is_mesh_file else None
                measurements[index] = measure_shape(shape, mesh, config.settings, shapes is test_shapes)
            except ProgripError as error:
                log(f"Failed {shape.name}: {error}")
                failures[shape.name] = str(error)
        return measurements

    # An injected reader gets its own process, because Blender's redirects stdout and stderr.
    with ThreadPoolExecutor(1) if reader is read_mesh else ProcessPoolExecutor(1, get_context("spawn")) as pool:
        for category in sorted({categories[name] for name in test_shapes.names}):
            if not (test_measurements := measure_category(test_shapes, category)):
                continue
            voters = list(measure_category(voting_shapes, category, config.max_voting_shapes).values())
            if not voters:  # The test shapes define the segments, without their labels.
                voters = [replace(measurement, labels=None) for measurement in test_measurements.values()]
            labeler = MajorityVoteLabeler.fit(voters, config.segment_count)
            for index, measurement in test_measurements.items():
                shape = test_shapes[index]
                _write_point_labels(shape, labeler.predict_point_labels(measurement), output_directory)
                rows[shape.name] = {"category": category, **labeler.compute_scores(measurement)}
    if not rows:
        raise ProgripError(f"No shape in {directory} could be converted")
    report = {
        "version": REPORT_VERSION,
        "settings": asdict(config.settings),
        "means": _compute_category_means(rows),
        "shapes": rows,
        "failed": failures,
    }
    write_atomically(output_directory / REPORT_FILENAME, json.dumps(report, indent=1).encode())
    return report


def format_report_table(report: dict) -> str:
    """Format the category means of a report as right-aligned text columns."""
    rows = [["category", "shapes", *(title for title, _ in TABLE_COLUMNS.values())]]
    for category, means in report["means"].items():
        cells = (format(means[key], spec) if key in means else "-" for key, (_, spec) in TABLE_COLUMNS.items())
        rows.append([category, str(means["shapes"]), *cells])
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join("  ".join(map(str.rjust, row, widths)) for row in rows)


def _validate_arguments(config: EvaluationConfig, output_directory: Path) -> None:
    """Raise ProgripError now for what would otherwise fail after the conversions."""
    settings = config.settings
    validate_settings(settings)
    if config.segment_count < 1:
        raise ProgripError(f"--segments must be at least 1, got {config.segment_count}")
    allow_paper_layout = settings.geometry == "implicit" and not settings.refine
    weights.load_model(settings.weights, settings.device, allow_paper_layout=allow_paper_layout)
    validate_output_directory(output_directory)


def validate_output_directory(output_directory: Path) -> None:
    """Create `output_directory`, and raise ProgripError if it is not writable."""
    probe_path = output_directory / ".writable"
    write_atomically(probe_path, b"", parents=True)
    probe_path.unlink()


def _prepare_splits(
    directory: Path, config: EvaluationConfig, reader: MeshReader, log: Callable[[str], None]
) -> tuple[ShapeDataset, ShapeDataset]:
    """Return the test shapes, and the disjoint voting shapes in a reproducible pseudorandom order."""
    prepare = partial(
        prepare_dataset, cache_directory=config.cache_directory, job_count=config.job_count, reader=reader, log=log
    )
    test_shapes = prepare(directory, split="test")
    candidates = test_shapes
    if config.train_directory or discover_entries(directory, "train") != discover_entries(directory, "test"):
        candidates = prepare(config.train_directory or directory, split="train")
    test_paths = {entry.files[0].resolve() for entry, _ in test_shapes.cache_entries}
    voting_shapes = ShapeDataset(
        [(entry, path) for entry, path in candidates.cache_entries if entry.files[0].resolve() not in test_paths]
    )
    if config.train_directory and not voting_shapes:
        raise ProgripError(f"Every shape in --train {config.train_directory} is a test shape, so none can vote")
    if not voting_shapes and len(test_shapes) > 1 and any(shape.labels is not None for shape in test_shapes):
        log("No training split is listed, so half of the shapes vote and the other half are scored")
        test_shapes, voting_shapes = test_shapes.split(len(test_shapes) // 2)
    shuffled_voting_shapes, _ = voting_shapes.split(0)
    return test_shapes, shuffled_voting_shapes


def _assign_categories(names: list[str]) -> dict[str, str]:
    """Map each name to its top-level directory, or all names to "all" if no directory holds two shapes."""
    categories = {name: name.partition("/")[0] if "/" in name else "all" for name in names}
    return categories if len(set(categories.values())) < len(categories) else dict.fromkeys(names, "all")


def _compute_category_means(rows: dict[str, dict]) -> dict[str, dict[str, float]]:
    rows_by_category = defaultdict(list)
    for row in rows.values():
        rows_by_category[row["category"]].append(row)
    means: dict[str, dict[str, float]] = {}
    for category, category_rows in rows_by_category.items():
        means[category] = {"shapes": len(category_rows)}
        for key in TABLE_COLUMNS:
            if values := [row[key] for row in category_rows if key in row]:
                means[category][key] = float(np.mean(values))
    return means


def _write_point_labels(shape: PreparedShape, point_labels: dict[str, IntArray], output_directory: Path) -> None:
    arrays: dict = {"version": REPORT_VERSION, "points": transform_points(shape.to_file, shape.points), **point_labels}
    buffer = io.BytesIO()
    np.savez_compressed(buffer, **arrays)
    write_atomically(output_directory / f"{shape.name}.segments.npz", buffer.getvalue(), parents=True)
