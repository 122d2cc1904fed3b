"""The link test: two closed segments are compared in both directions, for their distance and for any feature."""

from dataclasses import dataclass, field

import numpy as np

from progrip_core.fused.features import FeatureConfig, FeatureDetector
from progrip_core.fused.probes import ProbeConfig, ProbedSegment, Projection
from progrip_core.fused.seams import SeamConfig, find_capped_probes, find_groove_points
from progrip_core.fused.segments import Segment
from progrip_core.geometry.arrays import (
    BoolArray,
    FloatArray,
    IntArray,
    compute_norms,
    dot,
    normalize_vectors,
    select_quasirandom_indices,
)
from progrip_core.geometry.point_cloud import OrientedPoints
from progrip_core.geometry.proximity import SurfaceQuery
from progrip_core.geometry.transforms import transform_points
from progrip_core.geometry.winding import WindingVolume

# Added to a normal, these give eight directions within 55 degrees of it.
RAY_OFFSETS = 0.47 * np.mgrid[-1:2:2, -1:2:2, -1:2:2].reshape(3, 8).T


@dataclass(frozen=True)
class VerificationConfig:
    """Thresholds of the link test. Lengths are fractions of the model's longest side."""

    default_tolerance: float = 0.009
    tolerance_per_radius: float = 0.25  # The default also shrinks with the part's radius of gyration.
    tolerance_per_noise: float = 8.0  # But not below what the mesh's noise alone explains.
    coarse_probe_count: int = 64  # A first look, which rejects most wrong pairs.
    max_turned_fraction: float = 0.3  # Of the area, where the normals disagree, as between ribs and a smooth wall.
    min_normal_cosine: float = 0.9  # Normals disagree beyond 26 degrees.
    turned_fraction_per_roughness: float = 4.0  # On a rough mesh, the normals of single triangles differ by chance.
    min_protrusion: float = 0.001  # A cap that stands out less is not confirmed by a ray, and does not count.
    # Of the part's detail scale. So near its rim, a segment's surface may be a neighbor's on the other instance.
    collar_width: float = 0.03
    min_neighbor_distance: float = 0.1  # Of the tolerance. A probe nearer to the other segment lies on it.
    min_collar_distance: float = 0.7  # Of the tolerance. A skirt covers a narrower strip.
    probes: ProbeConfig = field(default_factory=ProbeConfig)
    features: FeatureConfig = field(default_factory=FeatureConfig)
    seams: SeamConfig = field(default_factory=SeamConfig)


@dataclass(frozen=True)
class Comparison:
    """The result of the link test. Lengths are in model units."""

    error: float  # the worst point in both directions
    rim_error: float  # the same, beside the cuts
    is_match: bool
    # (Q, 3) in the prototype's frame: what it must cover with a collar before this result holds
    uncovered_points: FloatArray = field(default_factory=lambda: np.zeros((0, 3)))


