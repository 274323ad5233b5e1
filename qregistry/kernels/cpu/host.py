"""What this processor can do."""

from functools import cache

import llvmlite.binding
import numba


@cache
def features() -> list[str]:
    """LLVM's flags, such as `+avx2` and `-avx512f`, for the processor that numba compiles for."""
    chosen = numba.config.CPU_FEATURES
    if chosen is None:
        chosen = llvmlite.binding.get_host_cpu_features().flatten()
    return chosen.split(",")


def vendor_plan(dtype: str, pairs: bool) -> tuple[float, str]:
    """From how many rows, and in which type, the vendor's matmul beats decoding in registers."""
    if dtype == "bfloat16" and "+avx512bf16" in features():
        if "+amx-bf16" in features():
            return 24, dtype
        return 128 if pairs else 40, dtype
    wide_amd = {"+avx512f", "+sse4a"} <= set(features())  # where MKL leaves AVX-512 unused
    return float("inf") if wide_amd else 128, "float32"
