"""Blender objects for the meshes of a stage, with all primvars and subsets as attributes and material slots."""

from dataclasses import dataclass, field, replace
from typing import Any

import bpy
import numpy as np
from mathutils import Matrix

from progrip_core.geometry.arrays import FloatArray, normalize_vectors
from progrip_core.geometry.mesh import Mesh
from progrip_core.geometry.transforms import make_affine

from ...bpy_utils.attribute_transfer import create_mesh_arrays
from ...bpy_utils.mesh_arrays import ActiveLayerNames, AttributeLayer, MeshArrays
from ...instancing.meshes import create_mesh
from ...materials.material_slots import assign_materials, get_material_keys
from ..georeference import Y_UP_TO_Z_UP, TransformNode, compute_node_shifts
from ..preflight.common import validate_finite_coordinates
from .definitions import MeshDefinition
from .materials import BINDING_PROPERTY, MaterialTable, has_unbakeable_textures
from .openusd import UsdGeom
from .primvars import SourcePrimvar, format_layer_name, list_primvars
from .specs import TOPOLOGY_ATTRIBUTES

MESH_PROPERTY = "usd_mesh"  # On an object: the index of its mesh, or -1 for an occurrence after the first.


@dataclass(eq=False)
class ImportedMesh:
    """A mesh definition, and how its data is represented in Blender."""

    definition: MeshDefinition
    arrays: MeshArrays  # In the prim's coordinates and winding.
    primvars: list[SourcePrimvar] = field(default_factory=list)  # All that are not constant.
    slot_subsets: list[str] = field(default_factory=list)  # The subset of each material slot after the first.
    binding_subsets: dict[int, str | None] = field(default_factory=dict)  # By binding index; None for other faces.


def read_mesh(definition: MeshDefinition) -> ImportedMesh:
    """Read the geometry of a mesh that has no read error.

    Raises:
        ProgripError: If a coordinate is not finite.
    """
    points, face_sizes, corners = (
        definition.prim.GetAttribute(name).Get(definition.time) for name in TOPOLOGY_ATTRIBUTES
    )
    vertices = np.array(points, np.float64)
    validate_finite_coordinates(vertices)
    mesh = Mesh(vertices, np.array(corners, np.int64), np.array(face_sizes, np.int64))
    return ImportedMesh(definition, create_mesh_arrays(mesh))


def read_appearance(imported: ImportedMesh) -> None:
    """Add the primvars and subsets of a mesh that has no replacement error."""
    definition = imported.definition
    mesh = imported.arrays.mesh
    primvars = list_primvars(definition.prim, definition.time)
    imported.primvars = [primvar for primvar in primvars if primvar.interpolation != "constant"]
    layers = {}
    normals = None
    for primvar in imported.primvars:
        if primvar.is_normal:
            normals = normalize_vectors(primvar.encode_layer(mesh).values)
        else:
            layers[primvar.layer_name] = primvar.encode_layer(mesh)
    slots = np.zeros(len(mesh.face_sizes), np.int32)
    for spec in definition.subset_specs:
        subset = UsdGeom.Subset(definition.prim.GetChild(spec.name))
        is_member = np.zeros(len(slots), bool)
        is_member[np.array(subset.GetIndicesAttr().Get() or [], np.int64)] = True
        if subset.GetFamilyNameAttr().Get() == "materialBind" and not slots[is_member].any():
            imported.slot_subsets.append(spec.name)
            slots[is_member] = len(imported.slot_subsets)
        else:
            layers[format_layer_name(spec.name)] = AttributeLayer("FACE", "BOOLEAN", is_member[:, None])
    imported.arrays = replace(
        imported.arrays,
        layers=layers,
        normals=normals,
        has_automatic_normals=normals is None,
        face_material_indices=slots,
    )


def select_stage_origin(meshes: list[ImportedMesh]) -> FloatArray:
    """Return the (3,) offset that keeps the positions of a georeferenced stage precise in float32, or else zero."""
    stage_matrix = _compute_stage_matrix(meshes[0].definition.prim.GetStage())
    nodes = []
    for definition in (imported.definition for imported in meshes):
        prim_matrix = np.array(UsdGeom.Imageable(definition.prim).ComputeLocalToWorldTransform(definition.time)).T
        nodes.append(TransformNode(None, stage_matrix @ prim_matrix, has_mesh=True, is_static_group=False))
    return compute_node_shifts(nodes)[0]


