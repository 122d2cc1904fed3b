"""Preparing a directory of meshes or point clouds in parallel, and caching the prepared shapes on disk."""

import hashlib
import math
import os
import signal
import threading
import time
import zlib
from collections.abc import Callable, Generator, Sequence
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from contextlib import closing
from functools import partial
from multiprocessing import get_context, parent_process
from multiprocessing.process import BaseProcess
from pathlib import Path
from typing import cast

import numpy as np
from safetensors.numpy import save
from tqdm import tqdm

from progrip_core.data.discovery import DatasetEntry, discover_entries
from progrip_core.data.readers import MeshReader, PreparedShape, read_mesh, read_shape
from progrip_core.errors import ProgripError
from progrip_core.files import write_atomically
from progrip_core.geometry.arrays import IntArray

MAX_DEFAULT_JOB_COUNT = 8
CACHE_FORMAT = "progrip-shape"
CACHE_VERSION = "1"
STORED_DTYPES = {
    "points": np.float32,
    "normals": np.float16,
    "queries": np.float32,
    "inside": bool,
    "labels": np.int32,
    "to_file": np.float64,
}
CacheEntry = tuple[DatasetEntry, Path]  # A dataset entry and its cache file.


class ShapeDataset(Sequence[PreparedShape]):
    """Prepared shapes that are read from the cache on each access, so memory does not grow with their number."""

    def __init__(self, cache_entries: list[CacheEntry]) -> None:
        """Wrap entries whose cache files exist."""
        self.cache_entries = cache_entries

    def __len__(self) -> int:
        """Return the number of shapes."""
        return len(self.cache_entries)

    def __getitem__(self, index: int) -> PreparedShape:  # pyrefly: ignore[bad-override]
        """Read a shape from the cache. Raises ProgripError if its cache file is damaged."""
        # This imports torch, which would delay each worker process of `prepare_dataset` by seconds.
        from progrip_core.models.tensor_file import TensorFileFormat

        entry, cache_path = self.cache_entries[index]
        cache_format = TensorFileFormat(CACHE_FORMAT, CACHE_VERSION, "a prepared shape", "Remove it to recompute it")
        tensors, _ = cache_format.read(cache_path)
        arrays = {name: tensor.numpy() for name, tensor in tensors.items()}
        arrays["normals"] = arrays["normals"].astype(np.float32)
        return PreparedShape(entry.name, entry.files[0], **arrays)

    @property
    def names(self) -> list[str]:
        """The name of each shape."""
        return [entry.name for entry, _ in self.cache_entries]

    def subset(self, indices: Sequence[int] | IntArray) -> "ShapeDataset":
        """Return the shapes at `indices`."""
        return ShapeDataset([self.cache_entries[index] for index in indices])

    def split(self, held_out_count: int) -> tuple["ShapeDataset", "ShapeDataset"]:
        """Return the remaining and the held-out shapes, ordered by a hash of their names, which is reproducible."""
        order = np.argsort([zlib.crc32(os.fsencode(name)) for name in self.names], kind="stable")
        return self.subset(order[held_out_count:]), self.subset(order[:held_out_count])


def get_default_cache_directory() -> Path:
    """Return the directory for prepared shapes in the user's XDG cache."""
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "progrip" / "shapes"


def validate_dataset_directory(directory: Path) -> None:
    """Raise ProgripError if `directory` is not a directory."""
    if not directory.is_dir():
        raise ProgripError(f"There is no directory at {directory}")


