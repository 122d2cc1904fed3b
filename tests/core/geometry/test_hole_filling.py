import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from progrip_core.geometry.hole_filling import bridge_loops, trace_loops, triangulate_polygon


def make_star_polygon(rng, count, radius=1.0):
    angles = (np.arange(count) + rng.uniform(0, 0.5, count)) * 2 * np.pi / count
    radii = radius * rng.uniform(0.6, 1, count)
    return np.column_stack([radii * np.cos(angles), radii * np.sin(angles), np.zeros(count)])


def compute_polygon_area(points):
    return np.cross(points, np.roll(points, -1, 0))[:, 2].sum() / 2


def compute_signed_areas(vertices, triangles):
    a, b, c = vertices[triangles.T]
    return np.cross(b - a, c - a)[:, 2] / 2


def get_directed_edges(polygons):
    return [edge for polygon in polygons for edge in zip(polygon.tolist(), np.roll(polygon, -1).tolist(), strict=True)]


def get_boundary_edges(triangles):
    edges = get_directed_edges(triangles)
    assert len(set(edges)) == len(edges)
    return set(edges) - {edge[::-1] for edge in edges}


def compute_zero_costs(starts, ends):
    return np.zeros(len(starts))


@given(seed=st.integers(0, 10_000), count=st.integers(4, 24))
def test_triangulation_planar_polygon_covers_its_area_once(seed, count):
    vertices = make_star_polygon(np.random.default_rng(seed), count)
    areas = compute_signed_areas(vertices, triangulate_polygon(vertices, np.arange(count), compute_zero_costs))
    assert np.abs(areas).sum() == pytest.approx(compute_polygon_area(vertices), rel=0.01)


@given(seed=st.integers(0, 10_000), count=st.integers(3, 300))
def test_triangulation_any_polygon_has_the_polygon_as_boundary(seed, count):
    vertices = np.random.default_rng(seed).normal(size=(count, 3))
    triangles = triangulate_polygon(vertices, np.arange(count), compute_zero_costs)
    assert len(triangles) == count - 2
    assert get_boundary_edges(triangles) == set(get_directed_edges([np.arange(count)]))


def test_triangulation_forbidden_chord_is_not_used():
    vertices = np.array([[0, 0, 0], [1, -0.2, 0], [2, 0, 0], [1, 0.2, 0]], float)
    triangles = triangulate_polygon(vertices, np.arange(4), lambda starts, ends: np.where(starts == 1, np.inf, 0))
    assert sorted(map(sorted, triangles.tolist())) == [[0, 1, 2], [0, 2, 3]]


def test_bridged_loops_span_an_annulus():
    rng = np.random.default_rng(0)
    vertices = np.vstack([make_star_polygon(rng, 12), make_star_polygon(rng, 8, 0.3)])
    outer, inner = np.arange(12), np.arange(19, 11, -1)
    triangles = triangulate_polygon(vertices, bridge_loops(vertices, outer, inner), compute_zero_costs)
    expected = compute_polygon_area(vertices[:12]) - compute_polygon_area(vertices[12:])
    assert np.abs(compute_signed_areas(vertices, triangles)).sum() == pytest.approx(expected, rel=0.01)
    assert get_boundary_edges(triangles) == set(get_directed_edges([outer, inner]))


@given(seed=st.integers(0, 10_000))
def test_trace_loops_touching_loops_use_each_edge_once_and_no_vertex_twice(seed):
    rng = np.random.default_rng(seed)
    edges = get_directed_edges([np.array([0, 1, 2, 3]), np.array([0, 4, 5]), np.array([6, 7, 8, 4, 9])])
    starts, ends = rng.permutation(edges).T
    loops = trace_loops(rng.normal(size=(10, 3)), starts, ends)
    assert sorted(get_directed_edges(loops)) == sorted(edges)
    assert all(len(set(loop)) == len(loop) for loop in loops)


def test_trace_loops_open_chain_is_closed_by_a_chord():
    (loop,) = trace_loops(np.eye(4, 3), np.array([0, 1, 2]), np.array([1, 2, 3]))
    assert set(get_directed_edges([loop])) == {(0, 1), (1, 2), (2, 3), (3, 0)}
