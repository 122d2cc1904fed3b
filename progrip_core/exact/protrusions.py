"""Candidate parts of a welded component: regions attached by a short boundary with saddle curvature."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import chain

import numpy as np
from scipy.sparse.csgraph import dijkstra

from progrip_core.exact.quad_tubes import label_quad_tubes
from progrip_core.exact.tolerance import EPSILON
from progrip_core.geometry.arrays import BoolArray, FloatArray, IntArray, compute_norms, select_quasirandom_indices
from progrip_core.geometry.face_graph import CREASE_ANGLE, FaceGraph
from progrip_core.geometry.labels import group_indices, hash_rows, label_connected_components, relabel_consecutive

FULL_SADDLE_CURVATURE = 2 * np.pi  # Radians around a leg that joins a plane.
UNREACHABLE_DISTANCE = 1e6  # Of the mesh size; a finite substitute for an infinite geodesic distance.
MIN_CUT_COST = 1e-9  # Of the square root of the total area.
TIE_BREAK_WEIGHT = 1e-3  # Orders faces with the same farthest vertex by their mean distance.


@dataclass(frozen=True)
class ProtrusionConfig:
    """Thresholds of the protrusion search. Area fractions are relative to the component."""

    min_face_count: int = 3  # Fewer faces enclose nothing.
    max_isoperimetric_ratio: float = 4.0  # Squared cut cost over area; a hemisphere has 6.3, a flat patch over 12.
    min_saddle_curvature: float = 1.0  # Radians per boundary loop; a cut across a straight bar has none.
    min_area_fraction: float = 5e-4  # Smaller regions are surface detail.
    max_area_fraction: float = 0.5  # A larger region cannot occur twice.
    max_projected_area_fraction: float = 0.6  # Of the region's own area; above this it is a strip of a wall.
    base_cut_cost: float = 0.02  # Of the square root of the area; keeps the score of an unattached region finite.
    curvature_band_divisor: float = 3  # Curvature counts within a loop's length over this, about one diameter.
    log_area_resolution: float = 1000  # Segments within 0.1% in area are probably instances...
    max_segments_per_area: int = 2  # ...so a few of them suffice.
    saddle_mass_fraction: float = 0.6  # The strongest saddles, which hold this much of the curvature, mark joints.
    log_signature_resolution: float = 300  # Faces within 0.3% in area and distance to a joint count as equivalent.
    equivalent_seed_weight: float = 0.9  # A seed on an equivalent face nearly covers a face too...
    own_seed_weight: float = 0.1  # ...and the face's own distance breaks ties.
    max_seed_vertices: int = 8  # Bounds the cost of seeding on a large n-gon.
    geodesic_weight: float = 0.6  # Euclidean distance applies unless it is below this fraction of the edge path.
    sweep_ratio_factor: float = 1.5  # A sweep's boundary is longer than the minimum cut, so its limit is looser.
    widening_ratio: float = 0.8  # A drop of the area-to-cut ratio to this fraction of its peak ends a protrusion.
    distinct_area_ratio: float = 1.5  # Candidates of one sweep that are closer in area are the same protrusion.
    similar_log_sweep: float = 0.05  # Of sweeps this close in area and ratio, only the first gets a minimum cut.
    window_distance_factor: float = 1.4  # The minimum cut may lie this much farther from the seed than the sweep's...
    core_distance_factor: float = 0.7  # ...and no nearer than this fraction.
    max_window_area_fraction: float = 0.6  # Leaves the minimum cut a sink.
    max_min_cut_faces: int = 5000  # Max-flow is superlinear; in larger windows the sweep's boundary is final.


def find_protrusions(graph: FaceGraph, seed_count: int, config: ProtrusionConfig) -> Iterator[tuple[float, BoolArray]]:
    """Yield the score and (F,) face mask of each protrusion, from concave creases, tubes and `seed_count` sweeps."""
    visited = set()
    crease_labels = graph.label_regions(graph.concave_angles < CREASE_ANGLE)
    for mask in chain(
        _propose_from_labels(graph, crease_labels, seed_count, config),
        _propose_from_labels(graph, label_quad_tubes(graph), seed_count, config),
        _propose_from_sweeps(graph, seed_count, config),
    ):
        key = np.packbits(mask).tobytes()
        if key in visited:
            continue
        visited.add(key)
        if not _has_protrusion_shape(graph, mask, config):
            continue
        curvatures = compute_boundary_saddle_curvatures(graph, mask, config)
        if curvatures.min() > config.min_saddle_curvature:
            saddle_fraction = min(curvatures.mean() / FULL_SADDLE_CURVATURE, 1)
            yield compute_area_to_cut_ratio(graph, mask, config) * saddle_fraction, mask


def compute_area_to_cut_ratio(graph: FaceGraph, mask: BoolArray, config: ProtrusionConfig) -> float:
    """Return the area of the (F,) `mask` over the cost of cutting it out, in model units."""
    area = graph.areas[mask].sum()
    return float(area / (_compute_cut_cost(graph, mask) + config.base_cut_cost * np.sqrt(area) + EPSILON))


def compute_boundary_saddle_curvatures(graph: FaceGraph, mask: BoolArray, config: ProtrusionConfig) -> FloatArray:
    """Return the negated Gaussian curvature on and just outside each boundary loop of the (F,) `mask`, in radians."""
    halfedges = graph.halfedge_pairs[0, graph.find_cut_edges(mask)]
    if not len(halfedges):
        return np.array([FULL_SADDLE_CURVATURE])  # The region is attached only at vertices.
    endpoints = [graph.mesh.corners[halfedges], graph.halfedge_end_vertices[halfedges]]
    boundary, edges = np.unique(endpoints, return_inverse=True)
    loop_labels = label_connected_components(len(boundary), *edges.reshape(2, -1))
    loop_count = loop_labels.max() + 1
    band_width = graph.halfedge_lengths[halfedges].sum() / loop_count / config.curvature_band_divisor + EPSILON
    distances, _, sources = dijkstra(
        graph.vertex_graph, indices=boundary, return_predecessors=True, limit=band_width, min_only=True
    )
    is_outside = np.zeros(len(distances), bool)
    is_outside[graph.mesh.corners[~mask[graph.mesh.corner_faces]]] = True
    outer_band = np.flatnonzero(is_outside & np.isfinite(distances))
    outer_band = outer_band[np.argsort(distances[outer_band])]
    curvatures = graph.angle_defects[outer_band] * (1 - distances[outer_band] / band_width) ** 2
    band_loops = loop_labels[np.searchsorted(boundary, sources[outer_band])]
    cumulative = np.cumsum((band_loops == np.arange(loop_count)[:, None]) * curvatures, axis=1)
    return -cumulative[:, len(boundary) - 1 :].min(1, initial=0)


def is_flat_region(graph: FaceGraph, faces: IntArray | BoolArray, config: ProtrusionConfig) -> bool:
    """Return whether `faces`, given as indices or a mask, have mostly parallel normals."""
    projected_area = compute_norms(graph.areas[faces] @ graph.normals[faces])
    return bool(projected_area > config.max_projected_area_fraction * graph.areas[faces].sum())


def _compute_cut_cost(graph: FaceGraph, mask: BoolArray) -> float:
    return graph.cut_costs[graph.find_cut_edges(mask)].sum()


def _has_protrusion_shape(graph: FaceGraph, mask: BoolArray, config: ProtrusionConfig) -> bool:
    area = graph.areas[mask].sum()
    return bool(
        mask.sum() >= config.min_face_count
        and config.min_area_fraction < area / graph.areas.sum() < config.max_area_fraction
        and _compute_cut_cost(graph, mask) ** 2 <= config.max_isoperimetric_ratio * area
        and not is_flat_region(graph, mask, config)
    )


def _propose_from_labels(
    graph: FaceGraph, labels: IntArray, max_count: int, config: ProtrusionConfig
) -> Iterator[BoolArray]:
    """Yield the largest segments with non-negative (F,) `labels`."""
    labels = labels + 1
    fractions = np.bincount(labels, graph.areas) / graph.areas.sum()
    is_eligible = (fractions > config.min_area_fraction) & (fractions < config.max_area_fraction)
    is_eligible[0] = False
    eligible = np.flatnonzero(is_eligible & (np.bincount(labels) >= config.min_face_count))
    area_classes = group_indices(np.rint(np.log(fractions[eligible]) * -config.log_area_resolution))
    selected = [label for indices in area_classes for label in eligible[indices[: config.max_segments_per_area]]]
    return (labels == label for label in selected[:max_count])


def _propose_from_sweeps(graph: FaceGraph, seed_count: int, config: ProtrusionConfig) -> Iterator[BoolArray]:
    """Yield regions grown from seed faces, each followed by its refinement with a minimum cut."""
    mesh = graph.mesh
    joint_distances = _compute_joint_distances(graph, config)
    signatures = np.log([graph.areas + EPSILON, joint_distances + EPSILON]) * config.log_signature_resolution
    face_classes = relabel_consecutive(hash_rows(*np.rint(signatures).astype(np.int64)))
    priorities = compute_norms(mesh.face_centers - mesh.vertices.mean(0))
    seed_distances = np.full(graph.face_count, np.inf)
    refined_signatures = np.zeros((0, 2))
    for iteration, random_face in enumerate(select_quasirandom_indices(graph.face_count, seed_count)):
        if iteration % 4 == 3:  # Details have many faces.
            seed = int(random_face)
        elif iteration % 2:  # The middle of a rung is far from joints.
            seed = int(np.minimum(priorities, joint_distances).argmax())
        else:  # Tips are far from all earlier seeds.
            seed = int(priorities.argmax())
        vertex_distances = _compute_seed_distances(graph, seed, config)
        corner_distances = vertex_distances[mesh.corners]
        mean_distances = np.add.reduceat(corner_distances, mesh.face_starts) / mesh.face_sizes
        seed_distances = np.minimum(seed_distances, mean_distances)
        class_distances = np.full(face_classes.max() + 1, np.inf)
        np.minimum.at(class_distances, face_classes, seed_distances)
        priorities = (
            config.equivalent_seed_weight * class_distances[face_classes] + config.own_seed_weight * seed_distances
        )

        face_distances = np.maximum.reduceat(corner_distances, mesh.face_starts) + TIE_BREAK_WEIGHT * mean_distances
        for mask, window, ratio in _sweep_faces(graph, face_distances, vertex_distances, config):
            yield mask
            signature = np.log([ratio, graph.areas[mask].sum() + EPSILON])
            if (np.abs(refined_signatures - signature) < config.similar_log_sweep).all(1).any():
                continue
            refined_signatures = np.vstack([refined_signatures, signature])
            core = face_distances < config.core_distance_factor * face_distances[mask].max()
            if (window & ~core).sum() <= config.max_min_cut_faces:
                yield graph.find_min_cut_region(seed, window, 1 / ratio, core)


def _compute_joint_distances(graph: FaceGraph, config: ProtrusionConfig) -> FloatArray:
    """Return the (F,) mean geodesic distance from each face's corners to the strongest saddle vertices."""
    mesh = graph.mesh
    order = np.argsort(graph.angle_defects)
    cumulative = np.cumsum(graph.angle_defects[order])
    saddles = order[: (cumulative < config.saddle_mass_fraction * cumulative.min()).argmax() + 1]
    distances = graph.compute_geodesic_distances(saddles)[mesh.corners].clip(max=UNREACHABLE_DISTANCE * mesh.size)
    return np.add.reduceat(distances, mesh.face_starts) / mesh.face_sizes


