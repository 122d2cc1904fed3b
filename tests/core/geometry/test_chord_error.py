import numpy as np
import pytest

from progrip_core.geometry.chord_error import estimate_chord_errors, find_corner_vertices
from progrip_core.geometry.face_graph import FaceGraph
from tests.fixtures.exact_meshes import make_box, make_cylinder, triangulate_mesh

SMOOTH_ANGLE = np.radians(32)


@pytest.mark.parametrize("side_count", [16, 40])
def test_estimate_chord_errors_cylinder_equals_sagitta(side_count):
    errors = estimate_chord_errors(FaceGraph(triangulate_mesh(make_cylinder(2, 5, side_count))), SMOOTH_ANGLE)
    assert errors == pytest.approx(2 * (1 - np.cos(np.pi / side_count)), rel=0.02)


def test_estimate_chord_errors_box_is_zero_and_has_eight_corners():
    graph = FaceGraph(triangulate_mesh(make_box(1, 2, 3, cell_count=2)))
    assert estimate_chord_errors(graph, SMOOTH_ANGLE).max() < 1e-7
    assert len(find_corner_vertices(graph, SMOOTH_ANGLE)) == 8
