"""The instances of a result, traced to the meshes of the document that a conversion edits.

Each source object has a custom property that identifies its mesh, and the proxy that replaces it inherits the property.
"""

from collections import Counter
from dataclasses import dataclass
from typing import Any

import numpy as np
from bpy.types import Collection

from progrip_core.geometry.arrays import FloatArray

from ..bpy_utils import point_instancing, transforms
from ..bpy_utils.accessors import get_mesh
from ..storage import queries, schema


@dataclass(frozen=True, eq=False)
class ResultInstance:
    """One placement of a part in a source mesh."""

    obj: Any  # Has its mesh, materials and attributes; the prototype for an instance on a point.
    name: str
    part_index: int
    is_implicit: bool  # Also true for a retopologized part, which has none of the source's faces either.
    pose: FloatArray  # (4, 4) from the part's mesh to the source mesh.
    sampled_pose: FloatArray  # (4, 4) pose of `obj`, at which its attributes were sampled.
    assembly: Any = None  # The empty that groups it with other instances.
    assembly_pose: FloatArray | None = None  # (4, 4) of that empty, like `pose`.


def collect_instances(result: Collection, source_property: str) -> dict[int, list[ResultInstance]]:
    """Return the instances by the value of their source object's custom property `source_property`."""
    instances: dict[int, list[ResultInstance]] = {}
    objects: list[Any] = schema.get_result_objects(result)
    implicit_parts = {
        index
        for index, part in schema.read_part_records(result).items()
        if part.latent is not None or part.is_retopologized
    }
    child_counts = Counter(obj.parent for obj in objects)
    for obj in objects:
        prototype = point_instancing.get_instancer_prototype(obj)
        if not (record := schema.read_instance_record(prototype or obj)):
            continue
        root = obj
        while source_property not in root:
            root = root.parent
        pose = record.pose
        part_index = queries.get_part_index_and_frame(get_mesh(prototype or obj))[0]
        part = (part_index, part_index in implicit_parts)
        source_instances = instances.setdefault(root[source_property], [])
        if prototype:
            poses = _get_local_matrix(obj, root) @ point_instancing.read_instance_matrices(obj)
            for number, point_pose in enumerate(poses, 1):
                source_instances.append(
                    ResultInstance(prototype, f"{prototype.name} {number}", *part, point_pose, pose)
                )
        elif assembly := _find_assembly(obj, root, child_counts):
            assembly_pose = _get_local_matrix(assembly, root)
            source_instances.append(ResultInstance(obj, obj.name, *part, pose, pose, assembly, assembly_pose))
        else:
            source_instances.append(ResultInstance(obj, obj.name, *part, pose, pose))
    return instances


def has_implicit_parts(instances_by_source: dict[int, list[ResultInstance]]) -> bool:
    """Return whether any instance in the output of `collect_instances` was decoded from a latent."""
    return any(instance.is_implicit for instances in instances_by_source.values() for instance in instances)


def _get_local_matrix(obj: Any, root: Any) -> FloatArray:
    return np.linalg.solve(transforms.get_world_matrix(root), transforms.get_world_matrix(obj))


def _find_assembly(obj: Any, root: Any, child_counts: Counter[Any]) -> Any:
    """Return the nearest empty below `root` that has several children and does not merely undo the root's scale."""
    while obj != root and (obj := obj.parent) != root:
        if child_counts[obj] > 1 and transforms.is_similarity(_get_local_matrix(obj, root)):
            return obj
    return None
