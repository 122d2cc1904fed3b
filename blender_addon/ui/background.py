"""Work that the panel starts by itself: warming the worker up, and following the Granularity slider."""

from typing import Any

import bpy
from bpy.props import FloatProperty

from progrip_core.errors import ProgripError

from .. import preferences, worker_client
from .properties import GRANULARITY_PROPERTY_OPTIONS
from .selection import find_viewport
from .state import JobState

SLIDER_DELAY_SECONDS = 0.5  # The slider must rest this long before the result follows.


class BackgroundState:
    """What has been requested, but is not done yet."""

    is_warm_up_requested = False
    pending_granularity: float | None = None


def request_warm_up() -> None:
    """Start the worker soon, once for each session. A panel may call this while it draws."""
    if not (BackgroundState.is_warm_up_requested or bpy.app.background):
        BackgroundState.is_warm_up_requested = True
        bpy.app.timers.register(warm_up_worker)


def warm_up_worker() -> None:
    """Start the worker and let it load the network, unless it is running."""
    if worker_client.active_worker is None:
        try:
            preferences.get_worker().warm_up(preferences.get_network_settings())
        except ProgripError as error:
            JobState.error_message = str(error)


def create_granularity_slider() -> Any:
    """Return a property for the window manager, which has no undo step, so that the new result is the only one."""
    return FloatProperty(**GRANULARITY_PROPERTY_OPTIONS, get=_get_granularity, set=_set_granularity)


def apply_granularity() -> float | None:
    """Convert the active result at the slider's value. As a timer, it runs again later if a job is in progress."""
    if JobState.running_operator:
        return SLIDER_DELAY_SECONDS
    context: Any = bpy.context
    operator: Any = bpy.ops.progrip.set_granularity  # pyrefly: ignore[missing-attribute]
    granularity = BackgroundState.pending_granularity
    BackgroundState.pending_granularity = None
    if granularity not in (None, context.scene.progrip.granularity) and (viewport := find_viewport(context)):
        with context.temp_override(**viewport):
            if operator.poll():
                operator("INVOKE_DEFAULT", True, granularity=granularity)
    return None


def cancel_timers() -> None:
    """Unregister the timers, and forget their requests."""
    for timer in (warm_up_worker, apply_granularity):
        if bpy.app.timers.is_registered(timer):
            bpy.app.timers.unregister(timer)
    BackgroundState.is_warm_up_requested = False
    BackgroundState.pending_granularity = None


def _get_granularity(_: Any) -> float:
    if BackgroundState.pending_granularity is not None:
        return BackgroundState.pending_granularity
    context: Any = bpy.context
    job = JobState.running_operator
    return (
        job.granularity if job and job.bl_idname == "PROGRIP_OT_set_granularity" else context.scene.progrip.granularity
    )


def _set_granularity(_: Any, value: float) -> None:
    BackgroundState.pending_granularity = value
    if bpy.app.timers.is_registered(apply_granularity):
        bpy.app.timers.unregister(apply_granularity)
    bpy.app.timers.register(apply_granularity, first_interval=SLIDER_DELAY_SECONDS)
