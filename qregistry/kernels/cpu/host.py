"""What this processor can do, and numba's thread pool on it."""

import threading
from contextlib import nullcontext
from functools import cache
from typing import Any

import llvmlite.binding
import numba

_local = threading.local()


@cache
def features() -> list[str]:
    """LLVM's flags, such as `+avx2` and `-avx512f`, for the processor that numba compiles for."""
    chosen = numba.config.CPU_FEATURES
    if chosen is None:
        chosen = llvmlite.binding.get_host_cpu_features().flatten()
    return chosen.split(",")


def vendor_plan(dtype: str, pairs: bool) -> tuple[float, str]:
    """From how many rows, and in which type, the vendor's product beats decoding in registers."""
    if dtype == "bfloat16" and "+avx512bf16" in features():
        return 24 if "+amx-bf16" in features() else 128 if pairs else 40, dtype
    wide_amd = {"+avx512f", "+sse4a"} <= set(features())  # where MKL leaves AVX-512 unused
    return float("inf") if wide_amd else 128, "float32"


@cache
def pool_guard() -> Any:
    """numba's own thread pool, its choice without OpenMP or TBB, aborts on concurrent calls."""
    # Starting the pool resets the calling thread's OpenMP thread count, which torch shares.
    starter = threading.Thread(target=numba.get_num_threads)
    starter.start()
    starter.join()
    return threading.Lock() if numba.threading_layer() == "workqueue" else nullcontext()


def use_threads(wanted: int) -> int:
    """Size the pool for this thread's next calls, within `NUMBA_NUM_THREADS`."""
    if getattr(_local, "wanted", None) != wanted:
        _local.wanted, _local.threads = wanted, min(wanted, numba.config.NUMBA_NUM_THREADS)
        numba.set_num_threads(_local.threads)
    return _local.threads
