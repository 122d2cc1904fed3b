"""Collection instances, and the light linking state that a collection stores for each member."""

from collections.abc import Iterable
from typing import Any

from bpy.types import Collection, Object


def collect_instanced_objects(objects: Iterable[Object]) -> list[Object]:
    """Return the contents of the collections that the objects instance, directly or through other instances."""
    instanced: dict[Object, None] = {}
    visited: set[Collection] = set()
    queue = list(objects)
    for obj in queue:
        if obj.instance_type == "COLLECTION" and (root := obj.instance_collection) and root not in visited:
            visited.add(root)
            members = [member for collection in (root, *root.children_recursive) for member in collection.objects]
            instanced |= dict.fromkeys(members)
            queue += members
    return list(instanced)


def find_light_excluded_objects(collection: Any) -> set[Object]:
    """Return the objects whose light linking state in the collection is EXCLUDE."""
    pairs = zip(collection.objects, collection.collection_objects, strict=True)
    return {obj for obj, entry in pairs if entry.light_linking.link_state == "EXCLUDE"}


def exclude_from_light_linking(collection: Any, member: Object | Collection) -> None:
    """Set the light linking state of an object or a child of the collection to EXCLUDE."""
    if isinstance(member, Collection):
        entry = collection.collection_children[collection.children[:].index(member)]
    else:
        entry = collection.collection_objects[collection.objects[:].index(member)]
    entry.light_linking.link_state = "EXCLUDE"
