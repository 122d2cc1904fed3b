"""Queries on the current contents of a result, which the user may have edited."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
from bpy.types import Collection, Context, Mesh, Object

from progrip_core.geometry.arrays import FloatArray

from ..bpy_utils import point_instancing
from ..bpy_utils.accessors import get_mesh
from . import schema
from .schema import get_nested_collections

UNKNOWN_INSTANCE_RECORD = schema.InstanceRecord(-1, math.nan, np.zeros(0, np.int64), np.eye(4), 0)


@dataclass(frozen=True)
class PartStatistics:
    """The current size and accuracy of one part mesh."""

    instance_count: int
    face_count: int
    max_error: float  # In world units, over the measured instances; NaN if there are none.


def is_generated_object(obj: Any) -> bool:
    """Return whether the object or its mesh was created by ProGRIP."""
    return schema.has_record(obj) or (obj.type == "MESH" and schema.has_record(obj.data))


def group_instances_by_mesh(result: Collection) -> dict[Mesh, list[Object]]:
    """Return the objects that use each part mesh."""
    instances: dict[Any, list[Object]] = {}
    for obj in schema.get_result_objects(result):
        if obj.type == "MESH" and is_generated_object(obj) and len(get_mesh(obj).polygons):
            instances.setdefault(obj.data, []).append(obj)
    return instances


def group_instancers_by_mesh(result: Collection) -> dict[Mesh, list[Any]]:
    """Return the point instancers of each part mesh."""
    instances: dict[Any, list[Object]] = {}
    for obj in schema.get_result_objects(result):
        if (prototype := point_instancing.get_instancer_prototype(obj)) and len(get_mesh(obj).vertices):
            instances.setdefault(prototype.data, []).append(obj)
    return instances


def compute_part_statistics(result: Collection) -> dict[str, PartStatistics]:
    """Return the statistics of each part mesh, by mesh name."""
    instancers = group_instancers_by_mesh(result)
    statistics = {}
    for data, objects in group_instances_by_mesh(result).items():
        instance_count = len(objects) + sum(len(instancer.data.vertices) for instancer in instancers.get(data, ()))
        errors = [obj.get(schema.PROPERTY_NAME, {}).get("error", math.nan) for obj in objects]
        statistics[data.name] = PartStatistics(instance_count, len(data.polygons), float(np.fmax.reduce(errors)))
    return statistics


def find_owning_result(results: list[Collection], obj: Object | None) -> Collection | None:
    """Return the first result that contains the object or has it as a source."""
    if obj is None:
        return None
    for result in results:
        if any(collection.objects.get(obj.name) == obj for collection in get_nested_collections(result)):
            return result
        if obj in schema.get_source_objects(result):
            return result
    return None


def get_instance_record(obj: Object) -> schema.InstanceRecord:
    """Return the object's record, or UNKNOWN_INSTANCE_RECORD if it has none."""
    return schema.read_instance_record(obj) or UNKNOWN_INSTANCE_RECORD


def get_part_index_and_frame(data: Mesh) -> tuple[int, FloatArray]:
    """Return the mesh's part index and (4, 4) part-to-mesh matrix; -1 and the identity if it has no record."""
    return schema.read_mesh_record(data) or (UNKNOWN_INSTANCE_RECORD.part, np.eye(4))


def get_next_part_index(result: Collection) -> int:
    """Return a part index greater than any in the result."""
    return 1 + max(map(int, schema.get_result_record(result)["parts"].keys()), default=-1)


def register_part(result: Collection, data: Mesh, frame: FloatArray, template: schema.PartRecord | None = None) -> int:
    """Record a mesh as a new part, with a (4, 4) part-to-mesh `frame`, and return the part index."""
    part_index = get_next_part_index(result)
    schema.write_part_record(result, part_index, template or schema.PartRecord(data.name, np.zeros(3), None))
    schema.write_mesh_record(data, part_index, frame)
    return part_index


def is_implicit_part(result: Collection, data: Mesh) -> bool:
    """Return whether the mesh's part has a latent."""
    return "latent" in schema.get_result_record(result)["parts"].get(str(get_part_index_and_frame(data)[0]), {})


def get_implicit_part_record(result: Collection, data: Mesh) -> schema.PartRecord | None:
    """Return the part's record if the mesh is the unedited output of the decoder, or else None."""
    if is_implicit_part(result, data) and not schema.is_mesh_edited(data):
        return schema.read_part_records(result)[get_part_index_and_frame(data)[0]]
    return None


def get_selected_instances(context: Context, result: Collection) -> list[Object]:
    """Return the selected instances of the result, with the active object first."""
    selected = set(context.selected_objects or ())
    active = context.active_object
    instances = [obj for objects in group_instances_by_mesh(result).values() for obj in objects if obj in selected]
    return sorted(instances, key=lambda obj: obj != active)
