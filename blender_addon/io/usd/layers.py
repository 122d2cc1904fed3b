"""Editable copies of the layers of a stage, and their output together with every file that they refer to."""

import os
import shutil
from functools import partial
from itertools import takewhile
from pathlib import Path
from typing import Any

from progrip_core.errors import ProgripError

from ..images import TEXTURE_DIRECTORY_NAME, format_hashed_name
from .openusd import Sdf, Tf, UsdUtils

LAYER_EXTENSIONS = (".usd", ".usda", ".usdc")
IMAGE_EXTENSIONS = (".avif", ".bmp", ".exr", ".hdr", ".jpeg", ".jpg", ".png", ".tga", ".tif", ".tiff", ".webp")
FILENAME_PATTERN_MARKERS = ("<UDIM>", "#")  # Texture tiles and value clip templates.
LIBRARY_FILENAME = "progrip_geometry.usd"


class LayerSet:
    """The files that a root layer depends on, in all variants. The original layers are never modified."""

    def __init__(self, root_layer: Any) -> None:
        """Find the dependencies of `root_layer`."""
        layers, asset_paths, unresolved_paths = UsdUtils.ComputeAllDependencies(root_layer.identifier)
        self.root_path = _get_file_path(root_layer.realPath)
        self.layers: list[Any] = layers
        self.missing_paths = [Path(path) for path in unresolved_paths]
        file_paths = {_get_file_path(path) for path in (*asset_paths, *(layer.realPath for layer in layers))}
        self.dependency_paths = sorted(path for path in file_paths - {self.root_path} if path.is_file())
        self.library = Sdf.Layer.CreateAnonymous()  # For geometry that several layers share.
        self._copies = {layer: _copy_layer(layer) for layer in layers if layer == root_layer or _is_native(layer)}

    def get_editable_copy(self, layer: Any) -> Any:
        """Return the copy of `layer` that is written, or None for a layer in a package or in another format."""
        return self._copies.get(layer)

    def write_files(self, output_path: Path) -> list[Path]:
        """Write the root layer to `output_path` and its dependencies beside it, and return all written paths.

        Raises:
            ProgripError: If a layer cannot be written completely.
        """
        relocator = _AssetRelocator(self.root_path, self.dependency_paths, output_path)
        outputs = {}
        if self.library.rootPrims:
            library_path = relocator.asset_directory / LIBRARY_FILENAME
            relocator.generated_paths[self.library.identifier] = library_path
            outputs[library_path] = self.library
        for layer, copy in self._copies.items():
            source_path = _get_file_path(layer.realPath)
            UsdUtils.ModifyAssetPaths(copy, partial(relocator.relocate_asset, source_path))
            outputs[relocator.destinations[source_path]] = copy
        for path, layer in outputs.items():
            _export_layer(layer, path)
        # Images that native layers refer to are in the texture directory, where other files cannot find them.
        has_foreign_layers = len(self._copies) < len(self.layers)
        copied_paths = {destination: source for source, destination in relocator.texture_paths.items()}
        for source, destination in relocator.destinations.items():
            if destination not in outputs and (has_foreign_layers or source not in relocator.texture_paths):
                copied_paths[destination] = source
        for destination, source in copied_paths.items():
            destination.parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(source, destination)
        return [*outputs, *copied_paths]


class _AssetRelocator:
    """Maps the input's files to output paths: images by content, and other files in their directory structure."""

    def __init__(self, root_path: Path, dependency_paths: list[Path], output_path: Path) -> None:
        self.asset_directory = output_path.with_name(f"{output_path.stem}_assets")
        self._texture_directory = output_path.with_name(TEXTURE_DIRECTORY_NAME)
        self._directories = {path.parent for path in dependency_paths}
        levels = zip(*map(_split_path, self._directories), strict=False)
        self._common_depth = len(list(takewhile(lambda names: len(set(names)) == 1, levels)))
        self.destinations = {path: self._mirror_path(path) for path in dependency_paths} | {root_path: output_path}
        self.texture_paths: dict[Path, Path] = {}
        self.generated_paths: dict[str, Path] = {}  # By the identifier of an anonymous layer.

    def relocate_asset(self, layer_path: Path, asset_path: str) -> str:
        """Return the replacement of an asset path in the layer at `layer_path`. An unresolved path is unchanged."""
        outer_path, bracket, packaged_path = (
            asset_path.partition("[") if _is_packaged(asset_path) else (asset_path, "", "")
        )
        source = Path(os.path.normpath(layer_path.parent / outer_path.replace("\\", "/")))
        if asset_path in self.generated_paths:
            destination = self.generated_paths[asset_path]
        elif source.suffix.lower() in IMAGE_EXTENSIONS and source.is_file():
            if source not in self.texture_paths:
                filename = format_hashed_name(source.stem, source.suffix, source.read_bytes())
                self.texture_paths[source] = self._texture_directory / filename
            destination = self.texture_paths[source]
        elif source in self.destinations:
            destination = self.destinations[source]
        elif source.parent in self._directories and any(marker in source.name for marker in FILENAME_PATTERN_MARKERS):
            destination = self._mirror_path(source)
        else:
            return asset_path
        relative_path = Path(os.path.relpath(destination, self.destinations[layer_path].parent)).as_posix()
        prefix = "" if relative_path.startswith("../") else "./"
        return f"{prefix}{relative_path}{bracket}{packaged_path}"

    def _mirror_path(self, path: Path) -> Path:
        return self.asset_directory.joinpath(*_split_path(path)[self._common_depth :])


def _split_path(path: Path) -> list[str]:
    """Return the components of an absolute path, with the drive as an ordinary directory name."""
    return [path.drive.strip(":\\/"), *path.parts[1:]]


def _is_packaged(asset_path: str) -> bool:
    return asset_path.endswith("]")


def _get_file_path(resolved_path: str) -> Path:
    """Return the file that contains an asset: its outermost package, or else the asset itself."""
    return Path(resolved_path.partition("[")[0] if _is_packaged(resolved_path) else resolved_path)


def _is_native(layer: Any) -> bool:
    return Path(layer.realPath).suffix.lower() in LAYER_EXTENSIONS


def _copy_layer(layer: Any) -> Any:
    copy = Sdf.Layer.CreateAnonymous()
    copy.TransferContent(layer)
    return copy


def _export_layer(layer: Any, path: Path) -> None:
    """Write a layer and open it again, since OpenUSD does not report every write error."""
    path.parent.mkdir(parents=True, exist_ok=True)
    try:
        is_complete = layer.Export(str(path)) and Sdf.Layer.OpenAsAnonymous(str(path), metadataOnly=True)
    except Tf.ErrorException:
        is_complete = False
    if not is_complete:
        raise ProgripError(f"Cannot write all of {path.name}. The disk may be full")
