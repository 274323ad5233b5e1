"""Tensor parallelism: which layers are divided, and how the ranks' results are joined."""

from collections.abc import Callable, Iterable, Mapping
from functools import partial

import numpy as np

from qregistry.backend import Backend, Slot, backend_of
from qregistry.base.arrays import Module, Tensor
from qregistry.base.errors import QuantizationError, unknown_choice
from qregistry.checkpoint import Checkpoint
from qregistry.layers.linear import packed_method
from qregistry.layers.shard import STYLES, Shard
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
    shards, distinct = {}, {}
    by_head = False
    for layer, scheme in layers:
        style = STYLES.get(style_of(layer) or "")
        if style is None:
            continue
        shard = Shard(style, rank, size)
        if layer.kind != "head":
            distinct[layer.shape, layer.kind, scheme, style] = layer
        elif shard.obstacle(layer, scheme):  # a vocabulary of any size can stay whole
            continue
        shards[layer.name] = shard
        by_head |= layer.leaf == "o_proj" and not style.whole
    if not shards:
        raise QuantizationError("this model has no plan for tensor parallelism; use device_map")

    def obstacle(ranks: int) -> str | None:
        for key in ("num_attention_heads", "num_key_value_heads"):
            count = checkpoint.setting(key)
            if by_head and isinstance(count, int) and count % ranks:
                return f"{key} is {count}"
        for (_, _, scheme, style), layer in distinct.items():
            if reason := Shard(style, 0, ranks).obstacle(layer, scheme):
                return f"{layer.name}: {reason}"
        return None

    if reason := obstacle(size):
        working = [str(ranks) for ranks in range(1, MAX_RANKS + 1) if not obstacle(ranks)]
        raise QuantizationError(
            f"tensor_parallel_size {size} does not fit: {reason}. These do: {', '.join(working)}."
        )
    return shards


def connect(modules: Mapping[str, Module], slot: Slot, shard: Shard, backend: Backend) -> None:
    """Add the communication that a divided layer needs."""
    names = [layer.name for layer in slot.layers()]
    if slot.experts:  # they may be called as a whole
        names.append(slot.name.rpartition(".")[0])
    for name in names:
        if name in modules:
            _connect(modules[name], shard, backend)


def _connect(module: Module, shard: Shard, backend: Backend) -> None:
    if shard.style.axis:
        before = partial(_own_columns, shard) if shard.style.whole else None
        backend.hook(module, before, partial(backend.join, gather=False))
    elif shard.style.whole:
        backend.hook(module, None, partial(backend.join, gather=True))


def _own_columns(shard: Shard, x: Tensor) -> Tensor:
    width = x.shape[-1] // shard.size
    return x[..., shard.rank * width : (shard.rank + 1) * width]


def shard_layer(layer: Module, style: str, size: int) -> Module:
    """Make a quantized linear layer column- or row-parallel over `size` processes, in place."""
    if style not in STYLES:
        raise unknown_choice("style", style, STYLES)
    backend = backend_of(layer)
    method = packed_method(layer)
    if method is None or method.layout.experts or method.shard:
        raise QuantizationError("shard_layer takes a quantized dense layer that is still whole")
    weight = method.weight(layer)
    shard = Shard(STYLES[style], backend.rank(size), size)
    if reason := shard.obstacle(Layer("", shape=weight.shape), weight.scheme):
        raise QuantizationError(f"the layer cannot be divided: {reason}")
    method.shard = shard
    method.store(layer, weight)
    if (bias := backend.bias(layer)) is not None:
        part = shard.floats(np.array(backend.array(bias.cpu())))
        backend.resize(bias, part.shape)
        backend.write(bias, part)
    _connect(layer, shard, backend)
    return layer
