"""Switching between a result and its source. Only one is in the scene at a time, so no export contains both."""

from typing import Any

from bpy.types import Collection, Context

from progrip_core.errors import ProgripError

from ..bpy_utils import view_layer
from ..bpy_utils.accessors import get_view_layer
from ..bpy_utils.view_layer import ensure_object_mode
from . import queries, schema, source_objects

UNLINKED_OBJECTS_KEY = "shelf"


def is_source_shown(result: Collection) -> bool:
    """Return whether the sources are in the scene instead of the result's objects."""
    return UNLINKED_OBJECTS_KEY in schema.get_result_record(result)


def show_source(context: Context, result: Collection) -> None:
    """Unlink the result's objects and link its sources, unless they are already shown."""
    if is_source_shown(result):
        return
    if not schema.get_source_objects(result):
        raise ProgripError(f'"{result.name}" has no source in this file')
    ensure_object_mode(context)
    layer_objects = set(get_view_layer(context).objects)
    entries: list[Any] = [
        {"object": obj, "holder": collection, "hidden": obj in layer_objects and obj.hide_get()}
        for collection in schema.get_nested_collections(result)
        for obj in collection.objects
        if queries.is_generated_object(obj)
    ]
    schema.get_result_record(result)[UNLINKED_OBJECTS_KEY] = {str(index): entry for index, entry in enumerate(entries)}
    sources = source_objects.relink_sources(context, result)
    for entry in entries:
        entry["holder"].objects.unlink(entry["object"])
    view_layer.select_objects(context, sources)


def show_result(context: Context, result: Collection) -> None:
    """Reverse `show_source`, unless the result is already shown."""
    if not is_source_shown(result):
        return
    ensure_object_mode(context)
    stored = schema.get_result_record(result)[UNLINKED_OBJECTS_KEY]
    entries = [entry for entry in stored.values() if entry.get("object")]
    for entry in entries:
        collection = entry.get("holder") or result
        if entry["object"].name not in collection.objects:
            collection.objects.link(entry["object"])
    view_layer.hide_objects(context, [entry["object"] for entry in entries if entry["hidden"]])
    objects = [entry["object"] for entry in entries]
    del schema.get_result_record(result)[UNLINKED_OBJECTS_KEY]
    source_objects.unlink_sources(context, result)
    view_layer.select_objects(context, [obj for obj in objects if obj.type == "MESH"][:1])
