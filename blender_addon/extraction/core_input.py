"""Assembly of the core's `Source` from the distinct source meshes."""

from dataclasses import replace
from functools import cache

import numpy as np

from progrip_core.geometry.arrays import FloatArray, IntArray
from progrip_core.geometry.mesh import Mesh
from progrip_core.geometry.transforms import transform_points
from progrip_core.result import Source

from ..bpy_utils.datablocks import DatablockKey
from ..bpy_utils.mesh_arrays import AttributeLayer, MeshArrays
from ..materials.material_slots import get_material
from ..materials.textures import find_bakeable_textures
from .config import ExtractionConfig
from .snapshot import SourceMesh, index_source_materials

HASH_MULTIPLIER = 1_000_003
MAX_HASHED_VALUE = 1e6  # Keeps quantized attribute values within int64.


def create_source(source_meshes: list[SourceMesh], may_bake: bool, config: ExtractionConfig) -> Source:
    """Concatenate the meshes in model space. Texel densities, which load every image, require `may_bake`."""
    meshes = [_transform_to_model_space(source_mesh) for source_mesh in source_meshes]
    if len(meshes) == 1:
        mesh = meshes[0]
        face_objects = None
    else:
        mesh = Mesh.concatenate(meshes)
        face_counts = [len(submesh.face_sizes) for submesh in meshes]
        face_objects = np.repeat(np.arange(len(meshes), dtype=np.int64), face_counts)
    material_labels, material_indices = index_source_materials(source_meshes)
    face_materials = material_labels if len(material_indices) > 1 else None
    placements = [placement for source_mesh in source_meshes for placement in source_mesh.placements]
    material_keys = {key for placement in placements for key in placement.materials if key}
    return Source(
        mesh,
        face_objects,
        _hash_corner_appearances(source_meshes, face_materials, config.appearance_resolution),
        face_materials,
        _concatenate_render_uvs(source_meshes),
        any(get_material(key).use_backface_culling for key in material_keys),
        _compute_texel_densities(source_meshes) if may_bake else None,
    )


def _transform_to_model_space(source_mesh: SourceMesh) -> Mesh:
    """Return the mesh in model space without loose vertices, which would inflate the model size."""
    mesh = source_mesh.arrays.mesh
    if len(mesh.corners) and not source_mesh.arrays.vertex_face_counts.all():
        mesh = mesh.select_faces(np.arange(len(mesh.face_sizes), dtype=np.int64))
    return replace(mesh, vertices=transform_points(source_mesh.local_to_model, mesh.vertices))


def _compute_texel_densities(source_meshes: list[SourceMesh]) -> IntArray | None:
    """Return (F,) pixels per UV unit, 0 where a face cannot be baked; None if no face can."""

    @cache
    def compute_max_density(key: DatablockKey | None, uv_map: str) -> int:
        textures = find_bakeable_textures(get_material(key), uv_map)
        return round(max((texture.pixels_per_uv_unit for texture in textures), default=0))

    densities = []
    for source_mesh in source_meshes:
        # A mesh whose placements have different materials cannot be baked.
        materials, *other_materials = {placement.materials for placement in source_mesh.placements}
        uv_map = source_mesh.arrays.active_layer_names.render_uv
        slot_densities = [0 if other_materials else compute_max_density(key, uv_map) for key in materials]
        face_slots = source_mesh.arrays.face_material_indices
        densities.append(np.array(slot_densities, np.int64).take(face_slots, mode="clip"))
    return np.concatenate(densities) if any(map(np.any, densities)) else None


def _concatenate_render_uvs(source_meshes: list[SourceMesh]) -> FloatArray | None:
    """Return (C, 2) float32 UVs, zero for a mesh without a UV map; None if no mesh has one."""
    all_arrays = [source_mesh.arrays for source_mesh in source_meshes]
    layers = [arrays.layers.get(arrays.active_layer_names.render_uv) for arrays in all_arrays]
    if not any(layers):
        return None
    uvs = [
        layer.values if layer else np.zeros((len(arrays.mesh.corners), 2), np.float32)
        for arrays, layer in zip(all_arrays, layers, strict=True)
    ]
    return np.concatenate(uvs)


def _get_appearance_layers(arrays: MeshArrays) -> list[AttributeLayer]:
    return [layer for layer in arrays.layers.values() if layer.is_uv_or_color and layer.domain in ("POINT", "CORNER")]


def _hash_corner_appearances(
    source_meshes: list[SourceMesh], face_materials: IntArray | None, resolution: int
) -> IntArray | None:
    """Return (C,) int64 hashes of each corner's material, UVs and colors; None if the appearance is uniform."""
    mesh_layers = [_get_appearance_layers(source_mesh.arrays) for source_mesh in source_meshes]
    if face_materials is None and not any(mesh_layers):
        return None
    face_sizes = np.concatenate([source_mesh.arrays.mesh.face_sizes for source_mesh in source_meshes])
    hashes = np.zeros(face_sizes.sum(), np.int64) if face_materials is None else np.repeat(face_materials, face_sizes)
    for source_mesh, layers in zip(source_meshes, mesh_layers, strict=True):
        corners = source_mesh.arrays.mesh.corners
        mesh_hashes = hashes[source_mesh.corner_offset : source_mesh.corner_offset + len(corners)]
        for layer in layers:
            for channel in layer.values.T:
                clipped = np.nan_to_num(channel).clip(-MAX_HASHED_VALUE, MAX_HASHED_VALUE)
                quantized = np.rint(clipped * resolution).astype(np.int64)
                mesh_hashes *= HASH_MULTIPLIER
                mesh_hashes += quantized[corners] if layer.domain == "POINT" else quantized
    return hashes
