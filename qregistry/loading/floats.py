"""Reading a model's float tensors from a checkpoint, where no model library does it."""

from collections.abc import Callable
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from qregistry.base.errors import QuantizationError, abbreviate, error_context
from qregistry.naming.names import canonical

if TYPE_CHECKING:
    from .loader import Loader


class FloatSource(NamedTuple):
    """`shape` is that of the result, which under tensor parallelism is not the model's."""

    shape: tuple[int, ...]
    read: Callable[[], np.ndarray]


def float_sources(loader: "Loader") -> dict[str, FloatSource]:
    """The source of each tensor of the matched model that is not being quantized."""
    replaced = {layer.name for target in loader.targets for layer in target.slot.layers()}
    replaced |= {target.slot.name for target in loader.targets}
    found: dict[int, tuple[str, FloatSource]] = {}  # by identity, as tied tensors need one source
    missing = {}
    state = loader.backend.state(loader.model)
    kept = {
        id(t): name
        for name, t in state.items()
        if f".{name}".removesuffix(".weight")[1:] not in replaced
    }
    for name, tensor in state.items():
        if id(tensor) not in kept:
            continue
        with error_context(name):
            source = _source(loader, name, tuple(tensor.shape))
        if source:
            found.setdefault(id(tensor), (kept[id(tensor)], source))
        else:
            missing[id(tensor)] = name
    if lacking := [name for key, name in missing.items() if key not in found]:
        raise QuantizationError(f"the checkpoint has no tensor for {abbreviate(lacking)}")
    return dict(found.values())


def _source(loader: "Loader", name: str, shape: tuple[int, ...]) -> FloatSource | None:
    owner, _, suffix = name.rpartition(".")
    flip = loader.backend.is_transposed(loader.modules.get(owner))
    stack = loader.slots.get(name.removesuffix("_bias"))
    if not (stack and stack.experts):
        return _module_source(loader, owner, suffix, shape, flip)
    suffix = "bias" if name.endswith("_bias") else "weight"
    found = [_module_source(loader, e.name, suffix, shape[1:], flip) for e in stack.layers()]
    each = [source for source in found if source]
    if len(each) < len(found):
        return None
    return FloatSource((len(each), *each[0].shape), lambda: np.stack([e.read() for e in each]))


def _module_source(
    loader: "Loader", owner: str, suffix: str, shape: tuple[int, ...], flip: bool
) -> FloatSource | None:
    is_matrix = suffix == "weight" and len(shape) == 2
    turn = -1 if is_matrix and flip else 1
    shard, local = loader.shards.get(owner), shape
    if shard:
        n, k = (*shape[::turn], 1)[:2]
        local = shard.shape((n, k))[: len(shape)][::turn]
    if loader.empty:
        return FloatSource(local, lambda: np.zeros(local, np.float32))
    pieces = loader.sources.find(owner)
    if not pieces and canonical(owner).endswith("gate.moe_statics"):  # ERNIE's router bias
        pieces = loader.sources.find(owner.replace("gate.moe_statics", "moe_statics"))
    stored = [loader.plan.modules.get(piece.name) for piece in pieces]
    modules = [module for module in stored if module and suffix in module.tensors]
    if not modules or len(modules) < len(pieces):
        return None
    shapes = [m.weight_shape if is_matrix else m.tensors[suffix].shape for m in modules]
    loader.sources.check_shape(owner, pieces, shapes, shape[::turn])
    order = loader.row_order(owner, pieces)

    def read() -> np.ndarray:
        parts = [m.read_weight() if is_matrix else m.tensors[suffix].read() for m in modules]
        array = np.concatenate(parts) if len(parts) > 1 else parts[0]
        array = array[pieces[0].rows if order is None else order] if array.ndim else array
        array = shard.floats(array) if shard else array
        return array.T if turn < 0 else array

    return FloatSource(local, read)
