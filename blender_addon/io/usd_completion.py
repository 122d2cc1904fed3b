"""Completion of an imported USD scene: the names of merged prims, and keyframes in place of transform caches."""

from itertools import pairwise
from pathlib import Path
from typing import Any

import bpy
import numpy as np

from ..bpy_utils.compat import get_action_fcurves

NAME_PROPERTY = "progrip_name"  # The name of an Xform that the importer may merge with its only child.
LINEAR_INTERPOLATION = 1  # The value of Keyframe.interpolation for "LINEAR".


def restore_merged_names(objects: list[Any]) -> None:
    """Give each object that has NAME_PROPERTY that name, instead of the name of the merged child prim."""
    names = {obj: obj.pop(NAME_PROPERTY) for obj in objects if NAME_PROPERTY in obj}
    for obj in names:  # The current name of one may be the final name of another.
        obj.name = f"ProGRIP {obj.session_uid}"
    for obj, name in names.items():
        obj.name = name


def bake_transform_caches(scene: Any, input_path: Path) -> None:
    """Replace Transform Cache constraints, which exporters ignore, by a keyframe at each frame of `scene`.

    The remaining caches are redirected from the temporary layer that was imported to `input_path`.
    """
    constraints = {
        obj: constraint
        for obj in scene.objects
        for constraint in obj.constraints
        if constraint.type == "TRANSFORM_CACHE"
    }
    frames = range(scene.frame_start, scene.frame_end + 1) if constraints else range(0)
    matrices: dict[Any, list[Any]] = {obj: [] for obj in constraints}
    for frame in frames:
        scene.frame_set(frame)
        for obj, samples in matrices.items():
            samples.append(obj.matrix_local.copy())
    for obj, constraint in constraints.items():
        obj.constraints.remove(constraint)
        _write_keyframes(obj, frames, matrices[obj])
    for cache_file in bpy.data.cache_files:
        cache_file.filepath = str(input_path.absolute())
    if constraints:
        scene.frame_set(scene.frame_start)


def _write_keyframes(obj: Any, frames: range, matrices: list[Any]) -> None:
    """Animate an object through one local matrix for each frame."""
    locations, rotations, scales = zip(*(matrix.decompose() for matrix in matrices), strict=True)
    for previous, rotation in pairwise(rotations):
        rotation.make_compatible(previous)
    channels = {"location": locations, "rotation_quaternion": rotations, "scale": scales}
    obj.rotation_mode = "QUATERNION"
    for data_path in channels:
        obj.keyframe_insert(data_path, frame=frames[0])
    for curve in get_action_fcurves(obj.animation_data):
        values = [value[curve.array_index] for value in channels[curve.data_path]]
        curve.keyframe_points.add(len(frames) - 1)
        curve.keyframe_points.foreach_set("co", np.column_stack([frames, values]).astype(np.float32).ravel())
        curve.keyframe_points.foreach_set("interpolation", [LINEAR_INTERPOLATION] * len(frames))
        curve.update()
