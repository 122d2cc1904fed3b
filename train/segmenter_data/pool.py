"""A pool of remeshed scenes. Remeshing takes longer than a training step, so each scene is used several times."""

import hashlib
import logging
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from safetensors.numpy import load, save

from progrip_core.files import write_atomically
from train.segmenter_data.fusion import DEFAULT_FUSION_CONFIG, FusionConfig, fuse_scene
from train.segmenter_data.library import LibraryModel
from train.segmenter_data.samples import SampleConfig, SegmenterSample
from train.segmenter_data.scenes import SceneSampler

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class PoolConfig:
    """The turnover of the pool."""

    examples_per_scene: int = 8  # Each use has another orientation, other noise and other prompts.
    window_size: int = 512  # Scenes that an example is drawn from; enough to spread the uses of each over many steps.
    max_attempt_count: int = 5  # A degenerate scene is replaced, but so many in a row indicate a bug.
    fusion: FusionConfig = DEFAULT_FUSION_CONFIG


DEFAULT_POOL_CONFIG = PoolConfig()


class ScenePool:
    """A sliding window over an endless sequence of scenes, cached on disk.

    A scene depends on its index alone, so a resumed run and every worker process get the same samples.
    """

    def __init__(
        self,
        models: Sequence[LibraryModel],
        sample_config: SampleConfig,
        cache_directory: Path,
        config: PoolConfig = DEFAULT_POOL_CONFIG,
    ) -> None:
        """Draw scenes from `models`. Pools with other models or configurations may share `cache_directory`."""
        self.sampler = SceneSampler(models)
        self.sample_config = sample_config
        self.config = config
        digest = hashlib.sha256(repr((sample_config, config.fusion)).encode())
        for model in models:
            digest.update(model.vertices.tobytes())
        self.directory = cache_directory / digest.hexdigest()[:16]

    def draw_scene_index(self, rng: np.random.Generator, example_index: int) -> int:
        """Draw a scene from the window of the example with this index."""
        return example_index // self.config.examples_per_scene + int(rng.integers(self.config.window_size))

    def load_samples(self, scene_index: int) -> list[SegmenterSample]:
        """Return the sample of a whole scene, and those of its crops. Creating one evicts one far behind it."""
        path = self.directory / f"{scene_index}.safetensors"
        if not path.exists():
            columns = zip(SegmenterSample._fields, zip(*self._create_samples(scene_index), strict=True), strict=True)
            arrays = {name: np.ascontiguousarray(np.stack(column)) for name, column in columns}
            write_atomically(path, save(arrays), parents=True)
            path.with_stem(str(scene_index - 2 * self.config.window_size)).unlink(missing_ok=True)
        arrays = load(path.read_bytes())
        return [SegmenterSample(*row) for row in zip(*(arrays[name] for name in SegmenterSample._fields), strict=True)]

    def _create_samples(self, scene_index: int) -> list[SegmenterSample]:
        for attempt in range(self.config.max_attempt_count):
            rng = np.random.default_rng([scene_index, attempt])
            try:
                return fuse_scene(self.sampler.sample_scene(rng), self.sample_config, rng, self.config.fusion)
            except ValueError as error:  # For example, smoothing eroded the whole surface.
                logger.warning("Replaced scene %d: %s", scene_index, error)
        raise RuntimeError(f"Scene {scene_index} failed in all {self.config.max_attempt_count} attempts")
