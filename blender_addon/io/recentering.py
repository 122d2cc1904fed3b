"""Translation of a distant scene to the origin, since builders and exporters compute with float32 world matrices."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np

from progrip_core.geometry.arrays import FloatArray

from ..bpy_utils.mesh_arrays import AttributeLayer, read_attribute_values, write_attribute_layer
from ..bpy_utils.parenting import group_children_by_parent
from . import georeference
from .preflight.fbx import read_fbx_positions

_FLOAT32_DIGITS = 6


def recenter_scene(scene: Any, fbx_path: Path | None) -> float:
    """Move distant objects and vertices to the origin, and record the offset in the scene.

    Args:
        scene: The imported scene.
        fbx_path: The file that it was imported from, if that is an FBX file, which stores float64 coordinates.

    Returns:
        The largest distance by which float32 can have moved the location of a distant object.
    """
    objects = list(scene.objects)
    if any(obj.library for obj in objects):
        return 0.0
    children = group_children_by_parent()
    centers = _find_distant_meshes(objects, children)
    if not centers and not has_distant_objects(objects):
        return 0.0

    scene_objects = set(objects)
    queue: list[tuple[Any, int | None]] = [(obj, None) for obj in objects if not obj.parent]
    nodes = []
    offsets = []  # from each object's location to its mesh's center
    for index, (obj, parent_index) in enumerate(queue):
        basis = _snap_matrix(obj.matrix_basis)
        offsets.append(basis[:3, :3] @ centers.get(obj.data, np.zeros(3)))
        basis[:3, 3] += offsets[-1]
        is_static_group = not (obj.data or obj.instance_collection or obj.animation_data or obj.constraints)
        local_matrix = _get_parent_inverse(obj) @ basis
        nodes.append(georeference.TransformNode(parent_index, local_matrix, obj.type == "MESH", is_static_group))
        queue += [(child, index) for child in children.get(obj, []) if child in scene_objects]
    origin, shifts = georeference.compute_node_shifts(nodes)
    if not origin.any():
        return 0.0

    rounding_error = 0.0
    for index, (obj, _) in enumerate(queue):
        offset = offsets[index]
        if index in shifts:
            offset = offset + np.linalg.pinv(_get_parent_inverse(obj)[:3, :3]) @ shifts[index]
            world_location = np.array([obj.matrix_world.translation])
            rounding_error = max(rounding_error, georeference.compute_rounding_error(world_location))
        property_name = "delta_location" if obj.animation_data else "location"
        setattr(obj, property_name, (np.array(getattr(obj, property_name), np.float64) + offset).tolist())
    exact_arrays = read_fbx_positions(fbx_path) if fbx_path and centers else []
    exact_positions = {array.astype(np.float32).tobytes(): array for array in exact_arrays}
    for mesh, center in centers.items():
        rounded = read_attribute_values(mesh.attributes["position"])
        positions = exact_positions.get(rounded.tobytes(), rounded) - center
        write_attribute_layer(mesh, "position", AttributeLayer("POINT", "FLOAT_VECTOR", positions))
        mesh.update()
    georeference.add_scene_origin(scene, origin)
    return rounding_error


def has_distant_objects(objects: Iterable[Any]) -> bool:
    """Return whether any object is far enough from its parent for `recenter_scene` to consider moving it."""
    return any(obj.location.length >= georeference.DEFAULT_CONFIG.min_node_distance for obj in objects)


def _find_distant_meshes(objects: list[Any], children: dict[Any, list[Any]]) -> dict[Any, FloatArray]:
    """Return the (3,) center of each mesh whose vertices are distant and on whose origin nothing depends."""
    centers = {}
    for mesh in {obj.data for obj in objects if obj.type == "MESH"}:
        if mesh.vertices and mesh.vertices[0].co.length > georeference.DEFAULT_CONFIG.min_node_distance:
            centers[mesh] = georeference.select_origin(read_attribute_values(mesh.attributes["position"]))
    for obj in objects if centers else ():
        if obj.data in centers and (obj in children or obj.animation_data or obj.modifiers or obj.data.shape_keys):
            del centers[obj.data]
    return {mesh: center for mesh, center in centers.items() if center.any()}


def _snap_matrix(matrix: Any) -> FloatArray:
    """Return a float64 matrix without the rounding in an axis or unit conversion, which a distant point magnifies."""
    snapped = np.array(matrix, np.float64)
    linear = snapped[:3, :3]
    scale = float(f"{np.abs(linear).max():.{_FLOAT32_DIGITS}g}")
    if scale and np.allclose(linear / scale, np.round(linear / scale), rtol=0, atol=10**-_FLOAT32_DIGITS):
        snapped[:3, :3] = scale * np.round(linear / scale)
    return snapped


def _get_parent_inverse(obj: Any) -> FloatArray:
    return _snap_matrix(obj.matrix_parent_inverse) if obj.parent else np.eye(4)
