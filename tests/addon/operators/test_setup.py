"""The Check Setup operator."""

import bpy
import pytest

from progrip_blender.ui import state
from tests.fixtures.ui_models import (
    ops,
)

pytestmark = pytest.mark.slow


@pytest.fixture
def preferences():
    addon_preferences = bpy.context.preferences.addons["progrip_blender"].preferences
    python = addon_preferences.python
    yield addon_preferences
    addon_preferences.python = python
    addon_preferences.weights = ""


def test_check_setup_with_invalid_preferences_names_the_problem_and_fix(preferences, tmp_path):
    ops.check_setup()
    assert "The weights load" in state.setup_diagnostics[-1][1]
    preferences.weights = str(tmp_path / "absent.safetensors")
    with pytest.raises(RuntimeError, match=r"absent\.safetensors.*Clear Weights"):
        ops.check_setup()
    preferences.python = str(tmp_path / "python")
    with pytest.raises(RuntimeError, match=r"Cannot start.*Correct Python"):
        ops.check_setup()
