from dataclasses import replace

import numpy as np
import pytest
import torch
import trimesh
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.spatial import cKDTree
from scipy.spatial.transform import Rotation

from progrip_core.geometry.mesh import Mesh
from progrip_core.geometry.transforms import make_affine, transform_points
from progrip_core.implicit.decomposition import decompose_segments
from progrip_core.implicit.segment import Segment
from progrip_core.metrics import compute_majority_labels, compute_mean_iou
from progrip_core.pipeline.inference import infer
from progrip_core.result import Source
from progrip_core.settings import Settings
from train.procedural import furniture
from train.procedural.builder import ProgramBuilder
from train.procedural.primitives import sample_union_surface

IDENTITY = np.eye(4)[None]
MIRRORED = np.stack([np.eye(4), np.diag([-1.0, 1, 1, 1])])
SEAT = [(-0.3, 0, 0), (0.3, 0.05, 0.6)]
BACK = [(-0.3, 0.04, 0), (0.3, 0.7, 0.05)]
ARMS = [[(x, 0.04, 0.04), (x + 0.05, 0.35, 0.6)] for x in (-0.3, 0.25)]


def sample_box_union(boxes):
    """Points on the union of boxes, their normals, and the box of each."""
    solids = [trimesh.creation.box(bounds=bounds) for bounds in boxes]
    model = trimesh.util.concatenate(solids)
    points, faces = trimesh.sample.sample_surface(model, int(10_000 * model.area), seed=0)
    offset_points = (points + 1e-4 * model.face_normals[faces])[:, None]
    bounds = np.array(boxes)
    is_exposed = ~((offset_points > bounds[:, 0]) & (offset_points < bounds[:, 1])).all(2).any(1)
    return points[is_exposed], model.face_normals[faces[is_exposed]], faces[is_exposed] // 12


def decompose_boxes(*parts, rotation=IDENTITY[0], is_predicted=False, **fields):
    """Each part is a list of boxes, and its poses. With `is_predicted`, each box has its own label."""
    clouds = [(*sample_box_union(boxes), poses) for boxes, poses in parts]
    count = sum(len(points) * len(poses) for points, *_, poses in clouds)
    segments = [
        Segment(
            p, n, is_predicted * box, len(p) / count, poses, (k,), **{key: v[k] for key, v in fields.items()}
        ).apply_pose(rotation)
        for k, (p, n, box, poses) in enumerate(clouds)
    ]
    model = np.vstack([transform_points(segment.poses, segment.points).reshape(-1, 3) for segment in segments])
    return segments, decompose_segments(segments, cKDTree(model), count / 10_000)


@pytest.mark.slow
@settings(max_examples=6, deadline=None, derandomize=True)
@given(st.integers(0, 10_000), st.booleans())
def test_decompose_rotated_shell_splits_at_bends(seed, has_arms):
    boxes = [SEAT, BACK] + ARMS * has_arms
    rotation = make_affine(Rotation.random(None, seed).as_matrix(), np.zeros(3))
    (shell,), parts = decompose_boxes((boxes, IDENTITY), rotation=rotation)
    assert len(parts) == len(boxes)
    assert sum(len(part.points) for part in parts) == len(shell.points)
    assert sum(part.area for part in parts) == pytest.approx(1)
    predicted_labels = np.repeat(np.arange(len(parts)), [len(part.points) for part in parts])
    expected_labels = sample_box_union(boxes)[2][
        cKDTree(shell.points).query(np.vstack([part.points for part in parts]))[1]
    ]
    assert (
        compute_mean_iou(compute_majority_labels(predicted_labels, expected_labels)[predicted_labels], expected_labels)
        > 0.75
    )


@pytest.mark.slow
@settings(max_examples=10, deadline=None, derandomize=True)
@given(st.floats(0.02, 1), st.floats(0.02, 1))
def test_decompose_convex_solid_stays_whole(width, depth):
    segments, parts = decompose_boxes(([[(0, 0, 0), (1, width, depth)]], IDENTITY))
    assert parts == segments