def prepare_dataset(
    directory: Path,
    cache_directory: Path | None = None,
    job_count: int | None = None,
    reader: MeshReader = read_mesh,
    log: Callable[[str], None] = tqdm.write,
    deadline: float = math.inf,
    split: str | None = None,
) -> ShapeDataset:
    """Prepare the shapes below `directory` that are new or modified. An invalid file is logged and skipped.

    Args:
        directory: Root of the dataset.
        cache_directory: Defaults to `get_default_cache_directory()`.
        job_count: Number of worker processes. Defaults to one per core, up to MAX_DEFAULT_JOB_COUNT.
        reader: Reads one mesh file. It must be picklable.
        log: Receives a message for each skipped file.
        deadline: After this `time.monotonic()`, unread files are left out, provided that there is one shape.
        split: "train", "val" or "test", applied where the dataset lists its splits.

    Raises:
        ProgripError: If no shape can be read, or the cache cannot be written.
    """
    validate_dataset_directory(directory)
    cache_directory = cache_directory or get_default_cache_directory()
    try:
        cache_directory.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise ProgripError(f"Cannot create the cache directory {cache_directory}: {error.strerror}") from error
    cache_entries = [
        (entry, cache_directory / compute_cache_filename(entry, reader)) for entry in discover_entries(directory, split)
    ]
    # Sorted by hash, so that the shapes that are read before the deadline are an unbiased sample.
    uncached = sorted(((entry, path) for entry, path in cache_entries if not path.exists()), key=lambda pair: pair[1])
    has_shape = len(uncached) < len(cache_entries)
    job_count = job_count or min(os.cpu_count() or 1, MAX_DEFAULT_JOB_COUNT)
    with closing(_cache_shapes(uncached, reader, job_count)) as error_messages:
        for index, (entry, _) in enumerate(tqdm(uncached, "Preparing", disable=None if uncached else True)):
            if has_shape and time.monotonic() > deadline:
                error_messages.close()  # Waits for the files that are being read.
                unread_count = sum(not path.exists() for _, path in uncached[index:])
                log(f"There was no time to read {unread_count} of {len(cache_entries)} files. The next run continues")
                break
            if error_message := next(error_messages):
                log(f"Skipped {entry.files[0].relative_to(directory)}: {error_message}")
            else:
                has_shape = True
    shapes = ShapeDataset([(entry, path) for entry, path in cache_entries if path.exists()])
    if not shapes:
        raise ProgripError(f"{directory} holds no shape that can be read")
    return shapes


def compute_cache_filename(entry: DatasetEntry, reader: MeshReader) -> str:
    """Hash the entry's paths, sizes and modification times, and the reader's name.

    Stored fine-tuning checkpoints include these names in their run id, so the hashed string must not change.
    """
    key: list = [(path.resolve(), path.stat().st_size, path.stat().st_mtime_ns) for path in entry.files]
    if reader is not read_mesh:
        key.append(reader.__name__)
    return f"{hashlib.sha256(repr((CACHE_VERSION, key)).encode()).hexdigest()[:32]}.safetensors"


def _cache_shapes(pending: list[CacheEntry], reader: MeshReader, job_count: int) -> Generator[str | None, None, None]:
    """Yield each entry's error message or None, in order. After a crash, a single worker isolates the file."""
    cache_shape = partial(_cache_shape, reader=reader)
    if job_count == 1 and reader is read_mesh:
        yield from map(cache_shape, pending)
        return
    worker_count = job_count
    while pending:
        pool = ProcessPoolExecutor(min(worker_count, len(pending)), get_context("spawn"), initialize_worker)
        try:
            for error_message in pool.map(cache_shape, pending):
                pending = pending[1:]
                yield error_message
        except BrokenProcessPool:
            if worker_count == 1:
                pending = pending[1:]
                yield "reading it crashed. It may be damaged, or too large for the memory"
            worker_count = job_count if worker_count == 1 else 1
        finally:
            pool.shutdown(cancel_futures=True)


def initialize_worker() -> None:
    """Leave Ctrl-C to the parent, and exit when the parent is killed instead of waiting forever."""

    def exit_with_parent() -> None:
        cast(BaseProcess, parent_process()).join()
        os._exit(1)

    signal.signal(signal.SIGINT, signal.SIG_IGN)
    threading.Thread(target=exit_with_parent, daemon=True).start()


def _cache_shape(cache_entry: CacheEntry, reader: MeshReader) -> str | None:
    """Prepare one shape and write its cache file. Return an error message if the input is invalid."""
    entry, cache_path = cache_entry
    try:
        shape = read_shape(entry, reader)
    except Exception as error:  # Parsers raise arbitrary exceptions, and one invalid file must not end the run.
        return str(error) if isinstance(error, ProgripError) else f"it cannot be read ({error})"
    arrays = {
        name: np.ascontiguousarray(values, dtype)
        for name, dtype in STORED_DTYPES.items()
        if (values := getattr(shape, name)) is not None
    }
    # Another process may have written the file meanwhile. Windows cannot replace it while it is memory-mapped.
    try:
        if not cache_path.exists():
            write_atomically(cache_path, save(arrays, {"format": CACHE_FORMAT, "version": CACHE_VERSION}))
    except ProgripError:
        if not cache_path.exists():
            raise
    return None
