"""Superpoints: small patches of surface samples, each around one of the points that the network sees."""

import numpy as np
import torch
from scipy.sparse import csr_array
from scipy.spatial import cKDTree

from progrip_core.geometry.arrays import BoolArray, IntArray
from progrip_core.geometry.point_cloud import SurfaceSamples
from progrip_core.models.point_ops import compute_progressive_order

DEFAULT_SUPERPOINT_COUNT = 12_288  # As many points as the shipped segmenter was trained on.
CREASE_CONCAVITY = 0.25  # A sample with a neighbor this concave lies in a crease.


class Superpoints:
    """A partition of N samples into P patches. A set of patches is a row of a boolean (K, P) mask array.

    Attributes:
        samples: The N samples.
        center_indices: (P,) the sample at the center of each patch, in progressive order.
        points: (P, 3) float32 centers, in the samples' normalized space.
        normals: (P, 3) float32 unit normals at the centers.
        sample_labels: (N,) the patch of each sample.
        areas: (P,) fractions of the total area.
        adjacency: (P, P) the number of neighboring sample pairs between two patches.
        smooth_adjacency: (P, P) the number of those pairs that no crease separates.
    """

    def __init__(self, samples: SurfaceSamples, count: int = DEFAULT_SUPERPOINT_COUNT) -> None:
        """Select at most `count` centers, and assign each sample to the nearest."""
        self.samples = samples
        order = compute_progressive_order(torch.from_numpy(samples.points), torch.from_numpy(samples.normals))
        self.center_indices = order[:count].numpy()
        self.points = samples.points[self.center_indices]
        self.normals = samples.normals[self.center_indices]
        embedded = samples.tree.data
        self.sample_labels = cKDTree(embedded[self.center_indices]).query(embedded, workers=-1)[1]
        self.areas = (np.bincount(self.sample_labels, minlength=len(self)) / len(samples)).astype(np.float32)

        first, second = samples.cut_costs.nonzero()
        is_in_crease = samples.concavity[samples.neighbors].max(1) > CREASE_CONCAVITY
        is_smooth = ~is_in_crease[first] & ~is_in_crease[second]
        patch_pairs = self.sample_labels[first], self.sample_labels[second]
        shape = (len(self), len(self))
        self.adjacency = csr_array((np.ones(len(first), np.float32), patch_pairs), shape=shape)
        self.smooth_adjacency = csr_array((is_smooth.astype(np.float32), patch_pairs), shape=shape)

    def __len__(self) -> int:
        """Return the number of patches, P."""
        return len(self.center_indices)

    def make_masks(self, index_sets: list[IntArray]) -> BoolArray:
        """Convert K arrays of patch indices to (K, P) masks."""
        masks = np.zeros((len(index_sets), len(self)), bool)
        rows = np.repeat(np.arange(len(index_sets)), [len(indices) for indices in index_sets])
        masks[rows, np.concatenate(index_sets)] = True
        return masks

    def dilate_masks(self, masks: BoolArray) -> BoolArray:
        """Add the adjacent patches to (K, P) masks, or to one (P,) mask."""
        return (self.adjacency @ masks.T.astype(np.float32)).T > 0

    def despeckle_masks(self, masks: BoolArray, keep_fraction: float = 0.15, fill_fraction: float = 0.75) -> BoolArray:
        """Remove specks and fill pinholes in (K, P) masks, by the fraction of each patch's border that is in a mask."""
        weights = masks.T.astype(np.float32)
        inner_counts = self.adjacency.diagonal()[:, None]
        masked_counts = self.adjacency @ weights - inner_counts * weights
        border_counts = self.adjacency.sum(1)[:, None] - inner_counts
        fractions = ((masked_counts + 0.5) / (border_counts + 1)).T
        return fractions > np.where(masks, keep_fraction, fill_fraction)
