"""Learning without labels: stage 0's decomposition, and the matching loss against a reconstruction loss."""

import argparse
import tempfile
import time
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.collections import PolyCollection
from matplotlib.figure import Figure
from scipy.spatial.transform import Rotation
from torch import Tensor

from benchmarks.harness import print_table
from progrip_core.data.dataset import ShapeDataset, prepare_dataset
from progrip_core.data.labeled_cloud import LabeledCloud, normalize_and_order_cloud, stack_clouds
from progrip_core.metrics import compute_iou, compute_point_f_score
from progrip_core.models.boxes import OrientedBoxes
from progrip_core.models.decoder import create_grid_points
from progrip_core.models.decomposer import (
    GLOBAL_ENCODER_POINT_COUNT,
    BoxDecomposer,
    BoxDecomposition,
    compute_squared_face_distances,
)
from progrip_core.models.model import ProgripModel
from progrip_core.training import box_decomposition, tasks
from progrip_core.training.distributed import create_accelerator
from progrip_core.training.examples import TrainingExample
from progrip_core.training.pseudo_labels import PseudoLabeledCloudSampler, UnlabeledCloudSampler
from progrip_core.training.trainer import Trainer
from progrip_core.training.unsupervised import (
    PSEUDO_LABEL_DIRECTORY_NAME,
    UnsupervisedConfig,
    create_decomposition_trainer,
    create_program_trainer,
)

PAPER_CONFIG = UnsupervisedConfig(slots=(10, 6))
EMPTY_SAMPLER = UnlabeledCloudSampler(ShapeDataset([]))
VIEW_ROTATION = Rotation.from_euler("yx", [-35, 22], degrees=True).as_matrix()
BOX_FACES = np.array([[0, 1, 3, 2], [4, 6, 7, 5], [0, 4, 5, 1], [2, 3, 7, 6], [0, 2, 6, 4], [1, 5, 7, 3]])
PALETTE = np.vstack([colormaps["tab20"](np.arange(20))[start::2, :3] for start in (0, 1)])
# A box's corners and face centers
BOX_KEYPOINTS = torch.cat([create_grid_points(2, 1, torch.device("cpu")), torch.eye(3), -torch.eye(3)])
COLUMNS = ["IoU", "F-score at 0.02", "Boxes", "Parts", "Most instances"]
DISTANCE_SOFTENING = 0.02  # bounds the assignment logits of points on a box face
F_SCORE_THRESHOLD = 0.02  # as a fraction of the longest side
SURFACE_SAMPLE_COUNT = 20_000
MIN_EXTERIOR_RADIUS = 0.999  # in box coordinates; a sample with a smaller maximum norm is inside another box
PredictedBoxes = tuple[OrientedBoxes, Tensor]  # the boxes that exist, and the part of each


def prepare_dataset_from_paths(paths: Sequence[Path]) -> ShapeDataset:
    """Prepare a dataset from individual mesh files."""
    with tempfile.TemporaryDirectory() as directory:
        for path in paths:
            Path(directory, path.name).symlink_to(path.resolve())
        return prepare_dataset(Path(directory), job_count=1)


def load_normalized_clouds(shapes: ShapeDataset) -> list[LabeledCloud]:
    """Return one seeded, normalized cloud for each shape."""
    torch.manual_seed(0)
    return [normalize_and_order_cloud(cloud) for cloud in UnlabeledCloudSampler(shapes).load_all_clouds()]


def train_for_seconds(trainer: Trainer, seconds: float) -> Trainer:
    """Train for a budget of CPU time, and return the trainer."""
    trainer.train(seconds, clock=time.process_time)
    return trainer


