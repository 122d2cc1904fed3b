"""The source faces that each instance replaces, recorded so that it can be reverted."""

import numpy as np

from progrip_core.geometry.arrays import BoolArray, IntArray
from progrip_core.geometry.mesh import Mesh
from progrip_core.result import SourceCorrespondence

from ..bpy_utils.attribute_transfer import is_at_source_corner
from ..extraction.snapshot import SourceMesh
from .instances import LocalInstance, ScenePart


def compute_replaced_faces(parts: list[ScenePart]) -> dict[LocalInstance, IntArray]:
    """Return each instance's face indices in `Source.mesh`. A face that a cut crosses belongs to both sides."""
    by_source_mesh: dict[SourceMesh, dict[LocalInstance, SourceCorrespondence]] = {}
    prototypes = {part.local_instances[0] for part in parts if not (part.local_instances[0].index or part.is_implicit)}
    for part in parts:
        for instance in part.local_instances:
            if instance.correspondence:
                by_source_mesh.setdefault(instance.source_mesh, {})[instance] = _remove_caps(
                    instance.correspondence, part.cap_face_count
                )
    replaced_faces = {}
    for source_mesh, correspondences in by_source_mesh.items():
        is_prototype = np.array([instance in prototypes for instance in correspondences])
        face_sets = _assign_faces(source_mesh.arrays.mesh, list(correspondences.values()), is_prototype)
        for instance, faces in zip(correspondences, face_sets, strict=True):
            replaced_faces[instance] = faces + source_mesh.face_offset
    return replaced_faces


def _remove_caps(correspondence: SourceCorrespondence, cap_face_count: int) -> SourceCorrespondence:
    faces = slice(len(correspondence.faces) - cap_face_count)
    corners = slice(len(correspondence.corners) - 3 * cap_face_count)
    weights = None if correspondence.weights is None else correspondence.weights[corners]
    return SourceCorrespondence(correspondence.faces[faces], correspondence.corners[corners], weights)


def _assign_faces(mesh: Mesh, correspondences: list[SourceCorrespondence], is_prototype: BoolArray) -> list[IntArray]:
    """Return the faces of each correspondence.

    A prototype consists of source faces, so another instance cannot claim those that it has whole. Faces that no sample
    hit are assigned by flood fill, to an instance that was resampled if one is connected to them.
    """
    if all(correspondence.weights is None for correspondence in correspondences):
        return [correspondence.faces for correspondence in correspondences]
    is_claimed = np.zeros(len(mesh.face_sizes), bool)
    for label in np.flatnonzero(is_prototype):
        is_claimed[_get_whole_faces(mesh, correspondences[label])] = True
    sampled_faces = []
    face_labels = np.full(len(mesh.face_sizes), -1, np.int64)
    for label, correspondence in enumerate(correspondences):
        faces = _get_sampled_faces(mesh, correspondence)
        if not (is_prototype[label] or is_claimed[faces].all()):
            faces = faces[~is_claimed[faces]]
        sampled_faces.append(faces)
        face_labels[faces] = label
    _flood_fill_labels(mesh, face_labels, np.flatnonzero((face_labels >= 0) & ~is_prototype[face_labels]))
    if (face_labels < 0).any():
        _flood_fill_labels(mesh, face_labels, np.flatnonzero(face_labels >= 0))
    face_sets = []
    for label, faces in enumerate(sampled_faces):
        is_replaced = face_labels == label
        is_replaced[faces] = True
        face_sets.append(np.flatnonzero(is_replaced))
    return face_sets


def _flood_fill_labels(mesh: Mesh, face_labels: IntArray, frontier: IntArray) -> None:
    """Propagate the labels of the faces `frontier` breadth first, in place, into the faces whose label is -1."""
    vertex_labels = np.full(len(mesh.vertices), -1, np.int64)
    unlabeled = np.flatnonzero(face_labels < 0)
    while len(frontier) and len(unlabeled):
        frontier_vertices = mesh.corners[mesh.get_face_corners(frontier)]
        vertex_labels[frontier_vertices] = face_labels[frontier].repeat(mesh.face_sizes[frontier])
        corner_labels = vertex_labels[mesh.corners[mesh.get_face_corners(unlabeled)]]
        sizes = mesh.face_sizes[unlabeled]
        face_labels[unlabeled] = np.maximum.reduceat(corner_labels, np.cumsum(sizes, dtype=np.int64) - sizes)
        is_labeled = face_labels[unlabeled] >= 0
        frontier = unlabeled[is_labeled]
        unlabeled = unlabeled[~is_labeled]


def _get_whole_faces(mesh: Mesh, correspondence: SourceCorrespondence) -> IntArray:
    """Return the source faces that a prototype has with all their corners, and not as fragments."""
    if correspondence.weights is None:
        return correspondence.faces
    split_faces = mesh.corner_faces[correspondence.corners[~is_at_source_corner(correspondence.weights), 0]]
    return correspondence.faces[~np.isin(correspondence.faces, split_faces)]


def _get_sampled_faces(mesh: Mesh, correspondence: SourceCorrespondence) -> IntArray:
    if correspondence.weights is None:
        return correspondence.faces
    return np.append(correspondence.faces, mesh.corner_faces[correspondence.corners[:, 0]])
