"""Transfer of the data that a source has besides its geometry to the objects and meshes that replace it."""

from typing import Any

import numpy as np
from bpy.types import Object

from ..bpy_utils import custom_properties
from ..bpy_utils.mesh_arrays import VERTEX_GROUP
from ..extraction.snapshot import MeshPlacement, SourceMesh
from ..materials.material_slots import MaterialKeys, get_material
from ..storage import schema

ASSET_MEMBERS_KEY = "asset_members"


def get_mesh_property_names(original: Any) -> list[str]:
    """Return the user's custom properties on the mesh of a source object."""
    return [name for name in custom_properties.get_custom_property_names(original.data) if name != schema.PROPERTY_NAME]


def transfer_mesh_properties(original: Any, data: Any) -> list[str]:
    """Copy the properties of a source's mesh to a part's, and return those that have another source's value there."""
    names = get_mesh_property_names(original)
    custom_properties.copy_custom_properties(original.data, data, [name for name in names if name not in data])
    return [name for name in names if not custom_properties.is_property_equal(original.data, data, name)]


def transfer_shader_properties(original: Any, obj: Object, names: list[str]) -> None:
    """Copy to a part the named properties of the source object or, failing that, of its mesh, as shaders do."""
    for name in names:
        custom_properties.copy_custom_properties(original if name in original else original.data, obj, [name])


def find_unused_materials(source_mesh: SourceMesh, placement: MeshPlacement) -> MaterialKeys:
    """Return the material of each slot that no face of the source mesh uses."""
    slot_count = len(placement.materials)
    if slot_count == 1:
        return ()
    face_counts = np.bincount(source_mesh.arrays.face_material_indices.clip(0, slot_count - 1), minlength=slot_count)
    return tuple(placement.materials[slot] for slot in np.flatnonzero(face_counts == 0))


def append_material_slots(data: Any, materials: MaterialKeys) -> None:
    """Append a slot for each of the materials that the mesh does not have."""
    if materials and not data.materials:
        data.materials.append(None)  # The slot of the faces.
    for material in map(get_material, materials):
        if material not in data.materials[:]:
            data.materials.append(material)


def add_missing_vertex_groups(obj: Object, source_mesh: SourceMesh) -> None:
    """Add the source's vertex groups that have no vertex in this part."""
    groups = {name: layer for name, layer in source_mesh.arrays.layers.items() if layer.data_type == VERTEX_GROUP}
    for name in groups:
        if name not in obj.vertex_groups:
            group = obj.vertex_groups.new(name=name)
            # Modifiers ignore their vertex group on a mesh whose weight array has never been allocated.
            if len(obj.vertex_groups) == 1 and any(layer.values.any() for layer in groups.values()):
                group.add([0], 0, "REPLACE")
                group.remove([0])


def transfer_asset_data(original: Object, proxy: Any, members: list[Object]) -> None:
    """Mark the proxy as the source's asset. It references its parts, since appending an object omits its children."""
    custom_properties.copy_asset_data(original, proxy)
    if original.asset_data and proxy.type == "EMPTY":
        parts = {str(index): obj for index, obj in enumerate(members) if obj != proxy}
        proxy[schema.PROPERTY_NAME][ASSET_MEMBERS_KEY] = parts
