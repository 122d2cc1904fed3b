"""Visibility, the origin and scene properties in an exported FBX file, and its inventory."""

from pathlib import Path, PureWindowsPath
from typing import Any

from progrip_core.geometry.arrays import FloatArray

from ..fbx_document import (
    NAME_SEPARATOR,
    FbxElement,
    create_element,
    find_elements,
    get_properties,
    read_binary_document,
    set_property,
    write_document,
)
from ..file_additions import ROOT_NODE_NAME, FileAdditions, read_scalar_properties
from ..georeference import Y_UP_TO_Z_UP
from ..inventory import Feature, Inventory

_SCENE_ROOT_ID = 0
_SCENE_INFO_PATH = (b"FBXHeaderExtension", b"SceneInfo")
# By Python type: a property's FBX type, label and type code.
_PROPERTY_TYPES = {
    str: (b"KString", b"", "S"),
    float: (b"double", b"Number", "D"),
    int: (b"int", b"Integer", "I"),
    bool: (b"bool", b"", "I"),
}
_FEATURES_BY_RECORD = {
    (b"Model", b"Mesh"): Feature.GEOMETRY,
    (b"NodeAttribute", b"Camera"): Feature.CAMERA,
    (b"NodeAttribute", b"Light"): Feature.LIGHT,
    (b"Material", b""): Feature.MATERIAL,
    (b"Deformer", b"BlendShapeChannel"): Feature.SHAPE_KEY,
}
_FEATURES_BY_LAYER = {b"LayerElementUV": Feature.UV_MAP, b"LayerElementColor": Feature.COLOR_ATTRIBUTE}


def complete_fbx(path: Path, additions: FileAdditions, scene: Any) -> None:
    """Write the additions and the scene's properties to a file that was exported from `scene`."""
    scene_properties = read_scalar_properties(scene)
    if not (additions.origin.any() or additions.hidden_objects or scene_properties):
        return
    from io_scene_fbx import fbx_utils  # importable only after bpy has started

    document = read_binary_document(path)
    hidden_names = {obj.name for obj in additions.hidden_objects}
    for model in find_elements(document.root, b"Objects", b"Model"):
        if _get_name(model) in hidden_names:
            set_property(model, (b"Visibility", b"Visibility", b"", b"A"), "D", 0.0)
    (scene_info,) = find_elements(document.root, *_SCENE_INFO_PATH)
    for name, value in scene_properties.items():
        type_name, label, type_code = _PROPERTY_TYPES[type(value)]
        stored_value = value.encode() if isinstance(value, str) else value
        set_property(scene_info, (name.encode(), type_name, label, b"U"), type_code, stored_value)
    if additions.origin.any():
        _insert_root(document.root, Y_UP_TO_Z_UP.T @ additions.origin * fbx_utils.units_blender_to_fbx_factor(scene))
    write_document(document, path)


def read_fbx_inventory(path: Path) -> Inventory:
    """List the features in a binary FBX file."""
    root = read_binary_document(path).root
    records = find_elements(root, b"Objects")[0].elems
    inventory = Inventory()
    for record in (*records, *find_elements(root, *_SCENE_INFO_PATH)):
        user_names = (name.decode() for name, entry in get_properties(record).items() if b"U" in entry.props[3])
        inventory.add_names(Feature.CUSTOM_PROPERTY, user_names)
    for record in records:
        name = _get_name(record)
        if feature := _FEATURES_BY_RECORD.get((record.id, record.props[2])):
            inventory.add_names(feature, [name])
        if record.id == b"Model":
            inventory.add_names(Feature.OBJECT, [name])
        elif record.id == b"AnimationStack":  # One take holds the scene's animation, or one holds each action.
            inventory.unnamed_features.add(Feature.ANIMATION)
        for element in record.elems:
            if element.id == b"RelativeFilename":
                inventory.add_names(Feature.TEXTURE, [name, PureWindowsPath(element.props[0].decode()).name])
            elif layer_feature := _FEATURES_BY_LAYER.get(element.id):
                inventory.add_names(layer_feature, [find_elements(element, b"Name")[0].props[0].decode()])
    return inventory


def _insert_root(root: FbxElement, translation: FloatArray) -> None:
    """Parent all top-level models to a new one with the (3,) `translation`."""
    records = find_elements(root, b"Objects")[0].elems
    model_id = min(set(range(1, len(records) + 2)) - {record.props[0] for record in records})
    model = create_element(b"Model", "LSS", model_id, ROOT_NODE_NAME.encode() + NAME_SEPARATOR + b"Model", b"Null")
    model.elems.append(create_element(b"Version", "I", 232))
    set_property(model, (b"Lcl Translation", b"Lcl Translation", b"", b"A"), "DDD", *translation.tolist())
    records.append(model)
    connections = find_elements(root, b"Connections")[0].elems
    for connection in connections:
        if connection.props[2] == _SCENE_ROOT_ID:
            connection.props[2] = model_id
    connections.append(create_element(b"C", "SLL", b"OO", model_id, _SCENE_ROOT_ID))


def _get_name(record: FbxElement) -> str:
    return record.props[1].partition(NAME_SEPARATOR)[0].decode(errors="replace")
