"""Tunes glibc's allocator in a server process, so that the memory of large requests goes back to the system."""

import ctypes
import platform

from perdure._shared.limits import MIB

# The numbers of mallopt's parameters, from malloc.h.
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD, _M_ARENA_MAX = -1, -3, -8


def configure_allocator() -> None:
    """Tune the allocator, or do nothing if the C library is not glibc. Call this before any thread starts."""
    if platform.libc_ver()[0] != "glibc":
        return

    mallopt = ctypes.CDLL(None).mallopt
    # Use one arena. Otherwise each of the threads that a request passes through would keep the memory that it freed.
    mallopt(_M_ARENA_MAX, 1)
    # Set both thresholds explicitly. Otherwise glibc raises them by itself, up to 32 and 64 MiB, and freed large
    # requests stay in the heap.
    mallopt(_M_MMAP_THRESHOLD, 4 * MIB)
    mallopt(_M_TRIM_THRESHOLD, 16 * MIB)
