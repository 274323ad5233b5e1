"""The matmul as a torch operator, for autograd and compilers. Eager inference goes around it."""

from typing import Any

import torch
from torch import Tensor

from qregistry.backend import backend_of
from qregistry.base.errors import QuantizationError
from qregistry.layers.embedding import look_up
from qregistry.layers.operands import check_bias, check_buffers, check_experts
from qregistry.layers.packed import kernel_for_input, layout_of

from .runtime import RUNTIME


def _named(buffers: list[Tensor], spec: str) -> dict[str, Tensor]:
    layout = layout_of(spec)
    names = (*layout.buffers, layout.tag)
    if len(buffers) != len(names):
        raise QuantizationError(f"the buffers must be {', '.join(names)}, but are {len(buffers)}")
    return dict(zip(names, buffers, strict=True))


def _checked(
    x: Tensor, width: int, buffers: list[Tensor], experts: Tensor | None, spec: str
) -> dict[str, Tensor]:
    """The buffers by name. Anyone may call an operator, so it trusts none of its arguments."""
    layout = layout_of(spec)
    named = _named(buffers, spec)
    check_buffers(layout, named, backend_of(x))
    check_experts(layout, experts, len(x))
    if x.shape[1:] != (width,):
        raise QuantizationError(f"the input must be [rows, {width}], but is {list(x.shape)}")
    _check_devices(x, *buffers)
    return named


def _check_devices(x: Tensor, *others: Tensor | None) -> None:
    """One meta tensor sends a call to the operator's fake, whose result has no defined values."""
    for other in others:
        if other is not None and other.device != x.device:
            raise QuantizationError(
                f"the input is on {x.device}, but the layer has a tensor on {other.device}"
            )


def _converted(tensor: Tensor | None, x: Tensor, dtype: torch.dtype) -> Tensor | None:
    return None if tensor is None else tensor.to(x.device, dtype).contiguous()


@torch.library.custom_op("qregistry::linear", mutates_args=())
def linear(
    x: Tensor,
    buffers: list[Tensor],
    bias: Tensor | None,
    experts: Tensor | None,
    spec: str,
    mode: str,
) -> Tensor:
    layout = layout_of(spec)
    named = _checked(x, layout.k, buffers, experts, spec)
    if bias is not None:
        check_bias(layout, bias, backend_of(x))
    if not len(x):
        return x.new_empty(0, layout.n)
    kernel = kernel_for_input(spec, mode, RUNTIME, x)
    return kernel(
        x.contiguous(), named, _converted(bias, x, x.dtype), _converted(experts, x, torch.int32)
    )


@linear.register_fake
def _(
    x: Tensor,
    buffers: list[Tensor],
    bias: Tensor | None,
    experts: Tensor | None,
    spec: str,
    mode: str,
) -> Tensor:
    _check_devices(x, *buffers, bias, experts)
    return x.new_empty((x if experts is None else experts).shape[0], layout_of(spec).n)


@torch.library.custom_op("qregistry::input_gradient", mutates_args=())
def input_gradient(dy: Tensor, buffers: list[Tensor], experts: Tensor | None, spec: str) -> Tensor:
    layout = layout_of(spec)
    named = _checked(dy, layout.n, buffers, experts, spec)
    if experts is not None and len(experts) != len(dy):
        raise QuantizationError(f"{len(experts)} expert numbers do not fit {len(dy)} gradients")
    if not len(dy):
        return dy.new_empty(0, layout.k)
    kernel = kernel_for_input(spec, "a16", RUNTIME, dy)
    return kernel.input_gradient(dy.contiguous(), named, _converted(experts, dy, torch.int32))


@input_gradient.register_fake
def _(dy: Tensor, buffers: list[Tensor], experts: Tensor | None, spec: str) -> Tensor:
    _check_devices(dy, *buffers, experts)
    return dy.new_empty(dy.shape[0], layout_of(spec).k)


def _remember(ctx: Any, inputs: tuple, output: Tensor) -> None:
    x, buffers, bias, experts, ctx.spec, _ = inputs
    ctx.rows = x.shape[0]
    ctx.has_bias = bias is not None
    ctx.save_for_backward(experts, *buffers)


def _backward(ctx: Any, dy: Tensor) -> tuple:
    experts, *buffers = ctx.saved_tensors
    dx = input_gradient(dy, buffers, experts, ctx.spec)
    dbias = None
    if experts is None:
        dbias = dy.sum(0) if ctx.has_bias else None
    else:
        dx = dx.unflatten(0, (ctx.rows, -1)).sum(1) if ctx.rows else dx
        if ctx.has_bias:
            numbers = torch.arange(layout_of(ctx.spec).experts, device=dy.device)
            dbias = (numbers[:, None] == experts).to(dy.dtype) @ dy
    return dx, [None] * len(buffers), dbias, None, None, None


linear.register_autograd(_backward, setup_context=_remember)


@torch.library.custom_op("qregistry::rows", mutates_args=())
def rows(ids: Tensor, buffers: list[Tensor], spec: str) -> Tensor:
    """Rows of the effective weight, in the layer's float type."""
    return look_up(layout_of(spec), _named(buffers, spec), ids.reshape(-1), backend_of(ids))


@rows.register_fake
def _(ids: Tensor, buffers: list[Tensor], spec: str) -> Tensor:
    _check_devices(ids, *buffers)
    return buffers[-1].new_empty(ids.numel(), layout_of(spec).k)
