"""Storage of equal geometry once, for primitives that may differ in material, UVs or any other attribute."""

import copy
from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np

from progrip_core.geometry.arrays import BoolArray, IntArray

from .accessors import (
    TRIANGLES,
    AccessorReader,
    AccessorWriter,
    Attribute,
    PrimitiveArrays,
    get_corner_count,
    has_triangles,
    triangulate_indices,
)
from .compression import DRACO_EXTENSION
from .document import GltfDocument, JsonObject, get_extension, remove_extension
from .pruning import find_pinned_elements, find_unreferenced_elements, prune_document

CornerAttributes = dict[str, Attribute]  # by semantic, with one row for each triangle corner


@dataclass(frozen=True)
class SharingConfig:
    """Thresholds below which attribute values are stored once."""

    # Per component of a normal or tangent, about 0.1 degrees: above the noise of Blender's 16-bit custom normals.
    direction_tolerance: float = 2e-3
    # Per component of a UV: a few float32 roundings, and a hundredth of a pixel in an 8K texture.
    uv_tolerance: float = 1e-6
    # Distinct attribute values that are searched at one vertex. The corners that remain each get their own vertex.
    max_vertex_splits: int = 32


DEFAULT_CONFIG = SharingConfig()


def write_shared_geometry(
    writer: AccessorWriter,
    corner_vertices: IntArray,
    variants: list[CornerAttributes],
    config: SharingConfig = DEFAULT_CONFIG,
) -> list[JsonObject]:
    """Store several appearances of the same triangles with one index accessor and one position accessor.

    A vertex is split wherever any variant has a discontinuity. Other attributes are shared where they are equal.

    Args:
        writer: Receives the accessors.
        corner_vertices: (C,) labels that are equal for the corners that may share a vertex.
        variants: The attributes of each appearance, with equal POSITION values.
        config: Thresholds.

    Returns:
        The `attributes` and `indices` properties of each variant's primitive.
    """
    distinct: dict[tuple[str, bytes], Attribute] = {}
    first_keys: dict[str, tuple[str, bytes]] = {}
    variant_keys = []
    for variant in variants:
        keys = []
        for name, attribute in variant.items():
            key = first_keys.get(name)
            if key is None or not _are_attributes_close(name, distinct[key], attribute, config):
                key = (name, attribute.compute_digest())
                first_keys.setdefault(name, key)
                distinct.setdefault(key, attribute)
            keys.append(key)
        variant_keys.append(keys)

    channels = [(name, attribute) for (name, _), attribute in distinct.items()]
    vertex_corners, indices = _weld_corners(corner_vertices, channels, config)
    index_accessor = writer.add_indices(indices)
    accessors = {
        key: writer.add_attribute(key[0], values.select_rows(vertex_corners)) for key, values in distinct.items()
    }
    return [
        {"attributes": {key[0]: accessors[key] for key in keys}, "indices": index_accessor} for keys in variant_keys
    ]


def share_equal_geometry(
    document: GltfDocument, meshes: Iterable[JsonObject], config: SharingConfig = DEFAULT_CONFIG
) -> bool:
    """Give the same accessors to the primitives of `meshes` that have equal triangles, and return whether any did."""
    candidates: dict[object, list[JsonObject]] = {}
    for primitive in (primitive for mesh in meshes for primitive in mesh["primitives"]):
        if has_triangles(primitive) and "targets" not in primitive:
            positions = document.root["accessors"][primitive["attributes"]["POSITION"]]
            key = (get_corner_count(document, primitive), *positions.get("min", ()), *positions.get("max", ()))
            candidates.setdefault(key, []).append(primitive)

    reader = AccessorReader(document)
    writer = AccessorWriter(document)
    is_modified = False
    for primitives in filter(_has_separate_geometry, candidates.values()):
        groups: dict[bytes, list[tuple[JsonObject, PrimitiveArrays]]] = {}
        for primitive in primitives:
            indices, attributes = reader.read_primitive(primitive)
            corners = triangulate_indices(primitive, indices).ravel()
            digest = attributes["POSITION"].select_rows(corners).compute_digest()
            groups.setdefault(digest, []).append((primitive, PrimitiveArrays(corners, attributes)))
        for group in groups.values():
            if len(group[0][1].indices) and _has_separate_geometry([primitive for primitive, _ in group]):
                _share_group(writer, group, config)
                is_modified = True
    return is_modified