@torch.no_grad()
def predict_decomposition_boxes(decomposer: BoxDecomposer, cloud: LabeledCloud) -> PredictedBoxes:
    """Return stage 0's boxes that have enough points, each as its own part."""
    predictions = decomposer(
        cloud.points[None, :GLOBAL_ENCODER_POINT_COUNT],
        cloud.normals[None, :GLOBAL_ENCODER_POINT_COUNT],
        iteration_count=2,
    )
    min_point_fraction = box_decomposition.DecompositionLossConfig.min_box_point_fraction
    selection = (predictions.assignments[0].mean(1) > min_point_fraction).nonzero()[:, 0]
    return predictions.boxes[0][selection], selection


@torch.no_grad()
def predict_program_boxes(model: ProgripModel, cloud: LabeledCloud) -> PredictedBoxes:
    """Return the generator's boxes with a nonnegative existence logit, or else its most probable box."""
    sets = model.set_generator.predict_sets(
        cloud.points[None, :GLOBAL_ENCODER_POINT_COUNT], cloud.normals[None, :GLOBAL_ENCODER_POINT_COUNT]
    )
    selection = sets.existence[0] >= sets.existence.max().clamp_max(0)
    return sets.boxes[0][selection], model.set_generator.parts[selection]


def project_to_box_surfaces(boxes: OrientedBoxes, local_points: Tensor) -> Tensor:
    """Return the (..., K, Q, 3) points on the surfaces of K boxes in (Q, 3) local directions."""
    local_points = local_points / local_points.abs().amax(1, keepdim=True)
    return boxes.centers[..., None, :] + (local_points * boxes.scales[..., None, :]) @ boxes.axes.mT


def compute_reconstruction_losses(model: ProgripModel, examples: list[TrainingExample]) -> dict[str, Tensor]:
    """Apply stage 0's losses to the program's boxes, plus a box-to-point term that keeps them near the cloud."""
    points, normals = stack_clouds([example.cloud for example in examples])
    sets = model.set_generator.predict_sets(points, normals)
    with torch.no_grad():
        squared_distances = compute_squared_face_distances(sets.boxes, points, normals)
    assignments = (sets.existence[..., None] - 2 * (squared_distances + DISTANCE_SOFTENING**2).log()).softmax(1)
    losses = box_decomposition.compute_decomposition_losses(
        BoxDecomposition(sets.boxes, sets.existence, assignments), points, normals
    )
    keypoints = project_to_box_surfaces(sets.boxes, BOX_KEYPOINTS).flatten(1, 2)
    nearest_points = points.gather(1, torch.cdist(keypoints.detach(), points).argmin(2)[..., None].expand(-1, -1, 3))
    keypoint_errors = (keypoints - nearest_points).square().sum(-1).unflatten(1, (-1, len(BOX_KEYPOINTS))).mean(-1)
    return losses | {"reconstruction": losses["reconstruction"] + (assignments.mean(2) * keypoint_errors).sum(1)}


def score_boxes(clouds: list[LabeledCloud], predictions: list[PredictedBoxes]) -> list[float]:
    """Return the means of COLUMNS for the union of each shape's boxes."""
    rows = []
    for cloud, (boxes, parts) in zip(clouds, predictions, strict=True):
        assert cloud.occupancy_samples is not None
        is_inside = (boxes.to_local(cloud.occupancy_samples[:, :3]).abs().amax(-1) < 1).any(0)
        areas = boxes.scales.prod(1, keepdim=True) / boxes.scales
        box, axis = np.divmod(torch.multinomial(areas.flatten(), SURFACE_SAMPLE_COUNT, replacement=True).numpy(), 3)
        local_points = 2 * torch.rand(len(box), 3) - 1
        local_points[range(len(box)), axis] = local_points[range(len(box)), axis].sign()
        surface_points = boxes.centers[box] + (boxes.axes[box] @ (local_points * boxes.scales[box])[..., None])[..., 0]
        surface_points = surface_points[boxes.to_local(surface_points).abs().amax(-1).amin(0) > MIN_EXTERIOR_RADIUS]
        f_score = compute_point_f_score(surface_points.numpy(), cloud.points.numpy(), F_SCORE_THRESHOLD)
        counts = len(parts), len(parts.unique()), int(parts.bincount().max())
        rows.append([compute_iou(is_inside.numpy(), cloud.occupancy_samples[:, 3].numpy() > 0), f_score, *counts])
    return np.mean(rows, 0).tolist()


