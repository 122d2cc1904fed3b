"""Fixtures for all tests, which run on the real bpy wheel."""

import os

import pytest
from hypothesis import settings

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=25)
settings.load_profile("seeded")


@pytest.fixture
def scene():
    """An empty file's scene. Unlike a reset to factory settings, this leaves add-ons enabled."""
    import bpy

    bpy.ops.wm.read_homefile(use_empty=True, use_factory_startup=True)
    return bpy.context.scene


@pytest.fixture(scope="module")
def addon():
    """Enabled as a user would have it. The tests of a module share one warm worker."""
    import bpy  # noqa: I001 (addon_utils is on the path only once bpy is imported)
    import addon_utils

    def reraise_error(error):
        raise error

    addon_utils.enable("progrip_blender", default_set=True, handle_error=reraise_error)
    bpy.context.preferences.addons["progrip_blender"].preferences.python = os.environ.get("PROGRIP_TEST_WORKER", "")
    yield
    addon_utils.disable("progrip_blender", default_set=True, handle_error=reraise_error)