def create_objects(
    imported: ImportedMesh, index: int, materials: MaterialTable, root: Any, origin: FloatArray, keeps_topology: bool
) -> None:
    """Create linked objects for the visible occurrences of a mesh.

    Args:
        imported: The mesh, whose `binding_subsets` are set.
        index: The value of MESH_PROPERTY on the first occurrence.
        materials: Supplies the materials.
        root: An empty at the origin. A parent inverse holds each world matrix, since it may have a shear.
        origin: The (3,) offset to subtract from world positions.
        keeps_topology: Add a live modifier without effect, so that only whole, equal components become instances.
    """
    definition = imported.definition
    occurrence_materials = [_get_slot_materials(imported, prim, materials) for prim in definition.visible_occurrences]
    first_materials = occurrence_materials[0]
    binding_indices = [material[BINDING_PROPERTY] for material in first_materials]
    imported.binding_subsets = dict(zip(binding_indices, [None, *imported.slot_subsets], strict=True))

    arrays = imported.arrays.flip_faces() if definition.is_left_handed else imported.arrays
    texture_uvs = [format_layer_name(name) for material in first_materials for name in materials.get_uv_names(material)]
    uv_maps = [name for name, layer in arrays.layers.items() if layer.is_uv]
    render_uv = next((name for name in (*texture_uvs, *uv_maps) if name in uv_maps), "")
    layers = dict(arrays.layers)
    if arrays.normals is None:
        layers["sharp_face"] = AttributeLayer("FACE", "BOOLEAN", np.ones((len(arrays.mesh.face_sizes), 1), bool))
    arrays = replace(arrays, layers=layers, active_layer_names=ActiveLayerNames(render_uv, render_uv))
    data = create_mesh(definition.prim.GetName(), arrays, get_material_keys(first_materials))

    stage_matrix = _compute_stage_matrix(definition.prim.GetStage())
    stage_matrix[:3, 3] -= origin
    for prim, slot_materials in zip(definition.visible_occurrences, occurrence_materials, strict=True):
        obj: Any = bpy.data.objects.new(prim.GetName(), data)
        root.users_collection[0].objects.link(obj)
        obj[MESH_PROPERTY] = index if prim == definition.prim else -1
        obj.parent = root
        prim_matrix = np.array(UsdGeom.Imageable(prim).ComputeLocalToWorldTransform(definition.time)).T
        obj.matrix_parent_inverse = Matrix((stage_matrix @ prim_matrix).tolist())
        assign_materials(obj, get_material_keys(slot_materials))
        if keeps_topology:
            modifier = obj.modifiers.new("Subdivision", "SUBSURF")
            modifier.levels = 0
            modifier.render_levels = 0


def _get_slot_materials(imported: ImportedMesh, prim: Any, materials: MaterialTable) -> list[Any]:
    """Return the material of each slot for one occurrence. No two slots have the same binding index."""
    bound_prims = [prim, *map(prim.GetChild, imported.slot_subsets)]
    # Baking replaces the UVs of a whole part, which would misalign any texture that it does not resample.
    may_bake = len(imported.definition.occurrences) == 1 and not any(map(has_unbakeable_textures, bound_prims))
    slot_materials: list[Any] = []
    for bound_prim in bound_prims:
        used_indices = {material[BINDING_PROPERTY] for material in slot_materials}
        slot_materials.append(materials.get_material(bound_prim, used_indices, may_bake))
    return slot_materials


def _compute_stage_matrix(stage: Any) -> FloatArray:
    """Return the (4, 4) conversion from the stage's units and up axis to meters with Z up."""
    scale = UsdGeom.GetStageMetersPerUnit(stage)
    rotation = Y_UP_TO_Z_UP if UsdGeom.GetStageUpAxis(stage) == "Y" else np.eye(3)
    return make_affine(scale * rotation, np.zeros(3))
