"""Random scenes: augmented library models and procedural shapes, alone or arranged together."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from scipy.spatial.transform import Rotation

from progrip_core.geometry.arrays import FloatArray
from train.procedural.builder import ProgramBuilder
from train.procedural.families import RIGID_FAMILY_WEIGHTS, SMOOTH_FAMILY_WEIGHTS, FamilyWeights, build_random_shape
from train.procedural.primitives import SweptPrimitive
from train.segmenter_data.library import LibraryModel
from train.segmenter_data.samples import Scene
from train.segmenter_data.shape_augmentation import DonorIndex, replace_parts, thicken_parts, warp_axes
from train.segmenter_data.soup import TriangleSoup, compute_area_vectors, create_soup, split_soup

MIRROR_SIGNS = np.array([(1, 1, 1), (-1, 1, 1), (1, 1, -1), (-1, 1, -1)])


@dataclass(frozen=True)
class SceneConfig:
    """The mixture of scenes. Lengths are fractions of a model's longest side, and Y is up."""

    # The sampling weights of library models:
    min_visible_area_fraction: float = 0.002  # Smaller instances teach nothing.
    max_counted_link_count: int = 6  # A fence with fifty bars teaches no more than one with seven.
    min_source_size: int = 150  # Keeps a tiny collection from being oversampled.
    source_size_exponent: float = 0.4  # Keeps a large collection of similar models from dominating.
    furniture_words: tuple[str, ...] = ("chair", "table", "stool", "desk", "bench", "sofa", "shel", "bed", "cabinet")
    preferred_source_prefix: str = "debian"  # Its models are the most detailed.
    preference_factor: float = 2.5  # For that source, and again for a name with a furniture word.
    donor_triangle_range: tuple[int, int] = (12, 900)  # More than a box, and cheap to repeat.
    max_donor_openness: float = 0.1  # The length of the total area vector per area, which is 0 on a closed surface.

    # Single objects:
    smooth_probability: float = 0.06  # A figure or an animal, which the library lacks.
    procedural_probability: float = 0.27  # Their labels are exact, but they are less varied than the library.
    procedural_replacement_probability: float = 0.5  # Gives procedural shapes artists' components.
    library_replacement_probability: float = 0.35  # Keeps the network from memorizing whole models.
    thickening_probability: float = 0.5  # Likewise.

    # Several objects:
    attachment_probability: float = 0.05  # Mirrored instances of a smaller model on the surface of another.
    attachment_scale_range: tuple[float, float] = (0.2, 0.6)
    max_mirrored_triangle_count: int = 4000  # Bounds the time of remeshing.
    arrangement_probability: float = 0.13  # Objects and their instances standing side by side.
    support_probabilities: tuple[float, float, float] = (0.35, 0.2, 0.45)  # On a slab, on a model, or on nothing.
    arranged_smooth_probability: float = 0.08  # For each object.
    ground_scale_range: tuple[float, float] = (0.15, 0.7)
    stacked_scale_range: tuple[float, float] = (0.15, 0.4)  # Smaller, to fit on a model.
    instance_counts: tuple[int, ...] = (1, 1, 1, 2, 2, 3, 4)  # Of each object.
    free_rotation_probability: float = 0.6  # Otherwise a multiple of 90 degrees.
    min_separation: float = 0.85  # Of the footprints' half extents; below 1, so that some objects touch.
    max_triangle_count: int = 30_000  # Bounds the time of remeshing.


DEFAULT_SCENE_CONFIG = SceneConfig()


def _convert_program_to_soup(builder: ProgramBuilder) -> TriangleSoup:
    return create_soup(
        [
            solid.triangles.numpy() @ pose[:3, :3].T + pose[:3, 3]
            for solid, poses in builder.program
            if isinstance(solid, SweptPrimitive)
            for pose in poses
        ]
    )


