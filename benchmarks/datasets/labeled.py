"""Procedural shapes and artists' models with labeled points, in each input form."""

from pathlib import Path

import fast_simplification
import numpy as np
import torch
from trimesh import Trimesh
from trimesh.smoothing import filter_taubin

from benchmarks.datasets import artist_models
from benchmarks.datasets.cases import sample_rotation
from progrip_core.geometry.arrays import FloatArray, IntArray
from progrip_core.geometry.transforms import transform_points
from train import ground_truth
from train.mesh_queries import find_closest_points, get_longest_extent, sample_surface_points
from train.procedural import furniture, machines
from train.procedural.builder import ProgramBuilder
from train.procedural.primitives import SweptPrimitive
from train.remeshing import remesh_outer_surface

SHAPE_FAMILIES = {"chair": furniture.build_chair, "table": furniture.build_table, "airplane": machines.build_aircraft}
LABELS = sorted(["seat", "back", "leg", "arm", "top", "body", "wing", "fin", "engine"])


_RULE_LINES = Path(__file__).with_name("part_labels.txt").read_text().splitlines()
LABELING_RULES = dict(line.split(": ") for line in _RULE_LINES if not line.startswith("#"))
SCORED_POINT_COUNT = 2700  # as in ShapeNetPart
LABELED_POINT_COUNT = 30_000  # dense enough to estimate the bounds of each component
SMOOTH_GRID_RESOLUTION = 80
SMOOTH_TRIANGLE_COUNT = 5000
SMOOTHING_ITERATION_COUNT = 20
MIN_FACE_AREA = 1e-12


def build_procedural_case(family: str, seed: int) -> dict[str, np.ndarray]:
    """Return the input forms and point labels of a random shape from one of SHAPE_FAMILIES."""
    rng = np.random.default_rng(seed)
    builder = ProgramBuilder(rng, [], torch.device("cpu"))
    SHAPE_FAMILIES[family](builder)
    instances = [  # mirrored instances have their winding reversed
        (index, transform_points(pose, primitive.triangles.numpy())[:, :: int(np.sign(np.linalg.det(pose)))])
        for index, (primitive, poses) in enumerate(builder.program)
        for pose in poses
        if isinstance(primitive, SweptPrimitive)
    ]
    corners = np.concatenate([triangles for _, triangles in instances])
    face_primitives = np.concatenate([np.full(len(triangles), index) for index, triangles in instances])
    lower = corners.min((0, 1))
    upper = corners.max((0, 1))
    center = (lower + upper) / 2
    size = (upper - lower).max()
    mesh = Trimesh((corners.reshape(-1, 3) - center) / size, np.arange(3 * len(corners)).reshape(-1, 3))
    has_area = mesh.area_faces > MIN_FACE_AREA
    mesh.update_faces(has_area)
    case, points, faces = _build_input_forms(mesh, rng)
    point_primitives = face_primitives[has_area][faces[:SCORED_POINT_COUNT]]
    label_names = builder.get_point_labels(points[:SCORED_POINT_COUNT] * size + center, point_primitives)
    return case | {"labels": np.searchsorted(LABELS, label_names)}


def build_artist_case(name: str) -> dict[str, np.ndarray]:
    """Return the input forms of a training model, and point labels from its rules in part_labels.txt."""
    artist_models.download_models()
    (file,) = (model.file for model in artist_models.list_models("train") if model.name == name)
    mesh = artist_models.triangulate_polygons(*artist_models.read_polygons(artist_models.CACHE_DIRECTORY / file))
    mesh.vertices = (mesh.vertices - mesh.bounds.mean(0)) / get_longest_extent(mesh)
    case, points, faces = _build_input_forms(mesh, np.random.default_rng(0))
    coordinates: dict[str, FloatArray] = dict(
        zip("xyzuvw", 100 * np.c_[points - mesh.bounds[0], np.abs(points)].T, strict=True)
    )
    components = ground_truth.label_face_components(mesh)[faces]
    labels = np.zeros(len(points), np.int64)
    for label, *conditions in map(str.split, LABELING_RULES[name].split(", ")):
        is_selected = np.ones(len(points), bool)
        for condition in conditions:
            axis, comparison = condition[:2]
            is_satisfied = (coordinates[axis.lower()] < float(condition[2:])) == (comparison == "<")
            # An uppercase axis tests entire components.
            is_selected &= is_satisfied if axis.islower() else ~np.isin(components, components[~is_satisfied])
        labels[is_selected] = LABELS.index(label)
    return case | {"labels": labels[:SCORED_POINT_COUNT]}


def _build_input_forms(source: Trimesh, rng: np.random.Generator) -> tuple[dict[str, np.ndarray], FloatArray, IntArray]:
    """Return each form's mesh and scored points, then dense samples of the visible source and their face indices."""
    rotation = sample_rotation(rng)
    fused = remesh_outer_surface(source, rotation)
    coarse = remesh_outer_surface(source, rotation, SMOOTH_GRID_RESOLUTION)
    coarse = filter_taubin(coarse, iterations=SMOOTHING_ITERATION_COUNT)
    target_count = min(SMOOTH_TRIANGLE_COUNT, len(coarse.faces))
    vertices, triangles = fast_simplification.simplify(coarse.vertices, coarse.faces, target_count=target_count)
    smooth = Trimesh(vertices, triangles, process=False)
    fused_points, fused_faces = sample_surface_points(fused, LABELED_POINT_COUNT, 0)
    _, faces, points = find_closest_points(fused_points, source)
    case = {
        "normals": fused.face_normals[fused_faces[:SCORED_POINT_COUNT]],
        "points_points": points[:SCORED_POINT_COUNT],
    }
    for form, mesh in {"pieces": source, "skin": fused, "smooth": smooth}.items():
        case[form] = mesh.vertices
        case[f"{form}_faces"] = mesh.faces
        case[f"{form}_points"] = find_closest_points(fused_points[:SCORED_POINT_COUNT], mesh)[2]
    return case, points, faces
