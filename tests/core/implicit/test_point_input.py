import numpy as np
import pytest
import trimesh
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.spatial.transform import Rotation

from progrip_core.fused.predictions import PartInstances
from progrip_core.geometry.arrays import dot
from progrip_core.geometry.shrinkwrap import shrinkwrap_points
from progrip_core.geometry.topology import is_watertight
from progrip_core.geometry.transforms import make_affine, transform_points
from progrip_core.implicit.point_input import UnorientedPointCloud

TOP = [(-0.5, 0.3, -0.2), (0.5, 0.34, 0.2)]
LEFT, RIGHT = ([(x, 0, -0.03), (x + 0.06, 0.3, 0.03)] for x in (-0.4, 0.34))


def sample_boxes(*boxes, count=1500):
    model = trimesh.util.concatenate([trimesh.creation.box(bounds=bounds) for bounds in boxes])
    return np.array(trimesh.sample.sample_surface(model, count, seed=0)[0])


@pytest.mark.slow
@settings(max_examples=4, deadline=None, derandomize=True)
@given(st.integers(0, 10_000), st.floats(1e-3, 1e3))
def test_shrinkwrap_sphere_is_watertight_with_correct_volume(seed, radius):
    directions = Rotation.random(1000, seed).apply([1, 0, 0])
    wrap = shrinkwrap_points(radius * (directions + 50))
    assert is_watertight(wrap.triangles)
    assert trimesh.Trimesh(wrap.vertices, wrap.triangles).volume == pytest.approx(4.19 * radius**3, rel=0.05)


@pytest.mark.slow
def test_point_cloud_thin_plate_gets_two_sides():
    cloud = UnorientedPointCloud(sample_boxes([(0, 0, 0), (1, 0.002, 0.5)]))
    assert np.abs(cloud.wrap_points.points[:, 1]).max() < 0.02
    assert [(side * cloud.wrap_points.normals[:, 1] > 0.9).mean() for side in (1, -1)] == pytest.approx(
        [0.5, 0.5], abs=0.08
    )


@pytest.mark.slow
def test_point_cloud_box_normals_point_outward():
    samples = UnorientedPointCloud(sample_boxes([(0, 0, 0), (1, 0.3, 0.5)])).samples
    assert (dot(samples.normals, samples.points) > 0).mean() > 0.99


@pytest.mark.slow
def test_densify_by_symmetry_one_sided_detail_is_not_mirrored():
    back = [(-0.5, 0.34, -0.2), (0.5, 0.5, -0.16)]
    knob = [(0.3, 0.34, 0), (0.35, 0.45, 0.05)]
    samples = UnorientedPointCloud(sample_boxes(TOP, LEFT, RIGHT, back, knob)).densify_by_symmetry().samples
    x, y, z = transform_points(samples.to_model, samples.points).T
    assert len(samples) > 2700
    assert x[(y > 0.39) & (z > -0.1)].min() > 0.25


@pytest.mark.slow
def test_densify_by_symmetry_asymmetric_shape_is_unchanged():
    cloud = UnorientedPointCloud(
        sample_boxes(TOP, [(-0.5, 0, -0.2), (-0.45, 0.3, 0.2)], [(-0.5, 0.34, -0.2), (0.5, 0.6, -0.16)])
    )
    assert cloud.densify_by_symmetry() is cloud


@pytest.mark.slow
@pytest.mark.parametrize(("flip", "instance_counts"), [(1, [2]), (-1, [1, 1])])
def test_split_inconsistent_instances_inverted_leg_is_split(flip, instance_counts):
    cloud = UnorientedPointCloud(sample_boxes(TOP, LEFT, RIGHT, count=2500))
    to_model = cloud.samples.to_model
    x, y, _ = transform_points(to_model, cloud.samples.points).T
    pose = (
        np.linalg.inv(to_model) @ make_affine(np.diag([-1, flip, 1]), np.array([0, 0.15 - 0.15 * flip, 0])) @ to_model
    )
    legs = PartInstances(np.stack([np.eye(4), pose]), [np.flatnonzero((y < 0.29) & (side * x > 0)) for side in (-1, 1)])
    assert [len(part.poses) for part in cloud.split_inconsistent_instances(legs)] == instance_counts


@pytest.mark.slow
@pytest.mark.parametrize("outliers", [[(30, 0, 0)], [(0, 1.2, 0), (0, 1.21, 0), (0.01, 1.2, 0), (-2, 0, 1)]])
def test_point_cloud_outliers_are_removed_and_wire_is_kept(outliers):
    points = sample_boxes(TOP, [(0, -0.3, 0), (0.01, 0.3, 0.01)])
    samples = UnorientedPointCloud(np.vstack([points, outliers])).samples
    assert len(samples) == len(points)
    assert samples.size == pytest.approx(1, abs=0.02)
