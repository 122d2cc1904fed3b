"""Artists' models with their connected components as labels, from mesh files or from a packed .lib file."""

import io
import logging
import lzma
import zipfile
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

import fast_simplification
import numpy as np
import trimesh

from progrip_core.errors import ProgripError
from progrip_core.files import walk_files, write_atomically
from progrip_core.geometry.arrays import FloatArray, IntArray, compute_norms
from progrip_core.geometry.labels import group_indices
from train.ground_truth import label_welded_components, weld_faces
from train.segmenter_data.soup import TriangleSoup, compute_area_vectors, normalize_coordinates

LIBRARY_EXTENSION = ".lib"
MESH_EXTENSIONS = frozenset({".glb", ".obj", ".off", ".ply", ".stl"})
QUANTIZATION_STEPS = 2048  # along the longest side
TEST_SOURCE = "validation"  # the source under which a library stores the benchmark's test models

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class DecimationConfig:
    """How dense models are reduced."""

    max_triangle_count: int = 6000  # Per model; remeshing erases finer detail.
    extra_triangle_count: int = 80  # Added to each component's budget, so that small ones keep their shape.
    max_area_change: float = 0.03  # Relative; a larger change means that decimation damaged the component.


DEFAULT_DECIMATION_CONFIG = DecimationConfig()


@dataclass(frozen=True)
class LibraryModel:
    """One welded model."""

    source: str  # the collection that it belongs to
    name: str
    vertices: FloatArray  # (V, 3) centered, with a longest side of 1
    faces: IntArray  # (F, 3)

    def to_soup(self) -> TriangleSoup:
        """Return the triangles with one instance for each connected component."""
        labels = label_welded_components(self.faces)
        order = np.argsort(labels, kind="stable")
        return TriangleSoup(self.vertices[self.faces[order]].astype(float), labels[order])


def load_models(paths: Iterable[Path]) -> list[LibraryModel]:
    """Load .lib files, mesh files, and directories of either.

    A mesh's source is the name of its directory. Meshes that cannot be read or have one component are skipped with a
    warning. The benchmark's test models are never returned.

    Raises:
        ProgripError: If a path does not exist or a .lib file is damaged.
    """
    models = []
    for root in paths:
        if not root.exists():
            raise ProgripError(f"The path {root} does not exist")
        for path in walk_files(root):
            if path.suffix == LIBRARY_EXTENSION:
                models += [model for model in read_library(path) if model.source != TEST_SOURCE]
            elif path.suffix.lower() in MESH_EXTENSIONS:
                try:
                    models.append(read_mesh_model(path))
                except Exception as error:  # trimesh's parsers raise errors of every type
                    logger.warning("Skipped %s: %s", path, error)
    return models


def read_mesh_model(path: Path, config: DecimationConfig = DEFAULT_DECIMATION_CONFIG) -> LibraryModel:
    """Read, weld, normalize and decimate a mesh. Raise ValueError unless it has several components."""
    mesh = trimesh.load_mesh(path, process=False, skip_materials=True)
    if not len(mesh.faces) or not np.isfinite(mesh.vertices).all():
        raise ValueError("the mesh has no faces, or has non-finite vertices")
    mesh.remove_unreferenced_vertices()
    vertices, faces = weld_faces(mesh)
    if not label_welded_components(faces).any():
        raise ValueError("the mesh has only 1 connected component")
    vertices = normalize_coordinates(vertices)
    if len(faces) > config.max_triangle_count:
        vertices, faces = decimate_components(vertices, faces, config)
    return LibraryModel(path.resolve().parent.name, path.stem, vertices, faces)


