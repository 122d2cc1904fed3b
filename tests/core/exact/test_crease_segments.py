import numpy as np
import pytest
from manifold3d import Manifold, OpType

from progrip_core.exact.crease_partition import PartitionConfig, partition_at_creases
from progrip_core.geometry.face_graph import FaceGraph
from progrip_core.geometry.mesh import Mesh
from tests.fixtures.exact_meshes import (
    flip_faces,
    get_instance_counts,
    infer_and_validate,
    make_ladder,
    make_table,
    transform_mesh,
    triangulate_mesh,
)
from tests.fixtures.fused_meshes import get_most_instanced_part


def unite_solids(*solids):
    union = Manifold.batch_boolean(list(solids), OpType.Add).to_mesh64()
    return Mesh.from_faces(np.array(union.vert_properties), np.array(union.tri_verts))


def make_plate_with(*solids):
    """One solid stands in each unit cell of a row, sunk into a plate whose top is at z = 0."""
    plate = Manifold.cube((len(solids) + 0.3, 1.2, 0.3)).translate((-0.5, -0.5, -0.3))
    return unite_solids(plate, *(solid.translate((index, 0, -0.1)) for index, solid in enumerate(solids)))


@pytest.mark.parametrize(("mesh", "expected_count"), [(make_table(), 5), (make_table(0.07), 5), (make_ladder(6), 8)])
@pytest.mark.parametrize("seed", range(3))
def test_partition_at_creases_flush_and_inset_joints_are_cut(mesh, expected_count, seed):
    graph = FaceGraph(triangulate_mesh(mesh, np.random.default_rng(seed)))
    assert partition_at_creases(graph, PartitionConfig()).max() + 1 == expected_count


@pytest.mark.slow
def test_crease_segments_more_shapes_than_templates_are_all_linked():
    pegs = [Manifold.cylinder(0.6 + 0.05 * index, 0.2, quality=3 + index % 5) for index in range(20)]
    mesh = make_plate_with(*pegs, *(peg.rotate((0, 0, 40)) for peg in pegs))
    assert get_instance_counts(infer_and_validate(mesh)) == [2] * 20 + [1]


@pytest.mark.parametrize("is_inverted", [False, True])
def test_crease_segments_shallow_buttons_are_linked(is_inverted):
    mesh = transform_mesh(make_plate_with(*[Manifold.cube((0.5, 0.4, 0.13))] * 5), (3, 1, 2), (1, 2, 3))
    assert get_instance_counts(infer_and_validate(flip_faces(mesh) if is_inverted else mesh)) == [5, 1]


def test_crease_segments_turned_leg_is_one_part():
    sections = [(0.8, 0.15, 0), (0.3, 0.3, 0.7), (0.9, 0.1, 0.9)]
    cylinders = [Manifold.cylinder(height, radius, quality=8).translate((0, 0, z)) for height, radius, z in sections]
    result = infer_and_validate(make_plate_with(*[Manifold.batch_boolean(cylinders, OpType.Add)] * 4))
    assert get_instance_counts(result) == [4, 1]
    assert 2 * get_most_instanced_part(result).part.scale.max() == pytest.approx(1.7)


@pytest.mark.parametrize("side_count", [8, 20, 64])
@pytest.mark.parametrize("depth", [0.02, 1])
def test_crease_segments_drilled_post_is_not_linked(depth, side_count):
    post = Manifold.cube((0.4, 0.4, 2))
    drilled = post - Manifold.cylinder(depth + 1, 0.01, quality=side_count).rotate((0, 90, 0)).translate((-1, 0.2, 1))
    assert get_instance_counts(infer_and_validate(make_plate_with(post, post, drilled, post))) == [3, 1]


def test_crease_segments_pane_has_both_sides():
    openings = [Manifold.cube((0.8, 1, 1)).translate((0.1 + index, -0.5, 0.1)) for index in range(3)]
    frame = Manifold.batch_boolean([Manifold.cube((3.4, 0.2, 1.5)), *openings], OpType.Subtract)
    mesh = unite_solids(frame, Manifold.cube((3, 0.02, 1.1)).translate((0.05, 0.05, 0.05)))
    result = infer_and_validate(mesh)
    assert get_instance_counts(result)[0] == 3
    assert np.sort(2 * get_most_instanced_part(result).part.scale) == pytest.approx([0.02, 0.8, 1])
