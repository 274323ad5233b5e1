"""Tensor parallelism on torch.distributed."""

import atexit
import os
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from qregistry.base.errors import QuantizationError


class _Join(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, y: Tensor, gather: bool) -> Tensor:
        if gather:
            parts = [torch.empty_like(y) for _ in range(dist.get_world_size())]
            dist.all_gather(parts, y.contiguous())
            return torch.cat(parts, dim=-1)
        total = y.clone(memory_format=torch.contiguous_format)
        dist.all_reduce(total)
        return total

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> None:
        raise QuantizationError("a tensor-parallel model is for inference; it gives no gradients")


def _before(change: Callable, module: torch.nn.Module, arguments: tuple) -> tuple:
    return change(arguments[0]), *arguments[1:]


def _after(change: Callable, module: torch.nn.Module, arguments: tuple, y: Tensor) -> Tensor:
    return change(y)


class Distributed:
    def rank(self, size: int) -> int:
        found = dist.get_world_size() if dist.is_initialized() else os.environ.get("WORLD_SIZE", 1)
        if int(found) != size:
            raise QuantizationError(
                f"tensor_parallel_size is {size}, but {found} process(es) run; start them with "
                f"torchrun --nproc-per-node {size}"
            )
        if not dist.is_initialized():
            dist.init_process_group("cpu:gloo,cuda:nccl" if torch.cuda.is_available() else "gloo")
            atexit.register(lambda: dist.is_initialized() and dist.destroy_process_group())
        return dist.get_rank()

    def join(self, y: Tensor, gather: bool) -> Tensor:
        return _Join.apply(y, gather)

    def hook(self, module: torch.nn.Module, before: Callable | None, after: Callable) -> None:
        if before:
            module.register_forward_pre_hook(partial(_before, before))
        module.register_forward_hook(partial(_after, after))
