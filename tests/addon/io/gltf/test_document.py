import json

import bpy
import numpy as np

from progrip_blender.io.gltf.document import read_document
from tests.fixtures import gltf_samples as samples
from tests.fixtures.model_import import import_content


def test_read_document_integers_with_decimal_points_are_integers(tmp_path):
    attributes, triangles = samples.make_wedges([np.eye(3)])
    document = samples.DocumentBuilder()
    primitive = document.add_primitive({"POSITION": attributes["POSITION"]}, triangles)
    document.add_mesh_node([primitive], name="Wedge", extras={"mass": 2.0})
    text = json.dumps(json.loads(document.write_file(tmp_path / "a.gltf").read_text(), parse_int=float))
    import_content(tmp_path, "a.gltf", text)
    assert len(bpy.data.objects["Wedge"].data.polygons) == 4
    (node,) = read_document(tmp_path / "a.gltf").root["nodes"]
    assert (repr(node["mesh"]), repr(node["extras"]["mass"])) == ("0", "2.0")
