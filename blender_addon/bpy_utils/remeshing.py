"""Blender's decimation and QuadriFlow, as functions from a mesh to a mesh."""

from collections.abc import Generator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from typing import Any

import bpy
import numpy as np

from progrip_core.errors import ProgripError
from progrip_core.geometry.mesh import Mesh

from .attribute_transfer import create_mesh_arrays
from .datablocks import DatablockTracker
from .mesh_arrays import read_mesh_arrays, write_mesh_arrays


@dataclass(frozen=True)
class RemeshingConfig:
    """Parameters of remeshing. Lengths are fractions of the mesh's longest side."""

    working_size: float = 100  # Both algorithms have absolute thresholds, so the mesh is scaled to this size.
    weld_distance: float = 1e-5  # Joins the vertices that importers split at UV seams and sharp edges.
    max_quadriflow_triangles: int = 30_000  # A denser mesh is decimated first, which is much faster.
    min_triangles_per_quad: int = 8  # But it keeps at least this many for each quad.
    max_attempt_count: int = 4  # Both algorithms only approach their target.
    retry_margin: float = 0.97


DEFAULT_REMESHING_CONFIG = RemeshingConfig()


def decimate_mesh(
    context: Any, mesh: Mesh, max_triangle_count: int, config: RemeshingConfig = DEFAULT_REMESHING_CONFIG
) -> Mesh:
    """Collapse edges until there are at most `max_triangle_count` triangles, or no edge can collapse."""
    with _create_working_object(context, mesh, config) as obj:
        _decimate_object(context, obj, max_triangle_count, config)
        return _read_working_mesh(obj, mesh, config)


def remesh_with_quads(
    context: Any, mesh: Mesh, max_face_count: int, config: RemeshingConfig = DEFAULT_REMESHING_CONFIG
) -> Mesh:
    """Return a mesh of at most `max_face_count` quads.

    Raises:
        ProgripError: The mesh is not manifold, or QuadriFlow finds no layout within the budget.
    """
    target_count = max_face_count
    max_triangle_count = max(config.max_quadriflow_triangles, config.min_triangles_per_quad * max_face_count)
    for seed in range(config.max_attempt_count):
        with _create_working_object(context, mesh, config) as obj:
            _decimate_object(context, obj, max_triangle_count, config)
            with context.temp_override(object=obj, active_object=obj), suppress(RuntimeError):  # Checked below.
                bpy.ops.object.quadriflow_remesh(target_faces=target_count, use_mesh_symmetry=False, seed=seed)
            quads = _read_working_mesh(obj, mesh, config)
        face_count = len(quads.face_sizes)
        if face_count and (quads.face_sizes == 4).all():
            if face_count <= max_face_count:
                return quads
            target_count = max(1, int(config.retry_margin * target_count * max_face_count / face_count))
    raise ProgripError(
        f"QuadriFlow found no mesh of {max_face_count:,} quads or fewer. It needs a manifold surface with consistent "
        "normals. Allow more faces, or turn off Quads"
    )


@contextmanager
def _create_working_object(context: Any, mesh: Mesh, config: RemeshingConfig) -> Generator[Any]:
    """Yield a temporary object with `mesh`, scaled, welded and triangulated."""
    tracker = DatablockTracker()
    try:
        data = tracker.track_datablock(bpy.data.meshes.new("ProGRIP remeshing"))
        vertices = (mesh.vertices - mesh.vertices.mean(0)) * (config.working_size / mesh.size)
        triangles = mesh.triangles[(mesh.triangles != mesh.triangles[:, [1, 2, 0]]).all(1)]
        write_mesh_arrays(data, create_mesh_arrays(Mesh.from_faces(vertices, triangles)))
        obj: Any = tracker.create_object(data.name, data)
        context.scene.collection.objects.link(obj)
        obj.modifiers.new("Weld", "WELD").merge_threshold = config.weld_distance * config.working_size
        _apply_modifiers(context, obj)
        yield obj
    finally:
        tracker.remove_datablocks()


def _decimate_object(context: Any, obj: Any, max_triangle_count: int, config: RemeshingConfig) -> None:
    for _ in range(config.max_attempt_count):
        if len(obj.data.polygons) <= max_triangle_count:
            return
        modifier = obj.modifiers.new("Decimate", "DECIMATE")
        modifier.ratio = max_triangle_count / len(obj.data.polygons)
        modifier.use_collapse_triangulate = True
        _apply_modifiers(context, obj)


def _apply_modifiers(context: Any, obj: Any) -> None:
    evaluated = read_mesh_arrays(obj.evaluated_get(context.evaluated_depsgraph_get()).data, []).mesh
    obj.modifiers.clear()
    obj.data.clear_geometry()
    write_mesh_arrays(obj.data, create_mesh_arrays(evaluated))


def _read_working_mesh(obj: Any, original: Mesh, config: RemeshingConfig) -> Mesh:
    """Return the object's faces in the coordinates of `original`."""
    mesh = read_mesh_arrays(obj.data, []).mesh
    mesh = mesh.select_faces(np.arange(len(mesh.face_sizes), dtype=np.int64))
    return replace(mesh, vertices=mesh.vertices * (original.size / config.working_size) + original.vertices.mean(0))
