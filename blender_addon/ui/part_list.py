"""The table of a result's parts."""

import math
from operator import itemgetter
from typing import Any

import bpy
from bpy.types import Context, UIList

from ..storage.queries import PartStatistics
from . import summary
from .widgets import format_length

# The relative width of each column in the header, whose titles are longer, and in a row.
COLUMN_WIDTHS = {"Name": (26, 40), "Copies": (26, 14), "Faces": (21, 19), "Error": (24, 32), "": (14, 10)}
MIN_FULL_PANEL_WIDTH = 340  # In pixels, at a UI scale of 1. A narrower sidebar leaves the Faces column to the names.
MIN_ROW_COUNT = 4
MAX_ROW_COUNT = 10  # The list grows with the number of parts, up to this.
SWATCH_WIDTH = 0.7  # In UI units.


class PROGRIP_UL_parts(UIList):
    """A filtered view of `bpy.data.meshes`, so that no separate part list needs synchronizing."""

    bl_idname = "PROGRIP_UL_parts"

    # pyrefly: ignore[bad-override]
    def draw_item(
        self, context: Any, layout: Any, data: Any, item: Any, icon: Any, active_data: Any, active_property: Any
    ) -> None:
        """Draw the color, name, instance count, face count, maximum error and pin of the mesh `item`."""
        if not (statistics := _get_part_statistics(context).get(item.name)):
            return
        result_summary = summary.get_result_summary(context, summary.get_active_result(context))
        columns = _split_columns(context, layout, is_header=False)
        swatch = columns["Name"].row()
        swatch.ui_units_x = SWATCH_WIDTH
        swatch.template_node_socket(color=(*result_summary.part_colors[item.name], 1))
        columns["Name"].prop(item, "progrip_name", text="", emboss=False)
        texts = {
            "Copies": _abbreviate_count(statistics.instance_count),
            "Faces": _abbreviate_count(statistics.face_count),
            "Error": "" if math.isnan(statistics.max_error) else format_length(context, statistics.max_error),
        }
        for title in filter(columns.__contains__, texts):
            columns[title].label(text=texts[title])
        pin_column = columns[""]
        is_pinned = item.name in result_summary.pinned_names
        pin_column.active = is_pinned
        pin = pin_column.operator("progrip.pin_part", text="", icon="PINNED" if is_pinned else "UNPINNED", emboss=False)
        pin.part = item.name
        pin.pin = not is_pinned

    def filter_items(self, context: Any, data: Any, property: Any) -> Any:
        """Show the active result's meshes that match the filter, sorted by name or by descending instance count."""
        statistics = _get_part_statistics(context)
        mesh_names = data.meshes.keys()
        query = self.filter_name.lower()
        flags = [self.bitflag_filter_item * (name in statistics and query in name.lower()) for name in mesh_names]

        def get_sort_key(name: str) -> tuple[int, str]:
            if self.use_filter_sort_alpha or name not in statistics:
                return 0, name
            return -statistics[name].instance_count, name

        indexed_keys: Any = list(enumerate(map(get_sort_key, mesh_names)))
        return flags, bpy.types.UI_UL_list.sort_items_helper(indexed_keys, itemgetter(1))


def draw_part_list(context: Any, layout: Any) -> None:
    """Draw the header and the rows of the part table."""
    table = layout.column(align=True)
    for title, column in _split_columns(context, table.row(), is_header=True).items():
        column.label(text=title)
    table.template_list(
        PROGRIP_UL_parts.bl_idname,
        "",
        context.blend_data,
        "meshes",
        context.scene.progrip,
        "part",
        rows=min(max(len(_get_part_statistics(context)), MIN_ROW_COUNT), MAX_ROW_COUNT),
        maxrows=MAX_ROW_COUNT,
    )


def _get_part_statistics(context: Context) -> dict[str, PartStatistics]:
    result = summary.get_active_result(context)
    return summary.get_result_summary(context, result).part_rows if result else {}


def _split_columns(context: Any, layout: Any, is_header: bool) -> dict[str, Any]:
    """Split `layout` into the columns that fit, by title. All but the first are right-aligned."""
    is_narrow = context.region and context.region.width < MIN_FULL_PANEL_WIDTH * context.preferences.system.ui_scale
    titles = [title for title in COLUMN_WIDTHS if not (is_narrow and title == "Faces")]
    widths = [COLUMN_WIDTHS[title][not is_header] for title in titles]
    columns = {}
    for index, title in enumerate(titles):
        layout = layout.split(factor=widths[index] / sum(widths[index:]), align=True)
        columns[title] = layout.row(align=True)
        columns[title].alignment = "RIGHT" if index else "EXPAND"
    return columns


def _abbreviate_count(count: int) -> str:
    if count < 1000:
        return str(count)
    if count < 10_000:
        return f"{count / 1e3:.1f}k"
    if count < 1_000_000:
        return f"{count / 1e3:.0f}k"
    return f"{count / 1e6:.1f}M"
