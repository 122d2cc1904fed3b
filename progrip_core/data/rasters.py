"""A directory of meshes or images as the shapes of a language."""

from collections.abc import Callable
from concurrent.futures import BrokenExecutor, Executor, ProcessPoolExecutor, ThreadPoolExecutor
from multiprocessing import get_context
from pathlib import Path

import numpy as np
import torch
from torch import Tensor
from tqdm import tqdm

from progrip_core.data.dataset import initialize_worker, validate_dataset_directory
from progrip_core.data.discovery import MESH_EXTENSIONS, SCENE_EXTENSIONS, discover_entries
from progrip_core.data.readers import MeshReader, read_mesh_in_blender_axes
from progrip_core.errors import ProgripError
from progrip_core.files import walk_files
from progrip_core.languages.language import Language
from progrip_core.languages.rasterization import read_silhouette, voxelize_mesh
from progrip_core.languages.registry import IMAGE_EXTENSIONS


def read_rasters(
    language: Language,
    directory: Path,
    split: str,
    reader: MeshReader = read_mesh_in_blender_axes,
    log: Callable[[str], None] = tqdm.write,
) -> tuple[list[str], Tensor, dict[str, str]]:
    """Read the images of a 2D language, or voxelize the meshes of a 3D one. An invalid file is logged and skipped.

    Args:
        language: Determines which files are read.
        directory: Root of the dataset.
        split: "train" or "test", applied where a dataset of meshes lists its splits.
        reader: Reads one mesh file. It must be picklable.
        log: Receives a message for each skipped file.

    Returns:
        The relative paths, their shapes (N, *grid_shape), and the error of each skipped file by its relative path.

    Raises:
        ProgripError: If no shape can be read.
    """
    validate_dataset_directory(directory)
    reads_images = len(language.grid_shape) == 2
    extensions = IMAGE_EXTENSIONS if reads_images else MESH_EXTENSIONS + SCENE_EXTENSIONS
    paths = walk_files(directory) if reads_images else (entry.files[0] for entry in discover_entries(directory, split))
    shapes: dict[str, np.ndarray] = {}
    failures: dict[str, str] = {}
    executor = _create_executor(reader)
    try:
        for path in tqdm([path for path in paths if path.suffix.lower() in extensions], "Reading", disable=None):
            name = path.relative_to(directory).as_posix()
            try:
                if reads_images:
                    shapes[name] = read_silhouette(path)
                else:
                    shapes[name] = voxelize_mesh(executor.submit(reader, path).result())[0]
            except Exception as error:  # Parsers raise arbitrary exceptions, and one invalid file must not end the run.
                failures[name] = str(error) if isinstance(error, ProgripError) else f"it cannot be read ({error})"
                log(f"Skipped {name}: {failures[name]}")
                if isinstance(error, BrokenExecutor):
                    executor = _create_executor(reader)
    finally:
        executor.shutdown(cancel_futures=True)
    if not shapes:
        raise ProgripError(
            f"{directory} holds no shape that can be read. {language.name} reads {', '.join(extensions)}"
        )
    return list(shapes), torch.from_numpy(np.stack(list(shapes.values()))), failures


def _create_executor(reader: MeshReader) -> Executor:
    """Give an injected reader its own process, because Blender's redirects stdout and stderr."""
    if reader is read_mesh_in_blender_axes:
        return ThreadPoolExecutor(1)
    return ProcessPoolExecutor(1, get_context("spawn"), initialize_worker)
