import numpy as np
from hypothesis import assume, given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

from progrip_blender.io.gltf.document import GltfDocument
from progrip_blender.io.gltf.nodes import add_node, iterate_scene_nodes


@given(arrays(np.int64, (3, 4), elements=st.integers(-3, 3), fill=st.nothing()))
def test_add_node_any_invertible_matrix_is_the_world_matrix(rows):
    matrix = np.vstack([rows, [0.0, 0, 0, 1]])
    assume(abs(np.linalg.det(matrix)) > 0.5)
    document = GltfDocument()
    add_node(document, {}, matrix)
    *_, leaf = iterate_scene_nodes(document)
    np.testing.assert_allclose(leaf.world_matrix, matrix, atol=1e-7)
