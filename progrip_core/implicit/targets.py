"""Construction of target fields, from source parts or from the network's segments."""

from dataclasses import dataclass, field, replace

import numpy as np
import torch

from progrip_core.fused.predictions import PartInstances
from progrip_core.geometry.arrays import BoolArray, FloatArray, IntArray, normalize_vectors
from progrip_core.geometry.boxes import align_axes_to_world
from progrip_core.geometry.labels import group_indices, relabel_consecutive
from progrip_core.geometry.mesh import Mesh
from progrip_core.geometry.point_cloud import PointCloudVolume, SurfaceSamples
from progrip_core.geometry.sampling import DEFAULT_SAMPLE_COUNT, sample_surface
from progrip_core.geometry.topology import label_face_components, weld_vertices
from progrip_core.geometry.transforms import make_affine, transform_points
from progrip_core.geometry.winding import WindingVolume
from progrip_core.implicit.point_input import UnorientedPointCloud
from progrip_core.implicit.target_field import ContainmentTest, TargetField, TargetFieldConfig
from progrip_core.models.boxes import MIN_HALF_EXTENT, fit_oriented_boxes
from progrip_core.program import REMAINDER_NAME, Part, make_canonical_part
from progrip_core.result import MeshedPart

SCALE_EPSILON = 1e-6  # Axis scales that differ by less are uniform.
WELD_EPSILON = 1e-6  # Of the mesh size.


@dataclass(frozen=True)
class TargetConfig:
    """Thresholds of target construction. Lengths are fractions of the model size."""

    sample_density: float = 40_000  # Per squared model size; a spacing of 0.005...
    sample_count_range: tuple[int, int] = (1500, 40_000)  # ...but enough for a small part, and bounded in cost.
    max_box_sample_count: int = 2000  # Enough to orient a box.
    max_remainder_components: int = 40  # Further components share one part.
    normal_offset: float = 2e-4  # From a face, to test one side of it for containment.
    probe_count: int = 200  # Enough to tell whether all points need that test.
    min_exposed_fraction: float = 0.98  # Below this, components interpenetrate.
    max_back_exposure_ratio: float = 0.1  # A surface with more exposed backs is inverted or encloses nothing.
    sheet_thickness: float = 0.004  # Given to surfaces that enclose nothing.
    exact_error: float = 1e-4  # Instances with smaller errors are duplicates.
    pooled_instance_count: int = 3  # Inexact instances whose surfaces are averaged.
    max_pooling_distance: float = 0.004  # A more distant surface belongs to another part.
    target_field: TargetFieldConfig = field(default_factory=TargetFieldConfig)


DEFAULT_TARGET_CONFIG = TargetConfig()


def extract_surface_parts(meshed_parts: list[MeshedPart], config: TargetConfig) -> tuple[list[Part], IntArray]:
    """Remove the caps of each part, and split each remainder into components, which a latent represents best.

    A target field extends its part into the neighbors, so it needs only the faces of the source.

    Returns:
        P parts with meshes, and the (P,) index in `meshed_parts` from which each one derives.
    """
    parts = []
    source_indices = []
    for index, meshed_part in enumerate(meshed_parts):
        part = meshed_part.part
        mesh = meshed_part.mesh
        if part.name.startswith(REMAINDER_NAME):
            face_groups = _group_faces_by_component(mesh, config.max_remainder_components)
        else:
            face_groups = [np.arange(len(mesh.face_sizes))]
        surface_face_count = len(mesh.face_sizes) - meshed_part.cap_face_count
        for faces in face_groups:
            surface = mesh.select_faces(faces[faces < surface_face_count])
            if surface.triangle_areas.any():
                parts.append(_replace_mesh(part, surface))
                source_indices.append(index)
    return parts, np.array(source_indices, np.int64)


def build_targets_from_meshes(
    parts: list[Part], volume: WindingVolume, config: TargetConfig = DEFAULT_TARGET_CONFIG
) -> list[TargetField]:
    """Build a target for each of `parts`, whose meshes were cut from the surface of `volume`."""
    model_size = volume.mesh.size
    model_surface = _sample_exposed_surface(volume, config)
    rng = np.random.default_rng(0)

    def contains(points: FloatArray) -> BoolArray:
        return volume.contains_by_ray_casting(model_size * points)

    targets = []
    for part in parts:
        points, normals = _sample_part_surface(part, volume, config)
        _pool_instances(points, part, volume, rng, config)
        scale = np.maximum(np.maximum(np.abs(points).max(0), part.scale) / model_size, MIN_HALF_EXTENT / 2)
        poses = make_affine(part.matrices[:, :3, :3], part.matrices[:, :3, 3] / model_size)
        part_surface = PointCloudVolume(points / model_size, normals)
        targets.append(TargetField(scale, part_surface, model_surface, poses, contains, config=config.target_field))
    return targets


