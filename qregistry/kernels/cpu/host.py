"""What this processor can do."""

import os
import sys
from functools import cache

NUMBA_SETTINGS = {"NUMBA_CPU_NAME", "NUMBA_CPU_FEATURES", "NUMBA_ENABLE_AVX"}


def features() -> list[str]:
    """LLVM's flags, such as `+avx2` and `-avx512f`, for the processor that numba compiles for."""
    if "numba" not in sys.modules and not NUMBA_SETTINGS & os.environ.keys():
        return _own_features()  # `explain` cannot wait for numba's import
    from numba.core import codegen, config

    chosen = config.CPU_FEATURES
    return (codegen.get_host_cpu_features() if chosen is None else chosen).split(",")


@cache
def _own_features() -> list[str]:
    import llvmlite.binding

    return llvmlite.binding.get_host_cpu_features().flatten().split(",")


def vendor_plan(dtype: str, pairs: bool) -> tuple[float, str]:
    """From how many rows, and in which type, the vendor's matmul beats our own.

    `pairs` says whether ours multiplies in bfloat16.
    """
    flags = features()
    if dtype == "bfloat16" and "+amx-bf16" in flags:
        return 24, dtype
    if dtype == "bfloat16" and "+avx512bf16" in flags and not pairs:
        return 40, dtype
    return float("inf") if "+fma" in flags else 128, "float32"
