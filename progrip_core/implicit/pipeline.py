"""From a shape, or the source parts found in it, to implicit parts and their meshes."""

from dataclasses import dataclass, field, replace

import numpy as np
import torch

from progrip_core.errors import ProgripError
from progrip_core.fused.part_selection import SelectionConfig, label_samples_by_instance
from progrip_core.fused.pipeline import FusedConfig, search_part_instances
from progrip_core.fused.predictions import PartInstances, SurfacePredictions, predict_surface
from progrip_core.fused.superpoints import Superpoints
from progrip_core.geometry.arrays import FloatArray
from progrip_core.geometry.labels import group_indices, label_connected_components
from progrip_core.geometry.mesh import Mesh
from progrip_core.geometry.point_cloud import PointCloudVolume, SurfaceSamples
from progrip_core.geometry.sampling import DEFAULT_SAMPLE_COUNT
from progrip_core.geometry.transforms import make_affine, transform_points
from progrip_core.geometry.winding import WindingVolume
from progrip_core.implicit.decomposition import DecompositionConfig, decompose_targets
from progrip_core.implicit.deviation import DeviationConfig, measure_instance_errors
from progrip_core.implicit.latent_fitting import LatentFittingConfig, fit_latents
from progrip_core.implicit.latents import quantize_latent
from progrip_core.implicit.meshing import MeshingConfig, mesh_parts
from progrip_core.implicit.point_input import PointInputConfig, UnorientedPointCloud
from progrip_core.implicit.target_field import TargetField, assign_interior_volume
from progrip_core.implicit.targets import (
    TargetConfig,
    build_targets_from_meshes,
    build_targets_from_samples,
    extract_surface_parts,
)
from progrip_core.models import weights
from progrip_core.models.boxes import OrientedBoxes
from progrip_core.models.generator import LATENT_POINT_COUNT, ProgramPrediction
from progrip_core.models.model import ProgripModel
from progrip_core.program import Part, Program, generate_part_names
from progrip_core.result import MeshedPart, ProgressCallback, Result, Source
from progrip_core.settings import Settings
from progrip_core.texturing.atlas import attach_texture_atlas
from progrip_core.texturing.correspondence import compute_source_correspondence, restrict_to_one_object

MESHING_PROGRESS = 0.6
APPEARANCE_PROGRESS = 0.85
EXISTENCE_THRESHOLD = 0.5


@dataclass(frozen=True)
class ImplicitConfig:
    """Thresholds of implicit reconstruction, with those of each of its stages."""

    max_part_count: int = 400  # Latents are fitted in one batch, which must fit in memory.
    min_remainder_samples: int = 20  # Smaller remainders are covered by the surrounding parts.
    point_input: PointInputConfig = field(default_factory=PointInputConfig)
    targets: TargetConfig = field(default_factory=TargetConfig)
    decomposition: DecompositionConfig | None = field(default_factory=DecompositionConfig)  # None keeps parts whole.
    fitting: LatentFittingConfig = field(default_factory=LatentFittingConfig)
    meshing: MeshingConfig = field(default_factory=MeshingConfig)
    deviation: DeviationConfig = field(default_factory=DeviationConfig)


DEFAULT_IMPLICIT_CONFIG = ImplicitConfig()


