"""Readers of the supported dataset formats, which produce normalized surface and occupancy samples."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import cast

import numpy as np
import trimesh
from scipy.spatial import cKDTree

from progrip_core.data.discovery import SCENE_EXTENSIONS, DatasetEntry
from progrip_core.errors import ProgripError
from progrip_core.geometry.arrays import BoolArray, FloatArray, IntArray, dot, normalize_vectors
from progrip_core.geometry.exterior import OffsetExterior, build_watertight_exterior
from progrip_core.geometry.mesh import Mesh
from progrip_core.geometry.transforms import make_affine, transform_points
from progrip_core.implicit.point_input import estimate_oriented_samples

MeshReader = Callable[[Path], Mesh]
Y_UP_EXTENSIONS = (".obj", ".glb", ".gltf")  # Blender's importers rotate these formats, and not STL or PLY.
Y_UP_TO_Z_UP = np.array([[1.0, 0, 0], [0, 0, -1], [0, 1, 0]])


@dataclass(frozen=True)
class PreparationConfig:
    """Sample counts and validity thresholds. Lengths are fractions of the shape's longest side."""

    surface_point_count: int = 24_000
    query_count: int = 16_384
    query_padding: float = 0.05  # As in Occupancy Networks, so that IoU values are comparable.
    min_point_count: int = 500  # Fewer points give no reliable normals.
    min_area: float = 1e-6  # Below it, all faces are degenerate.


DEFAULT_PREPARATION_CONFIG = PreparationConfig()


@dataclass(frozen=True)
class PreparedShape:
    """A shape that is centered on the origin and scaled to longest side 1, on the axes that its reader gives."""

    name: str
    path: Path
    to_file: FloatArray  # (4, 4) transform back to the reader's coordinates.
    points: FloatArray  # (P, 3) shuffled samples of the exterior surface.
    normals: FloatArray  # (P, 3) outward unit normals.
    queries: FloatArray  # (Q, 3) uniform samples of the padded bounding box.
    inside: BoolArray  # (Q,)
    labels: IntArray | None = None  # (P,) semantic labels, as the file numbers them.


def read_mesh(path: Path) -> Mesh:
    """Read all faces of a file with trimesh, on the file's axes. A file without faces gives its points."""
    if path.suffix.lower() in SCENE_EXTENSIONS:
        raise ProgripError(f"reading {path.suffix} files needs Blender (the bpy package)")
    scene = trimesh.load_scene(path, process=False, skip_materials=True)
    mesh = scene.to_mesh()
    if len(mesh.faces):
        return Mesh.from_faces(mesh.vertices, mesh.faces)
    point_arrays = [cloud.vertices for cloud in cast(list[trimesh.PointCloud], scene.dump())]
    return Mesh.from_faces(np.vstack([np.zeros((0, 3)), *point_arrays]), np.zeros((0, 3), np.int64))


def read_mesh_in_blender_axes(path: Path) -> Mesh:
    """Read a file with `read_mesh`, and rotate it as Blender's importer for its format does."""
    mesh = read_mesh(path)
    if path.suffix.lower() in Y_UP_EXTENSIONS:
        return replace(mesh, vertices=mesh.vertices @ Y_UP_TO_Z_UP.T)
    return mesh


def read_shape(
    entry: DatasetEntry, reader: MeshReader = read_mesh, config: PreparationConfig = DEFAULT_PREPARATION_CONFIG
) -> PreparedShape:
    """Read and sample one entry, using `reader` if it is a mesh file. Raises ProgripError if it is degenerate."""
    path = entry.files[0]
    extension = path.suffix.lower()
    if extension == ".npz":
        return _read_occupancy_networks_shape(entry, config)
    if extension == ".pts":  # ShapeNetPart: positions, with the labels in a second file.
        labels = np.loadtxt(entry.files[1], ndmin=1) if len(entry.files) > 1 else None
        return _prepare_points(entry, config, np.loadtxt(path, ndmin=2)[:, :3], labels=labels)
    if extension == ".txt":  # ShapeNetPart with normals, whose signs follow ShapeNet's inconsistent winding.
        table = np.loadtxt(path, ndmin=2)
        points = table[:, :3]
        normals = table[:, 3:6]
        is_inward = dot(normals, _estimate_outward_normals(points)) < 0
        return _prepare_points(entry, config, points, np.where(is_inward[:, None], -normals, normals), table[:, 6])
    mesh = reader(path)
    return _prepare_mesh(entry, config, mesh) if len(mesh.corners) else _prepare_points(entry, config, mesh.vertices)


