"""Scoring of a GLB file from any tool against a case. The benchmark documentation defines the columns."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import trimesh
from scipy.spatial import KDTree
from trimesh import Trimesh

from benchmarks.datasets import artist_models
from progrip_core.geometry.arrays import FloatArray, IntArray
from progrip_core.metrics import compute_f_score, compute_iou
from train.mesh_queries import compute_winding_numbers, concatenate_meshes, find_nearest_faces, sample_surface_points

Scores = dict[str, float]
GroundTruth = dict[str, np.ndarray]  # benchmarks.datasets.cases defines the keys

INSIDE_WINDING_NUMBER = 0.5


@dataclass(frozen=True)
class ScoringConfig:
    """The definition of the scores. Lengths are fractions of the model's longest side."""

    surface_sample_count: int = 20_000  # For each direction of the surface distance.
    volume_sample_count: int = 100_000  # For IoU.
    volume_margin: float = 0.05  # Of each extent, so that IoU counts volume just outside the target.
    f_score_threshold: float = 0.01  # The paper's F-score at 1%.
    distance_quantile: float = 0.999  # A maximum distance that ignores a few outliers.
    max_stretch_difference: float = 0.02  # Between normalized metric tensors. More stretch is not a link.
    visibility_offset: float = 0.004  # Moves a sample off its own surface before the inside test.
    open_surface_winding_number: float = 0.25  # Parts with open cuts enclose a point only partially.
    boundary_neighbor_count: int = 12  # A cut is correct if a crease or a true boundary is among this many samples.
    cut_neighbor_count: int = 4  # A sample is on a cut if one of this many neighbors is on another object.
    max_area_difference: float = 0.02  # A result that gains or loses more surface has no leg recall.
    min_leg_separation: float = 0.1  # Closer objects are fragments of one leg.
    min_leg_area_fraction: float = 0.002  # Smaller objects are feet or screws.
    max_leg_area_fraction: float = 0.2  # Larger objects are the body.
    max_leg_height: float = 0.03  # Of a leg's lowest point above the floor.


DEFAULT_CONFIG = ScoringConfig()


class ResultScene:
    """The objects of a GLB file in world space.

    Attributes:
        link_labels: (K,) equal for objects that share a mesh and have the same stretch.
        instance_counts: (K,) the number of objects with each object's link label.
    """

    def __init__(self, path: Path, config: ScoringConfig = DEFAULT_CONFIG) -> None:
        """Load the file."""
        scene = trimesh.load_scene(path, merge_primitives=True, process=False, skip_materials=True)
        meshes = {
            key: Trimesh(geometry.vertices, geometry.faces)
            for key, geometry in scene.geometry.items()
            if isinstance(geometry, Trimesh)
        }
        nodes = [(pose, key) for pose, key in map(scene.graph.get, scene.graph.nodes_geometry) if key in meshes]
        poses = np.array([pose for pose, _ in nodes])
        mesh_keys = np.array([key for _, key in nodes])
        metric_tensors = np.einsum("nki,nkj->nij", poses[:, :3, :3], poses[:, :3, :3]).reshape(-1, 9)
        metric_tensors /= np.linalg.norm(metric_tensors, axis=1)[:, None]
        link_masks = (
            (mesh_keys == key) & (abs(metric_tensors - tensor).max(1) < config.max_stretch_difference)
            for key, tensor in zip(mesh_keys, metric_tensors, strict=True)
        )
        self.link_labels = np.array([mask.argmax() for mask in link_masks])
        self.instance_counts = np.bincount(self.link_labels)[self.link_labels]
        self.objects = [meshes[key].copy().apply_transform(pose) for pose, key in nodes]
        self.merged_mesh = concatenate_meshes(self.objects)
        self.face_counts = np.array([len(obj.faces) for obj in self.objects])
        self.areas = np.array([obj.area for obj in self.objects])

    def find_nearest_objects(self, points: FloatArray) -> IntArray:
        """Return the (N,) index of the object nearest to each of (N, 3) points."""
        face_objects = np.repeat(np.arange(len(self.objects)), self.face_counts)
        return face_objects[find_nearest_faces(points, self.merged_mesh)[1]]


def score_case(case_path: Path, glb_path: Path, config: ScoringConfig = DEFAULT_CONFIG) -> Scores:
    """Score a result against a case's OBJ file and ground truth. A missing result counts as a failure."""
    if not glb_path.exists():
        return {"failed": 1, "recall": 0, "f@1%": 0}
    truth = dict(np.load(case_path.with_suffix(".npz")))
    scene = ResultScene(glb_path, config)
    track = case_path.parent.name
    # A scan is compared with the noise-free fused mesh that it was made from.
    target_path = case_path.parent.with_name("fused" if track == "scan" else track) / case_path.name
    target = artist_models.triangulate_polygons(*artist_models.read_polygons(target_path))
    target.vertices = target.vertices @ truth.get("turn", np.eye(3)).T
    size = float(truth["size"])
    is_fused = track in ("fused", "scan", "bent")
    scores = _compute_distance_scores(scene, target, size, is_fused, config)
    if track == "welded":
        scores["recall"] = _compute_leg_recall(scene, target, int(truth["feet"]), size, config)
    else:
        point_objects = scene.find_nearest_objects(truth["points"])
        scores["recall"] = compute_link_recall(scene, truth, point_objects)
        scores["clutter"] = len(scene.objects) / len(set(truth["piece"]))
        if is_fused:
            scores["stray%"] = _compute_stray_cut_percent(scene, truth, point_objects, config)
            scores["iou"] = _compute_volume_iou(scene.merged_mesh, target, config)
    return scores | {
        "reuse": 1 - (scene.areas / scene.instance_counts).sum() / scene.areas.sum(),
        "stored": (scene.face_counts / scene.instance_counts).sum() / len(target.faces),
        "failed": 0,
    }


