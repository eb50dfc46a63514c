"""Huge pages for large results."""

import ctypes
import functools
import mmap

# Smaller blocks come from malloc's heap, where they are mostly paged in already.
LARGE = 2**22

_advice = getattr(mmap, "MADV_HUGEPAGE", None)  # only Linux needs asking


def advise_huge_pages(address: int, size: int) -> None:
    """Ask for what NumPy asks for by itself and torch does not.

    Faulting in a fresh result 4 KiB at a time can take half as long as computing it.
    """
    if _advice is not None and size >= LARGE:
        skip = -address % mmap.PAGESIZE
        start, length = ctypes.c_void_p(address + skip), ctypes.c_size_t(size - skip)
        _libc().madvise(start, length, _advice)


@functools.cache
def _libc() -> ctypes.CDLL:
    return ctypes.CDLL(None)