def decimate_components(vertices: FloatArray, faces: IntArray, config: DecimationConfig) -> tuple[FloatArray, IntArray]:
    """Decimate each connected component of a normalized mesh separately, so that the labels survive."""
    ratio = config.max_triangle_count / len(faces)
    all_vertices = []
    all_faces = []
    vertex_count = 0
    for face_indices in group_indices(label_welded_components(faces)):
        used, local_faces = np.unique(faces[face_indices], return_inverse=True)
        local_vertices, local_faces = _decimate_component(vertices[used], local_faces.reshape(-1, 3), ratio, config)
        all_vertices.append(local_vertices)
        all_faces.append(local_faces.astype(np.int64) + vertex_count)
        vertex_count += len(local_vertices)
    return np.concatenate(all_vertices), np.concatenate(all_faces)


def _decimate_component(
    vertices: FloatArray, faces: IntArray, ratio: float, config: DecimationConfig
) -> tuple[FloatArray, IntArray]:
    """Try the budget and then three times the budget, and return the input if both change the area."""
    scale = 10  # the decimator's error thresholds are absolute
    area = compute_norms(compute_area_vectors(vertices[faces])).sum()
    for factor in (1, 3):
        target_count = int(factor * ratio * len(faces)) + config.extra_triangle_count
        if target_count >= len(faces):
            break
        scaled, new_faces = fast_simplification.simplify(vertices * scale, faces, target_count=target_count, agg=3)
        new_area = compute_norms(compute_area_vectors(scaled[new_faces] / scale)).sum()
        if abs(new_area - area) < config.max_area_change * area:
            return scaled / scale, new_faces
    return vertices, faces


def write_library(models: Sequence[LibraryModel], path: Path) -> None:
    """Pack models into an LZMA-compressed archive of quantized, delta-coded arrays."""
    vertex_deltas = []
    index_deltas = []
    counts = []
    for model in models:
        used, first_uses, corners = np.unique(model.faces.ravel(), return_index=True, return_inverse=True)
        order = np.argsort(first_uses)
        corners = np.argsort(order)[corners]
        # An index is stored as its distance below the next unused vertex, which is 0 at a first use.
        index_deltas.append(np.insert(np.maximum.accumulate(corners)[:-1] + 1, 0, 0) - corners)
        vertex_deltas.append(np.diff(np.rint(model.vertices[used[order]] * QUANTIZATION_STEPS), axis=0, prepend=0))
        counts.append((len(used), len(corners)))
    buffer = io.BytesIO()
    np.savez(
        buffer,
        names=[f"{model.source}/{model.name}" for model in models],
        counts=counts,
        vertices=np.concatenate(vertex_deltas).astype(np.int16),
        indices=np.concatenate(index_deltas).astype(np.int32),
    )
    filters = [{"id": lzma.FILTER_LZMA2, "preset": 4, "lp": 1, "lc": 1}]  # tuned to 16-bit values
    write_atomically(path, lzma.compress(buffer.getvalue(), filters=filters), parents=True)


def read_library(path: Path) -> list[LibraryModel]:
    """Unpack a file of `write_library`. Raise ProgripError if it cannot be read."""
    try:
        with np.load(io.BytesIO(lzma.decompress(path.read_bytes()))) as archive:
            names, counts, vertices, indices = (archive[key] for key in ("names", "counts", "vertices", "indices"))
    except (OSError, EOFError, ValueError, KeyError, lzma.LZMAError, zipfile.BadZipFile) as error:
        raise ProgripError(f"The library {path} cannot be read: {error}") from error
    vertex_ends, index_ends = counts.cumsum(0)[:-1].T
    rows = zip(names, np.split(vertices, vertex_ends), np.split(indices, index_ends), strict=True)
    models = []
    for qualified_name, vertex_deltas, index_deltas in rows:
        source, _, name = str(qualified_name).partition("/")
        faces = (np.insert(np.cumsum(index_deltas == 0)[:-1], 0, 0) - index_deltas).reshape(-1, 3)
        coordinates = (vertex_deltas.cumsum(0) / QUANTIZATION_STEPS).astype(np.float32)
        models.append(LibraryModel(source, name, coordinates, faces))
    return models
