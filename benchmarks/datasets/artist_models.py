"""The artists' models: downloaded as two Debian packages, and read as untextured polygons with Y up."""

import csv
import shutil
import subprocess
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path

import mapbox_earcut
import numpy as np
from trimesh import Trimesh

from progrip_core.geometry.arrays import FloatArray, IntArray
from progrip_core.geometry.labels import group_indices

CACHE_DIRECTORY = Path.home() / ".cache/progrip-bench"
PLANARITY_TOLERANCE = 1e-4  # of the model's longest side

Polygons = list[list[int]]


@dataclass(frozen=True)
class ArtistModel:
    """A row of models.csv."""

    split: str  # train or test
    name: str  # begins with its category
    welded_legs: str  # model-labelled, for the models of the welded track
    creator: str
    file: str  # relative to CACHE_DIRECTORY


def list_models(split: str) -> list[ArtistModel]:
    """Return the models of the train or test split."""
    with Path(__file__).with_name("models.csv").open() as file:
        return [ArtistModel(**row) for row in csv.DictReader(file) if row["split"] == split]


def download_models() -> None:
    """Unpack the originals, with their materials and textures, in CACHE_DIRECTORY. Nothing is installed."""
    CACHE_DIRECTORY.mkdir(parents=True, exist_ok=True)
    for directory_name, package in (("furniture", "sweethome3d-furniture"), ("aircraft", "flightgear-data-ai")):
        if not (CACHE_DIRECTORY / directory_name).exists():
            with tempfile.TemporaryDirectory(dir=CACHE_DIRECTORY) as scratch_directory:
                command = f"apt-get download {package} && dpkg -x *.deb ."
                subprocess.run(command, shell=True, cwd=scratch_directory, check=True)
                content_directory = Path(scratch_directory, "usr/share/games/flightgear/AI/Aircraft")
                for catalog in list(Path(scratch_directory).rglob("*.sh3f")):
                    content_directory = Path(scratch_directory, "catalogs")
                    shutil.unpack_archive(catalog, content_directory / catalog.stem, "zip")
                content_directory.rename(CACHE_DIRECTORY / directory_name)


def read_polygons(path: Path) -> tuple[FloatArray, Polygons]:
    """Read an OBJ or AC3D file. Return the (V, 3) referenced vertices, and polygons that are planar and convex."""
    rows = [line.split() for line in path.read_text("latin-1").splitlines()]
    points, polygons = (_parse_ac3d if path.suffix == ".ac" else _parse_obj)(rows)
    polygons = [polygon for polygon in polygons if 3 <= len(polygon) == len(set(polygon))]
    used_indices = np.unique(np.concatenate(polygons))
    vertices = np.array(points, float)[used_indices]
    planarity_tolerance = PLANARITY_TOLERANCE * np.ptp(vertices, axis=0).max()
    splits: dict[int, Polygons] = {}
    for indices in group_indices(np.array([len(polygon) for polygon in polygons])):
        loops = np.searchsorted(used_indices, [polygons[index] for index in indices])
        for index, loop, rows in zip(
            indices, loops, _split_polygons(vertices[loops], planarity_tolerance), strict=True
        ):
            splits[index] = loop[rows].tolist()
    return vertices, [face for index in range(len(polygons)) for face in splits[index]]


def triangulate_polygons(vertices: FloatArray, polygons: Polygons) -> Trimesh:
    """Fan-triangulate convex polygons over (V, 3) vertices."""
    fans = [[first, *edge] for first, *others in polygons for edge in pairwise(others)]
    return Trimesh(vertices, fans, process=False)


def write_obj(path: Path, vertices: FloatArray, polygons: Polygons) -> None:
    """Write (V, 3) vertices and polygons as an OBJ file."""
    lines = [f"v {x:.8g} {y:.8g} {z:.8g}" for x, y, z in vertices.tolist()]
    lines += [" ".join(["f", *(str(index + 1) for index in polygon)]) for polygon in polygons]
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("\n".join(lines) + "\n")


