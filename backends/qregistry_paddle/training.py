"""A trainable layer's matmuls under Paddle's autograd."""

from typing import Any

import paddle
from paddle import Tensor

from qregistry.training.matmuls import Call, LinearMatmuls


class _Linear(paddle.autograd.PyLayer):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None, matmuls: LinearMatmuls, call: Call
    ) -> Tensor:
        with paddle.amp.auto_cast(enable=False):
            y, saved = matmuls.forward(call, x.contiguous(), weight.contiguous(), bias)
        ctx.save_for_backward(*saved)
        ctx.matmuls, ctx.call = matmuls, call
        ctx.has_bias = bias is not None
        ctx.bias_dtype = None if bias is None or bias.stop_gradient else bias.dtype
        return y

    @staticmethod
    def backward(ctx: Any, g: Tensor) -> tuple:
        """Paddle wants one result for each tensor that went in, in that tensor's type."""
        call = ctx.call
        with paddle.amp.auto_cast(enable=False):
            dx, dw = ctx.matmuls.backward(call, g.contiguous(), ctx.saved_tensor())
            dbias = None if ctx.bias_dtype is None else g.astype("float32").sum(0)
        wanted = (dx, call.x_dtype), (dw, call.w_dtype), (dbias, ctx.bias_dtype)
        found = tuple(None if each is None else each.astype(dtype) for each, dtype in wanted)
        return found if ctx.has_bias else found[:2]


def linear(matmuls: LinearMatmuls, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    if paddle.amp.is_autocast_enabled():
        # The weight is not cast: its codes are the same in training, in evaluation and on disk.
        x = x.astype(paddle.amp.get_autocast_dtype())
    needs = (paddle.is_grad_enabled() and not each.stop_gradient for each in (x, weight))
    call = matmuls.call(x, weight, *needs)
    if not call.rows:
        offsets = None if bias is None else bias.astype("float32")
        y = paddle.matmul(
            x.astype("float32"), weight.astype("float32"), False, not matmuls.transposed
        )
        return (y if offsets is None else y + offsets).astype(x.dtype)
    y = _Linear.apply(x.reshape([-1, matmuls.k]), weight, bias, matmuls, call)
    return y.reshape([*x.shape[:-1], matmuls.n])
