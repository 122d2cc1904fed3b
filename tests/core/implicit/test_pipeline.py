from dataclasses import replace

import igl
import numpy as np
import pytest
import trimesh
from scipy.spatial import cKDTree

from progrip_core import program_file
from progrip_core.errors import ProgripError
from progrip_core.geometry.mesh import Mesh
from progrip_core.geometry.proximity import SurfaceQuery
from progrip_core.geometry.sampling import sample_surface
from progrip_core.geometry.topology import is_watertight
from progrip_core.geometry.transforms import transform_points
from progrip_core.geometry.winding import WindingVolume
from progrip_core.implicit import pipeline
from progrip_core.implicit.meshing import mesh_parts
from progrip_core.pipeline.inference import infer
from progrip_core.program import Program, make_canonical_part
from progrip_core.result import MeshedPart, Result, Source
from progrip_core.settings import Settings
from tests.fixtures.fused_meshes import (
    compute_box_sdf,
    compute_vertex_distances,
    flatten_result,
    get_most_instanced_part,
    make_fused_rock,
    make_fused_table,
    mesh_sdf,
)

pytestmark = pytest.mark.slow

IMPLICIT = Settings(geometry="implicit")
NO_DECOMPOSITION = pipeline.ImplicitConfig(decomposition=None)


@pytest.fixture(scope="module")
def result():
    return infer(Source(make_fused_table()), IMPLICIT)


def compute_iou(result, mesh):
    points = np.random.default_rng(0).uniform(mesh.vertices.min(0) - 0.02, mesh.vertices.max(0) + 0.02, (30_000, 3))
    actual = np.zeros(len(points), bool)
    for meshed_part in result.built:
        for pose in meshed_part.part.matrices:
            local = transform_points(np.linalg.inv(pose), points)
            actual |= igl.fast_winding_number(meshed_part.mesh.vertices, meshed_part.mesh.triangles, local) > 0.5
    expected = igl.fast_winding_number(mesh.vertices, mesh.triangles, points) > 0.5
    return (actual & expected).sum() / (actual | expected).sum()


def make_cloud_source(points):
    return Source(Mesh(points, np.zeros(0, int), np.zeros(0, int)))


def test_implicit_table_gives_watertight_instanced_parts(result):
    assert len(get_most_instanced_part(result).part.errors) == 4
    assert all(
        is_watertight(meshed_part.mesh.triangles) and len(meshed_part.mesh.triangles) <= 3000
        for meshed_part in result.built
    )
    assert compute_iou(result, make_fused_table()) > 0.92
    assert np.quantile(compute_vertex_distances(make_fused_table(), flatten_result(result)), 0.99) < 0.01


def test_implicit_table_reports_small_error(result):
    assert 0 < max(part.errors.max() for part in result.program.parts) < 0.015


def test_implicit_table_has_source_instance_counts(result):
    expected = [len(part.errors) for part in infer(Source(make_fused_table())).program.parts]
    assert [len(part.errors) for part in result.program.parts] == expected


def test_implicit_table_with_thin_aprons_does_not_protrude():
    boxes = [[(-0.5, 0.4, -0.5), (0.5, 0.5, 0.5)]]
    boxes += [[(-0.45, 0.3, z), (0.45, 0.41, z + 0.02)] for z in (-0.45, 0.43)]
    boxes += [[(x, 0.3, -0.45), (x + 0.02, 0.41, 0.45)] for x in (-0.45, 0.43)]
    model = trimesh.util.concatenate([trimesh.creation.box(bounds=bounds) for bounds in boxes])
    mesh = Mesh.from_faces(model.vertices, model.faces)
    part = make_canonical_part("Top", mesh, np.eye(4)[None], np.zeros(1))
    source_result = Result(Program([part]), [MeshedPart(part, part.mesh, [])])
    volume = WindingVolume(mesh)
    actual = pipeline.build_implicit_result(Source(mesh), volume, source_result, IMPLICIT, lambda stage, done: None)
    vertices = flatten_result(actual).vertices
    assert volume.surface.find_closest_points(vertices[~volume.contains(vertices)])[0].max() < 0.015


def test_implicit_stored_program_is_small_and_meshes_identically(result):
    stored = program_file.dumps(result.program)
    assert len(stored) < 30_000
    for mesh, meshed_part in zip(mesh_parts(program_file.loads(stored)), result.built, strict=True):
        np.testing.assert_allclose(mesh.vertices, meshed_part.mesh.vertices, atol=1e-6)


def test_mesh_parts_other_weights_raises(result):
    with pytest.raises(ProgripError, match="other weights"):
        mesh_parts(replace(result.program, decoder="0" * 16))


