"""The first-use check: the binaries that will run against the oracle, on a small random weight.

It uses the driver's memory and a stream of its own. So it needs no framework, and may run while
the caller captures a CUDA graph.
"""

import copy
from collections.abc import Mapping

import numpy as np

from qregistry.base.arrays import FLOATS, Array
from qregistry.kernels.cuda.driver_runtime import DriverRuntime
from qregistry.kernels.cuda.verdicts import check_once
from qregistry.kernels.dispatch import compare
from qregistry.kernels.matmul.check import sample, shrunk, tolerance
from qregistry.kernels.matmul.reference import MatmulKernel, MatmulSpec

from .expansion import GRADIENT_ROWS, Gradient
from .pipeline import Pipeline


def check_pipeline(pipeline: Pipeline, rows: int) -> None:
    """Raise `Mismatch` if the pipeline computes wrong results for about this many rows."""

    def check() -> None:
        limit = (4 if pipeline.experts else 2) * pipeline.variant.block_rows
        spec, x, buffers, bias, owners = sample(shrunk(pipeline.spec), min(max(rows, 8), limit) - 1)
        small = copy.copy(pipeline)
        small.n, small.experts = spec.layout.n, spec.layout.experts
        small.variant = pipeline.variant.crowded()
        found = run(small, x, buffers, bias, owners)
        compare("results", found, reference(spec, x, buffers, bias, owners), tolerance(spec))

    check_once(pipeline.kernels(), check)


def check_gradient(gradient: Gradient) -> None:
    def check() -> None:
        rows = GRADIENT_ROWS + 6
        spec, _, buffers, _, owners = sample(shrunk(gradient.spec), rows)
        dy = np.random.default_rng(0).normal(size=(rows, spec.layout.n)).astype(FLOATS[spec.dtype])
        with DriverRuntime(spec.device) as runtime:
            small = copy.copy(gradient)
            small.layout, small.runtime = spec.layout, runtime
            blocks = runtime.upload_all(buffers)
            dx = small.input_gradient(runtime.upload(dy), blocks, runtime.upload(owners))
            oracle = MatmulKernel(spec, runtime)
            expected = oracle.input_gradient(dy, buffers, owners)  # type: ignore[arg-type]
            compare("results", runtime.array(dx), runtime.array(expected), tolerance(spec))

    check_once([gradient.kernel], check)


def run(
    pipeline: Pipeline, x: Array, buffers: Mapping, bias: Array, owners: Array | None
) -> np.ndarray:
    """A pipeline's result for numpy arrays."""
    with DriverRuntime(pipeline.spec.device) as runtime:
        upload = runtime.upload
        y = pipeline(runtime, upload(x), runtime.upload_all(buffers), upload(bias), upload(owners))
        return runtime.array(y).astype(np.float32)


def reference(
    spec: MatmulSpec, x: Array, buffers: Mapping, bias: Array, owners: Array | None
) -> Array:
    """To this runtime, numpy's arrays are tensors."""
    runtime = DriverRuntime(spec.device)
    return runtime.array(MatmulKernel(spec, runtime)(x, buffers, bias, owners))  # type: ignore[arg-type]
