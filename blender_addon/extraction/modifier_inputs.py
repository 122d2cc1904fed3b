"""Detection of modifiers whose result changes with the frame, or between the viewport and a render."""

from collections.abc import Iterator
from functools import cached_property
from typing import Any

import bpy
from bpy.types import ID, CacheFile, Collection, GeometryNodeTree, Image, Material, MovieClip, Object, Scene

from ..bpy_utils.node_builder import iterate_nodes
from ..bpy_utils.references import ReferenceScanner
from .validation import TIME_DEPENDENT_MODIFIERS, get_animated_data_paths

VARIABLE_NODE_TYPES = tuple(
    f"GeometryNode{name}" for name in ("InputSceneTime", "SimulationOutput", "Bake", "IsViewport", "InputActiveCamera")
)
TRANSFORM_NODE_TYPES = tuple(f"GeometryNode{name}" for name in ("ObjectInfo", "CollectionInfo", "SelfObject"))
COORDINATE_SPACE_PROPERTIES = ("texture_coords", "mask_tex_mapping", "space")


class ModifierAnalyzer:
    """Decides whether applying a modifier, as the viewport shows it at the current frame, loses anything."""

    def __init__(self, scene: Scene) -> None:
        """Use the Simplify settings of `scene`."""
        self._render_settings = scene.render
        self._scanner = ReferenceScanner()

    def iterate_losses(self, obj: Object, modifier: Any, is_resampled: bool) -> Iterator[str]:
        """Yield each reason not to apply a modifier, as a predicate. Resolution is irrelevant if `is_resampled`."""
        if modifier.type == "MULTIRES" and not is_resampled:
            yield "holds sculpted levels"
        if not (modifier.show_viewport and modifier.show_render):
            yield "is turned off in the viewport or in renders"
        if self._has_render_resolution(modifier) and (modifier.type == "MULTIRES" or not is_resampled):
            yield "has another resolution in renders than in the viewport"
        if modifier.type == "HOOK" and modifier.object:
            yield f'follows "{modifier.object.name}"'
        inputs = [reference.target for reference in self._scanner.iterate_references(modifier)]
        for datablock in inputs:
            if datablock in self._variable_datablocks:
                yield f'depends on "{datablock.name}", which changes with time or in renders'
        if _reads_world_transform(modifier, inputs) and obj in self._variable_datablocks:
            yield "depends on the position of the object, which is animated"

    @cached_property
    def _variable_datablocks(self) -> set[ID]:
        """The datablocks that change with time or in renders, and those that depend on them."""
        user_map = bpy.data.user_map()
        variable: set[ID] = set()
        stack = list(filter(self._is_variable, user_map))
        while stack:
            datablock = stack.pop()
            if datablock not in variable and not isinstance(datablock, (Material, Scene)):
                variable.add(datablock)
                stack.extend(user_map.get(datablock, ()))
        return variable

    def _is_variable(self, datablock: Any) -> bool:
        if hasattr(datablock, "animation_data") and get_animated_data_paths(datablock):
            return True
        if isinstance(datablock, Object):
            return bool(datablock.rigid_body) or any(map(self._is_variable_modifier, datablock.modifiers))
        if isinstance(datablock, GeometryNodeTree):
            return any(node.bl_idname in VARIABLE_NODE_TYPES for node in iterate_nodes(datablock))
        if isinstance(datablock, Image):
            return datablock.source in ("MOVIE", "SEQUENCE")
        return isinstance(datablock, (CacheFile, MovieClip))

    def _is_variable_modifier(self, modifier: Any) -> bool:
        return (
            modifier.type in TIME_DEPENDENT_MODIFIERS
            or modifier.show_viewport != modifier.show_render
            or self._has_render_resolution(modifier)
        )

    def _has_render_resolution(self, modifier: Any) -> bool:
        if modifier.type == "SCREW":
            return modifier.steps != modifier.render_steps
        if modifier.type not in ("SUBSURF", "MULTIRES"):
            return False
        settings = self._render_settings
        viewport_levels = modifier.levels
        if settings.use_simplify:
            viewport_levels = min(viewport_levels, settings.simplify_subdivision)
        return viewport_levels != modifier.render_levels or getattr(modifier, "use_adaptive_subdivision", False)


def _reads_world_transform(modifier: Any, inputs: list[ID]) -> bool:
    """Return whether moving the modifier's own object can change its result."""
    if any(isinstance(datablock, (Object, Collection)) for datablock in inputs):
        return True
    if modifier.type == "NODES" and modifier.node_group:
        return any(node.bl_idname in TRANSFORM_NODE_TYPES for node in iterate_nodes(modifier.node_group))
    return any(getattr(modifier, name, None) == "GLOBAL" for name in COORDINATE_SPACE_PROPERTIES)
