"""Pick Part on the fused track: the IoU of one simulated click, and the recall after simulated corrections."""

import argparse
import tempfile
import time
from collections.abc import Callable
from itertools import count
from pathlib import Path
from typing import Any

import numpy as np
from scipy.spatial import KDTree
from trimesh import Trimesh

from benchmarks import scoring
from benchmarks.datasets import artist_models
from benchmarks.harness import add_case_options, find_case_paths, print_table
from progrip_core.geometry.arrays import BoolArray, FloatArray, IntArray
from progrip_core.geometry.mesh import Mesh
from progrip_core.geometry.transforms import make_affine, transform_points
from progrip_core.pipeline.picking import SurfacePicker
from progrip_core.result import Source
from progrip_core.settings import Settings
from progrip_core.worker.tasks import Task
from train.mesh_queries import find_nearest_faces

MAX_PART_COUNT = 12  # Clicked parts of one model, evenly spaced among its components.
MAX_CORRECTION_COUNT = 3
POLL_INTERVAL_SECONDS = 0.005
MAX_HOVERED_INSTANCE_COUNT = 4  # Of one part, before the click.
MIN_CLICKED_IOU = 0.5  # A highlight that is less like the part is not clicked.

MaskFunction = Callable[[FloatArray, int], tuple[BoolArray, int]]  # As `SurfacePicker.compute_mask`.


class SimulatedUser:
    """Clicks the true components of one case, and turns the wheel to the mask that is closest to them."""

    def __init__(self, case_path: Path) -> None:
        """Read the case. Call `use_masks` before `score_levels`."""
        self.truth = dict(np.load(case_path.with_suffix(".npz")))
        self.surface: Trimesh = artist_models.triangulate_polygons(*artist_models.read_polygons(case_path))
        self.mask_seconds: list[float] = []

    def use_masks(self, face_patches: IntArray, compute_mask: MaskFunction) -> None:
        """Set the (F,) patch of each face, and the function that returns the mask at a point of the case."""
        self._point_patches = face_patches[find_nearest_faces(self.truth["points"], self.surface)[1]]
        self._compute_mask = compute_mask

    def find_middle(self, component: int) -> FloatArray:
        """Return the (3,) sample nearest to a component's centroid, among those that are well inside its border."""
        is_inside = self.truth["piece"] == component
        points = self.truth["points"][is_inside]
        depths = KDTree(self.truth["points"][~is_inside]).query(points)[0]
        candidates = points[depths >= np.median(depths)]
        return candidates[np.linalg.norm(candidates - points.mean(0), axis=1).argmin()]

    def score_levels(self, component: int) -> dict[int, float]:
        """Return the IoU with a component of each mask at its middle, by level."""
        point = self.find_middle(component)
        ious = {}
        for levels in (count(0, -1), count(1)):
            for level in levels:
                start_time = time.process_time()
                mask, clamped_level = self._compute_mask(point, level)
                self.mask_seconds.append(time.process_time() - start_time)
                if clamped_level != level:
                    break
                ious[level] = _compute_iou(mask[self._point_patches], self.truth["piece"] == component)
        return ious

    def choose_click(self, group: int) -> tuple[FloatArray, int] | None:
        """Hover over some instances of a part. Return the point and the level of the best mask, unless it is poor."""
        components = np.flatnonzero(self.truth["counted"] & (self.truth["group"] == group))
        iou, component, level = max(
            (iou, component, level)
            for component in components[:MAX_HOVERED_INSTANCE_COUNT].tolist()
            for level, iou in self.score_levels(component).items()
        )
        return (self.find_middle(component), level) if iou > MIN_CLICKED_IOU else None


