"""Draco and meshopt input."""

import io

import bpy
import DracoPy
import meshopt
import numpy as np
import pytest

from progrip_blender.io import importers
from progrip_blender.io.gltf.decompression import decompress_document
from progrip_blender.io.gltf.document import read_document, write_glb
from progrip_core.errors import ProgripError
from tests.fixtures import gltf_samples as samples

DRACO = "KHR_draco_mesh_compression"
MESHOPT = "EXT_meshopt_compression"


def build_document(extension, wedge_count=3):
    """Return a document of wedges, compressed with `extension` unless that is None."""
    attributes, triangles = samples.make_wedges([np.eye(3)] * wedge_count)
    attributes = {name: attributes[name].astype(np.float32) for name in ("POSITION", "TEXCOORD_0")}
    document = samples.DocumentBuilder()
    primitive = document.add_primitive(attributes, triangles)
    document.add_mesh_node([primitive])
    if extension:
        document.root |= {"extensionsUsed": [extension], "extensionsRequired": [extension], "bufferViews": []}
        document.binary = b""
    if extension == DRACO:
        uvs = {7: attributes["TEXCOORD_0"]}
        data = DracoPy.encode(attributes["POSITION"], triangles, quantization_bits=26, generic_attributes=uvs)
        unique_ids = {"POSITION": DracoPy.decode(data).get_attribute_by_type(0)["unique_id"], "TEXCOORD_0": 7}
        primitive["extensions"] = {DRACO: {"bufferView": document.add_view(data), "attributes": unique_ids}}
        for accessor in document.root["accessors"]:
            del accessor["bufferView"]
    elif extension == MESHOPT:
        streams = [(values, "ATTRIBUTES") for values in attributes.values()]
        for values, mode in [*streams, (np.uint32(triangles).ravel(), "TRIANGLES")]:
            view = document.root["bufferViews"][document.add_view(meshopt.encode_gltf_buffer(values, mode))]
            compression = view | {"byteStride": values[0].nbytes, "count": len(values), "mode": mode}
            view |= {"buffer": 1, "byteLength": values.nbytes, "extensions": {MESHOPT: compression}}
    return document


def read_decompressed(path):
    document = read_document(path)
    decompress_document(document)
    write_glb(document, path.with_name("decompressed.glb"))
    return samples.GlbFile(path.with_name("decompressed.glb"))


@pytest.mark.parametrize("extension", [DRACO, MESHOPT])
def test_import_model_compressed_input_has_all_faces(scene, tmp_path, extension):
    importers.import_model(build_document(extension).write_file(tmp_path / "input.gltf"), io.BytesIO(), [])
    (mesh,) = bpy.data.meshes
    assert (len(mesh.polygons), len(mesh.uv_layers)) == (12, 1)


@pytest.mark.parametrize("extension", [DRACO, MESHOPT])
def test_import_model_corrupt_compressed_data_raises(scene, tmp_path, extension):
    document = build_document(extension)
    document.binary = bytes(len(document.binary))
    with pytest.raises(ProgripError, match="damaged"):
        importers.import_model(document.write_file(tmp_path / "input.glb"), io.BytesIO(), [])


@pytest.mark.slow
@pytest.mark.parametrize("extension", [DRACO, MESHOPT])
@pytest.mark.parametrize("wedge_count", [1, 3])
def test_convert_compressed_input_keeps_surface_and_intact_compression(addon, tmp_path, extension, wedge_count):
    expected = samples.GlbFile(build_document(None, wedge_count).write_file(tmp_path / "plain.glb"))
    input_path = build_document(extension, wedge_count).write_file(tmp_path / "input.glb")
    output_path, record = samples.convert_to_glb(input_path)
    samples.assert_corners_equal(read_decompressed(output_path).read_world_corners(), expected.read_world_corners())
    assert record.copies == wedge_count
    assert samples.GlbFile(output_path).root.get("extensionsRequired") == ([extension] if wedge_count == 1 else None)
    added_bytes = output_path.stat().st_size - input_path.stat().st_size
    growth_notes = [note for note in record.notes if note.startswith(f"The output is {added_bytes:,} bytes larger")]
    assert len(growth_notes) == (added_bytes > 0)
    if (extension, wedge_count) == (DRACO, 3):
        assert "parts stored without Draco compression" in growth_notes[0]


@pytest.mark.slow
def test_convert_quantized_input_names_floats_as_cause_of_growth(addon, tmp_path):
    attributes, triangles = samples.make_wedges([np.eye(3)] * 2)
    document = samples.DocumentBuilder(extensionsUsed=["KHR_mesh_quantization"])
    document.add_mesh_node([document.add_primitive({"POSITION": np.uint16(100 * attributes["POSITION"])}, triangles)])
    _, record = samples.convert_to_glb(document.write_file(tmp_path / "input.glb"))
    assert any("larger than the input, for parts stored as floats" in note for note in record.notes)
