import numpy as np
import pytest

from progrip_blender.io.gltf.document import read_document, write_glb
from progrip_blender.io.gltf.sharing import share_document_geometry
from tests.fixtures import batch_samples
from tests.fixtures import gltf_samples as samples


def test_share_document_geometry_different_seams_share_positions_and_indices(tmp_path):
    attributes, triangles = samples.make_wedges([np.eye(3)])
    attributes = {name: attributes[name] for name in ("POSITION", "NORMAL", "TEXCOORD_0")}
    unwelded = {name: values[triangles.ravel()] for name, values in attributes.items()}
    unwelded["TEXCOORD_0"][:3] += 0.5
    document = samples.DocumentBuilder(materials=[{}, {}])
    document.add_mesh_node([document.add_primitive(attributes, triangles, material=0)])
    document.add_mesh_node([document.add_primitive(unwelded, np.arange(12), material=1)], translation=[9, 0, 0])
    path = document.write_file(tmp_path / "model.glb")
    expected = samples.GlbFile(path).read_world_corners()
    edited = read_document(path)
    share_document_geometry(edited)
    write_glb(edited, path)
    output = samples.GlbFile(path)
    samples.assert_corners_equal(output.read_world_corners(), expected)
    assert output.count_stored_triangles() == 4
    assert sorted(accessor["count"] for accessor in output.root["accessors"]) == [7, 7, 7, 7, 12]


@pytest.mark.slow
def test_convert_obj_with_own_uvs_and_materials_stores_geometry_once(addon, tmp_path):
    lines = [batch_samples.format_rows("v ", batch_samples.VERTICES)]
    lines.append(batch_samples.format_rows("vt ", np.random.default_rng(0).random((12, 2))))
    for face_index, face in enumerate(batch_samples.FACES + 1):
        lines.append(f"usemtl Paint{face_index // 4}\nf {' '.join(f'{index}/{index}' for index in face)}\n")
    library = "".join(f"newmtl Paint{index}\nKd {index / 3} 0 0\n" for index in range(3))
    batch_samples.write_files(tmp_path, {"input.obj": "mtllib input.mtl\n" + "".join(lines), "input.mtl": library})
    output = samples.GlbFile(samples.convert_to_glb(tmp_path / "input.obj")[0])
    assert output.count_stored_triangles() == 4
    assert len({primitive["material"] for primitive in output.primitives}) == 3
    assert len({primitive["attributes"]["TEXCOORD_0"] for primitive in output.primitives}) == 3
    assert len({primitive["attributes"]["NORMAL"] for primitive in output.primitives}) == 1