def _compute_seed_distances(graph: FaceGraph, seed: int, config: ProtrusionConfig) -> FloatArray:
    """Return (V,) distances to face `seed`. Edge paths give ragged level sets, so Euclidean distance is preferred."""
    mesh = graph.mesh
    seed_vertices = mesh.corners[mesh.get_face_corners(np.array([seed]))]
    geodesic = graph.compute_geodesic_distances(seed_vertices).clip(max=UNREACHABLE_DISTANCE * mesh.size)
    sampled_vertices = seed_vertices[select_quasirandom_indices(len(seed_vertices), config.max_seed_vertices)]
    euclidean = compute_norms(mesh.vertices - mesh.vertices[sampled_vertices, None]).min(0)
    return np.maximum(euclidean, config.geodesic_weight * geodesic)


def _sweep_faces(
    graph: FaceGraph, face_distances: FloatArray, vertex_distances: FloatArray, config: ProtrusionConfig
) -> Iterator[tuple[BoolArray, BoolArray, float]]:
    """Add faces in order of distance, and stop where the boundary is short and saddle curvature follows.

    Yields:
        The (F,) mask of the faces added, a larger (F,) window for the minimum cut, and the area-to-cut ratio.
    """
    face_count = graph.face_count
    order = np.argsort(face_distances)
    ranks = np.empty_like(order)
    ranks[order] = np.arange(face_count)
    radii = face_distances[order]
    areas = np.cumsum(graph.areas[order]) + EPSILON
    total_area = areas[-1]

    # An edge joins the boundary with its first face and leaves it with its second.
    first, second = ranks[graph.adjacent_faces]
    added_costs = np.bincount(np.minimum(first, second), graph.cut_costs, face_count)
    removed_costs = np.bincount(np.maximum(first, second), graph.cut_costs, face_count)
    cut_costs = np.cumsum(added_costs - removed_costs).clip(MIN_CUT_COST * np.sqrt(total_area))

    vertex_order = np.argsort(vertex_distances)
    curvatures = np.concatenate([[0], np.cumsum(graph.angle_defects[vertex_order].clip(max=0))])
    band_limits = [radii - cut_costs / config.curvature_band_divisor, radii + cut_costs]
    band_starts, band_ends = np.searchsorted(vertex_distances[vertex_order], band_limits)

    is_candidate = cut_costs**2 < config.sweep_ratio_factor * config.max_isoperimetric_ratio * areas
    is_candidate &= curvatures[band_ends] - curvatures[band_starts] < -config.min_saddle_curvature
    is_candidate &= (areas > config.min_area_fraction * total_area) & (areas < config.max_area_fraction * total_area)
    is_candidate &= np.arange(face_count) >= config.min_face_count - 1
    ratios = np.where(is_candidate, areas / cut_costs, 0)

    is_near_first_saddle = areas < 2 * areas[(ratios > 0).argmax()]
    is_before_widening = np.cumsum(areas / cut_costs < config.widening_ratio * np.maximum.accumulate(ratios)) == 0
    max_window_size = np.searchsorted(areas, config.max_window_area_fraction * total_area)
    # The last two weights select the most slender region and the best ratio overall.
    for weights in (is_near_first_saddle, is_before_widening, 1 / cut_costs, 1):
        scores = ratios * weights
        best = scores.argmax()
        if not scores[best]:
            continue
        window_size = min(np.searchsorted(radii, config.window_distance_factor * radii[best], "right"), max_window_size)
        yield ranks <= best, ranks < max(window_size, best + 1), ratios[best]
        area_ratio = config.distinct_area_ratio
        ratios[(areas > areas[best] / area_ratio) & (areas < areas[best] * area_ratio)] = 0
