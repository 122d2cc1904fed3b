"""Defects at the joints that stay within the tolerance and still show: a visible cap, and a groove."""

from dataclasses import dataclass

from progrip_core.fused.probes import ProbedSegment, Projection
from progrip_core.geometry.arrays import (
    BoolArray,
    FloatArray,
    cross,
    dot,
    normalize_vectors,
    select_quasirandom_indices,
)
from progrip_core.geometry.point_cloud import OrientedPoints
from progrip_core.geometry.proximity import SurfaceQuery
from progrip_core.geometry.transforms import transform_points


@dataclass(frozen=True)
class SeamConfig:
    """Lengths are fractions of the part's detail scale."""

    min_cap_cosine: float = 0.5  # A cap that is turned further from the surface is a cross-section beside it.
    joint_width: float = 0.03  # So near the instance's own rim, a cap is only a larger socket of the same joint.
    max_capped_probe_count: int = 4  # A few are only the ragged edge of a socket.
    rim_sample_count: int = 64
    min_groove_depth: float = 0.003
    rim_distance: float = 0.04  # A skirt or a collar fills a gap this near to the prototype's own rim.
    step_length: float = 0.008  # Across the rim. The surface is flush if it stays
    max_step_height: float = 0.0012  # this near to the tangent plane.
    max_groove_sample_count: int = 4  # Of those samples, on exposed surface.


def find_capped_probes(
    prototype: ProbedSegment, instance: ProbedSegment, projection: Projection, inverse: FloatArray, config: SeamConfig
) -> BoolArray:
    """Mask the instance's probes, away from its own joints, that one of the prototype's caps would replace.

    Args:
        prototype: The segment whose mesh is shared.
        instance: The segment that it would replace.
        projection: Of the instance's probes onto the prototype.
        inverse: (4, 4) from the instance to the prototype.
        config: Thresholds.
    """
    normals = normalize_vectors(instance.probes.normals @ inverse[:3, :3].T)
    is_parallel = dot(normals, prototype.segment.query.normals[projection.triangles]) > config.min_cap_cosine
    is_capped = (projection.triangles >= prototype.segment.surface_triangle_count) & is_parallel
    rim_distances = instance.rim_tree.query(instance.probes.points[is_capped])[0]
    is_capped[is_capped] = rim_distances > config.joint_width * instance.detail_scale
    return is_capped


def find_groove_points(
    prototype: ProbedSegment, instance: ProbedSegment, inverse: FloatArray, surface: SurfaceQuery, config: SeamConfig
) -> OrientedPoints:
    """Return samples of the rim at which the instance was cut out of flush `surface`, and the prototype ends."""
    segment = instance.segment
    edges = segment.rim_edges[:, select_quasirandom_indices(segment.rim_edges.shape[1], config.rim_sample_count)]
    rim = instance.probes[instance.sample_count + edges[0]]
    if not edges.size:
        return rim
    starts, ends = segment.mesh.vertices[edges]
    points = transform_points(inverse, starts)
    is_gap = prototype.segment.query.find_closest_points(points)[0] > config.min_groove_depth * prototype.detail_scale
    is_gap &= prototype.rim_tree.query(points)[0] > config.rim_distance * prototype.detail_scale
    tangents = normalize_vectors(cross(ends - starts, rim.normals))
    heights = surface.find_closest_points(starts + config.step_length * instance.detail_scale * tangents)[0]
    return rim[is_gap & (heights < config.max_step_height * instance.detail_scale)]
