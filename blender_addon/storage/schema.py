"""The records that a result stores in the .blend file.

All records are custom properties named "progrip", so the file opens without the add-on:
- The collection stores the version, the parts, the near misses and the source objects.
- Every generated object has a record. That of an instance stores its part, its error and the faces that it replaced.
- Each part mesh stores its part index and the matrix from the part's frame to its own.

Face indices refer to `source_objects.read_source_snapshot(...).source.mesh`. The keys are a file format.
"""

import zlib
from dataclasses import dataclass
from typing import Any

import bpy
import numpy as np
from bpy.types import ID, Collection, Object

from progrip_core.errors import ProgripError
from progrip_core.geometry.arrays import FloatArray, IntArray
from progrip_core.program import Part
from progrip_core.result import Result

from ..bpy_utils.custom_properties import RECORD_PROPERTY
from ..bpy_utils.mesh_arrays import read_attribute_values
from ..extraction.snapshot import SceneSnapshot

PROPERTY_NAME = RECORD_PROPERTY
SCHEMA_VERSION = 1
OVERRIDE_GROUP_PROPERTY = "progrip_look"  # On an override node group: the layers that it restores.
BAKED_PROPERTY = "progrip_baked"  # Marks baked images and the node groups copied for them.
PATTERN_GROUP_PROPERTY = "progrip_pattern"  # Marks the node group of a procedural pattern.
MEMBERSHIP_KEY = "pattern"  # In an object's record; see `pattern_records`.
CAP_ATTRIBUTE_NAME = "progrip_cap"  # A boolean face attribute: true on the faces that close a cut.


@dataclass(frozen=True)
class PartRecord:
    """The stored description of a part."""

    name: str
    scale: FloatArray  # (3,) half extents of its box.
    latent: FloatArray | None  # float32; None unless the part is implicit.
    is_retopologized: bool = False


@dataclass(frozen=True)
class InstanceRecord:
    """The stored relation of an instance to its source."""

    part: int  # Part index.
    error: float  # In world units; NaN if it was not measured.
    faces: IntArray  # (F,) indices of the source faces that it replaced.
    pose: FloatArray  # (4, 4) from its mesh to the local coordinates of the source mesh, at build time.
    placement: int  # Index into the placements of the source mesh.
    digest: str = ""  # Of its mesh and materials while they are unedited; empty if that is not tracked.


@dataclass(frozen=True)
class NearMissRecord:
    """A region of the source that resembles a part, but is not linked to it."""

    part: int  # Part index.
    error: float  # In model units.
    faces: IntArray  # (F,) indices of the source faces that it would replace.
    pose: FloatArray  # (4, 4) from the part's frame to the local coordinates of the source mesh.
    replaced_part: int | None = None  # On a fused mesh: the index of the unlinked part that it would replace whole.


def has_record(datablock: Any) -> bool:
    """Return whether the datablock has a ProGRIP record."""
    return PROPERTY_NAME in datablock


def find_results(scene: bpy.types.Scene) -> list[Collection]:
    """Return the main collection of each result in the scene, then of those in no scene, which can be instanced."""
    results = [collection for collection in scene.collection.children_recursive if has_record(collection)]
    others = [collection for collection in bpy.data.collections if has_record(collection) and collection not in results]
    if others:
        linked = {collection for other in bpy.data.scenes for collection in other.collection.children_recursive}
        results += [collection for collection in others if not (collection in linked or collection.library)]
    return results


def get_result_record(collection: Collection) -> Any:
    """Return the result's mutable property group, or raise ProgripError if its version is unsupported."""
    stored = collection[PROPERTY_NAME]
    if stored.get("version") != SCHEMA_VERSION:
        raise ProgripError(f'"{collection.name}" was made by another version of ProGRIP. Update the add-on')
    return stored


def read_notes(collection: Collection) -> list[str]:
    """Return the messages for the user from inference and building."""
    return get_result_record(collection)["notes"].splitlines()


