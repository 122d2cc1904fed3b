import numpy as np
import pytest
import trimesh
from scipy.spatial.transform import Rotation

from progrip_core.fused.linking import Linker, LinkingConfig
from progrip_core.fused.probes import ProbeConfig
from progrip_core.fused.segments import Segment
from progrip_core.fused.verification import LinkTest, VerificationConfig
from progrip_core.geometry.clipping import ClippableMesh
from progrip_core.geometry.mesh import Mesh
from progrip_core.geometry.proximity import SurfaceQuery
from progrip_core.geometry.winding import WindingVolume

SPHERE = trimesh.creation.icosphere(4)
RADII = np.array([0.08, 0.11, 0.2])


def make_ellipsoid(displace=lambda points: 0, seed=0, radii=RADII):
    """Each seed gives another tessellation. `displace` maps the points to heights along the normal."""
    directions = SPHERE.vertices @ Rotation.random(rng=seed).as_matrix()
    points = directions * radii
    normals = trimesh.unitize(directions / radii)
    mesh = Mesh.from_faces(points + normals * np.reshape(displace(points), (-1, 1)), SPHERE.faces)
    return Segment.from_triangles(ClippableMesh.from_mesh(mesh), np.arange(len(SPHERE.faces)))


def make_test(tolerance=None, **overrides):
    return LinkTest(
        WindingVolume(make_ellipsoid().mesh.mesh),
        1.0,
        0.0,
        tolerance,
        VerificationConfig(probes=ProbeConfig(**overrides)),
    )


def compare(prototype, instance, **options):
    test = make_test(**options)
    return test.compare(test.get_probed(prototype), test.get_probed(instance), np.eye(4))


def make_bump(height):
    return lambda points: height * (np.linalg.norm(points - (0.08, 0, 0), axis=1) < 0.015)


def test_link_test_other_tessellation_matches():
    comparison = compare(make_ellipsoid(), make_ellipsoid(seed=1))
    assert comparison.is_match
    assert comparison.error < 0.0005


def test_link_test_slight_bend_matches():
    bent = make_ellipsoid(seed=1)
    bent.mesh.vertices[:, 0] += 0.1 * bent.mesh.vertices[:, 2] ** 2
    assert compare(make_ellipsoid(), bent).is_match


@pytest.mark.parametrize("height", [0.003, -0.003])
@pytest.mark.parametrize("is_on_prototype", [False, True])
def test_link_test_feature_within_the_tolerance_fails(height, is_on_prototype):
    segments = [make_ellipsoid(), make_ellipsoid(make_bump(height), seed=1)]
    comparison = compare(*segments[:: -1 if is_on_prototype else 1])
    assert not comparison.is_match
    assert comparison.error == pytest.approx(0.003, rel=0.15)


def test_link_test_longer_instance_fails():
    assert not compare(make_ellipsoid(), make_ellipsoid(seed=1, radii=RADII + np.array([0, 0, 0.007]))).is_match


def test_link_test_ribbed_instance_fails():
    assert not compare(make_ellipsoid(), make_ellipsoid(lambda points: 0.004 * np.sin(200 * points[:, 2]), 1)).is_match


def test_link_test_raised_tolerance_accepts_a_feature():
    assert compare(make_ellipsoid(), make_ellipsoid(make_bump(0.012), seed=1), tolerance=0.025).is_match


def test_link_test_default_tolerance_shrinks_with_the_part():
    small = make_ellipsoid(radii=RADII / 10)
    assert make_test().get_tolerance(small) == pytest.approx(small.query.radius / 4)


@pytest.mark.parametrize("min_clustered_probe_count", [10, 100_000])
def test_link_test_error_is_the_worst_point_in_both_directions(min_clustered_probe_count):
    prototype, instance = make_ellipsoid(), make_ellipsoid(make_bump(0.02), seed=1)
    expected = SurfaceQuery(prototype.mesh.mesh).find_closest_points(instance.mesh.vertices)[0].max()
    comparison = compare(prototype, instance, min_clustered_probe_count=min_clustered_probe_count, cluster_size=0.02)
    assert comparison.error == pytest.approx(expected, rel=0.02)


def test_linker_resized_instance_is_linked_and_a_look_alike_is_suggested():
    resized = make_ellipsoid(seed=1)
    resized.mesh.vertices[:] = 0.7 * resized.mesh.vertices @ Rotation.random(rng=2).as_matrix() + 0.3
    marked = make_ellipsoid(make_bump(-0.012), seed=2, radii=0.999 * RADII)
    linker = Linker(make_test(), LinkingConfig())
    for segment in (make_ellipsoid(), resized, marked):
        linker.add_single(segment)
    linker.match_parts()
    linked, single = linker.parts
    assert {each.segment for each in linked.segments} >= {resized}
    assert abs(np.linalg.det(linked.poses[1])) ** (1 / 3) == pytest.approx(0.7, abs=0.005)
    (suggestion,) = linker.find_suggestions()
    assert (suggestion.part, suggestion.segment) == (linked, marked) == (linked, single.segments[0].segment)
    assert suggestion.error == pytest.approx(0.012, abs=0.002)