def build_targets_from_samples(
    samples: SurfaceSamples,
    sampled_parts: list[PartInstances],
    point_cloud: UnorientedPointCloud | None,
    config: TargetConfig,
) -> tuple[list[Part], list[TargetField]]:
    """Build parts and targets from regions of `samples`, or from the matching regions of a cloud's shrinkwrap."""
    surface = point_cloud.wrap_points if point_cloud else PointCloudVolume(samples.points, samples.normals)
    contains = point_cloud.winding_volume.contains if point_cloud else surface.contains
    if point_cloud:
        nearest = samples.find_nearest(surface.points, surface.normals)
        sampled_parts = [
            replace(instances, regions=[np.isin(nearest, region) for region in instances.regions])
            for instances in sampled_parts
        ]
    parts = []
    targets = []
    for instances in sampled_parts:
        pairs = list(zip(np.linalg.inv(instances.poses), instances.regions, strict=True))
        points = np.concatenate([transform_points(inverse, surface.points[region]) for inverse, region in pairs])
        normals = np.concatenate([surface.normals[region] @ inverse[:3, :3].T for inverse, region in pairs])
        if len(points):
            part, target = build_target_from_points(
                points, normals, instances.poses, samples.to_model, surface, contains, config
            )
            parts.append(part)
            targets.append(target)
    return parts, targets


