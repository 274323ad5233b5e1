"""Paddle's experts: a list of like layers, whose projections come to share packed stacks.

The list can still be indexed, and each expert called. It also becomes callable as a whole, which
multiplies all experts in one pass.
"""

from collections.abc import Iterator
from functools import partial
from typing import Any

import paddle
from paddle import Tensor, nn

from qregistry.backend import Slot
from qregistry.base.errors import QuantizationError
from qregistry.naming.names import canonical, classify

from . import static
from .layers import Quantized


@static.whole_layer
class QuantStack(Quantized):
    """One projection of all experts. It is the sublayer `stack` of the first expert's."""

    def forward(self, x: Tensor, experts: Tensor) -> Tensor:
        return self.quant_method.multiply(self, x, None, experts)


class FloatStack(nn.Layer):
    """One projection on its way to becoming a `QuantStack`."""

    def __init__(self, members: list[nn.Linear]) -> None:
        super().__init__()
        self.__dict__["members"] = members  # not sublayers: they belong to the experts

    def release(self) -> None:
        """Turn the members into views of this stack, which drops their float weights."""
        members = self.__dict__.pop("members")
        members[0].add_sublayer("stack", self)
        for number, member in enumerate(members):
            del member._parameters["weight"]
            member.__dict__.update(number=number, source=(self,))
            object.__setattr__(member, "__class__", ExpertLinear)


@static.whole_layer
class ExpertLinear(nn.Layer):
    """One expert's projection."""

    number: int
    source: tuple[QuantStack]

    def forward(self, input: Tensor) -> Tensor:
        (stack,) = self.source
        if not paddle.in_dynamic_mode():  # a graph would decode the whole stack for each expert
            method = stack.quant_method
            layout, own = static.one_expert(method.layout, stack._buffers, self.number)
            return static.multiply(layout, own, input, self.bias, None, method.mode())
        rows = input.reshape([-1, input.shape[-1]])
        y = stack(rows, paddle.full([rows.shape[0]], self.number, "int32"))
        y = y.reshape([*input.shape[:-1], y.shape[-1]])
        return y if self.bias is None else y + self.bias

    def dequantize(self) -> Tensor:
        (stack,) = self.source
        weight = stack.quant_method.weight(stack, self.number).dequantize()
        return stack.quant_method.backend.tensor(weight, stack._buffers["codes"])


@static.whole_layer
class QuantExperts(nn.LayerList):
    def forward(self, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        """[T, H] for each token's experts [T, k] and their weights; the experts are gated MLPs."""
        experts = top_k_index.reshape([-1]).astype("int32")
        leaves = {canonical(leaf): leaf for leaf, _ in self[0].named_children()}

        def project(usual: str, x: Tensor) -> Tensor:
            leaf = leaves.get(usual, usual)
            members: list[Any] = [getattr(expert, leaf, None) for expert in self]
            if not isinstance(members[0], ExpertLinear):
                raise QuantizationError(f"these experts have no quantized {usual}; call each one")
            y = members[0].source[0](x, experts).astype("float32")
            if members[0].bias is None:
                return y
            biases = [member.bias.astype("float32") for member in members]
            biases.append(paddle.zeros_like(biases[0]))  # for tokens with no expert here
            return y + paddle.stack(biases)[experts.clip(0, len(self))]

        if "gate_up_proj" in leaves:
            gate, up = project("gate_up_proj", hidden_states).chunk(2, axis=-1)
        else:
            gate, up = project("gate_proj", hidden_states), project("up_proj", hidden_states)
        hidden = getattr(self[0], "act_fn", nn.functional.silu)(gate) * up
        each = project("down_proj", hidden.astype(hidden_states.dtype))
        each = each.reshape([*static.sizes(top_k_index), hidden_states.shape[-1]])
        weighted = each * top_k_weights.astype("float32").unsqueeze(-1)
        return weighted.sum(1).astype(hidden_states.dtype)


def stack_slots(layer: nn.Layer, name: str) -> Iterator[Slot]:
    """A slot for each projection that all the experts of a list have in one shape."""
    is_experts = isinstance(layer, nn.LayerList) and name.rpartition(".")[2] == "experts"
    if not is_experts or not len(layer) or layer[0] is None:
        return
    for leaf, _ in layer[0].named_children():
        members: list[Any] = [getattr(expert, leaf, None) for expert in layer]
        plain = all(type(member) is nn.Linear for member in members)
        if plain and len({tuple(member.weight.shape) for member in members}) == 1:
            k, n = members[0].weight.shape
            full = f"{name}.{leaf}"
            yield Slot(full, classify(full), (n, k), partial(_open, layer, members), len(members))


def _open(experts: nn.LayerList, members: list[nn.Linear]) -> FloatStack:
    object.__setattr__(experts, "__class__", QuantExperts)
    return FloatStack(members)
