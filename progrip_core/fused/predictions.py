"""What the network predicts on a fused mesh: scored masks, and its own shape program."""

import hashlib
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from progrip_core.fused.prediction_cache import PREDICTION_CACHE
from progrip_core.fused.superpoints import Superpoints
from progrip_core.geometry.arrays import BoolArray, FloatArray, IntArray, normalize_vectors
from progrip_core.geometry.labels import group_indices
from progrip_core.geometry.mesh import Mesh
from progrip_core.geometry.point_cloud import SurfaceSamples
from progrip_core.geometry.sampling import DEFAULT_SAMPLE_COUNT, sample_surface
from progrip_core.geometry.transforms import make_affine
from progrip_core.models.generator import ProgramPrediction
from progrip_core.models.mask_nms import partition_points
from progrip_core.models.mask_proposals import MaskProposals
from progrip_core.models.model import ProgripModel

MAX_SEGMENT_COUNT = 200  # The generator compares all pairs of segments.


@dataclass(frozen=True)
class PartInstances:
    """One part among the surface samples."""

    poses: FloatArray  # (M, 4, 4) from the first instance to each, in the samples' normalized space
    regions: list[IntArray]  # the sample indices of each instance


@dataclass(frozen=True)
class ScoredMasks:
    """The network's `MaskProposals` as float32 arrays on the host."""

    logits: FloatArray  # (K, P)
    instance_scores: FloatArray  # (K,)
    union_scores: FloatArray  # (K,)
    repeat_scores: FloatArray  # (K,)


class SurfacePredictions:
    """One pass of the encoder over P superpoints. Everything that follows from it is computed on first use.

    Attributes:
        points: (P, 3) on the model's device.
        normals: (P, 3).
        features: (P, C) the encoder's.
    """

    @torch.no_grad()
    def __init__(self, superpoints: Superpoints, model: ProgripModel) -> None:
        """Run the encoder."""
        self.superpoints = superpoints
        self.model = model
        self.points = torch.tensor(superpoints.points, device=model.device)
        self.normals = torch.tensor(superpoints.normals, device=model.device)
        self.encoding = model.encoder(self.points[None], self.normals[None])
        self.features = self.encoding.features[0]

    @cached_property
    @torch.no_grad()
    def _proposals(self) -> MaskProposals:
        return self.model.encoder.propose_masks(self.encoding)

    @cached_property
    def masks(self) -> ScoredMasks:
        """Overlapping masks from prompts all over the surface."""
        return ScoredMasks(*(column.cpu().numpy() for column in self._proposals[:4]))

    @cached_property
    def segmentation(self) -> tuple[Tensor, Tensor]:
        """The (P,) segment of each superpoint, and (P,) whether that label is confident."""
        return partition_points(self._proposals, MAX_SEGMENT_COUNT)[:2]

    @cached_property
    @torch.no_grad()
    def prediction(self) -> ProgramPrediction:
        """The generator's program, with one instance for each segment."""
        labels, is_confident = self.segmentation
        return self.model.generator(
            *(column[is_confident] for column in (self.points, self.normals, self.features, labels))
        )

    def get_predicted_parts(self) -> list[PartInstances]:
        """Return the parts of that program, each with its prototype first."""
        prediction = self.prediction
        frames = make_affine(prediction.boxes.axes.cpu().double().numpy(), prediction.boxes.centers.cpu().numpy())
        regions = group_indices(self.segmentation[0].cpu().numpy()[self.superpoints.sample_labels])
        part_labels = prediction.parts.cpu().numpy()
        exists = prediction.existence.cpu().numpy() >= 0
        parts = []
        for label, prototype in enumerate(prediction.prototype_indices.tolist()):
            instances = np.flatnonzero((part_labels == label) & exists)
            instances = instances[np.argsort(instances != prototype, kind="stable")]
            if len(instances):
                poses = frames[instances] @ np.linalg.inv(frames[instances[0]])
                parts.append(PartInstances(poses, [regions[instance] for instance in instances]))
        return parts


def predict_surface(mesh: Mesh, model: ProgripModel, is_boundary_vertex: BoolArray | None = None) -> SurfacePredictions:
    """Sample a mesh and run the encoder. The result is cached, so that other settings do not run it again.

    Args:
        mesh: With every triangle facing outward.
        model: The network.
        is_boundary_vertex: (V,) the vertices beside a hole; none by default.
    """
    if is_boundary_vertex is None:
        is_boundary_vertex = np.zeros(len(mesh.vertices), bool)
    digest = hashlib.blake2b()
    for array in (mesh.vertices, mesh.triangles, is_boundary_vertex):
        digest.update(np.ascontiguousarray(array).data)

    def run_encoder() -> SurfacePredictions:
        points, triangles = sample_surface(mesh, DEFAULT_SAMPLE_COUNT)
        normals = normalize_vectors(mesh.triangle_area_vectors[triangles])
        samples = SurfaceSamples(points, normals, is_boundary_vertex[mesh.triangles[triangles]].any(1))
        return SurfacePredictions(Superpoints(samples), model)

    return PREDICTION_CACHE.get_or_compute((digest.digest(), model), run_encoder)


def clear_prediction_cache() -> None:
    """Forget all results of `predict_surface`."""
    PREDICTION_CACHE.clear()