def test_implicit_without_refinement_approximates_shape():
    assert compute_iou(infer(Source(make_fused_table()), replace(IMPLICIT, refine=False)), make_fused_table()) > 0.7


def test_point_cloud_input_requires_implicit_geometry():
    points = sample_surface(make_fused_table(), 20_000)[0]
    actual = infer(make_cloud_source(points), IMPLICIT)
    assert len(get_most_instanced_part(actual).part.errors) == 4
    assert compute_iou(actual, make_fused_table()) > 0.85
    with pytest.raises(ProgripError, match="implicit"):
        infer(make_cloud_source(points))
    with pytest.raises(ProgripError, match="at least 500"):
        infer(make_cloud_source(points[:20]), IMPLICIT)


def test_point_cloud_sparse_thin_walls_add_no_exterior_volume():
    walls = [((0, 0, 0), (0.2, 0.006, 1)), ((0.4, 0.1, 0), (0.15, 0.2, 0.006)), ((0, 0, 0), (1, 0.1, 0.1))]
    model = trimesh.util.concatenate([trimesh.creation.box(sides).apply_translation(center) for center, sides in walls])
    mesh = Mesh.from_faces(model.vertices, model.faces)
    actual = flatten_result(infer(make_cloud_source(sample_surface(mesh, 2500)[0]), IMPLICIT))
    assert np.quantile(SurfaceQuery(actual).find_closest_points(sample_surface(mesh, 2000)[0])[0], 0.9) < 0.01
    assert np.quantile(compute_vertex_distances(actual, mesh), 0.99) < 0.05


def test_implicit_loose_components_and_sheet_are_preserved():
    cubes = [trimesh.creation.box((0.1, 0.2, 0.3)).apply_translation((x, 0, 0)) for x in (0, 1)]
    sheet = trimesh.Trimesh([(0, 1, 0), (1, 1, 0), (1, 1.5, 0), (0, 1.5, 0)], [(0, 1, 2), (0, 2, 3)])
    model = trimesh.util.concatenate([*cubes, sheet])
    mesh = Mesh.from_faces(model.vertices, model.faces)
    actual = infer(Source(mesh), IMPLICIT)
    assert sorted(len(meshed_part.part.errors) for meshed_part in actual.built) == [1, 2]
    assert compute_vertex_distances(mesh, flatten_result(actual)).max() < 0.03
    assert compute_vertex_distances(flatten_result(actual), mesh).max() < 0.02


def test_implicit_zero_area_faces_raises():
    with pytest.raises(ProgripError, match="no volume"):
        infer(Source(Mesh.from_faces(np.outer(range(3), [1, 1, 1]), [[0, 1, 2]])), IMPLICIT)


def test_implicit_block_sides_leave_no_cavity():
    block = trimesh.creation.box((1, 0.8, 0.7))
    mesh = Mesh.from_faces(block.vertices, block.faces)
    identity_instance = (np.eye(4)[None], np.zeros(1))
    sides = [make_canonical_part("Side", mesh.select_faces(faces), *identity_instance) for faces in block.facets]
    source_result = Result(Program(sides), [MeshedPart(side, side.mesh, []) for side in sides])
    assert (
        compute_iou(
            pipeline.build_implicit_result(
                Source(mesh), WindingVolume(mesh), source_result, IMPLICIT, lambda stage, done: None, NO_DECOMPOSITION
            ),
            mesh,
        )
        > 0.98
    )


def test_implicit_intersecting_two_sided_components_are_solid():
    ball = trimesh.creation.icosphere(2, 0.3)
    bar = trimesh.creation.box((1, 0.2, 0.2))
    model = trimesh.util.concatenate([ball, bar.apply_translation((0.3, 0, 0))])
    faces = np.random.default_rng(0).permutation(np.concatenate([model.faces, model.faces[:, ::-1]]))
    actual = infer(Source(Mesh.from_faces(model.vertices, faces)), IMPLICIT)
    assert all(is_watertight(meshed_part.mesh.triangles) for meshed_part in actual.built)
    assert compute_iou(actual, Mesh.from_faces(model.vertices, model.faces)) > 0.95


def test_implicit_curved_sheet_is_preserved():
    x, y = np.mgrid[:12, :12].reshape(2, -1) / 11
    quads = np.arange(144).reshape(12, 12)[:-1, :-1].reshape(-1, 1) + np.array([0, 12, 13, 1])
    mesh = Mesh.from_faces(np.c_[x, y, 0.15 * np.sin(5 * x + 0.4) * np.cos(3 * y + 0.3)], quads)
    assert np.quantile(compute_vertex_distances(mesh, flatten_result(infer(Source(mesh), IMPLICIT))), 0.95) < 0.01


