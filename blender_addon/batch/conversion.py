"""Conversion of one file from import to export, with the same stages as the Find Parts operator."""

import os
import time
from collections.abc import Callable, Generator
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from typing import IO, Any

import bpy
import numpy as np
from bpy.types import Collection, Object

from progrip_core import program_file
from progrip_core.errors import ProgripError
from progrip_core.geometry.mesh import Mesh
from progrip_core.patterns.editing import describe_patterns
from progrip_core.program import Program
from progrip_core.result import Result, Source
from progrip_core.settings import Settings
from progrip_core.worker.tasks import Task

from .. import preferences
from ..bpy_utils.collection_membership import collect_instanced_objects
from ..bpy_utils.transforms import compute_mean_scale, get_world_matrix
from ..editing.conversion import create_inference_function
from ..editing.patterns import find_patterns
from ..editing.program_io import extract_program
from ..editing.retopology import limit_triangle_count
from ..extraction import reader, validation
from ..extraction.snapshot import SceneSnapshot
from ..extraction.split_analysis import NothingToSplitError
from ..instancing import builder
from ..io import georeference, images, importers, preview
from ..io.formats import UNITLESS_EXTENSIONS
from ..io.three_mf.library import LENGTH_UNITS, set_scene_unit
from ..io.three_mf.topology import has_cavities, is_closed
from ..progress import ProgressGenerator, ReturnT, call_worker, map_generator, run_to_completion
from ..scene import export
from ..storage import schema, source_objects
from .fidelity import FidelityCheck
from .job import ConversionJob, ConversionRecord, compute_file_digest, get_file_signature, get_preview_filename

_MIN_POLL_INTERVAL_SECONDS = 0.005
_MAX_POLL_INTERVAL_SECONDS = 0.25
_POLL_INTERVAL_FRACTION = 0.02  # of the elapsed time, which bounds the relative delay of a result
_SECONDS_DECIMALS = 4
_USD_TABLE_OFFSET_RANGE = slice(16, 24)  # the header bytes of a binary USD file that locate its table of contents
_WARM_UP_SOURCE = Source(Mesh.from_faces(np.eye(3), np.array([[0, 1, 2]], np.int64)))


def convert_file(job: ConversionJob, log_file: IO[bytes], report_stage: Callable[[str], None]) -> ConversionRecord:
    """Convert a job's input, and write the outputs to its staging directory.

    Args:
        job: The file and its configuration.
        log_file: The file that receives Blender's output.
        report_stage: Called with the name of each stage as it starts.
    """
    record = ConversionRecord(job.input_path, job.output_filename)
    context = bpy.context
    config = job.config
    staging_directory = Path(job.staging_directory)
    output_path = staging_directory / job.output_filename
    fidelity_check = None  # An editor of the input document loses nothing.
    time_stage = create_stage_timer(record, report_stage)

    with time_stage("import"):
        input_signature = get_file_signature(job.input_path)  # before the import, so that a later edit is detected
        gltf_editor = importers.open_gltf_editor(Path(job.input_path), record.notes) if config.format == "glb" else None
        usd_editor = importers.open_usd_editor(Path(job.input_path), record.notes) if config.format == "usd" else None
        if gltf_editor:
            sidecar_paths = gltf_editor.import_meshes(lambda path: importers.import_model(path, log_file, record.notes))
        elif usd_editor:
            config = replace(config, settings=usd_editor.import_meshes(config.settings))
            sidecar_paths = usd_editor.sidecar_paths
        else:
            sidecar_paths = importers.import_model(Path(job.input_path), log_file, record.notes)
            if config.format == "3mf" and Path(job.input_path).suffix.lower() in UNITLESS_EXTENSIONS:
                declare_millimeters(context.scene)
            fidelity_check = FidelityCheck(context.scene, Path(job.input_path), output_path)
        record.read = {str(path): get_file_signature(path) for path in sidecar_paths}
        record.read[job.input_path] = input_signature

    def write_unchanged() -> ConversionRecord:
        with time_stage("export"):
            output_path.parent.mkdir(parents=True)
            if gltf_editor:
                gltf_editor.write_document(output_path)
            elif usd_editor:
                usd_editor.write_stage(output_path)
            elif fidelity_check:
                write_model(output_path, record.notes)
                fidelity_check.complete_record(record, np.zeros((1, 3)))
            _complete_job(job, Program([]), record)
        return record

    if (editor := gltf_editor or usd_editor) and not editor.has_convertible_meshes:
        return write_unchanged()
    with time_stage("read"):
        objects = _select_convertible_objects(context, record.notes)
        snapshot = reader.read_snapshot(context, objects, config.settings) if objects else None
    if not snapshot:
        return write_unchanged()
    if config.format == "3mf" and config.settings.geometry == "source" and has_cavities(snapshot.source.mesh):
        record.notes.append("Left unchanged: the model has cavities, which 3MF cannot print as separate parts.")
        return write_unchanged()
    if not preferences.get_worker().task_count:
        with time_stage("start"):  # keeps the worker's import time out of the first file's inference time
            wait_for_result(call_worker(None, Task.INFER_PARTS, _WARM_UP_SOURCE, Settings(find="loose")))
    with time_stage("infer"):
        result = wait_for_result(create_inference_function(config.settings)(snapshot))
        if config.format == "3mf" and config.settings.cap and _has_opened_solids(snapshot, result):
            record.notes.append("Only separate components are linked, since 3MF cannot print parts with open cuts.")
            result = wait_for_result(create_inference_function(replace(config.settings, find="loose"))(snapshot))
            result = replace(result, notes=[note for note in result.notes if "--find all" not in note])
    try:
        with time_stage("build"):
            collection = builder.build_result(context, snapshot, result, config.options)
            if config.max_triangles:
                wait_for_result(limit_triangle_count(context, collection, config.max_triangles))
            if config.format == "blend":
                run_to_completion(find_patterns(context, collection))
            program = extract_program(context, collection)  # result.program omits the source's own linked duplicates
            _record_statistics(record, snapshot, result, program, collection)
    except NothingToSplitError as error:
        record.notes += error.notes
        return write_unchanged()
    output_path.parent.mkdir(parents=True)
    if config.preview:
        with time_stage("preview"):
            preview_path = staging_directory / get_preview_filename(job.output_filename)
            preview.render_comparison(context, collection, preview_path)
    with time_stage("export"):
        if gltf_editor:
            gltf_editor.write_result(context, collection, config.options.uvs == "share", output_path)
        elif usd_editor:
            usd_editor.write_result(context, collection, output_path)
        elif fidelity_check:
            source_objects.delete_sources(collection)
            write_model(output_path, record.notes)
            fidelity_check.complete_record(record, snapshot.source.mesh.vertices)
        program = georeference.translate_program(program, georeference.get_scene_origin(context.scene))
        _complete_job(job, program, record)
    return record


