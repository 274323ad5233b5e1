"""The classes that torch layers turn into. They keep their identity, hooks and bias."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from qregistry.base.errors import QuantizationError
from qregistry.layers.linear import packed_method
from qregistry.layers.operands import check_state, state_mismatch

from . import ops
from .lazy_weight import READ_ONLY, LazyWeight
from .memory import settle
from .offloading import offloading_hook, take_over_buffers
from .siblings import Siblings


class Quantized(nn.Module):
    """A layer whose weight lives in packed buffers, and whose `quant_method` multiplies."""

    quant_method: Any
    siblings: Siblings | None = None
    position = 0  # among its siblings
    _is_hf_initialized = True  # transformers must not try to initialize the weight

    def dequantize(self) -> Tensor:
        """The weight as float32 [out, in]; for a stack, [experts, out, in]."""
        return self.quant_method.dequantize(self)

    def packed(self) -> list[Tensor]:
        return [self._buffers[name] for name in self.quant_method.buffer_names]

    @property
    def weight(self) -> Tensor:
        """For code that reads a layer's weight. It is dequantized only if its values are used."""
        method = packed_method(self)
        if method is None:
            raise AttributeError("weight")  # torch then looks among the parameters
        if not torch.compiler.is_compiling():
            return LazyWeight(self)
        ids = torch.arange(method.layout.n, device=self._buffers["codes"].device)
        return ops.rows(ids, self.packed(), method.spec)

    def extra_repr(self) -> str:
        method = packed_method(self)
        if method is None:
            return type(self.quant_method).__name__
        experts = f"{method.layout.experts} x " if method.layout.experts else ""
        return f"{experts}{method.layout.k} -> {method.layout.n}, {method.scheme}"

    def __setattr__(self, name: str, value: object) -> None:
        if name == "weight" and packed_method(self):
            if isinstance(value, LazyWeight) and value.layer is self:  # as PEFT does to unload
                return
            raise QuantizationError(READ_ONLY)
        super().__setattr__(name, value)
        if name == "_hf_hook" and packed_method(self):
            take_over_buffers(self, self.quant_method.buffer_names)

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        if self.siblings:
            self.siblings.join(self.position, self)

    def _load_from_state_dict(
        self,
        state: dict[str, Any],
        prefix: str,
        metadata: dict[str, Any],
        strict: bool,
        missing: list[str],
        unexpected: list[str],
        errors: list[str],
    ) -> None:
        """torch would cast packed bits as if they were numbers, and load any part that fits."""
        if method := packed_method(self):
            if mismatch := state_mismatch(method.layout, state, prefix):
                errors.append(mismatch)
                return
            keys = [prefix + name for name in method.layout.buffers]
            packed = {key: state[key] for key in keys if isinstance(state.get(key), Tensor)}
            check_state(method.layout, packed, method.backend)
            state = state | {key: tensor.contiguous() for key, tensor in packed.items()}
        super()._load_from_state_dict(state, prefix, metadata, strict, missing, unexpected, errors)
        for buffer in self.buffers(recurse=False):
            settle(buffer)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
        """Packed buffers move between devices, but keep their type, order and neighbours."""
        packed = {
            id(b) for b in self._buffers.values() if b is not None and not b.is_floating_point()
        }
        indices = {id(self._buffers.get(name)) for name in ("columns", "groups")}
        moved = False

        def careful(tensor: Tensor) -> Tensor:
            nonlocal moved
            if id(tensor) not in packed:
                return fn(tensor)
            flat = fn(tensor.reshape(-1))
            if flat.dtype != tensor.dtype:
                flat = tensor.reshape(-1).to(flat.device)
            if flat.data_ptr() != tensor.data_ptr():
                moved = True
                if id(tensor) in indices:  # `to_empty` would leave ones that point anywhere
                    flat = flat.zero_() if tensor.is_meta else flat.copy_(tensor.reshape(-1))
            settle(flat)
            return flat.view(tensor.shape)

        super()._apply(careful, recurse)
        if moved and self.siblings:
            self.siblings.line_up()
        return self


class QuantLinear(Quantized, nn.Linear):
    def forward(self, input: Tensor) -> Tensor:
        return self.quant_method.apply(self, input)


class QuantEmbedding(Quantized, nn.Embedding):
    def forward(self, input: Tensor) -> Tensor:
        ids = input.reshape(-1)
        if offloading_hook(self):  # the rows are less to upload than the table
            rows = ops.rows(ids.cpu(), self.packed(), self.quant_method.spec).to(ids.device)
        else:
            rows = ops.rows(ids, self.packed(), self.quant_method.spec)
        return rows.view(*input.shape, self.embedding_dim)


class QuantStack(Quantized):
    """One projection of all the experts of a layer."""

    def forward(self, x: Tensor, experts: Tensor, bias: Tensor | None = None) -> Tensor:
        """Row p of the result is expert `experts[p]` on its token; each token has as many rows."""
        return self.quant_method.multiply(self, x, bias, experts)
