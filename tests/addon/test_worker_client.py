"""The life cycle of the worker process."""

import shutil
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest

from progrip_blender import worker_client
from progrip_blender.progress import map_generator, run_to_completion
from progrip_core.errors import ProgripError
from progrip_core.geometry.mesh import Mesh
from progrip_core.result import Source
from progrip_core.settings import Settings
from progrip_core.worker.tasks import Task

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("addon", "scene")]

TRIANGLE = Mesh.from_faces(np.eye(3), [[0, 1, 2]])


def run_task_blocking(worker, task, *arguments):
    return run_to_completion(map_generator(worker.run_task(task, arguments), lambda report: time.sleep(0.005)))


def test_run_task_after_error_reuses_the_worker_and_preserves_shared_references():
    worker = worker_client.get_or_start_worker("")
    with pytest.raises(ProgripError, match="tolerance"):
        run_task_blocking(worker, Task.INFER_PARTS, Source(TRIANGLE), Settings(tolerance=-1))
    result = run_task_blocking(worker, Task.INFER_PARTS, Source(TRIANGLE), Settings(find="loose"))
    assert result.built[0].part is result.program.parts[0]
    assert worker_client.get_or_start_worker("") is worker


def test_get_or_start_worker_after_cancellation_replaces_the_busy_worker():
    worker_client.stop()
    busy_worker = worker_client.get_or_start_worker("")
    steps = busy_worker.run_task(Task.INFER_PARTS, (Source(TRIANGLE), Settings()))
    next(steps)
    steps.close()
    distances = run_task_blocking(
        worker_client.get_or_start_worker(""), Task.COMPUTE_SURFACE_DISTANCES, TRIANGLE, np.eye(3)
    )
    assert distances.tolist() == [0, 0, 0]
    assert busy_worker.process.poll() is not None
    assert not busy_worker.scratch_directory.exists()


def test_get_or_start_worker_after_purge_of_scratch_directory_runs_tasks():
    shutil.rmtree(worker_client.get_or_start_worker("").scratch_directory)
    worker = worker_client.get_or_start_worker("")
    assert run_task_blocking(worker, Task.COMPUTE_SURFACE_DISTANCES, TRIANGLE, np.eye(3)).tolist() == [0, 0, 0]


def test_run_task_on_python_without_numpy_names_the_requirement(tmp_path):
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", tmp_path], check=True)
    with pytest.raises(ProgripError, match="have numpy"):
        run_task_blocking(
            worker_client.get_or_start_worker(str(tmp_path / "bin" / "python")),
            Task.RUN_DIAGNOSTICS,
            Settings(),
        )


def test_worker_with_killed_parent_exits_and_cleans_up():
    script = "from progrip_blender import worker_client as w\n"
    script += "print(w.get_or_start_worker('').scratch_directory, flush=True); input()"
    with subprocess.Popen([sys.executable, "-c", script], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as blender:
        scratch_directory = Path(blender.stdout.readline().decode().strip())
        blender.kill()
        assert blender.stdout.read() == b""  # EOF arrives only once the worker has closed the pipe too.
    assert not scratch_directory.exists()
