"""Removal of the meshes, materials, images and binary data that an edit left without users.

An unknown extension may refer to any element by its index. Such an element is pinned: it keeps its index and its data.
"""

import copy
import re
from collections.abc import Iterator
from typing import Any

from .accessors import AttributeFormat
from .compression import DRACO_EXTENSION, decode_view, replace_view_data
from .document import ALIGNMENT_BYTES, MESHOPT_EXTENSIONS, GltfDocument, JsonObject, get_extension

IndexSets = dict[str, set[int]]  # by the name of a top-level array
Reference = tuple[JsonObject, str]  # an object, and its property that holds an index

VARIANTS_EXTENSION = "KHR_materials_variants"
INSTANCING_EXTENSION = "EXT_mesh_gpu_instancing"

# Each collection is referenced only from earlier ones, or from collections that are never pruned.
_COLLECTIONS = ("meshes", "materials", "textures", "images", "accessors", "bufferViews")
# The extensions whose references to those collections are all listed in `_find_references`.
_KNOWN_EXTENSION = re.compile(
    "|".join([DRACO_EXTENSION, INSTANCING_EXTENSION, *MESHOPT_EXTENSIONS])
    + r"|KHR_materials_\w+|(KHR|EXT)_texture_(transform|basisu|webp|avif)|KHR_lights_punctual|KHR_xmp_json_ld"
    + r"|MSFT_texture_dds|EXT_mesh_features"
)
# The collections that an integer can index, by the ending of its property name. Any other name may index all of them.
_COLLECTIONS_BY_PROPERTY = {
    re.compile(r"bufferViews?$", re.IGNORECASE): ("bufferViews",),
    re.compile(r"accessors?$", re.IGNORECASE): ("accessors",),
    re.compile(r"mesh(es)?$", re.IGNORECASE): ("meshes",),
    re.compile(r"materials?$", re.IGNORECASE): ("materials",),
    re.compile(r"textures?$", re.IGNORECASE): ("textures",),
    re.compile(r"images?$", re.IGNORECASE): ("images",),
    re.compile(r"(nodes?|lights?|cameras?|count|version|texCoord)$", re.IGNORECASE): (),
}
_JSON_POINTER = re.compile(rf"/({'|'.join(_COLLECTIONS)})/(\d+)\b")


def validate_references(document: GltfDocument) -> None:
    """Raise IndexError if a known reference is out of range."""
    for collection in _COLLECTIONS:
        valid_indices = range(len(document.get_elements(collection)))
        for owner, key in _find_references(document, collection):
            if owner[key] not in valid_indices:
                raise IndexError(f'"{key}" is {owner[key]}, and there are {len(valid_indices)} {collection}')


def find_unreferenced_elements(document: GltfDocument) -> IndexSets:
    """Return the elements that have no known user. Taken before an edit, this tells pruning what to leave."""
    return {
        collection: set(range(len(document.get_elements(collection))))
        - {owner[key] for owner, key in _find_references(document, collection)}
        for collection in _COLLECTIONS
    }


def find_pinned_elements(document: GltfDocument) -> IndexSets:
    """Return the elements that a JSON pointer addresses, or that an unknown extension may refer to."""
    pinned: IndexSets = {collection: set() for collection in _COLLECTIONS}
    for name, extension in _find_extensions(document.root) if document.get_elements("extensionsUsed") else ():
        if name == "EXT_mesh_features":
            pinned["textures"] |= {value for key, value in _iterate_scalars(extension) if key == "index"}
        if _KNOWN_EXTENSION.fullmatch(name):
            continue
        for key, value in _iterate_scalars(extension):
            if isinstance(value, str) and (pointer := _JSON_POINTER.match(value)):
                pinned[pointer[1]].add(int(pointer[2]))
            elif type(value) is int:
                candidates = (names for pattern, names in _COLLECTIONS_BY_PROPERTY.items() if pattern.search(key))
                for collection in next(candidates, _COLLECTIONS):
                    pinned[collection].add(value)
    return {name: indices & set(range(len(document.get_elements(name)))) for name, indices in pinned.items()}


def prune_document(document: GltfDocument, unreferenced: IndexSets, pinned: IndexSets) -> int:
    """Remove the elements that lost their last user, and the byte ranges of removed accessors.

    Args:
        document: The edited document.
        unreferenced: The result of `find_unreferenced_elements` before the edit.
        pinned: The result of `find_pinned_elements` before the edit.

    Returns:
        The number of meshes, images, accessors and views that remain only because they are pinned.
    """
    retained_count = 0
    accessors_before = list(document.get_elements("accessors"))
    for collection in _COLLECTIONS:
        references = list(_find_references(document, collection))
        used = {owner[key] for owner, key in references} | unreferenced[collection]
        if collection not in ("materials", "textures"):
            retained_count += len(pinned[collection] - used)
        if collection == "bufferViews":
            _trim_views(document, accessors_before, references, pinned[collection])
        _compact_collection(document, collection, references, used | pinned[collection], pinned[collection])
    if not any(get_extension(primitive, DRACO_EXTENSION) for primitive in document.iterate_primitives()):
        document.remove_extension_declaration(DRACO_EXTENSION)
    return retained_count


def find_texture_infos(value: JsonObject) -> Iterator[Reference]:
    """Yield the owner and the property name of each textureInfo in a material and in its extensions."""
    for key, child in list(value.items()):
        if isinstance(child, dict) and key != "extras":
            if key.endswith("Texture") and "index" in child:
                yield value, key
            else:
                yield from find_texture_infos(child)


def _iterate_scalars(value: Any, key: str = "") -> Iterator[tuple[str, Any]]:
    """Yield each scalar in a JSON value with the name of the nearest enclosing property."""
    if isinstance(value, dict):
        for child_key, child in value.items():
            yield from _iterate_scalars(child, child_key)
    elif isinstance(value, list):
        for child in value:
            yield from _iterate_scalars(child, key)
    else:
        yield key, value


