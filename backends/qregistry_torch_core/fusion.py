"""One matmul for layers that read the same input, with no second copy of their weights.

Packed buffers are tile-major, so layers whose buffers lie one after the other in memory already
are the fused layer. `arrange` puts them so, and they stay so when the model is moved or copied.
`Projections` finds out whether they still are.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor, nn

from qregistry.base.errors import QuantizationError
from qregistry.kernels import matmul_for, problem_for
from qregistry.kernels.matmul.reference import MatmulKernel
from qregistry.layers.linear import PackedLinearMethod
from qregistry.layers.operands import check_buffers
from qregistry.layers.stacking import ROW_ARRAYS
from qregistry.layout import TILE, Layout
from qregistry.naming.names import FUSED

from .layers import QuantLinear
from .memory import has_memory
from .runtime import RUNTIME
from .siblings import Siblings, adjacent, over


def is_plain(layer: Any) -> bool:
    """Whether a layer's forward pass is one packed matmul and nothing more."""
    method = getattr(layer, "quant_method", None)
    return type(layer) is QuantLinear and type(method) is PackedLinearMethod and not method.switch


def arrange(model: nn.Module) -> None:
    """Move the buffers of each q, k and v, and of each gate and up, next to each other.

    Addresses change, so this belongs where layers are made, before anyone can have kept one.
    """
    for module in model.modules():
        for names in FUSED.values():
            layers: list[Any] = [module._modules.get(name) for name in names]
            if _alike(layers):
                siblings = Siblings(len(layers))
                for position, layer in enumerate(layers):
                    layer.siblings = siblings
                    layer.position = position
                    siblings.join(position, layer)


class Projections:
    """Float or packed layers on one input of the type and device of `like`, fused if they can be.

    Attributes:
        matmuls: The packed matmuls that a call runs.
    """

    def __init__(
        self, layers: Sequence[Any], like: Tensor, linear: Callable = nn.functional.linear
    ) -> None:
        for layer in layers:
            _check(layer, like)
        self.matmuls: list[MatmulKernel] = []
        self.starts = [0]  # of each layer's part in a call's result, in bytes
        self.held = [_aliases(layer) for layer in layers]  # a fused view owns no memory
        biases: list = [_bias(layer, like) for layer in layers]
        layout = _joint_layout(layers)
        names = ROW_ARRAYS.intersection(layout.buffers if layout else ())
        parts = {name: [buffers[name] for buffers in self.held] for name in names}
        if layout and all(map(adjacent, parts.values())):
            buffers = self.held[0] | {name: _span(each) for name, each in parts.items()}
            bias = None if biases[0] is None else torch.cat(biases)
            self.calls = [self._packed(layers[0], layout, buffers, bias, like)]
            self.starts += accumulate(each.out_features * like.itemsize for each in layers[:-1])
        else:
            self.calls = [
                self._packed(layer, layer.quant_method.layout, buffers, bias, like)
                if is_plain(layer)
                else partial(linear, weight=layer.weight, bias=bias)
                for layer, buffers, bias in zip(layers, self.held, biases, strict=True)
            ]

    def __call__(self, x: Tensor) -> tuple[list[Tensor], list[int]]:
        """For one row: the results, and the address of each layer's output within them."""
        results = [call(x) for call in self.calls]
        return results, [y.data_ptr() + start for y in results for start in self.starts]

    def _packed(
        self, layer: Any, layout: Layout, buffers: dict, bias: Tensor | None, like: Tensor
    ) -> Callable[[Tensor], Tensor]:
        method = layer.quant_method
        spec = problem_for(layout, RUNTIME.device(like), RUNTIME.dtype(like), method.activations)
        kernel = matmul_for(spec, method.backend, like)
        self.matmuls.append(kernel)
        return lambda x: kernel(x, buffers, bias)


def _check(layer: Any, like: Tensor) -> None:
    """Calls go straight to kernels, by the addresses that a layer's tensors have now."""
    if is_plain(layer):
        method = layer.quant_method
        check_buffers(method.layout, layer._buffers, method.backend)
        outputs = method.layout.n
        weight = layer.codes
    else:
        weight = layer.weight
        outputs = len(weight)
    if weight.device != like.device or not has_memory(weight):
        raise QuantizationError(f"a layer's weight holds no values on {like.device}")
    bias = layer.bias
    if bias is not None and not (bias.shape == (outputs,) and has_memory(bias)):
        raise QuantizationError(f"a layer's bias does not hold its {outputs} values")


def _aliases(layer: Any) -> dict[str, Tensor]:
    """A layer's buffers as they were checked, even if they are later given other `.data`."""
    return {name: tensor.detach() for name, tensor in layer._buffers.items() if tensor is not None}


def _bias(layer: Any, like: Tensor) -> Tensor | None:
    return None if layer.bias is None else layer.bias.detach().to(like).contiguous()


def _alike(layers: Sequence[Any]) -> bool:
    """Whether these layers' buffers, one after the other, are those of one layer."""
    if len(layers) < 2 or not all(map(is_plain, layers)):
        return False
    layouts = [layer.quant_method.layout for layer in layers]
    kinds = {
        (replace(layout, n=0), layer.quant_method.activations, layer.bias is None)
        for layout, layer in zip(layouts, layers, strict=True)
    }
    return len(kinds) == 1 and not any(layout.n % TILE for layout in layouts[:-1])


def _joint_layout(layers: Sequence[Any]) -> Layout | None:
    """The layout of these layers as one, if that gives exactly their outputs side by side."""
    if not _alike(layers):
        return None
    first = layers[0]
    layouts = [layer.quant_method.layout for layer in layers]
    layout = layouts[0]
    for name in layout.buffers.keys() - ROW_ARRAYS:  # these act on the input
        if not all(torch.equal(each._buffers[name], first._buffers[name]) for each in layers[1:]):
            return None
    # Each part keeps its own scales, even if it had one for the whole tensor.
    group = TILE // layout.scale_rows, layout.scheme.weight.group[1]
    scheme = layout.scheme.with_weight(group=group)
    return replace(layout, scheme=scheme, n=sum(each.n for each in layouts))


def _span(parts: Sequence[Tensor]) -> Tensor:
    first = parts[0]
    nbytes = sum(part.nbytes for part in parts)
    memory = torch._C._construct_storage_from_data_pointer(first.data_ptr(), first.device, nbytes)
    return over(memory, first)
