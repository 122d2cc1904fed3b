"""Face sets that may be instances of one another, and the groups that they form."""

from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise

import numpy as np
from numpy.typing import NDArray
from scipy.spatial import KDTree

from progrip_core.exact.tolerance import EPSILON, Tolerance
from progrip_core.geometry.arrays import FloatArray, IntArray, compute_norms, factorize_keys
from progrip_core.geometry.labels import hash_integers
from progrip_core.geometry.mesh import Mesh
from progrip_core.geometry.proximity import SurfaceQuery
from progrip_core.result import Source, SourceCorrespondence


@dataclass(frozen=True, eq=False)
class Component:
    """A set of source faces, welded and centered on the mean of its vertices. Lengths are in model units."""

    source: Source
    faces: IntArray  # (F,) source face indices.
    corners: IntArray  # (C,) source corner indices.
    points: FloatArray  # (V, 3) relative to `center`.
    corner_points: IntArray  # (C,) indices into `points`.
    center: FloatArray  # (3,)
    radius: float  # Root mean square norm of `points`.
    descriptor: FloatArray  # (4,) ascending principal standard deviations, then the largest norm, all over `radius`.
    tolerance: float
    near_miss_tolerance: float

    @cached_property
    def mesh(self) -> Mesh:
        """The centered mesh, with the source's tessellation."""
        source_mesh = self.source.mesh
        tessellation = source_mesh.get_face_tessellation(self.faces)
        return Mesh(self.points, self.corner_points, source_mesh.face_sizes[self.faces], tessellation)

    @property
    def element_counts(self) -> tuple[int, int, int]:
        """The numbers of points, faces and corners."""
        return len(self.points), len(self.faces), len(self.corners)

    @property
    def length(self) -> float:
        """The diameter of the bounding sphere around `center`."""
        return 2 * self.descriptor[3] * self.radius

    @cached_property
    def point_tree(self) -> KDTree:
        """A k-d tree of the points."""
        return KDTree(self.points, balanced_tree=False)

    @cached_property
    def face_tree(self) -> KDTree:
        """A k-d tree of the face centers."""
        return KDTree(self.mesh.face_centers, balanced_tree=False)

    @cached_property
    def surface(self) -> SurfaceQuery:
        """Moments and closest-point queries of the centered mesh."""
        return SurfaceQuery(self.mesh)

    @cached_property
    def valences(self) -> IntArray:
        """(V,) the number of corners at each point."""
        return np.bincount(self.corner_points)

    @cached_property
    def appearance_hashes(self) -> NDArray[np.uint64]:
        """(2, V) hashes of the corner appearances around each point, and of the materials alone; 0 if absent."""
        hashes = np.zeros((2, len(self.points)), np.uint64)
        if self.source.corner_appearances is not None:
            np.add.at(hashes[0], self.corner_points, hash_integers(self.source.corner_appearances[self.corners]))
        if self.source.face_materials is not None:
            corner_materials = np.repeat(self.source.face_materials[self.faces], self.mesh.face_sizes)
            np.add.at(hashes[1], self.corner_points, hash_integers(corner_materials))
        return hashes

    def make_identity_correspondence(self) -> SourceCorrespondence:
        """Map each of the component's faces and corners to itself."""
        return SourceCorrespondence(np.arange(len(self.faces)), np.arange(len(self.corners)))


@dataclass(frozen=True, eq=False)
class MatchedInstance:
    """A component that a posed prototype reproduces."""

    component: Component
    matrix: FloatArray  # (4, 4) from the prototype's points to the component's points.
    error: float  # Largest deviation, in model units.
    correspondence: SourceCorrespondence  # In the component's own face and corner indices.
    is_flipped: bool = False  # The component is inside out; linking gives it the prototype's orientation.


