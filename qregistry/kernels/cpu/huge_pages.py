"""Putting memory that every token reads on huge pages, where Linux gives those only on request.

A miss in the TLB stalls a stream of reads, most of all in a virtual machine: on small pages a
token takes a tenth longer.
"""

import ctypes
import math
from collections import Counter
from collections.abc import Callable, Iterable
from functools import cache
from pathlib import Path

from qregistry.base.arrays import Tensor

SETTINGS = Path("/sys/kernel/mm/transparent_hugepage")
PAGE = 2 << 20
LEAST_USED = PAGE * 3 // 4  # the rest of a page may have been free memory until now
FOR_NEW_MEMORY, MOVE_NOW = 14, 25  # MADV_HUGEPAGE, and MADV_COLLAPSE from Linux 6.1 on


@cache
def _madvise() -> Callable[[int, int, int], int] | None:
    try:
        is_on_request = "[madvise]" in (SETTINGS / "enabled").read_text()
        if not is_on_request or int((SETTINGS / "hpage_pmd_size").read_text()) != PAGE:
            return None
    except OSError:
        return None
    function = ctypes.CDLL(None).madvise
    function.argtypes = ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int
    return function


def prefer_huge_pages(tensors: Iterable[Tensor]) -> None:
    """No address or value changes, and a refusal costs only speed."""
    if not (madvise := _madvise()):
        return
    used = Counter[int]()
    for start, size in {
        (tensor.data_ptr(), math.prod(tensor.shape) * tensor.itemsize) for tensor in tensors
    }:
        for page in range(start - start % PAGE, start + size, PAGE):
            used[page] += min(start + size, page + PAGE) - max(start, page)
    for page, size in used.items():
        if size >= LEAST_USED:
            madvise(page, PAGE, FOR_NEW_MEMORY)
            madvise(page, PAGE, MOVE_NOW)
