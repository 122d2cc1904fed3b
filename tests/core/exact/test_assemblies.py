import numpy as np
import pytest

from progrip_core.geometry.transforms import transform_points
from tests.fixtures.exact_meshes import (
    infer_and_validate,
    join_meshes,
    make_box,
    make_cylinder,
    make_rock,
    shuffle_mesh,
    transform_mesh,
    triangulate_mesh,
)


def infer_parts(*meshes):
    return infer_and_validate(join_meshes(*meshes), find="loose").program.parts


def make_caster():
    wheels = [transform_mesh(make_cylinder(0.3, 0.1), (0.2, y, 0), (np.pi / 2, 0, 0)) for y in (-0.1, 0.2)]
    return join_meshes(
        transform_mesh(make_box(0.6, 0.2, 0.4), (0.1, 0, 0.2)),
        transform_mesh(make_cylinder(0.05, 0.5, 8), (0, 0, 0.4)),
        *wheels,
    )


@pytest.mark.parametrize("seed", range(5))
@pytest.mark.parametrize(
    ("mesh", "half_extents"),
    [
        (triangulate_mesh(make_box(1, 1, 1)), [0.5] * 3),
        (make_box(1, 2, 4), [0.5, 1, 2]),
        (make_cylinder(0.5, 1, 32), [0.5] * 3),
    ],
)
def test_part_axes_random_rotation_follow_shape(mesh, half_extents, seed):
    rng = np.random.default_rng(seed)
    (part,) = infer_parts(*(transform_mesh(mesh, (9 * k, 0, 0), rng.normal(size=3)) for k in range(3)))
    assert np.sort(part.scale) == pytest.approx(half_extents, rel=0.01)


def test_part_frame_upright_instance_has_identity_pose():
    mesh = make_box(1, 2, 4)
    (part,) = infer_parts(
        transform_mesh(mesh, (0, 0, 0), (1, 2, 3), 2),
        transform_mesh(mesh, (9, 0, 0), (2, 0, 1)),
        transform_mesh(mesh, (20, 1, 2)),
    )
    upright = part.translations[:, 0].argmax()
    assert part.rotations[upright] == pytest.approx(np.eye(3), abs=1e-9)
    assert part.translations[upright] == pytest.approx([20, 1, 2])
    assert sorted(part.sizes[:, 0]) == [1, 1, pytest.approx(2)]


def test_part_frame_translated_instances_have_no_rotation():
    rng = np.random.default_rng(0)
    (part,) = infer_parts(*(shuffle_mesh(transform_mesh(make_cylinder(1, 3), (5 * k, 0, 0)), rng) for k in range(4)))
    assert (part.rotations == np.eye(3)).all()


def test_part_names_distinct_shapes_describe_shape():
    shapes = [make_box(0.1, 0.1, 3), make_box(0.2, 0.2, 2), make_box(1, 1, 0.02), make_rock(0)]
    parts = infer_parts(
        *(transform_mesh(mesh, (4 * x, 4 * y, 0)) for y, mesh in enumerate(shapes) for x in range(2)),
        transform_mesh(make_rock(1), (9, 0, 0)),
    )
    assert sorted(part.name for part in parts) == ["Bar 1", "Bar 2", "Panel", "Part", "Remainder"]


@pytest.mark.parametrize("seed", range(4))
def test_find_assemblies_repeated_caster_gives_one_assembly(seed):
    rng = np.random.default_rng(seed)
    casters = [transform_mesh(make_caster(), (3 * k, 0, 0), rng.normal(size=3)) for k in range(5)]
    spare_wheel = transform_mesh(make_cylinder(0.3, 0.1), (0, 5, 0))
    result = infer_and_validate(shuffle_mesh(join_meshes(*casters, spare_wheel), rng), find="loose")
    (assembly,) = result.program.assemblies
    parts = result.program.parts
    assert assembly.copies.shape == (5, 4)
    assert np.linalg.det(assembly.matrices) == pytest.approx(1)
    for matrix, instances in zip(assembly.matrices, assembly.copies, strict=True):
        centers = np.array(
            [parts[part].translations[instance] for part, instance in zip(assembly.parts, instances, strict=True)]
        )
        assert np.abs(transform_points(np.linalg.inv(matrix), centers)).max() < 1


def test_find_assemblies_different_relative_poses_gives_none():
    pegs = [transform_mesh(make_cylinder(0.1, 1), (5 * k + 0.2 * k, 0, 0.5)) for k in range(3)]
    result = infer_and_validate(
        join_meshes(*pegs, *(transform_mesh(make_box(2, 1, 1), (5 * k, 0, 0)) for k in range(3)))
    )
    assert result.program.assemblies == []


def test_find_assemblies_mirrored_occurrence_is_included():
    result = infer_and_validate(
        join_meshes(
            transform_mesh(make_caster(), (2, 0, 0)),
            transform_mesh(make_caster(), (-2, 0, 0), scale=np.array([-1, 1, 1])),
        )
    )
    assert [assembly.copies.shape for assembly in result.program.assemblies] == [(2, 4)]
