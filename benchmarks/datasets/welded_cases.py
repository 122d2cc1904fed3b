"""The tracks of welded instances with a full ground truth: `boolean`, `boolean-tuning` and `modeled`."""

import zlib
from pathlib import Path
from typing import Any

import numpy as np
from trimesh import Trimesh

from benchmarks.datasets import artist_models, cases
from benchmarks.datasets.boolean_union import compute_component_union
from benchmarks.datasets.box_modeling import BODY, create_box_model
from progrip_core.geometry.arrays import BoolArray, FloatArray, IntArray
from progrip_core.geometry.face_graph import CREASE_ANGLE
from train import ground_truth
from train.mesh_queries import find_nearest_faces, get_longest_extent

MAX_TRIANGLE_COUNT = 50_000  # Of a source model; bounds the time of the track.
MIN_LINK_COUNT = 2  # A case with fewer links is not written.
MAX_CREASE_DISTANCE = 0.005  # Of the longest side, for a sample to be in a crease.
TUNING_CREATORS = ("Scopia", "FlightGear", "Jay-Artist", "Vladoffsky")  # The others' models are held out.


def build_boolean_case(model: artist_models.ArtistModel, output_directory: Path) -> None:
    """Write the union of a training model's components, if it has enough visible instances that it welds."""
    path = artist_models.CACHE_DIRECTORY / model.file
    source = artist_models.triangulate_polygons(*artist_models.read_polygons(path))
    source_components = ground_truth.label_face_components(source)
    if len(source.faces) > MAX_TRIANGLE_COUNT or source_components.max() < MIN_LINK_COUNT:
        return
    mesh, face_components = compute_component_union(source, source_components)
    if len(mesh.faces):
        track = "boolean-tuning" if model.creator.startswith(TUNING_CREATORS) else "boolean"
        prototypes = ground_truth.find_component_prototypes(source, source_components)
        is_visible = _find_visible_components(mesh, face_components, len(prototypes))
        path = output_directory / track / f"{model.name}.obj"
        _write_case(path, mesh, mesh.faces.tolist(), face_components, prototypes, is_visible)


def build_modeled_case(category: str, finish: str, index: int, output_directory: Path) -> None:
    """Write the box model with this `index` among those of its `category` and `finish`."""
    name = f"{category}-{finish}-{index}"
    model = create_box_model(category, finish, np.random.default_rng(zlib.crc32(name.encode())))
    mesh = artist_models.triangulate_polygons(model.vertices, model.polygons)
    face_components = np.repeat(model.polygon_components, [len(polygon) - 2 for polygon in model.polygons])
    path = output_directory / "modeled" / f"{name}.obj"
    _write_case(path, mesh, model.polygons, face_components, model.prototypes, model.prototypes != BODY)


def _find_visible_components(mesh: Trimesh, face_components: IntArray, component_count: int) -> BoolArray:
    """Return whether each component is welded to another, and is as large and as creased as the fused tracks demand."""
    config = cases.DEFAULT_CONFIG
    sides = face_components[mesh.face_adjacency]
    lengths = np.linalg.norm(np.diff(mesh.vertices[mesh.face_adjacency_edges], axis=1)[:, 0], axis=1)
    border_lengths = lengths * (sides[:, 0] != sides[:, 1])
    borders, creases = (
        np.bincount(sides.ravel(), weights.repeat(2), component_count)
        for weights in (border_lengths, border_lengths * _find_crease_edges(mesh))
    )
    is_large = np.bincount(face_components, mesh.area_faces, component_count) >= config.min_visible_fraction * mesh.area
    return is_large & (creases > config.min_creased_boundary_fraction * borders)


def _find_crease_edges(mesh: Trimesh) -> BoolArray:
    """Return whether each of the mesh's `face_adjacency_edges` is a concave crease."""
    return ~mesh.face_adjacency_convex & (mesh.face_adjacency_angles > CREASE_ANGLE)


def _find_crease_samples(mesh: Trimesh, points: FloatArray) -> BoolArray:
    """Return whether each of the (N, 3) `points` is close to a concave crease."""
    edges = mesh.face_adjacency_edges[_find_crease_edges(mesh)]
    if not len(edges):
        return np.zeros(len(points), bool)
    distances = find_nearest_faces(points, Trimesh(mesh.vertices, edges[:, [0, 1, 1]], process=False))[0]
    return distances < MAX_CREASE_DISTANCE * get_longest_extent(mesh)


def _write_case(
    path: Path,
    mesh: Trimesh,
    polygons: artist_models.Polygons,
    face_components: IntArray,
    prototypes: IntArray,
    is_counted: BoolArray,
) -> None:
    if is_counted.sum() - len(set(prototypes[is_counted])) < MIN_LINK_COUNT:
        return
    truth: dict[str, Any] = cases.label_source_samples(mesh, face_components, cases.DEFAULT_CONFIG)
    truth |= {"counted": is_counted, "group": prototypes}
    truth["crease"] = _find_crease_samples(mesh, truth["points"])
    artist_models.write_obj(path, mesh.vertices, polygons)
    np.savez_compressed(path.with_suffix(".npz"), size=get_longest_extent(mesh), feet=0, **truth)
