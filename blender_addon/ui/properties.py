"""Conversion settings as Blender properties. The scene stores them, and operator arguments override them."""

from dataclasses import replace
from typing import Any

import bpy
from bpy.props import BoolProperty, EnumProperty, FloatProperty, IntProperty
from bpy.types import PropertyGroup

from progrip_core.settings import Settings

from ..bpy_utils import datablocks
from ..options import BuildOptions
from ..preferences import get_network_settings
from . import selection, summary
from .widgets import request_redraw

PART_FACES_PROPERTY_OPTIONS: dict[str, Any] = {
    "name": "Resolution",
    "description": "The most triangles in one rebuilt part",
    "default": Settings.part_faces,
    "min": 12,
    "soft_min": 100,
    "soft_max": 50_000,
    "max": 1_000_000,
}
GRANULARITY_PROPERTY_OPTIONS: dict[str, Any] = {
    "name": "Granularity",
    "description": "On a scan or remesh: from a few large parts to many small ones. Parts that you picked are kept",
    "subtype": "FACTOR",
    "default": Settings.granularity,
    "min": 0,
    "max": 1,
    "precision": 2,
}


class ConversionProperties:
    """Mixin that declares the conversion settings on the scene and on the operators that run inference."""

    # pyrefly: ignore[invalid-annotation]
    geometry: EnumProperty(
        name="Shape",
        description="What each part is made of",
        items=[
            ("source", "Keep Mine", "Your own faces, UVs and materials. Nothing moves further than the tolerance"),
            ("implicit", "Rebuild", "New closed parts from the network, complete also where a joint hid them"),
        ],
    )
    # pyrefly: ignore[invalid-annotation]
    automatic_tolerance: BoolProperty(
        name="Automatic Tolerance",
        description="0.1% of the model's size, less for small parts, and up to 1% on a scan or a remesh",
        default=True,
    )
    # pyrefly: ignore[invalid-annotation]
    tolerance: FloatProperty(
        name="Tolerance",
        description="How far any point may move when a copy is linked, as a fraction of the model's longest side",
        subtype="PERCENTAGE",
        default=0.1,
        min=0,
        soft_max=5,
        max=25,
        precision=2,
    )
    # pyrefly: ignore[invalid-annotation]
    granularity: FloatProperty(**GRANULARITY_PROPERTY_OPTIONS)
    # pyrefly: ignore[invalid-annotation]
    part_faces: IntProperty(**PART_FACES_PROPERTY_OPTIONS)
    # pyrefly: ignore[invalid-annotation]
    find: EnumProperty(
        name="Search",
        description="Where to look for copies",
        items=[
            ("all", "Everywhere", "Also copies that are welded on, or fused into one surface"),
            ("loose", "Loose Pieces", "Only pieces that are already apart. The fastest"),
        ],
    )
    # pyrefly: ignore[invalid-annotation]
    smallest_part: FloatProperty(
        name="Smallest Part",
        description="Repeats below this fraction of the model's longest side are not linked",
        subtype="PERCENTAGE",
        min=0,
        soft_max=25,
        max=100,
    )
    # pyrefly: ignore[invalid-annotation]
    cap: BoolProperty(
        name="Cap Cuts",
        description="Close the cuts on a scan or remesh, so that each part is a solid",
        default=Settings.cap,
    )
    # pyrefly: ignore[invalid-annotation]
    link: BoolProperty(
        name="Link Copies",
        description="Let repeats share one mesh. Turn this off to only split into whole objects, which moves nothing",
        default=Settings.link,
    )
    # pyrefly: ignore[invalid-annotation]
    stretch: BoolProperty(name="Stretched Copies", description="Also link copies that are longer, wider or thicker")
    # pyrefly: ignore[invalid-annotation]
    inside_out: BoolProperty(
        name="Flip Inside-Out Copies",
        description="Also link copies whose faces point inward. This turns them outward, so a cavity becomes a solid",
        default=Settings.inside_out,
    )
    # pyrefly: ignore[invalid-annotation]
    refine: BoolProperty(
        name="Refine",
        description="Fit the network's prediction to your surface. Turn this off only to see the raw prediction",
        default=True,
    )
    # pyrefly: ignore[invalid-annotation]
    uvs: EnumProperty(
        name="UVs",
        description="What to do with copies whose UVs or colors differ",
        items=[
            ("keep", "Link, Keep Each", "Link them, and let a small modifier give each its own UVs and colors"),
            ("share", "Link, Share One", "Link them, and paint all like the first"),
            ("separate", "Do Not Link", "Give each look a mesh of its own"),
        ],
    )
    # pyrefly: ignore[invalid-annotation]
    flip_mirrored: BoolProperty(
        name="No Negative Scale",
        description="Put mirrored copies on a second, flipped mesh, for engines that show them inside out",
    )
    # pyrefly: ignore[invalid-annotation]
    points: BoolProperty(
        name="Instance on Points",
        description="Make further copies instances, not objects. Far faster for many thousands of copies",
    )


