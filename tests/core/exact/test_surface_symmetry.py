import numpy as np
import pytest

from progrip_core.geometry.mesh import Mesh
from progrip_core.geometry.proximity import SurfaceQuery, compute_hausdorff_distance
from progrip_core.geometry.topology import is_watertight
from progrip_core.geometry.transforms import transform_points
from tests.fixtures.exact_meshes import (
    get_instance_counts,
    infer_and_validate,
    make_polygon_mesh,
    make_polygon_soup,
    make_prism,
    transform_mesh,
    triangulate_mesh,
)


def make_ribbed_column(rib_count, get_segment_count, get_height=lambda rib: 0.25, get_shift=lambda rib: 0.0):
    """A band with one parabolic rib, or groove if its height is negative, in each sector, between two flanges."""
    outline = []
    for rib in range(rib_count):
        parameters = np.linspace(-1, 1, get_segment_count(rib) + 1)
        angles = (rib + 0.35 * parameters + get_shift(rib)) * 2 * np.pi / rib_count
        radii = 1 + get_height(rib) * (1 - parameters**2)
        outline.append(radii[:, None] * np.column_stack([np.cos(angles), np.sin(angles)]))
    outline = np.concatenate(outline)
    flange = 1.5 * outline / np.linalg.norm(outline, axis=1, keepdims=True)
    rings = [(flange, -0.4), (flange, 0), (outline, 0), (outline, 1), (flange, 1), (flange, 1.1)]
    count = len(outline)
    vertices = np.vstack([np.column_stack([ring, np.full(count, z)]) for ring, z in rings])
    starts = np.arange(count)
    ends = np.roll(starts, -1)
    quads = [np.column_stack([starts, ends, ends + count, starts + count]) + level * count for level in range(5)]
    return triangulate_mesh(make_polygon_mesh(vertices, [*np.vstack(quads), starts[::-1], starts + 5 * count]))


def make_flush_fin_row(fin_count):
    """Fins on a base. The wall of the first fin and that of the base are one face, without an edge between them."""
    outline = [(0, 0), (2 * fin_count, 0), (2 * fin_count, 1)]
    for fin in reversed(range(fin_count)):
        outline += [(2 * fin + 1, 1), (2 * fin + 1, 5), (2 * fin, 5), (2 * fin, 1)]
    outline.pop()
    count = len(outline)
    prism = make_prism(outline, 2)
    cap = [[0, 1, 2], [0, 2, 3], [0, count - 3, count - 1], [count - 3, count - 2, count - 1]]
    for first in range(3, count - 3, 4):
        cap += [[first, first + 1, first + 2], [first, first + 2, first + 3], [0, first, first + 3]]
        cap += [[0, first + 3, first + 4]]
    walls = triangulate_mesh(prism.select_faces(np.arange(count))).triangles
    return Mesh.from_faces(prism.vertices, np.vstack([walls, np.array(cap)[:, ::-1], np.array(cap) + count]))


def measure_displacement(mesh, result):
    instances = [
        Mesh.from_faces(transform_points(matrix, part.mesh.vertices), part.mesh.triangles)
        for part in result.program.parts
        for matrix in part.matrices
    ]
    return compute_hausdorff_distance(SurfaceQuery(mesh), SurfaceQuery(Mesh.concatenate(instances)), np.eye(4))


def get_segment_count(rib):
    return 7 + rib % 4


def test_surface_symmetry_differently_tessellated_ribs_are_one_part():
    mesh = transform_mesh(make_ribbed_column(7, get_segment_count), (5, 1, 2), (1, 2, 3))
    result = infer_and_validate(mesh)
    assert get_instance_counts(result) == [7, 1]
    assert measure_displacement(mesh, result) <= 1.01 * result.program.tolerance < 0.005 * mesh.size


def test_surface_symmetry_explicit_tolerance_is_not_exceeded():
    mesh = make_ribbed_column(7, get_segment_count)
    result = infer_and_validate(mesh, tolerance=0.02)
    assert get_instance_counts(result)[0] < 7
    assert measure_displacement(mesh, result) <= 0.0002 * mesh.size


@pytest.mark.parametrize(("shift", "expected_area_fraction"), [(0, 1), (0.05, 0.7)])
def test_surface_symmetry_grooved_band_gives_sectors_or_grooves(shift, expected_area_fraction):
    mesh = make_ribbed_column(12, get_segment_count, lambda rib: -0.1, lambda rib: shift * (rib == 5))
    result = infer_and_validate(mesh)
    assert get_instance_counts(result) == [12, 1]
    assert measure_displacement(mesh, result) <= 1.01 * result.program.tolerance
    sector_area = 2 * np.pi / 12 * 1.1
    area = result.built[0].mesh.triangle_areas.sum()
    assert area / sector_area == pytest.approx(expected_area_fraction, abs=0.1)


def test_surface_symmetry_higher_rib_is_not_linked():
    mesh = make_ribbed_column(7, get_segment_count, lambda rib: 0.25 + 0.02 * (rib == 2))
    assert get_instance_counts(infer_and_validate(mesh)) == [6, 1]


def test_surface_symmetry_rib_with_hole_is_not_linked():
    mesh = make_ribbed_column(7, get_segment_count)
    face = np.linalg.norm(mesh.face_centers - [1.25, 0, 0.5], axis=1).argmin()
    outer = mesh.triangles[face]
    inner = len(mesh.vertices) + np.arange(3)
    vertices = np.vstack([mesh.vertices, 0.02 * mesh.vertices[outer] + 0.98 * mesh.face_centers[face]])
    rim = [np.column_stack([outer, np.roll(outer, -1), inner])]
    rim.append(np.column_stack([np.roll(outer, -1), np.roll(inner, -1), inner]))
    mesh = Mesh.from_faces(vertices, np.vstack([np.delete(mesh.triangles, face, 0), *rim]))
    assert get_instance_counts(infer_and_validate(mesh)) == [6, 1]


def test_surface_symmetry_faceted_cylinder_is_not_divided():
    assert get_instance_counts(infer_and_validate(make_ribbed_column(12, lambda rib: 1))) == [1]


@pytest.mark.parametrize("is_soup", [False, True])
def test_surface_symmetry_fin_flush_with_base_is_cut_out(is_soup):
    mesh = make_flush_fin_row(6)
    assert is_watertight(mesh.triangles)
    result = infer_and_validate(make_polygon_soup(mesh) if is_soup else mesh)
    assert get_instance_counts(result) == [6, 1]
    assert measure_displacement(mesh, result) < 1e-6
    area = sum(len(part.translations) * part.mesh.triangle_areas.sum() for part in result.program.parts)
    assert area == pytest.approx(mesh.triangle_areas.sum())
