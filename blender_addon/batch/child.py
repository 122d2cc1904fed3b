"""The child process that runs Blender: it reads one job per line, and replies with stage names and a record."""

import contextlib
import json
import os
import queue
import shutil
import signal
from dataclasses import asdict
from pathlib import Path
from typing import Any

import bpy

from progrip_core.errors import format_error
from progrip_core.languages.registry import DEFAULT_LANGUAGE
from progrip_core.worker.server import listen_to_parent

from .. import worker_client
from ..io.importers import redirect_process_output
from .conversion import convert_file
from .job import ConversionJob
from .language_conversion import convert_to_language
from .process_pool import REPLY_PREFIX


def serve_jobs(scratch_directory: str) -> None:
    """Convert files until standard input closes, then remove `scratch_directory` and exit."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent handles Ctrl-C
    job_lines: queue.Queue[str] = queue.Queue()
    reply_pipe = os.fdopen(os.dup(1), "w", buffering=1)

    def send_reply(message: dict[str, Any]) -> None:
        with contextlib.suppress(OSError):  # the parent has exited, which the listener detects too
            print(REPLY_PREFIX + json.dumps(message), file=reply_pipe)

    def clean_up() -> None:
        worker_client.stop()
        shutil.rmtree(scratch_directory, ignore_errors=True)

    listen_to_parent(job_lines.put, clean_up)
    while True:
        job = ConversionJob.from_json(job_lines.get())
        try:
            _prepare_directories(job, scratch_directory)
            with redirect_process_output() as log_file:
                convert = convert_file if job.config.language == DEFAULT_LANGUAGE else convert_to_language
                record = convert(job, log_file, lambda stage: send_reply({"stage": stage}))
        except Exception as error:
            record = job.create_failure_record(format_error(error))
        send_reply(asdict(record))


def _prepare_directories(job: ConversionJob, scratch_directory: str) -> None:
    """Remove the output of an earlier attempt at `job`, and recreate temporary directories that were purged."""
    shutil.rmtree(job.staging_directory, ignore_errors=True)
    for directory in (scratch_directory, bpy.app.tempdir):
        Path(directory).mkdir(mode=0o700, parents=True, exist_ok=True)