def draw_shape(axes: Axes, shape: LabeledCloud | PredictedBoxes) -> None:
    """Draw points or boxes, colored by part label."""
    if isinstance(shape, LabeledCloud):
        positions = shape.points.numpy() @ VIEW_ROTATION.T
        shading = np.abs(shape.normals.numpy() @ VIEW_ROTATION[2])
        colors = PALETTE[shape.part_labels.numpy() % 20] * (0.65 + 0.35 * shading[:, None])
        order = positions[:, 2].argsort()
        axes.scatter(positions[order, 0], positions[order, 1], s=2.5, c=colors[order].clip(0, 1), linewidths=0)
    else:
        boxes, parts = shape
        faces = (boxes.compute_corners().numpy() @ VIEW_ROTATION.T)[:, BOX_FACES].reshape(-1, 4, 3)
        colors = PALETTE[parts.numpy().repeat(6) % 20]
        order = faces[..., 2].mean(1).argsort()
        axes.add_collection(PolyCollection(list(faces[order, :, :2]), fc=colors[order], ec="k", lw=0.3, alpha=0.75))
    axes.set(xlim=(-0.68, 0.68), ylim=(-0.68, 0.68), aspect=1, xticks=[], yticks=[], frame_on=False)


def save_figure(rows: dict[str, Sequence[LabeledCloud | PredictedBoxes]], path: Path) -> None:
    """Save a grid with one labeled row for each entry of `rows`."""
    column_count = min(9, *map(len, rows.values()))
    figure = Figure((1.45 * column_count, 1.45 * len(rows)), layout="constrained")
    axes_grid = figure.subplots(len(rows), column_count, squeeze=False)
    for row_axes, (label, row) in zip(axes_grid, rows.items(), strict=True):
        row_axes[0].set_ylabel(label)
        for axes, shape in zip(row_axes, row, strict=False):
            draw_shape(axes, shape)
    figure.savefig(path, dpi=90)


def benchmark_decomposition(
    cases_directory: Path, seconds: float, checkpoint_directory: Path, output_directory: Path
) -> None:
    """Compare stage 0 before and after training."""
    categories = ("chair", "table", "airplane")
    training_set = prepare_dataset_from_paths(
        [path for category in categories for path in sorted(cases_directory.glob(f"train/{category}/*.obj"))[:33]]
    )
    test_set = prepare_dataset_from_paths(
        [path for category in categories for path in sorted(cases_directory.glob(f"fused/{category}-*.obj"))[:3]]
    )
    trainer = create_decomposition_trainer(
        UnlabeledCloudSampler(training_set),
        EMPTY_SAMPLER,
        checkpoint_directory,
        PAPER_CONFIG,
        create_accelerator("cpu"),
    )
    clouds = load_normalized_clouds(test_set)
    assert isinstance(trainer.model, BoxDecomposer)
    untrained = BoxDecomposer()
    before = [predict_decomposition_boxes(untrained, cloud) for cloud in clouds]
    train_for_seconds(trainer, seconds)
    after = [predict_decomposition_boxes(trainer.model, cloud) for cloud in clouds]
    table = [
        ["Untrained", *score_boxes(clouds, before)[:3]],
        [f"{trainer.state.shapes:,} draws", *score_boxes(clouds, after)[:3]],
    ]
    print_table(["Stage 0", *COLUMNS[:3]], table)
    labeled_clouds = PseudoLabeledCloudSampler(
        test_set, trainer.model, checkpoint_directory / PSEUDO_LABEL_DIRECTORY_NAME
    ).load_all_clouds()
    save_figure(
        {"Untrained": before, "Trained": after, "Pseudo-labels": labeled_clouds},
        output_directory / "decomposition.png",
    )


