"""Triangle soups labeled by instance, and the moments from which their congruent instances are found."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from scipy.spatial import cKDTree

from progrip_core.geometry.arrays import FloatArray, IntArray, compute_norms, cross

SIGNATURE_OFFSET = 0.006  # about a voxel: remeshing erases smaller differences between lengths
SIGNATURE_TOLERANCE = 0.025  # relative difference up to which instances count as congruent


class Moments(NamedTuple):
    """The surface moments of I instances."""

    areas: FloatArray  # (I,)
    centroids: FloatArray  # (I, 3)
    covariances: FloatArray  # (I, 3, 3)

    def select_instances(self, indices: IntArray) -> "Moments":
        """Return the moments of the instances at `indices`."""
        return Moments(self.areas[indices], self.centroids[indices], self.covariances[indices])

    def merge_instances(self, union_labels: IntArray) -> "Moments":
        """Return the moments of unions, from the (I,) union of each instance. The labels have no gaps."""
        weights = (union_labels == np.arange(union_labels.max() + 1)[:, None]) * self.areas
        areas = weights.sum(1)
        weights /= areas[:, None]
        centroids = weights @ self.centroids
        offsets = self.centroids - centroids[union_labels]
        covariances = np.tensordot(weights, self.covariances + offsets[:, :, None] * offsets[:, None], 1)
        return Moments(areas, centroids, covariances)

    def group_congruent(self) -> IntArray:
        """Return for each instance the first one that has the same area and principal moments."""
        lengths = np.sqrt(np.column_stack([np.linalg.eigvalsh(self.covariances).clip(0), self.areas]))
        # Duplicates are merged first, since the search is quadratic in the size of a group.
        signatures, first_instances, signature_indices = np.unique(
            np.log(lengths + SIGNATURE_OFFSET).round(3), axis=0, return_index=True, return_inverse=True
        )
        matches = cKDTree(signatures).query_ball_point(signatures, SIGNATURE_TOLERANCE, p=np.inf)
        return np.array([first_instances[indices].min() for indices in matches], np.int64)[signature_indices.ravel()]


class TriangleSoup(NamedTuple):
    """Triangles sorted by instance."""

    triangles: FloatArray  # (T, 3, 3)
    labels: IntArray  # (T,) ascending from 0, without gaps

    @property
    def instance_starts(self) -> IntArray:
        """The (I,) index of each instance's first triangle."""
        return np.flatnonzero(np.diff(self.labels, prepend=-1))

    def with_triangles(self, triangles: FloatArray) -> "TriangleSoup":
        """Return the same instances at other (T, 3, 3) coordinates."""
        return TriangleSoup(triangles, self.labels)

    def normalize_coordinates(self) -> "TriangleSoup":
        """Center the bounding box and scale its longest side to 1."""
        return self.with_triangles(normalize_coordinates(self.triangles))

    def compute_moments(self) -> Moments:
        """Integrate the moments of each instance's surface."""
        starts = self.instance_starts
        triangle_areas = compute_norms(compute_area_vectors(self.triangles))
        areas = np.add.reduceat(triangle_areas, starts).clip(1e-12)
        weights = (triangle_areas / areas[self.labels])[:, None]
        centroids = np.add.reduceat(weights * self.triangles.mean(1), starts)
        corners = self.triangles - centroids[self.labels, None]
        corners = np.concatenate([corners, corners.sum(1, keepdims=True)], 1)
        second_moments = corners.swapaxes(1, 2) @ corners / 12
        return Moments(areas, centroids, np.add.reduceat(weights[..., None] * second_moments, starts))

    def compute_bounds(self) -> tuple[FloatArray, FloatArray]:
        """Return the (I, 3) lower and upper corners of each instance's axis-aligned box."""
        corners = self.triangles.reshape(-1, 3)
        starts = 3 * self.instance_starts
        return np.minimum.reduceat(corners, starts), np.maximum.reduceat(corners, starts)


def compute_area_vectors(triangles: FloatArray) -> FloatArray:
    """Return the (T, 3) normals of (T, 3, 3) triangles, with their areas as lengths."""
    return cross(triangles[:, 1] - triangles[:, 0], triangles[:, 2] - triangles[:, 0]) / 2


def normalize_coordinates(points: FloatArray) -> FloatArray:
    """Center the bounding box of (..., 3) points and scale its longest side to 1."""
    coordinates = np.ascontiguousarray(points.reshape(-1, 3).T)  # long rows reduce much faster
    lower = coordinates.min(1)
    upper = coordinates.max(1)
    return (points - (lower + upper) / 2) / (upper - lower).max()


def create_soup(instances: Sequence[FloatArray]) -> TriangleSoup:
    """Create a soup from the (T, 3, 3) triangles of each instance."""
    labels = np.repeat(np.arange(len(instances), dtype=np.int64), [len(triangles) for triangles in instances])
    return TriangleSoup(np.concatenate(instances), labels)


def split_soup(soup: TriangleSoup) -> list[FloatArray]:
    """Return the (T, 3, 3) triangles of each instance."""
    return np.split(soup.triangles, soup.instance_starts[1:])