def share_document_geometry(document: GltfDocument, config: SharingConfig = DEFAULT_CONFIG) -> None:
    """Make a document store equal triangles once."""
    unreferenced = find_unreferenced_elements(document)
    pinned = find_pinned_elements(document)
    if share_equal_geometry(document, document.get_elements("meshes"), config):
        prune_document(document, unreferenced, pinned)


def _has_separate_geometry(primitives: list[JsonObject]) -> bool:
    return len({(primitive["attributes"]["POSITION"], primitive.get("indices")) for primitive in primitives}) > 1


def _share_group(
    writer: AccessorWriter, group: list[tuple[JsonObject, PrimitiveArrays]], config: SharingConfig
) -> None:
    first, first_arrays = group[0]
    variants = [
        {name: attribute.select_rows(arrays.indices) for name, attribute in arrays.attributes.items()}
        for _, arrays in group
    ]
    is_uniform = all(
        variant.keys() == variants[0].keys()
        and all(_are_attributes_close(name, variants[0][name], variant[name], config) for name in variant)
        for variant in variants[1:]
    )
    if is_uniform:  # The first primitive's data serves all, and keeps its compression.
        shared = {key: first[key] for key in ("attributes", "indices", "mode") if key in first}
        replacements = [copy.deepcopy(shared) for _ in group]
        compression = get_extension(first, DRACO_EXTENSION)
    else:
        replacements = write_shared_geometry(writer, first_arrays.indices, variants, config)
        compression = None
    for (primitive, _), replacement in zip(group, replacements, strict=True):
        primitive.pop("indices", None)
        if primitive.get("mode") != TRIANGLES:
            primitive.pop("mode", None)
        primitive.update(replacement)
        remove_extension(primitive, DRACO_EXTENSION)
        if compression:
            primitive.setdefault("extensions", {})[DRACO_EXTENSION] = dict(compression)


def _are_attributes_close(name: str, first: Attribute, second: Attribute, config: SharingConfig) -> bool:
    return first is second or (
        first.format == second.format and bool(_compare_components(name, first.values, second.values, config).all())
    )


def _compare_components(name: str, first: np.ndarray, second: np.ndarray, config: SharingConfig) -> BoolArray:
    """Return (N, width) whether two arrays of that shape are equal within the tolerance of their semantic."""
    if first.dtype.kind == "f" and name in ("NORMAL", "TANGENT"):
        return np.abs(first - second) <= config.direction_tolerance
    if first.dtype.kind == "f" and name.startswith("TEXCOORD_"):
        return np.abs(first - second) <= config.uv_tolerance
    return first == second


def _weld_corners(
    corner_vertices: IntArray, channels: list[tuple[str, Attribute]], config: SharingConfig
) -> tuple[IntArray, IntArray]:
    """Merge the corners at one vertex that agree in all channels.

    Returns:
        One corner (V,) of each merged vertex, and the merged vertex (C,) of each corner.
    """
    representatives = np.arange(len(corner_vertices), dtype=np.int64)
    pending = representatives.copy()
    vertex_corners = np.zeros(corner_vertices.max() + 1, np.int64)
    for _ in range(config.max_vertex_splits):
        if not len(pending):
            break
        vertices = corner_vertices[pending]
        vertex_corners[vertices[::-1]] = pending[::-1]
        candidates = vertex_corners[vertices]
        is_match = np.ones(len(pending), bool)
        for name, (values, _format) in channels:
            is_equal = _compare_components(name, values.take(pending, axis=0), values.take(candidates, axis=0), config)
            for column in is_equal.T:  # faster than a reduction along the short axis
                is_match &= column
        is_match |= pending == candidates  # NaN differs from itself.
        representatives[pending[is_match]] = candidates[is_match]
        pending = pending[~is_match]
    is_representative = representatives == np.arange(len(representatives))
    return np.flatnonzero(is_representative), (np.cumsum(is_representative, dtype=np.int64) - 1)[representatives]
