"""One product for layers that read the same input, with no second copy of their weights.

Packed buffers are tile-major, so layers whose buffers lie one after the other in memory already
are the fused layer. `arrange` puts them so; `Projections` finds out whether they still are.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from itertools import accumulate, pairwise
from typing import Any

import torch
from torch import Tensor, nn

from qregistry.arrays import trim_heap
from qregistry.kernels import problem_for, product_for
from qregistry.kernels.reference import Product
from qregistry.layout import TILE, Layout
from qregistry.linear import PackedLinearMethod
from qregistry.names import FUSED

from .layers import QuantLinear
from .runtime import RUNTIME

BY_ROWS = {"codes", "scales", "zeros", "second_scale", "code_map"}


def is_plain(layer: Any) -> bool:
    """Whether a layer's forward pass is one packed product and nothing more."""
    method = getattr(layer, "quant_method", None)
    return type(layer) is QuantLinear and type(method) is PackedLinearMethod and not method.switch


def arrange(model: nn.Module) -> None:
    """Move the buffers of each q, k and v, and of each gate and up, next to each other.

    Addresses change, so this belongs where layers are made, before anyone can have kept one.
    """
    for module in model.modules():
        for names in FUSED.values():
            layers: list[Any] = [module._modules.get(name) for name in names]
            if layout := _joint_layout(layers):
                for name in BY_ROWS.intersection(layout.buffers):
                    _line_up(layers, name)
                _return_memory(layers[0].codes.device)


def _line_up(layers: Sequence[Any], name: str) -> None:
    parts = [layer._buffers[name] for layer in layers]
    if _adjacent(parts):
        return
    memory, start = torch.cat(parts).untyped_storage(), 0
    for layer, part in zip(layers, parts, strict=True):
        # A storage of its own keeps savers from taking the parts for tied tensors.
        layer._buffers[name] = _over(memory[start : start + part.nbytes], part)
        start += part.nbytes


def _return_memory(device: torch.device) -> None:
    """The parts' old blocks are too small for the next group, so allocators would keep them."""
    if device.type == "cuda":
        torch.cuda.synchronize(device)  # also as kernels read weights before earlier work has ended
        torch.cuda.empty_cache()
    else:
        trim_heap()


class Projections:
    """Float or packed layers on one input of the type and device of `like`, fused if they can be.

    Attributes:
        products: The packed products that a call runs.
    """

    def __init__(
        self, layers: Sequence[Any], like: Tensor, linear: Callable = nn.functional.linear
    ) -> None:
        self.products: list[Product] = []
        self.starts = [0]  # of each layer's part in a call's result, in bytes
        self.held = [dict(layer._buffers) for layer in layers]  # a fused view owns no memory
        layout = _joint_layout(layers)
        names = BY_ROWS.intersection(layout.buffers if layout else ())
        parts = {name: [buffers[name] for buffers in self.held] for name in names}
        if layout and all(map(_adjacent, parts.values())):
            buffers = self.held[0] | {name: _span(each) for name, each in parts.items()}
            bias = None if layers[0].bias is None else torch.cat([each.bias for each in layers])
            self.calls = [self._packed(layers[0], layout, buffers, bias, like)]
            self.starts += accumulate(each.out_features * like.itemsize for each in layers[:-1])
        else:
            self.calls = [
                self._packed(layer, layer.quant_method.layout, buffers, layer.bias, like)
                if is_plain(layer)
                else partial(linear, weight=layer.weight, bias=layer.bias)
                for layer, buffers in zip(layers, self.held, strict=True)
            ]

    def __call__(self, x: Tensor) -> tuple[list[Tensor], list[int]]:
        """For one row: the results, and the address of each layer's output within them."""
        results = [call(x) for call in self.calls]
        return results, [y.data_ptr() + start for y in results for start in self.starts]

    def _packed(
        self, layer: Any, layout: Layout, buffers: dict, bias: Tensor | None, like: Tensor
    ) -> Callable[[Tensor], Tensor]:
        device, dtype = RUNTIME.device(like), RUNTIME.dtype(like)
        problem = problem_for(layout, device, dtype, layer.quant_method.activations)
        self.products.append(product := product_for(problem, layer.quant_method.backend))
        bias = None if bias is None else bias.contiguous()
        return lambda x: product(x, buffers, bias)


def _joint_layout(layers: Sequence[Any]) -> Layout | None:
    """The layout of these layers as one, if that gives exactly their outputs side by side."""
    if len(layers) < 2 or not all(map(is_plain, layers)):
        return None
    first, layouts = layers[0], [layer.quant_method.layout for layer in layers]
    kinds = {
        (replace(layout, n=0), each.quant_method.activations, each.bias is None, each.codes.device)
        for layout, each in zip(layouts, layers, strict=True)
    }
    if len(kinds) > 1 or any(layout.n % TILE for layout in layouts[:-1]):
        return None
    if not (first.codes.is_cpu or first.codes.is_cuda):
        return None
    layout = layouts[0]
    for name in layout.buffers.keys() - BY_ROWS:  # these act on the input
        if not all(torch.equal(each._buffers[name], first._buffers[name]) for each in layers[1:]):
            return None
    # Each part keeps its own scales, even if it had one for the whole tensor.
    group = TILE // layout.scale_rows, layout.scheme.weight.group[1]
    scheme = layout.scheme.with_weight(group=group)
    return replace(layout, scheme=scheme, n=sum(each.n for each in layouts))


def _adjacent(parts: Sequence[Tensor]) -> bool:
    return all(a.data_ptr() + a.nbytes == b.data_ptr() for a, b in pairwise(parts))


def _span(parts: Sequence[Tensor]) -> Tensor:
    first, nbytes = parts[0], sum(part.nbytes for part in parts)
    memory = torch._C._construct_storage_from_data_pointer(first.data_ptr(), first.device, nbytes)
    return _over(memory, first)


def _over(memory: Any, like: Tensor) -> Tensor:
    rows = memory.nbytes() * len(like) // like.nbytes
    return like.new_empty(0).set_(memory, 0, (rows, *like.shape[1:]))
