"""The preview of a suggested link: the part's mesh, drawn over the piece that it would replace."""

from typing import Any

import bpy

from ..bpy_utils import transforms
from ..bpy_utils.mesh_arrays import read_mesh_arrays
from ..editing import near_misses
from . import summary
from .highlight import Highlight, HighlightSurface

PREVIEW_COLOR = (0.1, 0.9, 1.0)


class SuggestionState:
    """The suggestion that the user is looking at."""

    shown: tuple[str, str] | None = None  # The result's name and the near miss's key.
    highlight: Highlight | None = None  # None until the next draw builds it.


def create_preview(context: Any) -> Highlight | None:
    """Return the shown suggestion's preview, or None once it is resolved or its object is no longer selected."""
    result = summary.get_active_result(context)
    if not (result and SuggestionState.shown and SuggestionState.shown[0] == result.name):
        return None
    if not (entry := near_misses.get_unresolved_near_misses(result).get(SuggestionState.shown[1])):
        return None
    near_miss, mesh_data = entry
    if (container := context.view_layer.objects.active) not in near_misses.find_containers(result, near_miss):
        return None
    mesh = read_mesh_arrays(mesh_data, []).mesh
    surface = HighlightSurface(mesh.vertices, mesh.triangles)
    pose = near_misses.compute_relative_pose(near_miss, mesh_data, container)
    return Highlight(surface, surface.triangles, transforms.get_world_matrix(container) @ pose, PREVIEW_COLOR)


def draw_preview() -> None:
    """Draw the preview. This is a POST_VIEW draw handler of the 3D viewport."""
    context: Any = bpy.context
    if not SuggestionState.shown or context.mode != "OBJECT" or context.scene.progrip.explode:
        return
    SuggestionState.highlight = SuggestionState.highlight or create_preview(context)
    if SuggestionState.highlight:
        SuggestionState.highlight.draw(context)
    else:
        SuggestionState.shown = None
