"""The product as a torch operator, for autograd and compilers. Eager inference goes around it."""

from typing import Any

import torch
from torch import Tensor

from qregistry.linear import layout_of, look_up, product_of

from .runtime import RUNTIME


def _named(buffers: list[Tensor], spec: str) -> dict[str, Tensor]:
    layout = layout_of(spec)
    return dict(zip((*layout.buffers, layout.tag), buffers, strict=True))


@torch.library.custom_op("qregistry::linear", mutates_args=())
def linear(
    x: Tensor,
    buffers: list[Tensor],
    bias: Tensor | None,
    experts: Tensor | None,
    spec: str,
    mode: str,
) -> Tensor:
    if not len(x):
        return x.new_empty(0, layout_of(spec).n)
    product = product_of(spec, mode, RUNTIME, x)
    return product(x.contiguous(), _named(buffers, spec), bias, experts)


@linear.register_fake
def _(x: Tensor, buffers: Any, bias: Any, experts: Tensor | None, spec: str, mode: str) -> Tensor:
    return x.new_empty((x if experts is None else experts).shape[0], layout_of(spec).n)


@torch.library.custom_op("qregistry::input_gradient", mutates_args=())
def input_gradient(dy: Tensor, buffers: list[Tensor], experts: Tensor | None, spec: str) -> Tensor:
    if not len(dy):
        return dy.new_empty(0, layout_of(spec).k)
    product = product_of(spec, "a16", RUNTIME, dy)
    return product.input_gradient(dy.contiguous(), _named(buffers, spec), experts)


@input_gradient.register_fake
def _(dy: Tensor, buffers: Any, experts: Any, spec: str) -> Tensor:
    return dy.new_empty(dy.shape[0], layout_of(spec).k)


def _remember(ctx: Any, inputs: tuple, output: Tensor) -> None:
    x, buffers, bias, experts, ctx.spec, _ = inputs
    ctx.rows, ctx.has_bias = x.shape[0], bias is not None
    ctx.save_for_backward(experts, *buffers)


def _backward(ctx: Any, dy: Tensor) -> tuple:
    experts, *buffers = ctx.saved_tensors
    dx, dbias = input_gradient(dy, buffers, experts, ctx.spec), None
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
    return look_up(layout_of(spec), _named(buffers, spec), ids, RUNTIME)


@rows.register_fake
def _(ids: Tensor, buffers: list[Tensor], spec: str) -> Tensor:
    return buffers[-1].new_empty(ids.shape[0], layout_of(spec).k)
