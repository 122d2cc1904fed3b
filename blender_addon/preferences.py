"""Read access to the add-on's preferences."""

from typing import Any

import bpy

from progrip_core.settings import Settings

from . import worker_client

ADDON_ID = str(__package__)


def get_worker() -> worker_client.WorkerClient:
    """Return an idle worker that runs the Python interpreter set in the preferences."""
    return worker_client.get_or_start_worker(bpy.path.abspath(_get_preference("python")))


def get_network_settings() -> Settings:
    """Return default settings with the weights and the device set in the preferences."""
    weights_path = bpy.path.abspath(_get_preference("weights"))
    device = _get_preference("device")
    return Settings(weights=weights_path or None, device=None if device in ("", "auto") else device)


def _get_preference(name: str) -> str:
    """Return a preference, or "" if a script registered the add-on without enabling it."""
    preferences: Any = bpy.context.preferences
    if ADDON_ID not in preferences.addons:
        return ""
    return getattr(preferences.addons[ADDON_ID].preferences, name)
