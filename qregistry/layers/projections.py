"""Layers that read one input, as the fewest matmuls that a step can run by address.

Packed buffers are tile-major, so layers whose buffers lie one after the other in memory already
are one layer, with no second copy of their weights.
"""

from abc import ABC, abstractmethod
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

from qregistry.backend import Backend
from qregistry.base.arrays import Module, Tensor, namespace
from qregistry.base.errors import QuantizationError
from qregistry.kernels import matmul_for, problem_for
from qregistry.kernels.decoding.decoder import FloatMatmul, Matmul, PackedMatmul
from qregistry.kernels.matmul.reference import Buffers
from qregistry.layout import TILE, Layout

from .linear import PackedLinearMethod, packed_method
from .operands import check_buffers
from .stacking import ROW_ARRAYS


class _Packed(NamedTuple):
    layout: Layout
    activations: str
    buffers: Buffers
    bias: Tensor | None


class Projections(ABC):
    """A framework's part in this.

    Attributes:
        float_layers, packed_layers: The exact classes whose forward pass is one matmul.
    """

    backend: Backend
    float_layers: Collection[type]
    packed_layers: Collection[type]

    @staticmethod
    @abstractmethod
    def linear(x: Tensor, weight: Tensor, bias: Tensor | None, transposed: bool) -> Tensor: ...

    @abstractmethod
    def children(self, module: Module) -> Mapping[str, Module]: ...

    @abstractmethod
    def stacks(self, experts: Module) -> tuple[Module, dict[str, Module]]:
        """The module that has the experts' activation, and their packed stacks without a bias."""

    def joined(self, parts: Sequence[Tensor]) -> Tensor | None:
        """One tensor over these, if each lies right after the one before."""
        return None

    def is_transposed(self, layer: Module) -> bool:
        return False

    def takes(self, layer: Module) -> bool:
        return type(layer) in self.float_layers or self._plain_method(layer) is not None

    def are_alike(self, layers: Sequence[Module]) -> bool:
        """Whether these layers' buffers, one after the other, are those of one layer."""
        methods = [method for layer in layers if (method := self._plain_method(layer))]
        if len(layers) < 2 or len(methods) < len(layers):
            return False
        kinds = {
            (replace(method.layout, n=0), method.activations, self.backend.bias(layer) is None)
            for method, layer in zip(methods, layers, strict=True)
        }
        is_tiled = not any(method.layout.n % TILE for method in methods[:-1])
        return len(kinds) == 1 and is_tiled and not methods[0].layout.experts

    def matmuls(self, layers: Sequence[Module], like: Tensor) -> tuple[Matmul, ...]:
        """For inputs of the type and device of `like`: one for each layer, or one for all."""
        weights = [self._weight(layer, like) for layer in layers]
        packed = [each for each in weights if isinstance(each, _Packed)]
        if self.are_alike(layers) and (fused := self._fused(packed, like)):
            return (self._matmul(fused, like, packed),)
        return tuple(self._matmul(w, like) if isinstance(w, _Packed) else w for w in weights)

    def _plain_method(self, layer: Module) -> PackedLinearMethod | None:
        method = packed_method(layer) if type(layer) in self.packed_layers else None
        return method if type(method) is PackedLinearMethod and not method.switch else None

    def _weight(self, layer: Module, like: Tensor) -> _Packed | FloatMatmul:
        """A layer's tensors as they are checked now, even if it is later given other data."""
        backend = self.backend
        if method := self._plain_method(layer):
            layout, own = method.layout, backend.buffers(layer)
            check_buffers(layout, own, backend)
            self._check_place(own["codes"], like)
            buffers = {name: own[name].detach() for name in layout.buffers}
            return _Packed(layout, method.activations, buffers, self._bias(layer, layout.n, like))
        weight = backend.parameters(layer)["weight"].detach()
        self._check_place(weight, like)
        transposed = self.is_transposed(layer)
        bias = self._bias(layer, weight.shape[1 if transposed else 0], like)
        return FloatMatmul(self.linear, weight, bias, transposed)

    def _check_place(self, weight: Tensor, like: Tensor) -> None:
        device = self.backend.device(like)
        if self.backend.device(weight) != device or not self.backend.has_memory(weight):
            raise QuantizationError(f"a layer's weight holds no values on {device}")

    def _bias(self, layer: Module, outputs: int, like: Tensor) -> Tensor | None:
        backend = self.backend
        if (bias := backend.bias(layer)) is None:
            return None
        if not (tuple(bias.shape) == (outputs,) and backend.has_memory(bias)):
            raise QuantizationError(f"a layer's bias does not hold its {outputs} values")
        return backend.tensor(backend.array(bias), like, backend.dtype(like))

    def _matmul(self, weight: _Packed, like: Tensor, parts: object = None) -> PackedMatmul:
        backend = self.backend
        spec = problem_for(
            weight.layout, backend.device(like), backend.dtype(like), weight.activations
        )
        return PackedMatmul(matmul_for(spec, backend, like), weight.buffers, weight.bias, parts)

    def _fused(self, parts: list[_Packed], like: Tensor) -> _Packed | None:
        """These as one weight, if that gives exactly their outputs side by side."""
        array, first = self.backend.array, parts[0]
        layout, buffers = first.layout, dict(first.buffers)
        for name in layout.buffers:
            tensors = [part.buffers[name] for part in parts]
            if name not in ROW_ARRAYS:  # it acts on the input
                if not all((array(each) == array(tensors[0])).all() for each in tensors[1:]):
                    return None
            elif (joined := self.joined(tensors)) is not None:
                buffers[name] = joined
            else:
                return None
        # Each part keeps its own scales, even if it had one for the whole tensor.
        group = TILE // layout.scale_rows, layout.scheme.weight.group[1]
        scheme = layout.scheme.with_weight(group=group)
        layout = replace(layout, scheme=scheme, n=sum(part.layout.n for part in parts))
        biases = [array(part.bias) for part in parts if part.bias is not None]
        bias = self.backend.tensor(namespace(biases[0]).concat(biases), like) if biases else None
        return _Packed(layout, first.activations, buffers, bias)
