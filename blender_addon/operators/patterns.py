"""Operators that find a result's patterns, change their parameters, and turn them into modifiers."""

import math
from typing import Any

import numpy as np
from bpy.props import EnumProperty, FloatProperty, FloatVectorProperty, IntProperty
from bpy.types import Collection, Context

from progrip_core.errors import ProgripError
from progrip_core.patterns.editing import MAX_COUNT, MIN_COUNT, change_pattern
from progrip_core.program import Pattern

from ..bpy_utils import view_layer
from ..editing import pattern_edits, patterns, procedural
from ..editing.patterns import PatternState
from ..formatting import format_count
from ..progress import ProgressGenerator, ProgressStep, map_generator
from ..ui import pattern_panel
from .base import HIDDEN_UNSAVED_OPTIONS, UNSAVED_OPTIONS, ModalOperator
from .preconditions import PartsOperator

FLOAT_PROPERTY_PRECISION = 1e-6  # Relative. A property within this of the pattern's value was not changed.
SPACING_PROPERTY_NAMES = {"row": "spacing", "ring": "angle"}


class PROGRIP_OT_find_patterns(PartsOperator, ModalOperator):
    """Look again for rows, grids, rings and mirror pairs, after you have moved or deleted copies"""

    bl_idname = "progrip.find_patterns"
    bl_label = "Find Patterns"

    def run_steps(self, context: Context) -> ProgressGenerator[str]:
        """Replace the patterns of the active result."""
        steps = patterns.find_patterns(context, self.get_result(context))
        pattern_count = yield from map_generator(steps, lambda _: ProgressStep("Finding patterns", 0))
        pattern_panel.clear_cache()  # Custom properties change without a depsgraph update.
        return f"Found {format_count(pattern_count, 'pattern')}"


class PatternOperator(PartsOperator):
    """An operator that acts on one pattern of the active result."""

    # pyrefly: ignore[invalid-annotation]
    pattern: IntProperty(
        name="Pattern",
        description="Its index in the result. By default, the active object's outermost row or ring",
        default=-1,
        options=HIDDEN_UNSAVED_OPTIONS,
    )

    def get_pattern_state(self, context: Any) -> tuple[Collection, PatternState]:
        """Return the active result and the state of `pattern`, which is resolved if it has the default."""
        result = self.get_result(context)
        if self.pattern >= 0:
            return result, patterns.read_pattern_state(result, self.pattern)
        for state in patterns.read_pattern_states(result):
            if indices := state.indices.get(context.active_object):
                self.pattern = min(indices, key=lambda index: state.patterns[index].kind == "mirror")
                return result, state
        raise ProgripError("Select a copy that is in a pattern")


class PROGRIP_OT_edit_pattern(PatternOperator):
    """Change a pattern's count, spacing or axis. All parts that share it change together"""

    bl_idname = "progrip.edit_pattern"
    bl_label = "Edit Pattern"

    # pyrefly: ignore[invalid-annotation]
    count: IntProperty(
        name="Count", default=MIN_COUNT, min=MIN_COUNT, soft_max=100, max=MAX_COUNT, options=UNSAVED_OPTIONS
    )
    # pyrefly: ignore[invalid-annotation]
    keep: EnumProperty(**pattern_panel.KEEP_PROPERTY_OPTIONS, options=UNSAVED_OPTIONS)
    # pyrefly: ignore[invalid-annotation]
    spacing: FloatProperty(
        name="Spacing", description="Between neighbors in a row", subtype="DISTANCE", min=0, options=UNSAVED_OPTIONS
    )
    # pyrefly: ignore[invalid-annotation]
    angle: FloatProperty(
        name="Angle",
        description="Between neighbors in a ring",
        subtype="ANGLE",
        min=0,
        max=math.tau,
        options=UNSAVED_OPTIONS,
    )
    # pyrefly: ignore[invalid-annotation]
    axis: FloatVectorProperty(
        name="Axis",
        description="The direction of a row, the axis of a ring, or the normal of a mirror plane",
        subtype="XYZ",
        options=UNSAVED_OPTIONS,
    )

    def invoke(self, context: Any, event: Any) -> Any:
        """Ask for the parameters, unless the button has set the count."""
        if self.properties.is_property_set("count"):
            return self.execute(context)
        try:
            _, state = self.get_pattern_state(context)
        except ProgripError as error:
            return self.report_failure(str(error))
        self._fill_unset_properties(context, state.patterns[self.pattern])
        return context.window_manager.invoke_props_dialog(self)

    def draw(self, context: Any) -> None:
        """Draw the parameters that the pattern has, which are those that have been set."""
        layout: Any = self.layout
        layout.use_property_split = True
        for name in filter(self.properties.is_property_set, SPACING_PROPERTY_NAMES.values()):
            layout.prop(self, "count")
            layout.row().prop(self, "keep", expand=True)
            layout.prop(self, name)
        layout.prop(self, "axis")

    def run_blocking(self, context: Context) -> str:
        """Apply the properties that differ from the pattern's values."""
        result, state = self.get_pattern_state(context)
        pattern = state.patterns[self.pattern]
        for kind, name in SPACING_PROPERTY_NAMES.items():
            if kind != pattern.kind and self.properties.is_property_set(name):
                raise ProgripError(f"{name} applies to a {kind}, but pattern {self.pattern} is a {pattern.kind}")
        self._fill_unset_properties(context, pattern)
        spacing = getattr(self, SPACING_PROPERTY_NAMES.get(pattern.kind, "spacing"))
        changed = change_pattern(
            pattern,
            self.count,
            self.keep,
            None if math.isclose(spacing, pattern.spacing, rel_tol=FLOAT_PROPERTY_PRECISION) else spacing,
            None if np.allclose(self.axis, pattern.axis, 0, FLOAT_PROPERTY_PRECISION) else np.array(self.axis),
        )
        had_active_member = context.active_object in state.indices
        pattern_edits.apply_pattern(context, result, state, self.pattern, changed)
        if had_active_member and not context.active_object:  # It was deleted, and the panel follows the active object.
            members = patterns.read_pattern_state(result, self.pattern).get_members(self.pattern)
            view_layer.select_objects(context, members[:1])
        return f"The {changed.kind} has {format_count(changed.count, 'copy', 'copies')}"

    def _fill_unset_properties(self, context: Any, pattern: Pattern) -> None:
        values = {"count": pattern.count, "axis": pattern.axis.tolist(), "keep": context.scene.progrip_pattern_keep}
        if pattern.kind in SPACING_PROPERTY_NAMES:
            values[SPACING_PROPERTY_NAMES[pattern.kind]] = pattern.spacing
        for name, value in values.items():
            if not self.properties.is_property_set(name):
                setattr(self, name, value)


class PROGRIP_OT_make_procedural(PatternOperator):
    """Replace a pattern's copies with a modifier that repeats the first one, and that works without this add-on"""

    bl_idname = "progrip.make_procedural"
    bl_label = "Make Procedural"

    def run_blocking(self, context: Context) -> str:
        """Create the object that has the modifier, and select it."""
        result, state = self.get_pattern_state(context)
        host = procedural.make_procedural(context, result, state, self.pattern)
        view_layer.select_objects(context, [host])
        return f'The modifier of "{host.name}" now makes the copies'
