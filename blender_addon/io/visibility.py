"""Which objects an exported file marks as hidden, and which objects an imported file does."""

from collections.abc import Iterable, Iterator
from typing import Any

from ..bpy_utils.parenting import group_children_by_parent
from .animation import get_active_data_paths

HIDDEN_PROPERTY = "progrip_hidden"  # Marks a hidden subtree in the copy of a file that is imported.


def find_invisible_objects(view_layer: Any, objects: Iterable[Any]) -> set[Any]:
    """Return the objects that the viewport or render always omits. Unlike `visible_get`, this ignores Local View."""
    shown_objects = set(_iterate_shown_objects(view_layer.layer_collection))
    return {
        obj
        for obj in objects
        if (obj not in shown_objects or obj.hide_render or obj.hide_viewport or obj.hide_get(view_layer=view_layer))
        and not any(path.startswith("hide_") for path in get_active_data_paths(obj))
    }


def hide_marked_objects(scene: Any) -> None:
    """Hide the objects that have HIDDEN_PROPERTY, on themselves or on their data, with all their descendants."""
    queue = [obj for obj in scene.objects if HIDDEN_PROPERTY in obj or (obj.data and HIDDEN_PROPERTY in obj.data)]
    children = group_children_by_parent() if queue else {}
    for obj in queue:
        queue += children.pop(obj, [])
        obj.hide_render = True
        obj.hide_set(True)
        for datablock in filter(None, (obj, obj.data)):
            datablock.pop(HIDDEN_PROPERTY, None)


def _iterate_shown_objects(layer_collection: Any) -> Iterator[Any]:
    collection = layer_collection.collection
    if layer_collection.hide_viewport or collection.hide_viewport or collection.hide_render:
        return
    if not layer_collection.exclude:
        yield from collection.objects
    for child in layer_collection.children:
        yield from _iterate_shown_objects(child)