def get_result_collections(collection: Collection) -> list[Collection]:
    """Return the main collection, then one branch for each other set of collections that held sources."""
    return [collection, *(branch for branch in get_result_record(collection)["branches"].values() if branch)]


def get_nested_collections(collection: Collection) -> list[Collection]:
    """Return the result's collections and all their descendants."""
    return [nested for root in get_result_collections(collection) for nested in (root, *root.children_recursive)]


def get_result_objects(collection: Collection) -> list[Object]:
    """Return the objects in the result's collection tree. `Collection.all_objects` takes quadratic time."""
    return list(dict.fromkeys(obj for nested in get_nested_collections(collection) for obj in nested.objects))


def get_source_objects(collection: Collection) -> list[Object]:
    """Return the source objects that still exist."""
    return [entry["object"] for entry in get_source_entries(collection)]


def read_part_records(collection: Collection) -> dict[int, PartRecord]:
    """Return the part records by part index."""

    def read_latent(part: Any) -> FloatArray | None:
        return np.array(part["latent"], np.float32).reshape(part["latent_shape"][:]) if "latent" in part else None

    stored = get_result_record(collection)["parts"]
    return {
        int(key): PartRecord(part["name"], np.array(part["scale"]), read_latent(part), "retopologized" in part)
        for key, part in stored.items()
    }


def write_part_record(collection: Collection, index: int, part: Part | PartRecord) -> None:
    """Store a part under `index`."""
    stored: dict[str, Any] = {"name": part.name, "scale": _flatten_array(part.scale)}
    if part.latent is not None:
        stored |= {"latent": _flatten_array(part.latent, np.float32), "latent_shape": part.latent.shape}
    if isinstance(part, PartRecord) and part.is_retopologized:
        stored["retopologized"] = 1
    get_result_record(collection)["parts"][str(index)] = stored


def read_instance_record(obj: Object) -> InstanceRecord | None:
    """Return the object's record, or None for an empty, loose geometry or a point instancer."""
    if "part" not in (stored := obj.get(PROPERTY_NAME, {})):
        return None
    faces = _decode_faces(stored)
    pose = _decode_matrix(stored["pose"])
    return InstanceRecord(stored["part"], stored["error"], faces, pose, stored["placement"], stored.get("digest", ""))


def write_instance_record(obj: Object, record: InstanceRecord) -> None:
    """Store an instance record on the object, which stays in its patterns."""
    stored = _encode_record(record) | {"placement": record.placement, "digest": record.digest}
    if membership := obj.get(PROPERTY_NAME, {}).get(MEMBERSHIP_KEY):
        stored[MEMBERSHIP_KEY] = membership.to_dict()
    obj[PROPERTY_NAME] = stored


def read_mesh_record(data: ID) -> tuple[int, FloatArray] | None:
    """Return the part index and the (4, 4) part-to-mesh matrix. A part may have several meshes."""
    if not has_record(data):
        return None
    return data[PROPERTY_NAME]["part"], _decode_matrix(data[PROPERTY_NAME]["frame"])


def write_mesh_record(data: ID, part: int, frame: FloatArray) -> None:
    """Store the part index, the (4, 4) part-to-mesh `frame` and a checksum of the vertices."""
    data[PROPERTY_NAME] = {"part": part, "frame": _flatten_array(frame), "checksum": _compute_checksum(data)}


def is_mesh_edited(data: ID) -> bool:
    """Return whether a vertex has moved since `write_mesh_record`."""
    return data[PROPERTY_NAME].get("checksum") != _compute_checksum(data)


def mark_mesh_edited(data: ID) -> None:
    """Make `is_mesh_edited` true, for a new mesh that derives from an edited one."""
    data[PROPERTY_NAME]["checksum"] = ""


def _compute_checksum(data: Any) -> str:
    return f"{zlib.crc32(read_attribute_values(data.attributes['position']).data):x}"