def build_target_from_points(
    points: FloatArray,
    normals: FloatArray,
    poses: FloatArray,
    to_model: FloatArray,
    model_surface: PointCloudVolume,
    contains: ContainmentTest,
    config: TargetConfig,
) -> tuple[Part, TargetField]:
    """Build a part and its target in the frame of a tight box.

    Args:
        points: (N, 3) samples of the first instance, in normalized model space.
        normals: (N, 3) their outward normals.
        poses: (M, 4, 4) from the first instance to each instance.
        to_model: (4, 4) from normalized model space to model units.
        model_surface: Samples of the whole model, normalized.
        contains: Tests whether normalized points are inside the model.
        config: Target thresholds.

    Returns:
        The part, in model units and without geometry, and its target.
    """
    model_size = np.linalg.norm(to_model[:3, 0])
    box_samples = torch.tensor(points[:: 1 + len(points) // config.max_box_sample_count])
    boxes = fit_oriented_boxes(box_samples, torch.zeros(len(box_samples), dtype=torch.long), 1)
    axes = align_axes_to_world(boxes.axes[0].numpy(), to_model @ poses)
    local_points = points @ axes
    lower = local_points.min(0)
    upper = local_points.max(0)
    poses = poses @ make_affine(axes, axes @ (lower + upper) / 2)
    scale = np.maximum((upper - lower) / 2, MIN_HALF_EXTENT)
    part_surface = PointCloudVolume(local_points - (lower + upper) / 2, normals @ axes)
    matrices = to_model @ poses @ np.diag([1 / model_size] * 3 + [1])
    part = Part.from_matrices("Part", scale * model_size, matrices, np.full(len(poses), np.nan))
    return part, TargetField(scale, part_surface, model_surface, poses, contains, config=config.target_field)


def _group_faces_by_component(mesh: Mesh, max_count: int) -> list[IntArray]:
    """Return the faces of each of the `max_count` largest connected components, then all other faces."""
    labels = relabel_consecutive(label_face_components(_weld_mesh(mesh), np.zeros_like(mesh.face_sizes)))
    areas = np.bincount(labels[mesh.triangle_faces], mesh.triangle_areas)
    ranks = np.minimum(np.argsort(np.argsort(-areas, kind="stable")), max_count)
    return group_indices(ranks[labels])


def has_anisotropic_instances(part: Part) -> bool:
    """Return whether an instance has unequal axis scales, so that new axes for the part would shear it."""
    return bool(np.ptp(np.abs(part.sizes), axis=1).max() > SCALE_EPSILON)


def _replace_mesh(part: Part, mesh: Mesh) -> Part:
    """Return a part with the instances of `part`, in the frame of the box around `mesh`."""
    axes = np.eye(3) if has_anisotropic_instances(part) else None
    return make_canonical_part("Part", mesh, part.matrices, part.errors, axes)


def _weld_mesh(mesh: Mesh) -> Mesh:
    return weld_vertices(mesh, np.zeros_like(mesh.face_sizes), WELD_EPSILON * mesh.size)


def _sample_exposed_surface(volume: WindingVolume, config: TargetConfig) -> PointCloudVolume:
    """Sample the boundary of the union of the model's components, normalized by the model size."""
    points, triangles = sample_surface(volume.mesh, DEFAULT_SAMPLE_COUNT)
    normals = normalize_vectors(volume.mesh.triangle_area_vectors[triangles])
    probes = slice(config.probe_count)
    if 0 < _is_exposed(volume, np.eye(4), points[probes], normals[probes], config).mean() < config.min_exposed_fraction:
        is_exposed = _is_exposed(volume, np.eye(4), points, normals, config)
        points = points[is_exposed]
        normals = normals[is_exposed]
    return PointCloudVolume(points / volume.mesh.size, normals)


def _sample_part_surface(part: Part, volume: WindingVolume, config: TargetConfig) -> tuple[FloatArray, FloatArray]:
    """Return points and outward normals in the part's frame and model units."""
    mesh = part.mesh
    assert mesh is not None
    model_size = volume.mesh.size
    pose = part.matrices[0]
    count = int(np.clip(mesh.triangle_areas.sum() / model_size**2 * config.sample_density, *config.sample_count_range))
    points, triangles = sample_surface(mesh, count)
    normals = normalize_vectors(mesh.triangle_area_vectors[triangles])
    if _is_outward_boundary(volume, pose, points, normals, config):
        return points, normals
    normals = normalize_vectors(WindingVolume(_weld_mesh(mesh)).mesh.triangle_area_vectors[triangles])
    if _is_outward_boundary(volume, pose, points, normals, config):
        return points, normals
    return _orient_and_solidify(volume, pose, points, normals, config)


def _pool_instances(
    points: FloatArray, part: Part, volume: WindingVolume, rng: np.random.Generator, config: TargetConfig
) -> None:
    """Project random subsets of `points`, in place, onto the source surfaces of inexact instances."""
    model_size = volume.mesh.size
    poses = part.matrices
    for instance in np.flatnonzero(part.errors > config.exact_error * model_size)[: config.pooled_instance_count]:
        indices = np.flatnonzero(rng.random(len(points)) < 1 / min(len(poses), config.pooled_instance_count))
        distances, _, closest = volume.surface.find_closest_points(transform_points(poses[instance], points[indices]))
        is_close = distances < min(part.errors[instance], config.max_pooling_distance * model_size)
        points[indices[is_close]] = transform_points(np.linalg.inv(poses[instance]), closest[is_close])


def _is_exposed(
    volume: WindingVolume, pose: FloatArray, points: FloatArray, normals: FloatArray, config: TargetConfig
) -> BoolArray:
    """Return whether the space just in front of each posed point is outside `volume`."""
    offsets = config.normal_offset * volume.mesh.size * normalize_vectors(normals @ pose[:3, :3].T)
    return ~volume.contains_by_ray_casting(transform_points(pose, points) + offsets)


def _is_outward_boundary(
    volume: WindingVolume, pose: FloatArray, points: FloatArray, normals: FloatArray, config: TargetConfig
) -> bool:
    """Return whether the points are exposed in front far more often than behind."""
    probes = slice(config.probe_count)
    front_fraction = _is_exposed(volume, pose, points[probes], normals[probes], config).mean()
    back_fraction = _is_exposed(volume, pose, points[probes], -normals[probes], config).mean()
    return bool(back_fraction < config.max_back_exposure_ratio * front_fraction)


def _orient_and_solidify(
    volume: WindingVolume, pose: FloatArray, points: FloatArray, normals: FloatArray, config: TargetConfig
) -> tuple[FloatArray, FloatArray]:
    """Flip inward normals, and give a thickness to points that are exposed on both sides."""
    is_back_exposed = _is_exposed(volume, pose, points, -normals, config)
    is_sheet = is_back_exposed.copy()
    is_sheet[is_back_exposed] = _is_exposed(volume, pose, points[is_back_exposed], normals[is_back_exposed], config)
    normals = np.where((is_back_exposed & ~is_sheet)[:, None], -normals, normals)
    offsets = config.sheet_thickness / 2 * volume.mesh.size * normals * is_sheet[:, None]
    solid_points = np.concatenate([points + offsets, (points - offsets)[is_sheet]])
    return solid_points, np.concatenate([normals, -normals[is_sheet]])
