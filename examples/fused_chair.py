"""Write a chair as one fused mesh, like a scan: a single component in which no two legs have the same topology."""

import argparse
import math
from pathlib import Path
from typing import Any

import bpy
from mathutils import Euler, Vector

VOXEL_SIZE = 0.005  # meters


def add_rod(start: tuple[float, ...], end: tuple[float, ...], radius: float, end_radius: float) -> None:
    """Add a truncated cone between two points."""
    axis = Vector(end) - Vector(start)
    bpy.ops.mesh.primitive_cone_add(
        radius1=radius,
        radius2=end_radius,
        depth=axis.length,
        location=Vector(start) + axis / 2,
        rotation=axis.to_track_quat("Z", "Y").to_euler(),
    )


def add_board(center: tuple[float, ...], dimensions: tuple[float, ...]) -> None:
    """Add an axis-aligned box."""
    bpy.ops.mesh.primitive_cube_add(size=1, location=center, scale=dimensions)


def build_chair() -> None:
    """Add a seat, a top rail, four legs, two stretchers and five spindles as separate objects."""
    add_board((0, 0, 0.45), (0.46, 0.44, 0.04))
    add_board((0, 0.19, 0.88), (0.46, 0.045, 0.08))
    for x_sign in (-1, 1):
        for y_sign in (-1, 1):
            add_rod((0.21 * x_sign, 0.21 * y_sign, 0), (0.16 * x_sign, 0.16 * y_sign, 0.44), 0.016, 0.026)
        add_rod((0.187 * x_sign, -0.187, 0.2), (0.187 * x_sign, 0.187, 0.2), 0.011, 0.011)
    for x in (-0.18, -0.09, 0, 0.09, 0.18):
        add_rod((x, 0.19, 0.46), (x, 0.19, 0.85), 0.017, 0.012)


def fuse_by_voxel_remesh() -> None:
    """Join all objects and remesh them on a rotated grid, so that no two instances get the same faces."""
    bpy.ops.object.select_all(action="SELECT")
    bpy.ops.object.join()
    bpy.ops.object.transform_apply()
    chair: Any = bpy.context.object
    chair.name = "Chair"
    chair.rotation_euler = Euler((math.radians(17), math.radians(29), math.radians(41)))
    rotation = chair.rotation_euler.to_matrix()
    bpy.ops.object.transform_apply()
    chair.data.remesh_voxel_size = VOXEL_SIZE
    bpy.ops.object.voxel_remesh()
    chair.rotation_euler = rotation.inverted().to_euler()


def main() -> None:
    """Write the chair to the path on the command line."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("path", type=Path, help="the OBJ file to write")
    path = parser.parse_args().path
    path.parent.mkdir(parents=True, exist_ok=True)
    bpy.ops.wm.read_homefile(use_empty=True, use_factory_startup=True)
    build_chair()
    fuse_by_voxel_remesh()
    bpy.ops.wm.obj_export(filepath=str(path), export_materials=False, export_normals=False, export_uv=False)


if __name__ == "__main__":
    main()