def summarize_scores(rows: list[Scores]) -> Scores:
    """Reduce each column by its mean, except for the maximum off%, the median clutter and the sum of failures."""
    columns = {key: [row[key] for row in rows if np.isfinite(row.get(key, np.nan))] for row in rows for key in row}
    reductions: dict[str, Any] = {"off%": np.max, "clutter": np.median, "failed": np.sum}
    return {key: float(reductions.get(key, np.mean)(values)) for key, values in columns.items() if values}


def _compute_distance_scores(
    scene: ResultScene, target: Trimesh, size: float, is_fused: bool, config: ScoringConfig
) -> Scores:
    result_points, faces = sample_surface_points(scene.merged_mesh, config.surface_sample_count, 2)
    if is_fused:  # exclude hidden surface: below the fused surface and the cuts, or inside a closed part
        probes = result_points + config.visibility_offset * size * scene.merged_mesh.face_normals[faces]
        is_hidden = compute_winding_numbers(probes, target) > INSIDE_WINDING_NUMBER
        is_hidden &= compute_winding_numbers(probes, scene.merged_mesh) > config.open_surface_winding_number
        if closed_objects := [obj for obj in scene.objects if obj.is_watertight]:
            is_hidden |= compute_winding_numbers(probes, concatenate_meshes(closed_objects)) > INSIDE_WINDING_NUMBER
        result_points = result_points[~is_hidden]
    target_points = sample_surface_points(target, config.surface_sample_count, 3)[0]
    result_distances = find_nearest_faces(result_points, target)[0]
    target_distances = find_nearest_faces(target_points, scene.merged_mesh)[0]
    max_distance = max(
        np.quantile(distances, config.distance_quantile) for distances in (result_distances, target_distances)
    )
    return {
        "f@1%": compute_f_score(result_distances, target_distances, config.f_score_threshold * size),
        "off%": float(100 * max_distance / size),
    }


def _compute_volume_iou(result: Trimesh, target: Trimesh, config: ScoringConfig) -> float:
    lower, upper = target.bounds + np.outer([-config.volume_margin, config.volume_margin], target.extents)
    points = np.random.default_rng(4).uniform(lower, upper, (config.volume_sample_count, 3))
    return compute_iou(*(compute_winding_numbers(points, mesh) > INSIDE_WINDING_NUMBER for mesh in (result, target)))


def compute_link_recall(scene: ResultScene, truth: GroundTruth, point_objects: IntArray) -> float:
    """Count links as instances minus groups. A component matches the object, if any, with an IoU above 1/2."""
    overlaps: FloatArray = np.zeros((len(truth["group"]), len(scene.objects)))
    np.add.at(overlaps, (truth["piece"], point_objects), truth["weight"])
    # IoU > 1/2, rearranged: overlap > (object + component - overlap) / 2
    is_match = 3 * overlaps > overlaps.sum(0) + overlaps.sum(1)[:, None]
    components, objects = np.nonzero(is_match & truth["counted"][:, None])
    matched_groups = set(zip(truth["group"][components], scene.link_labels[objects], strict=True))
    true_groups = truth["group"][truth["counted"]]
    true_link_count = len(true_groups) - len(set(true_groups))
    return (len(components) - len(matched_groups)) / (true_link_count or np.nan)


def _compute_stray_cut_percent(
    scene: ResultScene, truth: GroundTruth, point_objects: IntArray, config: ScoringConfig
) -> float:
    """Return the percentage of samples on a linked object's cut that follows no crease or component boundary."""
    neighbors = KDTree(truth["points"]).query(truth["points"], config.boundary_neighbor_count)[1].T
    is_on_cut = (point_objects[neighbors[1 : 1 + config.cut_neighbor_count]] != point_objects).any(0)
    is_linked = scene.instance_counts[point_objects] > 1
    is_near_boundary = (truth["crease"][neighbors] | (truth["piece"][neighbors] != truth["piece"])).any(0)
    return 100 * np.mean(is_linked & is_on_cut & ~is_near_boundary)


def _compute_leg_recall(
    scene: ResultScene, target: Trimesh, leg_count: int, size: float, config: ScoringConfig
) -> float:
    """Count as legs the small objects that touch the floor and are distant from the other instances of their mesh."""
    if abs(scene.areas.sum() - target.area) > config.max_area_difference * target.area:
        return 0
    leg_centroids: dict[int, list[FloatArray]] = {label: [] for label in scene.link_labels}
    for obj, label, area_fraction in zip(scene.objects, scene.link_labels, scene.areas / target.area, strict=True):
        distances = (np.linalg.norm(obj.centroid - centroid) for centroid in leg_centroids[label])
        is_separate = all(distance > config.min_leg_separation * size for distance in distances)
        is_leg_sized = config.min_leg_area_fraction < area_fraction < config.max_leg_area_fraction
        is_on_floor = obj.bounds[0, 1] - target.bounds[0, 1] < config.max_leg_height * size
        if is_separate and is_leg_sized and is_on_floor:
            leg_centroids[label].append(obj.centroid)
    return (np.clip(max(map(len, leg_centroids.values())), 1, leg_count) - 1) / (leg_count - 1)
