"""Plain inference on a CPU, straight from a layer to its compiled matmul.

A small layer spends longer in Python than in its kernel. So the checks and choices of a call are
made once for tensors that answer alike, and each call only asks them again.
"""

from collections.abc import Callable, Mapping
from typing import NamedTuple

import torch
from torch import Tensor

from qregistry.backend import Backend, Multiplier
from qregistry.layers.operands import check_bias, check_buffers, fingerprint
from qregistry.layers.packed import kernel_for_input
from qregistry.layout import Layout

_MAX_CALLS = 1 << 14
_is_compiling = torch.compiler.is_compiling
_is_autocasting = torch._C._is_any_autocast_enabled
_is_tracing = torch._C._get_tracing_state


class _Call(NamedTuple):
    launch: Callable[[int, int, int], None] | None
    most_rows: float
    layout: Layout


_calls: dict[int, _Call] = {}  # by fingerprint; it holds no tensors


def multiply_directly(
    backend: Backend,
    packing: Multiplier,
    buffers: Mapping[str, Tensor],
    x: Tensor,
    bias: Tensor | None,
    activations: str,
) -> Tensor | None:
    """A dense layer's result, or None if the call needs anything more than its kernel."""
    if _is_compiling() or type(x) is not Tensor or not x.is_cpu or _is_autocasting():
        return None
    is_learning = x.requires_grad or (bias is not None and bias.requires_grad)
    if _is_tracing() or (is_learning and torch.is_grad_enabled()) or not x.is_contiguous():
        return None
    layout, shape = packing.layout, x.shape
    if not shape or shape[-1] != layout.k:
        return None
    try:
        of_bias = bias is None or (bias.data_ptr(), bias.dtype, bias.is_contiguous(), bias.shape)
    except RuntimeError:  # without storage
        return None
    if (key := fingerprint(layout, buffers, activations, x.dtype, of_bias)) is None:
        return None
    if (call := _calls.get(key)) is None:
        if len(_calls) > _MAX_CALLS:
            _calls.clear()
        call = _calls[key] = _prepare(backend, packing, buffers, x, bias, activations)
    launch, most_rows, _ = call
    is_matrix = len(shape) == 2  # which spares slicing the shape
    rows = shape[0] if is_matrix else x.numel() // layout.k
    if launch is None or not 0 < rows <= most_rows:
        return None
    y = x.new_empty(rows, layout.n) if is_matrix else x.new_empty(*shape[:-1], layout.n)
    launch(x.data_ptr(), y.data_ptr(), rows)
    return y


def _prepare(
    backend: Backend,
    packing: Multiplier,
    buffers: Mapping[str, Tensor],
    x: Tensor,
    bias: Tensor | None,
    activations: str,
) -> _Call:
    layout = packing.layout
    is_plain = bias is None or (bias.is_cpu and bias.dtype == x.dtype and bias.is_contiguous())
    if layout.experts or not (is_plain and buffers["codes"].is_cpu):
        return _Call(None, 0, layout)
    check_buffers(layout, buffers, backend)
    if bias is not None:
        check_bias(layout, bias, backend)
    kernel = kernel_for_input(packing.spec, activations, backend, x)
    bound = kernel.bind(buffers, bias)
    return _Call(bound.launcher(backend) if bound else None, kernel.vendor_rows - 1, layout)
