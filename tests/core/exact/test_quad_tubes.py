import numpy as np
import pytest

from progrip_core.exact.quad_tubes import label_quad_tubes
from progrip_core.geometry.face_graph import FaceGraph
from tests.fixtures.exact_meshes import make_ladder, subdivide_mesh, triangulate_mesh


@pytest.mark.parametrize("levels", [0, 2])
def test_label_quad_tubes_each_rung_is_one_tube(levels):
    cage = make_ladder(3)
    labels = label_quad_tubes(FaceGraph(subdivide_mesh(cage, levels))).reshape(len(cage.face_sizes), -1)
    is_rung = np.isclose(cage.face_centers[:, 0], 0.25)
    rung_labels, face_counts = np.unique(labels[is_rung], return_counts=True)
    assert face_counts.tolist() == [4 * 4**levels] * 3
    assert not np.isin(labels[~is_rung], rung_labels).any()


def test_label_quad_tubes_triangles_have_none():
    assert (label_quad_tubes(FaceGraph(triangulate_mesh(make_ladder(3)))) == -1).all()