def sample_procedural_soup(family_weights: FamilyWeights, rng: np.random.Generator) -> TriangleSoup:
    """Draw a normalized procedural shape."""
    builder = ProgramBuilder(rng, [], torch.device("cpu"))
    build_random_shape(builder, family_weights)
    return _convert_program_to_soup(builder).normalize_coordinates()


def create_scene(objects: Sequence[TriangleSoup], is_smooth: bool = False) -> Scene:
    """Join objects into one normalized scene."""
    instances = [split_soup(soup) for soup in objects]
    object_labels = np.repeat(np.arange(len(objects)), [len(object_instances) for object_instances in instances])
    soup = create_soup([triangles for object_instances in instances for triangles in object_instances])
    return Scene(soup.normalize_coordinates(), object_labels, is_smooth)


class SceneSampler:
    """Draws scenes. It holds no random state, so a scene depends on the generator alone."""

    def __init__(self, models: Sequence[LibraryModel], config: SceneConfig = DEFAULT_SCENE_CONFIG) -> None:
        """Weigh `models` and index their components. Without models, every shape is procedural."""
        self.models = models
        self.config = config
        source_sizes = Counter(model.source for model in models)
        weights = []
        donors = []
        for model in models:
            soup = model.to_soup()
            moments = soup.compute_moments()
            visible_groups = moments.group_congruent()[
                moments.areas > config.min_visible_area_fraction * moments.areas.sum()
            ]
            prototypes = np.unique(visible_groups)
            weights.append(
                self._compute_weight(model, len(visible_groups), len(prototypes), source_sizes[model.source])
            )
            instances = split_soup(soup)
            donors += [
                instances[index].astype(np.float32)
                for index in prototypes
                if self._is_donor(instances[index], moments.areas[index])
            ]
        self.probabilities = np.array(weights) / sum(weights)
        self.donors = DonorIndex(donors) if donors else None

    def _compute_weight(self, model: LibraryModel, instance_count: int, part_count: int, source_size: int) -> float:
        config = self.config
        link_count = min(instance_count - part_count, config.max_counted_link_count)
        extra_instance_count = min(max(instance_count - 1, 0), config.max_counted_link_count)
        weight = link_count + extra_instance_count / 3 + 0.01
        is_furniture = any(word in model.name.lower() for word in config.furniture_words)
        preference_count = is_furniture + model.source.startswith(config.preferred_source_prefix)
        source_penalty = max(source_size, config.min_source_size) ** config.source_size_exponent
        return weight * config.preference_factor**preference_count / source_penalty

    def _is_donor(self, triangles: FloatArray, area: float) -> bool:
        min_count, max_count = self.config.donor_triangle_range
        if not min_count < len(triangles) < max_count:
            return False
        return bool(np.linalg.norm(compute_area_vectors(triangles).sum(0)) < self.config.max_donor_openness * area)

    def sample_object(self, rng: np.random.Generator) -> TriangleSoup:
        """Draw one augmented, normalized rigid object."""
        config = self.config
        if not self.models or rng.random() < config.procedural_probability:
            soup = sample_procedural_soup(RIGID_FAMILY_WEIGHTS, rng)
            return self._replace_parts(soup, config.procedural_replacement_probability, rng).normalize_coordinates()
        soup = self.models[rng.choice(len(self.models), p=self.probabilities)].to_soup()
        soup = self._replace_parts(soup, config.library_replacement_probability, rng)
        if rng.random() < config.thickening_probability:
            soup = thicken_parts(soup, rng)
        return warp_axes(soup, rng).normalize_coordinates()

    def _replace_parts(self, soup: TriangleSoup, probability: float, rng: np.random.Generator) -> TriangleSoup:
        return replace_parts(soup, self.donors, rng) if self.donors and rng.random() < probability else soup

    def sample_scene(self, rng: np.random.Generator) -> Scene:
        """Draw a scene of one or several objects."""
        config = self.config
        if rng.random() < config.smooth_probability:
            return create_scene([sample_procedural_soup(SMOOTH_FAMILY_WEIGHTS, rng)], is_smooth=True)
        base = self.sample_object(rng)
        layout = rng.random()
        if layout < config.attachment_probability:
            return create_scene([base, *self._attach_objects(base, rng)])
        if layout < config.attachment_probability + config.arrangement_probability:
            return create_scene(self._arrange_objects(base, rng))
        return create_scene([base])

    def _attach_objects(self, base: TriangleSoup, rng: np.random.Generator) -> list[TriangleSoup]:
        soup = self.sample_object(rng)
        position = base.triangles[rng.integers(len(base.triangles))].mean(0)
        triangles = soup.triangles * rng.uniform(*self.config.attachment_scale_range) + position
        count = rng.choice([1, 2, 2, 4]) if len(triangles) < self.config.max_mirrored_triangle_count else 1
        return [soup.with_triangles(triangles * signs) for signs in MIRROR_SIGNS[:count]]

    def _arrange_objects(self, base: TriangleSoup, rng: np.random.Generator) -> list[TriangleSoup]:
        config = self.config
        support = rng.choice(["slab", "model", "none"], p=config.support_probabilities)
        if support == "model":
            half_extents = 0.4 * np.ptp(base.triangles, axis=(0, 1))[::2]
            height = float(base.triangles[..., 1].max())
            return [base, *self._scatter_objects(half_extents, height, config.stacked_scale_range, rng)]
        objects = self._scatter_objects(rng.uniform(0.35, 0.6, 2), 0.0, config.ground_scale_range, rng)
        return [*objects, _create_slab(objects, rng)] if support == "slab" else objects

    def _scatter_objects(
        self, region: FloatArray, height: float, scale_range: tuple[float, float], rng: np.random.Generator
    ) -> list[TriangleSoup]:
        """Stand at least one object at `height`, within the (2,) half extents `region` in X and Z."""
        config = self.config
        objects: list[TriangleSoup] = []
        footprints = np.empty((0, 2, 2))  # the center and the half extents of each object
        for _ in range(rng.integers(2, 6)):
            is_smooth = rng.random() < config.arranged_smooth_probability
            soup = sample_procedural_soup(SMOOTH_FAMILY_WEIGHTS, rng) if is_smooth else self.sample_object(rng)
            scale = rng.uniform(*scale_range)
            for _ in range(rng.choice(config.instance_counts)):
                if sum(len(other.triangles) for other in objects) > config.max_triangle_count:
                    return objects
                is_free = rng.random() < config.free_rotation_probability
                angle = rng.uniform(0, 2 * np.pi) if is_free else rng.integers(4) * np.pi / 2
                triangles = soup.triangles @ (scale * Rotation.from_rotvec([0, angle, 0]).as_matrix())
                half_extents = np.ptp(triangles, axis=(0, 1))[::2] / 2
                candidates = rng.uniform(-region, region, (12, 2))
                min_distances = config.min_separation * (half_extents + footprints[:, 1])
                is_clear = (np.abs(candidates[:, None] - footprints[:, 0]) > min_distances).any(2).all(1)
                if is_clear.any():
                    center = candidates[is_clear.argmax()]
                    footprints = np.concatenate([footprints, [[center, half_extents]]])
                    translation = np.insert(center, 1, height - triangles[..., 1].min())
                    objects.append(soup.with_triangles(triangles + translation))
        return objects


def _create_slab(objects: Sequence[TriangleSoup], rng: np.random.Generator) -> TriangleSoup:
    """Create a board under objects that stand at height 0."""
    triangles = np.concatenate([soup.triangles for soup in objects])
    lower = triangles.min((0, 1))[::2]
    upper = triangles.max((0, 1))[::2]
    builder = ProgramBuilder(rng, [], torch.device("cpu"))
    builder.add_board(np.insert((lower + upper) / 2, 1, -0.02), np.insert((upper - lower) / 2 + 0.03, 1, 0.017))
    return _convert_program_to_soup(builder)
