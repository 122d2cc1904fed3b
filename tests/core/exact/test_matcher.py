import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from progrip_core.exact.matcher import ExactConfig, ExactMatcher
from progrip_core.geometry.mesh import Mesh
from progrip_core.geometry.transforms import transform_points
from progrip_core.pipeline.inference import infer
from progrip_core.result import Source
from progrip_core.settings import Settings
from tests.fixtures.exact_meshes import (
    displace_vertex,
    flip_faces,
    get_instance_counts,
    infer_and_validate,
    infer_loose_parts,
    join_meshes,
    make_box,
    make_cylinder,
    make_gear,
    make_polygon_mesh,
    make_polygon_soup,
    make_rock,
    shuffle_mesh,
    transform_mesh,
    triangulate_mesh,
    validate_result,
)

SHAPES = {
    "cube": make_box(1, 1, 1),
    "split cube": triangulate_mesh(make_box(1, 1, 1, cell_count=2)),
    "rod": make_cylinder(0.1, 2, 32),
    "split disc": triangulate_mesh(make_cylinder(1, 0.1, 24)),
    "gear": make_gear(12),
    "sheet": make_polygon_mesh([(0, 0, 0), (1, 0, 0), (1, 1, 0), (0, 1, 0)], [[0, 1, 2, 3]]),
    "triangle": make_polygon_mesh([(0, 0, 0), (1, 0, 0), (0.2, 0.7, 0)], [[0, 1, 2]]),
    "two-sided": join_meshes(make_rock(1), flip_faces(make_rock(1))),
}
seeds = st.integers(0, 2**32 - 1)
meshes = st.sampled_from(list(SHAPES.values())) | st.builds(make_rock, seeds, st.integers(8, 150))
few_examples = settings(max_examples=40)


def make_random_instances(mesh, rng, instance_count, sizes=lambda rng: rng.uniform(0.5, 1.5) * rng.choice([-1, 1])):
    return [transform_mesh(mesh, (6 * k, 0, 0), rng.normal(size=3), sizes(rng)) for k in range(instance_count)]


@pytest.mark.slow
@few_examples
@given(
    meshes, seeds, st.integers(2, 5), st.booleans(), st.sampled_from([0, 1e-7, 1e-4]), st.sampled_from([1e-4, 1, 1e4])
)
def test_matcher_posed_shuffled_instances_form_one_part(mesh, seed, instance_count, as_soup, noise, unit):
    rng = np.random.default_rng(seed)
    model = shuffle_mesh(join_meshes(*make_random_instances(mesh, rng, instance_count)), rng)
    noises = noise * np.sin(model.vertices * 1e3)  # A function of position, like rounding.
    model = replace(model, vertices=(model.vertices + noises + rng.normal(size=3) * 1000) * unit)
    result = infer_loose_parts(make_polygon_soup(model) if as_soup else model)
    assert get_instance_counts(result) == [instance_count]
    assert all(correspondence.weights is None for correspondence in result.built[0].origins)


@pytest.mark.slow
@few_examples
@given(st.sampled_from(["cube", "rod", "gear", "sheet"]), seeds)
def test_matcher_random_triangulations_form_one_part(name, seed):
    rng = np.random.default_rng(seed)
    first, *others = make_random_instances(SHAPES[name], rng, 3)
    assert get_instance_counts(
        infer_loose_parts(join_meshes(first, *(triangulate_mesh(mesh, rng) for mesh in others)))
    ) == [3]


@pytest.mark.slow
@few_examples
@given(meshes, seeds)
def test_matcher_anisotropic_scale_matches_only_if_enabled(mesh, seed):
    rng = np.random.default_rng(seed)
    sizes = [(1, 1, 1), (1.5, 1, 0.8), (0.6, -1.2, 0.9)]
    model = join_meshes(
        *(transform_mesh(mesh, (6 * k, 0, 0), rng.normal(size=3), np.array(size)) for k, size in enumerate(sizes))
    )
    assert get_instance_counts(infer_loose_parts(model, stretch=True)) == [3]
    assert get_instance_counts(infer_loose_parts(model))[0] == 1


def test_matcher_anisotropic_left_handed_strain_eigenvectors_form_one_part():
    """With this seed, every strain tensor's eigenvectors are left-handed, and the canonical axes do not fit."""
    rng = np.random.default_rng(2271)
    rock = make_rock(0, 8)
    scales = np.array([(1, 1, 1), (1.5, 1, 0.8), (0.6, -1.2, 0.9)])
    instances = [transform_mesh(rock, (6 * index, 0, 0), rng.normal(size=3), scales[index]) for index in range(3)]
    assert get_instance_counts(infer_loose_parts(join_meshes(*instances), stretch=True)) == [3]


def test_matcher_anisotropic_shuffled_instances_form_one_part():
    rng = np.random.default_rng(0)
    model = join_meshes(*make_random_instances(make_rock(3), rng, 4, lambda rng: rng.uniform(0.5, 2, 3)))
    assert get_instance_counts(infer_loose_parts(shuffle_mesh(model, rng), stretch=True)) == [4]


