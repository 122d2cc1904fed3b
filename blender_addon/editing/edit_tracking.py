"""Which instances of a resampled source are unedited, so that the source's own faces can replace them.

Such an instance stores a digest of its mesh and materials. Any edit, also one by a correction, invalidates it.
"""

import hashlib
from collections.abc import Iterable
from dataclasses import replace
from typing import Any

import numpy as np
from bpy.types import Collection, Object

from progrip_core.result import Result

from ..bpy_utils.accessors import get_mesh
from ..bpy_utils.mesh_arrays import read_mesh_arrays
from ..extraction.snapshot import SceneSnapshot
from ..materials.texture_coordinates import ORIGINAL_MATERIAL_PROPERTY
from ..storage import queries
from . import objects


def mark_resampled_instances(result: Collection, snapshot: SceneSnapshot, inferred: Result) -> None:
    """Mark the instances of a new result as unedited, in each source mesh whose faces were cut or resampled."""
    resampled_meshes = {
        snapshot.get_source_mesh(correspondence.faces)
        for meshed_part in inferred.built
        for correspondence in meshed_part.origins
        if meshed_part.part.mesh and (meshed_part.cap_face_count or correspondence.weights is not None)
    }
    if not resampled_meshes:
        return
    instances = [obj for group in queries.group_instances_by_mesh(result).values() for obj in group]
    source_faces = {obj: queries.get_instance_record(obj).faces for obj in instances}
    mark_unedited(
        obj for obj, faces in source_faces.items() if len(faces) and snapshot.get_source_mesh(faces) in resampled_meshes
    )


def mark_unedited(instances: Iterable[Object]) -> None:
    """Record that each instance, in its present state, represents the source faces in its record."""
    for obj, digest in _compute_digests(instances).items():
        objects.update_instance_record(obj, digest=digest)


def find_unedited(instances: Iterable[Object]) -> list[Object]:
    """Return the instances whose mesh and materials have not changed since `mark_unedited`. Poses are not compared."""
    stored = {obj: digest for obj in instances if (digest := queries.get_instance_record(obj).digest)}
    return [obj for obj, digest in _compute_digests(stored).items() if digest == stored[obj]]


def _compute_digests(instances: Iterable[Object]) -> dict[Object, str]:
    mesh_digests: dict[Any, bytes] = {}
    digests = {}
    for obj in instances:
        if obj.data not in mesh_digests:
            mesh_digests[obj.data] = _compute_mesh_digest(obj)
        materials = [_describe_material(slot.material) for slot in obj.material_slots]
        digests[obj] = hashlib.sha1(mesh_digests[obj.data] + repr(materials).encode()).hexdigest()
    return digests


def _compute_mesh_digest(obj: Object) -> bytes:
    """Hash the mesh without what entering Edit Mode changes: the order of the layers, and those that are all zero."""
    arrays = read_mesh_arrays(get_mesh(obj), obj.vertex_groups.keys())
    layers = {name: layer for name, layer in sorted(arrays.layers.items()) if np.count_nonzero(layer.values)}
    return replace(arrays, normals=None, layers=layers).compute_digest()


def _describe_material(material: Any) -> Any:
    """Return the material's name and, for a generated copy, the state that the source's material does not share."""
    if not material or not material.get(ORIGINAL_MATERIAL_PROPERTY):
        return material and material.name
    tree = material.node_tree
    sockets = [socket for node in tree.nodes for socket in node.inputs if hasattr(socket, "default_value")]
    images = filter(None, (getattr(node, "image", None) for node in tree.nodes))
    return (
        material.name,
        [(link.from_node.name, link.to_node.name, link.to_socket.identifier) for link in tree.links],
        [np.array(socket.default_value).tolist() for socket in sockets],
        [(image.name, image.is_dirty, image.packed_file and image.packed_file.size) for image in images],
    )
