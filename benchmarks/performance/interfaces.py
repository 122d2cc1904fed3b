"""CPU seconds and peak memory of each feature through each interface, child processes included.

Cold is a new process with its first model. Warm is its second model, which is the same one resized.
"""

import argparse
import contextlib
import shlex
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import psutil

from benchmarks.harness import PROGRIP_EXECUTABLE, print_table

# For each feature, the synthetic mesh type and the settings
FEATURES = {
    "loose": ("loose", {"find": "loose"}),
    "welded": ("welded", {}),
    "skin": ("fused", {}),
    "implicit": ("fused", {"geometry": "implicit"}),
    "baking": ("textured", {}),
}
INTERFACES = ["api", "operator", "command"]
POLL_INTERVAL_SECONDS = 0.02
POLLS_PER_MEMORY_SAMPLE = 20


def read_process_tree_usage(process: psutil.Process) -> Iterator[tuple[float, int]]:
    """Yield the CPU seconds and resident bytes of a process, then of each descendant."""
    for member in (process, *process.children(recursive=True)):
        with contextlib.suppress(psutil.NoSuchProcess):
            yield sum(member.cpu_times()[:4]), member.memory_info().rss


def monitor_command(command: list[str], marker_paths: list[Path]) -> tuple[list[float], int]:
    """Run a command. Return its CPU seconds at the creation of each marker file, and its peak resident bytes."""
    process = psutil.Popen(command, stdout=subprocess.DEVNULL)
    peak_bytes = 0
    poll_count = 0
    seconds: list[float] = []
    for _ in marker_paths:
        while sum(marker.exists() for marker in marker_paths) == len(seconds):
            if process.status() == psutil.STATUS_ZOMBIE and not all(marker.exists() for marker in marker_paths):
                sys.exit(f"{shlex.join(command)} ended early")
            poll_count += 1
            if poll_count % POLLS_PER_MEMORY_SAMPLE == 0:
                peak_bytes = max(peak_bytes, sum(size for _, size in read_process_tree_usage(process)))
            time.sleep(POLL_INTERVAL_SECONDS)
        seconds.append(sum(cpu_seconds for cpu_seconds, _ in read_process_tree_usage(process)))
    process.wait()
    return seconds, peak_bytes


def measure_command(command: list[str], feature: str, model_paths: list[Path], output_directory: Path) -> str:
    """Return the table cell for a command line interface."""
    options = [f"--{name}={value}" for name, value in FEATURES[feature][1].items()]
    marker_paths = [output_directory / f"{model_path.stem}.progrip" for model_path in model_paths]
    end_times, peak_bytes = monitor_command(
        [*command, "convert", *map(str, model_paths), f"--out={output_directory}", "--jobs=1", *options], marker_paths
    )
    return format_cell([0, *end_times], end_times, peak_bytes)


def measure_python_interface(interface: str, feature: str, model_paths: list[Path], output_directory: Path) -> str:
    """Return the table cell for the API or the operator, measured in a new process."""
    log_path = output_directory / "seconds"
    command = [sys.executable, "-m", "benchmarks.performance.interfaces", "--child", interface, feature, str(log_path)]
    peak_bytes = monitor_command([*command, *map(str, model_paths)], [log_path])[1]
    seconds = list(map(float, log_path.read_text().split()))
    return format_cell([0, *seconds[2::2]], seconds[1::2], peak_bytes)


def format_cell(start_times: list[float], end_times: list[float], peak_bytes: int) -> str:
    """Format the duration of each conversion, and the peak memory."""
    durations = (f"{end - start:.2f}" for start, end in zip(start_times, end_times, strict=False))
    return f"{' / '.join(durations)}, {peak_bytes / 1e9:.1f} GB"


def prepare_api_call(model_path: str, settings: dict[str, Any]) -> Callable[[], object]:
    """Load a model, and return a function that converts it with the array API."""
    import trimesh

    import progrip_core as core

    mesh = trimesh.load_mesh(model_path, process=False)
    return lambda: core.part_meshes(core.find_parts(mesh.vertices, mesh.faces, core.Settings(**settings)))


def prepare_operator_call(model_path: str, settings: dict[str, Any]) -> Callable[[], object]:
    """Import a model, and return a function that converts it with the operator."""
    import bpy

    import progrip_blender

    if not hasattr(bpy.types, "PROGRIP_OT_infer"):
        progrip_blender.register()
    bpy.ops.wm.read_homefile(use_empty=True, use_factory_startup=True)
    import_file = bpy.ops.wm.ply_import if model_path.endswith(".ply") else bpy.ops.import_scene.gltf
    import_file(filepath=model_path)
    operators: Any = bpy.ops
    return lambda: operators.progrip.infer(**settings)


def run_child(interface: str, feature: str, log_path: str, *model_paths: str) -> None:
    """Write the cumulative CPU seconds before and after each conversion to `log_path`."""

    def format_cpu_seconds() -> str:
        _, *children = read_process_tree_usage(psutil.Process())
        return str(time.process_time() + sum(cpu_seconds for cpu_seconds, _ in children))

    prepare_call = {"api": prepare_api_call, "operator": prepare_operator_call}[interface]
    seconds = []
    for model_path in model_paths:
        convert_model = prepare_call(model_path, FEATURES[feature][1])
        seconds.append(format_cpu_seconds())
        convert_model()
        seconds.append(format_cpu_seconds())
    Path(log_path).write_text(" ".join(seconds))


def main() -> None:
    """Run the benchmark and print its table."""
    from benchmarks.datasets import synthetic

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--triangles", type=int, nargs="+", default=[1000, 50_000])
    parser.add_argument("--features", nargs="+", choices=FEATURES, default=list(FEATURES))
    parser.add_argument("--interfaces", nargs="*", choices=INTERFACES, default=INTERFACES)
    parser.add_argument("--blender", help="also time this Blender, in which the extension is installed")
    parser.add_argument("--cold", action="store_true", help="omit the second model")
    arguments = parser.parse_args()
    commands = {"command": [PROGRIP_EXECUTABLE], "blender -c": [*shlex.split(arguments.blender or ""), "-c", "progrip"]}
    interfaces = arguments.interfaces + ["blender -c"] * bool(arguments.blender)

    def measure_case(interface: str, feature: str, triangle_count: int) -> str:
        if (interface, feature) == ("api", "baking"):
            return ""  # the array API has no texture input
        mesh_type = FEATURES[feature][0]
        scales = (1,) if arguments.cold else (1, 2)
        model_paths = [synthetic.get_cached_mesh_path(mesh_type, triangle_count, scale) for scale in scales]
        with tempfile.TemporaryDirectory(dir=model_paths[0].parent) as output_directory:
            if interface in commands:
                return measure_command(commands[interface], feature, model_paths, Path(output_directory))
            return measure_python_interface(interface, feature, model_paths, Path(output_directory))

    cases = [(feature, triangle_count) for feature in arguments.features for triangle_count in arguments.triangles]
    rows = ((*case, *(measure_case(interface, *case) for interface in interfaces)) for case in cases)
    print_table(["Cold / warm CPU seconds, peak", "Triangles", *interfaces], rows)


if __name__ == "__main__":
    if sys.argv[1:2] == ["--child"]:
        run_child(*sys.argv[2:])
    else:
        main()
