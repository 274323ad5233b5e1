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
    """From how many rows, and in which type, the vendor's matmul beats decoding in registers."""
    if dtype == "bfloat16" and "+avx512bf16" in features():
        if "+amx-bf16" in features():
            return 24, dtype
        return 128 if pairs else 40, dtype
    wide_amd = {"+avx512f", "+sse4a"} <= set(features())  # where MKL leaves AVX-512 unused
    return float("inf") if wide_amd else 128, "float32"
