"""The mesh datablocks of a part, and the materials and overrides that each instance adds to them."""

from collections.abc import Generator
from dataclasses import dataclass, replace
from typing import NamedTuple

import bpy
import numpy as np
from bpy.types import NodeTree

from progrip_core.errors import ProgripError
from progrip_core.geometry.arrays import FloatArray, IntArray
from progrip_core.geometry.transforms import make_affine
from progrip_core.result import Atlas, UVLayout

from ..bpy_utils import transforms
from ..bpy_utils.attribute_transfer import (
    create_mesh_arrays,
    is_at_source_corner,
    transfer_attributes,
    transform_mesh_arrays,
)
from ..bpy_utils.datablocks import DatablockKey, DatablockTracker
from ..bpy_utils.mesh_arrays import MeshArrays, write_corner_normals, write_mesh_arrays
from ..materials.material_slots import MaterialKeys, get_material, index_face_materials, split_material_slots
from ..materials.texture_coordinates import MaterialRemapper
from ..materials.textures import find_bakeable_textures, reads_uv_map
from ..options import BuildOptions
from .baking import TextureBaker
from .caps import add_cap_attributes
from .config import DEFAULT_INSTANCING_CONFIG, InstancingConfig
from .instances import LocalInstance, PlacedInstance, ScenePart
from .normals import orient_normals
from .override_nodes import NORMAL_OVERRIDE_NAME, AttributeOverride, store_override
from .variants import CorrespondenceType, MeshVariant, MeshVariantSet

SHARP_EDGE_ANGLE = np.radians(35)  # Edges of an implicit part with a larger dihedral angle are shaded sharp.


@dataclass(frozen=True, eq=False)
class PreparedInstance:
    """An instance with everything needed to create its object."""

    instance: PlacedInstance
    mesh_data: bpy.types.Mesh
    part_to_mesh: FloatArray  # (4, 4)
    pose: FloatArray  # (4, 4) from `mesh_data` to the local coordinates of the source mesh.
    materials: MaterialKeys
    override_index: int = 0
    override_node_group: NodeTree | None = None


class _MeshUser(NamedTuple):
    instance: PlacedInstance
    override_index: int
    atlas: Atlas | None  # The representative of its images.


