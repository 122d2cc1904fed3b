"""Conversion of objects to a result: read a snapshot, run inference in the worker, and build the output."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import bpy
import numpy as np
from bpy.types import Collection, Context, Object

from progrip_core.errors import ProgripError
from progrip_core.result import Result
from progrip_core.settings import Settings
from progrip_core.worker.tasks import Task

from ..bpy_utils.accessors import get_scene, get_view_layer
from ..bpy_utils.datablocks import DatablockKey, get_datablock, get_datablock_key
from ..extraction.reader import read_snapshot
from ..extraction.snapshot import SceneSnapshot
from ..instancing.builder import build_result_incrementally
from ..options import BuildOptions
from ..progress import ProgressGenerator, ProgressStep, call_worker, map_generator
from ..storage import queries, schema, source_objects, source_view
from . import carryover, edit_tracking, nested_results, patterns

INFERENCE_PROGRESS_FRACTION = 0.9  # Building takes the rest of the progress bar.

InferenceFunction = Callable[[SceneSnapshot], ProgressGenerator[Result]]


def create_inference_function(settings: Settings) -> InferenceFunction:
    """Return a function that runs `Task.INFER_PARTS` while the user keeps working.

    It finishes only once the user is back in the original scene and in Object Mode.
    """

    def run_inference(snapshot: SceneSnapshot) -> ProgressGenerator[Result]:
        context = bpy.context
        scene_uid = get_scene(context).session_uid
        steps = call_worker(
            None, Task.INFER_PARTS, snapshot.source, settings, progress_fraction=INFERENCE_PROGRESS_FRACTION
        )
        inferred = yield from map_generator(steps, lambda step: replace(step, allows_user_edits=True))
        while (is_other_scene := get_scene(context).session_uid != scene_uid) or context.mode != "OBJECT":
            stage = "Go back to its scene" if is_other_scene else "Go back to Object Mode"
            yield ProgressStep(stage, INFERENCE_PROGRESS_FRACTION, is_waiting=True, allows_user_edits=True)
        return inferred

    return run_inference


def convert_objects(
    context: Context, sources: list[Object], infer: InferenceFunction, settings: Settings, options: BuildOptions
) -> ProgressGenerator[Collection]:
    """Replace the mesh objects `sources` with the linked parts that `infer` finds.

    Returns:
        The new result or, if `sources` are instances of an existing result, that result with the new parts in it.

    Raises:
        ProgripError: Inference failed, or a source was deleted or modified meanwhile. The scene is unchanged.
    """
    # Datablock references may be invalid after inference, so the datablocks are looked up again by key.
    source_keys = [get_datablock_key(obj) for obj in sources]
    parent_result = _find_parent_result(context, sources)
    parent_key = (parent_result.name, None) if parent_result else None
    yield ProgressStep("Reading", 0)
    initial_snapshot = read_snapshot(context, sources, settings)
    yield ProgressStep("Starting", 0)
    inferred = yield from _abort_on_source_deletion(source_keys, infer(initial_snapshot))

    yield ProgressStep("Building", INFERENCE_PROGRESS_FRACTION)
    sources = [get_datablock(bpy.data.objects, key) for key in source_keys]
    snapshot = _reread_and_validate(context, sources, initial_snapshot, inferred, settings)
    if parent_key is None:
        return (yield from _build_result(context, snapshot, inferred, options))
    parent_result = get_datablock(bpy.data.collections, parent_key)
    provenance = yield from nested_results.compute_face_provenance(context, parent_result, snapshot)
    nested_result = yield from _build_result(context, snapshot, inferred, options)
    nested_results.merge_into_parent(context, parent_result, nested_result, snapshot, provenance)
    yield from update_patterns(context, parent_result)
    return parent_result


def reconvert_result(
    context: Context, result: Collection, settings: Settings, options: BuildOptions, keep_corrections: bool = True
) -> ProgressGenerator[Collection]:
    """Replace `result` with a new conversion of its sources, and return the new result.

    With `keep_corrections`, its pinned parts and the user's other decisions carry over, as far as they still apply.
    """
    result_key = get_datablock_key(result)
    yield ProgressStep("Reading", 0)
    initial_snapshot = read_snapshot(context, _require_sources(result), settings)
    yield ProgressStep("Starting", 0)
    inferred = yield from create_inference_function(settings)(initial_snapshot)

    yield ProgressStep("Building", INFERENCE_PROGRESS_FRACTION)
    result = get_datablock(bpy.data.collections, result_key)
    snapshot = _reread_and_validate(context, _require_sources(result), initial_snapshot, inferred, settings)
    source_view.show_result(context, result)
    corrections = None
    if keep_corrections and carryover.can_keep_corrections(result, snapshot, settings, options):
        get_view_layer(context).update()
        corrections = carryover.detach_corrections(result, snapshot)
    sources = source_objects.restore_sources(context, result)
    yield ProgressStep("Replacing", INFERENCE_PROGRESS_FRACTION, is_committed=True)
    snapshot = read_snapshot(context, sources, settings)
    result = yield from _build_result(context, snapshot, inferred, options)
    if corrections:
        yield from carryover.restore_corrections(context, result, snapshot, corrections)
        if corrections.instances or corrections.regions["dissolved"]:
            yield from update_patterns(context, result)
    return result


def describe_reconversion_losses(
    context: Context, result: Collection, settings: Settings, options: BuildOptions, keep_corrections: bool = True
) -> list[str]:
    """Name each kind of edit that `reconvert_result` would discard."""
    snapshot = read_snapshot(context, _require_sources(result), settings)
    keep_corrections = keep_corrections and carryover.can_keep_corrections(result, snapshot, settings, options)
    return carryover.describe_lost_edits(result, snapshot, keep_corrections)


def _abort_on_source_deletion(
    source_keys: list[DatablockKey], steps: ProgressGenerator[Result]
) -> ProgressGenerator[Result]:
    """Delegate to `steps`, but raise `ProgripError` at the first step after a source is deleted."""
    object_count = len(bpy.data.objects)

    def check_sources(step: ProgressStep) -> ProgressStep:
        nonlocal object_count
        if len(bpy.data.objects) != object_count:
            object_count = len(bpy.data.objects)
            for key in source_keys:
                get_datablock(bpy.data.objects, key)  # Raises if the object no longer exists.
        return step

    return map_generator(steps, check_sources)


def _require_sources(result: Collection) -> list[Object]:
    if not (sources := schema.get_source_objects(result)):
        raise ProgripError(f'"{result.name}" has no source in this file')
    return sources


def _build_result(
    context: Context, snapshot: SceneSnapshot, inferred: Result, options: BuildOptions
) -> ProgressGenerator[Collection]:
    def create_step(fraction: float) -> ProgressStep:
        return ProgressStep("Building", INFERENCE_PROGRESS_FRACTION + (1 - INFERENCE_PROGRESS_FRACTION) * fraction)

    result = yield from map_generator(build_result_incrementally(context, snapshot, inferred, options), create_step)
    if options.uvs != "share":  # Sharing changes the appearance on purpose, as an edit does.
        edit_tracking.mark_resampled_instances(result, snapshot, inferred)
    yield from update_patterns(context, result)
    return result


def update_patterns(context: Context, result: Collection) -> ProgressGenerator[int]:
    """Detect the patterns of `result` again, as the last stage of a job that has changed its parts."""
    step = ProgressStep("Finding patterns", 1, is_committed=True)
    return map_generator(patterns.find_patterns(context, result), lambda _: step)


def _reread_and_validate(
    context: Context, sources: list[Object], initial_snapshot: SceneSnapshot, inferred: Result, settings: Settings
) -> SceneSnapshot:
    """Read `sources` again, to pick up appearance edits that the user made during inference.

    Raises:
        ProgripError: The geometry changed, or the appearance changed and `inferred` has textures baked from it.
    """
    for obj in sources:
        if not obj.users_collection and not obj.use_fake_user:
            raise ProgripError(f'"{obj.name}" was deleted while ProGRIP was running')
    snapshot = read_snapshot(context, sources, settings)
    previous = initial_snapshot.source
    current = snapshot.source
    if not _are_array_fields_equal(previous.mesh, current.mesh, "vertices", "corners", "face_sizes"):
        raise ProgripError("The source was moved or edited while ProGRIP was running, so it was left as it is")
    is_baked = any(correspondence.baked for meshed_part in inferred.built for correspondence in meshed_part.origins)
    if is_baked and not _are_array_fields_equal(previous, current, "corner_uvs", "face_materials", "face_pixels"):
        raise ProgripError("The source got other UVs or textures while ProGRIP was running, so it was left as it is")
    return snapshot


def _are_array_fields_equal(first: Any, second: Any, *field_names: str) -> bool:
    return all(np.array_equal(getattr(first, name), getattr(second, name)) for name in field_names)


def _find_parent_result(context: Context, sources: list[Object]) -> Collection | None:
    """Return the result that generated all of `sources`, or None if no result generated any of them."""
    for result in schema.find_results(get_scene(context)):
        if converted_sources := set(sources) & set(schema.get_source_objects(result)):
            raise ProgripError(f'"{converted_sources.pop().name}" is the source of "{result.name}". Use Run Again')
        generated = set(sources) & set(filter(queries.is_generated_object, schema.get_result_objects(result)))
        if generated and len(generated) < len(sources):
            raise ProgripError(f'Only some of the selection is in "{result.name}". Select only those, or only others')
        if generated:
            return result
    return None
