"""Running the first-use checks afresh, for a report on a device."""

from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import get_args

import numpy as np

from .arrays import Tensor
from .cache import kernels as cache
from .cache.codec import Codec
from .kernels import problem_for, product_for
from .kernels.dispatch import Verdict, rechecking
from .kernels.runtime import Runtime
from .layout import Layout
from .scheme import CacheScheme, CacheType, Scheme, Shape
from .training.operands import operands_for
from .training.params import Quantizer

ROWS = (1, 16, 64, 4096)  # between them they meet every family
EXPERTS = 8


def check_kernels(
    runtime: Runtime,
    like: Tensor,
    dtype: str,
    schemes: Mapping[str, Scheme],
    shape: Shape = (4096, 4096),
) -> list[tuple[str, Verdict]]:
    """The verdict on each kernel that would serve on the device of `like`, with its case.

    A kernel that fails is followed by the one that takes its place. No stored verdict is used, and
    nothing warns.
    """
    found = []
    for case, check in _cases(runtime, like, dtype, schemes, shape):
        with rechecking() as verdicts:
            check()
        found += [(case, verdict) for verdict in dict.fromkeys(verdicts)]
    return found


def _cases(
    runtime: Runtime, like: Tensor, dtype: str, schemes: Mapping[str, Scheme], shape: Shape
) -> Iterator[tuple[str, Callable[[], object]]]:
    device = runtime.device(like)
    for name, scheme in schemes.items():
        for case, experts in ((name, 0), (f"{name}, experts", EXPERTS)):
            layout = Layout.plan(scheme.for_dtype(dtype), shape).stacked(experts)
            yield case, partial(_matmul, runtime, like, dtype, layout)
    for kind in get_args(CacheType):
        stored = CacheScheme(kind)
        codec = Codec(stored, 128, 1 + stored.zero_point)
        problem = cache.Problem((codec, codec), 4, device, dtype)
        yield kind, partial(cache.kernel_for, problem, runtime, like)
    yield "nvfp4", partial(_training, runtime, like, dtype)


def _matmul(runtime: Runtime, like: Tensor, dtype: str, layout: Layout) -> None:
    product = product_for(problem_for(layout, runtime.device(like), dtype, "auto"), runtime)
    for rows in ROWS:
        product.prepare(like, rows)


def _training(runtime: Runtime, like: Tensor, dtype: str) -> None:
    operands, quantizer = operands_for(runtime, runtime.device(like), dtype), Quantizer()
    matrix = runtime.tensor(np.ones((32, 32), np.float32), like, dtype)
    rowwise, columnwise = operands.quantize(matrix, quantizer, ["operand", "packed"], [0, 0])
    operands.multiply(rowwise, operands.expand(columnwise, quantizer, 32), None, dtype)  # type: ignore[arg-type]
