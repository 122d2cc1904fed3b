"""A layer of overrides that carries visibility, origin, names and time range through the USD importer."""

import math
from pathlib import Path
from typing import Any

import numpy as np

from ..bpy_utils.compat import has_usd_unit_conversion
from ..bpy_utils.custom_properties import select_scalar_properties
from .georeference import Y_UP_TO_Z_UP, TransformNode, compute_node_shifts
from .inventory import format_names
from .preflight.common import PreflightResult
from .usd.openusd import Gf, Sdf, Tf, Usd, UsdGeom
from .usd.specs import write_attribute
from .usd_completion import NAME_PROPERTY
from .visibility import HIDDEN_PROPERTY


def write_override_layer(result: PreflightResult, layer_path: Path) -> None:
    """If the stage at `result.path` needs overrides, redirect `result` to a layer above it."""
    try:
        stage = Usd.Stage.Open(str(result.path))
    except Tf.ErrorException:
        return  # The importer reports the cause.
    prims = [prim for prim in stage.Traverse() if prim.IsA(UsdGeom.Imageable)]
    hidden_paths = [prim.GetPath() for prim in prims if _is_always_invisible(prim)]
    helper_names = [prim.GetName() for prim in prims if prim.GetAttribute("purpose").Get() in ("guide", "proxy")]
    if helper_names:
        result.notes.append(f"Not in the output: guide and proxy prims {format_names(helper_names)}.")
    origin, shifts = compute_node_shifts(_read_hierarchy(prims))
    result.scene_properties = select_scalar_properties(stage.GetRootLayer().customLayerData)
    result.frame_rate = stage.GetTimeCodesPerSecond()
    all_prims = list(stage.Traverse(Usd.TraverseInstanceProxies()))
    merged_paths = [prim.GetPath() for prim in all_prims if _may_lose_name(prim)]
    time_range = _compute_time_range(stage, all_prims)
    if not (hidden_paths or shifts or merged_paths or time_range):
        return

    layer = Sdf.Layer.CreateNew(str(layer_path))
    source_root = stage.GetRootLayer().pseudoRoot
    for key in set(source_root.ListInfoKeys()) - {"subLayers", "subLayerOffsets"}:
        layer.pseudoRoot.SetInfo(key, source_root.GetInfo(key))
    layer.subLayerPaths.append(str(result.path.absolute()))
    if time_range:
        layer.startTimeCode, layer.endTimeCode = time_range
    for prim in filter(Usd.Prim.IsInstance, all_prims):  # The descendants of an instance accept no overrides.
        Sdf.CreatePrimInLayer(layer, prim.GetPath()).instanceable = False
    for path in merged_paths:
        spec = Sdf.CreatePrimInLayer(layer, path)
        write_attribute(spec, f"userProperties:{NAME_PROPERTY}", Sdf.ValueTypeNames.String, path.name).custom = True
    edited_stage = Usd.Stage.Open(layer)
    for prim in map(edited_stage.GetPrimAtPath, hidden_paths):
        UsdGeom.Imageable(prim).GetVisibilityAttr().Set(UsdGeom.Tokens.inherited)
        prim.CreateAttribute(f"userProperties:{HIDDEN_PROPERTY}", Sdf.ValueTypeNames.Bool).Set(True)
    for index, shift in shifts.items():
        if xformable := UsdGeom.Xformable(edited_stage.GetPrimAtPath(prims[index].GetPath())):
            operations = xformable.GetOrderedXformOps()
            translation = xformable.AddTranslateOp(opSuffix="progrip")
            translation.Set(Gf.Vec3d(*shift.tolist()))
            xformable.SetXformOpOrder([translation, *operations], xformable.GetResetXformStack())
    layer.Save()
    result.path = layer_path
    result.origin = Y_UP_TO_Z_UP @ origin if UsdGeom.GetStageUpAxis(stage) == UsdGeom.Tokens.y else origin
    result.origin *= UsdGeom.GetStageMetersPerUnit(stage) if has_usd_unit_conversion() else 1


def _may_lose_name(prim: Any) -> bool:
    """Return whether the importer may merge an Xform into its only child, whose name the object would get."""
    children = prim.GetFilteredChildren(Usd.TraverseInstanceProxies()) if prim.IsA(UsdGeom.Xform) else []
    return len(children) == 1 and not children[0].IsA(UsdGeom.Xform) and children[0].GetName() != prim.GetName()


def _compute_time_range(stage: Any, prims: list[Any]) -> tuple[int, int] | None:
    """Return the time codes that enclose the stage's range and all transform samples, or None without samples."""
    times = [time for prim in prims if prim.IsA(UsdGeom.Xformable) for time in UsdGeom.Xformable(prim).GetTimeSamples()]
    if times and stage.HasAuthoredTimeCodeRange():
        times += [stage.GetStartTimeCode(), stage.GetEndTimeCode()]
    return (math.floor(min(times)), math.ceil(max(times))) if times else None


def _is_always_invisible(prim: Any) -> bool:
    attribute = prim.GetAttribute("visibility")
    return attribute.Get() == UsdGeom.Tokens.invisible and not attribute.ValueMightBeTimeVarying()


def _read_hierarchy(prims: list[Any]) -> list[TransformNode]:
    indices = {prim.GetPath(): index for index, prim in enumerate(prims)}
    nodes = []
    for prim in prims:
        xformable = UsdGeom.Xformable(prim)
        ancestor_indices = (indices[path] for path in reversed(prim.GetPath().GetPrefixes()[:-1]) if path in indices)
        parent_index = None if xformable and xformable.GetResetXformStack() else next(ancestor_indices, None)
        matrix = np.array(xformable.GetLocalTransformation(Usd.TimeCode.EarliestTime())).T if xformable else np.eye(4)
        has_content = prim.IsInstance() or prim.IsA(UsdGeom.Boundable)
        is_static_group = not xformable or not (has_content or xformable.TransformMightBeTimeVarying())
        nodes.append(TransformNode(parent_index, matrix, has_content, is_static_group and bool(prim.GetChildren())))
    return nodes
