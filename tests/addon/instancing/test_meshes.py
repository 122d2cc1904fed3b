"""Validation and repair of topology, since Blender crashes on invalid meshes."""

from dataclasses import replace

import bpy
import numpy as np
import pytest
from hypothesis import HealthCheck, example, given, settings
from hypothesis import strategies as st

from progrip_blender.bpy_utils.attribute_transfer import create_mesh_arrays
from progrip_blender.bpy_utils.mesh_arrays import AttributeLayer, read_corner_normals, read_mesh_arrays
from progrip_blender.instancing.meshes import create_mesh
from progrip_core.errors import ProgripError
from progrip_core.geometry.arrays import normalize_vectors
from progrip_core.geometry.mesh import Mesh
from tests.fixtures import scene_models as models

pytestmark = pytest.mark.usefixtures("scene")

VERTICES = np.random.default_rng(0).normal(size=(6, 3)).astype(np.float32).astype(float)
FACE_LISTS = st.lists(st.lists(st.integers(0, 5), min_size=3, max_size=6), min_size=1, max_size=6, unique_by=frozenset)


def make_arrays(faces):
    arrays = create_mesh_arrays(Mesh(VERTICES, np.concatenate(faces), np.array([len(face) for face in faces])))
    normals = normalize_vectors(np.random.default_rng(1).normal(size=(len(arrays.mesh.corners), 3)))
    counts = {"POINT": len(VERTICES), "EDGE": len(arrays.edges), "FACE": len(faces), "CORNER": len(normals)}
    layers = {domain: AttributeLayer(domain, "INT", np.arange(count)[:, None]) for domain, count in counts.items()}
    return replace(arrays, normals=normals, layers=layers, has_automatic_normals=False)


@pytest.mark.slow
@settings(suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(faces=FACE_LISTS)
@example(faces=[[0, 1, 2], [1, 1, 2], [1, 1, 3], [4, 4, 4]])
@example(faces=[[0, 1, 2, 0, 3, 4], [5, 0, 1, 5]])
def test_create_mesh_repeated_vertex_is_repaired_with_attributes(faces):
    arrays = make_arrays(faces)
    data = create_mesh("Degenerate", arrays, (None,))
    actual = read_mesh_arrays(data, [])
    assert not data.validate()
    np.testing.assert_array_equal(actual.mesh.vertices[actual.mesh.corners], VERTICES[arrays.mesh.corners])
    np.testing.assert_array_equal(actual.layers["POINT"].values[actual.mesh.corners, 0], arrays.mesh.corners)
    np.testing.assert_array_equal(actual.layers["EDGE"].values[actual.corner_edges, 0], arrays.corner_edges)
    for domain in ("FACE", "CORNER"):
        np.testing.assert_array_equal(actual.layers[domain].values, arrays.layers[domain].values)


def test_create_mesh_loose_edges_are_kept_except_self_loops():
    arrays = replace(make_arrays([[0, 1, 2]]), layers={})
    data = create_mesh("Edges", replace(arrays, edges=np.vstack([arrays.edges, [[3, 3], [4, 5]]])), (None,))
    assert sorted(edge.key for edge in data.edges) == [(0, 1), (0, 2), (1, 2), (4, 5)]


@pytest.mark.parametrize("value", [np.nan, np.inf])
def test_create_mesh_non_finite_normals_use_default(value):
    arrays = make_arrays([[0, 1, 2], [3, 4, 5]])
    arrays.normals[:3] = value
    normals = read_corner_normals(create_mesh("Normals", arrays, (None,)))
    np.testing.assert_allclose(normals[:3], normalize_vectors(arrays.face_area_vectors[[0, 0, 0]]), atol=1e-3)
    np.testing.assert_allclose(normals[3:], arrays.normals[3:], atol=1e-2)


@pytest.mark.parametrize(
    ("mesh_fields", "array_fields", "message"),
    [
        ({"vertices": VERTICES * np.nan}, {}, "not finite"),
        ({"vertices": VERTICES * 1e300}, {}, "not finite"),
        ({"face_sizes": np.array([2, 1])}, {}, "face sizes"),
        ({"face_sizes": np.array([4])}, {}, "face sizes"),
        ({"corners": np.array([0, 1, 6])}, {}, "in corners"),
        ({}, {"edges": np.array([[0, 1], [0, 2], [-1, 2]])}, "in edges"),
        ({}, {"corner_edges": np.array([0, 1, 3])}, "in corner_edges"),
    ],
)
def test_create_mesh_invalid_arrays_raise_without_datablock(mesh_fields, array_fields, message):
    arrays = make_arrays([[0, 1, 2]])
    with pytest.raises(ProgripError, match=message):
        create_mesh("Invalid", replace(arrays, mesh=replace(arrays.mesh, **mesh_fields), **array_fields), (None,))
    assert not bpy.data.meshes


def test_build_part_meshes_repaired_topology_keeps_vertex_attributes():
    def infer_degenerate_part(source):
        result = models.infer_box_result(source)
        (meshed,) = result.built
        corners = meshed.mesh.corners.copy()
        corners[1] = corners[0]
        return replace(result, built=[replace(meshed, mesh=replace(meshed.mesh, corners=corners))])

    source = models.create_joined_boxes(smooth=True)
    models.add_random_attribute(source, "Weight", "FLOAT", "POINT")
    expected = np.unique(models.read_visible_corners()["Weight"])
    models.convert_with_oracle([source], infer_degenerate_part)
    assert not any(obj.data.validate() for obj in models.get_mesh_objects())
    np.testing.assert_array_equal(np.unique(models.read_visible_corners()["Weight"]), expected)
