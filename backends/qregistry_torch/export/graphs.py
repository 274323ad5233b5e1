"""One submodule as one ONNX graph."""

import logging
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import onnx
import torch
from onnxscript import ir
from torch import Tensor, nn

from qregistry.base.arrays import to_numpy
from qregistry.base.errors import QuantizationError
from qregistry.components import qdq
from qregistry.components.artifacts import weights_name
from qregistry.layers.operands import wrong_width
from qregistry.loading.state import quantized_layers
from qregistry.numerics.weight import QuantizedWeight
from qregistry_torch_core.layers import QuantLinear

from .calls import Flat, flat_call, flat_result


@dataclass
class Part:
    """A submodule that becomes a graph.

    Attributes:
        path: Its name in the model.
        dtype: Of its weights, inputs and outputs.
        inner: Of its arithmetic.
        calls: Its arguments, for each sample.
    """

    name: str
    component: str
    path: str
    module: nn.Module
    dtype: torch.dtype
    inner: torch.dtype
    calls: list[list[Flat]] = field(default_factory=list)

    def cast(self) -> None:
        """Round its weights, and let the rest of the model go on calling it in its own type."""
        floats = [p.dtype for p in self.module.parameters() if p.is_floating_point()]
        copies: dict[Tensor, Tensor] = {}  # new tensors, in case the rest shares the old ones
        for name, old in self.module.state_dict(keep_vars=True).items():
            if old.is_floating_point():
                if old not in copies:
                    new = old.detach().to(self.dtype).to(self.inner)
                    copies[old] = nn.Parameter(new, False) if isinstance(old, nn.Parameter) else new
                owner, _, leaf = name.rpartition(".")
                setattr(self.module.get_submodule(owner), leaf, copies[old])
        self.module.forward = partial(self._forward, next(iter(floats), torch.float32))

    def run(self, call: Flat) -> Flat:
        """What the graph computes."""
        forward = partial(type(self.module).forward, self.module)
        return flat_result(call.cast(self.dtype).cast(self.inner).call(forward)).cast(self.dtype)

    def write(self, path: Path, target: str) -> dict[str, Any]:
        """Returns the graph's description for the metadata."""
        example = self.calls[0][0].cast(self.dtype)
        result = self.run(example)
        layers: dict[str, nn.Module] = dict(quantized_layers(self.module))
        for name, layer in layers.items():
            if not isinstance(layer, QuantLinear):
                raise QuantizationError(f"{name}: only linear layers are exported quantized")
        # The batch is fixed. Axis 1, the sequence, varies wherever the module's code allows it.
        axes = {} if self.component == "vit" else {1: torch.export.Dim.AUTO}
        tensors = tuple(example.tensors.values())
        with _placeholders(layers), _quiet():
            try:
                model = torch.onnx.export(
                    _Traced(self, example).eval(),
                    tensors,
                    input_names=list(example.tensors),
                    output_names=list(result.tensors),
                    dynamic_shapes=(tuple(axes if t.dim() > 1 else {} for t in tensors),),
                    opset_version=qdq.OPSET,
                    verbose=False,
                ).model
            except torch.onnx.OnnxExporterError as error:
                reason = str(error.__cause__ or error).strip().partition("\n")[0]
                raise QuantizationError(f"torch cannot export it: {reason:.300}") from error
        qdq.expand(model, lambda name: _weight(layers[name], target), target)
        if self.inner != self.dtype:
            qdq.narrow(model, _name(self.dtype))
        ir.passes.common.NameFixPass()(model)
        for node in model.graph.all_nodes():
            node.metadata_props.clear()  # stack traces, with this machine's paths
        ir.save(model, path, external_data=weights_name(path.name))
        path.with_name(weights_name(path.name)).touch()
        onnx.checker.check_model(path, full_check=True)
        return {
            "component": self.component,
            "module": self.path,
            "inputs": _ports(example, model.graph.inputs),
            "outputs": _ports(result, model.graph.outputs),
            "call": example.skeleton,
            "result": result.skeleton,
        }

    def _forward(self, outer: torch.dtype, /, *args: object, **kwargs: object) -> object:
        return self.run(flat_call(self.module, args, kwargs)).cast(outer).value()


class _Traced(nn.Module):
    def __init__(self, part: Part, example: Flat) -> None:
        super().__init__()
        self.module = part.module
        self.run = part.run
        self.skeleton = example.skeleton
        self.names = list(example.tensors)

    def forward(self, *tensors: Tensor) -> tuple[Tensor, ...]:
        call = Flat(self.skeleton, dict(zip(self.names, tensors, strict=True)))
        return tuple(self.run(call).tensors.values())


@contextmanager
def _placeholders(layers: dict[str, nn.Module]) -> Iterator[None]:
    """Each layer is traced as one node, so that torch's optimizer cannot fold its Q/DQ away."""
    before = {name: vars(layer).get("forward") for name, layer in layers.items()}
    for name, layer in layers.items():
        layer.forward = partial(_placeholder, layer, name)
    try:
        yield
    finally:
        for name, layer in layers.items():
            del layer.forward
            if before[name]:
                layer.forward = before[name]


def _placeholder(layer: QuantLinear, name: str, input: Tensor) -> Tensor:
    layout = layer.quant_method.layout
    if input.shape[-1] != layout.k:  # this also tells the tracer that the width is fixed
        raise wrong_width(layout, input)
    x = input if input.dim() in (2, 3) else input.reshape(-1, layout.k)  # as TensorRT needs
    y = torch.onnx.ops.symbolic(
        f"{qdq.DOMAIN}::{qdq.PLACEHOLDER}",
        [x],
        {"layer": name},
        dtype=x.dtype,
        shape=[*x.shape[:-1], layout.n],
        version=1,
    )
    y = y if x is input else y.reshape(*input.shape[:-1], layout.n)
    return y if layer.bias is None else y + layer.bias


def _weight(layer: QuantLinear, target: str) -> QuantizedWeight:
    method = layer.quant_method
    qdq.check(method.scheme, method.layout.k, target)
    return method.weight(layer).map(to_numpy)


@contextmanager
def _quiet() -> Iterator[None]:
    """The exporter talks of its own internals, such as operators of packages that are absent."""
    logger = logging.getLogger("torch.onnx")
    level = logger.level
    logger.setLevel(logging.ERROR)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        logger.setLevel(level)


def _name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def _ports(flat: Flat, values: Sequence[ir.Value]) -> dict[str, Any]:
    return {
        name: {
            "dtype": _name(tensor.dtype),
            "shape": list(tensor.shape),
            "dynamic": [axis for axis, size in enumerate(value.shape) if not isinstance(size, int)],
        }
        for (name, tensor), value in zip(flat.tensors.items(), values, strict=True)
    }
