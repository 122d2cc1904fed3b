"""The user's decisions that outlive a result: pinned parts, rejected suggestions and dissolved parts.

Each is stored in the result's record with the checksum of the sources, and applies only while that is unchanged.
"""

import zlib
from collections.abc import Iterable
from typing import Literal

import numpy as np
from bpy.types import Collection, Mesh, Object

from progrip_core.geometry.arrays import IntArray

from ..bpy_utils.accessors import get_mesh
from ..bpy_utils.mesh_arrays import read_attribute_values
from . import queries, schema

PIN_KEY = "pinned"  # In a part's record.
RegionKey = Literal["rejected", "dissolved"]  # In the result's record.


def compute_source_checksum(result: Collection) -> str:
    """Hash the vertices of the result's sources."""
    checksum = 0
    for source in schema.get_source_objects(result):
        if positions := get_mesh(source).attributes.get("position"):
            checksum = zlib.crc32(read_attribute_values(positions).data, checksum)
    return f"{checksum:x}"


def pin_instances(result: Collection, instances: Iterable[Object]) -> None:
    """Pin the parts of `instances`, so that Run Again keeps them."""
    checksum = compute_source_checksum(result)
    parts = schema.get_result_record(result)["parts"]
    for mesh_data in dict.fromkeys(map(get_mesh, instances)):
        part_index, frame = queries.get_part_index_and_frame(mesh_data)
        if str(part_index) not in parts:
            part_index = queries.register_part(result, mesh_data, frame)
        parts[str(part_index)][PIN_KEY] = checksum


def unpin_part(result: Collection, mesh_data: Mesh) -> None:
    """Reverse `pin_instances` for one part."""
    if get_pin_checksum(result, mesh_data):
        del schema.get_result_record(result)["parts"][str(queries.get_part_index_and_frame(mesh_data)[0])][PIN_KEY]


def get_pin_checksum(result: Collection, mesh_data: Mesh) -> str:
    """Return the checksum that the sources had when the part was pinned, or "" if it is not pinned."""
    part_index, _ = queries.get_part_index_and_frame(mesh_data)
    return schema.get_result_record(result)["parts"].get(str(part_index), {}).get(PIN_KEY, "")


def add_regions(result: Collection, key: RegionKey, face_sets: Iterable[IntArray]) -> None:
    """Store sets of source faces that the user rejected as a suggestion, or dissolved as a part."""
    record = schema.get_result_record(result)
    if key not in record:
        record[key] = {}
    checksum = compute_source_checksum(result)
    for faces in filter(len, face_sets):
        record[key][str(len(record[key]))] = {"faces": np.ascontiguousarray(faces, np.int32), "source": checksum}


def read_regions(result: Collection, key: RegionKey) -> list[IntArray]:
    """Return the sets of `add_regions` that still apply."""
    checksum = compute_source_checksum(result)
    entries = schema.get_result_record(result).get(key, {}).values()
    return [np.array(entry["faces"], np.int64) for entry in entries if entry["source"] == checksum]
