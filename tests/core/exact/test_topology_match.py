from unittest.mock import Mock

import numpy as np
import pytest

from progrip_core.exact import topology_match
from progrip_core.pipeline.inference import infer
from progrip_core.result import Source
from tests.fixtures.exact_meshes import (
    infer_loose_parts,
    join_meshes,
    make_box,
    make_cylinder,
    make_prism,
    shuffle_mesh,
    transform_mesh,
    validate_result,
)


def test_topology_match_symmetric_part_prefers_rotation():
    wedge = make_prism([(0, 0), (2, 0), (0.5, 1)], 0.4)
    (part,) = infer_loose_parts(
        join_meshes(wedge, transform_mesh(wedge, (5, 0, 0), scale=np.array([-1, 1, 1])))
    ).program.parts
    assert (part.sizes == 1).all()


@pytest.mark.parametrize("shuffle", [False, True])
@pytest.mark.parametrize("seed", range(4))
def test_topology_match_appearance_outranks_handedness(seed, shuffle):
    rng = np.random.default_rng(seed)
    cube = make_box(1, 1, 1)
    other = transform_mesh(shuffle_mesh(cube, rng) if shuffle else cube, (3, 0, 0))
    corner_values = [
        (cube.vertices[cube.corners] > 0) @ [1, 2, 4],
        (other.vertices[other.corners] > (3, 0, 0)) @ [2, 1, 4],
    ]
    appearances = np.concatenate(corner_values)
    (built,) = infer_loose_parts(join_meshes(cube, other), corner_appearances=appearances).built
    assert np.array_equal(appearances[built.origins[0].corners], appearances[built.origins[1].corners])
    assert built.part.sizes[1, 0] == -1


def test_topology_match_distinct_uvs_uses_materials():
    model = join_meshes(make_box(1, 1, 1), transform_mesh(make_box(1, 1, 1), (3, 0, 0)))
    materials = np.isin(np.arange(12), [0, 10]).astype(int)
    (built,) = validate_result(model, infer(Source(model, None, np.arange(48), materials))).built
    assert np.array_equal(*(materials[correspondence.faces] for correspondence in built.origins))


def test_topology_match_slightly_stretched_symmetric_parts_cost_at_most_one_full_fit_per_pair(monkeypatch):
    match_from_initial_pose = Mock(wraps=topology_match.match_from_initial_pose)
    monkeypatch.setattr(topology_match, "match_from_initial_pose", match_from_initial_pose)
    cylinders = [make_cylinder(0.2, 1 + 0.022 * index) for index in range(6)]
    model = join_meshes(*(transform_mesh(each, (3 * index, 0, 0)) for index, each in enumerate(cylinders)))
    infer_loose_parts(model, tolerance=0.015)
    assert match_from_initial_pose.call_count <= 5
