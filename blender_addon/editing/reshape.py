"""Replacing a part's mesh while its instances keep their poses (the paper's shape editing application)."""

import math
from dataclasses import dataclass

import numpy as np
from bpy.types import Collection, Context, Mesh, Object

from progrip_core.errors import ProgripError
from progrip_core.geometry.arrays import FloatArray
from progrip_core.geometry.boxes import BOX_ROTATIONS
from progrip_core.geometry.transforms import make_affine, transform_points

from ..bpy_utils import transforms
from ..bpy_utils.accessors import get_mesh
from ..bpy_utils.mesh_arrays import read_mesh_arrays
from ..materials.material_slots import get_object_material_keys
from ..storage import queries
from . import objects
from .mesh_join import join_meshes, restore_corner_normals

EXTENT_EPSILON = 1e-30  # Prevents division by zero for a box that is a single point.


@dataclass(frozen=True)
class BoxFitConfig:
    """Parameters for fitting a replacement mesh to a part's bounding box."""

    min_relative_extent: float = 1e-4  # Fraction of the longest side; keeps the scale factors of flat meshes finite.
    # Weight of the current orientation against distortion: the proportions must fit clearly better to justify a
    # rotation.
    orientation_weight: float = 0.1


DEFAULT_CONFIG = BoxFitConfig()


def replace_part(
    context: Context,
    result: Collection,
    instance: Object,
    replacement: Object,
    keep_proportions: bool,
    config: BoxFitConfig = DEFAULT_CONFIG,
) -> None:
    """Give all instances of a part the evaluated mesh of another object, fitted to the part's bounding box.

    Args:
        context: Blender's context.
        result: The result that owns the part.
        instance: An instance of the part. Its orientation relative to `replacement` is kept where the boxes allow.
        replacement: Any mesh object. It is not modified.
        keep_proportions: Scale uniformly to fit inside the box, instead of filling it.
        config: Fitting parameters.
    """
    previous_mesh = get_mesh(instance)
    instances = queries.group_instances_by_mesh(result)[previous_mesh]
    objects.validate_rebuild(result, instances, allow_point_instances=True)
    geometries = objects.read_evaluated_geometry(context, [replacement])
    if not len(geometries[0].arrays.mesh.corners):
        raise ProgripError(f'"{replacement.name}" has no faces')

    _, frame = queries.get_part_index_and_frame(previous_mesh)
    part_vertices = transform_points(np.linalg.inv(frame), read_mesh_arrays(previous_mesh, []).mesh.vertices)
    part_center, part_extents = _compute_bounding_box(part_vertices, config)
    replacement_axes = _get_part_axes(replacement)
    world_vertices = np.concatenate(
        [transform_points(geometry.world_matrix, geometry.arrays.mesh.vertices) for geometry in geometries]
    )
    replacement_center, replacement_extents = _compute_bounding_box(world_vertices @ replacement_axes, config)

    current_rotation = _get_part_axes(instance).T @ replacement_axes
    rotation = _select_box_rotation(replacement_extents, part_extents, current_rotation, config)
    scale_factors = part_extents / (np.abs(rotation) @ replacement_extents)
    linear = (scale_factors.min() if keep_proportions else scale_factors[:, None]) * rotation
    world_to_part = make_affine(linear @ replacement_axes.T, part_center - linear @ replacement_center)
    mesh_data = join_meshes(context, geometries, frame @ world_to_part)
    restore_corner_normals(mesh_data)

    mesh_data.name = previous_mesh.name
    name = previous_mesh.name
    part_index = queries.register_part(result, mesh_data, frame)
    _assign_replacement_mesh(instance, instances, mesh_data)
    for obj in instances:
        objects.update_instance_record(obj, part=part_index, error=math.nan)
    mesh_data.name = name  # Available now that the previous mesh is discarded.


def _assign_replacement_mesh(active_instance: Object, instances: list[Object], mesh_data: Mesh) -> None:
    """Assign `mesh_data` to `instances`. If it has no materials, each instance keeps its first material."""
    if any(mesh_data.materials):
        for obj in instances:
            objects.assign_mesh(obj, mesh_data)
        return
    for obj in instances:
        first_material = get_object_material_keys(obj)[:1]
        objects.assign_mesh(obj, mesh_data, first_material * max(1, len(mesh_data.materials)))
    if mesh_data.materials:
        # Exporters share a mesh only if its materials are linked to the data, so link as many there as possible.
        mesh_data.materials[0] = active_instance.material_slots[0].material
        for obj in instances:
            objects.assign_mesh(obj, mesh_data, get_object_material_keys(obj))


def _compute_bounding_box(points: FloatArray, config: BoxFitConfig) -> tuple[FloatArray, FloatArray]:
    """Return the center (3,) and the positive side lengths (3,) of the axis-aligned box of `points` (N, 3)."""
    extents = np.ptp(points, axis=0)
    center = points.min(0) + extents / 2
    return center, extents.clip(config.min_relative_extent * extents.max() + EXTENT_EPSILON)


def _get_part_axes(obj: Object) -> FloatArray:
    """Return the world rotation (3, 3) of the part frame of `obj`, without shear, scale or reflection."""
    _, frame = queries.get_part_index_and_frame(get_mesh(obj))
    matrix = transforms.get_world_matrix(obj) @ frame
    if transforms.has_shear(matrix):
        matrix, _ = transforms.split_shear(matrix)
    _, rotation, _ = transforms.decompose_matrix(matrix)
    return np.array(rotation)


def _select_box_rotation(
    extents: FloatArray, target_extents: FloatArray, current_rotation: FloatArray, config: BoxFitConfig
) -> FloatArray:
    """Select the one of a box's 24 rotations (3, 3) that best trades distortion against leaving `current_rotation`."""
    distortion = np.log(target_extents / (np.abs(BOX_ROTATIONS) @ extents)).std(1)
    alignment = np.einsum("kij,ij->k", BOX_ROTATIONS, current_rotation)
    return BOX_ROTATIONS[(distortion - config.orientation_weight * alignment).argmin()]