def read_near_miss_records(collection: Collection) -> dict[str, NearMissRecord]:
    """Return the near misses by their keys in `get_result_record(collection)["near_misses"]`."""
    stored = get_result_record(collection)["near_misses"]
    return {
        key: NearMissRecord(
            entry["part"], entry["error"], _decode_faces(entry), _decode_matrix(entry["pose"]), entry.get("replaces")
        )
        for key, entry in stored.items()
    }


def encode_near_miss_record(record: NearMissRecord) -> dict[str, Any]:
    """Return a value for `get_result_record(collection)["near_misses"]`."""
    stored = _encode_record(record)
    return stored if record.replaced_part is None else stored | {"replaces": record.replaced_part}


def write_result_record(
    collection: Collection, snapshot: SceneSnapshot, result: Result, notes: list[str] | None = None
) -> None:
    """Initialize the collection's record, with no parts or sources. `notes` defaults to `result.notes`."""

    def encode_near_miss(near_miss: Any) -> dict[str, Any]:
        pose = np.linalg.solve(snapshot.get_source_mesh(near_miss.faces).local_to_model, near_miss.matrix)
        record = NearMissRecord(near_miss.part, near_miss.error, near_miss.faces, pose, near_miss.replaced_part)
        return encode_near_miss_record(record)

    collection[PROPERTY_NAME] = {
        "version": SCHEMA_VERSION,
        "tolerance": float(result.program.tolerance),
        "decoder": result.program.decoder,
        "size": snapshot.size,
        "source_faces": float(snapshot.instanced_face_count),
        "keeps_cages": snapshot.allows_live_modifiers,
        "notes": "\n".join(result.notes if notes is None else notes),
        "near_misses": {str(index): encode_near_miss(near_miss) for index, near_miss in enumerate(result.near_misses)},
        **{name: {} for name in ("parts", "sources", "branches")},
    }


def write_source_entry(
    collection: Collection, source: Object, proxy: Object | None, parent_collections: list[Collection]
) -> None:
    """Store a source object, the proxy that replaces it, if any, and the collections that contain it."""
    stored = get_result_record(collection)["sources"]
    stored[str(len(stored))] = {
        "object": source,
        "name": source.name,
        "stand_in": proxy,
        "homes": {str(index): parent for index, parent in enumerate(parent_collections) if not parent.is_embedded_data},
        "in_scene_collection": any(parent.is_embedded_data for parent in parent_collections),
        "had_fake_user": source.use_fake_user,
    }


def write_skipped_objects(collection: Collection, objects: dict[int, Object]) -> None:
    """Store the objects that were read with the sources but not replaced, by their index in the snapshot."""
    get_result_record(collection)["skipped"] = {str(index): obj for index, obj in objects.items()}


def get_snapshot_objects(collection: Collection) -> list[Object]:
    """Return the sources and the skipped objects, in the order that face indices assume."""
    objects = get_source_objects(collection)
    skipped = get_result_record(collection).get("skipped", {})
    for index in sorted(skipped, key=int):
        if skipped[index]:
            objects.insert(int(index), skipped[index])
    return objects


def get_source_entries(collection: Collection) -> list[Any]:
    """Return the stored entries of the source objects that still exist, in insertion order."""
    stored = get_result_record(collection)["sources"]
    return [stored[index] for index in sorted(stored, key=int) if stored[index].get("object")]


def _encode_record(record: InstanceRecord | NearMissRecord) -> dict[str, Any]:
    faces = _flatten_array(record.faces, np.int32)
    # Custom properties reject numpy scalars.
    part_index = int(record.part)  # pyrefly: ignore[unnecessary-type-conversion]
    return {"part": part_index, "error": float(record.error), "faces": faces, "pose": _flatten_array(record.pose)}


def _flatten_array(values: np.ndarray, dtype: type = np.float64) -> np.ndarray:
    return np.ascontiguousarray(values, dtype).ravel()


def _decode_faces(stored: Any) -> IntArray:
    return np.array(stored["faces"], np.int64)


def _decode_matrix(stored: Any) -> FloatArray:
    return np.array(stored, np.float64).reshape(4, 4)
