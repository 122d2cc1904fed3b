"""Ground truth: two connected components are instances of one part if an isometry maps one exactly onto the other."""

from dataclasses import dataclass
from itertools import product

import numpy as np
from scipy.spatial import KDTree
from trimesh import Trimesh
from trimesh.graph import connected_component_labels

from progrip_core.geometry.arrays import FloatArray, IntArray
from train.mesh_queries import find_nearest_faces, get_longest_extent

WELD_RESOLUTION = 1e6  # cells along the longest side, within which vertices count as one


@dataclass(frozen=True)
class CongruenceConfig:
    """Tolerances and search limits of the congruence test."""

    model_tolerance: float = 2e-4  # Of the model's longest side: the rounding of exported coordinates.
    component_tolerance: float = 1e-2  # Of the component's longest side, so that tiny components do not all match.
    area_tolerance: float = 5e-3  # Relative; rejects most pairs before any search.
    max_first_anchor_count: int = 200  # Bounds the search on spheres, where every vertex is a candidate.
    max_second_anchor_count: int = 8  # The same, for each candidate of the first anchor.


DEFAULT_CONGRUENCE_CONFIG = CongruenceConfig()


def weld_faces(mesh: Trimesh) -> tuple[FloatArray, IntArray]:
    """Return (V, 3) distinct vertices, and the (F, 3) faces on them."""
    cells = np.rint(mesh.vertices * (WELD_RESOLUTION / get_longest_extent(mesh))).astype(np.int64)
    _, first_indices, welded_indices = np.unique(cells, axis=0, return_index=True, return_inverse=True)
    return np.asarray(mesh.vertices)[first_indices], welded_indices.ravel()[mesh.faces]


def label_welded_components(faces: IntArray) -> IntArray:
    """Return the (F,) component, from 0, of (F, 3) faces that are connected by shared vertex indices."""
    vertex_labels = connected_component_labels(np.vstack([faces[:, :2], faces[:, 1:]]), int(faces.max()) + 1)
    return np.unique(vertex_labels[faces[:, 0]], return_inverse=True)[1]


def label_face_components(mesh: Trimesh) -> IntArray:
    """Return the (F,) connected component of each face, after welding coincident vertices."""
    return label_welded_components(weld_faces(mesh)[1])


def find_component_prototypes(
    mesh: Trimesh, face_components: IntArray, config: CongruenceConfig = DEFAULT_CONGRUENCE_CONFIG
) -> IntArray:
    """Return for each component the first one that is congruent to it, which may be itself."""
    prototypes_by_size: dict[tuple[int, int], list[tuple[int, _Component]]] = {}
    prototype_indices = []
    for index in range(face_components.max() + 1):
        component = _Component(mesh.triangles[face_components == index], get_longest_extent(mesh), config)
        candidates = prototypes_by_size.setdefault((len(component.surface.faces), len(component.points)), [])
        prototype_index = next((first for first, other in candidates if component.is_congruent_to(other)), index)
        prototype_indices.append(prototype_index)
        if prototype_index == index:
            candidates.append((index, component))
    return np.array(prototype_indices)


class _Component:
    """A component centered on the mean of its vertices, so that only an orthogonal map remains to be found."""

    def __init__(self, triangles: FloatArray, model_size: float, config: CongruenceConfig) -> None:
        points, corners = np.unique(triangles.reshape(-1, 3), axis=0, return_inverse=True)
        self.config = config
        self.points = points - points.mean(0)
        self.radii = np.linalg.norm(self.points, axis=1)
        self.surface = Trimesh(self.points, corners.reshape(-1, 3), process=False)
        size = get_longest_extent(self.surface)
        self.tolerance = min(config.model_tolerance * model_size, config.component_tolerance * size)

    def is_congruent_to(self, other: "_Component") -> bool:
        """Two anchor vertices of `other` fix the map up to a reflection, so try each pair that could be their image."""
        if abs(self.surface.area - other.surface.area) > self.config.area_tolerance * self.surface.area:
            return False
        if not np.allclose(np.sort(self.radii), np.sort(other.radii), rtol=0, atol=self.tolerance):
            return False
        first_anchor = other.points[other.radii.argmax()]
        second_anchor = other.points[np.linalg.norm(np.cross(other.points, first_anchor), axis=1).argmax()]
        anchor_frame = _compute_frame(first_anchor, second_anchor)
        anchor_distance = np.linalg.norm(second_anchor - first_anchor)
        first_candidates, second_candidates = (
            self.points[abs(self.radii - np.linalg.norm(anchor)) < self.tolerance]
            for anchor in (first_anchor, second_anchor)
        )
        tree = KDTree(self.points)
        for first in first_candidates[: self.config.max_first_anchor_count]:
            errors = abs(np.linalg.norm(second_candidates - first, axis=1) - anchor_distance)
            seconds = second_candidates[errors < self.tolerance][: self.config.max_second_anchor_count]
            for second, determinant in product(seconds, (1, -1)):
                matrix = anchor_frame.T @ np.diag([1, 1, determinant]) @ _compute_frame(first, second)
                if np.isfinite(matrix).all() and self._is_image_of(other, matrix, tree):
                    return True
        return False

    def _is_image_of(self, other: "_Component", matrix: FloatArray, vertex_tree: KDTree) -> bool:
        if vertex_tree.query(other.points @ matrix)[0].max() >= self.tolerance:
            return False
        distances, _ = find_nearest_faces(other.surface.triangles_center @ matrix, self.surface)
        return distances.max() < 2 * self.tolerance


def _compute_frame(first: FloatArray, second: FloatArray) -> FloatArray:
    """Return orthonormal rows from two vectors, or NaN if they are collinear."""
    normal = np.cross(first, second)
    rows = np.array([first, np.cross(normal, first), normal])
    with np.errstate(invalid="ignore"):
        return rows / np.linalg.norm(rows, axis=1, keepdims=True)
