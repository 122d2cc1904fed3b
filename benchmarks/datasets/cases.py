"""Each track's input, as NAME.obj, and its ground truth, as NAME.npz.

The archive's keys, for N samples and C source components:
    points (N, 3), weight (N,): surface samples and their weights.
    piece (N,): each sample's component.
    crease (N,): whether a sample is in a concave crease. Not in `saved` and `welded`.
    group (C,): each component's prototype.
    counted (C,): whether a component counts toward recall.
    turn (3, 3): the rotation of a scan.
    size, feet: the longest side, and the number of welded legs.
"""

import zlib
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from scipy.spatial import KDTree
from scipy.spatial.transform import Rotation
from trimesh import Trimesh

from benchmarks.datasets import artist_models
from progrip_core.geometry.arrays import FloatArray, IntArray
from train import ground_truth
from train.mesh_queries import find_nearest_faces, get_longest_extent, sample_surface_points
from train.remeshing import remesh_outer_surface

GroundTruth = dict[str, np.ndarray]


@dataclass(frozen=True)
class CaseConfig:
    """The definition of the tracks. Lengths are fractions of the model's longest side."""

    sample_count: int = 30_000  # Ground truth samples for each case.
    density_exponent: float = 0.75  # Sampling density is area ** -exponent, so that even a screw gets samples.
    min_component_sample_count: int = 8  # With fewer samples, a component's IoU is noise.
    min_visible_fraction: float = 0.002  # Of the fused surface. A smaller component cannot be recognized.
    min_creased_boundary_fraction: float = 0.4  # With less, the component blends into its neighbors.
    crease_neighbor_count: int = 16  # Samples that the concavity test examines.
    boundary_neighbor_count: int = 4  # A sample is on a boundary if one of these has another component.
    min_crease_slope: float = 0.3  # A neighbor's height above the tangent plane, over its distance.
    min_crease_distance: float = 0.003  # Closer neighbors measure remeshing noise.
    scan_noise: float = 0.001  # Standard deviation along the normals.
    scan_hole_count: int = 5  # Simulates occlusion.
    scan_hole_radius: float = 0.02  # Comparable to the width of a chair leg.
    deformation_rms: float = 0.01  # Equal to the largest default tolerance.


DEFAULT_CONFIG = CaseConfig()


def build_model_cases(
    model: artist_models.ArtistModel, output_directory: Path, config: CaseConfig = DEFAULT_CONFIG
) -> None:
    """Write a test model's case for each of its tracks, or a training model's OBJ file."""
    vertices, polygons = artist_models.read_polygons(artist_models.CACHE_DIRECTORY / model.file)
    if model.split == "train":
        category = model.name.partition("-")[0]
        artist_models.write_obj(output_directory / "train" / category / f"{model.name}.obj", vertices, polygons)
        return
    mesh = artist_models.triangulate_polygons(vertices, polygons)
    size = get_longest_extent(mesh)
    face_components = ground_truth.label_face_components(mesh)
    shared_truth: dict[str, Any] = {
        "size": size,
        "group": ground_truth.find_component_prototypes(mesh, face_components),
        "feet": int(model.welded_legs or 0),
    }

    def write_case(track: str, vertices: FloatArray, polygons: artist_models.Polygons, truth: dict[str, Any]) -> None:
        artist_models.write_obj(output_directory / track / f"{model.name}.obj", vertices, polygons)
        np.savez_compressed(output_directory / track / f"{model.name}.npz", **shared_truth, **truth)

    source_truth = label_source_samples(mesh, face_components, config)
    write_case("welded" if model.welded_legs else "saved", vertices, polygons, source_truth)
    if model.welded_legs:
        return
    rng = np.random.default_rng(zlib.crc32(model.name.encode()))
    fused = remesh_outer_surface(mesh, sample_rotation(rng))
    truth = _label_fused_samples(fused, mesh, face_components, config)
    write_case("fused", fused.vertices, fused.faces.tolist(), truth)

    scan = _add_noise_and_holes(fused, rng, config)
    rotation = sample_rotation(rng)
    scan_truth = truth | {"points": truth["points"] @ rotation.T, "turn": rotation}
    write_case("scan", scan.vertices @ rotation.T, scan.faces.tolist(), scan_truth)

    vertices, points = apply_smooth_deformation(model.name, size, fused.vertices, truth["points"], config=config)
    write_case("bent", vertices, fused.faces.tolist(), truth | {"points": points})


