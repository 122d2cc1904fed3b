"""Continuation of a row, grid or ring onto instances whose faces merge with the surrounding surface."""

from dataclasses import dataclass

import numpy as np
from scipy.spatial import KDTree

from progrip_core.exact.components import Component, InstanceGroup
from progrip_core.exact.split_mesh import SplitMesh
from progrip_core.geometry.arrays import BoolArray, FloatArray, IntArray, select_quasirandom_indices
from progrip_core.geometry.face_graph import FaceGraph
from progrip_core.geometry.mesh import Mesh
from progrip_core.geometry.proximity import SurfaceQuery
from progrip_core.geometry.transforms import inverse_transform_points, transform_points


@dataclass(frozen=True)
class PatternConfig:
    """Thresholds of pattern completion."""

    min_instance_count: int = 3  # Two instances are no evidence of a pattern.
    neighbor_count: int = 8  # Covers both directions of a grid with unequal spacing.
    probe_count: int = 16  # Vertices, and as many face centers, that screen the poses.
    max_pose_count: int = 64  # Per group; each may cost edge splits.
    max_boundary_edges: int = 64  # Each costs a pass over the mesh.
    coincidence_factor: float = 0.1  # Of the tolerance; a predicted pose is exact.


def propose_pattern_poses(group: InstanceGroup, surface: SurfaceQuery, config: PatternConfig) -> FloatArray:
    """Return new (N, 4, 4) poses of the prototype's points that continue the group's pattern and lie on `surface`.

    The step from an instance's neighbor to the instance is repeated, both as a translation and as a rigid motion.
    """
    prototype = group.prototype
    poses = np.array([instance.matrix for instance in group.instances])
    poses[:, :3, 3] += [instance.component.center for instance in group.instances]
    centers = poses[:, :3, 3]
    tree = KDTree(centers)
    neighbors = tree.query(centers, min(config.neighbor_count + 1, len(poses)))[1][:, 1:]
    translated = np.repeat(poses[:, None], neighbors.shape[1], axis=1)
    translated[..., :3, 3] += centers[:, None] - centers[neighbors]
    rotated = poses[:, None] @ np.linalg.inv(poses)[neighbors] @ poses[:, None]
    candidates = np.concatenate([translated, rotated]).reshape(-1, 4, 4)
    candidates = candidates[tree.query(candidates[:, :3, 3])[0] > prototype.tolerance]
    for points in (prototype.mesh.face_centers, prototype.points):
        if len(candidates):
            probes = transform_points(candidates, points[select_quasirandom_indices(len(points), config.probe_count)])
            distances = surface.find_closest_points(probes)[0].max(1)
            candidates = candidates[distances <= config.coincidence_factor * prototype.tolerance]
    cells = np.rint(candidates[:, :3, 3] / prototype.tolerance)
    return candidates[np.sort(np.unique(cells, axis=0, return_index=True)[1])][: config.max_pose_count]


def cut_out_instance(
    split: SplitMesh, prototype: Component, pose: FloatArray, is_splittable: BoolArray, config: PatternConfig
) -> tuple[SplitMesh, IntArray]:
    """Split the mesh along the boundary of the posed prototype; return it and the faces that the prototype covers."""
    tolerance = config.coincidence_factor * prototype.tolerance
    points = transform_points(pose, prototype.points)
    graph = FaceGraph(Mesh(points, prototype.corner_points, prototype.mesh.face_sizes))
    boundary = np.flatnonzero(graph.dihedral_angles < 0)
    for corner in boundary if len(boundary) <= config.max_boundary_edges else ():
        ends = points[[graph.mesh.corners[corner], graph.halfedge_end_vertices[corner]]]
        split = split.split_along_segment(ends, graph.normals[corner // 3], is_splittable, tolerance)

    mesh = split.welded_mesh
    is_in_box = ((mesh.vertices >= points.min(0) - tolerance) & (mesh.vertices <= points.max(0) + tolerance)).all(1)
    faces = np.flatnonzero(is_in_box[mesh.triangles].all(1))
    if not len(faces):
        return split, faces
    corners = mesh.vertices[mesh.triangles[faces]]
    probes = inverse_transform_points(pose, np.concatenate([corners, corners.mean(1, keepdims=True)], axis=1))
    return split, faces[prototype.surface.find_closest_points(probes)[0].max(1) <= prototype.tolerance]
