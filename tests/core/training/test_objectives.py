import numpy as np
import pytest
import torch

from progrip_core.data.augmentation import augment_cloud
from progrip_core.data.labeled_cloud import normalize_and_order_cloud
from progrip_core.models.model import ProgripModel
from progrip_core.models.segmenter.config import DEFAULT_SEGMENTER_CONFIG, SegmenterConfig
from progrip_core.training.config import StageSchedule
from progrip_core.training.distributed import create_accelerator
from progrip_core.training.examples import OccupancySamplingConfig, create_training_example
from progrip_core.training.objectives import LOSS_WEIGHTS, PROGRAM_LOSS_WEIGHTS, compute_anchored_losses
from progrip_core.training.pairwise_losses import PAIRWISE_LOSS_WEIGHTS
from progrip_core.training.segmenter_losses import SEGMENTER_LOSS_WEIGHTS
from progrip_core.training.trainer import Trainer, TrainerConfig, TrainingTask
from tests.fixtures.training_shapes import sample_table_cloud

pytestmark = pytest.mark.slow


def test_anchored_losses_one_shape_is_overfitted_from_random_weights(tmp_path):
    torch.manual_seed(0)
    cloud = normalize_and_order_cloud(sample_table_cloud())
    schedule = StageSchedule(0.5, 0.55)
    sampling = OccupancySamplingConfig(samples_per_group=200)
    examples = {
        stage: create_training_example(cloud, stage, 400, sampling) for stage in ("segments", "matching", "occupancy")
    }
    task = TrainingTask(
        lambda rng, index, progress: examples[schedule.get_stage(progress)],
        compute_anchored_losses,
        LOSS_WEIGHTS,
        lambda progress: [],
    )
    model = ProgripModel(segmenter_config=SegmenterConfig(400, (16, 32, 32), (1, 1), 1, 8, 32))
    config = TrainerConfig(70, batch_size=1, peak_learning_rate=6e-3)
    trainer = Trainer(model, task, config, tmp_path / "checkpoint", create_accelerator("cpu"))
    trainer.train()
    rows = trainer.state.curves
    assert rows[0]["mask"] > 0.6  # The Dice loss has weight 2 in it.
    assert rows[-1]["mask"] < 0.1
    assert rows[-1]["matching"] < 0.3  # A box that misses its instance costs more than 1.
    occupancy = [row["occupancy"] for row in rows if "occupancy" in row]
    assert min(occupancy) < 0.9 * occupancy[0]


@pytest.mark.parametrize(
    ("segmenter_config", "encoder_losses"),
    [(DEFAULT_SEGMENTER_CONFIG, SEGMENTER_LOSS_WEIGHTS), (None, PAIRWISE_LOSS_WEIGHTS)],
)
def test_anchored_losses_other_default_device_computes_on_input_device(segmenter_config, encoder_losses):
    """A tensor that is created on the default device, "meta", has no data and fails where it is used."""
    cloud = sample_table_cloud()
    model = ProgripModel(segmenter_config=segmenter_config)
    rng = np.random.default_rng(0)
    with torch.device("meta"):
        examples = [create_training_example(augment_cloud(cloud, rng), "occupancy", 400) for _ in range(2)]
        losses = compute_anchored_losses(model, examples)
    assert losses.keys() == encoder_losses.keys() | PROGRAM_LOSS_WEIGHTS.keys()
    assert all(loss.shape == (2,) and loss.isfinite().all() for loss in losses.values())
