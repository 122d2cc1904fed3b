"""The add-on's page in Blender's preferences."""

from typing import Any

from bpy.props import EnumProperty, StringProperty
from bpy.types import AddonPreferences, Context

from ..preferences import ADDON_ID
from .state import setup_diagnostics
from .widgets import draw_wrapped_label


def _clear_diagnostics(self: Any, context: Context) -> None:
    setup_diagnostics.clear()


class ProgripPreferences(AddonPreferences):
    """The device, the weights and the Python interpreter of the worker process."""

    bl_idname = ADDON_ID

    # pyrefly: ignore[invalid-annotation]
    device: EnumProperty(
        name="Device",
        description="Where the network runs",
        items=[
            ("auto", "Automatic", "A graphics card if one can be used, or else the processor"),
            ("cpu", "Processor", "Works on every computer"),
            ("cuda", "NVIDIA (CUDA)", "Needs another Python that has a CUDA build of torch"),
            ("mps", "Apple (Metal)", "The graphics of a Mac with Apple silicon"),
        ],
        update=_clear_diagnostics,
    )
    # pyrefly: ignore[invalid-annotation]
    weights: StringProperty(
        name="Weights",
        description="A .safetensors file from `progrip train` or `progrip finetune`. Leave empty for the shipped one",
        subtype="FILE_PATH",
        update=_clear_diagnostics,
    )
    # pyrefly: ignore[invalid-annotation]
    python: StringProperty(
        name="Python",
        description="The program of another Python that has torch, for example to use CUDA. Leave empty for Blender's",
        subtype="FILE_PATH",
        update=_clear_diagnostics,
    )

    def draw(self, context: Context) -> None:
        """Draw the preferences and the output of the last Check Setup."""
        layout: Any = self.layout
        layout.use_property_split = True
        layout.prop(self, "device")
        layout.prop(self, "weights", placeholder="The shipped weights")
        layout.prop(self, "python", placeholder="Blender's own")
        layout.operator("progrip.check_setup", icon="CHECKMARK")
        for passed, message in setup_diagnostics:
            draw_wrapped_label(context, layout, message, "CHECKMARK" if passed else "ERROR")