def apply_smooth_deformation(
    name: str, size: float, *clouds: FloatArray, config: CaseConfig = DEFAULT_CONFIG
) -> list[FloatArray]:
    """Displace (N, 3) clouds by one sum of sinusoids, seeded by `name`, so that instances differ slightly."""
    rng = np.random.default_rng(list(name.encode()))
    # Ten low frequencies, and ten high frequencies with smaller amplitudes
    wave_vectors = rng.normal(size=(3, 20)) * np.repeat([5, 16], 10) / size
    amplitudes = rng.normal(size=(20, 3)) * np.repeat([1, 0.3], 10)[:, None]
    amplitudes *= config.deformation_rms * size / np.sqrt(np.square(amplitudes).sum() / 2)
    phases = rng.uniform(0, 2 * np.pi, 20)
    return [cloud + np.sin(cloud @ wave_vectors + phases) @ amplitudes for cloud in clouds]


def sample_rotation(rng: np.random.Generator) -> FloatArray:
    """Draw a uniformly distributed (3, 3) rotation."""
    return Rotation.from_quat(rng.normal(size=4)).as_matrix()


def label_source_samples(mesh: Trimesh, face_components: IntArray, config: CaseConfig) -> GroundTruth:
    """Sample small components more densely, and give their samples correspondingly smaller weights."""
    areas = np.maximum(np.bincount(face_components, mesh.area_faces), 1e-12 * mesh.area)
    weights = areas[face_components] ** config.density_exponent
    points, faces = sample_surface_points(mesh, config.sample_count, 1, mesh.area_faces / weights)
    components = face_components[faces]
    is_counted = np.bincount(components, minlength=len(areas)) >= config.min_component_sample_count
    return {"points": points, "weight": weights[faces], "piece": components, "counted": is_counted}


def _label_fused_samples(fused: Trimesh, source: Trimesh, face_components: IntArray, config: CaseConfig) -> GroundTruth:
    """Label samples by the nearest source component. Only visible components bounded by creases count."""
    points, faces = sample_surface_points(fused, config.sample_count, 1)
    components = face_components[find_nearest_faces(points, source)[1]]
    distances, neighbors = KDTree(points).query(points, config.crease_neighbor_count)
    plane_distances = ((points[neighbors] - points[:, None]) * fused.face_normals[faces, None]).sum(-1)
    is_distant = distances > config.min_crease_distance * get_longest_extent(source)
    is_crease = np.any((plane_distances > config.min_crease_slope * distances) & is_distant, axis=1)
    is_boundary = np.any(components != components[neighbors[:, 1 : 1 + config.boundary_neighbor_count]].T, axis=0)
    sample_counts, boundary_counts, crease_counts = (
        np.bincount(components[mask], minlength=face_components.max() + 1)
        for mask in (..., is_boundary, is_boundary & is_crease)
    )
    is_visible = sample_counts >= config.min_visible_fraction * config.sample_count
    return {
        "points": points,
        "weight": np.ones(config.sample_count),
        "piece": components,
        "counted": is_visible & (crease_counts >= config.min_creased_boundary_fraction * boundary_counts),
        "crease": is_crease,
    }


def _add_noise_and_holes(fused: Trimesh, rng: np.random.Generator, config: CaseConfig) -> Trimesh:
    size = get_longest_extent(fused)
    offsets = rng.normal(0, config.scan_noise * size, (len(fused.vertices), 1)) * fused.vertex_normals
    scan = Trimesh(fused.vertices + offsets, fused.faces, process=False)
    hole_centers = sample_surface_points(fused, config.scan_hole_count, int(rng.integers(2**31)))[0]
    scan.update_faces(KDTree(hole_centers).query(scan.triangles_center)[0] > config.scan_hole_radius * size)
    scan.remove_unreferenced_vertices()
    return scan
