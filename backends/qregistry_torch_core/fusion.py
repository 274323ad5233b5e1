"""One matmul for layers that read the same input, with no second copy of their weights.

`arrange` puts their buffers one after the other, and they stay so when the model is moved or
copied. `Projections` finds out whether they still are.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from qregistry.layers.projections import Projections
from qregistry.naming.names import FUSED

from .backend import BACKEND
from .layers import QuantLinear, QuantStack
from .siblings import Siblings, adjacent, over


class TorchProjections(Projections):
    backend = BACKEND
    float_layers = (nn.Linear,)
    packed_layers = QuantLinear, QuantStack

    @staticmethod
    def linear(x: Tensor, weight: Tensor, bias: Tensor | None, transposed: bool) -> Tensor:
        return nn.functional.linear(x, weight, bias)

    def children(self, module: nn.Module) -> Mapping[str, nn.Module]:
        return module._modules

    def stacks(self, experts: nn.Module) -> tuple[nn.Module, dict[str, nn.Module]]:
        return experts, {
            name: stack
            for name, stack in experts._modules.items()
            if isinstance(stack, QuantStack) and getattr(experts, f"{name}_bias", None) is None
        }

    def joined(self, parts: Sequence[Tensor]) -> Tensor | None:
        if not adjacent(parts):
            return None
        first, size = parts[0], sum(part.nbytes for part in parts)
        memory = torch._C._construct_storage_from_data_pointer(first.data_ptr(), first.device, size)
        return over(memory, first)


PROJECTIONS = TorchProjections()


def arrange(model: nn.Module) -> None:
    """Move the buffers of each q, k and v, and of each gate and up, next to each other.

    Addresses change, so this belongs where layers are made, before anyone can have kept one.
    """
    for module in model.modules():
        for names in FUSED.values():
            layers: list[Any] = [module._modules.get(name) for name in names]
            if PROJECTIONS.are_alike(layers):
                siblings = Siblings(len(layers))
                for position, layer in enumerate(layers):
                    layer.siblings = siblings
                    layer.position = position
                    siblings.join(position, layer)
