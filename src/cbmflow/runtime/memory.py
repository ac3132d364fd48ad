"""Hand freed memory back to the system. Each allocator keeps its own, so the peaks of the steps would add up."""

import ctypes

import pyarrow as pa

_trim = getattr(ctypes.pythonapi, "malloc_trim", None)
"""Only glibc has it."""


def release_memory() -> None:
    pa.default_memory_pool().release_unused()
    if _trim:
        _trim(0)
