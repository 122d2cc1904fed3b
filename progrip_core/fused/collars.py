"""Collars: the strip of a neighbor's surface that a prototype takes along, just under that surface.

Where two linked parts meet, their borders cannot all agree: what one instance gives up spoils the link of the other.
So the prototype is extended until it covers every instance, and the two parts overlap at the joint.
"""

from copy import copy
from dataclasses import dataclass, replace

import numpy as np
from scipy.spatial import cKDTree

from progrip_core.fused.closing import ClosedPartition
from progrip_core.fused.linking import LinkedPart, Linker
from progrip_core.fused.probes import ProbedSegment
from progrip_core.fused.segments import Segment, close_segments
from progrip_core.fused.verification import Comparison, LinkTest
from progrip_core.geometry.arrays import FloatArray
from progrip_core.geometry.labels import hash_rows, label_connected_components
from progrip_core.geometry.transforms import transform_points


@dataclass(frozen=True)
class CollarConfig:
    """Lengths are fractions of the part's detail scale."""

    depth: float = 0.0008  # Under the neighbor's surface, so that the two do not z-fight.
    path_point_count: int = 8  # Between a point to cover and the rim. They keep the collar connected.
    margin: float = 0.003  # Around those points.


def attach_collars(linker: Linker, closed: ClosedPartition, config: CollarConfig) -> None:
    """Extend each prototype that needs a collar, and unlink the instances for which the result fails the tolerance."""
    test = linker.test
    for part in linker.parts:  # The list grows by the parts of the unlinked instances.
        while dependents := [index for index, each in enumerate(part.comparisons) if len(each.uncovered_points)]:
            points = np.concatenate([part.comparisons[index].uncovered_points for index in dependents])
            extended = extend_segment(part.segments[0], points, closed, config)
            comparisons = [_compare_extended(part, index, extended, test) for index in range(len(part.segments))]
            failed = [index for index, each in enumerate(comparisons) if not each.is_match]
            if failed:
                linker.unlink_instances(part, np.intersect1d(failed, dependents).tolist() or dependents)
            else:
                part.extended_prototype = extended
                part.comparisons = comparisons


def extend_segment(
    prototype: ProbedSegment, points: FloatArray, closed: ClosedPartition, config: CollarConfig
) -> Segment:
    """Return the segment with its neighbors' triangles up to the (Q, 3) points, closed again."""
    segment = prototype.segment
    partition = copy(closed.partition)
    mesh = partition.mesh
    own_triangles = segment.vertex_indices[segment.surface.triangles]
    is_own = np.isin(hash_rows(*mesh.triangles.T), hash_rows(*own_triangles.T))

    rim_points = prototype.rim_tree.data[prototype.rim_tree.query(points)[1]]
    path_points = np.linspace(points, rim_points, config.path_point_count).reshape(-1, 3)
    crossed = closed.builder.volume.surface.find_closest_points(path_points)[1]
    margin = config.margin * prototype.detail_scale
    is_near = np.isfinite(cKDTree(path_points).query(mesh.vertices, distance_upper_bound=margin)[0])
    is_kept = is_own | np.isin(mesh.source_triangles, crossed) | (is_near[mesh.triangles].sum(1) > 1)
    islands = label_connected_components(len(is_kept), *partition.neighbors[:, is_kept[partition.neighbors].all(0)])
    partition.labels = np.isin(islands, islands[is_own], kind="table").astype(np.int64)

    (extended,) = close_segments(partition, np.ones(1, np.int64), closed.builder).values()
    borrowed = np.flatnonzero(~np.isin(extended.vertex_indices, segment.vertex_indices))
    vertices = extended.mesh.vertices.copy()
    vertices[borrowed] -= config.depth * prototype.detail_scale * extended.surface.compute_vertex_normals()[borrowed]
    return replace(extended, mesh=replace(extended.mesh, vertices=vertices))


def _compare_extended(part: LinkedPart, index: int, extended: Segment, test: LinkTest) -> Comparison:
    """Return the comparison of an instance that passed the link test, now that the prototype has its collar."""
    instance = part.segments[index]
    pose = part.poses[index]
    comparison = part.comparisons[index]
    if not index:
        return comparison
    scale = float(np.linalg.norm(pose[:3, 0]))
    distances = scale * instance.project(extended.query, np.linalg.inv(pose)).distances
    is_borrowed = ~np.isin(extended.vertex_indices, part.segments[0].segment.vertex_indices)
    collar = transform_points(pose, extended.mesh.vertices[np.flatnonzero(is_borrowed)])
    protrusion = max(test.measure_protrusion(collar), test.measure_cap_protrusion(extended, pose))
    error = max(comparison.error, float(distances.max()), protrusion)
    rim_error = max(comparison.rim_error, float(distances[instance.is_border].max(initial=0)))
    return Comparison(error, rim_error, error <= test.get_tolerance(instance.segment))