def create_stage_timer(
    record: ConversionRecord, report_stage: Callable[[str], None]
) -> Callable[[str], AbstractContextManager[None]]:
    """Return a context manager that reports a stage by name, and stores its duration in `record`."""

    @contextmanager
    def time_stage(name: str) -> Generator[None]:
        report_stage(name)
        start_time = time.perf_counter()
        yield
        record.seconds[name] = round(time.perf_counter() - start_time, _SECONDS_DECIMALS)

    return time_stage


def _complete_job(job: ConversionJob, program: Program, record: ConversionRecord) -> None:
    """Write the program, and record the outputs."""
    record.patterns = describe_patterns(program)
    program_file.save(program, Path(job.staging_directory, job.program_filename))
    record_outputs(job, record)


def record_outputs(job: ConversionJob, record: ConversionRecord) -> None:
    """Flush all outputs to the disk, record their digests, and mark the job as converted."""
    staging_directory = Path(job.staging_directory)
    for path in filter(Path.is_file, staging_directory.rglob("*")):
        with path.open("rb+") as file:
            os.fsync(file)
        record.written[path.relative_to(staging_directory).as_posix()] = compute_file_digest(path)
    record.status = "converted"


def _select_convertible_objects(context: Any, notes: list[str]) -> list[Object]:
    """Return the visible mesh objects that can be instanced without loss, and append a note for each other one."""
    context.view_layer.update()
    visible_objects = set(context.visible_objects)
    instanced_objects = collect_instanced_objects(context.visible_objects)
    visible_objects.update(instanced_objects)
    convertible_objects = []
    errors = []
    for obj in dict.fromkeys([*context.scene.objects, *instanced_objects]):
        if obj.type != "MESH":
            continue
        if error := validation.get_validation_error(obj) if obj in visible_objects else f'"{obj.name}" is hidden':
            errors.append(error)
        elif compute_mean_scale(get_world_matrix(obj)) == 0:
            errors.append(f'"{obj.name}" inherits a scale of zero')
        else:
            convertible_objects.append(obj)
    if not (convertible_objects or errors):
        raise ProgripError("The file has no faces")
    notes += [f"Left unchanged: {error}." for error in errors]
    return convertible_objects


def declare_millimeters(scene: Any) -> None:
    """Take the coordinates of a file without units for millimeters, as slicers do."""
    set_scene_unit(scene, "MILLIMETERS")
    scene.unit_settings.scale_length = LENGTH_UNITS["MILLIMETERS"].meters