def _find_extensions(value: Any) -> Iterator[tuple[str, Any]]:
    if isinstance(value, list):
        for child in value:
            yield from _find_extensions(child)
    elif isinstance(value, dict):
        if isinstance(extensions := value.get("extensions"), dict):
            yield from extensions.items()
        for key, child in value.items():
            if key != "extras":
                yield from _find_extensions(child)


def _find_references(document: GltfDocument, collection: str) -> Iterator[Reference]:
    """Yield each known reference to an element of a collection."""
    get_elements = document.get_elements
    primitives = list(document.iterate_primitives())
    candidates: list[Reference] = []
    if collection == "meshes":
        candidates += [(node, "mesh") for node in get_elements("nodes")]
    elif collection == "materials":
        for primitive in primitives:
            mappings = (get_extension(primitive, VARIANTS_EXTENSION) or {}).get("mappings", [])
            candidates += [(owner, "material") for owner in (primitive, *mappings)]
    elif collection == "textures":
        for material in get_elements("materials"):
            candidates += [(owner[key], "index") for owner, key in find_texture_infos(material)]
    elif collection == "images":
        for texture in get_elements("textures"):
            candidates += [(owner, "source") for owner in (texture, *texture.get("extensions", {}).values())]
    elif collection == "accessors":
        maps = [
            (get_extension(node, INSTANCING_EXTENSION) or {}).get("attributes", {}) for node in get_elements("nodes")
        ]
        maps += [
            owner for primitive in primitives for owner in (primitive["attributes"], *primitive.get("targets", []))
        ]
        candidates += [(attribute_map, name) for attribute_map in maps for name in attribute_map]
        candidates += [(primitive, "indices") for primitive in primitives]
        candidates += [(skin, "inverseBindMatrices") for skin in get_elements("skins")]
        for animation in get_elements("animations"):
            candidates += [(sampler, key) for sampler in animation["samplers"] for key in ("input", "output")]
    else:
        owners = [*get_elements("accessors"), *get_elements("images")]
        owners += [owner["sparse"][key] for owner in owners if "sparse" in owner for key in ("indices", "values")]
        owners += [get_extension(primitive, DRACO_EXTENSION) or {} for primitive in primitives]
        candidates += [(owner, "bufferView") for owner in owners]
    return ((owner, key) for owner, key in candidates if key in owner)


def _compact_collection(
    document: GltfDocument, collection: str, references: list[Reference], retained: set[int], pinned: set[int]
) -> None:
    """Remove the elements that are not retained. Below a pinned index, a placeholder fills each gap."""
    elements = document.get_elements(collection)
    last_pinned = max(pinned, default=-1)
    for index in set(range(last_pinned)) - retained:
        if collection == "bufferViews":
            elements[index] = {"buffer": 0, "byteLength": ALIGNMENT_BYTES}
            document.view_data[index] = bytes(ALIGNMENT_BYTES)
        elif collection == "accessors":
            elements[index] = {"componentType": elements[index]["componentType"], "count": 1, "type": "SCALAR"}
        else:
            elements[index] = copy.deepcopy(elements[last_pinned])
    old_indices = [index for index in range(len(elements)) if index <= last_pinned or index in retained]
    new_indices = {old_index: new_index for new_index, old_index in enumerate(old_indices)}
    # The indices are read first, since several elements may hold the same JSON object.
    for (owner, key), new_index in zip(references, [new_indices[owner[key]] for owner, key in references], strict=True):
        owner[key] = new_index
    if collection == "bufferViews":
        document.view_data = [document.view_data[index] for index in old_indices]
    if old_indices:
        document.root[collection] = [elements[index] for index in old_indices]
    else:
        document.root.pop(collection, None)


def _trim_views(
    document: GltfDocument, accessors_before: list[JsonObject], references: list[Reference], pinned: set[int]
) -> None:
    """Cut the ranges of removed accessors out of the views that they shared with remaining ones."""
    remaining_ids = set(map(id, document.get_elements("accessors")))
    affected_views = {accessor.get("bufferView") for accessor in accessors_before if id(accessor) not in remaining_ids}
    view_users: dict[int, list[JsonObject]] = {}
    for owner, key in references:
        if owner[key] in affected_views and owner[key] not in pinned:
            view_users.setdefault(owner[key], []).append(owner)
    for view_index, users in view_users.items():
        if remaining_ids.issuperset(map(id, users)):
            _trim_view(document, view_index, users)


def _trim_view(document: GltfDocument, view_index: int, accessors: list[JsonObject]) -> None:
    data = decode_view(document, view_index)
    stride = document.root["bufferViews"][view_index].get("byteStride")
    ranges: list[list[int]] = []  # the disjoint [start, end) intervals that are retained
    removed_bytes = 0
    for accessor in sorted(accessors, key=lambda accessor: accessor.get("byteOffset", 0)):
        offset = accessor.get("byteOffset", 0)
        start = offset - offset % (stride or ALIGNMENT_BYTES)
        end = offset + (stride or AttributeFormat.from_accessor(accessor).element_bytes) * accessor["count"]
        end += -end % (stride or ALIGNMENT_BYTES)
        previous_end = ranges[-1][1] if ranges else 0
        if ranges and start <= previous_end:
            ranges[-1][1] = max(previous_end, end)
        else:
            removed_bytes += start - previous_end
            ranges.append([start, end])
        if removed_bytes:
            accessor["byteOffset"] = offset - removed_bytes
    if removed_bytes or ranges[-1][1] < len(data):
        replace_view_data(document, view_index, b"".join(data[start:end] for start, end in ranges))
