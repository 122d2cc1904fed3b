import numpy as np
import pytest

from progrip_core.geometry.mesh import Mesh
from progrip_core.geometry.proximity import SurfaceQuery
from progrip_core.pipeline.inference import infer
from progrip_core.result import Source
from progrip_core.settings import Settings
from tests.fixtures.exact_meshes import (
    flip_faces,
    get_instance_counts,
    get_polygons,
    infer_and_validate,
    infer_loose_parts,
    join_meshes,
    make_box,
    make_polygon_mesh,
    make_rock,
    transform_mesh,
)


def test_grouping_inside_out_instance_is_flipped_only_if_safe():
    model = join_meshes(flip_faces(transform_mesh(make_rock(0), (3, 0, 0), scale=-1)), make_rock(0))
    result = infer_loose_parts(model, inside_out=True)
    assert get_instance_counts(result) == [2]
    assert result.built[0].origins[0].faces[0] > 0 and "1 inside-out copy" in result.notes[0]
    assert get_instance_counts(infer_loose_parts(model)) == [1]
    assert get_instance_counts(infer(Source(model, culls_backfaces=True), Settings(find="loose", inside_out=True))) == [
        1
    ]
    assert get_instance_counts(
        infer_loose_parts(
            join_meshes(make_rock(0), flip_faces(transform_mesh(make_rock(0), scale=1.05))), inside_out=True
        )
    ) == [1]  # An inverted hull for outlines.


@pytest.mark.parametrize("find", ["loose", "all"])
def test_grouping_component_with_fragment_does_not_match_itself(find):
    body = make_rock(0, 200)
    fragment = Mesh.from_faces(body.vertices[0] + [[0, 0, 0], [1e-4, 0, 0], [0, 1e-4, 0]], [[0, 1, 2]])
    result = infer_and_validate(join_meshes(body, fragment), find=find)
    assert get_instance_counts(result) == [1] and not result.near_misses
    assert len(result.built[0].mesh.face_sizes) == len(body.face_sizes) + 1


def test_grouping_cavities_beside_equal_solid_stay_cavities():
    rock = make_rock(0)
    cavities = [flip_faces(transform_mesh(rock, (x, 0, 0))) for x in (-4, 4)]
    result = infer_and_validate(join_meshes(make_box(20, 10, 10), *cavities, transform_mesh(rock, (0, 30, 0))))
    assert get_instance_counts(result) == [2, 1]
    assert SurfaceQuery(result.built[0].mesh).signed_volume < 0


@pytest.mark.parametrize("face", [0, 7, 50])
def test_grouping_instance_with_one_flipped_face_is_not_linked(face):
    rock = make_rock(0, 200)
    polygons = get_polygons(rock)
    polygons[face] = polygons[face][::-1]
    model = join_meshes(rock, transform_mesh(make_polygon_mesh(rock.vertices, polygons), (5, 0, 0)))
    assert get_instance_counts(infer_loose_parts(model)) == [1]


@pytest.mark.parametrize(("height", "expected_counts"), [(0.002, [2]), (0.05, [1])])
def test_grouping_reversed_sheet_is_linked_by_a_reflection_only_if_flat_within_the_tolerance(height, expected_counts):
    vertices = [(0, 0, 0), (2, 0, 0), (1.7, 1.1, 0), (0.1, 0.6, 0), (0.9, 0.4, height)]
    sheet = make_polygon_mesh(vertices, [(0, 1, 4), (1, 2, 4), (2, 3, 4), (3, 0, 4)])
    result = infer_loose_parts(join_meshes(sheet, flip_faces(transform_mesh(sheet, (4, 0, 0)))))
    assert get_instance_counts(result) == expected_counts
    assert not any("right side out" in note for note in result.notes)


def test_grouping_similar_inside_out_component_is_not_suggested():
    similar = transform_mesh(make_rock(0), (3, 0, 0), scale=np.array([1, 1, 1.04]))
    assert infer_loose_parts(join_meshes(make_rock(0), similar)).near_misses
    assert not infer_loose_parts(join_meshes(make_rock(0), flip_faces(similar))).near_misses
