import pytest

from tests.fixtures.exact_meshes import (
    get_instance_counts,
    infer_loose_parts,
    join_meshes,
    make_box,
    make_cylinder,
    transform_mesh,
)


@pytest.mark.parametrize("length", [0.01, 0.2])
def test_tolerance_small_rods_in_large_model_stay_distinct(length):
    rods = [transform_mesh(make_cylinder(radius, length), (k, 0, 1)) for k, radius in enumerate([0.0015, 0.002] * 2)]
    assert get_instance_counts(infer_loose_parts(join_meshes(make_box(50, 50, 0.1), *rods))) == [2, 2, 1]
