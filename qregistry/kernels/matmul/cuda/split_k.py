"""Several programs share one tile's K. The last to finish adds their sums, in a fixed order."""

# mypy: disable-error-code="no-untyped-def, annotation-unchecked"

from functools import partial

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from qregistry.base.arrays import Tensor
from qregistry.kernels.cuda import driver
from qregistry.kernels.dispatch import with_memory_retry
from qregistry.kernels.runtime import Device, Runtime

TYPES = {"PARTS": "*fp32:16", "ARRIVED": "*i32:16"}
MAX_SPLIT = 8

barrier = getattr(gl, "barrier", None) or gl.thread_barrier  # renamed after Triton 3.6


@gluon.jit
def join_parts(total, PARTS, ARRIVED, slot, part, SPLIT: gl.constexpr):
    """Whether this part of K arrived last, and then the sum of all parts."""
    C: gl.constexpr = total.type.layout
    BN: gl.constexpr = total.shape[0]
    BM: gl.constexpr = total.shape[1]
    n = gl.arange(0, BN, gl.SliceLayout(1, C))[:, None]
    m = gl.arange(0, BM, gl.SliceLayout(0, C))[None, :]
    within = (n // 8 * (BM // 8) + m // 8) * 64 + n % 8 * 8 + m % 8
    parts = PARTS + slot * (SPLIT * BN * BM)
    gl.store(parts + part * (BN * BM) + within, total)
    barrier()
    last = gl.atomic_add(ARRIVED + slot, 1, sem="acq_rel") == SPLIT - 1
    total = gl.zeros_like(total)
    if last:
        for _ in range(SPLIT):  # unrolled, its loads would not fit in the registers
            total += gl.load(parts + within, cache_modifier=".cg")
            parts += BN * BM
        gl.store(ARRIVED + slot, 0)
    return last, total


def workspace(
    runtime: Runtime, like: Tensor, device: Device, stream: int, sums: int
) -> tuple[Tensor, int]:
    """PARTS, which the caller holds until it has launched, and ARRIVED."""
    counters = partial(driver.open_gpu(device).counters, stream)
    return runtime.empty(like, (sums,), "float32"), with_memory_retry(counters, device, runtime)