class LinkTest:
    """Decides whether one segment may stand in for another."""

    def __init__(
        self, volume: WindingVolume, size: float, noise: float, tolerance: float | None, config: VerificationConfig
    ) -> None:
        """The input's longest side `size`, its `noise` and the user's `tolerance`, if any, are in model units."""
        self.volume = volume
        self.size = size
        self.noise = noise
        self.tolerance = tolerance
        self.config = config
        # A tolerance that the user raised above the default admits features as high as the excess.
        allowance = max((tolerance or 0) - config.default_tolerance * size, 0)
        self._detector = FeatureDetector(noise, allowance, self.is_exposed, config.features)
        self._probed: dict[Segment, ProbedSegment] = {}
        self._comparisons: dict[tuple[ProbedSegment, ProbedSegment, bytes], Comparison] = {}
        self._projections: dict[tuple[ProbedSegment, SurfaceQuery, bytes], Projection] = {}

    def get_probed(self, segment: Segment) -> ProbedSegment:
        """Return the segment's probes, which are sampled only once."""
        return self._probed.setdefault(segment, ProbedSegment(segment, self.size, self.config.probes))

    def project_probes(self, segment: ProbedSegment, target: SurfaceQuery, pose: FloatArray) -> Projection:
        """Return the closest points on `target` to the segment's probes under a (4, 4) pose, computed only once."""
        key = segment, target, pose.tobytes()
        if key not in self._projections:
            self._projections[key] = segment.project(target, pose)
        return self._projections[key]

    def project_across_rim(
        self, segment: ProbedSegment, target: SurfaceQuery, pose: FloatArray, tolerance: float
    ) -> tuple[Projection, IntArray]:
        """Do as `project_probes`, but if the tolerance is exceeded, continue `target` along its neighbors' surface.

        Returns:
            The projection, and the indices of the probes on such a neighbor that only a collar would cover.
        """
        config = self.config
        projection = self.project_probes(segment, target, pose)
        points, distances, triangles, closest_points = projection
        width = config.collar_width * segment.detail_scale
        if distances.max() <= tolerance:
            return projection, np.zeros(0, np.int64)
        rows = np.flatnonzero((distances > config.min_neighbor_distance * tolerance) & (distances < width))
        rows = rows[segment.is_near_rim(segment.probes.points[rows], config.collar_width)]
        if not len(rows):
            return projection, rows
        input_distances, input_triangles, input_points = self.volume.surface.find_closest_points(points[rows])
        normals = segment.probes.normals[rows] @ pose[:3, :3].T
        is_same_side = dot(normals, self.volume.mesh.triangle_area_vectors[input_triangles]) > 0
        is_on_neighbor = (input_distances < distances[rows] / 2) & is_same_side
        rows = rows[is_on_neighbor]
        uncovered = rows[distances[rows] > config.min_collar_distance * tolerance]
        distances = distances.copy()
        closest_points = closest_points.copy()
        distances[rows] = input_distances[is_on_neighbor]
        closest_points[rows] = input_points[is_on_neighbor]
        return Projection(points, distances, triangles, closest_points), uncovered

    def forget_segment(self, segment: Segment) -> None:
        """Free what was computed for a segment that no longer exists."""
        if (probed := self._probed.pop(segment, None)) is not None:
            queries = [vars(probed).get("filled_query"), vars(segment).get("query")]
            self._comparisons = {key: value for key, value in self._comparisons.items() if probed not in key}
            self._projections = {
                key: value for key, value in self._projections.items() if key[0] is not probed and key[1] not in queries
            }

    def get_default_tolerance(self, segment: Segment) -> float:
        """Return how far a point of the segment may move if the user sets no tolerance, in model units."""
        config = self.config
        own = max(config.tolerance_per_radius * segment.query.radius, config.tolerance_per_noise * self.noise)
        return min(config.default_tolerance * self.size, own)

    def get_tolerance(self, segment: Segment) -> float:
        """Return how far a point of the segment may move, in model units."""
        return self.get_default_tolerance(segment) if self.tolerance is None else self.tolerance

    def get_comparison(self, prototype: ProbedSegment, instance: ProbedSegment, pose: FloatArray) -> Comparison:
        """Return the result of `compare`, computed only once.

        The error of a pair that is far beyond the tolerance is only a lower bound, and a match may need a collar.
        """
        key = prototype, instance, pose.tobytes()
        if key not in self._comparisons:
            mismatch = self._find_coarse_mismatch(prototype, instance, pose)
            self._comparisons[key] = mismatch or self.compare(prototype, instance, pose, allows_collar=True)
        return self._comparisons[key]

    def _find_coarse_mismatch(
        self, prototype: ProbedSegment, instance: ProbedSegment, pose: FloatArray
    ) -> Comparison | None:
        config = self.config
        points = prototype.probes.points[
            select_quasirandom_indices(len(prototype.probes.points), config.coarse_probe_count)
        ]
        distances = instance.filled_query.find_closest_points(transform_points(pose, points))[0]
        widths = config.collar_width * prototype.detail_scale * prototype.is_near_rim(points, config.collar_width)
        if (distances > np.maximum(self.get_tolerance(instance.segment), widths)).any():
            return Comparison(float(distances.max()), float(distances.max()), False)
        return None

    def compare(
        self, prototype: ProbedSegment, instance: ProbedSegment, pose: FloatArray, allows_collar: bool = False
    ) -> Comparison:
        """Test the prototype, under the (4, 4) similarity `pose`, against the instance.

        With `allows_collar`, a match may depend on a collar. Without it, the error is that of the segments as they are.
        """
        config = self.config
        tolerance = self.get_tolerance(instance.segment)
        inverse = np.linalg.inv(pose)
        own = instance.probes
        posed_points = transform_points(pose, prototype.probes.points)

        def measure_displacements(points: FloatArray) -> tuple[FloatArray, FloatArray]:
            _, start_triangles, starts = prototype.segment.query.find_closest_points(transform_points(inverse, points))
            _, end_triangles, ends = instance.filled_query.find_closest_points(points)
            aliasing = np.stack([prototype.get_aliasing(start_triangles), instance.get_aliasing(end_triangles)])
            return ends - transform_points(pose, starts), aliasing

        limit = tolerance if allows_collar else np.inf
        (_, _, triangles, on_instance), _ = self.project_across_rim(prototype, instance.filled_query, pose, limit)
        backward, uncovered = self.project_across_rim(instance, prototype.segment.query, inverse, limit)
        on_prototype = backward.closest_points
        displacements = np.vstack([on_instance - posed_points, own.points - transform_points(pose, on_prototype)])
        distances = compute_norms(displacements)
        is_border = np.append(prototype.is_border, instance.is_border)
        error = float(distances.max())
        if error <= tolerance or not allows_collar:
            error = max(error, self.measure_cap_protrusion(prototype.segment, pose))
        rim_error = float(distances[is_border].max(initial=0))
        if error > tolerance or (not self._detector.allowance and self._has_seam(prototype, instance, inverse)):
            return Comparison(error, rim_error, False)

        # At the instance's own joints only the distance matters. A socket of the prototype elsewhere would show.
        is_hidden = triangles >= instance.segment.surface_triangle_count
        is_hidden |= prototype.select_border_probes(posed_points, instance)
        at_rim = np.flatnonzero(prototype.is_border & ~is_hidden)
        is_hidden[at_rim] = instance.is_near_rim(posed_points[at_rim], config.collar_width)
        is_tested = ~np.append(is_hidden, instance.is_border)
        posed_normals = normalize_vectors(prototype.probes.normals @ pose[:3, :3].T)
        samples = np.flatnonzero(is_tested[: prototype.sample_count])
        is_turned = (
            dot(posed_normals[samples], instance.filled_query.normals[triangles[samples]]) < config.min_normal_cosine
        )
        roughness = min(prototype.rough_fraction, instance.rough_fraction)
        max_turned_fraction = config.max_turned_fraction + config.turned_fraction_per_roughness * roughness
        if is_turned.sum() > max_turned_fraction * prototype.sample_count and not self._detector.allowance:
            return Comparison(error, rim_error, False)

        probes = OrientedPoints(np.vstack([posed_points, own.points]), np.vstack([posed_normals, own.normals]))[
            is_tested
        ]
        heights = dot(displacements[is_tested], probes.normals)
        has_feature = self._detector.has_feature(
            probes, heights, instance.segment.query, instance.detail_scale, measure_displacements
        )
        return Comparison(error, rim_error, not has_feature, on_prototype[uncovered])

    def _has_seam(self, prototype: ProbedSegment, instance: ProbedSegment, inverse: FloatArray) -> bool:
        backward = self.project_probes(instance, prototype.segment.query, inverse)
        config = self.config.seams
        capped = instance.probes[find_capped_probes(prototype, instance, backward, inverse, config)]
        capped = capped[select_quasirandom_indices(len(capped.points), config.rim_sample_count)]
        if self.is_exposed(capped.points, capped.normals).sum() > config.max_capped_probe_count:
            return True
        groove = find_groove_points(prototype, instance, inverse, self.volume.surface, config)
        return bool(self.is_exposed(groove.points, groove.normals).sum() > config.max_groove_sample_count)

    def measure_cap_protrusion(self, prototype: Segment, pose: FloatArray) -> float:
        """Return how far the prototype's caps would stand out of the input."""
        caps = prototype.mesh.triangles[prototype.surface_triangle_count :]
        return self.measure_protrusion(transform_points(pose, prototype.mesh.vertices[caps].mean(1)))

    def measure_protrusion(self, points: FloatArray) -> float:
        """Return how far the highest of the (Q, 3) points stands out of the input."""
        if not len(points):
            return 0.0
        heights = self.volume.compute_signed_distances(points)
        # The sign of the distance can be wrong deep inside a solid, so a ray confirms it.
        outside = np.flatnonzero(heights > self.config.min_protrusion * self.size)
        if not len(outside):
            return 0.0
        directions = points[outside] - self.volume.surface.find_closest_points(points[outside])[2]
        hits = self.volume.surface.cast_rays(points[outside], normalize_vectors(directions))
        is_outside = (hits < 0) | (dot(self.volume.mesh.triangle_area_vectors[hits], directions) < 0)
        return float(heights[outside[is_outside]].max(initial=0))

    def is_exposed(self, points: FloatArray, normals: FloatArray) -> BoolArray:
        """Return whether at least half of the rays from each of the (Q, 3) oriented points escape."""
        directions = normalize_vectors(normals[:, None] + RAY_OFFSETS).reshape(-1, 3)
        origins = (points + self.config.default_tolerance * self.size * normals).repeat(len(RAY_OFFSETS), 0)
        return (self.volume.surface.cast_rays(origins, directions) < 0).reshape(-1, len(RAY_OFFSETS)).mean(1) >= 0.5
