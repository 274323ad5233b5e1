"""A trainable layer's matmuls under torch's autograd."""

from typing import Any

import torch
from torch import Tensor

from qregistry.base.errors import QuantizationError
from qregistry.training.matmuls import Call, LinearMatmuls


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None, matmuls: LinearMatmuls, call: Call
    ) -> Tensor:
        with torch.autocast(x.device.type, enabled=False):
            y, saved = matmuls.forward(call, x.contiguous(), weight.contiguous(), bias)
        ctx.save_for_backward(*saved)  # not attributes, so that checkpointing can drop them
        ctx.matmuls, ctx.call = matmuls, call
        return y

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, g: Tensor) -> tuple:
        with torch.autocast(g.device.type, enabled=False):
            dx, dw = ctx.matmuls.backward(ctx.call, g.contiguous(), ctx.saved_tensors)
        dbias = g.sum(0, dtype=torch.float32) if ctx.needs_input_grad[2] else None
        return dx, dw, dbias, None, None


@torch.compiler.disable
def linear(matmuls: LinearMatmuls, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    if type(weight) not in (Tensor, torch.nn.Parameter):
        raise QuantizationError(f"a trainable layer cannot quantize a {type(weight).__name__}")
    if torch.is_autocast_enabled(x.device.type):
        # The weight is not cast: its codes are the same in training, in evaluation and on disk.
        x = x.to(torch.get_autocast_dtype(x.device.type))
    learning = torch.is_grad_enabled()
    call = matmuls.call(x, weight, learning and x.requires_grad, learning and weight.requires_grad)
    if not call.rows:
        y = x @ (weight if matmuls.transposed else weight.T).to(x.dtype)
        return y if bias is None else y + bias.to(x.dtype)
    bias = None if bias is None else bias.to(x.device).contiguous()
    y = _Linear.apply(x.reshape(-1, matmuls.k), weight, bias, matmuls, call)
    return y.view(*x.shape[:-1], matmuls.n)


def bypassed(model: torch.nn.Module) -> list[torch.nn.Module]:
    """The layers whose parent multiplies by their weight itself, and cannot be told not to."""
    for module in model.modules():  # these would do so in evaluation, to save time
        if isinstance(module, torch.nn.TransformerEncoderLayer):
            module.activation_relu_or_gelu = 0
        elif isinstance(module, torch.nn.TransformerEncoder):
            module.use_nested_tensor = False
    return [m.out_proj for m in model.modules() if isinstance(m, torch.nn.MultiheadAttention)]