def make_bent_sheet(winding):
    corners = np.array([(x, y, z) for y, z in ((0, 0.6), (0, 0), (0.7, -0.1)) for x in (0, 0.5)])
    return trimesh.Trimesh(corners, np.array([(0, 1, 3), (0, 3, 2), (2, 3, 5), (2, 5, 4)])[:, ::winding])


def make_bowl():
    ball = trimesh.creation.icosphere(2, 0.5)
    return ball.submesh([ball.triangles_center[:, 2] < -0.05], append=True, repair=False)


@pytest.mark.parametrize(
    "sheet", [make_bent_sheet(1), make_bent_sheet(-1), make_bowl()], ids=["bent", "flipped", "bowl"]
)
def test_implicit_open_sheet_adds_no_volume_in_bend(sheet):
    mesh = Mesh.from_faces(sheet.vertices, sheet.faces)
    actual = flatten_result(infer(Source(mesh), IMPLICIT))
    assert compute_vertex_distances(actual, mesh).max() < 0.05
    missed = SurfaceQuery(actual).find_closest_points(sample_surface(mesh, 1000)[0])[0]
    assert np.quantile(missed, 0.98) < 0.012
    assert missed.max() < 0.05  # a latent's cell is 0.03 wide here, and blunts the teeth of the bowl's rim


def test_implicit_scan_with_holes_is_solid():
    model = make_fused_rock()
    is_kept = cKDTree(sample_surface(model, 12)[0]).query(model.face_centers)[0] > 0.06
    assert compute_iou(infer(Source(model.select_faces(np.flatnonzero(is_kept))), IMPLICIT), model) > 0.95


def test_implicit_panel_with_detached_instance_leaves_no_cavity():
    block = ((-0.3, 0, 0), (0.2, 0.3, 0.3))
    board = ((0.485, 0, 0), (0.015, 0.3, 0.3))
    mesh = mesh_sdf(lambda p: np.minimum(compute_box_sdf(p, *block), compute_box_sdf(p, *board)), 80)
    x_coordinates = mesh.face_centers[:, 0]
    mirrored = np.stack([np.eye(4), np.diag([-1.0, 1, 1, 1])])
    sides = [
        x_coordinates < -0.495,
        (x_coordinates >= -0.495) & (x_coordinates < 0),
        (x_coordinates > 0) & (x_coordinates < 0.495),
    ]
    parts = [
        make_canonical_part("Part", mesh.select_faces(np.flatnonzero(side)), mirrored[:count], np.zeros(count))
        for side, count in zip(sides, (2, 1, 1), strict=True)
    ]
    source_result = Result(Program(parts), [MeshedPart(part, part.mesh, []) for part in parts])
    actual = pipeline.build_implicit_result(
        Source(mesh), WindingVolume(mesh), source_result, IMPLICIT, lambda stage, done: None, NO_DECOMPOSITION
    )
    assert [len(meshed_part.part.errors) for meshed_part in actual.built] == [2, 1, 1]
    assert compute_iou(actual, mesh) > 0.985
    filler = transform_points(actual.built[1].part.matrices[0], actual.built[1].mesh.vertices)
    assert filler[:, 0].min() > mesh.vertices[:, 0].min() - 0.001  # it does not show through the panel


def make_two_sided_mesh(*shapes):
    """As ShapeNet has them: every face twice, back to back, in any order."""
    model = trimesh.util.concatenate(shapes)
    return Mesh.from_faces(model.vertices, np.random.default_rng(0).permutation([*model.faces, *model.faces[:, ::-1]]))


def test_implicit_open_cushion_is_solid_to_board():
    board = trimesh.creation.box((1, 1, 0.04)).apply_translation((0, 0, -0.02))
    cushion = trimesh.creation.box((0.9, 0.8, 0.2)).apply_translation((0, 0, 0.1))
    lid = cushion.submesh([cushion.face_normals[:, 2] > -0.5], append=True, repair=False)
    model = board + cushion
    assert (
        compute_iou(
            infer(Source(make_two_sided_mesh(board, lid)), IMPLICIT), Mesh.from_faces(model.vertices, model.faces)
        )
        > 0.96
    )


def test_winding_volume_open_shell_excludes_air_above_seat():
    plug = trimesh.creation.cylinder(0.48, 0.15).apply_translation((0, 0, -0.2))
    shell = make_bowl()
    solid = WindingVolume(
        make_two_sided_mesh(shell.submesh([shell.triangles_center[:, 2] < -0.15], append=True, repair=False), plug)
    )
    assert solid.contains_by_ray_casting(np.array([(0, 0, -0.11), (0, 0, -0.2), (0, 0, -0.35)])).tolist() == [
        False,
        True,
        True,
    ]
