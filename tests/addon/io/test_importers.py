"""One batch of input files: all valid files give the same result, and each invalid file fails independently."""

import contextlib
import io
import json
import struct
from types import SimpleNamespace

import numpy as np
import pytest

import progrip_core
from progrip_core.geometry.transforms import transform_points
from tests.fixtures import batch_samples as samples
from tests.fixtures.batch_samples import FACES, VERTICES

pytestmark = pytest.mark.slow

TEXT_WRITERS = {
    extension: getattr(samples, f"format_{extension}") for extension in ("obj", "off", "ply", "stl", "usda")
}
WRITERS = {f"text.{extension}": writer for extension, writer in TEXT_WRITERS.items()}
WRITERS |= {"binary.ply": samples.encode_binary_ply, "binary.stl": samples.encode_binary_stl}
TEXT_VARIANTS = {
    "bom": lambda text: text.encode("utf-8-sig"),
    "utf16": lambda text: text.replace("\n", "\r\n").encode("utf-16"),
    "crlf": lambda text: text.replace("\n", "\r\n"),
    "cr": lambda text: text.replace("\n", "\r"),
    "spaced": lambda text: text.replace("\n", " \n\n"),
    "unterminated": str.rstrip,
}
LIBRARY_NAMES = {"cp1250": "dřevo", "cp1251": "дерево", "cp932": "木目シート", "cp936": "木纹贴图"}
VALID_FILES = {
    **{
        f"{variant}-{extension}.{extension}": TEXT_VARIANTS[variant](writer())
        for variant in TEXT_VARIANTS
        for extension, writer in TEXT_WRITERS.items()
    },
    **{name.replace(".", "-") + name[name.index(".") :]: writer() for name, writer in WRITERS.items()},
    "Stühle [v2]/Büro 椅子.OBJ": samples.format_obj(),
    "backslash-comment.obj": f"# from C:\\models\\\n{samples.format_obj()}",
    "faceted.stl": samples.format_stl().replace("wedges", "faceted vertex"),
    "no-header.off": samples.format_off().removeprefix("OFF\n"),
    **{
        f"{page}.obj": f"mtllib {name}.mtl\n{samples.format_obj()}".encode(page) for page, name in LIBRARY_NAMES.items()
    },
    "latin.obj": f"o Stühle\n{samples.format_obj()}".encode("cp1252"),
    "continued.obj": samples.format_obj().replace("f 1 3", "f 1 \\\n3"),
    "no-library.obj": f"mtllib gone.mtl\nusemtl wood\n{samples.format_obj()}",
    "duplicate-faces.obj": samples.format_obj(faces=np.vstack([FACES, FACES[:2], [[0, 0, 1]]])),
    "uppercase.STL": samples.format_stl().upper(),
    "padded.stl": samples.encode_binary_stl() + b"\0\0",
    "no-endsolid.stl": samples.format_stl().removesuffix("endsolid wedges\n"),
    **{
        f"count-{count}.stl": samples.encode_binary_stl().replace(struct.pack("<I", 12), struct.pack("<I", count), 1)
        for count in (0, 5)
    },
    "zero-padded.stl": samples.encode_binary_stl() + bytes(200),
    "spaced-header.ply": samples.encode_binary_ply().replace(b"end_header", b"end_header "),
    **{f"{variant}-fbx.fbx": transform(samples.format_fbx()) for variant, transform in TEXT_VARIANTS.items()},
    "joined-header.off": samples.format_off().replace("OFF\n", "# as in ModelNet\nOFF"),
}
EDGE_CASES = {
    "kilometers.obj": (samples.format_obj(VERTICES * 1e6), 1, 3),
    "microns.obj": (samples.format_obj(VERTICES * 1e-6), 1, 3),
    "flipped.obj": (samples.format_obj(faces=FACES[:, ::-1]), 1, 3),
    "sheet.off": ("OFF\n4 1 0\n0 0 0\n1 0 0\n1 1 0\n0 1 0\n4 0 1 2 3\n", 1, 1),
}
NAN_VERTICES = np.where(VERTICES == 3.5, np.nan, VERTICES)
OVERSIZED_GLTF = {"asset": {"version": "2.0"}, "accessors": [{"count": 10**9}]}
INVALID_FILES = {
    **{f"nan-{name.replace('.', '-')}-{name}": (writer(NAN_VERTICES), "finite") for name, writer in WRITERS.items()},
    **{f"cut-{name.replace('.', '-')}-{name}": (writer()[:-22], "cut short") for name, writer in WRITERS.items()},
    **{
        f"comma-{name}.{name}": (TEXT_WRITERS[name]().replace(".25", ",25"), "decimal points")
        for name in ("obj", "off", "ply", "stl")
    },
    **{f"empty-{extension}.{extension}": ("", "empty") for extension in ("obj", "blend", "glb")},
    **{
        f"html-{name}.{name}": ("<html>404</html>" * 9, "damaged|is not")
        for name in (*TEXT_WRITERS, "gltf", "glb", "fbx", "blend")
    },
    "cut-text-obj-text.obj": (samples.format_obj()[:-4], "cut short"),
    "index.obj": (samples.format_obj() + "f 1 2 99\n", "vertex index"),
    "points.obj": (samples.format_rows("v ", VERTICES), "no faces"),
    "cut-ascii.fbx": (samples.format_fbx()[:300], "cut short"),
    "cut.glb": (struct.pack("<4s4I", b"glTF", 2, 9999, 999, 0), "cut short"),
    "huge-ply.ply": (samples.format_ply_header("binary_little_endian", 10**9), "limit is 50,000,000"),
    "huge-gltf.gltf": (json.dumps(OVERSIZED_GLTF), "limit is 50,000,000"),
    "no-buffer.gltf": (json.dumps({"buffers": [{"uri": "gone.bin", "byteLength": 1}]}), "gone.bin is missing"),
}