def get_settings_and_options(context: Any, operator: Any = None) -> tuple[Settings, BuildOptions]:
    """Read the scene's settings, overridden by any properties that were passed to `operator`."""
    names = ConversionProperties.__annotations__
    overrides = {
        name: getattr(operator, name)
        for name in names
        if operator and operator.properties.is_property_set(name, ghost=False)
    }
    if "tolerance" in overrides:
        overrides.setdefault("automatic_tolerance", False)
    values: dict[str, Any] = {name: getattr(context.scene.progrip, name) for name in names} | overrides
    if values.pop("automatic_tolerance"):
        values["tolerance"] = None
    options = BuildOptions(**{name: values.pop(name) for name in ("uvs", "flip_mirrored", "points")})
    return replace(get_network_settings(), **values), options


def get_part_label(mesh_data: Any) -> str:
    """Return the name of a part's mesh as the list shows it."""
    result = summary.get_active_result(bpy.context)
    labels = summary.get_result_summary(bpy.context, result).part_labels if result else {}
    return labels.get(mesh_data.name, mesh_data.name)


def set_part_name(mesh_data: Any, name: str) -> None:
    """Rename a part's mesh and its objects. A blank `name`, or the label that it has already, is ignored."""
    if name.strip() and name != get_part_label(mesh_data):
        datablocks.rename_mesh_and_users(mesh_data, name)
        summary.clear_cache()


def _get_active_part_index(_: Any) -> int:
    """Return the index of the active object's mesh in `bpy.data.meshes`, or -1."""
    context: Any = bpy.context
    active_object = context.view_layer.objects.active
    if not active_object or active_object.type != "MESH":
        return -1
    return bpy.data.meshes.find(active_object.data.name)


def _set_active_part_index(_: Any, index: int) -> None:
    """Select the instances of `bpy.data.meshes[index]`."""
    if bpy.context.mode != "OBJECT" or not 0 <= index < len(bpy.data.meshes):
        return
    if result := summary.get_active_result(bpy.context):
        selection.select_part_instances(bpy.context, result, bpy.data.meshes[index])


class SceneProperties(ConversionProperties, PropertyGroup):
    """The type of `Scene.progrip`: the conversion settings, the exploded view and the active row of the part list."""

    # pyrefly: ignore[invalid-annotation]
    explode: FloatProperty(
        name="Explode",
        description="How far apart the viewport draws the parts. No object moves",
        subtype="FACTOR",
        min=0,
        soft_max=1.5,
        max=3,
        update=lambda _, context: request_redraw(context, include_viewport=True),
    )

    # pyrefly: ignore[invalid-annotation]
    part: IntProperty(
        name="Part",
        description="Click to select all copies, double-click to rename",
        get=_get_active_part_index,
        set=_set_active_part_index,
    )
