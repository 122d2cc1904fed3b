"""Division of a rotationally symmetric band, such as the teeth of a pulley, into sectors along existing edges."""

from dataclasses import dataclass

import numpy as np
from scipy.spatial import KDTree
from scipy.spatial.transform import Rotation

from progrip_core.exact.components import Component
from progrip_core.exact.tolerance import EPSILON
from progrip_core.geometry.arrays import FloatArray, IntArray, compute_norms, select_quasirandom_indices
from progrip_core.geometry.face_graph import FaceGraph
from progrip_core.geometry.transforms import make_pivot_transforms, transform_points


@dataclass(frozen=True)
class SectorConfig:
    """Thresholds of the search for rotational symmetry."""

    min_order: int = 5  # Lower orders are boxes and prisms.
    max_order: int = 200  # Bounds the cost.
    max_axis_difference: float = 0.01  # Of the radius; the two principal deviations across the axis are equal.
    probe_count: int = 64  # Vertices that screen the orders.
    min_recurring_fraction: float = 0.1  # Of the vertices; the corners of a CAD model recur in any tessellation.
    min_edge_recurrence: float = 0.75  # Of the sectors; a few may differ, and stay unlinked.
    deviation_quantile: float = 0.9  # Likewise ignores the probes on those sectors.
    min_relief_factor: float = 1.5  # Of a regular polygon's sagitta; less relief is a faceted surface of revolution.


def find_rotational_sectors(band: Component, config: SectorConfig) -> tuple[IntArray, FloatArray] | None:
    """Find the highest order N of rotational symmetry of `band`.

    Returns:
        The (F,) sector index of each face and the (N, 4, 4) rotations of `band.points` from sector 0 to each sector,
        or None. The sectors still have to be verified against one another.
    """
    surface = band.surface
    gaps = np.diff(surface.standard_deviations)
    if gaps.min() > config.max_axis_difference * surface.radius:
        return None
    frame = np.roll(surface.axes, 0 if gaps[0] < gaps[1] else -1, axis=1)  # The last column is the axis.
    frame[:, 2] = np.cross(frame[:, 0], frame[:, 1])

    def make_rotations(angles: FloatArray) -> FloatArray:
        linear = Rotation.from_rotvec(angles[:, None] * frame[:, 2]).as_matrix()
        return make_pivot_transforms(linear, surface.center, surface.center)

    def to_polar(points: FloatArray) -> tuple[FloatArray, FloatArray]:
        planar = (points - surface.center) @ frame[:, :2]
        return compute_norms(planar), np.arctan2(planar[:, 1], planar[:, 0])

    radii, angles = to_polar(band.points)
    probes = band.points[select_quasirandom_indices(len(band.points), config.probe_count)]
    orders = np.arange(min(config.max_order, len(band.faces) // 4), config.min_order - 1, -1)
    if not len(orders):
        return None
    distances = band.point_tree.query(transform_points(make_rotations(2 * np.pi / orders), probes))[0]
    graph = FaceGraph(band.mesh)
    for order in orders[(distances <= band.tolerance).mean(1) >= config.min_recurring_fraction]:
        step = 2 * np.pi / order
        rotations = make_rotations(step * np.array([1, 0.5]))
        deviations = surface.find_closest_points(transform_points(rotations, probes))[0]
        error, relief = np.quantile(deviations, config.deviation_quantile, axis=1)
        sagitta = radii.max() * (1 - np.cos(step / 2))
        if relief <= config.min_relief_factor * max(sagitta, 2 * error, band.tolerance):
            continue
        rotations = make_rotations(step * np.arange(order))
        edges = band.corner_points[graph.halfedge_pairs].T
        # A cut runs along the axis or the radius, so its two ends have the same angle.
        arc_lengths = np.abs(np.sin((angles[edges[:, 0]] - angles[edges[:, 1]]) / 2)) * 2 * radii[edges[:, 0]]
        edges = edges[arc_lengths <= band.tolerance]
        recurrences = _measure_edge_recurrence(band, edges, rotations)
        cut_vertices = edges[recurrences >= recurrences.max(initial=config.min_edge_recurrence), 0]
        if len(cut_vertices):
            start_angle = angles[cut_vertices[radii[cut_vertices].argmin()]]  # Between two teeth.
            face_angles = to_polar(band.mesh.face_centers)[1]
            return np.floor((face_angles - start_angle) / step).astype(np.int64) % order, rotations
    return None


def label_largest_patches(band: Component, rotations: FloatArray, max_smooth_angle: float) -> IntArray:
    """Return (F,) the sector index of the N largest smooth patches, given (N, 4, 4) `rotations`, and -1 elsewhere."""
    graph = FaceGraph(band.mesh)
    patches = graph.label_regions(graph.dihedral_angles[graph.halfedge_pairs[0]] <= max_smooth_angle)
    areas = np.bincount(patches, graph.areas)
    largest = np.argsort(-areas)[: len(rotations)]
    moments = np.column_stack([np.bincount(patches, graph.areas * column) for column in band.mesh.face_centers.T])
    centers = moments[largest] / (areas[largest, None] + EPSILON)
    patch_sectors = np.full(len(areas), -1, np.int64)
    patch_sectors[largest] = KDTree(transform_points(rotations, centers[:1])[:, 0]).query(centers)[1]
    return patch_sectors[patches]


def _measure_edge_recurrence(band: Component, edges: IntArray, rotations: FloatArray) -> FloatArray:
    """Return, for each of the (E, 2) `edges`, the fraction of `rotations` that map it onto an edge."""
    points = transform_points(rotations, band.points)
    images = band.point_tree.query(points, distance_upper_bound=band.tolerance)[1]  # A miss has an index of no vertex.
    return band.surface.has_edges(images[:, edges].reshape(-1, 2)).reshape(len(rotations), len(edges)).mean(0)
