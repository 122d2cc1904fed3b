"""Dispatch to the inventory reader of a file's format."""

from pathlib import Path

from ..formats import USD_EXTENSIONS
from ..inventory import Inventory
from .fbx import read_fbx_inventory
from .gltf import read_gltf_inventory
from .three_mf import read_three_mf_inventory


def read_file_inventory(path: Path) -> Inventory:
    """List the features in an exported glTF, FBX, USD or 3MF file."""
    if path.suffix in USD_EXTENSIONS:
        from .usd import read_usd_inventory  # Some builds of Blender have no USD.

        return read_usd_inventory(path)
    return {".fbx": read_fbx_inventory, ".3mf": read_three_mf_inventory}.get(path.suffix, read_gltf_inventory)(path)
