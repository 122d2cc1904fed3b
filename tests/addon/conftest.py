"""These tests render in pytest's own process, where others train. The product never does both in one process."""

from contextlib import suppress

# torch's optimisers import triton, whose LLVM crashes as it loads if a render has loaded Mesa's first.
with suppress(ImportError):
    import triton  # noqa: F401
