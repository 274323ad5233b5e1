"""Tensor parallelism on paddle.distributed."""

from collections.abc import Callable
from typing import Any

import paddle
import paddle.distributed as dist
from paddle import Tensor

from qregistry.base.errors import QuantizationError


class _Join(paddle.autograd.PyLayer):
    @staticmethod
    def forward(ctx: Any, y: Tensor, gather: bool) -> Tensor:
        if gather:
            parts: list[Tensor] = []
            dist.all_gather(parts, y.contiguous())
            return paddle.concat(parts, axis=-1)
        total = y.astype("float32").clone()  # on gloo, float16 sums come out as infinity
        dist.all_reduce(total)
        return total.astype(y.dtype)

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> None:
        raise QuantizationError("a tensor-parallel model is for inference; it gives no gradients")


class Distributed:
    def rank(self, size: int) -> int:
        if (found := dist.get_world_size()) != size:
            raise QuantizationError(
                f"tensor_parallel_size is {size}, but {found} process(es) run; start them with "
                "python -m paddle.distributed.launch"
            )
        if not dist.is_initialized() and not vars(self).get("joined"):  # gloo never sets the first
            dist.init_parallel_env()
            self.joined = True
        return dist.get_rank()

    def join(self, y: Tensor, gather: bool) -> Tensor:
        return _Join.apply(y, gather)

    def hook(self, module: paddle.nn.Layer, before: Callable | None, after: Callable) -> None:
        if before:
            module.register_forward_pre_hook(lambda _, xs: (before(xs[0]), *xs[1:]))
        module.register_forward_post_hook(lambda _, xs, y: after(y))
