"""Face properties and colors of PLY and OFF files."""

import struct

import bpy
import numpy as np
import pytest

from tests.fixtures.model_import import import_content

POSITIONS = [(0, 0, 0), (1, 0, 0), (1, 1, 0), (0, 1, 0), (2, 0, 0)]
POSITION_ROWS = [" ".join(map(str, position)) for position in POSITIONS]


def encode_ply(encoding, faces):
    """Vertex i has the UV (i / 8, row / 8), and a face has the color (255, 50 * row, 0) and the label `row`."""
    header = ["ply", f"format {encoding} 1.0", "comment TextureFile wood.png", "element vertex 5"]
    header += [*(f"property float {axis}" for axis in "xyz"), f"element face {len(faces)}"]
    header += ["property list uchar int vertex_indices", "property list uchar float texcoord"]
    header += [*(f"property uchar {channel}" for channel in ("red", "green", "blue")), "property int label"]
    rows = [("3f", position) for position in POSITIONS]
    for row, face in enumerate(faces):
        uvs = [value for index in face for value in (index / 8, row / 8)]
        rows.append((f"B{len(face)}iB{len(uvs)}f3Bi", [len(face), *face, len(uvs), *uvs, 255, 50 * row, 0, row]))
    if encoding == "ascii":
        body = "".join(" ".join(map(str, values)) + "\n" for _, values in rows).encode()
    else:
        body = b"".join(struct.pack((">" if "big" in encoding else "<") + layout, *values) for layout, values in rows)
    return "\n".join([*header, "end_header\n"]).encode() + body


def read_srgb_colors():
    return np.array([element.color_srgb[:3] for element in bpy.data.meshes[0].color_attributes.active_color.data])


@pytest.mark.parametrize("encoding", ["ascii", "binary_little_endian", "binary_big_endian"])
@pytest.mark.parametrize(
    ("faces", "expected_rows"),
    [([(0, 1, 2), (1, 4, 2)], [0, 1]), ([(0, 1, 2, 3), (1, 4, 2)], [0, 1]), ([(0, 1, 2), (0, 1), (1, 4, 2)], [0, 2])],
)
def test_import_ply_face_properties_are_kept(tmp_path, encoding, faces, expected_rows):
    notes = import_content(tmp_path, "a.ply", encode_ply(encoding, faces))
    (mesh,) = bpy.data.meshes
    corners = [(index, row) for row in expected_rows for index in faces[row]]
    np.testing.assert_array_equal([element.vector for element in mesh.uv_layers[0].uv], np.array(corners) / 8)
    np.testing.assert_allclose(255 * read_srgb_colors(), [(255, 50 * row, 0) for _, row in corners], atol=0.01)
    assert [element.value for element in mesh.attributes["label"].data] == expected_rows
    assert mesh.materials[0].node_tree.nodes["Image Texture"].image.filepath == str(tmp_path / "wood.png")
    assert 'The texture "wood.png" is missing.' in notes


@pytest.mark.parametrize("header", ["COFF", "CNOFF"])
@pytest.mark.parametrize(
    ("first", "other", "expected_green"),
    [("0 0 0", "255 51 0", 0.2), ("0 0 0 1", "1 1 0 1", 1), ("0 0 0", "1.0 0.2 0", 0.2), ("0. 0 0", "255. 51. 0", 0.2)],
)
def test_import_off_vertex_colors_in_any_range_are_kept(tmp_path, header, first, other, expected_green):
    normal = "0 0 1" if header == "CNOFF" else ""
    rows = [f"{row} {normal} {other if index else first}" for index, row in enumerate(POSITION_ROWS[:3])]
    import_content(tmp_path, "a.off", "\n".join([header, "3 1 0", *rows, "3 0 1 2"]))
    np.testing.assert_allclose(read_srgb_colors(), [(0, 0, 0), *[(1, expected_green, 0)] * 2], atol=0.003)


@pytest.mark.parametrize("color", ["255 51 0", "1 0.2 0 1"])
def test_import_off_face_colors_are_kept(tmp_path, color):
    import_content(tmp_path, "a.off", "\n".join(["OFF", "5 2 0", *POSITION_ROWS, "4 0 1 2 3", f"3 1 4 2 {color}"]))
    np.testing.assert_allclose(read_srgb_colors(), [(1, 1, 1)] * 4 + [(1, 0.2, 0)] * 3, atol=0.003)