def benchmark_matching(
    cases_directory: Path, seconds: float, checkpoint_directory: Path, output_directory: Path
) -> None:
    """Compare the matching loss with the reconstruction loss at equal CPU time."""
    training_set, test_set = (
        prepare_dataset_from_paths(sorted(cases_directory.glob(pattern)))
        for pattern in ("train/chair/*.obj", "fused/chair-*.obj")
    )
    accelerator = create_accelerator("cpu")
    boxes_only = tasks.StageSchedule(0, np.inf)
    decomposition_trainer = train_for_seconds(
        create_decomposition_trainer(
            UnlabeledCloudSampler(training_set), EMPTY_SAMPLER, checkpoint_directory, PAPER_CONFIG, accelerator
        ),
        PAPER_CONFIG.decomposition_fraction * seconds,
    )
    assert isinstance(decomposition_trainer.model, BoxDecomposer)
    matching_task = tasks.create_paper_task(
        PseudoLabeledCloudSampler(
            training_set, decomposition_trainer.model, checkpoint_directory / PSEUDO_LABEL_DIRECTORY_NAME
        ),
        list,
        boxes_only,
    )
    unlabeled_task = tasks.create_paper_task(
        UnlabeledCloudSampler(training_set), list, tasks.StageSchedule(np.inf, np.inf)
    )
    reconstruction_task = replace(
        unlabeled_task,
        compute_losses=compute_reconstruction_losses,
        loss_weights=box_decomposition.DECOMPOSITION_LOSS_WEIGHTS,
    )

    clouds = {"Training": load_normalized_clouds(training_set), "Unseen": load_normalized_clouds(test_set)}
    table = []
    rows: dict[str, Sequence[LabeledCloud | PredictedBoxes]] = {"Shape": [*clouds["Training"][:4], *clouds["Unseen"]]}
    for name, task, time_fraction in (
        ("Reconstruction", reconstruction_task, 1),
        ("Matching", matching_task, 1 - PAPER_CONFIG.decomposition_fraction),
    ):
        torch.manual_seed(0)
        schedule = create_program_trainer(
            EMPTY_SAMPLER, EMPTY_SAMPLER, checkpoint_directory, PAPER_CONFIG, accelerator
        ).config
        model = ProgripModel(PAPER_CONFIG.slots)
        trainer = train_for_seconds(
            Trainer(model, task, schedule, checkpoint_directory / f"{name}.safetensors", accelerator),
            time_fraction * seconds,
        )
        predictions = {
            split: [predict_program_boxes(model, cloud) for cloud in split_clouds]
            for split, split_clouds in clouds.items()
        }
        table += [
            [name, trainer.state.shapes, split, *score_boxes(clouds[split], predictions[split])] for split in clouds
        ]
        rows[name] = [*predictions["Training"][:4], *predictions["Unseen"]]
    print_table(["Loss", "Draws", "Chairs", *COLUMNS], table)
    save_figure(rows, output_directory / "matching.png")


def main() -> None:
    """Run the benchmark and print its table."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("figure", choices=["decomposition", "matching"])
    parser.add_argument(
        "--cases", type=Path, default=Path("out/cases"), help="with train and fused; default: out/cases"
    )
    parser.add_argument("--seconds", type=float, default=120, help="of CPU time, for each training run")
    parser.add_argument("--out", type=Path, default=Path("out"), help="the directory for the figure; default: out")
    parser.add_argument("--keep", type=Path, help="a directory for the checkpoints, to resume or to score again")
    arguments = parser.parse_args()
    torch.manual_seed(0)
    arguments.out.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory() as scratch_directory:
        run_benchmark = benchmark_decomposition if arguments.figure == "decomposition" else benchmark_matching
        run_benchmark(arguments.cases, arguments.seconds, arguments.keep or Path(scratch_directory), arguments.out)


if __name__ == "__main__":
    main()
