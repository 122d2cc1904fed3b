"""From a scene to training samples: remeshing in a random style, and the defects of scans and generated meshes."""

from dataclasses import dataclass

import numpy as np
from scipy.spatial.transform import Rotation

from progrip_core.geometry.arrays import BoolArray, FloatArray, compute_norms, normalize_vectors
from train.remeshing import RemeshingConfig, sample_remeshed_surface
from train.segmenter_data.library import LibraryModel
from train.segmenter_data.samples import SampleConfig, Scene, SegmenterSample, build_sample
from train.segmenter_data.scenes import create_scene

WAVE_COUNT = 6


@dataclass(frozen=True)
class FusionConfig:
    """The distribution of surfaces. Resolutions are in voxels along the scene's longest side."""

    grid_rotation_probability: float = 0.25  # Most remeshers align their grid with the model.
    typical_resolution_probability: float = 0.8
    typical_resolution_range: tuple[float, float] = (170, 230)  # That of common remeshers and generators.
    wide_resolution_range: tuple[float, float] = (110, 300)
    multiple_object_resolution_factor: float = 1.25  # Each object is smaller.
    max_voxel_count: float = 7e6  # Bounds time and memory.
    offset_range: tuple[float, float] = (0.62, 0.95)  # In voxels; above 0.5, so that the surface has no gaps.
    coarse_probability: float = 0.1  # A scanner's wide fillets and filled gaps.
    coarse_resolution_range: tuple[float, float] = (85, 150)
    smooth_coarse_probability: float = 0.75  # The limbs of figures blend into their bodies.
    smooth_resolution_range: tuple[float, float] = (60, 120)
    coarse_blur_range: tuple[float, float] = (0.8, 1.3)  # In voxels.
    fillet_probability: float = 0.1  # Small fillets at full resolution.
    fillet_blur_range: tuple[float, float] = (0.5, 1.1)
    sharp_probability: float = 0.15  # A Boolean union.
    # The probability, frequency and amplitude of a low-frequency distortion, and of lumps.
    distortions: tuple[tuple[float, float, float], ...] = ((0.25, 5, 0.004), (0.2, 40, 0.0005))
    hole_probability: float = 0.15  # Regions that a scanner missed.
    max_hole_count: int = 6
    hole_radius_range: tuple[float, float] = (0.015, 0.05)
    crop_probability: float = 0.2  # An additional zoomed sample, for a second pass over small parts.
    multiple_object_crop_probability: float = 0.5
    crop_fraction_range: tuple[float, float] = (0.38, 0.7)  # Of the points; enough to fill a sample.


DEFAULT_FUSION_CONFIG = FusionConfig()


def fuse_scene(
    scene: Scene, sample_config: SampleConfig, rng: np.random.Generator, config: FusionConfig = DEFAULT_FUSION_CONFIG
) -> list[SegmenterSample]:
    """Return one sample of the scene's whole outer surface, and sometimes one of a crop."""
    is_rotated = rng.random() < config.grid_rotation_probability
    rotation = Rotation.random(None, rng).as_matrix() if is_rotated else np.eye(3)
    triangles = scene.soup.triangles @ rotation
    style = _sample_remeshing_config(scene, np.ptp(triangles, axis=(0, 1)), rng, config)
    points, normals, faces = sample_remeshed_surface(triangles, sample_config.surface_point_count, rng, style)
    points, normals = distort_surface(points @ rotation.T, normals @ rotation.T, rng, config)

    selections = [np.flatnonzero(~_sample_holes(points, rng, config))]
    if rng.random() < (
        config.multiple_object_crop_probability if scene.object_labels.any() else config.crop_probability
    ):
        visible_points = points[selections[0]]
        distances = np.abs(visible_points - visible_points[0]).max(1)
        selections.append(selections[0][distances <= np.quantile(distances, rng.uniform(*config.crop_fraction_range))])
    instances = scene.soup.labels[faces]
    return [
        build_sample(scene, points[indices], normals[indices], instances[indices], sample_config)
        for indices in selections
    ]


def build_validation_sample(model: LibraryModel, config: SampleConfig) -> SegmenterSample:
    """Return a reproducible sample of a model without augmentation."""
    scene = create_scene([model.to_soup()])
    rng = np.random.default_rng(0)
    points, normals, faces = sample_remeshed_surface(scene.soup.triangles, config.surface_point_count, rng)
    return build_sample(scene, points, normals, scene.soup.labels[faces], config)


def _sample_remeshing_config(
    scene: Scene, extents: FloatArray, rng: np.random.Generator, config: FusionConfig
) -> RemeshingConfig:
    style = rng.random()
    if style < (config.smooth_coarse_probability if scene.is_smooth else config.coarse_probability):
        resolution = rng.uniform(
            *(config.smooth_resolution_range if scene.is_smooth else config.coarse_resolution_range)
        )
        blur_sigma = rng.uniform(*config.coarse_blur_range)
    else:
        is_typical = rng.random() < config.typical_resolution_probability
        resolution = rng.uniform(*(config.typical_resolution_range if is_typical else config.wide_resolution_range))
        if scene.object_labels.any():
            resolution *= config.multiple_object_resolution_factor
        has_fillets = style < config.coarse_probability + config.fillet_probability
        blur_sigma = rng.uniform(*config.fillet_blur_range) if has_fillets else 0.0
    padded_volume = float((extents + 0.05).prod())
    return RemeshingConfig(
        resolution=min(resolution, (config.max_voxel_count / padded_volume) ** (1 / 3)),
        offset=rng.uniform(*config.offset_range),
        blur_sigma=blur_sigma,
        is_sharp=style > 1 - config.sharp_probability,
    )


def distort_surface(
    points: FloatArray, normals: FloatArray, rng: np.random.Generator, config: FusionConfig = DEFAULT_FUSION_CONFIG
) -> tuple[FloatArray, FloatArray]:
    """Displace (N, 3) points by random sums of plane waves, and update their unit normals to first order."""
    for probability, frequency, amplitude in config.distortions:
        if rng.random() < probability:
            wave_vectors = rng.normal(0, frequency, (3, WAVE_COUNT))
            displacements = rng.normal(0, amplitude * rng.uniform(0.2, 1), (WAVE_COUNT, 3))
            phases = points @ wave_vectors + rng.uniform(0, 2 * np.pi, WAVE_COUNT)
            normals = normalize_vectors(normals - (np.cos(phases) * (normals @ displacements.T)) @ wave_vectors.T)
            points = points + np.sin(phases) @ displacements
    return points, normals


def _sample_holes(points: FloatArray, rng: np.random.Generator, config: FusionConfig) -> BoolArray:
    """Return (N,) whether each of the shuffled points lies in one of a few random balls."""
    hole_count = rng.integers(1, config.max_hole_count + 1) if rng.random() < config.hole_probability else 0
    radii = rng.uniform(*config.hole_radius_range, hole_count)
    return (compute_norms(points[:, None] - points[:hole_count]) < radii).any(1)
