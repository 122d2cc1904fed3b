"""GPU batches of evaluated meshes. They are not uploaded again when objects are only selected or moved."""

from typing import Any

import numpy as np
from bpy.app.handlers import persistent

from progrip_core.geometry.arrays import FloatArray

from ..bpy_utils.mesh_arrays import read_attribute_values, read_property_array

_batches: dict[int, Any] = {}  # By the address of the evaluated mesh.


def create_batch(mesh_data: Any, shader: Any, **vertex_attributes: FloatArray) -> Any:
    """Upload the triangles of a mesh, with its positions as the attribute `pos`."""
    from gpu_extras.batch import batch_for_shader  # Usable only in a Blender with a window.

    attributes: Any = {"pos": read_attribute_values(mesh_data.attributes["position"]), **vertex_attributes}
    triangles: Any = read_property_array(mesh_data.loop_triangles, "vertices", 3, np.int32)
    return batch_for_shader(shader, "TRIS", attributes, indices=triangles)


def get_batch(mesh_data: Any, shader: Any) -> Any:
    """Return the cached batch of a mesh, for any shader whose only vertex attribute is `pos`."""
    if (address := mesh_data.as_pointer()) not in _batches:
        _batches[address] = create_batch(mesh_data, shader)
    return _batches[address]


@persistent
def clear_cache(*_: Any) -> None:
    """Release all batches."""
    _batches.clear()


@persistent
def clear_cache_on_change(_: Any, depsgraph: Any) -> None:
    """Release all batches if any geometry was evaluated again."""
    if _batches and any(update.is_updated_geometry for update in depsgraph.updates):
        clear_cache()
