"""Viewport overlays that color instances by part or by error. They are GPU drawing only, and modify no datablock."""

import hashlib
from collections.abc import Iterator
from typing import Any, ClassVar

import bpy
import numpy as np
from bpy.types import Collection, Context, Object
from mathutils import Matrix

from progrip_core.errors import ProgripError
from progrip_core.geometry.arrays import FloatArray
from progrip_core.geometry.mesh import Mesh
from progrip_core.geometry.transforms import transform_points
from progrip_core.worker.tasks import Task

from ..bpy_utils.mesh_arrays import read_attribute_values
from ..editing import objects
from ..progress import ProgressGenerator, call_worker
from ..storage import queries, schema
from . import mesh_batches
from .highlight import apply_model_matrix, draw_over_surfaces, get_color_shader
from .part_colors import assign_part_colors

Rgba = tuple[float, float, float, float]

OPACITY = 0.7  # The viewport's shading shows through.
# RGB stops, from zero error to `OverlayState.error_scale`.
ERROR_COLOR_RAMP = np.array([(0.02, 0.1, 0.7), (0.0, 0.6, 0.5), (0.9, 0.8, 0.0), (0.9, 0.02, 0.0)])
MIN_ERROR_SCALE = 1e-4  # Relative to the source's size, so that rounding noise is not drawn red.

# The label and the tooltip of each overlay mode.
COLOR_MODES = {
    "none": ("Plain", "Show the materials as they are"),
    "parts": ("Parts", "One color for each part: vivid if it is linked, and pale if it is not"),
    "error": ("Error", "How far each vertex lies from the source: blue for not at all, red for the most"),
}


class OverlayState:
    """The overlay's mode and cached data."""

    mode = "none"  # A key of `COLOR_MODES`.
    error_scale = 0.0  # The distance that is drawn red, in world units.
    vertex_errors: ClassVar[dict[bytes, FloatArray]] = {}  # (V,) distances, by the hash of an instance's vertices.
    gpu_batches: list[tuple[Any, Matrix, Rgba | None]] | None = None  # None until the next draw builds them.


def set_mode(mode: str) -> None:
    """Switch to `mode`, a key of `COLOR_MODES`, and discard the cached data."""
    OverlayState.mode = mode
    OverlayState.vertex_errors = {}
    OverlayState.gpu_batches = None


def measure_vertex_errors(context: Context, result: Collection) -> ProgressGenerator[float]:
    """Measure the distance from each visible vertex of `result` to its source, and switch to the error overlay.

    Returns:
        The maximum distance, in world units.

    Raises:
        ProgripError: The result has no source faces or no visible instance.
    """
    if not (sources := schema.get_source_objects(result)):
        raise ProgripError(f'"{result.name}" has no source in this file to compare with')
    source_mesh = _read_world_mesh(context, sources)
    instance_vertices = [
        _read_world_vertices(mesh_data, world_matrix)
        for _, mesh_data, world_matrix in iter_visible_instances(context, [result])
    ]
    if not instance_vertices:
        raise ProgripError(f'No part of "{result.name}" is visible')
    distances = yield from call_worker(
        "Measuring", Task.COMPUTE_SURFACE_DISTANCES, source_mesh, np.concatenate(instance_vertices)
    )

    split_indices = np.cumsum([len(vertices) for vertices in instance_vertices[:-1]], dtype=np.int64)
    instance_keys = map(_hash_vertices, instance_vertices)
    max_distance = float(distances.max())
    set_mode("error")
    OverlayState.vertex_errors = dict(zip(instance_keys, np.split(distances, split_indices), strict=True))
    OverlayState.error_scale = max(max_distance, MIN_ERROR_SCALE * source_mesh.size)
    return max_distance


def iter_colored_meshes(context: Any) -> Iterator[tuple[Any, FloatArray, Rgba | FloatArray]]:
    """Iterate over the visible instances. The error mode skips those that changed after they were measured.

    Yields:
        The evaluated mesh, its world matrix (4, 4), and a uniform color or float32 vertex colors (V, 4).
    """
    results = schema.find_results(context.scene)
    part_colors = assign_part_colors(results)
    for part_name, mesh_data, world_matrix in iter_visible_instances(context, results):
        if OverlayState.mode == "parts":
            yield mesh_data, world_matrix, (*part_colors[part_name], OPACITY)
            continue
        instance_key = _hash_vertices(_read_world_vertices(mesh_data, world_matrix))
        if (errors := OverlayState.vertex_errors.get(instance_key)) is not None:
            yield mesh_data, world_matrix, _map_errors_to_colors(errors)