def build_part_meshes(
    part: ScenePart,
    name: str,
    options: BuildOptions,
    tracker: DatablockTracker,
    remapper: MaterialRemapper | None = None,
    baker: TextureBaker | None = None,
    config: InstancingConfig = DEFAULT_INSTANCING_CONFIG,
) -> Generator[None, None, list[PreparedInstance]]:
    """Create the meshes of a part, usually one, yielding after each local instance.

    Args:
        part: The part and its instances.
        name: Name of the mesh datablocks.
        options: Handling of differing attributes and of mirrored instances.
        tracker: Receives the new datablocks.
        remapper: Replaces materials that read Generated or Object coordinates.
        baker: Supplies the materials of instances with an atlas; its images must already be baked.
        config: Instancing thresholds.

    Returns:
        One entry for each placement of each local instance.
    """
    # Repair the topology first, so that the layers of each instance match the final mesh.
    template = split_repeated_vertices(create_mesh_arrays(part.mesh))
    frame = _select_mesh_frame(part, config)
    first_type = _classify_correspondence(part.local_instances[0], config)
    variant_set = MeshVariantSet(options.uvs, config)
    layout = part.atlases[0].layout if baker and part.atlases else None
    # By variant index, whether the mesh is mirrored, and the images if each set of them gets its own mesh.
    mesh_users: dict[tuple[int, bool, Atlas | None], list[_MeshUser]] = {}
    for local_instance in part.local_instances:
        arrays = _sample_instance_attributes(part, local_instance, template, config)
        if layout:
            arrays = _apply_uv_layout(arrays, layout, local_instance)
        correspondence_type = max(_classify_correspondence(local_instance, config), first_type)
        variant_index, override_index = variant_set.add_instance(arrays, correspondence_type)
        atlas = baker.get_representative(local_instance.atlas) if baker and local_instance.atlas else None
        for placement in local_instance.source_mesh.placements:
            instance = PlacedInstance(local_instance, placement)
            is_mirrored = options.flip_mirrored and (
                transforms.is_reflection(instance.world_matrix) != transforms.is_reflection(frame)
            )
            mesh_key = (variant_index, is_mirrored, atlas if options.uvs == "separate" else None)
            mesh_users.setdefault(mesh_key, []).append(_MeshUser(instance, override_index, atlas))
        yield

    prepared = []
    for (variant_index, is_mirrored, _), users in mesh_users.items():
        part_to_mesh = transforms.MIRROR_X @ frame if is_mirrored else frame
        arrays, overrides = _transform_variant(variant_set.variants[variant_index], part_to_mesh)
        slots, materials = _assign_materials(arrays, users, remapper, baker if layout else None, config)
        mesh_name = f"{name} mirrored" if is_mirrored else name
        arrays = replace(arrays, face_material_indices=slots)
        data = tracker.track_datablock(create_mesh(mesh_name, arrays, materials[0], config))
        if part.is_implicit:
            data.set_sharp_from_angle(angle=SHARP_EDGE_ANGLE)
        override_indices = sorted({user.override_index for user in users} - {0})
        node_groups = {index: store_override(data, index, overrides[index], tracker) for index in override_indices}
        mesh_to_part = np.linalg.inv(part_to_mesh)
        for (instance, override_index, _), user_materials in zip(users, materials, strict=True):
            pose = instance.local_instance.pose @ mesh_to_part
            node_group = node_groups.get(override_index)
            prepared.append(
                PreparedInstance(instance, data, part_to_mesh, pose, user_materials, override_index, node_group)
            )
    return prepared


def create_mesh(
    name: str, arrays: MeshArrays, materials: MaterialKeys, config: InstancingConfig = DEFAULT_INSTANCING_CONFIG
) -> bpy.types.Mesh:
    """Create a mesh datablock. Blender crashes on invalid topology, so it is validated and repaired first."""
    _validate_mesh_arrays(name, arrays)
    arrays = split_repeated_vertices(arrays)
    slot_materials = list(map(get_material, materials))
    data = bpy.data.meshes.new(name)
    if slot_materials != [None]:
        for material in slot_materials:
            data.materials.append(material)
    write_mesh_arrays(data, arrays)
    if arrays.normals is not None:
        max_outlier_fraction = config.max_unstable_normal_fraction if arrays.has_automatic_normals else 0
        write_corner_normals(data, arrays.normals, max_outlier_fraction)
    return data


def split_repeated_vertices(arrays: MeshArrays) -> MeshArrays:
    """Duplicate each vertex that a face uses again, and drop self-loop edges. Face and corner indices are unchanged."""
    mesh = arrays.mesh
    repeated = mesh.repeated_corners
    is_self_loop = arrays.edges[:, 0] == arrays.edges[:, 1]
    if not (len(repeated) or is_self_loop.any()):
        return arrays
    source_vertices = np.append(np.arange(len(mesh.vertices)), mesh.corners[repeated])
    corners = mesh.corners.copy()
    corners[repeated] = np.arange(len(mesh.vertices), len(source_vertices))
    split = create_mesh_arrays(replace(mesh, vertices=mesh.vertices[source_vertices], corners=corners))

    source_edges = np.empty(len(split.edges), np.int64)
    source_edges[split.corner_edges] = arrays.corner_edges
    loose_edges = np.flatnonzero(arrays.is_loose_edge & ~is_self_loop)
    edges = np.concatenate([split.edges, arrays.edges[loose_edges]])
    source_rows = {"POINT": source_vertices, "EDGE": np.append(source_edges, loose_edges)}
    layers = {
        name: layer.select_rows(source_rows[layer.domain]) if layer.domain in source_rows else layer
        for name, layer in arrays.layers.items()
    }
    return replace(arrays, mesh=split.mesh, edges=edges, corner_edges=split.corner_edges, layers=layers)


