"""Unlinking, reading, restoring and deleting the source objects of a result."""

from collections.abc import Iterable
from functools import cache
from typing import Any

import bpy
from bpy.types import Collection, Context, Object

from progrip_core.errors import ProgripError
from progrip_core.settings import Settings

from ..bpy_utils.collection_membership import exclude_from_light_linking, find_light_excluded_objects
from ..bpy_utils.datablocks import DISCARDED_MESH_NAME, get_base_name
from ..bpy_utils.parenting import (
    FOLLOWER_CONSTRAINT_NAME,
    FollowerMap,
    detach_from_parent,
    group_children_by_parent,
    reattach_to_parent,
    transfer_child,
)
from ..bpy_utils.point_instancing import INSTANCER_GROUP_PROPERTY
from ..bpy_utils.references import retarget_references
from ..bpy_utils.view_layer import hide_objects
from ..extraction.reader import read_snapshot
from ..extraction.snapshot import SceneSnapshot
from ..materials.texture_coordinates import ORIGINAL_MATERIAL_PROPERTY, replace_unused_original_materials
from .schema import (
    BAKED_PROPERTY,
    OVERRIDE_GROUP_PROPERTY,
    PATTERN_GROUP_PROPERTY,
    get_result_collections,
    get_result_objects,
    get_result_record,
    get_snapshot_objects,
    get_source_entries,
    get_source_objects,
    has_record,
    write_skipped_objects,
)


def read_source_snapshot(context: Any, collection: Collection) -> SceneSnapshot:
    """Read the result's sources with the modifier handling that was used to build it."""
    settings = Settings(geometry="source" if get_result_record(collection)["keeps_cages"] else "implicit")
    if not get_source_objects(collection):
        raise ProgripError(f'The source of "{collection.name}" is no longer in this file')
    return read_snapshot(context, get_snapshot_objects(collection), settings)


def unlink_sources(context: Any, collection: Collection) -> None:
    """Remove the sources from the scene, since exporters include hidden objects. Their users move to the proxies."""
    entries = get_source_entries(collection)
    children = group_children_by_parent()
    layer_objects = set(context.view_layer.objects)
    sources = {entry["object"] for entry in entries}
    for entry in entries:
        entry["hidden"] = entry["object"] in layer_objects and entry["object"].hide_get()
    excluded_objects = cache(find_light_excluded_objects)
    for entry in entries:
        homes = entry["homes"].items()
        entry["light_excluded"] = {
            key: home for key, home in homes if home and entry["object"] in excluded_objects(home)
        }
    followers: FollowerMap = {}
    for entry in entries:
        source = entry["object"]
        proxy = entry.get("stand_in")
        source.use_fake_user = True
        if source.parent and source.parent not in sources and FOLLOWER_CONSTRAINT_NAME not in source.parent.constraints:
            detach_from_parent(source, followers)
        for parent_collection in _get_source_collections(context, entry):
            if source.name in parent_collection.objects:
                parent_collection.objects.unlink(source)
        for child in children.get(source, ()) if proxy else ():
            if child not in sources:
                transfer_child(child, proxy)
    retarget_references({entry["object"]: entry["stand_in"] for entry in entries if entry.get("stand_in")}, sources)
    _remove_unused_followers()


def relink_sources(context: Any, collection: Collection) -> list[Object]:
    """Reverse `unlink_sources` without removing the result, and return the sources."""
    entries = get_source_entries(collection)
    children = group_children_by_parent()
    generated = {obj for obj in get_result_objects(collection) if has_record(obj)}
    for entry in entries:
        source = entry["object"]
        for parent_collection in _get_source_collections(context, entry) or [context.scene.collection]:
            if source.name not in parent_collection.objects:
                parent_collection.objects.link(source)
        for parent_collection in filter(None, entry.get("light_excluded", {}).values()):
            exclude_from_light_linking(parent_collection, source)
        reattach_to_parent(source)
        source.use_fake_user = bool(entry["had_fake_user"])
        for child in children.get(entry.get("stand_in"), ()):
            if child not in generated:
                transfer_child(child, source)
    retarget_references({entry["stand_in"]: entry["object"] for entry in entries if entry.get("stand_in")}, generated)
    _remove_unused_followers()
    hide_objects(context, [entry["object"] for entry in entries if entry.get("hidden")])
    return [entry["object"] for entry in entries]


