from dataclasses import replace

import numpy as np
import pytest

from progrip_core.errors import ProgripError
from progrip_core.pipeline.inference import find_instances_of_faces
from progrip_core.result import Source
from tests.fixtures.exact_meshes import (
    displace_vertex,
    get_instance_counts,
    infer_and_validate,
    join_meshes,
    make_box,
    make_gear,
    make_ladder,
    make_polygon_soup,
    make_rock,
    make_table,
    shuffle_mesh,
    subdivide_mesh,
    transform_mesh,
    triangulate_mesh,
    validate_result,
)
from tests.fixtures.fused_meshes import get_most_instanced_part

MODELS = {  # The mesh, and the instance and face counts of its most frequent part.
    "flush legs": (make_table(), 4, 5),
    "inset legs": (make_table(0.07), 4, 5),
    "rungs": (make_ladder(7), 7, 4),
    "arms": (make_gear(5, tooth_length=4, tooth_width=0.3), 5, 5),
    "teeth": (make_gear(18), 18, 5),
}


@pytest.mark.parametrize("name", MODELS)
def test_welded_quad_regions_are_cut_along_edges(name):
    mesh, instance_count, faces = MODELS[name]
    built = get_most_instanced_part(infer_and_validate(mesh))
    assert (len(built.origins), len(built.mesh.face_sizes)) == (instance_count, faces)
    assert (built.mesh.face_sizes == 4).all()
    assert get_instance_counts(infer_and_validate(mesh, find="loose")) == [1]


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(2))
@pytest.mark.parametrize("name", MODELS)
def test_welded_rotated_noisy_soup_finds_all_instances(name, seed):
    (mesh, instance_count, _) = MODELS[name]
    rng = np.random.default_rng(seed)
    mesh = transform_mesh(shuffle_mesh(triangulate_mesh(mesh, rng), rng), rng.normal(size=3), rng.normal(size=3))
    mesh = replace(mesh, vertices=mesh.vertices + rng.uniform(-1e-4, 1e-4, mesh.vertices.shape))
    assert get_instance_counts(infer_and_validate(make_polygon_soup(mesh)))[0] == instance_count


@pytest.mark.slow
@pytest.mark.parametrize("name", MODELS)
def test_welded_smooth_joints_find_all_instances(name):
    mesh, instance_count, _ = MODELS[name]
    assert instance_count in get_instance_counts(infer_and_validate(subdivide_mesh(mesh)))


def test_welded_leftover_rails_are_matched():
    assert get_instance_counts(infer_and_validate(make_ladder(6))) == [6, 2]


def test_welded_edited_leg_stays_in_remainder():
    mesh = make_table()
    result = infer_and_validate(displace_vertex(mesh, mesh.vertices[:, 2].argmin(), (0.02, 0, 0)))
    assert get_instance_counts(result) == [3, 1]


def test_welded_different_objects_share_parts():
    first = make_table()
    second = transform_mesh(make_table(0.07), (3, 0, 0), (0, 0, 1))
    objects = np.repeat([0, 1], [len(first.face_sizes), len(second.face_sizes)])
    assert get_instance_counts(infer_and_validate(join_meshes(first, second), face_objects=objects)) == [8, 1, 1]


@pytest.mark.parametrize(
    "mesh", [make_box(1, 1, 6, cell_count=4), make_box(2, 1, 0.05, cell_count=6), make_rock(0, 300)]
)
def test_welded_plain_shape_stays_whole(mesh):
    assert get_instance_counts(infer_and_validate(mesh)) == [1]


def test_selection_welded_region_finds_all_instances():
    mesh = make_gear(9)
    tooth = get_most_instanced_part(infer_and_validate(mesh)).origins[4].faces
    result = validate_result(mesh, find_instances_of_faces(Source(mesh), tooth))
    assert get_instance_counts(result) == [9, 1]
    assert np.array_equal(result.built[0].origins[0].faces, np.sort(tooth))


def test_selection_loose_component_matches_only_its_scaled_instances():
    rocks = [transform_mesh(make_rock(0), (3 * k, 0, 0), (k, 1, 0), size) for k, size in enumerate([1.3, 1, -1, 1])]
    mesh = join_meshes(
        *rocks, transform_mesh(make_box(1, 1, 1), (0, 4, 0)), transform_mesh(make_box(1, 1, 1), (3, 4, 0))
    )
    result = validate_result(mesh, find_instances_of_faces(Source(mesh), np.arange(len(rocks[0].face_sizes))))
    assert get_instance_counts(result) == [4, 1]
    assert result.built[0].origins[0].faces[0] == 0


def test_selection_single_face_finds_all_instances():
    mesh = make_box(1, 2.3, 3.7, cell_count=2)
    assert get_instance_counts(validate_result(mesh, find_instances_of_faces(Source(mesh), np.array([0])))) == [8, 1]


@pytest.mark.parametrize("faces", [[], [6], [-1], [0.5]])
def test_selection_invalid_faces_raises(faces):
    with pytest.raises(ProgripError, match=r"[Ss]elect"):
        find_instances_of_faces(Source(make_box(1, 1, 1)), np.array(faces))
