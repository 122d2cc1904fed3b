"""Incremental runs, crashes, full disks and clusters."""

import os
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from dataclasses import replace

import numpy as np
import psutil
import pytest
from PIL import Image

from progrip_blender import cli
from progrip_blender.batch import process_pool
from progrip_blender.batch.job import ConversionConfig, ConversionJob
from progrip_blender.batch.output_store import open_output_store
from progrip_blender.options import BuildOptions
from progrip_core.settings import Settings
from tests.fixtures import batch_samples as samples

COMMAND = [sys.executable, "-c", "import sys; from progrip_blender.cli import main; sys.exit(main())"]
MODEL_COUNT = 40


def get_modification_times(directory, pattern="*.blend"):
    return {path.name: path.stat().st_mtime_ns for path in directory.glob(pattern)}


def wait_until(condition):
    for _ in range(6000):
        if condition():
            return
        time.sleep(0.01)
    pytest.fail("The condition was still false after 60 s")


def write_models(directory):
    return samples.write_files(directory, {f"{index}.obj": samples.format_obj() for index in range(MODEL_COUNT)})


@pytest.mark.slow
def test_convert_second_run_converts_only_changes_and_keeps_edits(tmp_path, capsys):
    files = dict.fromkeys(["same.obj", "changed.obj", "lost.obj", "edited.obj", "both.obj"], samples.format_obj())
    files |= {"painted.obj": f"mtllib p.mtl\n{samples.format_obj()}", "p.mtl": "newmtl a\n"}
    input_directory = samples.write_files(tmp_path / "in", files)
    output_directory = tmp_path / "out"
    assert samples.run_convert_command(input_directory, output_directory) == 0

    samples.write_files(input_directory, {"p.mtl": "newmtl bb\n"})
    samples.write_files(input_directory, dict.fromkeys(["changed.obj", "both.obj"], samples.format_obj() + "#\n"))
    samples.write_files(output_directory, dict.fromkeys(["edited.blend", "both.blend"], "an artist's work"))
    (output_directory / "lost.progrip").unlink()
    times_before = get_modification_times(output_directory)
    assert samples.run_convert_command(input_directory, output_directory) == 0
    times_after = get_modification_times(output_directory)
    rewritten = {name for name in times_before if times_after[name] != times_before[name]}
    assert rewritten == {"changed.blend", "lost.blend", "both.blend", "painted.blend"}
    for name in ("both.kept1.blend", "edited.blend"):
        assert (output_directory / name).read_text() == "an artist's work"

    assert samples.run_convert_command(input_directory / "same.obj", output_directory, "--tolerance", "0.5") == 0
    assert capsys.readouterr().out.endswith("1 converted, 0 up to date, 0 failed\n")
    assert len(samples.read_report(output_directory)) == 6


@pytest.mark.slow
def test_convert_into_input_directory_skips_outputs_and_preserves_inputs(tmp_path):
    samples.write_files(tmp_path, {"chair.obj": samples.format_obj()})
    for _ in range(2):
        assert samples.run_convert_command(tmp_path, tmp_path, "--format", "glb") == 0
    assert list(samples.read_report(tmp_path)) == ["chair.glb"]
    input_path = (tmp_path / "chair.glb").rename(tmp_path / "input.glb")
    expected_bytes = input_path.read_bytes()
    assert samples.run_convert_command(input_path, tmp_path, "--format", "glb", "--force") == 1
    assert input_path.read_bytes() == expected_bytes
    assert "would overwrite the input" in samples.read_report(tmp_path)["input.glb"]["error"]