def _has_opened_solids(snapshot: SceneSnapshot, result: Result) -> bool:
    """Return whether a closed source has become parts that are not closed."""
    part_meshes = (meshed_part.mesh for meshed_part in result.built if len(meshed_part.mesh.corners))
    return not all(map(is_closed, part_meshes)) and is_closed(snapshot.source.mesh)


def wait_for_result(steps: ProgressGenerator[ReturnT]) -> ReturnT:
    """Poll the worker at growing intervals, which leaves the processor to the other jobs."""
    start_time = time.monotonic()

    def wait_for_next_poll(_step: object) -> None:
        interval = _POLL_INTERVAL_FRACTION * (time.monotonic() - start_time)
        time.sleep(min(max(interval, _MIN_POLL_INTERVAL_SECONDS), _MAX_POLL_INTERVAL_SECONDS))

    return run_to_completion(map_generator(steps, wait_for_next_poll))


def _record_statistics(
    record: ConversionRecord, snapshot: SceneSnapshot, result: Result, program: Program, collection: Collection
) -> None:
    instance_errors = np.concatenate([part.errors for part in program.parts])
    meshes = {obj.data for obj in schema.get_result_objects(collection) if isinstance(obj.data, bpy.types.Mesh)}
    record.parts = len(program.parts)
    record.copies = len(instance_errors)
    record.faces_before = sum(
        len(source_mesh.arrays.mesh.face_sizes) * len(source_mesh.placements) for source_mesh in snapshot.source_meshes
    )
    record.faces_after = sum(len(mesh.polygons) for mesh in meshes)
    record.size = snapshot.source.mesh.size
    record.tolerance = float(result.program.tolerance)
    record.worst_error = None if np.isnan(instance_errors).all() else float(np.nanmax(instance_errors))
    part_names = [part.name for part in result.program.parts]
    record.near_misses = [
        {"part": part_names[near_miss.part], "error": float(near_miss.error)}
        | ({} if near_miss.replaced_part is None else {"replaces": part_names[near_miss.replaced_part]})
        for near_miss in result.near_misses
    ]
    record.notes += schema.read_notes(collection)
    for stage, seconds in result.seconds.items():
        record.seconds[f"infer: {stage}"] = round(seconds, _SECONDS_DECIMALS)


def write_model(path: Path, notes: list[str], objects: list[Object] | None = None) -> None:
    """Save the current file, or export `objects` (default: the whole scene), by the extension of `path`."""
    if path.suffix == ".blend":
        _save_blend(path)
        is_complete = path.exists()
    else:
        is_usd = path.suffix == ".usd"
        with ExitStack() as stack:
            texture_paths = stack.enter_context(images.unpack_images_with_hashed_names()) if is_usd else []
            counts = export.export(bpy.context, path, objects=objects or _select_exported_objects(bpy.context))
            notes += counts.notes
            if counts.unshared and path.suffix in (".fbx", ".3mf"):  # In GLB and USD, they still share geometry.
                unshared_text = f"{counts.unshared:,}"
                notes.append(f"Copies with a mesh of their own in this format, to keep their look: {unshared_text}.")
            is_complete = not is_usd or _is_usd_complete(path, texture_paths)
    if not is_complete:
        raise ProgripError(f"Cannot write all of {path.name}. The disk may be full")


def _select_exported_objects(context: Any) -> list[Object]:
    """Return the view layer's objects and those of excluded collections, unless these only serve as instances."""
    context.view_layer.update()
    layer_objects = set(context.view_layer.objects)
    instanced_objects = set(collect_instanced_objects(context.scene.objects))
    return [obj for obj in context.scene.objects if obj in layer_objects or obj not in instanced_objects]


def _save_blend(path: Path) -> None:
    """Save the current file. A failed save leaves no file at `path`."""
    images.pack_external_images()
    if bpy.data.filepath:
        bpy.ops.file.make_paths_absolute()
    with suppress(RuntimeError):  # uncompressed, since Blender does not detect a full disk while it compresses
        bpy.ops.wm.save_as_mainfile(filepath=str(path), copy=True, relative_remap=False, compress=False)


def _is_usd_complete(path: Path, texture_paths: list[Path]) -> bool:
    """Detect the write errors that the USD exporter does not report. It writes the table of contents last."""
    header = np.fromfile(path, np.uint8, _USD_TABLE_OFFSET_RANGE.stop).tobytes()
    table_offset = int.from_bytes(header[_USD_TABLE_OFFSET_RANGE], "little")
    exported_paths = {source: path.parent / "textures" / source.name for source in texture_paths}
    return 0 < table_offset < path.stat().st_size and all(
        exported.stat().st_size == source.stat().st_size
        for source, exported in exported_paths.items()
        if exported.exists()
    )
