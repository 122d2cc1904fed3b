"""A pool of child processes that each convert one file at a time, so that a crash or a hang fails only that file."""

import contextlib
import json
import os
import shutil
import signal
import subprocess
import sys
import threading
import time

from ..worker_client import create_scratch_directory
from .job import ConversionJob, ConversionRecord
from .system_libraries import format_install_hint

REPLY_PREFIX = "progrip-reply "  # distinguishes the child's replies from Blender's startup output
SHUTDOWN_TIMEOUT_SECONDS = 5


class ConversionProcess:
    """The parent's handle of one child process."""

    def __init__(self, thread_count: int | None) -> None:
        """Start the child, with `thread_count` as its default for OMP_NUM_THREADS."""
        blender_path = "bpy" in sys.modules and sys.modules["bpy"].app.binary_path  # empty in the bpy wheel
        command = [blender_path, "-b", "-Y", "--python-expr"] if blender_path else [sys.executable, "-P", "-c"]
        # The parent owns this directory, because a child that crashes cannot remove it.
        self._scratch_directory = str(create_scratch_directory())
        script = (
            "import bpy, importlib; "
            f"importlib.import_module('{__package__}.child').serve_jobs({self._scratch_directory!a})"
        )
        environment = dict(os.environ) | dict.fromkeys(["TMPDIR", "TEMP", "TMP"], self._scratch_directory)
        if thread_count:
            environment.setdefault("OMP_NUM_THREADS", str(thread_count))
        self.process = subprocess.Popen(
            [*command, script],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            encoding="utf-8",
            errors="replace",
            bufsize=1,
            env=environment,
        )

    def convert(self, job: ConversionJob) -> ConversionRecord:
        """Run a job and wait for its record. A crash or a timeout closes the process and returns a failure record."""
        assert self.process.stdin and self.process.stdout
        with contextlib.suppress(OSError):  # a dead child is reported below
            print(job.to_json(), file=self.process.stdin)
        stage = "launch"
        last_log_line = ""
        start_time = time.monotonic()
        watchdog = threading.Timer(job.timeout_seconds, self.process.kill)
        watchdog.start()
        try:
            for line in self.process.stdout:
                if REPLY_PREFIX not in line:
                    last_log_line = line.strip() or last_log_line
                    continue
                reply = json.loads(line.partition(REPLY_PREFIX)[2])
                if "stage" not in reply:
                    return ConversionRecord(**reply)
                stage = reply["stage"]
        finally:
            watchdog.cancel()
        self.close()
        if time.monotonic() - start_time >= job.timeout_seconds:
            message = (
                f"Took longer than {job.timeout_seconds:g} s, in the {stage} stage. Raise --timeout to wait for it"
            )
        else:
            message = self._format_crash_message(stage, last_log_line)
        return job.create_failure_record(message)

    def close(self) -> None:
        """Close the child's standard input, which makes it exit, and remove its temporary files."""
        with contextlib.suppress(subprocess.TimeoutExpired):
            self.process.communicate(timeout=SHUTDOWN_TIMEOUT_SECONDS)
        self.process.kill()
        shutil.rmtree(self._scratch_directory, ignore_errors=True)

    def _format_crash_message(self, stage: str, last_log_line: str) -> str:
        if stage == "launch":
            return f"Blender did not start ({last_log_line}). {format_install_hint()}".strip()
        exit_code = self.process.returncode
        cause = signal.strsignal(-exit_code) if exit_code < 0 else f"exit code {exit_code}"
        hint = (stage == "preview" and format_install_hint()) or "The file may be damaged, or memory ran out"
        return f"Blender crashed in the {stage} stage ({cause}). {hint}"


# Threads share these without a lock, and use only atomic operations on them.
_idle_processes: list[ConversionProcess] = []
_busy_processes: set[ConversionProcess] = set()


def run_conversion_job(job: ConversionJob, thread_count: int | None = None) -> ConversionRecord:
    """Run a job in an idle child or a new one. Thread pools and Dask workers may call this concurrently."""
    child = _acquire_idle_process() or ConversionProcess(thread_count)
    _busy_processes.add(child)
    record = child.convert(job)
    _busy_processes.discard(child)
    _idle_processes.append(child)
    return record


def close_idle_processes() -> None:
    """Close every child that has no job."""
    while child := _acquire_idle_process():
        child.close()


def kill_busy_processes() -> None:
    """Kill every child that has a job, which makes that job fail."""
    for child in list(_busy_processes):
        child.process.kill()


def _acquire_idle_process() -> ConversionProcess | None:
    """Pop a live child, and close the dead ones on the way so that they fail no further job."""
    while True:
        try:
            child = _idle_processes.pop()
        except IndexError:
            return None
        if child.process.poll() is None:
            return child
        child.close()
