"""The time for which each operator blocks Blender's main thread, in CPU seconds.

    python -m benchmarks.performance.ui_latency MESH.obj [--smooth] [--hover]

The worker's time is not counted. For a modal operator, this is the longest step. With --hover, it is
instead the time from a pointer event to the triangles of Pick Part's highlight, with the worker's.
"""

import sys
import time
from pathlib import Path
from typing import Any

import bpy
import numpy as np

import progrip_blender
from progrip_blender import worker_client
from progrip_blender.operators.base import ModalOperator
from progrip_blender.progress import map_generator, run_to_completion
from progrip_blender.ui import pick_session
from progrip_core.settings import Settings

OPERATOR_PROPERTIES: dict[str, dict[str, Any]] = {
    "colour": {"mode": "error"},
    "show_source": {},
    **{name: {} for name in ("make_unique", "revert", "set_master", "dissolve", "join", "restore_source")},
}


def measure_hover(event_count: int = 60) -> None:
    """Print the median and the 95th percentile of the time that a highlight takes, at points all over the mesh."""
    context: Any = bpy.context
    instances = [obj for obj in context.scene.objects if obj.type == "MESH"]
    run_to_completion(
        map_generator(pick_session.start_session(context, instances[0], Settings()), lambda _: time.sleep(0.01))
    )
    worker: Any = worker_client.active_worker

    def get_cpu_seconds() -> float:
        return time.thread_time() + int(Path(f"/proc/{worker.process.pid}/schedstat").read_text().split()[0]) / 1e9

    rng = np.random.default_rng(0)
    seconds = []
    for obj in (instances[index % len(instances)] for index in range(event_count)):
        face = obj.data.polygons[int(rng.integers(len(obj.data.polygons)))]
        center = obj.matrix_world @ face.center
        direction = -(obj.matrix_world.to_3x3() @ face.normal).normalized()
        ray = context.evaluated_depsgraph_get(), center - direction * max(obj.dimensions), direction
        context.scene.ray_cast(*ray)  # Blender builds an object's tree at the first ray that reaches it.
        start_time = get_cpu_seconds()
        _, location, _, _, hit_object, _ = context.scene.ray_cast(*ray)
        if hit_object and pick_session.covers_object(context, hit_object):
            pick_session.update_hover(context, (hit_object, np.array(location)), 0)
            seconds.append(get_cpu_seconds() - start_time)
    for label, quantile in (("median", 0.5), ("95%", 0.95)):
        print(f"| hover, {label} | {np.quantile(seconds, quantile):.3f} |", flush=True)


def main() -> None:
    """Run the benchmark and print its table."""
    operators: Any = bpy.ops
    operators.wm.read_homefile(use_empty=True, use_factory_startup=True)
    progrip_blender.register()
    operators.wm.obj_import(filepath=sys.argv[1])
    if "--smooth" in sys.argv[2:]:
        operators.object.shade_smooth()
    print(f"{sum(len(mesh.loop_triangles) for mesh in bpy.data.meshes):,} triangles")
    if "--hover" in sys.argv[2:]:
        measure_hover()
        return
    operators.progrip.infer()
    timestamps: list[float] = []
    ModalOperator.run_blocking = lambda self, context: run_to_completion(
        map_generator(self.run_steps(context), lambda step: timestamps.append(time.thread_time()))
    )
    for name, properties in OPERATOR_PROPERTIES.items():
        operators.ed.undo_push()
        timestamps[:] = [time.thread_time()]
        getattr(operators.progrip, name)("EXEC_DEFAULT", True, **properties)
        print(f"| {name} | {np.diff([*timestamps, time.thread_time()]).max():.3f} |", flush=True)
        if name != "colour":
            operators.ed.undo()


if __name__ == "__main__":
    main()
