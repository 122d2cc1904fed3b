"""Conversion between 3MF metadata and custom properties."""

import re
from collections.abc import Mapping
from typing import Any

from ...bpy_utils.custom_properties import select_scalar_properties

_NAMESPACE = "urn:progrip:properties"  # for all names that the specification does not define
_STANDARD_NAMES = ("Title", "Designer", "Description", "LicenseTerms", "Rating", "CreationDate", "ModificationDate")
_NAMES_BY_PROPERTY = {"copyright": "Copyright"} | {name: name for name in _STANDARD_NAMES}
_PROPERTIES_BY_NAME = {name: property_name for property_name, name in _NAMES_BY_PROPERTY.items()}
_SCHEMA_TYPES = {str: "xs:string", float: "xs:double", int: "xs:integer", bool: "xs:boolean"}
_PARSERS = {"xs:double": float, "xs:integer": int, "xs:boolean": lambda text: text in ("true", "1")}
_XML_NAME = re.compile(r"[A-Za-z_][\w.-]*", re.ASCII)
_CONTROL_CHARACTER = re.compile(r"[\0-\x08\x0b\x0c\x0e-\x1f]")


def read_metadata(group: Any) -> tuple[dict[str, Any], list[str]]:
    """Return the custom properties in a metadata group, and the names of the entries of other programs."""
    properties: dict[str, Any] = {}
    foreign_names = []
    for entry in map(group.GetMetaData, range(group.GetMetaDataCount())):
        name = entry.GetName()
        if entry.GetNameSpace() == _NAMESPACE:
            properties[name] = _PARSERS.get(entry.GetType(), str)(entry.GetValue())
        elif entry.GetNameSpace():
            foreign_names.append(name)
        elif name != "Application":  # It names the producer of that file only.
            properties[_PROPERTIES_BY_NAME.get(name, name)] = entry.GetValue()
    return select_scalar_properties(properties), foreign_names


def write_metadata(group: Any, properties: Mapping[str, Any]) -> None:
    """Add the scalar properties whose names XML allows."""
    for name, value in properties.items():
        if _XML_NAME.fullmatch(name):
            text = format_text(str(value).lower() if isinstance(value, bool) else str(value))
            namespace = "" if name in _NAMES_BY_PROPERTY else _NAMESPACE
            group.AddMetaData(namespace, _NAMES_BY_PROPERTY.get(name, name), text, _SCHEMA_TYPES[type(value)], False)


def format_text(text: str) -> str:
    """Replace the characters that XML cannot hold."""
    return _CONTROL_CHARACTER.sub(" ", text)
