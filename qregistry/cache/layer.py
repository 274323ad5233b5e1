"""A cache layer for transformers and paddleformers, whose interfaces are nearly the same."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass
from functools import cached_property, wraps
from typing import Any, ClassVar

import numpy as np

from qregistry.backend import Backend
from qregistry.base.arrays import FLOATS, Module, Tensor
from qregistry.base.errors import QuantizationError
from qregistry.kernels.cache.codec import CacheCodec
from qregistry.kernels.cache.reference import CacheSpec, kernel_for
from qregistry.kernels.cache.store import CacheBuffer, Tokens

# Arguments of an attention function that ask for more than the kernels do.
FEATURES = (
    "softcap",
    "s_aux",
    "sink",
    "position_bias",
    "attn_mask_startend_row_indices",
    "output_attentions",
)


@dataclass(frozen=True, eq=False)
class CacheLayerSpec:
    """How one attention module's keys and values are stored.

    Attributes:
        group: Query heads per key head; 0 if the module changes cached tokens before it attends.
    """

    name: str
    codecs: tuple[CacheCodec, CacheCodec]
    tables: tuple[np.ndarray, np.ndarray]
    group: int


@dataclass
class PackedStates:
    """Keys or values on their way to an attention function, which may not need them as floats."""

    tokens: Tokens
    buffer: CacheBuffer

    @cached_property
    def floats(self) -> Tensor:
        return self.tokens.kernel.read(self.tokens, self.buffer)


class PackedLayer:
    """Takes the place of a library's growing float layer, with or without a sliding window.

    Attributes:
        cache_class: The base of the library's caches.
        float_layers: The classes that this one can replace.
        wrapping_attention: While entered, each attention function is the wrapper's result.
    """

    backend: ClassVar[Backend]
    cache_class: ClassVar[type]
    float_layers: ClassVar[tuple[type, ...]]
    wrapping_attention: Callable[[Callable], AbstractContextManager]
    tokens: Tokens | None
    is_compileable = supports_early_init = record_past = False

    def __init__(self, spec: CacheLayerSpec, replaced: Any) -> None:
        self.spec = spec
        self.is_sliding = replaced.is_sliding
        self.sliding_window = getattr(replaced, "sliding_window", 0)
        self.record_past = getattr(replaced, "record_past", False)
        self._sliding_window_tensor = getattr(replaced, "_sliding_window_tensor", None)
        self.reset()
        if seen := replaced.get_seq_length():
            self.tokens = self._extended(replaced.keys, replaced.values)
            self.cumulative_length = seen

    @classmethod
    def cache_among(cls, args: tuple, kwargs: dict) -> Any:
        for each in (*args, *kwargs.values()):
            if isinstance(each, cls.cache_class) or type(each).__name__.endswith("Cache"):
                return each
        return None

    def stand_in(self, packed: PackedStates) -> object:
        """What a model can pass to its attention function; its `packed` is the argument."""
        raise NotImplementedError

    def with_gradient(self, floats: Tensor, new: Tensor) -> Tensor:
        """`floats`, whose last tokens pass gradients straight through to `new`."""
        raise NotImplementedError

    def update(self, key_states: Tensor, value_states: Tensor, *_: object, **__: object) -> tuple:
        count = key_states.shape[2]
        seen = self.tokens = self._extended(key_states, value_states)
        self.cumulative_length += count
        if self.is_sliding:
            seen = seen.last(self.sliding_window - 1 + count)
            if not self.record_past:
                self._forget()
        keys, values = PackedStates(seen, seen.keys), PackedStates(seen, seen.values)
        if key_states.requires_grad or value_states.requires_grad:
            pairs = (keys.floats, key_states), (values.floats, value_states)
            return tuple(self.with_gradient(*pair) for pair in pairs)
        if count == 1 and self.spec.group and seen.kernel.attends:
            return self.stand_in(keys), self.stand_in(values)
        return keys.floats, values.floats

    @property
    def keys(self) -> Tensor | None:
        return self.tokens.kernel.read(self.tokens, self.tokens.keys) if self.tokens else None

    @property
    def values(self) -> Tensor | None:
        return self.tokens.kernel.read(self.tokens, self.tokens.values) if self.tokens else None

    @property
    def nbytes(self) -> int:
        return self.tokens.nbytes if self.tokens else 0

    @property
    def is_initialized(self) -> bool:
        return self.tokens is not None

    def reset(self) -> None:
        self.tokens = None
        self.cumulative_length = 0

    def get_seq_length(self) -> int:
        return self.cumulative_length

    def get_max_length(self) -> int:
        return self.sliding_window if self.is_sliding else -1

    def get_mask_sizes(self, query_length: int) -> tuple[int, int]:
        seen = self.cumulative_length
        visible = min(seen, self.sliding_window - 1) if self.is_sliding else seen
        return visible + query_length, seen - visible

    def activate_past_recording(self, **_: object) -> None:
        """Keep tokens that leave the window until the next `crop`."""
        self.record_past = True

    def crop(self, tokens_to_remove: int) -> None:
        """A negative number is how many tokens to remove, a positive one how many to keep."""
        if self.tokens is None:
            return
        seen, number = self.cumulative_length, int(tokens_to_remove)
        left = min(number, seen) if number > 0 else max(seen + number, 0)
        tokens = self.tokens.without_last(seen - left)
        if self.is_sliding and tokens.length < min(left, self.sliding_window - 1):
            raise QuantizationError(
                f"{self.spec.name}: the tokens before its window are gone; call the cache's "
                "activate_past_recording() before adding tokens that you may crop"
            )
        self.tokens = tokens
        self.cumulative_length = left
        if self.is_sliding:
            self._forget()

    def batch_select_indices(self, indices: Tensor | list[int]) -> None:
        if self.tokens:
            self.tokens = self.tokens.rows(indices)

    def reorder_cache(self, beam_idx: Tensor) -> None:
        self.batch_select_indices(beam_idx)

    def batch_repeat_interleave(self, repeats: int) -> None:
        if self.tokens:
            rows = np.arange(self.tokens.keys.codes.shape[0]).repeat(repeats)
            self.batch_select_indices(rows.tolist())

    def _forget(self) -> None:
        assert self.tokens is not None
        self.tokens = self.tokens.last(self.sliding_window - 1).trimmed()

    def _extended(self, keys: Tensor, values: Tensor) -> Tokens:
        """Kernels take addresses, so everything about the new tokens is checked here."""
        backend, spec, tokens = self.backend, self.spec, self.tokens
        device = backend.device(keys)
        if tokens is None:
            if (dtype := backend.dtype(keys)) not in FLOATS:
                raise QuantizationError(f"{spec.name}: a quantized cache cannot take {dtype}")
            kernel = kernel_for(CacheSpec(spec.codecs, spec.group, device, dtype), backend, keys)
            tokens = Tokens.empty(kernel, spec.tables, keys)
        expected, checked = tokens.kernel.spec, []
        for buffer, new in ((tokens.keys, keys), (tokens.values, values)):
            shape = [*buffer.codes.shape[:2], keys.shape[2], buffer.codec.size]
            if list(new.shape) != shape or device != expected.device:
                raise QuantizationError(
                    f"{spec.name}: its cache takes {shape} on {expected.device}, not "
                    f"{list(new.shape)} on {device}; start a new cache"
                )
            if backend.dtype(new) != expected.dtype:  # as under autocast
                new = backend.tensor(backend.array(new), new, expected.dtype)
            checked.append(new)
        return tokens.extended(*checked)


def attending_directly(attention: Callable, flat: bool = False) -> Callable:
    """A library's attention function, which now leaves a packed cache packed wherever it can.

    With `flat`, the function joins the heads of its result.
    """

    @wraps(attention)
    def attend(
        module: Module, query: Tensor, key: Any, value: Any, *rest: Any, **options: Any
    ) -> tuple:
        keys, values = getattr(key, "packed", None), getattr(value, "packed", None)
        mask = rest[0] if rest else options.get("attention_mask")
        if keys and values and len(rest) < 2 and _can_attend(keys, values, query, mask, options):
            mask = mask if mask is None else mask.contiguous()
            scale = options.get("scaling") or query.shape[3] ** -0.5
            out = keys.tokens.kernel.attend(keys.tokens, query.contiguous(), mask, scale)
            return out.reshape([out.shape[0], 1, -1]) if flat else out, None
        key = keys.floats if keys else key
        value = values.floats if values else value
        return attention(module, query, key, value, *rest, **options)

    return attend


def _can_attend(
    keys: PackedStates, values: PackedStates, query: Tensor, mask: Tensor | None, options: dict
) -> bool:
    tokens = keys.tokens
    runtime, spec = tokens.kernel.runtime, tokens.kernel.spec
    batch, heads = tokens.keys.codes.shape[:2]
    if mask is not None and (
        list(mask.shape) not in ([batch, 1, 1, tokens.length], [1, 1, 1, tokens.length])
        or runtime.dtype(mask) not in ("bool", spec.dtype)
        or runtime.device(mask) != spec.device
    ):
        return False
    return (
        values.tokens is tokens
        and keys.buffer is tokens.keys
        and values.buffer is tokens.values
        and list(query.shape) == [batch, heads * spec.group, 1, keys.buffer.codec.size]
        and (runtime.dtype(query), runtime.device(query)) == (spec.dtype, spec.device)
        and not (query.requires_grad or options.get("dropout"))
        and all(options.get(name) is None or options[name] is False for name in FEATURES)
    )
