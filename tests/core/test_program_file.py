import io
import json
import zipfile
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.ndimage import gaussian_filter
from scipy.spatial.transform import Rotation

from progrip_core import program_file
from progrip_core.errors import ProgripError
from progrip_core.geometry.mesh import Mesh
from progrip_core.program import Assembly, Part, Program

FIXTURE_PATH = Path(__file__).parents[1] / "fixtures" / "version1.progrip"


def make_random_program(seed):
    rng = np.random.default_rng(seed)
    parts = []
    for number in range(rng.integers(1, 5)):
        instance_count, sizes = rng.integers(1, 6), rng.integers(3, 7, rng.integers(0, 9))
        matrices = np.tile(np.eye(4), (instance_count, 1, 1))
        matrices[:, :3, :3] = Rotation.random(instance_count, rng).as_matrix() * rng.choice(
            [-1, 1, 2], (instance_count, 1, 3)
        )
        matrices[:, :3, 3] = rng.normal(size=(instance_count, 3)) * 1e6
        mesh = Mesh(rng.normal(size=(9, 3)), rng.integers(0, 9, sizes.sum()), sizes)
        mesh = rng.choice([None, mesh, Mesh(mesh.vertices, mesh.corners, sizes, mesh.triangle_corners[:, ::-1])])
        latent = gaussian_filter(rng.normal(size=(2, 6, 6, 6)), rng.choice([0, 2]))
        latent = (np.round(latent / np.abs(latent).max() * 127) / 16).astype(np.float32) if rng.random() < 0.7 else None
        errors = rng.choice([np.nan, 0.1], instance_count)
        parts.append(Part.from_matrices(f'Bein "ü" {number}', rng.random(3), matrices, errors, latent, mesh))
    assembly = Assembly("Caster", rng.normal(size=(2, 4, 4)), np.array([0]), np.zeros((2, 1), int))
    return Program(parts, [assembly][: rng.integers(2)], rng.random(), "abc")


def get_fields(value):
    if isinstance(value, list):
        return [get_fields(item) for item in value]
    names = getattr(value, "__dataclass_fields__", None)
    return {name: get_fields(getattr(value, name)) for name in names} if names else value


def edit_fixture(header=lambda header: None, **members):
    with zipfile.ZipFile(FIXTURE_PATH) as archive:
        contents = {name: archive.read(name) for name in archive.namelist()} | members
    header(document := json.loads(contents["program.json"]))
    with zipfile.ZipFile(buffer := io.BytesIO(), "w") as archive:
        for name, data in (contents | {"program.json": json.dumps(document)}).items():
            archive.writestr(name, data)
    return buffer.getvalue()


@pytest.mark.slow
@given(st.integers(0, 10**6))
def test_round_trip_random_program_is_exact(seed):
    program = make_random_program(seed)
    data = program_file.dumps(program)
    np.testing.assert_equal(get_fields(program_file.loads(data)), get_fields(program))
    assert program_file.dumps(program_file.loads(data)) == data


def test_load_version_1_fixture_returns_stored_values():
    program = program_file.load(FIXTURE_PATH)
    leg, seat = program.parts
    assert (leg.name, seat.name, program.tolerance, program.decoder) == ("Leg", "Seat", 0.001, "0123abcd")
    assert leg.translations.tolist() == [[1, 2, 3], [-1, 2, 3]]
    assert leg.sizes.tolist() == [[1, 1, 1], [-1, 1, 1]]
    np.testing.assert_array_equal(leg.latent, (np.arange(128).reshape(2, 4, 4, 4) - 64) / 16)
    assert seat.mesh.vertices.tolist() == [[0, 0, 0], [1, 0, 0], [1, 1, 0], [0, 1, 0]]
    assert seat.mesh.triangles.tolist() == [[0, 1, 3], [1, 2, 3]]
    assert program.assemblies[0].copies.tolist() == [[0], [1]]


def test_dumps_noise_latent_approaches_entropy():
    rng, pose = np.random.default_rng(0), (np.ones(3), np.eye(4)[None], np.zeros(1))
    noise = Part.from_matrices("Noise", *pose, rng.normal(0, 0.5, (8, 16, 16, 16)))
    entropy = np.log2(8 * np.sqrt(2 * np.pi * np.e)) / 8 * noise.latent.size
    assert len(program_file.dumps(Program([noise]))) < 1.05 * entropy + 1200


@pytest.mark.slow
@given(st.integers(0, FIXTURE_PATH.stat().st_size - 1), st.integers(1, 255))
def test_loads_corrupt_byte_never_returns_different_program(offset, bit_mask):
    data = bytearray(FIXTURE_PATH.read_bytes())
    with pytest.raises(ProgripError, match="damaged"):
        program_file.loads(data[:offset])
    data[offset] ^= bit_mask
    try:
        program = program_file.loads(data)
    except ProgripError:
        return
    np.testing.assert_equal(get_fields(program), get_fields(program_file.load(FIXTURE_PATH)))


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (edit_fixture(lambda h: h.update(version=3)), "newer ProGRIP"),
        (edit_fixture(lambda h: h["parts"][0].update(copies=10**12)), "copies; the limit"),
        (edit_fixture(lambda h: h["parts"][0].update(copies=-1)), "damaged"),
        (edit_fixture(lambda h: h["parts"][0].update(copies=1)), "damaged"),
        (edit_fixture(lambda h: h["parts"][0]["latent"].update(shape=[1, 999, 999, 999])), "latent grid; the limit"),
        (edit_fixture(lambda h: h["parts"][1]["mesh"].update(corners=10**10)), "triangles; the limit"),
        (edit_fixture(lambda h: h.update(parts=[{"name": "", "copies": 1}] * 100_001)), "parts; the limit"),
        (edit_fixture(corners=np.array([0, 1, 2, 4], "<i4").tobytes()), "vertex that is not there"),
        (edit_fixture(vertices=np.full(12, np.nan).tobytes()), "not finite"),
        (edit_fixture(assembly_copies=np.array([0, 2], "<i4").tobytes()), "copy that is not there"),
        (b"\x80\x04K\x01.", "not a .progrip file"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_loads_invalid_file_error_names_cause(data, message):
    with pytest.raises(ProgripError, match=message):
        program_file.loads(data)


def test_save_failure_leaves_no_temporary_file(tmp_path):
    (tmp_path / "existing").mkdir()
    with pytest.raises(ProgripError, match="Cannot write"):
        program_file.save(make_random_program(0), tmp_path / "existing")
    assert [path.name for path in tmp_path.iterdir()] == ["existing"]
