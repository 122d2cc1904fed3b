"""The segmenter's size, and the sampling of its automatic prompts."""

import json
from dataclasses import asdict, dataclass

MAX_WIDTH = 1024  # These two bound the memory that a damaged header can request.
MAX_DEPTH = 24


@dataclass(frozen=True)
class SegmenterConfig:
    """The size of a segmenter. Every field except `point_count` determines the shapes of its weights."""

    point_count: int  # Points in a training sample. Inference accepts any number.
    widths: tuple[int, int, int]  # Channels at the fine, middle and coarse levels.
    local_depths: tuple[int, int]  # EdgeConv layers at the fine and middle levels, on each side of the U-Net.
    transformer_depth: int  # Attention blocks at the coarse level.
    embedding_width: int  # Channels of the instance embedding.
    query_width: int  # Channels of a mask query.

    def to_json(self) -> str:
        """Serialize the fields, for the header of a weights file."""
        return json.dumps(asdict(self))

    @classmethod
    def from_json(cls, text: str) -> "SegmenterConfig":
        """Invert `to_json`. Raise TypeError or ValueError if `text` does not describe a segmenter."""
        fields: dict = dict(json.loads(text))
        config = cls(**fields | {name: tuple(value) for name, value in fields.items() if isinstance(value, list)})
        widths = (*config.widths, config.embedding_width, config.query_width)
        depths = (*config.local_depths, config.transformer_depth)
        if not (0 < min(widths) <= max(widths) <= MAX_WIDTH and 0 <= min(depths) <= max(depths) <= MAX_DEPTH):
            raise ValueError(f"widths must be at most {MAX_WIDTH} and depths {MAX_DEPTH}, got {widths} and {depths}")
        return config


SEGMENTER_PRESETS = {
    "small": SegmenterConfig(
        point_count=4096,
        widths=(32, 64, 128),
        local_depths=(1, 2),
        transformer_depth=3,
        embedding_width=24,
        query_width=96,
    ),
    "base": SegmenterConfig(
        point_count=12_288,
        widths=(64, 128, 256),
        local_depths=(2, 3),
        transformer_depth=8,
        embedding_width=48,
        query_width=256,
    ),
}
DEFAULT_SEGMENTER_CONFIG = SEGMENTER_PRESETS["small"]


@dataclass(frozen=True)
class PromptingConfig:
    """Where automatic segmentation prompts the decoder."""

    initial_prompt_count: int = 192  # Leading points, which cover the surface evenly.
    extra_prompt_count: int = 96  # A second round, at the points that no confident mask covers.
    index_penalty: float = 0.1  # Per log of a point's index: early points are far apart, so prompts do not cluster.


DEFAULT_PROMPTING_CONFIG = PromptingConfig()
