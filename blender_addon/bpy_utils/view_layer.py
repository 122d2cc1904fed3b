"""Object mode, visibility and selection in the view layer."""

from collections.abc import Generator, Iterable
from contextlib import contextmanager
from typing import Any

import bpy
from bpy.types import Context, Object

from .accessors import get_view_layer
from .datablocks import DatablockTracker


def ensure_object_mode(context: Any) -> None:
    """Switch to Object Mode, since mesh data is stale in Edit Mode and Sculpt Mode."""
    if context.mode != "OBJECT":
        bpy.ops.object.mode_set(mode="OBJECT")


def find_hidden_objects(context: Any, objects: Iterable[Object]) -> set[Object]:
    """Return the objects that are invisible or outside the view layer."""
    context.view_layer.update()
    layer_objects = set(context.view_layer.objects)
    return {obj for obj in objects if obj not in layer_objects or not obj.visible_get()}


@contextmanager
def create_visible_duplicates(context: Any, objects: Iterable[Object]) -> Generator[dict[Object, Object], None, None]:
    """Yield temporary duplicates by original. Blender evaluates neither modifiers nor transforms of hidden objects."""
    tracker = DatablockTracker()
    try:
        duplicates = {obj: tracker.track_datablock(obj.copy()) for obj in objects}
        for duplicate in duplicates.values():
            duplicate.hide_viewport = False
            context.scene.collection.objects.link(duplicate)
        yield duplicates
    finally:
        tracker.remove_datablocks()


def hide_objects(context: Any, objects: list[Object]) -> None:
    """Hide those of the objects that are in the view layer."""
    if objects:
        context.view_layer.update()
        for obj in set(objects) & set(context.view_layer.objects):
            obj.hide_set(True)


def select_objects(context: Context, objects: Iterable[Object]) -> None:
    """Replace the selection with the visible ones among the objects, and make the first active."""
    view_layer = get_view_layer(context)
    view_layer.update()
    for obj in context.selected_objects or ():
        obj.select_set(False)
    layer_objects = set(view_layer.objects)
    visible = [obj for obj in objects if obj in layer_objects and obj.visible_get()]
    for obj in visible:
        obj.select_set(True)
    if visible:
        view_layer.objects.active = visible[0]
