"""The whole network."""

from typing import Any, Protocol

import torch
from torch import Tensor, nn

from progrip_core.models.decoder import OccupancyDecoder
from progrip_core.models.encoder import PointEncoder
from progrip_core.models.generator import AnchoredGenerator, ProgramPrediction
from progrip_core.models.mask_proposals import MaskProposer
from progrip_core.models.segmenter.config import DEFAULT_SEGMENTER_CONFIG, SegmenterConfig
from progrip_core.models.segmenter.network import Segmenter
from progrip_core.models.set_generator import SetGenerator, SingleSegmentEncoder


class ProgramGenerator(Protocol):
    """A network that predicts the program of a segmented cloud."""

    def __call__(self, points: Tensor, normals: Tensor, features: Tensor, labels: Tensor, /) -> ProgramPrediction:
        """Predict from (P, 3) points and normals, the encoder's (P, C) features and (P,) segments."""
        ...

    def predict_latents(
        self, prediction: ProgramPrediction, points: Tensor, normals: Tensor, labels: Tensor, /
    ) -> Tensor:
        """Return the (N, LATENT_CHANNELS, n, n, n) latents of the parts of `prediction`."""
        ...


class ProgripModel(nn.Module):
    """The point encoder, the program generator and the occupancy decoder."""

    encoder: MaskProposer[Any]
    generator: ProgramGenerator

    def __init__(
        self, slots: tuple[int, int] | None = None, segmenter_config: SegmenterConfig | None = DEFAULT_SEGMENTER_CONFIG
    ) -> None:
        """Create an untrained network.

        Args:
            slots: If given, selects the paper's layout of that many parts by poses, which has no segmenter.
            segmenter_config: The segmenter's size. None selects the encoder of weights versions 1 and 2.
        """
        super().__init__()
        self.slots = slots
        if slots:
            self.encoder = SingleSegmentEncoder()
            self.generator = SetGenerator(*slots)
        elif segmenter_config:
            self.encoder = Segmenter(segmenter_config)
            self.generator = AnchoredGenerator()
        else:
            self.encoder = PointEncoder()
            self.generator = AnchoredGenerator(PointEncoder.feature_width)
        self.decoder = OccupancyDecoder()

    @property
    def anchored_generator(self) -> AnchoredGenerator:
        """The generator, in any layout but the paper's."""
        assert isinstance(self.generator, AnchoredGenerator)
        return self.generator

    @property
    def set_generator(self) -> SetGenerator:
        """The generator, in the paper's layout."""
        assert isinstance(self.generator, SetGenerator)
        return self.generator

    @property
    def device(self) -> torch.device:
        """The device of the parameters."""
        return next(self.parameters()).device
