"""Copying of custom properties and asset metadata between datablocks."""

from collections.abc import Iterable, Mapping
from contextlib import suppress
from typing import Any

import bpy

from .compat import get_registered_properties

RECORD_PROPERTY = "progrip"  # The custom property that holds the add-on's own records.
_MAX_NAME_BYTES = 63
_MAX_INTEGER = 2**31 - 1


def get_custom_property_names(datablock: Any) -> list[str]:
    """Return the names of the user's custom properties, without those that add-ons register."""
    return [name for name in datablock.keys() if not _is_registered(datablock, name)]  # noqa: SIM118 (not iterable)


def select_scalar_properties(properties: Mapping[str, Any]) -> dict[str, Any]:
    """Return the strings, numbers and booleans that fit in a custom property."""
    return {
        name: value
        for name, value in properties.items()
        if len(name.encode()) <= _MAX_NAME_BYTES
        and (isinstance(value, str | float) or (isinstance(value, int) and abs(value) <= _MAX_INTEGER))
    }


def copy_custom_properties(source: Any, target: Any, names: Iterable[str]) -> None:
    """Copy the named custom properties with their descriptions, ranges, subtypes and override flags."""
    for name in names:
        target[name] = source[name]
        with suppress(TypeError):  # Groups and lists have no user interface data.
            target.id_properties_ui(name).update_from(source.id_properties_ui(name))
        path = f'["{bpy.utils.escape_identifier(name)}"]'
        if source.is_property_overridable_library(path):
            target.property_overridable_library_set(path, True)


def copy_registered_properties(source: Any, target: Any) -> bool:
    """Copy the properties that add-ons register, such as those of Cycles, and return whether any is set."""
    values = {name: value for name, value in get_registered_properties(source).items() if _is_registered(source, name)}
    for name, value in values.items():
        get_registered_properties(target, create=True)[name] = value
    return bool(values)


def is_property_equal(first: Any, second: Any, name: str) -> bool:
    """Return whether a custom property that both datablocks have has the same value in each."""
    return _to_python(first[name]) == _to_python(second[name])


def copy_asset_data(source: Any, target: Any) -> None:
    """If the source is an asset, mark the target as one with the same metadata and preview."""
    if not source.asset_data:
        return
    target.asset_mark()
    target.asset_data = source.asset_data
    if source.preview and all(source.preview.image_size):
        preview = target.preview_ensure()
        preview.image_size = source.preview.image_size[:]
        preview.image_pixels = source.preview.image_pixels[:]


def _is_registered(datablock: Any, name: str) -> bool:
    field = datablock.bl_rna.properties.get(name)
    return field is not None and field.is_runtime


def _to_python(value: Any) -> Any:
    if isinstance(value, list):
        return list(map(_to_python, value))
    if hasattr(value, "to_dict"):
        return value.to_dict()
    return value.to_list() if hasattr(value, "to_list") else value