def _validate_mesh_arrays(name: str, arrays: MeshArrays) -> None:
    """Raise ProgripError for the defects that have no repair."""
    mesh = arrays.mesh
    vertex_count = len(mesh.vertices)
    corner_count = len(mesh.corners)
    if not np.abs(mesh.vertices).max(initial=0) <= np.finfo(np.float32).max:
        raise ProgripError(f'Mesh "{name}" has vertex coordinates that are not finite in single precision')
    if (mesh.face_sizes < 3).any() or not mesh.face_sizes.sum() == corner_count == len(arrays.corner_edges):
        raise ProgripError(f'Mesh "{name}" has face sizes that are under 3 or do not sum to {corner_count} corners')
    for field, indices, count in (
        ("corners", mesh.corners, vertex_count),
        ("edges", arrays.edges, vertex_count),
        ("corner_edges", arrays.corner_edges, len(arrays.edges)),
    ):
        if indices.size and not 0 <= indices.min() <= indices.max() < count:
            raise ProgripError(f'Mesh "{name}" has an index in {field} outside the range 0 to {count - 1}')


def _sample_instance_attributes(
    part: ScenePart, instance: LocalInstance, template: MeshArrays, config: InstancingConfig
) -> MeshArrays:
    """Return the part's mesh with the attributes that the source has at this instance."""
    if not (correspondence := instance.correspondence):
        return template
    source = instance.source_mesh.arrays
    arrays = transfer_attributes(source, correspondence, template, instance.pose, transfer_shading=not part.is_implicit)
    if arrays.normals is not None:
        arrays = replace(arrays, normals=orient_normals(instance, template, arrays.normals))
    return add_cap_attributes(arrays, part.cap_face_count, config) if part.cap_face_count else arrays


def _apply_uv_layout(arrays: MeshArrays, layout: UVLayout, instance: LocalInstance) -> MeshArrays:
    """Replace the render UV map, except on faces whose material reads it in a way that baking does not replace."""
    uv_map = arrays.active_layer_names.render_uv
    if uv_map not in arrays.layers:
        return arrays
    keeps_uvs = np.zeros(len(arrays.mesh.face_sizes), bool)
    for keys in {placement.materials for placement in instance.source_mesh.placements}:
        is_unbaked = [
            reads_uv_map(material, uv_map) and not (instance.atlas and find_bakeable_textures(material, uv_map))
            for material in map(get_material, keys)
        ]
        keeps_uvs |= np.array(is_unbaked).take(arrays.face_material_indices, mode="clip")
    layer = arrays.layers[uv_map]
    uvs = np.where(keeps_uvs[arrays.mesh.corner_faces, None], layer.values, layout.corner_uvs)
    return replace(arrays, layers=arrays.layers | {uv_map: layer._replace(values=uvs)})


def _classify_correspondence(instance: LocalInstance, config: InstancingConfig) -> CorrespondenceType:
    weights = instance.correspondence.weights if instance.correspondence else None
    if weights is None or is_at_source_corner(weights).mean() >= config.min_exact_corner_fraction:
        return CorrespondenceType.CORNERS
    source_mesh = instance.source_mesh
    size = source_mesh.arrays.mesh.size * transforms.compute_mean_scale(source_mesh.local_to_model)
    is_on_surface = instance.error < config.same_surface_tolerance * size
    return CorrespondenceType.SURFACE if is_on_surface else CorrespondenceType.NEARBY


