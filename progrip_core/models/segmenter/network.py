"""The whole segmenter, and automatic segmentation by prompting it all over a surface."""

import torch
from torch import Tensor, nn

from progrip_core.models.mask_nms import partition_clouds
from progrip_core.models.mask_proposals import MaskProposals, validate_single_cloud
from progrip_core.models.segmenter.config import DEFAULT_PROMPTING_CONFIG, PromptingConfig, SegmenterConfig
from progrip_core.models.segmenter.decoder import MaskDecoder, MaskScore
from progrip_core.models.segmenter.encoder import SegmenterEncoder, SegmenterEncoding


class Segmenter(nn.Module):
    """A point-prompted part segmenter. It implements `MaskProposer`."""

    def __init__(self, config: SegmenterConfig) -> None:
        """Create an untrained network of the size `config`."""
        super().__init__()
        self.config = config
        self.encoder = SegmenterEncoder(config)
        self.decoder = MaskDecoder(config)

    @property
    def feature_width(self) -> int:
        """The number of feature channels of each point."""
        return self.config.widths[0]

    def forward(self, points: Tensor, normals: Tensor) -> SegmenterEncoding:
        """Encode (B, P, 3) points and unit normals in progressive order, centered, with a longest side of 1."""
        return self.encoder(points, normals)

    @torch.no_grad()
    def decode_prompts(self, encoding: SegmenterEncoding, prompt_indices: Tensor) -> MaskProposals:
        """Return three consecutive masks, trained to run from small to large, for each of (A,) points of one cloud."""
        return _build_proposals(encoding, *self._decode_single_cloud(encoding, prompt_indices))

    @torch.no_grad()
    def propose_masks(
        self, encoding: SegmenterEncoding, config: PromptingConfig = DEFAULT_PROMPTING_CONFIG
    ) -> MaskProposals:
        """Prompt a batch of one cloud at its leading points, then at the points that no confident mask covers."""
        point_count = encoding.points.shape[1]
        point_indices = torch.arange(point_count, device=encoding.points.device)
        outputs = self._decode_single_cloud(encoding, point_indices[: config.initial_prompt_count])

        extra_count = min(config.extra_prompt_count, point_count - config.initial_prompt_count)
        if extra_count > 0:
            logits, scores, _ = outputs
            coverage = torch.where(logits > 0, scores[:, MaskScore.INSTANCE_IOU, None], 0).amax(0)
            costs = coverage + config.index_penalty * point_indices.float().log1p()
            costs = costs.masked_fill(point_indices < config.initial_prompt_count, torch.inf)
            extra_outputs = self._decode_single_cloud(encoding, costs.topk(extra_count, largest=False).indices)
            outputs = [torch.cat(pair) for pair in zip(outputs, extra_outputs, strict=True)]
        return _build_proposals(encoding, *outputs)

    def segment_points(
        self, encoding: SegmenterEncoding, max_segment_count: int, config: PromptingConfig = DEFAULT_PROMPTING_CONFIG
    ) -> tuple[Tensor, Tensor]:
        """Partition each cloud into (B, P) labels from 0, with (B, P) confidence flags."""
        proposal_sets = [
            self.propose_masks(encoding.slice_batch(index, index + 1), config) for index in range(len(encoding.points))
        ]
        return partition_clouds(proposal_sets, max_segment_count)[:2]

    def _decode_single_cloud(self, encoding: SegmenterEncoding, prompt_indices: Tensor) -> list[Tensor]:
        """Return (K, P) logits, (K, len(MaskScore)) probabilities and (K, M) group logits."""
        validate_single_cloud(encoding.features)
        prediction = self.decoder(encoding, prompt_indices[None])
        return [prediction.stage_logits[-1][0], prediction.score_logits[0].sigmoid(), prediction.group_logits[0]]


def _build_proposals(
    encoding: SegmenterEncoding, logits: Tensor, scores: Tensor, group_logits: Tensor
) -> MaskProposals:
    return MaskProposals(
        logits=logits,
        instance_scores=(scores[:, MaskScore.INSTANCE_IOU] + scores[:, MaskScore.INSTANCE_MATCH]) / 2,
        union_scores=scores[:, MaskScore.UNION_IOU],
        repeat_scores=scores[:, MaskScore.REPEATED],
        group_logits=group_logits.gather(1, encoding.context_indices.expand(len(logits), -1)),
    )
