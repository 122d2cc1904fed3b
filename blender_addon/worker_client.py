"""The client of the worker process: starts it, submits tasks and polls for their results without blocking."""

import atexit
import contextlib
import json
import os
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Generator
from pathlib import Path
from typing import Any

import progrip_core
from progrip_core.errors import ProgripError
from progrip_core.settings import Settings
from progrip_core.worker import serialization
from progrip_core.worker.tasks import Task

# Loads this add-on's own core by path, so that an external interpreter uses its own torch and no bundled wheel.
_BOOTSTRAP_SCRIPT = """
import importlib.util, pathlib, sys
spec = importlib.util.spec_from_file_location("progrip_core", sys.argv[1])
sys.modules["progrip_core"] = core = importlib.util.module_from_spec(spec)
spec.loader.exec_module(core)
importlib.import_module("progrip_core.worker.server").serve_jobs(pathlib.Path(sys.argv[2]))
"""


def create_scratch_directory() -> Path:
    """Create a private temporary directory, also if its parent was purged after `tempfile` cached the path."""
    Path(tempfile.gettempdir()).mkdir(mode=0o700, parents=True, exist_ok=True)
    return Path(tempfile.mkdtemp(prefix="progrip-"))


class WorkerClient:
    """A worker process that runs one task at a time.

    Commands go to its standard input. Each task's request, progress events and response are files in
    `scratch_directory`.
    """

    def __init__(self, python: str) -> None:
        """Start the process with the interpreter at the path `python`, or with Blender's own if that is empty."""
        self.python = python
        self.task_count = 0
        executable = python or sys.executable
        environment = {key: value for key, value in os.environ.items() if key not in ("PYTHONPATH", "PYTHONHOME")}
        if not python:  # A child process does not inherit the path to the extension's wheels.
            environment |= {"PYTHONPATH": os.pathsep.join(filter(None, sys.path)), "PYTHONNOUSERSITE": "1"}
        self.scratch_directory = create_scratch_directory()
        try:
            self.process = subprocess.Popen(
                [executable, "-P", "-c", _BOOTSTRAP_SCRIPT, progrip_core.__file__, str(self.scratch_directory)],
                stdin=subprocess.PIPE,
                bufsize=0,
                env=environment,
                creationflags=getattr(subprocess, "CREATE_NO_WINDOW", 0),
            )
        except OSError as error:
            self.scratch_directory.rmdir()
            raise ProgripError(
                f"Cannot start {executable} ({error.strerror}). Correct Python in ProGRIP's preferences"
            ) from None

    @property
    def is_ready(self) -> bool:
        """Whether the process is alive, has its scratch directory, and has finished its last task, even if canceled."""
        is_busy = (self.scratch_directory / f"{self.task_count}.call").exists()
        return self.process.poll() is None and self.scratch_directory.is_dir() and not is_busy

    def warm_up(self, settings: Settings) -> None:
        """Have the process load its libraries and weights, without waiting for it. The next task queues behind that."""
        call = Task.LOAD_LIBRARIES_AND_WEIGHTS, (settings,)
        serialization.write_message(call, self.scratch_directory / "warm_up.call")
        self._send_command("run warm_up")

    def run_task(self, task: Task, arguments: tuple[Any, ...]) -> Generator[tuple[str, float], None, Any]:
        """Submit `task`, and poll it once per iteration. Closing the generator cancels the task.

        Yields:
            The latest stage, and the completed fraction from 0 to 1.

        Returns:
            The task's return value.

        Raises:
            ProgripError: The task failed, or the process exited.
        """
        self.task_count += 1
        task_path = self.scratch_directory / str(self.task_count)
        serialization.write_message((task, arguments), task_path.with_suffix(".call"))
        task_path.with_suffix(".events").touch()
        self._send_command(f"run {self.task_count}")
        event: dict[str, Any] = {"stage": "Starting", "done": 0.0}
        partial_line = b""
        with task_path.with_suffix(".events").open("rb") as event_file:
            try:
                while "error" not in event:
                    yield event["stage"], event["done"]
                    has_exited = self.process.poll() is not None
                    *lines, partial_line = (partial_line + event_file.read()).split(b"\n")
                    if lines:
                        event = json.loads(lines[-1])
                    elif has_exited:
                        raise ProgripError(self._format_exit_message())
            except GeneratorExit:
                self._send_command("cancel")
                raise
        if event["error"]:
            raise ProgripError(event["error"])
        response = serialization.read_message(task_path.with_suffix(".answer"))
        task_path.with_suffix(".answer").unlink()
        return response

    def stop(self) -> None:
        """Kill the process, and delete its scratch directory."""
        self.process.kill()
        self.process.communicate()
        shutil.rmtree(self.scratch_directory, ignore_errors=True)

    def _send_command(self, command: str) -> None:
        assert self.process.stdin
        with contextlib.suppress(OSError):  # The next poll reports a dead process.
            self.process.stdin.write(f"{command}\n".encode())

    def _format_exit_message(self) -> str:
        if self.python and self.task_count == 1:
            hint = "The Python chosen in the preferences must be 3.11 or newer and have numpy"
        else:
            hint = "It may have run out of memory; try again"
        return f"The worker process stopped (code {self.process.returncode}). {hint}"


active_worker: WorkerClient | None = None


def get_or_start_worker(python: str) -> WorkerClient:
    """Return the active worker if it is ready and runs the interpreter `python`, or else start a new one."""
    global active_worker
    if active_worker is None or active_worker.python != python or not active_worker.is_ready:
        stop()
        active_worker = WorkerClient(python)
    return active_worker


@atexit.register
def stop() -> None:
    """Stop the active worker, if there is one."""
    global active_worker
    if active_worker is not None:
        active_worker.stop()
    active_worker = None
