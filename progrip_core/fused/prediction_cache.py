"""The cache of the network's predictions: one entry for each fused object of the last run. It imports no torch."""

from collections.abc import Callable, Hashable
from typing import Any, TypeVar

MAX_ENTRY_COUNT = 16  # An entry takes about 80 MB.

Value = TypeVar("Value")


class RunCache:
    """A bounded cache for runs that request the same keys in the same order."""

    def __init__(self, max_entry_count: int) -> None:
        """Create an empty cache."""
        self._max_entry_count = max_entry_count
        self._current: dict[Hashable, Any] = {}  # Requested since the last `end_run`.
        self._previous: dict[Hashable, Any] = {}

    def get_or_compute(self, key: Hashable, compute: Callable[[], Value]) -> Value:
        """Return the value of `key`, and call `compute` if it is not cached."""
        if key in self._previous:
            self._current[key] = self._previous.pop(key)
        elif key not in self._current:
            if len(self._current) + len(self._previous) == self._max_entry_count:
                # The newest entry is evicted. With LRU, a run that exceeds the capacity would never have a hit.
                (self._previous or self._current).popitem()
            self._current[key] = compute()
        return self._current[key]

    def end_run(self) -> None:
        """Evict the entries that have not been requested since the previous call."""
        self._previous = self._current
        self._current = {}

    def clear(self) -> None:
        """Evict all entries."""
        self._previous = {}
        self._current = {}


PREDICTION_CACHE = RunCache(MAX_ENTRY_COUNT)