def test_matcher_noisy_polygon_soup_forms_one_part():
    rng = np.random.default_rng(0)
    model = make_polygon_soup(join_meshes(*make_random_instances(make_rock(0), rng, 3)))
    model = replace(model, vertices=model.vertices + rng.uniform(-5e-5, 5e-5, model.vertices.shape))
    assert get_instance_counts(infer(Source(model), Settings(find="loose"))) == [3]


def test_matcher_touching_shells_are_separated():
    assert get_instance_counts(
        infer_loose_parts(
            join_meshes(*(transform_mesh(make_box(2, 1, 1), (2 * x, 0, z)) for x in range(3) for z in range(2)))
        )
    ) == [6]


@pytest.mark.parametrize("find", ["loose", "all"])
@pytest.mark.parametrize("instance_count", [2, 4])
@pytest.mark.slow
def test_matcher_displaced_vertex_reports_near_miss(find, instance_count):
    rng = np.random.default_rng(1)
    shape = make_rock(0, 200)
    edited = transform_mesh(displace_vertex(shape, 7, 0.1 * shape.vertices[7]), (0, 4, 0), (1, 0, 2))
    model = join_meshes(
        *make_random_instances(shape, rng, instance_count - 1, lambda rng: 1), shuffle_mesh(edited, rng)
    )
    result = infer_and_validate(model, find=find)
    assert get_instance_counts(result) == [instance_count - 1, 1]
    (near_miss,) = result.near_misses
    assert near_miss.error == pytest.approx(0.1 * np.linalg.norm(shape.vertices[7]), rel=0.3)
    assert np.array_equal(near_miss.faces, np.arange(len(model.face_sizes))[-len(shape.face_sizes) :])
    assert np.allclose(
        transform_points(near_miss.matrix, result.built[near_miss.part].mesh.vertices).mean(0),
        edited.vertices.mean(0),
        atol=0.01,
    )
    assert get_instance_counts(infer_and_validate(model, find=find, tolerance=102 * near_miss.error / model.size)) == [
        instance_count
    ]


def test_matcher_below_smallest_part_stays_in_remainder():
    model = join_meshes(
        *(transform_mesh(make_rock(0), (3 * k, 0, 0)) for k in range(2)),
        *(transform_mesh(make_box(0.1, 0.1, 0.1), (k, 2, 0)) for k in range(5)),
    )
    assert get_instance_counts(infer_loose_parts(model)) == [5, 2]
    assert get_instance_counts(infer_loose_parts(model, smallest_part=10)) == [2, 1]


def test_matcher_touching_objects_share_parts_but_not_remainders():
    meshes = [
        make_box(1, 1, 1),
        transform_mesh(make_rock(0), (0, 5, 0)),
        transform_mesh(make_box(1, 1, 1), (1, 0, 0)),
        transform_mesh(make_rock(1), (0, 9, 0)),
    ]
    objects = np.repeat([0, 0, 1, 1], [len(mesh.face_sizes) for mesh in meshes])
    result = infer_and_validate(join_meshes(*meshes), face_objects=objects)
    assert [part.name for part in result.program.parts] == ["Part", "Remainder 1", "Remainder 2"]
    assert all(np.ptp(objects[correspondence.faces]) == 0 for built in result.built for correspondence in built.origins)


def test_matcher_degenerate_faces_and_unused_vertices_are_accepted():
    line = Mesh.from_faces([(0, 0, 0), (1, 0, 0), (2, 0, 0), (1e6, 0, 0)], [(0, 1, 2), (0, 0, 0), (0, 0, 1)])
    model = join_meshes(
        line,
        transform_mesh(line, (0, 3, 0)),
        transform_mesh(make_rock(0), (0, 6, 0)),
        transform_mesh(make_rock(0), (0, 9, 0)),
    )
    result = infer_and_validate(model, stretch=True)
    assert get_instance_counts(result)[0] == 2 and result.program.tolerance < 0.02


@pytest.mark.slow
def test_matcher_loose_components_do_not_import_torch():
    code = (
        "import sys, progrip_core as p;"
        "p.find_parts([(0, 0, 0), (1, 0, 0), (0, 1, 0)], [(0, 1, 2)], p.Settings(find='loose'));"
        "sys.exit('torch' in sys.modules)"
    )
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


def test_matcher_dominant_component_stays_in_remainder():
    model = join_meshes(
        make_rock(0, 2000),
        transform_mesh(make_box(1, 1, 1), (5, 0, 0)),
        transform_mesh(make_box(1, 1, 1), (8, 0, 0)),
    )
    matcher = ExactMatcher(Source(model), Settings(), ExactConfig(dominant_face_count=100))
    matcher.match_loose_components(lambda fraction: None)
    assert not matcher.singletons
    assert get_instance_counts(validate_result(model, matcher.build_result())) == [2, 1]