@pytest.mark.slow
def test_convert_after_kill_resumes_and_leaves_no_process(tmp_path):
    input_directory = write_models(tmp_path / "in")
    output_directory = tmp_path / "out"
    process = psutil.Popen([*COMMAND, *samples.build_convert_arguments(input_directory, output_directory)])
    wait_until(lambda: len(get_modification_times(output_directory, "*.progrip")) >= 4)
    children = process.children(recursive=True)
    process.kill()
    process.wait()
    wait_until(lambda: not any(child.is_running() and child.status() != "zombie" for child in children))
    completed_times = {
        name: modification_time
        for name, modification_time in get_modification_times(output_directory).items()
        if (output_directory / name).with_suffix(".progrip").exists()
    }
    assert samples.run_convert_command(input_directory, output_directory) == 0
    assert completed_times.items() <= get_modification_times(output_directory).items()
    assert len(list(output_directory.iterdir())) == 2 * MODEL_COUNT + 1


@pytest.mark.slow
def test_convert_child_crash_fails_one_file(tmp_path):
    output_directory = tmp_path / "out"
    scratch_directory = tmp_path / "scratch"
    scratch_directory.mkdir()
    arguments = samples.build_convert_arguments(write_models(tmp_path / "in"), output_directory)
    environment = os.environ | {"TMPDIR": str(scratch_directory)}
    process = psutil.Popen([*COMMAND, *arguments], stderr=subprocess.PIPE, env=environment)
    wait_until(lambda: get_modification_times(output_directory))
    os.kill(process.children()[0].pid, signal.SIGSEGV)
    stderr = process.communicate()[1].decode()
    assert process.returncode == 1
    assert "crashed in the" in stderr
    assert len(stderr.splitlines()) == 1
    assert len(get_modification_times(output_directory)) == MODEL_COUNT - 1
    assert not list(scratch_directory.iterdir())


@pytest.mark.slow
def test_convert_child_hang_fails_one_file(tmp_path, monkeypatch, capsys):
    convert = process_pool.ConversionProcess.convert

    def convert_or_hang(child, job):
        """Shorten only the suspended job's timeout, so that the result does not depend on the machine's speed."""
        assert job.timeout_seconds == 500
        if job.output_stem == "b":
            child.process.send_signal(signal.SIGSTOP)
            job = replace(job, timeout_seconds=0.1)
        return convert(child, job)

    scratch_directory = tmp_path / "scratch"
    monkeypatch.setattr(tempfile, "tempdir", str(scratch_directory))
    monkeypatch.setattr(process_pool.ConversionProcess, "convert", convert_or_hang)
    files = dict.fromkeys(["a.obj", "b.obj", "c.obj"], samples.format_obj())
    input_directory = samples.write_files(tmp_path / "in", files)
    assert samples.run_convert_command(input_directory, tmp_path / "out", "--timeout", "500") == 1
    stderr = capsys.readouterr().err
    assert "b.obj: Took longer than" in stderr
    assert len(stderr.splitlines()) == 1
    assert set(get_modification_times(tmp_path / "out")) == {"a.blend", "c.blend"}
    assert not list(scratch_directory.iterdir())


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="needs prlimit")
@pytest.mark.parametrize("output_format", ["blend", "glb", "usd"])
def test_convert_full_disk_leaves_no_partial_output(tmp_path, output_format):
    """A file size limit simulates a full disk. Only the large model's outputs exceed it."""
    noise = np.random.default_rng(0).bytes(3 * 700 * 700)
    Image.frombytes("RGB", (700, 700), noise).save(tmp_path / "noise.png")
    files = {"large.obj": f"mtllib a.mtl\nusemtl a\n{samples.format_obj()}", "a.mtl": "newmtl a\nmap_Kd noise.png\n"}
    samples.write_files(tmp_path, files | {"small.obj": samples.format_obj()})
    arguments = samples.build_convert_arguments(tmp_path, tmp_path / "out", "--format", output_format)
    process = subprocess.run(["prlimit", "--fsize=1000000", *COMMAND, *arguments], capture_output=True, text=True)
    assert (process.returncode, len(process.stderr.splitlines())) == (1, 1)
    assert "File too large" in process.stderr or "The disk may be full" in process.stderr
    filenames = {path.name for path in (tmp_path / "out").iterdir()}
    assert filenames == {f"small.{output_format}", "small.progrip", "report.json"}


