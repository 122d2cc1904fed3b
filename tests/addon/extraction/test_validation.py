"""Objects with unsupported features are rejected."""

import bpy
import pytest

from progrip_blender.extraction import reader
from progrip_core.errors import ProgripError
from tests.fixtures.scene_models import (
    create_joined_boxes,
)

pytestmark = pytest.mark.usefixtures("scene")


@pytest.mark.parametrize("feature", ["shape keys", "skinned", "Cloth", "hide_render", "not finite", "scale of zero"])
def test_validation_unsupported_feature_raises_without_changes(feature):
    model = create_joined_boxes()
    if feature == "shape keys":
        model.shape_key_add()
    elif feature == "skinned":
        model.modifiers.new("Rig", "ARMATURE").object = bpy.data.objects.new("Rig", bpy.data.armatures.new("Rig"))
    elif feature == "Cloth":
        model.modifiers.new("Cloth", "CLOTH")
    elif feature == "hide_render":
        model.keyframe_insert("hide_render")
    elif feature == "not finite":
        model.data.vertices[0].co.x = float("nan")
    else:
        model.scale.y = 0
    names = bpy.data.objects.keys()
    with pytest.raises(ProgripError, match=f'"Model".*{feature}'):
        reader.read_snapshot(bpy.context, [model])
    assert bpy.data.objects.keys() == names