def _select_mesh_frame(part: ScenePart, config: InstancingConfig) -> FloatArray:
    """Return the (4, 4) part-to-mesh matrix. The origin is the pivot, unless an instance is a whole object."""
    source_mesh_count = len({instance.source_mesh for instance in part.local_instances})
    for instance in part.local_instances:
        if instance.is_whole_mesh and not part.is_implicit:
            mesh = instance.source_mesh.arrays.mesh
            is_origin_near = np.linalg.norm(mesh.vertices.mean(0)) <= config.max_shared_origin_distance * mesh.size
            if source_mesh_count == 1 or (is_origin_near and transforms.is_similarity(instance.pose)):
                return instance.pose
    return np.eye(4) if part.pivot is None else make_affine(np.eye(3), -part.pivot)


def _transform_variant(variant: MeshVariant, matrix: FloatArray) -> tuple[MeshArrays, list[AttributeOverride]]:
    """Apply a (4, 4) matrix to a variant's mesh and overrides."""
    if transforms.is_identity(matrix):
        return variant.arrays, variant.overrides
    rotation = matrix[:3, :3] / transforms.compute_mean_scale(matrix)
    overrides = []
    for override in variant.overrides:
        layers = transform_mesh_arrays(replace(variant.arrays, layers=override), matrix).layers
        if offsets := layers.get(NORMAL_OVERRIDE_NAME):
            layers[NORMAL_OVERRIDE_NAME] = offsets._replace(values=offsets.values @ rotation.T)
        overrides.append(layers)
    return transform_mesh_arrays(variant.arrays, matrix), overrides


def _assign_materials(
    arrays: MeshArrays,
    users: list[_MeshUser],
    remapper: MaterialRemapper | None,
    baker: TextureBaker | None,
    config: InstancingConfig,
) -> tuple[IntArray, list[MaterialKeys]]:
    """Return the slot index of each face (F,), and each user's final material in each slot."""
    uv_map = arrays.active_layer_names.render_uv
    source_materials = [user.instance.placement.materials for user in users]
    if baker:
        source_materials = [
            tuple(baker.get_equivalent_material(key, uv_map) for key in keys) if user.atlas else keys
            for user, keys in zip(users, source_materials, strict=True)
        ]
    instances = [user.instance.local_instance for user in users]
    slots, materials = _compute_material_slots(arrays, instances, source_materials, bool(baker), config)
    if remapper:
        materials = list(map(remapper, materials))
    if baker:
        materials = [
            tuple(baker.get_baked_material(user.atlas, key, uv_map) for key in keys) if user.atlas else keys
            for user, keys in zip(users, materials, strict=True)
        ]
    return slots, materials


def _compute_material_slots(
    arrays: MeshArrays,
    instances: list[LocalInstance],
    source_materials: list[MaterialKeys],
    merges_slots: bool,
    config: InstancingConfig,
) -> tuple[IntArray, list[MaterialKeys]]:
    """Return the slot index of each face (F,), and each instance's material in each slot.

    `source_materials` are in the slots of each instance's source. `merges_slots` joins slots with equal materials.
    """
    single_slot = np.zeros_like(arrays.face_material_indices)
    if len(source_materials[0]) == 1 and len(set(source_materials)) == 1:
        return single_slot, source_materials
    material_indices: dict[DatablockKey | None, int] = {}
    rows: list[IntArray] = []  # For each instance, the material index of each face.
    for local_instance, materials in zip(instances, source_materials, strict=True):
        if correspondence := local_instance.correspondence:
            source_slots = local_instance.source_mesh.arrays.face_material_indices[correspondence.faces]
        else:
            source_slots = arrays.face_material_indices
        row = index_face_materials(materials, source_slots, material_indices)
        differs_only_by_sampling = (
            rows
            and 0 < (row != rows[0]).mean() <= config.max_sampled_outlier_fraction
            and _classify_correspondence(local_instance, config) is not CorrespondenceType.CORNERS
        )
        rows.append(rows[0] if differs_only_by_sampling else row)
    slots, slot_faces = split_material_slots(single_slot if merges_slots else arrays.face_material_indices, rows)
    keys = list(material_indices)
    return slots, [tuple(keys[index] for index in row[slot_faces]) for row in rows]
