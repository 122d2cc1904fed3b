"""Moving faces between sets, on a strip of 100 unit quads."""

import numpy as np
import pytest

from progrip_core.geometry.mesh import Mesh
from progrip_core.geometry.transforms import make_affine
from progrip_core.pipeline.face_sets import carve_face_sets, find_nearest_face_sets, remove_specks, transfer_face_mask

STRIP = Mesh.from_faces(
    [(x, y, 0) for x in range(101) for y in range(2)], 2 * np.arange(100)[:, None] + np.array([0, 2, 3, 1])
)


def carve_ranges(sets, is_rigid, claims):
    face_sets, claim_sets = ([np.arange(*bounds) for bounds in ranges] for ranges in (sets, claims))
    changes, best_claims, _ = carve_face_sets(STRIP, face_sets, np.array(is_rigid), claim_sets)
    return {index: faces.tolist() for index, faces in changes.items()}, best_claims.tolist()


def test_carve_face_sets_claim_inside_a_set_leaves_both_sides():
    changes, _ = carve_ranges([(0, 60), (60, 100)], [False, False], [(20, 30)])
    assert changes == {0: [*range(20), *range(30, 60)]}


@pytest.mark.parametrize(
    ("is_neighbor_rigid", "expected"), [(False, {0: [], 1: list(range(36, 100))}), (True, {0: list(range(36, 40))})]
)
def test_carve_face_sets_scrap_of_a_replaced_set_joins_a_neighbor_that_can_grow(is_neighbor_rigid, expected):
    assert carve_ranges([(0, 40), (40, 100)], [True, is_neighbor_rigid], [(0, 36)])[0] == expected


def test_carve_face_sets_rigid_set_ignores_an_overlap_along_its_border():
    changes, best_claims = carve_ranges([(0, 40), (40, 100)], [True, True], [(0, 0), (38, 100)])
    assert changes == {1: []}
    assert best_claims[1] == 1


def test_carve_face_sets_replaced_set_does_not_survive_in_shared_faces():
    assert carve_ranges([(38, 100), (0, 40)], [True, True], [(0, 38)])[0] == {1: []}


@pytest.mark.parametrize(
    ("claims", "expected"),
    [
        ([(0, 20), (50, 72)], [(20, 50), (70, 100)]),  # The borders differ by a strip, which both keep.
        ([(0, 20), (50, 80)], [(20, 50), (80, 100)]),  # They differ by more, so the link ends.
    ],
)
def test_carve_face_sets_linked_sets_lose_the_same_region(claims, expected):
    face_sets = [np.arange(50), np.arange(50, 100)]
    links = [(np.arange(2), make_affine(np.array([np.eye(3)] * 2), np.array([(0, 0, 0), (50, 0, 0)])))]
    changes, _, _ = carve_face_sets(STRIP, face_sets, np.ones(2, bool), [np.arange(*each) for each in claims], links)
    assert [changes[index].tolist() for index in range(2)] == [list(range(*bounds)) for bounds in expected]


def test_carve_face_sets_replaced_set_does_not_survive_as_a_speck_inside_a_rigid_neighbor():
    vertices = STRIP.vertices - np.outer(STRIP.vertices[:, 0] > 70, (0.99, 0, 0))  # Face 70 is a sliver.
    mesh = Mesh.from_faces(vertices, STRIP.corners.reshape(-1, 4))
    face_sets = [np.append(np.arange(40), 70), np.setdiff1d(np.arange(40, 100), 70)]
    changes, _, (specks,) = carve_face_sets(mesh, face_sets, np.array([False, True]), [np.arange(40)])
    assert (changes[0].tolist(), specks.tolist()) == ([], [70])


def test_carve_face_sets_speck_inside_a_claim_joins_it():
    changes, _, (specks,) = carve_face_sets(STRIP, [np.arange(100)], np.array([False]), [np.delete(np.arange(100), 9)])
    assert (changes[0].tolist(), specks.tolist()) == ([], [9])


def test_remove_specks_fills_holes_and_drops_islands_below_the_limit():
    mesh = Mesh(STRIP.vertices.copy(), STRIP.corners, STRIP.face_sizes)
    widths = np.where(np.isin(np.arange(100), [10, 80]), 0.1, 1)
    mesh.vertices[2:, 0] = np.cumsum(widths).repeat(2)
    expected = (np.arange(100) < 50) | (np.arange(100) > 94)
    np.testing.assert_array_equal(remove_specks(mesh, expected ^ (widths < 1)), expected)


def test_transfer_face_mask_returns_the_faces_under_each_pose():
    poses = [make_affine(np.eye(3), np.array(offset)) for offset in ((30.0, 0, 0.05), (0, 0, 1.0))]
    shifted, lifted = transfer_face_mask(STRIP, np.arange(100) < 3, STRIP, poses, 0.1)
    assert (shifted.tolist(), lifted.tolist()) == ([30, 31, 32], [])


def test_find_nearest_face_sets_prefers_the_adjacent_set():
    face_sets = [np.arange(10), np.arange(43, 100)]
    assert find_nearest_face_sets(STRIP, [np.arange(10, 40), np.arange(30, 43)], face_sets) == [0, 1]
