import sys

import numpy as np
import pytest

from progrip_core.errors import ProgripError
from progrip_core.geometry.mesh import Mesh
from progrip_core.geometry.transforms import transform_points
from progrip_core.pipeline.inference import infer, infer_parts
from progrip_core.result import Source
from progrip_core.settings import Settings
from tests.fixtures.exact_meshes import join_meshes, make_box, make_table, transform_mesh

CUBE = make_box(1, 1, 1)


def test_infer_zero_tolerance_links_exact_instances():
    (part,) = infer(Source(join_meshes(CUBE, transform_mesh(CUBE, (2, 0, 0)))), Settings(tolerance=0)).program.parts
    assert len(part.translations) == 2


def test_infer_parts_omits_only_the_patterns():
    source = Source(join_meshes(*(transform_mesh(CUBE, (2 * index, 0, 0)) for index in range(4))))
    expected = infer(source).program
    actual = infer_parts(source).program
    assert [(pattern.kind, pattern.count) for pattern in expected.patterns] == [("row", 4)]
    assert not actual.patterns and not actual.pattern_groups
    np.testing.assert_array_equal(actual.parts[0].matrices, expected.parts[0].matrices)


def test_infer_read_only_32_bit_arrays_are_accepted():
    mesh = make_table()
    arrays = mesh.vertices.astype(np.float32), mesh.corners.astype(np.int32), mesh.face_sizes.astype(np.int32)
    for array in arrays:
        array.flags.writeable = False
    assert len(infer(Source(Mesh(*arrays))).built[0].origins) == 4


def test_infer_progress_is_monotonic():
    fractions = []
    result = infer(
        Source(join_meshes(make_table(), transform_mesh(CUBE, (3, 0, 0)), transform_mesh(CUBE, (5, 0, 0)))),
        progress=lambda stage, fraction: fractions.append(fraction),
    )
    assert fractions == sorted(fractions) and fractions[0] >= 0 and fractions[-1] <= 1
    assert "Finding welded copies" in result.seconds


def test_infer_int32_default_integer_links_instances(monkeypatch):
    """Simulates numpy 1.x on Windows for the constructors that return the default integer."""

    def patch_constructor(name):
        original = getattr(np, name)

        def construct_array(*arguments, **keywords):
            array = original(*arguments, **keywords)
            is_explicit = any(value is np.int64 for value in (*arguments, *keywords.values()))
            is_project = sys._getframe(1).f_globals["__name__"].startswith("progrip_core")
            return array.astype(np.int32) if is_project and array.dtype == np.int64 and not is_explicit else array

        monkeypatch.setattr(np, name, construct_array)

    for name in ("arange", "cumsum", "full", "ones", "zeros"):
        patch_constructor(name)
    table = make_table()
    mesh = Mesh(table.vertices, table.corners.astype(np.int32), table.face_sizes.astype(np.int32))
    assert len(infer(Source(mesh)).built[0].origins) == 4


@pytest.mark.parametrize("find", ["all", "loose"])
def test_infer_without_link_separates_components_and_moves_nothing(find):
    mesh = join_meshes(make_table(), transform_mesh(CUBE, (3, 0, 0)), transform_mesh(CUBE, (5, 0, 0)))
    mesh.vertices[-1] += 0.01
    result = infer(Source(mesh), Settings(link=False, find=find, tolerance=2))
    assert [len(built.origins) for built in result.built] == [1, 1, 1]
    assert not result.near_misses
    faces = np.concatenate([built.origins[0].faces for built in result.built])
    np.testing.assert_array_equal(np.sort(faces), np.arange(len(mesh.face_sizes)))
    for built in result.built:
        actual = transform_points(built.part.matrices[0], built.mesh.vertices[built.mesh.corners])
        np.testing.assert_allclose(actual, mesh.vertices[mesh.corners[built.origins[0].corners]], atol=1e-12)


def test_infer_implicit_geometry_without_link_raises():
    with pytest.raises(ProgripError, match="link"):
        infer(Source(CUBE), Settings(geometry="implicit", link=False))
