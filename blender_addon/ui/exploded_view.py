"""The exploded view: the active result's instances, drawn apart in place of the scene. It modifies no datablock."""

from typing import Any, NamedTuple

import bpy
import numpy as np
from mathutils import Matrix, Vector

from progrip_core.geometry.arrays import FloatArray
from progrip_core.geometry.transforms import transform_points

from ..bpy_utils.mesh_arrays import read_attribute_values
from . import mesh_batches, overlay, summary
from .highlight import apply_model_matrix, get_color_shader
from .part_colors import Rgb, assign_part_colors

DEFAULT_EXPLODE_AMOUNT = 0.6
BACKGROUND_COLOR = (0.045, 0.045, 0.045, 1.0)  # Linear, like the default theme's viewport.


class ExplodedInstance(NamedTuple):
    """One instance, with its displacement at an amount of 1."""

    mesh_data: Any  # Evaluated.
    world_matrix: FloatArray  # (4, 4)
    offset: FloatArray  # (3,) in world space
    color: Rgb


class ExplodedViewState:
    """The cached drawing."""

    batches: list[tuple[Any, Matrix, Vector, Rgb]] | None = None  # None until the next draw builds them.


def compute_exploded_instances(context: Any) -> list[ExplodedInstance]:
    """Return the visible instances of the active result, each moving away from the center of them all."""
    if not (result := summary.get_active_result(context)):
        return []
    colors = assign_part_colors([result])
    instances = list(overlay.iter_visible_instances(context, [result]))
    local_centers = {}
    for _, mesh_data, _ in instances:
        if mesh_data not in local_centers:
            positions = read_attribute_values(mesh_data.attributes["position"])
            local_centers[mesh_data] = (positions.min(0, keepdims=True) + positions.max(0, keepdims=True)) / 2
    centers = np.array([transform_points(matrix, local_centers[mesh_data])[0] for _, mesh_data, matrix in instances])
    offsets = centers - (centers.min(0) + centers.max(0)) / 2 if instances else []
    return [
        ExplodedInstance(mesh_data, matrix, offset, colors[name])
        for (name, mesh_data, matrix), offset in zip(instances, offsets, strict=True)
    ]


def draw_exploded_view() -> None:
    """Cover the viewport, and draw the instances. This is a POST_VIEW draw handler of the 3D viewport."""
    context: Any = bpy.context
    if not (amount := context.scene.progrip.explode) or context.mode != "OBJECT":
        return
    import gpu  # Usable only in a Blender with a window.

    shader = get_color_shader()
    if ExplodedViewState.batches is None:
        ExplodedViewState.batches = _create_batches(context, shader)
    if not ExplodedViewState.batches:
        return
    gpu.state.depth_mask_set(True)
    gpu.state.depth_test_set("LESS_EQUAL")
    framebuffer: Any = gpu.state.active_framebuffer_get()
    framebuffer.clear(color=BACKGROUND_COLOR, depth=1.0)
    for batch, world_matrix, offset, color in ExplodedViewState.batches:
        with apply_model_matrix(Matrix.Translation(amount * offset) @ world_matrix):
            shader.uniform_float("color", (*color, 1.0))
            batch.draw(shader)
    gpu.state.depth_test_set("NONE")
    gpu.state.depth_mask_set(False)


def _create_batches(context: Any, shader: Any) -> list[tuple[Any, Matrix, Vector, Rgb]]:
    return [
        (
            mesh_batches.get_batch(each.mesh_data, shader),
            Matrix(each.world_matrix.tolist()),
            Vector(each.offset.tolist()),
            each.color,
        )
        for each in compute_exploded_instances(context)
    ]
