"""Discovery of the entries of a dataset directory: meshes, Occupancy Networks samples or ShapeNetPart."""

import json
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from progrip_core.errors import ProgripError
from progrip_core.files import walk_files

MESH_EXTENSIONS = (".obj", ".ply", ".stl", ".off", ".glb", ".gltf")
SCENE_EXTENSIONS = (".blend", ".fbx", ".3mf", ".usd", ".usda", ".usdc", ".usdz")  # Only Blender reads these.
POINT_CLOUD_FILENAME = "pointcloud.npz"  # Occupancy Networks' surface samples.
OCCUPANCY_FILENAME = "points.npz"
SHAPENET_PART_COLUMN_COUNT = 7  # Position, normal and label.
MAX_LINE_BYTES = 500


@dataclass(frozen=True)
class DatasetEntry:
    """The files of one shape."""

    name: str  # Unique, and normally the relative path without its extension.
    files: tuple[Path, ...]  # The first determines the format. The others hold labels or occupancy.


def discover_entries(directory: Path, split: str | None = None) -> list[DatasetEntry]:
    """List the shapes below `directory`. Where the dataset lists its splits, keep only those in `split`."""
    paths = list(filter(Path.is_file, walk_files(directory)))
    read_split_ids = cache(_read_split_ids)
    sampled_directories = {path.parent for path in paths if path.name == POINT_CLOUD_FILENAME}
    entries: dict[str, DatasetEntry] = {}
    for path in paths:
        shape_path = path.with_suffix("")
        extension = path.suffix.lower()
        sidecar_paths = []
        if path.name == POINT_CLOUD_FILENAME:
            shape_path = path.parent
            sidecar_paths = [path.with_name(OCCUPANCY_FILENAME)]
        elif path.parent in sampled_directories:  # For example the mesh that was sampled.
            continue
        elif extension == ".pts":
            category_directory = path.parent.parent
            if path.parent.name == "points" and path.parent != directory:
                shape_path = category_directory / path.stem
            label_path = f"points_label/{path.stem}.seg"
            sidecar_paths = [category_directory / label_path, category_directory / "expert_verified" / label_path]
        elif extension not in MESH_EXTENSIONS + SCENE_EXTENSIONS and not _is_shapenet_part_table(path):
            continue
        split_ids = read_split_ids(shape_path.absolute().parent, split) if split else None
        if split_ids is not None and shape_path.name not in split_ids:
            continue
        name = directory.resolve().name if shape_path == directory else shape_path.relative_to(directory).as_posix()
        if name in entries:
            name = path.relative_to(directory).as_posix()
        entries[name] = DatasetEntry(name, (path, *filter(Path.is_file, sidecar_paths)))
    return list(entries.values())


def _read_split_ids(category_directory: Path, split: str) -> set[str] | None:
    """Return the ids of a category's shapes in `split`, or None if the dataset does not list them."""
    occupancy_networks_list = category_directory / f"{split}.lst"
    shapenet_part_list = category_directory.parent / f"train_test_split/shuffled_{split}_file_list.json"
    try:
        if occupancy_networks_list.is_file():
            return set(occupancy_networks_list.read_text("utf-8-sig").split())
        if shapenet_part_list.is_file():
            paths = map(Path, json.loads(shapenet_part_list.read_bytes()))
            return {path.name for path in paths if path.parent.name == category_directory.name}
    except (ValueError, TypeError) as error:
        raise ProgripError(f"The list of the {split} split of {category_directory} cannot be read: {error}") from error
    return None


def _is_shapenet_part_table(path: Path) -> bool:
    if path.suffix.lower() != ".txt":
        return False
    try:
        with path.open("rb") as file:
            values = [float(token) for token in file.readline(MAX_LINE_BYTES).split()]
    except (OSError, ValueError):
        return False
    return len(values) == SHAPENET_PART_COLUMN_COUNT