def restore_sources(context: Any, collection: Collection) -> list[Object]:
    """Delete the result, restore its sources to their original state, and return them."""
    if not (restored := relink_sources(context, collection)):
        raise ProgripError(f'The source of "{collection.name}" is no longer in this file')
    names = [entry["name"] for entry in get_source_entries(collection)]
    result_objects = get_result_objects(collection)
    for obj in result_objects:
        if not has_record(obj) and len(obj.users_collection) == 1:  # Added by the user.
            context.scene.collection.objects.link(obj)
    generated = [obj for obj in result_objects if has_record(obj)]
    meshes = {obj.data for obj in generated if obj.data}
    meshes |= {data for data in bpy.data.meshes if data.name.startswith(DISCARDED_MESH_NAME)}
    bpy.data.batch_remove([*generated, *get_result_collections(collection)])
    # Each removal can leave the datablocks of a later one without users.
    _remove_unused(meshes)
    _remove_unused(_find_marked(bpy.data.node_groups, PATTERN_GROUP_PROPERTY))
    _remove_unused(_find_marked(bpy.data.node_groups, OVERRIDE_GROUP_PROPERTY, INSTANCER_GROUP_PROPERTY))
    _remove_unused(_find_marked(bpy.data.materials, ORIGINAL_MATERIAL_PROPERTY))
    _remove_unused(_find_marked(bpy.data.node_groups, BAKED_PROPERTY))
    _remove_unused(_find_marked(bpy.data.images, BAKED_PROPERTY))
    for source, name in zip(restored, names, strict=True):
        source.name = name
    return restored


def delete_sources(collection: Collection) -> None:
    """Delete the sources, except those that other datablocks reference, and give their names to the proxies."""
    entries = [(entry["object"], entry["name"], entry.get("stand_in")) for entry in get_source_entries(collection)]
    get_result_record(collection)["sources"] = {}
    write_skipped_objects(collection, {})
    sources = {source for source, _, _ in entries}
    for source, name, proxy in entries:
        source.use_fake_user = False
        if proxy:
            source.name = f"{name} source"
            proxy.name = name
    ignorable_users = sources | {scene for scene in bpy.data.scenes if sources.isdisjoint(scene.objects)}
    user_map = bpy.data.user_map(subset=list(sources))
    unused: list[Any] = [source for source, users in user_map.items() if users <= ignorable_users]
    for source in sources.difference(unused):
        source.use_fake_user = True  # Most pointers do not count as users, and a file omits what has none.
    meshes = {source.data for source in unused}
    mesh_names = {
        proxy.data: source.data.name
        for source, _, proxy in entries
        if proxy and proxy.data and get_base_name(proxy.data) == get_base_name(source.data)
    }
    bpy.data.batch_remove(unused)
    _remove_unused_followers()
    _remove_unused(meshes)
    used_names = set(bpy.data.meshes.keys())
    for data, name in mesh_names.items():
        if name not in used_names:
            data.name = name
    replace_unused_original_materials()


def _find_marked(datablocks: Iterable[Any], *property_names: str) -> list[Any]:
    return [datablock for datablock in datablocks if any(map(datablock.get, property_names))]


def _remove_unused(datablocks: Iterable[Any]) -> None:
    bpy.data.batch_remove([datablock for datablock in datablocks if not datablock.users])


def _remove_unused_followers() -> None:
    followers = [obj for obj in bpy.data.objects if FOLLOWER_CONSTRAINT_NAME in obj.constraints]
    children = group_children_by_parent() if followers else {}
    if unused := [follower for follower in followers if follower not in children]:
        bpy.data.batch_remove(unused)


def _get_source_collections(context: Any, entry: Any) -> list[Collection]:
    collections = [collection for collection in entry["homes"].values() if collection]
    if entry["in_scene_collection"]:
        collections.append(context.scene.collection)
    return collections


def read_validated_source_snapshot(context: Context, result: Collection) -> SceneSnapshot:
    """Read the result's sources, and raise ProgripError if their face count has changed since the build."""
    snapshot = read_source_snapshot(context, result)
    if snapshot.instanced_face_count != get_result_record(result)["source_faces"]:
        raise ProgripError(f'The source of "{result.name}" has been edited since. Press Run Again first')
    return snapshot
