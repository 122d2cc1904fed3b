"""The interface that every segmentation network offers: scored masks, and a partition of the points."""

from typing import NamedTuple, Protocol, TypeVar

from torch import Tensor

EncodingT = TypeVar("EncodingT")


class MaskProposals(NamedTuple):
    """K overlapping masks over the P points of one cloud. Scores are probabilities."""

    logits: Tensor  # (K, P) positive on the mask
    instance_scores: Tensor  # (K,) the mask is exactly one instance of a part
    union_scores: Tensor  # (K,) the mask is one instance, one assembly or one whole object
    repeat_scores: Tensor  # (K,) what the mask covers occurs more than once
    group_logits: Tensor  # (K, P) positive on every occurrence of it that the network can identify


class MaskProposer(Protocol[EncodingT]):
    """A network that segments point clouds. Its encodings have (B, P, feature_width) `features`."""

    @property
    def feature_width(self) -> int:
        """The number of feature channels of each point."""
        ...

    def __call__(self, points: Tensor, normals: Tensor, /) -> EncodingT:
        """Encode (B, P, 3) points and unit normals in progressive order, centered, with a longest side of 1."""
        ...

    def decode_prompts(self, encoding: EncodingT, prompt_indices: Tensor, /) -> MaskProposals:
        """Return the masks at (A,) points of a batch of one cloud. Each prompt has K / A consecutive masks."""
        ...

    def propose_masks(self, encoding: EncodingT, /) -> MaskProposals:
        """Return masks from prompts all over a batch of one cloud."""
        ...

    def segment_points(self, encoding: EncodingT, max_segment_count: int, /) -> tuple[Tensor, Tensor]:
        """Partition each cloud into (B, P) labels from 0, largest segment first, with (B, P) confidence flags."""
        ...


def validate_single_cloud(features: Tensor) -> None:
    """Raise ValueError unless (B, P, C) `features` belong to exactly one cloud."""
    if len(features) != 1:
        raise ValueError(f"encoding must hold exactly 1 cloud, got {len(features)}")
