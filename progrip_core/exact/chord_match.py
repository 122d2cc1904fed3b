"""Matching of two tessellations of one smooth surface, which differ by their chord errors."""

from dataclasses import dataclass

import igl
import numpy as np

from progrip_core.exact.components import Component
from progrip_core.geometry.arrays import FloatArray
from progrip_core.geometry.chord_error import estimate_chord_errors, find_corner_vertices, find_sharp_edges
from progrip_core.geometry.face_graph import FaceGraph
from progrip_core.geometry.proximity import compute_hausdorff_distance
from progrip_core.geometry.registration import fit_weighted_procrustes
from progrip_core.geometry.transforms import get_determinant_signs, transform_points


@dataclass(frozen=True)
class ChordMatchConfig:
    """Thresholds of matching within the chord error. Angles are in radians."""

    max_smooth_angle: float = np.radians(32)  # CAD exporters default to an angular deflection of up to 30 degrees.
    feature_angle: float = np.radians(55)  # An edge this sharp is in every tessellation.
    chord_factor: float = 2  # A doubly curved face adds the sagittas of two directions.
    refit_count: int = 8  # Reweighting converges on the vertices that both tessellations have.
    coincidence_factor: float = 0.05  # Of the tolerance; closer vertices are one corner of the CAD model.
    min_coincident_vertices: int = 4  # Three can coincide by the fit alone.


def match_within_chord_error(
    prototype: Component, target: Component, initial_pose: FloatArray, config: ChordMatchConfig
) -> tuple[FloatArray, float] | None:
    """Test whether two triangle meshes sample the same surface.

    Their corners must coincide, and every point must lie within the target's tolerance or the local chord error of the
    other mesh. Holes and sharp edges must correspond, however shallow they are.

    Args:
        prototype: The component to pose.
        target: The component to reproduce.
        initial_pose: Approximate (4, 4) transform from the prototype's points to the target's.
        config: Thresholds.

    Returns:
        The rigid (4, 4) pose and its Hausdorff distance, or None.
    """
    if prototype.surface.euler_characteristic != target.surface.euler_characteristic:
        return None
    max_distance = config.coincidence_factor * target.tolerance
    corners = find_corner_vertices(FaceGraph(prototype.mesh), config.feature_angle)
    anchors = prototype.points[corners] if len(corners) >= config.min_coincident_vertices else prototype.points
    matrix = initial_pose
    distances, nearest = target.point_tree.query(transform_points(matrix, anchors))
    for _ in range(config.refit_count):
        weights = 1 / (distances + max_distance) ** 2
        signs = get_determinant_signs(matrix[None])
        matrix = fit_weighted_procrustes(anchors, target.points[nearest][None], signs, weights[None])[0]
        distances, nearest = target.point_tree.query(transform_points(matrix, anchors))
    if (distances <= max_distance).sum() < config.min_coincident_vertices:
        return None
    if _is_within_chord_error(prototype, target, matrix, config) and _is_within_chord_error(
        target, prototype, np.linalg.inv(matrix), config
    ):
        return matrix, compute_hausdorff_distance(prototype.surface, target.surface, matrix)
    return None


def _is_within_chord_error(source: Component, target: Component, matrix: FloatArray, config: ChordMatchConfig) -> bool:
    """Test the vertices, face centers and sharp edges of the posed `source` against `target`."""
    source_graph = FaceGraph(source.mesh)
    target_graph = FaceGraph(target.mesh)
    source_errors = config.chord_factor * estimate_chord_errors(source_graph, config.max_smooth_angle)
    target_errors = config.chord_factor * estimate_chord_errors(target_graph, config.max_smooth_angle)
    points = transform_points(matrix, source.points)

    # A vertex lies on the true surface, so only the target's chord error applies to it.
    probes = np.concatenate([points, transform_points(matrix, source.mesh.face_centers)])
    probe_errors = np.concatenate([np.zeros(len(points)), source_errors])
    distances, faces, _ = target.surface.find_closest_points(probes)
    if (distances > np.maximum(target_errors[faces], probe_errors).clip(target.tolerance)).any():
        return False

    features = find_sharp_edges(source_graph, config.feature_angle)
    creases = find_sharp_edges(target_graph, config.max_smooth_angle)
    if not (len(features) and len(creases)):
        return not len(features)
    max_distance = max(source_errors.max(), target_errors.max(), target.tolerance)
    squared_distances = igl.point_mesh_squared_distance(points[features].mean(1), target.points, creases)[0]
    return bool(np.asarray(squared_distances).max() <= max_distance**2)
