"""The first-use check: the binaries that will run against the oracle, on a small random weight.

It uses the driver's memory and a stream of its own. So it needs no framework, and may run while
the caller captures a CUDA graph.
"""

import copy
import hashlib
from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import Path

import numpy as np
from triton.runtime.cache import get_cache_manager

from qregistry.base.arrays import FLOATS, Array
from qregistry.kernels.cuda import driver, launch
from qregistry.kernels.cuda.driver_runtime import DriverRuntime
from qregistry.kernels.dispatch import KernelFailure, is_rechecking
from qregistry.kernels.matmul.reference import MatmulKernel, MatmulSpec
from qregistry.kernels.matmul.samples import distance, mismatch, sample, shrunk
from qregistry.layout import TILE

from .expansion import Expander, Gradient
from .pipeline import Pipeline


def check_pipeline(pipeline: Pipeline, rows: int) -> Pipeline:
    """Raise `KernelFailure` if the pipeline computes wrong results for about this many rows."""

    def measure() -> float:
        limit = (4 if pipeline.experts else 2) * pipeline.product.block_rows
        problem, *arguments = sample(shrunk(pipeline.problem), min(max(rows, 8), limit) - 1)
        small = copy.copy(pipeline)
        small.n, small.experts = problem.layout.n, problem.layout.experts
        small.product = pipeline.product.crowded()
        return distance(run(small, *arguments), reference(problem, *arguments))

    _judge(pipeline.problem, pipeline.kernels(), measure)
    return pipeline


def check_helper(helper: Expander | Gradient) -> MatmulKernel:
    """Raise `KernelFailure` if the helper's one method is wrong."""

    def measure() -> float:
        problem, _, buffers, _, owners = sample(shrunk(helper.problem), 70)
        small, layout = copy.copy(helper), problem.layout
        with DriverRuntime(problem.device) as bare:
            small.layout, small.runtime, oracle = layout, bare, MatmulKernel(problem, bare)
            blocks = bare.upload_all(buffers)
            if isinstance(small, Expander):
                first = {name: a[0] for name, a in buffers.items()} if layout.experts else buffers
                found = small.expand(blocks, TILE, layout.n)
                return distance(found, oracle.expand(first, TILE, layout.n))
            dy = np.random.default_rng(0).normal(size=(70, layout.n)).astype(FLOATS[problem.dtype])
            found = bare.array(small.input_gradient(bare.upload(dy), blocks, bare.upload(owners)))
            return distance(found.astype(np.float32), oracle.input_gradient(dy, buffers, owners))

    _judge(helper.problem, [helper.kernel], measure)
    return helper


def _judge(
    problem: MatmulSpec, kernels: list[launch.Launcher], measure: Callable[[], float]
) -> None:
    # A kernel's identity covers its source, its constants, the target and the compiler.
    key = repr([driver.open_gpu(problem.device).name, *(kernel.identity for kernel in kernels)])
    store = get_cache_manager(hashlib.sha256(key.encode()).hexdigest())
    if not is_rechecking() and (path := store.get_file("verdict")):
        verdict = Path(path).read_text()
    else:
        verdict = mismatch(problem, measure()) or "passed"
        with suppress(OSError):  # a full disk only means checking again next time
            store.put(verdict, "verdict", binary=False)
    if verdict != "passed":
        raise KernelFailure(verdict)


def run(pipeline: Pipeline, x: Array, buffers: Mapping, bias: Array, owners: Array) -> np.ndarray:
    """A pipeline's result for numpy arrays."""
    with DriverRuntime(pipeline.problem.device) as bare:
        blocks = bare.upload_all(buffers)
        y = pipeline(bare, bare.upload(x), blocks, bare.upload(bias), bare.upload(owners))
        return bare.array(y).astype(np.float32)


def reference(problem: MatmulSpec, x: Array, buffers: Mapping, bias: Array, owners: Array) -> Array:
    return MatmulKernel(problem, DriverRuntime(problem.device))(x, buffers, bias, owners)
