import pytest


@pytest.fixture(autouse=True)
def _use_addon_and_empty_scene(addon, scene):
    """Every operator test starts with the add-on enabled in an empty file."""