def measure_clicks(case_path: Path) -> dict[str, Any]:
    """Return the IoU of the first and of the best mask for some components of a case, and the CPU time of masks."""
    user = SimulatedUser(case_path)
    picker = SurfacePicker(Source(Mesh.from_faces(user.surface.vertices, user.surface.faces)), 0, Settings())
    user.use_masks(picker.face_patches, picker.compute_mask)
    components = np.flatnonzero(user.truth["counted"] & (len(set(user.truth["piece"])) > 1))
    components = components[:: 1 + (len(components) - 1) // MAX_PART_COUNT or 1]
    levels = [user.score_levels(component) for component in components.tolist()]
    return {
        "first": [ious[0] for ious in levels],
        "best": [max(ious.values()) for ious in levels],
        "count": [len(ious) for ious in levels],
        "seconds": user.mask_seconds,
    }


def measure_corrections(case_path: Path, glb_path: Path) -> list[float]:
    """Return the recall after Find Parts, and after each of three corrections. One that does not help is undone.

    A correction picks an instance of the part with the most missing links, and accepts the suggestions that follow.
    """
    import bpy

    from progrip_blender.editing.near_misses import get_unresolved_near_misses
    from progrip_blender.editing.picking import read_pick_surface
    from progrip_blender.progress import call_worker, map_generator, run_to_completion
    from progrip_blender.storage.queries import get_instance_record
    from progrip_blender.storage.schema import find_results

    operators: Any = bpy.ops.progrip  # pyrefly: ignore[missing-attribute]
    context: Any = bpy.context
    user = SimulatedUser(case_path)
    bpy.ops.wm.read_homefile(use_empty=True, use_factory_startup=True)
    to_blender = np.array([(1, 0, 0), (0, 0, 1), (0, -1, 0)])  # Row vectors, from Y up to Z up.
    obj = bpy.data.objects.new(case_path.stem, mesh_data := bpy.data.meshes.new(case_path.stem))
    mesh_data.from_pydata((user.surface.vertices @ to_blender).tolist(), [], user.surface.faces.tolist())
    context.scene.collection.objects.link(obj)
    obj.select_set(True)

    def run_task(task: Task, *arguments: Any) -> Any:
        steps = call_worker(None, task, *arguments)
        return run_to_completion(map_generator(steps, lambda _: time.sleep(POLL_INTERVAL_SECONDS)))

    def count_missing_links() -> FloatArray:
        """Return the number of missing links of each group, by its prototype."""
        operators.export(filepath=str(glb_path))
        scene = scoring.ResultScene(glb_path)
        point_objects = scene.find_nearest_objects(user.truth["points"])
        missing = np.zeros(len(groups))
        for group in np.flatnonzero(link_counts):
            group_truth = user.truth | {"counted": user.truth["counted"] & (groups == group)}
            missing[group] = link_counts[group] * (1 - scoring.compute_link_recall(scene, group_truth, point_objects))
        return missing

    groups = user.truth["group"]
    link_counts = (np.bincount(groups[user.truth["counted"]], minlength=len(groups)) - 1).clip(0)
    if not link_counts.any():
        return []
    # The masks must be the worker's own. Those of the same mesh on other axes have other levels.
    context.view_layer.update()
    surface = read_pick_surface(context, obj)
    session_key, face_patches = run_task(Task.PREPARE_PICKING, surface.snapshot.source, 0, Settings())
    to_model = surface.source_mesh.local_to_model @ make_affine(to_blender.T, np.zeros(3))

    def compute_mask(point: FloatArray, level: int) -> tuple[BoolArray, int]:
        return run_task(Task.COMPUTE_HOVER_MASK, session_key, transform_points(to_model, point[None])[0], level, None)

    user.use_masks(face_patches, compute_mask)
    operators.infer()
    missing = count_missing_links()
    recalls = [1 - missing.sum() / link_counts.sum()]
    is_untried = np.ones(len(groups), bool)
    while len(recalls) <= MAX_CORRECTION_COUNT and (missing * is_untried).any():
        group = int((missing * is_untried).argmax())
        is_untried[group] = False
        if not (click := user.choose_click(group)):
            continue
        bpy.ops.ed.undo_push()
        try:
            operators.pick_part(location=click[0] @ to_blender, level=click[1])
            (result,) = find_results(context.scene)
            part_index = get_instance_record(context.active_object).part
            for key, (near_miss, _) in get_unresolved_near_misses(result).items():
                if near_miss.part == part_index and key in get_unresolved_near_misses(result):
                    operators.link_near_miss(key=key)
        except RuntimeError as error:
            print(f"{case_path.stem}: {error}")
        bpy.ops.ed.undo_push()
        if (corrected := count_missing_links()).sum() < missing.sum():
            missing = corrected
        else:
            bpy.ops.ed.undo()
        recalls.append(1 - missing.sum() / link_counts.sum())
    return recalls + recalls[-1:] * (1 + MAX_CORRECTION_COUNT - len(recalls))


def _compute_iou(first: BoolArray, second: BoolArray) -> float:
    return np.count_nonzero(first & second) / np.count_nonzero(first | second)


def main() -> None:
    """Run the benchmark and print its table."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("measure", choices=["clicks", "corrections"])
    add_case_options(parser)
    parser.add_argument("--every", type=int, default=1, metavar="N", help="only every Nth model")
    arguments = parser.parse_args()
    case_paths = find_case_paths(arguments, "fused")[:: arguments.every]
    if arguments.measure == "clicks":
        rows = [row for row in map(measure_clicks, case_paths) if row["best"]]
        columns = {key: np.concatenate([row[key] for row in rows]) for key in rows[0]}
        model_mean = float(np.mean([np.mean(row["best"]) for row in rows]))
        means = [float(columns[key].mean()) for key in ("count", "first", "best")]
        milliseconds = (1000 * np.quantile(columns["seconds"], [0.5, 0.95])).tolist()
        header = ["Models", "Clicks", "Masks", "IoU, first", "IoU, best", "By model", "Median ms", "95% ms"]
        print_table(header, [[len(rows), len(columns["best"]), *means, model_mean, *milliseconds]])
        return

    import bpy  # noqa: F401, I001 (addon_utils is on the path only once bpy is imported)
    import addon_utils

    addon_utils.enable("progrip_blender", default_set=True)
    with tempfile.TemporaryDirectory() as directory:
        recalls = {path.stem: measure_corrections(path, Path(directory, "result.glb")) for path in case_paths}
    recalls = {name: row for name, row in recalls.items() if row}
    recalls["all"] = np.array(list(recalls.values())).mean(0).tolist()
    table = [[name, *map(float, row)] for name, row in recalls.items()]
    print_table(["Model", "Find Parts", "1 correction", "2", "3"], table)


if __name__ == "__main__":
    main()