def _split_polygons(corners: FloatArray, planarity_tolerance: float) -> list[IntArray]:
    """Return rows of corner indices for (N, K, 3) polygons: the polygon if it is planar and convex, or triangles."""
    splits = [np.arange(corners.shape[1])[None]] * len(corners)
    if corners.shape[1] == 3:
        return splits
    centered = corners - corners.mean(1, keepdims=True)
    x, y, heights = (np.linalg.svd(centered, full_matrices=False)[2] @ centered.swapaxes(1, 2)).swapaxes(0, 1)
    outlines = x + 1j * y  # so that (a.conj() * b).imag is a cross product
    edges = np.roll(outlines, -1, 1) - outlines
    corner_cross_products = (edges.conj() * np.roll(edges, -1, 1)).imag
    is_convex = (corner_cross_products.min(1) >= 0) | (corner_cross_products.max(1) <= 0)
    for index in np.flatnonzero(~is_convex | (np.ptp(heights, axis=1) >= planarity_tolerance)):
        if is_convex[index] and corners.shape[1] == 4:  # along the shorter diagonal, the same one on every instance
            diagonals = np.linalg.norm(corners[index, :2] - corners[index, 2:], axis=1)
            splits[index] = (np.array([[0, 1, 2], [0, 2, 3]]) + diagonals.argmin()) % 4
        else:
            splits[index] = _triangulate_outline(outlines[index], edges[index])
    return splits


def _triangulate_outline(outline: FloatArray, edges: FloatArray) -> IntArray:
    """Clip the ears of a polygon with (K,) complex corners and edges, and keep its winding."""
    points = np.column_stack([outline.real, outline.imag])
    triangles = mapbox_earcut.triangulate_float64(points, np.array([len(points)], np.uint32)).reshape(-1, 3)
    triangle_edges = outline[triangles[:, 1:]] - outline[triangles[:, :1]]
    signed_areas = (triangle_edges[:, 0].conj() * triangle_edges[:, 1]).imag
    is_flipped = signed_areas * (outline.conj() * edges).imag.sum() < 0
    triangles[is_flipped] = triangles[is_flipped, ::-1]
    return triangles


def _parse_obj(rows: list[list[str]]) -> tuple[list, Polygons]:
    points: list[list[str]] = []
    polygons = []
    for keyword, *tokens in filter(None, rows):
        if keyword == "v":
            points.append(tokens[:3])
        elif keyword == "f":
            indices = (int(token.partition("/")[0]) for token in tokens)
            polygons.append([index + (len(points) if index < 0 else -1) for index in indices])
    return points, polygons


def _parse_ac3d(rows: list[list[str]]) -> tuple[list, Polygons]:
    """Parse AC3D, which lists objects in preorder and ends each with its child count."""
    points: list[FloatArray] = []
    polygons = []
    parent_poses = [np.eye(4)]
    stream = iter(rows)
    pose = np.eye(4)
    vertex_offset = 0
    is_surface = True

    def read_rows(count: str) -> Iterator[list[str]]:
        return (next(stream) for _ in range(int(count)))

    for row in stream:
        match row:
            case ["data", _]:
                next(stream)
            case ["loc", *numbers]:
                pose[:3, 3] = np.array(numbers, float)
            case ["rot", *numbers]:
                pose[:3, :3] = np.array(numbers, float).reshape(3, 3).T
            case ["numvert", count]:
                vertex_offset = len(points)
                local = np.array([[*tokens[:3], 1] for tokens in read_rows(count)], float).reshape(-1, 4)
                points += list(local @ (parent_poses[-1] @ pose)[:3].T)
            case ["SURF", flags]:
                is_surface = int(flags, 16) % 16 == 0  # and not a line
            case ["refs", count]:
                polygon = [vertex_offset + int(tokens[0]) for tokens in read_rows(count)]
                polygons += [polygon] * is_surface
            case ["kids", count]:
                world = parent_poses.pop() @ pose
                parent_poses += [world] * int(count)
                pose = np.eye(4)
                if not parent_poses:
                    break
    return points, polygons
