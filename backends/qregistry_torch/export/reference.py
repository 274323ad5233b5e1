"""What the quantized torch model computes, recorded for `verify`."""

from collections.abc import Callable, Mapping
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch import Tensor, nn

from qregistry.base.errors import QuantizationError, abbreviate
from qregistry.components.bundle import Port
from qregistry.components.verification import lowest_cosine, reference_key
from qregistry.layers.linear import packed_method

from .calls import Flat
from .graphs import Part


class Reference:
    """The inputs and outputs of each graph.

    Attributes:
        repeatability: For each graph, the cosine of the model with itself when its layers' inputs
            change in the last bit. Each input that then rounds the other way makes more do so in
            the next layer, so in a deep model no two implementations come closer than this.
    """

    def __init__(self) -> None:
        self.tensors: dict[str, Tensor] = {}
        self.repeatability: dict[str, float] = {}

    def add(
        self, graph: str, module: nn.Module, run: Callable[[Flat], Flat], calls: list[Flat]
    ) -> None:
        self.repeatability[graph] = 1.0
        for index, call in enumerate(calls):
            result = run(call)
            if odd := [name for name, t in result.tensors.items() if not t.isfinite().all()]:
                raise QuantizationError(
                    f"the quantized model gives NaN or infinity in {abbreviate(odd)}"
                )
            for direction, flat in (("inputs", call), ("outputs", result)):
                for name, tensor in flat.tensors.items():
                    key = reference_key(graph, index, direction, name)
                    self.tensors[key] = tensor.cpu().contiguous().clone()
            with _jitter(module):
                found = lowest_cosine(run(call).arrays(), result.arrays())
            self.repeatability[graph] = min(self.repeatability[graph], found)

    def save(self, path: Path) -> None:
        safetensors.torch.save_file(self.tensors, path)


def examples_of(part: Part, described: Mapping[str, Any]) -> list[Flat]:
    """The traced call, and another that the graph takes, of other shapes if there is one."""
    first, *others = (call for calls in part.calls for call in calls)
    ports = {name: Port.parse(port) for name, port in described["inputs"].items()}

    def shapes(call: Flat) -> list[tuple[int, ...]]:
        return [tuple(call.tensors[name].shape) for name in ports]

    if any(call.skeleton != first.skeleton for call in part.calls[0]):
        raise QuantizationError(
            "the model calls it with changing arguments that are not tensors, which a graph fixes"
        )
    others = [c for c in others if c.skeleton == first.skeleton]
    others = [c for c in others if all(map(Port.fits, ports.values(), shapes(c)))]
    others.sort(key=lambda call: shapes(call) != shapes(first))
    return [call.cast(part.dtype) for call in (first, *others[-1:])]


def _jitter(module: nn.Module) -> ExitStack:
    generator = torch.Generator().manual_seed(0)
    hooks = ExitStack()

    def nudge(layer: nn.Module, args: tuple) -> tuple:
        signs = [torch.randint(-1, 2, x.shape, generator=generator).to(x) for x in args]
        return tuple(x.nextafter(x + x * sign) for x, sign in zip(args, signs, strict=True))

    for layer in module.modules():
        if (method := packed_method(layer)) and method.scheme.input:
            hooks.enter_context(layer.register_forward_pre_hook(nudge))
    return hooks
