"""Pattern detection on poses that are shuffled, noisy, and ambiguous under the part's symmetries."""

from dataclasses import replace

import numpy as np
import pytest
from scipy.spatial.transform import Rotation

import progrip_core
from benchmarks.datasets import pattern_shapes as shapes
from benchmarks.quality.patterns import get_detected_keys, get_true_keys, infer_shape
from progrip_core import program_file
from progrip_core.geometry.transforms import make_affine, transform_points
from progrip_core.patterns.detection import detect_patterns
from progrip_core.program import Part, Program
from tests.fixtures.exact_meshes import make_box, make_rock
from tests.fixtures.pattern_models import create_fence, create_shape, make_program


def get_nestings(program):
    return sorted(
        (group.part, *(f"{program.patterns[index].kind} {program.patterns[index].count}" for index in group.patterns))
        for group in program.pattern_groups
    )


def detect_in_poses(mesh, matrices):
    part = Part.from_matrices("Part", np.ptp(mesh.vertices, axis=0) / 2, matrices, np.zeros(len(matrices)), mesh=mesh)
    return detect_patterns(Program([part]))


def make_translations(positions):
    return make_affine(np.tile(np.eye(3), (len(positions), 1, 1)), np.array(positions, float))


@pytest.mark.parametrize("name", shapes.SHAPE_FACTORIES)
def test_detect_patterns_noisy_poses_with_random_symmetries_finds_true_patterns(name):
    rng = np.random.default_rng(1)
    solids = create_shape(name)
    program = make_program(solids, tolerance=0.02)
    true_centers = np.concatenate([part.translations for part in program.parts])
    parts = []
    for part in program.parts:  # Boxes and cylinders are symmetric in each plane of their own frame.
        count = len(part.translations)
        flips = make_affine(rng.choice([-1.0, 1.0], (count, 1, 3)) * np.eye(3), np.zeros(3))
        noise = make_affine(
            Rotation.from_rotvec(rng.normal(0, 0.003, (count, 3))).as_matrix(), rng.normal(0, 0.0015, (count, 3))
        )
        matrices = rng.permutation(part.matrices @ flips @ noise)
        parts.append(Part.from_matrices(part.name, part.scale, matrices, part.errors, mesh=part.mesh))
    detected = detect_patterns(replace(program, parts=parts))
    assert get_detected_keys(detected, true_centers) == get_true_keys(solids)
    for group in detected.pattern_groups:
        matrices = np.eye(4)
        for pattern in (detected.patterns[index] for index in group.patterns):
            matrices = matrices[..., None, :, :] @ pattern.compute_matrices(np.arange(pattern.count))
        centers = parts[group.part].translations[group.copies]
        expected = transform_points(matrices, centers.reshape(-1, 3)[:1])[..., 0, :]
        np.testing.assert_allclose(centers, expected, atol=0.02)


@pytest.mark.slow
def test_find_parts_modeled_shapes_finds_true_patterns():
    for name in shapes.SHAPE_FACTORIES:
        solids = create_shape(name, seed=2)
        assert get_detected_keys(*infer_shape(solids, False, np.random.default_rng(2))) == get_true_keys(solids), name


def test_detect_patterns_fence_shares_row_between_pickets_and_bolts():
    program = progrip_core.detect_patterns(make_program(create_fence()))
    assert get_nestings(program) == [(0, "row 11"), (1, "row 11", "row 2")]
    assert len(program.patterns) == 2
    assert program.patterns[0].spacing == pytest.approx(0.2)
    np.testing.assert_allclose(program.patterns[0].axis, [1, 0, 0], atol=1e-12)


def test_detect_patterns_ring_of_radial_rows_is_nested():
    matrices = shapes.PatternSolid(None, (shapes.make_ring(7), shapes.make_row(4, 3 * shapes.X))).matrices
    program = detect_in_poses(make_rock(0), matrices @ make_translations([[6, 0, 0]]))
    assert get_nestings(program) == [(0, "ring 7", "row 4")]


def test_detect_patterns_large_grid_finds_both_rows():
    grid = shapes.PatternSolid(None, (shapes.make_row(50, 2 * shapes.X), shapes.make_row(30, 3 * shapes.Y)))
    assert get_nestings(detect_in_poses(make_box(1, 1, 1), grid.matrices)) == [(0, "row 50", "row 30")]


def test_detect_patterns_evenly_spaced_random_rotations_finds_nothing():
    rotations = Rotation.random(6, random_state=0).as_matrix()
    assert not detect_in_poses(make_rock(0), make_affine(rotations, np.outer(np.arange(6), [3, 0, 0]))).patterns


@pytest.mark.parametrize("seed", range(5))
def test_detect_patterns_random_positions_finds_nothing(seed):
    positions = np.random.default_rng(seed).uniform(0, 30, (25, 3)) * [1, 1, 0]
    assert not detect_in_poses(make_box(1, 1, 2), make_translations(positions)).patterns


def test_detect_patterns_rows_at_random_positions_finds_each_row():
    rng = np.random.default_rng(0)
    row = np.outer(np.arange(6), [1.5, 0, 0])
    positions = np.concatenate([row + np.array([x, y, 0]) for x, y in rng.uniform(0, 300, (30, 2))])
    assert get_nestings(detect_in_poses(make_box(1, 1, 2), make_translations(positions))) == [(0, "row 6")] * 30


def test_detect_patterns_row_with_gap_gives_two_rows():
    positions = np.outer([0, 1, 2, 3, 4, 6, 7, 8, 9], [3, 0, 0])
    assert get_nestings(detect_in_poses(make_rock(0), make_translations(positions))) == [(0, "row 4"), (0, "row 5")]


def test_detect_patterns_coincident_instances_finds_nothing():
    assert not detect_in_poses(make_rock(0), make_translations(np.zeros((4, 3)))).patterns


def test_detect_patterns_implicit_part_uses_its_box():
    program = make_program(create_fence())
    implicit = replace(program, parts=[replace(part, mesh=None) for part in program.parts])
    assert get_nestings(detect_patterns(implicit)) == get_nestings(detect_patterns(program))


def test_program_file_with_patterns_round_trips():
    program = detect_patterns(make_program(create_shape("chair base")))
    loaded = program_file.loads(program_file.dumps(program))
    assert get_nestings(loaded) == [(0, "ring 6"), (1, "ring 6", "mirror 2")]
    for name in ("patterns", "pattern_groups"):
        np.testing.assert_equal(*(list(map(vars, getattr(source, name))) for source in (loaded, program)))


@pytest.mark.parametrize(
    ("pattern_changes", "group_changes"),
    [
        ({"kind": "helix"}, {}),
        ({"axis": np.zeros(3)}, {}),
        ({"spacing": np.nan}, {}),
        ({"count": 12}, {}),
        ({}, {"part": 3}),
        ({}, {"copies": np.arange(11) + 1}),
    ],
)
def test_program_file_invalid_pattern_is_rejected(pattern_changes, group_changes):
    program = detect_patterns(make_program(create_fence()))
    program.patterns[0] = replace(program.patterns[0], **pattern_changes)
    program.pattern_groups[0] = replace(program.pattern_groups[0], **group_changes)
    with pytest.raises(progrip_core.ProgripError, match="damaged"):
        program_file.loads(program_file.dumps(program))
