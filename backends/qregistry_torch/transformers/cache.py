"""The packed KV cache in transformers models."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only
from transformers.cache_utils import Cache, DynamicLayer, DynamicSlidingWindowLayer

from qregistry.cache.layer import PackedLayer, PackedStates
from qregistry_torch_core.backend import BACKEND

from . import patches


class PackedTensor(Tensor):
    """Keys or values that turn into floats as soon as any operator needs them."""

    packed: PackedStates
    __torch_function__ = torch._C._disabled_torch_function_impl

    @staticmethod
    def __new__(cls: Any, packed: PackedStates) -> "PackedTensor":
        tokens = packed.tokens
        codes: Tensor = packed.buffer.codes
        shape = (*codes.shape[:2], tokens.length, packed.buffer.codec.size)
        dtype = getattr(torch, tokens.kernel.spec.dtype)
        self = Tensor._make_wrapper_subclass(cls, shape, dtype=dtype, device=codes.device)
        self.packed = packed
        return self

    @classmethod
    def __torch_dispatch__(
        cls, func: Callable, types: tuple, args: tuple = (), kwargs: Any = None
    ) -> Any:
        args, kwargs = tree_map_only(cls, lambda each: each.packed.floats, (args, kwargs or {}))
        return func(*args, **kwargs)


class QuantCacheLayer(PackedLayer, DynamicLayer):
    backend = BACKEND
    cache_class = Cache
    float_layers = DynamicLayer, DynamicSlidingWindowLayer
    wrapping_attention = staticmethod(patches.wrapping_attention)
    stand_in = staticmethod(PackedTensor)

    def update(self, key_states: Tensor, value_states: Tensor, *_: object, **__: object) -> tuple:
        if torch.compiler.is_compiling():
            return self._update_outside_graph(key_states, value_states)
        return super().update(key_states, value_states)

    @torch.compiler.disable
    def _update_outside_graph(self, keys: Tensor, values: Tensor) -> tuple:
        result = super().update(keys, values)
        return tree_map_only(PackedTensor, lambda each: each.packed.floats, result)

    def with_gradient(self, floats: Tensor, new: Tensor) -> Tensor:
        past = floats.shape[2] - new.shape[2]
        return floats + torch.nn.functional.pad(new - new.detach(), (0, 0, past, 0))

    def reorder_cache(self, beam_idx: Tensor) -> None:
        if self.tokens:
            codes: Tensor = self.tokens.keys.codes
            self.batch_select_indices(beam_idx.to(codes.device))


patches.read_packed_caches()
