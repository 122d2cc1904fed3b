"""Exploded views of converted models, side by side, with one color for each linked part."""

import argparse
from pathlib import Path
from typing import Any

import bpy
import numpy as np

from progrip_blender.io import preview
from progrip_core.geometry.arrays import FloatArray
from progrip_core.geometry.transforms import transform_points

context: Any = bpy.context


def render_exploded_view(path: Path, spread: float, size: int) -> FloatArray:
    """Render a GLB as (size, size, 4), with each object's offset from the center scaled by 1 + `spread`."""
    bpy.ops.wm.read_homefile(use_empty=True, use_factory_startup=True)
    bpy.ops.import_scene.gltf(filepath=str(path))
    objects = [obj for obj in context.scene.objects if obj.type == "MESH"]
    # The importer makes a mesh for each material, also where the file stores the geometry once.
    meshes: dict[bytes, Any] = {}
    for obj in objects:
        positions = np.empty(3 * len(obj.data.vertices), np.float32)
        obj.data.attributes["position"].data.foreach_get("vector", positions)
        obj.data = meshes.setdefault(positions.tobytes(), obj.data)
    poses = [obj.matrix_world.copy() for obj in objects]
    center = preview.CameraView.from_objects(context, objects).bounding_points.mean(0)
    for obj, pose in zip(objects, poses, strict=True):
        box_center = transform_points(np.array(pose), np.array(obj.bound_box)).mean(0)
        pose.translation = np.array(pose.translation) + spread * (box_center - center)
        obj.parent = None
        obj.matrix_world = pose
    return preview.render_objects(objects, preview.CameraView.from_objects(context, objects), "parts", size)


def main() -> None:
    """Render the models, and write one PNG."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("results", type=Path, nargs="+", help="GLB files")
    parser.add_argument("--out", type=Path, required=True, help="a PNG file")
    parser.add_argument("--spread", type=float, default=0.15)
    parser.add_argument("--size", type=int, default=320)
    arguments = parser.parse_args()
    preview.save_side_by_side(
        [render_exploded_view(path, arguments.spread, arguments.size) for path in arguments.results],
        arguments.out.resolve(),
    )


if __name__ == "__main__":
    main()