def draw_overlay() -> None:
    """Draw the overlay. This is the 3D viewport's POST_VIEW draw handler."""
    context: Any = bpy.context
    if OverlayState.mode == "none" or context.mode != "OBJECT" or not context.space_data.overlay.show_overlays:
        return
    import gpu  # Usable only in a Blender with a window.

    shader = get_color_shader() if OverlayState.mode == "parts" else gpu.shader.from_builtin("SMOOTH_COLOR")
    if OverlayState.gpu_batches is None:
        OverlayState.gpu_batches = list(_iter_gpu_batches(context, shader))
    with draw_over_surfaces(context):
        for batch, world_matrix, uniform_color in OverlayState.gpu_batches:
            with apply_model_matrix(world_matrix):
                if uniform_color:
                    shader.uniform_float("color", uniform_color)
                batch.draw(shader)


def _iter_gpu_batches(context: Context, shader: Any) -> Iterator[tuple[Any, Matrix, Rgba | None]]:
    """Yield each instance's batch, world matrix and uniform color. Uniformly colored instances share batches."""
    for mesh_data, world_matrix, color in iter_colored_meshes(context):
        if isinstance(color, tuple):
            yield mesh_batches.get_batch(mesh_data, shader), Matrix(world_matrix.tolist()), color
        else:
            yield mesh_batches.create_batch(mesh_data, shader, color=color), Matrix(world_matrix.tolist()), None


def iter_visible_instances(context: Any, results: list[Collection]) -> Iterator[tuple[str, Any, FloatArray]]:
    """Yield the part name, evaluated mesh and world matrix (4, 4) of each visible object or point instance."""
    part_names = {
        obj: mesh_data.name
        for group_by_mesh in (queries.group_instances_by_mesh, queries.group_instancers_by_mesh)
        for result in results
        for mesh_data, part_objects in group_by_mesh(result).items()
        for obj in part_objects
    }
    for instance in context.evaluated_depsgraph_get().object_instances:
        evaluated = instance.object
        owner = (instance.parent if instance.is_instance else evaluated).original
        if owner in part_names and evaluated.type == "MESH" and owner.visible_get() and len(evaluated.data.polygons):
            yield part_names[owner], evaluated.data, np.array(instance.matrix_world, np.float64)


def _map_errors_to_colors(errors: FloatArray) -> FloatArray:
    """Map distances (V,) to RGBA (V, 4). The stops are spaced quadratically, so an outlier hides no small error."""
    stops = np.linspace(0, 1, len(ERROR_COLOR_RAMP)) ** 2 * OverlayState.error_scale
    rgb_channels = [np.interp(errors, stops, channel) for channel in ERROR_COLOR_RAMP.T]
    return np.stack([*rgb_channels, np.full(len(errors), OPACITY)], axis=1, dtype=np.float32)


def _read_world_mesh(context: Context, sources: list[Object]) -> Mesh:
    """Concatenate the evaluated triangles of `sources` in world space."""
    vertices = []
    triangles = []
    vertex_offset = 0
    for arrays, _, world_matrix in objects.read_evaluated_geometry(context, sources):
        vertices.append(transform_points(world_matrix, arrays.mesh.vertices))
        triangles.append(arrays.mesh.triangles + vertex_offset)
        vertex_offset += len(arrays.mesh.vertices)
    if not any(map(len, triangles)):
        raise ProgripError(f'The source "{sources[0].name}" has no faces to compare with')
    return Mesh.from_faces(np.concatenate(vertices), np.concatenate(triangles))


def _read_world_vertices(mesh_data: Any, world_matrix: FloatArray) -> FloatArray:
    return transform_points(world_matrix, read_attribute_values(mesh_data.attributes["position"]))


def _hash_vertices(vertices: FloatArray) -> bytes:
    return hashlib.sha1(vertices.data).digest()
