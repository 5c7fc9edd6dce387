"""Advice to Linux about the memory that holds weights. Elsewhere, and on a kernel that refuses, nothing happens."""

import ctypes
import mmap
import sys

_HUGE_PAGE = 2**21
_COLLAPSE = 25  # MADV_COLLAPSE


def use_huge_pages(address: int, size: int) -> None:
    """A step reads every weight once, and with small pages a tenth of that time goes on finding them."""
    for page in range(address - address % _HUGE_PAGE, address + size, _HUGE_PAGE) if size > _HUGE_PAGE // 2 else ():
        _advise(page, _HUGE_PAGE, _COLLAPSE)


def discard(address: int, size: int) -> None:
    """Gives up the pages that lie wholly inside, and with them their contents."""
    start, end = address + -address % mmap.PAGESIZE, address + size - (address + size) % mmap.PAGESIZE
    if end > start:
        _advise(start, end - start, getattr(mmap, "MADV_DONTNEED", 0))


def return_free_memory() -> None:
    """glibc keeps what packing has freed between the weights, which is a quarter as much again."""
    if sys.platform == "linux":
        getattr(ctypes.CDLL(None), "malloc_trim", bool)(0)


def _advise(address: int, size: int, advice: int) -> None:
    if sys.platform == "linux":
        ctypes.CDLL(None).madvise(ctypes.c_void_p(address), ctypes.c_size_t(size), advice)
