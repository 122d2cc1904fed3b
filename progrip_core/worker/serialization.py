"""The message format between Blender and the worker: one line of JSON, then the raw arrays. Nothing is pickled."""

import dataclasses
import json
import pkgutil
from pathlib import Path
from typing import Any

import numpy as np

from progrip_core.errors import ProgripError

PROTOCOL_VERSION = 1


def write_message(value: Any, path: Path) -> None:
    """Write arrays, the core's dataclasses, and lists, tuples and dicts of them. Shared references are preserved."""
    arrays: list[np.ndarray] = []
    object_indices: dict[int, int] = {}

    def encode(item: Any) -> Any:
        if id(item) in object_indices:
            return {"same": object_indices[id(item)]}
        if isinstance(item, np.ndarray):
            arrays.append(item)
            node: dict[str, Any] = {"array": item.dtype.str, "shape": item.shape}
        elif dataclasses.is_dataclass(item):
            fields = {field.name: encode(getattr(item, field.name)) for field in dataclasses.fields(item)}
            node = {"class": f"{type(item).__module__}:{type(item).__name__}", "fields": fields}
        elif isinstance(item, dict):
            return {"dict": [[encode(key), encode(entry)] for key, entry in item.items()]}
        elif isinstance(item, tuple):
            return {"tuple": [encode(entry) for entry in item]}
        elif isinstance(item, list):
            return [encode(entry) for entry in item]
        else:
            return item.item() if isinstance(item, np.generic) else item
        object_indices[id(item)] = len(object_indices)
        return node

    header = json.dumps({"version": PROTOCOL_VERSION, "value": encode(value)})
    with path.open("wb") as file:
        file.write(header.encode() + b"\n")
        file.writelines(np.ravel(array).data for array in arrays)
    arrays.clear()  # `encode` is in a reference cycle, which would keep the arrays alive until garbage collection.


def read_message(path: Path) -> Any:
    """Read a value that `write_message` wrote. Raises ProgripError if the message is damaged or of another version."""
    objects: list[Any] = []

    def decode(node: Any) -> Any:
        match node:
            case {"same": index}:
                return objects[index]
            case {"array": dtype, "shape": shape}:
                array = np.empty(shape, dtype)
                if array.dtype.kind not in "biuf" or file.readinto(array.reshape(-1).data) != array.nbytes:
                    raise ProgripError("The worker's message is damaged")
                objects.append(array)
            case {"class": name, "fields": fields}:
                objects.append(_resolve_core_dataclass(name)(**{key: decode(entry) for key, entry in fields.items()}))
            case {"dict": pairs}:
                return {decode(key): decode(entry) for key, entry in pairs}
            case {"tuple": entries}:
                return tuple(map(decode, entries))
            case list():
                return list(map(decode, node))
            case _:
                return node
        return objects[-1]

    with path.open("rb") as file:
        header = json.loads(file.readline())
        if header["version"] != PROTOCOL_VERSION:
            raise ProgripError("The worker is from another version of ProGRIP: restart Blender")
        value = decode(header["value"])
    objects.clear()  # As in `write_message`.
    return value


def _resolve_core_dataclass(name: str) -> type:
    resolved = pkgutil.resolve_name(name) if name.startswith("progrip_core.") else None
    if not (isinstance(resolved, type) and dataclasses.is_dataclass(resolved)):
        raise ProgripError(f"The worker's message names {name!r}, which is not ProGRIP's data")
    return resolved