def test_decompose_tube_stays_whole():
    tube = trimesh.creation.annulus(0.3, 0.33, 0.5)
    points, faces = trimesh.sample.sample_surface(tube, 5000, seed=0)
    segments = [Segment(np.asarray(points), tube.face_normals[faces], 0 * faces, 1, IDENTITY, (0,))]
    assert decompose_segments(segments, cKDTree(points), tube.area) == segments


def test_decompose_post_crossing_seat_splits_into_instanced_halves():
    post = [(0.3, -0.5, 0), (0.34, 0.45, 0.04)]
    _, parts = decompose_boxes(([SEAT], IDENTITY), ([post], MIRRORED))
    ends = sorted((part.points[:, 1].min(), part.points[:, 1].max()) for part in parts if len(part.poses) == 2)
    np.testing.assert_allclose(ends, [(-0.5, 0.05), (0.05, 0.45)], atol=0.01)


def test_decompose_symmetric_post_with_inverted_instance_splits_into_upright_halves():
    post = [(0.3, -0.5, 0), (0.34, 0.5, 0.04)]
    inverted = np.stack([np.eye(4), np.diag([-1.0, -1, 1, 1])])
    _, parts = decompose_boxes(([SEAT], IDENTITY), ([post], inverted))
    halves = [part for part in parts if len(part.poses) == 2]
    assert len(halves) == 2
    for half in halves:
        first, second = transform_points(half.poses, half.points).mean(1)
        np.testing.assert_allclose(second, first * (-1, 1, 1), atol=0.01)


def test_decompose_post_crossing_shelves_stays_whole():
    shelves = [([[(-0.3, y, 0), (0.3, y + 0.03, 0.4)]], IDENTITY) for y in (0, 0.45, 0.9)]
    segments, parts = decompose_boxes(*shelves, ([[(0.3, 0, 0), (0.34, 0.93, 0.04)]], MIRRORED))
    assert set(parts) == set(segments)


@pytest.mark.parametrize(("groups", "count"), [((0, 0), 1), ((0, 1), 2)])
def test_decompose_small_segment_merges_within_group_only(groups, count):
    assert (
        len(
            decompose_boxes(([SEAT], IDENTITY), ([[(0, 0.05, 0.2), (0.03, 0.06, 0.23)]], IDENTITY), merge_group=groups)[
                1
            ]
        )
        == count
    )


@pytest.mark.parametrize(("sides", "instance_counts"), [((0.3, -0.33), [2]), ((0.3,), [2, 1])])
def test_decompose_fragment_merges_only_if_on_every_instance(sides, instance_counts):
    fragments = [([[(x, 0.02, 0.1), (x + 0.03, 0.045, 0.13)]], IDENTITY) for x in sides]
    _, parts = decompose_boxes(([[(0.1, 0, 0), (0.5, 0.02, 0.4)]], MIRRORED), *fragments)
    assert [len(part.poses) for part in parts] == instance_counts


@pytest.mark.parametrize(("is_predicted", "count"), [(False, 1), (True, 2)])
def test_decompose_small_protrusion_splits_only_if_predicted(is_predicted, count):
    assert (
        len(decompose_boxes(([SEAT, [(0, -0.04, 0.2), (0.02, 0.005, 0.22)]], IDENTITY), is_predicted=is_predicted)[1])
        == count
    )


def test_decompose_predicted_boundary_on_plane_is_ignored():
    segments, parts = decompose_boxes(
        ([[(-0.3, 0, 0), (0.01, 0.05, 0.6)], [(0, 0, 0), (0.3, 0.05, 0.6)]], IDENTITY), is_predicted=True
    )
    assert parts == segments


