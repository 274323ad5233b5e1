"""The classes that torch layers turn into. They keep their identity, hooks and bias."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from qregistry.linear import PackedLinearMethod

from . import ops
from .lazy_weight import LazyWeight


def _settle(tensor: Tensor) -> None:
    """GPU kernels start reading weights before earlier work has ended, so wait for a write."""
    if tensor.is_cuda:
        torch.cuda.current_stream(tensor.device).synchronize()


class Quantized(nn.Module):
    """A layer whose weight lives in packed buffers, and whose `quant_method` multiplies."""

    quant_method: Any
    _is_hf_initialized = True  # transformers must not try to initialize the weight

    def dequantize(self) -> Tensor:
        """The weight as float32 [out, in]; for a stack, [experts, out, in]."""
        return self.quant_method.dequantize(self)

    def packed(self) -> list[Tensor]:
        return [self._buffers[name] for name in self.quant_method.buffer_names]

    @property
    def weight(self) -> Tensor:
        """For code that reads a layer's weight. It is dequantized only if its values are used."""
        method = self.quant_method
        if not isinstance(method, PackedLinearMethod):
            raise AttributeError("weight")  # torch then looks among the parameters
        if not torch.compiler.is_compiling():
            return LazyWeight(self)
        ids = torch.arange(method.layout.n, device=self._buffers["codes"].device)
        return ops.rows(ids, self.packed(), method.spec)

    def extra_repr(self) -> str:
        method = self.quant_method
        if not isinstance(method, PackedLinearMethod):
            return type(method).__name__
        experts = f"{method.layout.experts} x " if method.layout.experts else ""
        return f"{experts}{method.layout.k} -> {method.layout.n}, {method.scheme}"

    def _load_from_state_dict(self, *arguments: Any, **options: Any) -> None:
        super()._load_from_state_dict(*arguments, **options)
        for buffer in self.buffers(recurse=False):
            _settle(buffer)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
        """Packed buffers move between devices, but keep their type and their memory order."""
        packed = {
            id(b) for b in self._buffers.values() if b is not None and not b.is_floating_point()
        }

        def careful(tensor: Tensor) -> Tensor:
            if id(tensor) not in packed:
                return fn(tensor)
            moved = fn(tensor.view(-1))
            _settle(moved)
            return (
                moved.view(tensor.shape) if moved.dtype == tensor.dtype else tensor.to(moved.device)
            )

        return super()._apply(careful, recurse)


class QuantLinear(Quantized, nn.Linear):
    def forward(self, input: Tensor) -> Tensor:
        return self.quant_method.apply(self, input)


class QuantEmbedding(Quantized, nn.Embedding):
    def forward(self, input: Tensor) -> Tensor:
        rows = ops.rows(input.reshape(-1), self.packed(), self.quant_method.spec)
        return rows.view(*input.shape, self.embedding_dim)


class QuantStack(Quantized):
    """One projection of all the experts of a layer."""

    def forward(self, x: Tensor, experts: Tensor, bias: Tensor | None = None) -> Tensor:
        """Row p of the result is expert `experts[p]` on its token; each token has as many rows."""
        return self.quant_method.apply_experts(self, x, experts, bias)
