import numpy as np
import pytest

from progrip_blender.io.gltf import pruning
from progrip_blender.io.gltf.accessors import AccessorReader
from progrip_blender.io.gltf.document import GltfDocument

POSITIONS = np.arange(27, dtype=np.float32).reshape(3, 3, 3)


def prune_after_unlinking(node_indices, extension=None):
    """Build three nodes whose meshes share one buffer view, unlink some of the meshes, and prune."""
    document = GltfDocument()
    view_index = document.add_view(POSITIONS.tobytes(), byteStride=12)
    for index in range(3):
        accessor = {"bufferView": view_index, "byteOffset": 36 * index, "componentType": 5126, "count": 3}
        attributes = {"POSITION": document.add_element("accessors", accessor | {"type": "VEC3"})}
        document.add_element(
            "nodes", {"mesh": document.add_element("meshes", {"primitives": [{"attributes": attributes}]})}
        )
    if extension:
        document.root |= {"extensionsUsed": ["VENDOR_data"], "extensions": {"VENDOR_data": extension}}
    unreferenced = pruning.find_unreferenced_elements(document)
    pinned = pruning.find_pinned_elements(document)
    for node_index in node_indices:
        del document.root["nodes"][node_index]["mesh"]
    return document, pruning.prune_document(document, unreferenced, pinned)


def read_mesh_positions(document, mesh_index):
    (primitive,) = document.root["meshes"][mesh_index]["primitives"]
    return AccessorReader(document).read_accessor(primitive["attributes"]["POSITION"]).values.tolist()


@pytest.mark.parametrize("removed_index", range(3))
def test_prune_document_shared_view_loses_only_the_removed_range(removed_index):
    document, pinned_count = prune_after_unlinking([removed_index])
    assert (pinned_count, len(document.root["accessors"]), len(document.view_data[0])) == (0, 2, 72)
    for node, positions in zip(document.root["nodes"], POSITIONS, strict=True):
        assert "mesh" not in node or read_mesh_positions(document, node["mesh"]) == positions.tolist()


@pytest.mark.parametrize("extension", [{"collisionMesh": 2}, {"pointer": "/meshes/2/extras"}, {"shape": [2]}])
def test_prune_document_element_that_an_extension_may_index_keeps_index_and_data(extension):
    document, pinned_count = prune_after_unlinking([0, 1, 2], extension)
    assert pinned_count
    assert read_mesh_positions(document, 2) == POSITIONS[2].tolist()
    assert len(document.view_data[0]) == 36
