"""Array type aliases, and vectorized index and vector operations."""

from collections.abc import Callable
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

# The aliases tell the reader the dtype kind. The scalar type is Any, because numpy's stubs widen the dtype of ordinary
# arithmetic and would demand a cast on most lines.
FloatArray: TypeAlias = NDArray[Any]
IntArray: TypeAlias = NDArray[Any]
BoolArray: TypeAlias = NDArray[Any]

BLOCK_SIZE = 1 << 13  # Number of rows whose temporaries fit in a core's cache.
TINY = 1e-300  # Lower bound for a float64 denominator.
CYCLIC_NEXT = np.array([1, 2, 0])
CYCLIC_PREVIOUS = np.array([2, 0, 1])

_GOLDEN_RATIO_CONJUGATE = 0.6180339887
_MAX_BINS_PER_KEY = 8  # Up to this ratio of the largest key to the key count, counting is faster than sorting.


def concatenate_ranges(starts: IntArray, counts: IntArray) -> IntArray:
    """Return the concatenation of `arange(start, start + count)` over (N,) starts and counts, as int64."""
    output_starts = np.cumsum(counts, dtype=np.int64) - counts
    indices = np.arange(counts.sum(dtype=np.int64), dtype=np.int64)
    indices += np.repeat(starts - output_starts, counts)
    return indices


def factorize_keys(keys: IntArray) -> tuple[IntArray, IntArray]:
    """Compute `np.unique(keys, return_inverse=True)`, in linear time if the keys are dense indices.

    Returns:
        The unique keys in ascending order, and the index of each key among them, in the shape of `keys`.
    """
    if keys.dtype.kind != "i" or not keys.size or keys.min() < 0 or keys.max() > _MAX_BINS_PER_KEY * keys.size:
        unique_keys, inverse = np.unique(keys, return_inverse=True)
        return unique_keys, inverse.reshape(keys.shape)
    is_present = np.bincount(keys.ravel()) > 0
    ranks = np.cumsum(is_present, dtype=np.int64) - 1
    return np.flatnonzero(is_present), ranks.take(keys)


def find_distinct_rows(table: np.ndarray) -> tuple[IntArray, IntArray]:
    """Group the N > 0 rows of `table` by their bytes, or by their text if they hold objects.

    Returns:
        The index of the first row with each distinct value (D,), and each row's index among those (N,).
    """
    rows = np.ascontiguousarray(table.astype(str) if table.dtype == object else table).reshape(len(table), -1)
    keys = rows.view(np.dtype((np.void, rows[0].nbytes)))[:, 0]
    _, first_rows, inverse = np.unique(keys, return_index=True, return_inverse=True)
    return first_rows, inverse


def apply_blockwise(function: Callable[..., np.ndarray], *arrays: np.ndarray) -> np.ndarray:
    """Evaluate a row-wise `function(*arrays)` on blocks of rows, which bounds the size of its temporaries."""
    first_block = function(*(array[:BLOCK_SIZE] for array in arrays))
    row_count = len(arrays[0])
    if row_count <= BLOCK_SIZE:
        return first_block
    result = np.empty((row_count, *first_block.shape[1:]), first_block.dtype)
    result[:BLOCK_SIZE] = first_block
    for start in range(BLOCK_SIZE, row_count, BLOCK_SIZE):
        rows = slice(start, start + BLOCK_SIZE)
        result[rows] = function(*(array[rows] for array in arrays))
    return result


def dot(a: FloatArray, b: FloatArray) -> FloatArray:
    """Compute dot products along the last axis, with broadcasting."""
    return np.einsum("...d,...d->...", a, b)


def cross(u: FloatArray, v: FloatArray) -> FloatArray:
    """Compute cross products of (..., 3) vectors without the overhead of `np.cross`, which dominates small arrays."""
    return u.take(CYCLIC_NEXT, -1) * v.take(CYCLIC_PREVIOUS, -1) - u.take(CYCLIC_PREVIOUS, -1) * v.take(CYCLIC_NEXT, -1)


def compute_norms(vectors: FloatArray) -> FloatArray:
    """Compute Euclidean norms along the last axis, several times faster than `np.linalg.norm`."""
    return np.sqrt(np.einsum("...i,...i", vectors, vectors))


def normalize_vectors(vectors: FloatArray) -> FloatArray:
    """Scale vectors to unit length along the last axis. A zero vector stays zero."""
    return vectors / np.maximum(compute_norms(vectors), TINY)[..., None]


def select_quasirandom_indices(count: int, max_count: int) -> IntArray:
    """Select at most `max_count` indices below `count`, aperiodically so that they cannot alias with a regular mesh."""
    if count <= max_count:
        return np.arange(count, dtype=np.int64)
    return (np.arange(max_count) * _GOLDEN_RATIO_CONJUGATE % 1 * count).astype(np.int64)
