"""What the add-on registers with Blender."""

import pytest

from progrip_blender.ui import properties
from tests.fixtures.ui_models import (
    ops,
)

pytestmark = pytest.mark.usefixtures("addon")


def test_registered_operators_and_properties_have_tooltips():
    operators = [getattr(ops, name).get_rna_type() for name in dir(ops) if name != "colour"]
    assert len(operators) > 20
    assert all(len(operator.description) > 20 for operator in operators)
    assert all(field.description for field in properties.SceneProperties.bl_rna.properties[2:])
