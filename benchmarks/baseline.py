"""Convert OBJ files to GLB with the baseline, blendertk's auto-instancer, and record its instancing time."""

import argparse
import json
import time
from pathlib import Path

import bpy

try:
    from blendertk.core_utils.auto_instancer._auto_instancer import AutoInstancer
except ImportError:
    raise SystemExit("Install the baseline: pip install --no-deps blendertk==0.21.2 pythontk==0.18.2") from None

# Split the joined model, link equal components, and leave the rest separate. These settings score best.
OPTIONS = {"separate_combined": True, "combine_assemblies": False, "combine_non_instanced": False, "verbose": False}
TOLERANCE = 0.001  # of the longest side, like ProGRIP's default


def main() -> None:
    """Write OUT/NAME.glb for each model, and OUT/seconds.json."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", type=Path, nargs="+")
    parser.add_argument("--out", type=Path, required=True)
    arguments = parser.parse_args()
    arguments.out.mkdir(parents=True, exist_ok=True)
    seconds = {}
    for model in arguments.models:
        bpy.ops.wm.read_homefile(use_empty=True, use_factory_startup=True)
        bpy.ops.wm.obj_import(filepath=str(model))
        (joined,) = bpy.data.objects
        start_time = time.perf_counter()
        AutoInstancer.run_once([joined], tolerance=TOLERANCE * max(joined.dimensions[:]), **OPTIONS)
        seconds[model.stem] = time.perf_counter() - start_time
        bpy.ops.export_scene.gltf(filepath=str(arguments.out / f"{model.stem}.glb"))
    (arguments.out / "seconds.json").write_text(json.dumps(seconds))


if __name__ == "__main__":
    main()
