"""Geometry queries for manual corrections: face correspondences, poses and distances between meshes."""

from dataclasses import dataclass, replace

import numpy as np
from scipy.spatial import cKDTree

from progrip_core.exact.matcher import ExactMatcher
from progrip_core.exact.surface_match import project_corners_to_surface, register_surfaces
from progrip_core.geometry.arrays import FloatArray, IntArray, normalize_vectors
from progrip_core.geometry.mesh import Mesh
from progrip_core.geometry.proximity import SurfaceQuery, compute_hausdorff_distance, estimate_hausdorff_distance
from progrip_core.geometry.transforms import transform_points
from progrip_core.pipeline.inference import find_instances_of_faces, is_fused_object
from progrip_core.pipeline.pivots import attach_pivots
from progrip_core.result import ProgressCallback, Result, Source, SourceCorrespondence
from progrip_core.settings import Settings

PosedMesh = tuple[Mesh, FloatArray]  # A mesh, and the (4, 4) transform from the prototype's space to the mesh's.


@dataclass(frozen=True)
class CorrectionConfig:
    """Thresholds for matching one mesh to another."""

    normal_offset: float = 1e-3  # Fraction of the size that separates coincident faces with opposite normals.
    corner_inset: float = 0.3  # Fraction of the way to the face center, which separates the corners at one vertex.
    exact_fit_tolerance: float = 1e-5  # In radii. A fit this close cannot be improved.


DEFAULT_CORRECTION_CONFIG = CorrectionConfig()


def find_selection_instances(source: Source, faces: IntArray, settings: Settings, progress: ProgressCallback) -> Result:
    """Find the instances of selected faces (N,) by exact matching or, on a fused mesh, by the network if it finds more.

    Part 0 of the result is the selection.
    """
    progress("Finding copies", 0)
    exact_result = find_instances_of_faces(source, faces, settings)
    matcher = ExactMatcher(source, settings)
    object_faces = np.flatnonzero(matcher.face_objects == matcher.face_objects[faces[0]])
    if not is_fused_object(matcher, object_faces):
        return attach_pivots(exact_result)

    progress("Loading the network", 0)
    from progrip_core.fused.pipeline import find_fused_parts  # Imports torch.

    def find_instances(fused_source: Source) -> Result:
        is_selected = np.isin(object_faces, faces)
        return find_fused_parts(fused_source, matcher.tolerance.model_size, settings, progress, is_selected=is_selected)

    network_result = matcher.build_result([matcher.delegate_faces(object_faces, find_instances)])
    return attach_pivots(max(exact_result, network_result, key=lambda result: len(result.built[0].origins)))


def compute_surface_distances(surface: Mesh, points: FloatArray) -> FloatArray:
    """Return the distance (N,) from each of the points (N, 3) to the surface."""
    return SurfaceQuery(surface).find_closest_points(points)[0]


def find_nearest_faces(mesh: Mesh, target: Mesh, config: CorrectionConfig = DEFAULT_CORRECTION_CONFIG) -> IntArray:
    """Return, for each face of `mesh`, the face of `target` with the nearest center, (F,). Normals break ties."""

    def offset_face_centers(operand: Mesh) -> FloatArray:
        normals = normalize_vectors(operand.compute_face_area_vectors())
        return operand.face_centers + config.normal_offset * target.size * normals

    return cKDTree(offset_face_centers(target)).query(offset_face_centers(mesh))[1]


def compute_source_correspondences(
    prototype: Mesh, instances: list[PosedMesh], config: CorrectionConfig = DEFAULT_CORRECTION_CONFIG
) -> list[SourceCorrespondence]:
    """Map the prototype's corners onto each instance: one to one if the faces are the same, or else by projection."""
    return [
        _match_corners(prototype, mesh, pose, config) or project_corners_to_surface(prototype, SurfaceQuery(mesh), pose)
        for mesh, pose in instances
    ]


def compute_instance_errors(prototype: Mesh, instances: list[PosedMesh]) -> list[float]:
    """Return the Hausdorff distance between the posed prototype and each instance, in the instance's units."""
    return [
        compute_hausdorff_distance(SurfaceQuery(_transform_mesh(prototype, pose)), SurfaceQuery(mesh), np.eye(4))
        for mesh, pose in instances
    ]


def fit_instance_poses(
    prototype: Mesh, meshes: list[Mesh], config: CorrectionConfig = DEFAULT_CORRECTION_CONFIG
) -> list[FloatArray | None]:
    """Return the best pose (4, 4) of the prototype on each mesh, or None where registration fails."""
    surface = SurfaceQuery(prototype)
    fits = [
        register_surfaces(surface, target, config.exact_fit_tolerance * target.radius, target.radius)
        for target in map(SurfaceQuery, meshes)
    ]
    return [None if fit is None else fit[0] for fit in fits]


def match_surfaces(
    prototype: Mesh, instances: list[tuple[Mesh, list[FloatArray]]], max_error: float
) -> list[tuple[FloatArray, float] | None]:
    """Pose the prototype on each instance, by the first of its (4, 4) candidate poses that fits, or by registration.

    Returns:
        For each instance, the pose and the Hausdorff distance, or None if that would exceed `max_error`.
    """
    surface = SurfaceQuery(prototype)

    def match_surface(mesh: Mesh, poses: list[FloatArray]) -> tuple[FloatArray, float] | None:
        target = SurfaceQuery(mesh)
        for pose in poses:
            if (error := estimate_hausdorff_distance(surface, target, pose, max_error)[0]) <= max_error:
                return pose, error
        return register_surfaces(surface, target, max_error, max_error)

    return [match_surface(mesh, poses) for mesh, poses in instances]


def _transform_mesh(mesh: Mesh, pose: FloatArray) -> Mesh:
    return replace(mesh, vertices=transform_points(pose, mesh.vertices))


def _match_corners(
    prototype: Mesh, instance: Mesh, pose: FloatArray, config: CorrectionConfig
) -> SourceCorrespondence | None:
    """Match corners by position. Return None unless the match is one to one and keeps every face together."""

    def inset_corners(mesh: Mesh) -> FloatArray:
        inset = config.corner_inset
        return (1 - inset) * mesh.vertices[mesh.corners] + inset * mesh.face_centers[mesh.corner_faces]

    if len(prototype.corners) != len(instance.corners):
        return None
    corners = cKDTree(inset_corners(instance)).query(inset_corners(_transform_mesh(prototype, pose)))[1]
    corner_faces = instance.corner_faces[corners]
    faces = corner_faces[prototype.face_starts]
    if not np.array_equal(corner_faces, faces[prototype.corner_faces]) or np.bincount(corners).max() != 1:
        return None
    return SourceCorrespondence(faces, corners)