@pytest.mark.parametrize(("shift", "instance_counts"), [(0, [2]), (0.1, [2, 2])])
def test_decompose_fitting_merges_only_with_consistent_pose(shift, instance_counts):
    poses = make_affine(MIRRORED[:, :3, :3], np.array([(0, 0, 0), (0, 0, shift)]))
    plate = [(0.1, 0, 0), (0.7, 0.02, 0.6)]
    stud = [(0.3, 0.02, 0.2), (0.325, 0.025, 0.225)]
    _, parts = decompose_boxes(([plate], MIRRORED), ([stud], poses), is_exact=(True, True))
    assert [len(part.poses) for part in parts] == instance_counts
    assert sum(part.area * len(part.poses) for part in parts) == pytest.approx(1)


def test_decompose_fixed_segment_stays_whole():
    segments, parts = decompose_boxes(([SEAT, BACK], IDENTITY), is_predicted=True, is_fixed=(True,))
    assert parts == segments


def test_decompose_island_and_cavity_are_removed():
    (seat, island, ball), _ = decompose_boxes(([SEAT], IDENTITY), ([SEAT], IDENTITY), ([SEAT], IDENTITY))
    island = replace(island, points=island.points * 0.002 + 0.5, area=1e-5)
    ball = replace(ball, points=ball.points * 0.02 - 0.5, area=1e-4)
    cavity = replace(ball, normals=-ball.normals)
    assert decompose_segments([seat, island, cavity, ball], seat.tree, 1) == [seat, ball]


@pytest.mark.parametrize(("is_exact", "instance_counts"), [(False, [1]), (True, [2, 1])])
def test_decompose_flat_patches_merge_unless_exact(is_exact, instance_counts):
    (seat,), _ = decompose_boxes(([SEAT], IDENTITY))
    patch = seat[np.linalg.norm(seat.points - (0.1, 0.05, 0.3), axis=1) < 0.02]
    parts = decompose_segments(
        [seat, replace(patch, poses=MIRRORED, source_parts=(1,), is_exact=is_exact)], seat.tree, 1
    )
    assert [len(part.poses) for part in parts] == instance_counts


@pytest.mark.slow
def test_infer_bent_sheet_splits_into_seat_and_back():
    corners = np.array([(x, y, z) for y, z in ((0, 0.6), (0, 0), (0.7, -0.1)) for x in (0, 0.5)]) * 30 + 100
    sheet = Mesh.from_faces(corners, [(0, 1, 3), (0, 3, 2), (2, 3, 5), (2, 5, 4)])
    centers = [each.part.translations[0] for each in infer(Source(sheet), Settings(geometry="implicit")).built]
    np.testing.assert_allclose(sorted(centers, key=lambda c: c[1]), [(107.5, 100, 109), (107.5, 110.5, 98.5)], atol=1)


@pytest.mark.slow
def test_infer_solid_shell_splits_into_seat_and_back():
    outline = [(0, 0), (0, 18), (1, 18), (1, 1), (21, 1), (21, 0)]
    corners = np.array([(x, y, z) for x in (0, 15) for y, z in outline]) + 100
    cap = np.array([(0, 1, 2), (0, 2, 3), (0, 3, 4), (0, 4, 5)])
    walls = [face for k in range(6) for face in ((k, k + 6, (k + 1) % 6), ((k + 1) % 6, k + 6, (k + 1) % 6 + 6))]
    shell = Mesh.from_faces(corners, np.vstack([cap, cap[:, ::-1] + 6, walls]))
    centers = [each.part.translations[0] for each in infer(Source(shell), Settings(geometry="implicit")).built]
    np.testing.assert_allclose(
        sorted(centers, key=lambda c: c[1]), [(107.5, 100.5, 109), (107.5, 110.5, 100.5)], atol=1
    )


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(4))
def test_chair_labels_random_chair_are_ordered_by_height(seed):
    furniture.build_chair(builder := ProgramBuilder(np.random.default_rng(seed), [], torch.device("cpu")))
    cloud = sample_union_surface(builder.program)
    labels = builder.get_point_labels(cloud.points.numpy(), cloud.part_labels.numpy())
    leg, seat, back = (cloud.points[labels == name, 1].mean() for name in ("leg", "seat", "back"))
    assert leg < seat < back
