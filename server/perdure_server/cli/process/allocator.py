"""Sets up glibc's allocator for a process that only serves, so that large requests leave little memory behind."""

import ctypes
import platform

from perdure._shared.limits import MIB

# The numbers of mallopt's parameters, from malloc.h.
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD, _M_ARENA_MAX = -1, -3, -8


def configure_allocator() -> None:
    """Call this before any thread starts. It does nothing with another C library."""
    if platform.libc_ver()[0] != "glibc":
        return

    mallopt = ctypes.CDLL(None).mallopt
    # Otherwise each thread keeps what it has freed, and a request passes through several threads.
    mallopt(_M_ARENA_MAX, 1)
    # Otherwise these grow to 32 and 64 MiB, and freed copies of the largest requests stay in the heap.
    mallopt(_M_MMAP_THRESHOLD, 4 * MIB)
    mallopt(_M_TRIM_THRESHOLD, 16 * MIB)