@pytest.fixture(scope="module")
def batch(tmp_path_factory):
    input_directory = tmp_path_factory.mktemp("in")
    output_directory = tmp_path_factory.mktemp("out")
    samples.write_files(input_directory, VALID_FILES)
    samples.write_files(input_directory, {name: case[0] for name, case in (EDGE_CASES | INVALID_FILES).items()})
    samples.write_files(input_directory, {f"{name}.mtl": "newmtl wood\n" for name in LIBRARY_NAMES.values()})
    with contextlib.redirect_stderr(stderr := io.StringIO()):
        exit_code = samples.run_convert_command(input_directory, output_directory)
    report = samples.read_report(output_directory)
    entries = {entry["input"].removeprefix(f"{input_directory}/"): entry for entry in report.values()}
    return SimpleNamespace(
        exit_code=exit_code, stderr=stderr.getvalue(), entries=entries, output_directory=output_directory
    )


@pytest.mark.parametrize("name", VALID_FILES)
def test_import_valid_file_gives_expected_parts(batch, name):
    entry = batch.entries[name]
    assert entry["error"] is None
    assert [entry[key] for key in ("parts", "copies", "faces_before", "faces_after")] == [1, 3, 12, 4]
    (part,) = progrip_core.load((batch.output_directory / entry["output"]).with_suffix(".progrip")).parts
    vertices = np.concatenate([transform_points(matrix, part.mesh.vertices) for matrix in part.matrices])
    actual_radii = np.sort(np.linalg.norm(vertices, axis=1))
    np.testing.assert_allclose(actual_radii, np.sort(np.linalg.norm(VERTICES, axis=1)), atol=1e-5)


@pytest.mark.parametrize("name", EDGE_CASES)
def test_import_extreme_scale_or_topology_converts(batch, name):
    assert (batch.entries[name]["parts"], batch.entries[name]["copies"]) == EDGE_CASES[name][1:]


@pytest.mark.parametrize("name", INVALID_FILES)
def test_import_invalid_file_fails_with_cause(batch, name):
    entry = batch.entries[name]
    assert entry["status"] == "failed"
    assert any(cause in entry["error"] for cause in INVALID_FILES[name][1].split("|"))
    assert not (batch.output_directory / entry["output"]).exists()


def test_convert_failures_print_one_line_each_and_set_exit_code(batch):
    failures = [batch.entries[name] for name in INVALID_FILES]
    assert batch.exit_code == 1
    assert sorted(batch.stderr.splitlines()) == sorted(f"{entry['input']}: {entry['error']}" for entry in failures)


def test_import_missing_library_and_dropped_faces_are_noted(batch):
    assert 'The material library "gone.mtl" is missing.' in batch.entries["no-library.obj"]["notes"]
    assert any(note.endswith("dropped: 3.") for note in batch.entries["duplicate-faces.obj"]["notes"])


@pytest.mark.parametrize("code_page", LIBRARY_NAMES)
def test_import_library_name_in_other_code_page_is_found(batch, code_page):
    entry = batch.entries[f"{code_page}.obj"]
    assert any(path.endswith(f"/{LIBRARY_NAMES[code_page]}.mtl") and size for path, size in entry["read"].items())
    assert not any("missing" in note or "UTF-8" in note for note in entry["notes"])


def test_import_off_polygon_is_not_triangulated(batch):
    assert batch.entries["sheet.off"]["faces_after"] == 1