def build_implicit_result(
    source: Source,
    volume: WindingVolume | None,
    source_result: Result | None,
    settings: Settings,
    progress: ProgressCallback,
    config: ImplicitConfig = DEFAULT_IMPLICIT_CONFIG,
) -> Result:
    """Reconstruct `source` from implicit parts.

    Args:
        source: The input mesh or point cloud.
        volume: The solid that the mesh bounds; None for a point cloud.
        source_result: The parts found with source geometry; None if the network works alone.
        settings: The user's settings.
        progress: Receives each stage's name and the completed fraction.
        config: Reconstruction thresholds.

    Returns:
        Parts with latents, their meshes and, for a mesh, their correspondences to the source.

    Raises:
        ProgripError: If there are too many parts, or the shape has no volume.
    """
    model = weights.load_model(settings.weights, settings.device, allow_paper_layout=not settings.refine)
    if volume:
        source = replace(source, mesh=volume.mesh)
    progress("Fitting shapes", 0)
    if source_result is not None and volume is not None:
        parts = _convert_source_parts(volume, source_result, model, config)
    else:
        point_cloud = None
        if volume:
            predictions = predict_surface(source.mesh, model, volume.is_boundary_vertex)
        else:
            point_cloud = UnorientedPointCloud(source.mesh.vertices, config.point_input).densify_by_symmetry()
            predictions = SurfacePredictions(Superpoints(point_cloud.samples), model)
        if settings.refine:
            parts = search_implicit_parts(predictions, source.mesh.size, settings, point_cloud, config=config)
        else:
            parts = _predict_parts(predictions)

    progress("Meshing parts", MESHING_PROGRESS)
    tolerance = source_result.program.tolerance if source_result else 0
    program = Program(parts, tolerance=tolerance, decoder=weights.compute_decoder_fingerprint(model))
    meshes = mesh_parts(program, settings, config.meshing)
    nonempty = [(part, mesh) for part, mesh in zip(parts, meshes, strict=True) if len(mesh.corners)]
    if not nonempty:
        raise ProgripError("The shape encloses no volume that an implicit part could represent")

    progress("Carrying over the look", APPEARANCE_PROGRESS)
    parts = [part for part, _ in nonempty]
    meshes = [mesh for _, mesh in nonempty]
    parts = [replace(part, name=name) for part, name in zip(parts, generate_part_names(parts), strict=True)]
    if volume:
        meshed_parts = _attach_source_data(parts, meshes, source, volume, config.deviation)
        meshed_parts = attach_texture_atlas(source, volume.surface, meshed_parts, progress)
    else:
        meshed_parts = [MeshedPart(part, mesh, []) for part, mesh in zip(parts, meshes, strict=True)]
    program = replace(program, parts=[meshed_part.part for meshed_part in meshed_parts])
    return Result(program, meshed_parts, notes=source_result.notes if source_result else [])


def search_implicit_parts(
    predictions: SurfacePredictions,
    size: float,
    settings: Settings,
    point_cloud: UnorientedPointCloud | None = None,
    optimize_for_fit: bool = False,
    config: ImplicitConfig = DEFAULT_IMPLICIT_CONFIG,
) -> list[Part]:
    """Search for instances among the surface samples alone, and fit a latent to each part.

    Args:
        predictions: The network's output on the samples.
        size: The model's longest side, in model units.
        settings: The user's settings.
        point_cloud: If given, latents are fitted to its shrinkwrap instead of the samples.
        optimize_for_fit: Decompose only to ease latent fitting.
        config: Reconstruction thresholds.

    Returns:
        Parts with latents, in model units.
    """
    samples = predictions.superpoints.samples
    # A bonus for the number of instances would cut a post in two where its halves match the legs.
    selection = SelectionConfig(instance_bonus=0) if optimize_for_fit else SelectionConfig()
    sampled_parts = search_part_instances(predictions, size, settings, config=FusedConfig(selection=selection))
    if point_cloud:
        sampled_parts = [group for part in sampled_parts for group in point_cloud.split_inconsistent_instances(part)]
    remainders = _find_remainder_components(samples, sampled_parts, config)
    parts, targets = build_targets_from_samples(samples, sampled_parts + remainders, point_cloud, config.targets)
    if config.decomposition:
        parts, targets = decompose_targets(
            parts, targets, samples.size, None, predictions, optimize_for_fit, config.decomposition, config.targets
        )
    return _fit_parts(predictions.model, parts, targets, samples.size, config.fitting)


def convert_prediction_to_parts(
    prediction: ProgramPrediction, latents: torch.Tensor, to_model: FloatArray
) -> list[Part]:
    """Convert the generator's output to parts in model units by the (4, 4) `to_model`, omitting absent instances."""
    boxes = prediction.boxes
    existence = prediction.existence.sigmoid().cpu().numpy()
    model_size = np.linalg.norm(to_model[:3, 0])
    poses = to_model @ make_affine(boxes.axes.cpu().numpy() / model_size, boxes.centers.cpu().numpy())
    scales = boxes.scales.cpu().double().numpy() * model_size
    parts = []
    for candidates, latent in zip(group_indices(prediction.parts.cpu().numpy()), latents, strict=True):
        instances = candidates[existence[candidates] >= EXISTENCE_THRESHOLD]
        if len(instances):
            errors = np.full(len(instances), np.nan)
            part = Part.from_matrices("Part", scales[instances[0]], poses[instances], errors, quantize_latent(latent))
            parts.append(replace(part, existence=existence[instances].astype(float), sizes=np.sign(part.sizes)))
    return parts


