"""The example sampler and the losses of each training stage. Samplers are picklable, for the loader's workers."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from progrip_core.data.augmentation import apply_random_scaling, augment_cloud
from progrip_core.data.labeled_cloud import LabeledCloud, normalize_and_order_cloud, take_first_points
from progrip_core.models import decomposer
from progrip_core.models.segmenter.config import DEFAULT_SEGMENTER_CONFIG
from progrip_core.training import box_decomposition, objectives
from progrip_core.training.config import StageSchedule
from progrip_core.training.examples import TrainingExample, create_training_example
from progrip_core.training.trainer import TrainingTask

CloudSampler = Callable[[np.random.Generator], LabeledCloud]  # Returns the shuffled cloud of a whole shape.
ValidationCloudLoader = Callable[[], Sequence[LabeledCloud]]


@dataclass(frozen=True)
class TaskConfig:
    """The size and frequency of training examples."""

    anchored_point_count: int = DEFAULT_SEGMENTER_CONFIG.point_count
    global_point_count: int = decomposer.GLOBAL_ENCODER_POINT_COUNT  # For stage 0 and the paper's layout.
    oversampling_factor: int = 4  # Candidates per selected point, enough for an even subsample.
    program_loss_interval: int = 3  # The generator and the decoder converge faster than the encoder.


DEFAULT_TASK_CONFIG = TaskConfig()


def create_decomposition_task(
    sampler: CloudSampler, validation_clouds: Sequence[LabeledCloud], config: TaskConfig = DEFAULT_TASK_CONFIG
) -> TrainingTask:
    """Create the task of stage 0."""
    validation_examples = [_create_decomposition_example(cloud, config) for cloud in validation_clouds]
    return TrainingTask(
        partial(_sample_decomposition_example, sampler, config),
        box_decomposition.compute_decomposer_losses,
        box_decomposition.DECOMPOSITION_LOSS_WEIGHTS,
        lambda progress: validation_examples,
    )


def create_anchored_task(
    sampler: CloudSampler,
    load_validation_clouds: ValidationCloudLoader,
    schedule: StageSchedule,
    config: TaskConfig = DEFAULT_TASK_CONFIG,
) -> TrainingTask:
    """Create the task of stages 1 and 2 for the default layout."""
    return TrainingTask(
        partial(_sample_anchored_example, sampler, schedule, config),
        objectives.compute_anchored_losses,
        objectives.LOSS_WEIGHTS,
        partial(_create_validation_examples, load_validation_clouds, schedule, config.anchored_point_count),
        prefers_single_example_batches=True,
    )


def create_paper_task(
    sampler: CloudSampler,
    load_validation_clouds: ValidationCloudLoader,
    schedule: StageSchedule,
    config: TaskConfig = DEFAULT_TASK_CONFIG,
) -> TrainingTask:
    """Create the task of stages 1 and 2 for the paper's layout."""
    return TrainingTask(
        partial(_sample_paper_example, sampler, schedule, config),
        objectives.compute_paper_losses,
        objectives.LOSS_WEIGHTS,
        partial(_create_validation_examples, load_validation_clouds, schedule, config.global_point_count),
    )


def _subsample_cloud(cloud: LabeledCloud, config: TaskConfig) -> LabeledCloud:
    """Drop the occupancy samples and the points that the global encoder does not need."""
    return replace(cloud, occupancy_samples=None)[: config.oversampling_factor * config.global_point_count]


def _create_decomposition_example(cloud: LabeledCloud, config: TaskConfig) -> LabeledCloud:
    ordered = normalize_and_order_cloud(_subsample_cloud(cloud, config))
    return take_first_points(ordered, config.global_point_count)


def _sample_decomposition_example(
    sampler: CloudSampler, config: TaskConfig, rng: np.random.Generator, example_index: int, progress: float
) -> LabeledCloud:
    cloud = _subsample_cloud(sampler(rng), config)
    return _create_decomposition_example(apply_random_scaling(cloud, rng), config)


def _sample_anchored_example(
    sampler: CloudSampler,
    schedule: StageSchedule,
    config: TaskConfig,
    rng: np.random.Generator,
    example_index: int,
    progress: float,
) -> TrainingExample:
    stage = "segments" if example_index % config.program_loss_interval else schedule.get_stage(progress)
    return create_training_example(augment_cloud(sampler(rng), rng), stage, config.anchored_point_count)


def _sample_paper_example(
    sampler: CloudSampler,
    schedule: StageSchedule,
    config: TaskConfig,
    rng: np.random.Generator,
    example_index: int,
    progress: float,
) -> TrainingExample:
    stage = schedule.get_stage(progress)
    cloud = sampler(rng)
    if stage != "occupancy":
        cloud = _subsample_cloud(cloud, config)
    cloud = normalize_and_order_cloud(apply_random_scaling(cloud, rng))
    return create_training_example(cloud, stage, config.global_point_count)


def _create_validation_examples(
    load_clouds: ValidationCloudLoader, schedule: StageSchedule, point_count: int, progress: float
) -> list[TrainingExample]:
    stage = schedule.get_stage(progress)
    return [create_training_example(normalize_and_order_cloud(cloud), stage, point_count) for cloud in load_clouds()]