@dataclass(eq=False)
class InstanceGroup:
    """The instances of one prototype, which is itself the first instance."""

    instances: list[MatchedInstance]
    axes: FloatArray | None = None  # (3, 3) columns; set by the first anisotropically scaled instance.
    is_user_selected: bool = False  # A prototype that the user selected is never replaced.

    @classmethod
    def from_component(cls, component: Component, is_user_selected: bool = False) -> "InstanceGroup":
        """Create a group whose only instance is `component`."""
        instance = MatchedInstance(component, np.eye(4), 0.0, component.make_identity_correspondence())
        return cls([instance], is_user_selected=is_user_selected)

    @property
    def prototype(self) -> Component:
        """The component whose mesh all instances share."""
        return self.instances[0].component

    @property
    def faces(self) -> IntArray:
        """The source face indices of all instances."""
        return np.concatenate([instance.component.faces for instance in self.instances])

    def shares_faces_with(self, other: "InstanceGroup") -> bool:
        """Return whether the groups overlap, as a component and one of its shells do."""
        return bool(np.isin(self.faces, other.faces, kind="table").any())

    @property
    def is_mergeable(self) -> bool:
        """Whether another group may absorb this one: no instance is selected, anisotropic or resampled."""
        is_resampled = any(instance.correspondence.weights is not None for instance in self.instances)
        return not self.is_user_selected and self.axes is None and not is_resampled


def extract_components(
    source: Source, welded_mesh: Mesh, faces: IntArray, labels: IntArray, tolerance: Tolerance
) -> list[Component]:
    """Build one component for each label, measuring all of them in one vectorized pass.

    Args:
        source: The input model.
        welded_mesh: The source mesh with coincident vertices merged.
        faces: (N,) source face indices.
        labels: (N,) non-negative component label of each face.
        tolerance: Tolerances of the model.

    Returns:
        The components in ascending order of label.
    """
    if not len(faces):
        return []
    order = np.argsort(labels, kind="stable")
    faces = faces[order]
    face_bounds = np.flatnonzero(np.diff(labels[order], prepend=-1, append=-1))
    corner_counts = np.add.reduceat(welded_mesh.face_sizes[faces], face_bounds[:-1])
    corner_bounds = np.concatenate([[0], np.cumsum(corner_counts)])
    corners = welded_mesh.get_face_corners(faces)

    # A key combines a component and a vertex, since components may share vertices.
    vertex_count = len(welded_mesh.vertices)
    key_offsets = np.arange(len(face_bounds), dtype=np.int64) * vertex_count
    corner_keys = np.repeat(key_offsets[:-1], corner_counts) + welded_mesh.corners[corners]
    point_keys, corner_points = factorize_keys(corner_keys)
    point_bounds = np.searchsorted(point_keys, key_offsets)
    point_starts = point_bounds[:-1]
    point_counts = np.diff(point_bounds)
    corner_points -= np.repeat(point_starts, corner_counts)

    points = welded_mesh.vertices.take(point_keys % vertex_count, 0)
    centers = np.add.reduceat(points, point_starts) / point_counts[:, None]
    points -= np.repeat(centers, point_counts, axis=0)
    moments = np.stack([np.add.reduceat(points * column[:, None], point_starts) for column in points.T], axis=1)
    deviations = np.sqrt(np.linalg.eigvalsh(moments / point_counts[:, None, None]).clip(0))
    radii = compute_norms(deviations)
    max_norms = np.maximum.reduceat(compute_norms(points), point_starts)
    descriptors = np.column_stack([deviations, max_norms]) / np.maximum(radii, EPSILON)[:, None]

    lengths = 2 * max_norms
    widths = 2 * deviations[:, 1]
    tolerances = tolerance.compute_match_tolerances(lengths, widths, np.abs(centers).max(1))
    near_miss_tolerances = np.maximum(tolerance.compute_near_miss_tolerances(lengths, widths), tolerances)

    slices = zip(_make_slices(face_bounds), _make_slices(corner_bounds), _make_slices(point_bounds), strict=True)
    return [
        Component(
            source=source,
            faces=faces[face_slice],
            corners=corners[corner_slice],
            points=points[point_slice],
            corner_points=corner_points[corner_slice],
            center=centers[index],
            radius=radii[index],
            descriptor=descriptors[index],
            tolerance=tolerances[index],
            near_miss_tolerance=near_miss_tolerances[index],
        )
        for index, (face_slice, corner_slice, point_slice) in enumerate(slices)
    ]


def _make_slices(bounds: IntArray) -> list[slice]:
    return [slice(start, stop) for start, stop in pairwise(bounds)]
