"""Transfer of geometry that belongs to no face."""

import bpy
import pytest

from progrip_blender.storage import schema
from tests.fixtures.scene_models import convert_with_oracle, create_joined_boxes, get_mesh_objects

pytestmark = pytest.mark.usefixtures("scene")


def test_loose_geometry_is_preserved_and_excluded_from_model_size():
    model = create_joined_boxes()
    model.data.vertices.add(3)
    for vertex, x in zip(model.data.vertices[32:], (100, 101, 102), strict=True):
        vertex.co = x, 0, 0
    model.data.edges.add(1)
    model.data.edges[-1].vertices = 32, 33
    model.location.z = 5
    collection = convert_with_oracle([model])
    bpy.context.view_layer.update()
    (wire,) = [obj for obj in get_mesh_objects() if not obj.data.polygons]
    assert [(wire.matrix_world @ vertex.co)[:] for vertex in wire.data.vertices] == [(x, 0, 5) for x in (100, 101, 102)]
    assert [edge.vertices[:] for edge in wire.data.edges] == [(0, 1)]
    assert schema.get_result_record(collection)["size"] < 20
