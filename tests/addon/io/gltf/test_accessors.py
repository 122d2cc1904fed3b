import numpy as np
import pytest

from progrip_blender.io.gltf import accessors
from progrip_blender.io.gltf.accessors import AccessorReader, AccessorWriter, Attribute, AttributeFormat
from progrip_blender.io.gltf.document import GltfDocument


def test_read_accessor_interleaved_sparse_normalized_returns_values():
    document = GltfDocument()
    sparse = {
        "count": 1,
        "indices": {"bufferView": document.add_view(bytes([1])), "componentType": 5121},
        "values": {"bufferView": document.add_view(np.int8([-128, 0]).tobytes())},
    }
    view_index = document.add_view(np.int8([9, 9, 127, -127, 9, 9, 5, 5]).tobytes(), byteStride=4)
    accessor = {"bufferView": view_index, "byteOffset": 2, "componentType": 5120, "type": "VEC2", "count": 2}
    document.add_element("accessors", accessor | {"normalized": True, "sparse": sparse})
    assert AccessorReader(document).read_accessor(0).to_floats().tolist() == [[1, -1], [-1, 0]]


def test_add_attribute_unaligned_elements_are_padded_and_stored_once():
    document = GltfDocument()
    writer = AccessorWriter(document)
    colors = Attribute(np.uint8([[1, 2, 3], [4, 5, 6]]), AttributeFormat(5121, "VEC3", True))
    assert [writer.add_attribute("COLOR_0", colors) for _ in range(2)] == [0, 0]
    assert document.root["bufferViews"][0]["byteStride"] == 4
    assert AccessorReader(document).read_accessor(0).values.tolist() == colors.values.tolist()


@pytest.mark.parametrize(("max_index", "expected_component_type"), [(65_534, 5123), (65_535, 5125)])
def test_add_indices_avoids_the_primitive_restart_value(max_index, expected_component_type):
    document = GltfDocument()
    AccessorWriter(document).add_indices(np.array([0, 1, max_index]))
    assert document.root["accessors"][0]["componentType"] == expected_component_type


@pytest.mark.parametrize(
    ("mode", "expected"),
    [
        (accessors.TRIANGLES, [[0, 1, 2]]),
        (accessors.TRIANGLE_STRIP, [[0, 1, 2], [1, 3, 2], [2, 3, 4]]),
        (accessors.TRIANGLE_FAN, [[0, 1, 2], [0, 2, 3], [0, 3, 4]]),
    ],
)
def test_triangulate_indices_each_mode_keeps_winding(mode, expected):
    assert accessors.triangulate_indices({"mode": mode}, np.arange(5)).tolist() == expected
