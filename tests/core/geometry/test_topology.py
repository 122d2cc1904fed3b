import numpy as np
import pytest

from progrip_core.geometry.arrays import BLOCK_SIZE
from progrip_core.geometry.mesh import Mesh
from progrip_core.geometry.topology import (
    decode_edge_keys,
    encode_edge_keys,
    find_boundary_edges,
    find_manifold_edge_pairs,
    label_face_components,
)


@pytest.mark.parametrize("count", [0, 1, 2, 50, 2 * BLOCK_SIZE])
def test_edge_queries_random_keys_match_unique(count):
    keys = encode_edge_keys(*np.random.default_rng(0).integers(0, 1 + int(count**0.5), (2, count)))
    unique_keys, inverse, counts = np.unique(keys, return_inverse=True, return_counts=True)
    assert np.array_equal(np.sort(find_boundary_edges(keys)), np.flatnonzero(counts[inverse] == 1))
    assert np.array_equal(np.sort(find_manifold_edge_pairs(keys), axis=None), np.flatnonzero(counts[inverse] == 2))
    assert (keys[find_manifold_edge_pairs(keys)] == unique_keys[counts == 2, None]).all()


@pytest.mark.parametrize("dtype", [np.int32, np.uint32, np.int64, np.uint64])
def test_edge_keys_any_index_dtype_round_trip(dtype):
    edges = np.array([[0, 1, 2**31 - 1], [5, 5, 7]], dtype)
    assert decode_edge_keys(encode_edge_keys(*edges)).tolist() == [[0, 1, 7], [5, 5, 2**31 - 1]]


def test_face_components_int32_objects_do_not_collide():
    mesh = Mesh.from_faces(np.zeros((2**16, 3)), [[0, 1, 2], [0, 1, 2]])
    first, second = label_face_components(mesh, np.array([0, 2**16], np.int32))
    assert first != second
