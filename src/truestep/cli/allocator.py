"""How the process gets memory from the system. That is the whole process's affair, so only the command line sets it."""

import ctypes
import os
import platform

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3  # from glibc's malloc.h
_USERS_OWN = ("GLIBC_TUNABLES", "MALLOC_TRIM_THRESHOLD_", "MALLOC_MMAP_THRESHOLD_")


def tune_allocator() -> None:
    """Keep what a micro-batch frees for the next one, which would otherwise fault every page in again.

    It must come before torch is imported.
    """
    if platform.libc_ver()[0] != "glibc":
        return
    # Arrow's own allocator reserves a gigabyte of addresses, which under `ulimit -v` torch would then lack.
    os.environ.setdefault("ARROW_DEFAULT_MEMORY_POOL", "system")
    if os.path.isdir("/sys/kernel/mm/transparent_hugepage"):
        os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")
    if not any(name in os.environ for name in _USERS_OWN):
        libc = ctypes.CDLL(None)
        libc.mallopt(_M_MMAP_THRESHOLD, 32 * 2**20)  # the most that it takes
        libc.mallopt(_M_TRIM_THRESHOLD, 2**31 - 1)
