"""The CPU count, and process-wide tuning of the garbage collector and the memory allocator."""

import atexit
import ctypes
import gc
import os
import platform
import sys

CPU_COUNT_VARIABLE = "HILUM_CORES"
# Parameters of `mallopt`, from malloc.h.
_M_TRIM_THRESHOLD = -1
_M_MMAP_MAX = -4

_is_hilum_process = False  # as opposed to a user's process that imported hilum


def get_cpu_count() -> int:
    """Return the number of processors that this process may use. `HILUM_CORES` overrides it."""
    requested = os.environ.get(CPU_COUNT_VARIABLE, "")
    if requested.isdecimal() and int(requested) > 0:
        return int(requested)
    if hasattr(os, "sched_getaffinity"):
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1


def reduce_garbage_collection() -> None:
    """Collect reference cycles less often. At the default thresholds, that is a third of the import time."""
    gc.set_threshold(50_000)
    atexit.register(_skip_final_collection)


def _skip_final_collection() -> None:
    if "triton" not in sys.modules:  # its bindings would print every uncollected object as a leak
        gc.freeze()


def configure_own_process() -> None:
    """Allow process-wide tuning. Call it only at the entry point of a process that hilum started."""
    global _is_hilum_process
    _is_hilum_process = True
    reduce_garbage_collection()


def keep_freed_memory() -> None:
    """Have glibc reuse the memory of freed arrays, which it otherwise maps anew page by page.

    The setting is process-wide, so this does nothing before `configure_own_process`.
    """
    if _is_hilum_process and platform.libc_ver()[0] == "glibc":
        libc = ctypes.CDLL(None)
        libc.mallopt(_M_TRIM_THRESHOLD, 2**30)
        libc.mallopt(_M_MMAP_MAX, 0)
