"""The worker process, which runs tasks for Blender and keeps its imports and caches between them.

Standard input carries two commands, `run N` and `cancel`. Job N reads its task from `N.call` in a private directory,
writes its result to `N.answer`, and appends progress to `N.events` as JSON lines. Unlike pipes, files can be polled on
every platform without a thread and without blocking. The process exits when standard input closes.
"""

import inspect
import json
import os
import pkgutil
import queue
import shutil
import threading
import traceback
from collections.abc import Callable
from pathlib import Path
from typing import TextIO

from progrip_core.errors import ProgripError, format_error
from progrip_core.worker import diagnostics, serialization
from progrip_core.worker.tasks import Task

CANCEL_TIMEOUT_SECONDS = 3.0  # If a canceled job does not report progress within this time, the process exits.


class _CanceledError(BaseException):
    """Unwinds a canceled job. It is not an Exception, so that no handler in the core catches it."""


def listen_to_parent(handle_command: Callable[[str], object], clean_up: Callable[[], object]) -> None:
    """Read a child process's commands from standard input in a background thread.

    Args:
        handle_command: Called with each line.
        clean_up: Called when the parent closes the pipe or dies. The process then exits, even during a job.
    """
    # On Windows, loading a DLL hangs while another thread reads descriptor 0, so the pipe moves to a new descriptor.
    commands = os.fdopen(os.dup(0))
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)

    def read_commands() -> None:
        for command in commands:
            handle_command(command)
        try:
            clean_up()
        finally:
            os._exit(0)

    threading.Thread(target=read_commands, daemon=True).start()


def serve_jobs(directory: Path) -> None:
    """Run jobs until standard input closes, and then delete `directory`, which holds their files."""
    job_ids: queue.Queue[str] = queue.Queue()
    cancel_event = threading.Event()
    latest_job_id = ""

    def exit_if_unfinished(job_id: str) -> None:
        if (directory / f"{job_id}.call").exists():
            os._exit(0)

    def handle_command(command: str) -> None:
        nonlocal latest_job_id
        if command.startswith("run"):
            latest_job_id = command.split()[1]
            cancel_event.clear()
            job_ids.put(latest_job_id)
        else:
            cancel_event.set()
            threading.Timer(CANCEL_TIMEOUT_SECONDS, exit_if_unfinished, [latest_job_id]).start()

    listen_to_parent(handle_command, lambda: shutil.rmtree(directory, ignore_errors=True))
    while True:
        job_path = directory / job_ids.get()
        with job_path.with_suffix(".events").open("a", buffering=1) as events:
            error_message = _run_job(job_path, events, cancel_event)
            job_path.with_suffix(".call").unlink(missing_ok=True)
            print(json.dumps({"error": error_message}), file=events)


def _run_job(job_path: Path, events: TextIO, cancel_event: threading.Event) -> str | None:
    """Run one job, and return its error message or None."""

    def report_progress(stage: str, fraction: float) -> None:
        if cancel_event.is_set():
            raise _CanceledError
        print(json.dumps({"stage": stage, "done": float(fraction)}), file=events)

    try:
        task, arguments = serialization.read_message(job_path.with_suffix(".call"))
        function = pkgutil.resolve_name(f"progrip_core.{Task(task)}")
        keywords = {"progress": report_progress} if "progress" in inspect.signature(function).parameters else {}
        serialization.write_message(function(*arguments, **keywords), job_path.with_suffix(".answer"))
    except _CanceledError:
        return "Canceled"
    except Exception as error:
        if diagnostics.is_windows_load_error(error):
            return f"A library does not load. {diagnostics.VISUAL_CPP_REMEDY} ({error})"
        if isinstance(error, ImportError):
            return f"The worker's Python lacks a library ({error}). Press Check Setup in ProGRIP's preferences"
        if not isinstance(error, ProgripError):
            traceback.print_exc()
        return format_error(error)
    return None
