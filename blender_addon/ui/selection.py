"""Object selection helpers shared by panels and operators."""

from typing import Any

from bpy.types import Collection, Object
from mathutils import Vector

from ..bpy_utils import view_layer
from ..storage import queries, schema

MAX_RAY_COUNT = 16


def get_other_selected_object(context: Any) -> Any:
    """Return a selected object whose mesh is not the active object's, or None unless exactly one such mesh exists."""
    others = [obj for obj in context.selected_objects if obj.type == "MESH" and obj.data != context.object.data]
    return others[0] if len({obj.data for obj in others}) == 1 else None


def find_viewport(context: Any) -> dict[str, Any] | None:
    """Return the window, area and main region of the context's 3D viewport, or else of the first one."""
    areas = [(window, area) for window in context.window_manager.windows for area in window.screen.areas]
    viewports = [(window, area) for window, area in areas if area.type == "VIEW_3D"]
    if not viewports:
        return None
    window, area = min(viewports, key=lambda viewport: viewport[1] != context.area)
    return {"window": window, "area": area, "region": next(each for each in area.regions if each.type == "WINDOW")}


def select_part_instances(context: Any, result: Collection, mesh_data: Any) -> list[Object]:
    """Select and return the instances and point instancers of `mesh_data`. If none exist, keep the selection.

    The instance that the viewport shows best becomes active. In Local View, they replace the result's other objects.
    """
    part_objects = [
        *queries.group_instances_by_mesh(result).get(mesh_data, ()),
        *queries.group_instancers_by_mesh(result).get(mesh_data, ()),
    ]
    if not part_objects:
        return part_objects
    if viewport := find_viewport(context):
        space = viewport["area"].spaces.active
        if space.local_view:
            shown = set(part_objects)
            for obj in set(schema.get_result_objects(result)).intersection(context.view_layer.objects):
                obj.local_view_set(space, obj in shown)
        part_objects = sort_by_visibility(context, space.region_3d, part_objects)
    view_layer.select_objects(context, part_objects)
    return part_objects


def sort_by_visibility(context: Any, view: Any, instances: list[Object]) -> list[Object]:
    """Order `instances` from near to far, with those outside the view last, and one that nothing hides first."""

    def get_center(obj: Object) -> Vector:
        return obj.matrix_world @ ((Vector(obj.bound_box[0]) + Vector(obj.bound_box[6])) / 2)

    def get_sort_key(obj: Object) -> tuple[bool, float]:
        x, y, _, w = view.perspective_matrix @ get_center(obj).to_4d()
        return max(abs(x), abs(y)) > w, (view.view_matrix @ get_center(obj)).length

    def is_unoccluded(obj: Object) -> bool:
        target = view.view_matrix @ get_center(obj)
        eye = Vector() if view.is_perspective else Vector((target.x, target.y, view.view_distance))
        origin = view.view_matrix.inverted_safe() @ eye
        direction = (get_center(obj) - origin).normalized()
        return context.scene.ray_cast(context.evaluated_depsgraph_get(), origin, direction)[4] in (obj, None)

    ordered = sorted(instances, key=get_sort_key)
    on_screen = [obj for obj in ordered[:MAX_RAY_COUNT] if obj.visible_get() and not get_sort_key(obj)[0]]
    best = next(filter(is_unoccluded, on_screen), None) if len(on_screen) > 1 else None
    return sorted(ordered, key=lambda obj: obj != best)
