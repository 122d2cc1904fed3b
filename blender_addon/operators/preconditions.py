"""Base classes that check an operator's preconditions."""

from typing import Any

import bpy
from bpy.types import Collection, Context, Object

from progrip_core.errors import ProgripError

from ..bpy_utils.accessors import get_view_layer
from ..storage import queries, source_view
from ..ui import summary
from .base import BlockingOperator


def get_part_instances(context: Any, result: Collection, part_name: str) -> list[Object]:
    """Return the instances of the mesh named `part_name`, or if that is empty, of the active object's mesh."""
    mesh_data: Any = bpy.data.meshes.get(part_name) if part_name else getattr(context.active_object, "data", None)
    if not (instances := queries.group_instances_by_mesh(result).get(mesh_data)):
        raise ProgripError(f'There is no part "{part_name}"' if part_name else "Select a copy of a part")
    return instances


class ResultOperator(BlockingOperator):
    """An operator that acts on the active result."""

    @classmethod
    def get_poll_error(cls, context: Context) -> str | None:
        """Require a result in the scene."""
        if not summary.get_active_result(context):
            return "There is no result in this scene. Press Find Parts first"
        return None

    def get_result(self, context: Context) -> Collection:
        """Return the active result, after updating the view layer."""
        summary.clear_cache()  # A script can modify the scene without the depsgraph update that clears the cache.
        get_view_layer(context).update()
        return summary.get_active_result(context)


class PartsOperator(ResultOperator):
    """An operator that acts on the active result's parts."""

    @classmethod
    def get_poll_error(cls, context: Context) -> str | None:
        """Require Object Mode, with the result shown instead of its source."""
        if error := super().get_poll_error(context):
            return error
        if source_view.is_source_shown(summary.get_active_result(context)):
            return "Switch back to the result first"
        return None if context.mode == "OBJECT" else "Leave Edit Mode first"


class InstanceOperator(PartsOperator):
    """An operator that acts on the active or the selected instances."""

    @classmethod
    def get_poll_error(cls, context: Any) -> str | None:
        """Require the active object to be an instance of a part."""
        if error := super().get_poll_error(context):
            return error
        obj = context.active_object
        is_instance = obj and obj.type == "MESH" and queries.is_generated_object(obj) and len(obj.data.polygons)
        return None if is_instance else "Select a copy of a part"

    def get_active_instance(self, context: Any) -> tuple[Collection, Any]:
        """Return the active result and the active object, which must be in it."""
        result = self.get_result(context)
        active_object = context.active_object
        if not any(active_object in instances for instances in queries.group_instances_by_mesh(result).values()):
            raise ProgripError(f'"{active_object.name}" has been moved out of its result\'s collection')
        return result, active_object

    def get_selected_instances(self, context: Context) -> tuple[Collection, list[Object]]:
        """Return the active result and its selected instances, with the active one first."""
        result, active_object = self.get_active_instance(context)
        return result, queries.get_selected_instances(context, result) or [active_object]
