"""Tensor parallelism: which part of each layer a rank holds, and how the parts are joined.

A weight is always quantized whole and then sliced, so the model does not change with the number of
ranks. Styles have the names that transformers' plans use.
"""

from collections.abc import Callable, Iterable, Mapping
from functools import partial
from typing import Any

import numpy as np

from qregistry.backend import Backend, Slot, backend_of
from qregistry.base.arrays import Tensor
from qregistry.base.errors import QuantizationError, unknown_choice
from qregistry.checkpoint import Checkpoint
from qregistry.layers.linear import packed_method
from qregistry.layers.shard import STYLES, Shard, Style
from qregistry.naming.names import Layer
from qregistry.numerics.scheme import Scheme

MAX_RANKS = 64  # in the advice on which sizes work


_USUAL = {
    **dict.fromkeys(("q_proj", "k_proj", "v_proj", "qkv_proj", "q_b_proj", "kv_b_proj"), "colwise"),
    **dict.fromkeys(("gate_proj", "up_proj"), "colwise"),
    **dict.fromkeys(("o_proj", "down_proj"), "rowwise"),
    "gate_up_proj": "packed_colwise",
}


def usual_style(layer: Layer) -> str | None:
    """The plan of Llama-like models, for where no model class can be asked."""
    return "colwise_gather_output" if layer.name == "lm_head" else _USUAL.get(layer.leaf)


def divide(
    layers: Iterable[tuple[Layer, Scheme | None]],
    style_of: Callable[[Layer], str | None],
    checkpoint: Checkpoint,
    size: int,
    rank: int = 0,
) -> dict[str, Shard]:
    """The shard of each layer that a plan divides, or an error with the sizes that work."""
    styled = [
        (layer, s, STYLES[name]) for layer, s in layers if (name := style_of(layer)) in STYLES
    ]
    styled = [each for each in styled if each[0].kind != "head" or not _obstacle(each, size)]
    if not styled:
        raise QuantizationError("this model has no plan for tensor parallelism; use device_map")
    counts = {
        key: checkpoint.setting(key) for key in ("num_attention_heads", "num_key_value_heads")
    }
    by_head = any(each[0].leaf == "o_proj" and not each[2].whole for each in styled)
    distinct = {(e[0].shape, e[0].kind, *e[1:]): e for e in styled if e[0].kind != "head"}.values()

    def obstacle(ranks: int) -> str | None:
        for key, count in counts.items():
            if by_head and isinstance(count, int) and count % ranks:
                return f"{key} is {count}"
        return next(filter(None, (_obstacle(each, ranks) for each in distinct)), None)

    if reason := obstacle(size):
        working = [str(ranks) for ranks in range(1, MAX_RANKS + 1) if not obstacle(ranks)]
        raise QuantizationError(
            f"tensor_parallel_size {size} does not fit: {reason}. These do: {', '.join(working)}."
        )
    return {layer.name: Shard(style, rank, size) for layer, _, style in styled}


def _obstacle(styled: tuple[Layer, Scheme | None, Style], ranks: int) -> str | None:
    layer, scheme, style = styled
    reason = ranks > 1 and Shard(style, 0, ranks).obstacle(layer, scheme)
    return f"{layer.name}: {reason}" if reason else None


def connect(modules: Mapping[str, Any], slot: Slot, shard: Shard, backend: Backend) -> None:
    """Add the communication that a divided layer needs."""
    names = [layer.name for layer in slot.layers()]
    names += [slot.name.rpartition(".")[0]] * bool(slot.experts)  # they may be called as a whole
    for module in (modules[name] for name in names if name in modules):
        if shard.style.axis:
            before = partial(_own_columns, shard) if shard.style.whole else None
            backend.hook(module, before, partial(backend.join, gather=False))
        elif shard.style.whole:
            backend.hook(module, None, partial(backend.join, gather=True))


def _own_columns(shard: Shard, x: Tensor) -> Tensor:
    width = x.shape[-1] // shard.size
    return x[..., shard.rank * width : (shard.rank + 1) * width]


def shard_layer(layer: Any, style: str, size: int) -> Any:
    """Make a quantized linear layer column- or row-parallel over `size` processes, in place."""
    if style not in STYLES:
        raise unknown_choice("style", style, STYLES)
    backend = backend_of(layer)
    method = packed_method(layer)
    if method is None or method.layout.experts or method.shard:
        raise QuantizationError("shard_layer takes a quantized dense layer that is still whole")
    weight, shard = method.weight(layer), Shard(STYLES[style], backend.rank(size), size)
    if reason := shard.obstacle(Layer("", shape=weight.shape), weight.scheme):
        raise QuantizationError(f"the layer cannot be divided: {reason}")
    method.shard = shard
    method.store(layer, weight)
    if (bias := layer.bias) is not None:
        part = shard.floats(np.array(backend.array(bias.cpu())))
        backend.resize(bias, part.shape)
        backend.write(bias, part)
    connect({"": layer}, Slot("", "linear", weight.shape, lambda: layer), shard, backend)
    return layer