@pytest.mark.slow
def test_convert_other_input_with_same_name_keeps_both_results(tmp_path, capsys):
    samples.write_files(tmp_path, {"old/a.obj": samples.format_obj(), "new/a.obj": samples.format_obj() + "#\n"})
    for directory in ("old", "new", "new", "old"):
        assert samples.run_convert_command(tmp_path / directory / "a.obj", tmp_path / "out") == 0
    inputs = {name: entry["input"] for name, entry in samples.read_report(tmp_path / "out").items()}
    assert inputs == {"a.blend": str(tmp_path / "old/a.obj"), "a_2.blend": str(tmp_path / "new/a.obj")}
    assert capsys.readouterr().out.count("0 converted, 1 up to date") == 2


@pytest.mark.slow
def test_run_conversion_job_retry_after_purge_of_temporary_directory_succeeds(tmp_path, monkeypatch):
    samples.write_files(tmp_path, {"a.obj": samples.format_obj()})
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "temporary"))
    config = ConversionConfig(Settings(find="loose"), BuildOptions(), "blend", preview=False)
    job = ConversionJob(str(tmp_path / "a.obj"), "a", str(tmp_path / "staging"), config, timeout_seconds=300)
    try:
        assert process_pool.run_conversion_job(job).error is None
        shutil.rmtree(tmp_path / "temporary")
        samples.write_files(tmp_path, {"staging/partial": ""})
        record = process_pool.run_conversion_job(job)
    finally:
        process_pool.close_idle_processes()
    assert (record.error, sorted(record.written)) == (None, ["a.blend", "a.progrip"])


@pytest.mark.slow
def test_convert_on_dask_cluster_with_unusable_worker_reports_every_file(tmp_path, capsys):
    import distributed

    files = {"a.obj": samples.format_obj(), "sub/b.stl": samples.format_stl(), "c.ply": ""}
    input_directory = samples.write_files(tmp_path / "in", files)
    output_directory = tmp_path / "out"
    with distributed.LocalCluster(n_workers=2, threads_per_worker=1, dashboard_address=None) as cluster:
        with cluster.get_client() as client:
            unusable_worker = min(client.nthreads())
            client.run(exec, "import sys; sys.modules['progrip_blender'] = None", workers=[unusable_worker])
        options = ["--scheduler", cluster.scheduler_address]
        assert samples.run_convert_command(input_directory, output_directory, *options) == 1
    instance_counts = {name: entry["copies"] for name, entry in samples.read_report(output_directory).items()}
    assert instance_counts == {"a.blend": 3, "sub/b.blend": 3, "c.blend": 0}
    assert f"{unusable_worker} is not used" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("input_name", "output_name", "options", "expected_error"),
    [
        ("a.obj", "locked", [], "Another progrip"),
        ("a.obj", "a.obj/out", [], "Cannot write in"),
        ("a.obj", "newer", [], "newer ProGRIP"),
        ("*.fbx", "out", [], "no model in"),
        ("a.obj", "out", ["--weights", "missing"], "weights"),
        ("a.obj", "out", ["--tolerance", "nan"], "--tolerance"),
    ],
)
def test_convert_invalid_command_exits_with_code_2(tmp_path, capsys, input_name, output_name, options, expected_error):
    samples.write_files(tmp_path, {"a.obj": samples.format_obj(), "newer/report.json": '{"version": 2}'})
    with open_output_store(tmp_path / "locked"):
        assert cli.main(samples.build_convert_arguments(tmp_path / input_name, tmp_path / output_name, *options)) == 2
    assert expected_error in capsys.readouterr().err.splitlines()[-1]


@pytest.mark.slow
def test_help_does_not_import_bpy_torch_or_scipy():
    script = "from progrip_blender.cli import main; main(['--help']); import sys; print(*sys.modules)"
    tokens = subprocess.check_output([sys.executable, "-c", script], text=True).split()
    assert "convert" in tokens
    assert not {"bpy", "torch", "scipy"} & set(tokens)