def _read_occupancy_networks_shape(entry: DatasetEntry, config: PreparationConfig) -> PreparedShape:
    with np.load(entry.files[0]) as arrays:
        shape = _prepare_points(entry, config, arrays["points"].astype(float), arrays["normals"].astype(float))
    if len(entry.files) == 1:
        return shape
    with np.load(entry.files[1]) as arrays:
        queries = arrays["points"].astype(float)
        occupancies = arrays["occupancies"]
    is_packed = len(occupancies) != len(queries)
    is_inside = np.unpackbits(occupancies)[: len(queries)] > 0 if is_packed else occupancies > 0.5
    if len(is_inside) != len(queries) or not np.isfinite(queries).all():
        raise ProgripError(f"its points.npz must hold {len(queries)} finite points, each with an occupancy")
    indices = np.random.default_rng(0).permutation(len(queries))[: config.query_count]
    queries = transform_points(np.linalg.inv(shape.to_file), queries[indices])
    return replace(shape, queries=queries, inside=is_inside[indices])


def _prepare_mesh(entry: DatasetEntry, config: PreparationConfig, mesh: Mesh) -> PreparedShape:
    mesh = mesh.select_faces(np.arange(len(mesh.face_sizes)))  # Unreferenced vertices must not affect the bounds.
    vertices, to_file = _normalize_points(mesh.vertices)
    mesh = replace(mesh, vertices=vertices)
    if mesh.triangle_areas.sum() < config.min_area:
        raise ProgripError("its faces have no area")
    exterior = build_watertight_exterior(mesh) or OffsetExterior(mesh)
    points, normals, _ = exterior.sample_exterior(config.surface_point_count, np.random.default_rng(0))
    if len(points) < config.min_point_count:
        raise ProgripError(f"its exterior gives {len(points)} samples, fewer than {config.min_point_count}")
    queries = _sample_queries(vertices, config)
    return PreparedShape(entry.name, entry.files[0], to_file, points, normals, queries, exterior.contains(queries))


def _prepare_points(
    entry: DatasetEntry,
    config: PreparationConfig,
    points: FloatArray,
    normals: FloatArray | None = None,
    labels: FloatArray | None = None,
) -> PreparedShape:
    import torch  # Imported here, so that worker processes that read only meshes start seconds sooner.

    from progrip_core.models.point_ops import estimate_signed_distances

    if len(points) < config.min_point_count:
        raise ProgripError(f"it has no faces, and {len(points)} points, fewer than {config.min_point_count}")
    if labels is not None and len(labels) != len(points):
        raise ProgripError(f"it has {len(points)} points but {len(labels)} labels")
    points, to_file = _normalize_points(points)
    indices = np.random.default_rng(0).permutation(len(points))[: config.surface_point_count]
    points = points[indices]
    normals = _estimate_outward_normals(points) if normals is None else normalize_vectors(normals[indices])
    if not np.isfinite(normals).all():
        raise ProgripError("some normals are not finite")
    queries = _sample_queries(points, config)
    distances = estimate_signed_distances(torch.tensor(queries), torch.tensor(points), torch.tensor(normals))[0]
    is_inside = distances.numpy() < 0
    point_labels = None if labels is None else labels[indices].astype(np.int32)
    return PreparedShape(entry.name, entry.files[0], to_file, points, normals, queries, is_inside, point_labels)


def _estimate_outward_normals(points: FloatArray) -> FloatArray:
    samples = estimate_oriented_samples(points)
    _, nearest = cKDTree(transform_points(samples.to_model, samples.points)).query(points)
    return normalize_vectors(samples.normals[nearest] @ samples.to_model[:3, :3].T)


def _normalize_points(points: FloatArray) -> tuple[FloatArray, FloatArray]:
    """Return the points centered and scaled to longest side 1, and the inverse transform (4, 4)."""
    if not np.isfinite(points).all():
        raise ProgripError("some coordinates are not finite")
    center = (points.min(0) + points.max(0)) / 2
    longest_side = np.ptp(points, axis=0).max()
    if longest_side == 0:
        raise ProgripError("its bounding box has size 0")
    return (points - center) / longest_side, make_affine(longest_side * np.eye(3), center)


def _sample_queries(points: FloatArray, config: PreparationConfig) -> FloatArray:
    lower = points.min(0) - config.query_padding
    upper = points.max(0) + config.query_padding
    return np.random.default_rng(0).uniform(lower, upper, (config.query_count, 3))
