"""The records of a result."""

from dataclasses import replace

import bpy
import numpy as np
import pytest
from mathutils import Matrix

from progrip_blender.storage import schema, source_objects
from progrip_core.errors import ProgripError
from progrip_core.result import NearMiss
from tests.fixtures.scene_models import (
    convert_with_oracle,
    create_joined_boxes,
    create_random_pose,
    infer_box_result,
)

pytestmark = pytest.mark.usefixtures("scene")


def test_records_after_build_reference_source_faces():
    model = create_joined_boxes()
    model.rotation_euler.z = 1
    near_miss = NearMiss(0, create_random_pose(9), 0.5, np.array([3, 4]))
    collection = convert_with_oracle([model], lambda source: replace(infer_box_result(source), near_misses=[near_miss]))
    (source_mesh,) = source_objects.read_source_snapshot(bpy.context, collection).source_meshes
    for index, obj in enumerate(collection.objects):
        record = schema.read_instance_record(obj)
        assert (record.part, record.error) == (0, index * 1e-6)
        transformed = [Matrix(record.pose.tolist()) @ vertex.co for vertex in obj.data.vertices]
        np.testing.assert_allclose(transformed, source_mesh.arrays.mesh.select_faces(record.faces).vertices, atol=1e-5)
    (stored,) = schema.read_near_miss_records(collection).values()
    np.testing.assert_allclose(source_mesh.local_to_model @ stored.pose, near_miss.matrix, atol=1e-6)
    schema.get_result_record(collection)["version"] = schema.SCHEMA_VERSION + 1
    with pytest.raises(ProgripError, match="another version"):
        schema.read_part_records(collection)
