"""Layout and formatting helpers for panels."""

import textwrap
from typing import Any

import bpy

# Widths in pixels, at a UI scale of 1.
CHARACTER_WIDTH = 6.0
PANEL_MARGIN_WIDTH = 55
ICON_AND_BOX_WIDTH = 35

MIN_LINE_LENGTH = 20  # In characters.
LINE_HEIGHT_SCALE = 0.85

# Metric lengths below the first bound print as "0 mm". From the second on, Blender chooses the unit.
MIN_DISPLAYED_MILLIMETERS = 0.005
MAX_DISPLAYED_MILLIMETERS = 100


def draw_wrapped_label(context: Any, layout: Any, text: str, icon: str = "NONE") -> None:
    """Draw `text` wrapped to the region's width, which `UILayout.label` cannot do."""
    has_icon = icon != "NONE"
    ui_scale = context.preferences.system.ui_scale or 1
    text_width = context.region.width / ui_scale - PANEL_MARGIN_WIDTH - ICON_AND_BOX_WIDTH * has_icon
    line_length = max(MIN_LINE_LENGTH, int(text_width / CHARACTER_WIDTH))
    column = layout.column(align=True)
    column.scale_y = LINE_HEIGHT_SCALE
    for index, line in enumerate(textwrap.wrap(text, line_length)):
        column.label(text=line, icon="BLANK1" if index and has_icon else icon, translate=False)


def draw_operator_grid(layout: Any, *operator_names: str) -> None:
    """Draw a two-column grid of buttons. `operator_names` omit the "progrip." prefix."""
    grid = layout.grid_flow(row_major=True, columns=2, even_columns=True, align=True)
    for name in operator_names:
        grid.operator(f"progrip.{name}")


def format_length(context: Any, length: float) -> str:
    """Format `length`, given in Blender units, in the scene's unit system to two significant digits."""
    units = context.scene.unit_settings
    if units.system == "NONE":
        return f"{length:.2g}"
    meters = length * units.scale_length
    millimeters = meters * 1000
    if units.system == "METRIC" and millimeters < MAX_DISPLAYED_MILLIMETERS:
        rounded = float(f"{millimeters:.2g}") if millimeters >= MIN_DISPLAYED_MILLIMETERS else 0
        return f"{rounded:g} mm"
    return bpy.utils.units.to_string(units.system, "LENGTH", meters, precision=2)


def request_redraw(context: Any, include_viewport: bool = False) -> None:
    """Tag the sidebars and the preferences for redraw. Viewports are optional, because large scenes draw slowly."""
    for area in (area for window in context.window_manager.windows for area in window.screen.areas):
        for region in area.regions:
            if area.type == "PREFERENCES" or (area.type == "VIEW_3D" and (include_viewport or region.type == "UI")):
                region.tag_redraw()
