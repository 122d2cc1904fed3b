"""Conversion of one file with `--language`: its program's text, and a model or a picture of the program."""

from collections.abc import Callable
from pathlib import Path
from typing import IO

import bpy

from progrip_core.languages.registry import IMAGE_LANGUAGES
from progrip_core.worker.tasks import Task

from ..editing.blockout import build_blockout
from ..io import importers
from ..io.formats import UNITLESS_EXTENSIONS
from ..progress import call_worker
from . import conversion
from .job import ConversionJob, ConversionRecord, get_file_signature


def convert_to_language(
    job: ConversionJob, log_file: IO[bytes], report_stage: Callable[[str], None]
) -> ConversionRecord:
    """Write a job's outputs to its staging directory. The arguments are those of `conversion.convert_file`."""
    config = job.config
    record = ConversionRecord(job.input_path, job.output_filename, language=config.language)
    record.read[job.input_path] = get_file_signature(job.input_path)
    input_path = Path(job.input_path)
    output_path = Path(job.staging_directory, job.output_filename)
    output_path.parent.mkdir(parents=True)
    time_stage = conversion.create_stage_timer(record, report_stage)
    if config.language in IMAGE_LANGUAGES:
        with time_stage("infer"):
            arguments = job.input_path, str(output_path), config.language, config.settings
            fitted = conversion.wait_for_result(call_worker(None, Task.FIT_IMAGE_PROGRAM, *arguments))
    else:
        with time_stage("import"):
            sidecar_paths = importers.import_model(input_path, log_file, [])  # Its notes are on textures.
            record.read |= {str(path): get_file_signature(path) for path in sidecar_paths}
            mesh = importers.collect_visible_triangles()
        with time_stage("infer"):
            steps = call_worker(None, Task.FIT_MESH_PROGRAM, mesh, config.language, config.settings)
            fitted = conversion.wait_for_result(steps)
        with time_stage("export"):
            context = bpy.context
            bpy.data.batch_remove([*bpy.data.objects, *bpy.data.collections, *bpy.data.texts])
            bpy.data.orphans_purge(do_recursive=True)
            if config.format == "3mf" and input_path.suffix.lower() in UNITLESS_EXTENSIONS:
                conversion.declare_millimeters(context.scene)
            objects = build_blockout(context, fitted, output_path.stem)
            conversion.write_model(output_path, record.notes, objects)
    record.scores = {fitted.metric: fitted.score}
    Path(job.staging_directory, job.program_filename).write_text(fitted.format_file(), "utf-8")
    conversion.record_outputs(job, record)
    return record
