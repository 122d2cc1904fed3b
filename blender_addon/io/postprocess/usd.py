"""Visibility, the origin and scene properties in an exported USD stage, and its inventory."""

from collections.abc import Generator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import bpy

from ..file_additions import FileAdditions, read_scalar_properties
from ..inventory import Feature, Inventory
from ..usd.openusd import Gf, Usd, UsdGeom
from ..usd.sharing import share_layer_geometry

_PROPERTY_PREFIX = "userProperties:"
_OBJECT_NAME_ATTRIBUTE = "userProperties:blender:object_name"
_DATA_NAME_ATTRIBUTE = "userProperties:blender:data_name"
_FEATURES_BY_TYPE = {"Camera": Feature.CAMERA, "Material": Feature.MATERIAL, "BlendShape": Feature.SHAPE_KEY}


@contextmanager
def register_export_hook(additions: FileAdditions, scene: Any) -> Generator[None]:
    """Make the exporter author the additions and share equal geometry, since a .usdz cannot be edited afterward."""
    hidden_names = {obj.name for obj in additions.hidden_objects}
    scene_properties = read_scalar_properties(scene)

    class ExportHook(bpy.types.USDHook):
        bl_idname = "progrip_export"
        bl_label = "ProGRIP"

        @staticmethod
        def on_export(export_context: Any) -> bool:
            _complete_stage(export_context.get_stage(), additions.origin.tolist(), hidden_names)
            layer = export_context.get_stage().GetRootLayer()
            share_layer_geometry(layer)
            if scene_properties:
                layer.customLayerData |= scene_properties
            return True

    bpy.utils.register_class(ExportHook)  # pyrefly: ignore[bad-argument-type]
    try:
        yield
    finally:
        bpy.utils.unregister_class(ExportHook)  # pyrefly: ignore[bad-argument-type]


def read_usd_inventory(path: Path) -> Inventory:
    """List the features in a USD file."""
    stage = Usd.Stage.Open(str(path))
    is_animated = stage.HasAuthoredTimeCodeRange()
    inventory = Inventory()
    inventory.add_names(Feature.CUSTOM_PROPERTY, stage.GetRootLayer().customLayerData)
    for prim in stage.TraverseAll():
        type_name = prim.GetTypeName()
        names = [prim.GetName(), prim.GetAttribute(_DATA_NAME_ATTRIBUTE).Get() or ""]
        inventory.add_names(Feature.OBJECT, [prim.GetName(), _get_object_name(prim)])
        if feature := Feature.LIGHT if type_name.endswith("Light") else _FEATURES_BY_TYPE.get(type_name):
            inventory.add_names(feature, names)
        if prim.IsA(UsdGeom.Boundable):
            inventory.add_names(Feature.GEOMETRY, [_get_object_name(prim.GetParent())])
        for name in prim.GetAuthoredPropertyNames():
            if name.startswith(_PROPERTY_PREFIX) or (
                ":" in name and not name.startswith(("primvars:", "inputs:", "xformOp:"))
            ):
                inventory.add_names(Feature.CUSTOM_PROPERTY, [name.removeprefix(_PROPERTY_PREFIX)])
            elif name == "primvars:st":  # the active UV map, renamed
                inventory.unnamed_features.add(Feature.UV_MAP)
            elif name.startswith("primvars:"):
                for layer_feature in (Feature.UV_MAP, Feature.COLOR_ATTRIBUTE, Feature.ATTRIBUTE, Feature.VERTEX_GROUP):
                    inventory.add_names(layer_feature, [name.removeprefix("primvars:")])
            elif name in ("inputs:file", "inputs:texture:file") and (asset := prim.GetAttribute(name).Get()):
                inventory.add_names(Feature.TEXTURE, [asset.path])
        has_settings = is_animated and type_name.endswith(("Light", "Camera", "Xform"))
        if has_settings and any(map(_is_animated_setting, prim.GetAuthoredAttributes())):
            inventory.add_names(Feature.ANIMATED_SETTINGS, [*names, _get_object_name(prim)])
    if is_animated:
        inventory.unnamed_features.add(Feature.ACTIVE_ANIMATION)
    return inventory


def _complete_stage(stage: Any, origin: list[float], hidden_names: set[str]) -> None:
    if any(origin):
        UsdGeom.Xformable(stage.GetDefaultPrim()).AddTranslateOp(opSuffix="origin").Set(Gf.Vec3d(*origin))
    for prim in stage.Traverse() if hidden_names else ():
        if _get_object_name(prim) not in hidden_names:
            continue
        # Unlike in Blender, visibility is inherited, so an object with child objects hides only its data.
        data_prims = [child for child in prim.GetChildren() if not _get_object_name(child)]
        for hidden_prim in [prim] if len(data_prims) == len(prim.GetChildren()) else data_prims:
            UsdGeom.Imageable(hidden_prim).CreateVisibilityAttr().Set(UsdGeom.Tokens.invisible)


def _is_animated_setting(attribute: Any) -> bool:
    return not attribute.GetName().startswith("xformOp") and attribute.ValueMightBeTimeVarying()


def _get_object_name(prim: Any) -> str:
    return prim.GetAttribute(_OBJECT_NAME_ATTRIBUTE).Get() or ""