def _convert_source_parts(
    volume: WindingVolume, source_result: Result, model: ProgripModel, config: ImplicitConfig
) -> list[Part]:
    parts, source_indices = extract_surface_parts(source_result.built, config.targets)
    if len(parts) > config.max_part_count:
        raise ProgripError(f"Implicit geometry takes at most {config.max_part_count} different parts, got {len(parts)}")
    if not parts:
        return []
    model_size = volume.mesh.size
    targets = build_targets_from_meshes(parts, volume, config.targets)
    if config.decomposition:
        predictions = _predict_exposed_surface(volume, targets[0].model_surface, model)
        # Merging across source parts would change the partition, and link surface that passed no link test.
        parts, targets = decompose_targets(
            parts, targets, model_size, source_indices, predictions, False, config.decomposition, config.targets
        )
    return _fit_parts(model, parts, targets, model_size, config.fitting)


def _predict_exposed_surface(
    volume: WindingVolume, surface: PointCloudVolume, model: ProgripModel
) -> SurfacePredictions:
    if len(surface.points) == DEFAULT_SAMPLE_COUNT:  # Nothing is occluded, so a cached prediction may apply.
        return predict_surface(volume.mesh, model, volume.is_boundary_vertex)
    return SurfacePredictions(Superpoints(SurfaceSamples(surface.points * volume.mesh.size, surface.normals)), model)


def _fit_parts(
    model: ProgripModel, parts: list[Part], targets: list[TargetField], model_size: float, config: LatentFittingConfig
) -> list[Part]:
    """Replace each part's geometry with a latent that the network initializes and `fit_latents` refines."""

    def stack_tensor(arrays: list[FloatArray]) -> torch.Tensor:
        return torch.tensor(np.array(arrays), dtype=torch.float32, device=model.device)

    def subsample_rows(rows: FloatArray) -> FloatArray:
        return np.resize(rows[:: 1 + len(rows) // (2 * LATENT_POINT_COUNT)], (LATENT_POINT_COUNT, 3))

    targets = assign_interior_volume(targets)
    points = stack_tensor([subsample_rows(target.part_surface.points) for target in targets])
    normals = stack_tensor([subsample_rows(target.part_surface.normals) for target in targets])
    scales = stack_tensor([target.scale for target in targets])
    boxes = OrientedBoxes(scales, torch.zeros_like(scales), stack_tensor([np.eye(3)] * len(targets)))
    initial_latents = list(model.anchored_generator.encode_latents(boxes, points, normals))
    latents = fit_latents(model.decoder, initial_latents, targets, config)
    return [
        replace(
            part,
            scale=target.scale * model_size,
            translations=transform_points(part.matrices, target.center[None] * model_size)[:, 0],
            latent=latent,
            mesh=None,
        )
        for part, target, latent in zip(parts, targets, latents, strict=True)
    ]


def _find_remainder_components(
    samples: SurfaceSamples, parts: list[PartInstances], config: ImplicitConfig
) -> list[PartInstances]:
    """Return a one-instance part for each connected component of the samples outside `parts`."""
    is_unassigned = label_samples_by_instance(samples, parts) == 0
    first, second = samples.cut_costs.nonzero()
    is_remainder_edge = is_unassigned[first] & is_unassigned[second]
    labels = label_connected_components(len(samples), first[is_remainder_edge], second[is_remainder_edge])
    regions = [region for region in group_indices(labels) if len(region) >= config.min_remainder_samples]
    return [PartInstances(np.eye(4)[None], [region]) for region in regions]


def _predict_parts(predictions: SurfacePredictions) -> list[Part]:
    """Return the network's parts without refinement."""
    labels, is_confident = predictions.segmentation
    points = predictions.points[is_confident]
    normals = predictions.normals[is_confident]
    latents = predictions.model.generator.predict_latents(predictions.prediction, points, normals, labels[is_confident])
    return convert_prediction_to_parts(predictions.prediction, latents, predictions.superpoints.samples.to_model)


def _attach_source_data(
    parts: list[Part], meshes: list[Mesh], source: Source, volume: WindingVolume, config: DeviationConfig
) -> list[MeshedPart]:
    """Add each instance's error and its correspondence to the source."""
    meshed_parts = []
    for part, mesh, errors in zip(parts, meshes, measure_instance_errors(parts, meshes, volume, config), strict=True):
        correspondences = []
        for pose in part.matrices:
            correspondence = compute_source_correspondence(source, volume.surface, mesh, pose)
            correspondences.append(restrict_to_one_object(source, correspondence, mesh, pose))
        meshed_parts.append(MeshedPart(replace(part, errors=errors), mesh, correspondences))
    return meshed_parts
