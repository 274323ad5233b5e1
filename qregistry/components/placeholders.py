"""Writing out the quantized layers in a graph that a framework's own ONNX exporter made.

Each call of a layer is one placeholder node there, which takes the packed buffers. It becomes the
Q/DQ nodes of `qdq` where ONNX has the weight's type, and else operators that decode those buffers.
"""

import json
from collections.abc import Iterable
from dataclasses import replace
from functools import partial

import numpy as np
from onnxscript import ir

from qregistry.base.errors import QuantizationError
from qregistry.layers import graph
from qregistry.layers.packed import layout_of
from qregistry.numerics.weight import QuantizedWeight

from . import qdq

PLACEHOLDER = "Packed"  # in qdq.DOMAIN; its attribute `call` is what `describe` gives
OLDEST_OPSET = 13
QDQ_IR_VERSION = 10  # the first with 4-bit integers


def describe(spec: str, operands: Iterable[str], dtype: str, activations: str = "a16") -> str:
    """`operands` name the node's inputs: the buffers, and `ids` or `x`, `bias` and `experts`."""
    return json.dumps([spec, list(operands), dtype, activations])


def expand(model: ir.Model, allow_qdq: bool) -> None:
    """Replace each placeholder. Q/DQ nodes raise the opset to `qdq.OPSET`, if it is lower."""
    calls = [_Call(node) for node in model.graph.all_nodes() if node.op_type == PLACEHOLDER]
    tables = {call.operands["codes"] for call in calls if "ids" in call.operands}
    names: dict[tuple, str] = {}
    for call in calls:
        # Q/DQ nodes would store the table of a tied head a second time.
        weight = call.qdq_weight() if allow_qdq and call.operands["codes"] not in tables else None
        if weight:
            name = call.operands["codes"].name.removesuffix("codes") + "qdq"
            if name in names.values():  # equal codes are stored once, whatever their scales
                name += f"_{len(names)}"
            name = names.setdefault((call.dtype, *call.buffers.values()), name)
            call.replace(*call.as_qdq(model.graph, name, weight))
        else:
            call.replace(*call.as_operators())
    if names:
        model.opset_imports[""] = max(model.opset_imports[""], qdq.OPSET)
        model.ir_version = max(model.ir_version, QDQ_IR_VERSION)
    if calls:
        del model.opset_imports[qdq.DOMAIN]
        ir.passes.common.RemoveUnusedNodesPass()(model)
        ir.passes.common.NameFixPass()(model)


class _Call:
    def __init__(self, node: ir.Node) -> None:
        spec, names, self.dtype, self.activations = json.loads(node.attributes["call"].value)
        self.node = node
        self.layout = layout_of(spec)
        self.names = names
        self.buffers = {name: self.operands[name] for name in self.layout.buffers}

    @property
    def operands(self) -> dict[str, ir.Value]:
        """As they are now: an input may be the result of a call that has been replaced."""
        return dict(zip(self.names, map(_source, self.node.inputs), strict=True))

    def qdq_weight(self) -> QuantizedWeight | None:
        """The weight, if Q/DQ nodes can hold it exactly, and in no more bits."""
        scheme = self.layout.scheme
        if self.activations != "native":
            scheme = replace(scheme, input=None)
        tensors = {name: ir.convenience.get_const_tensor(v) for name, v in self.buffers.items()}
        is_widened = scheme.weight.second_scale and not scheme.input  # to FP8, for onnxruntime
        if self.layout.experts or is_widened or None in tensors.values():
            return None
        try:
            qdq.check(scheme, self.layout.k, "portable")
        except QuantizationError:
            return None
        weight = self.layout.unpack({name: tensor.numpy() for name, tensor in tensors.items()})
        if weight.zeros is not None and weight.zeros.max() > scheme.weight.number.max:  # GPTQ's
            return None
        return replace(weight, scheme=scheme)

    def as_qdq(
        self, root: ir.Graph, name: str, weight: QuantizedWeight
    ) -> tuple[list[ir.Node], ir.Value]:
        layer = qdq.LayerNodes(root, name, np.dtype(self.dtype), "portable")
        y = layer.matmul(self.operands["x"], weight)
        if "bias" in self.operands:
            y = layer.op("Add", y, self.operands["bias"])
        return layer.nodes, y

    def as_operators(self) -> tuple[list[ir.Node], ir.Value]:
        nodes: list[ir.Node] = []
        dtypes = {name: dtype for name, (_, dtype) in self.layout.buffers.items()}
        dtypes |= dict.fromkeys(("x", "bias"), self.dtype)
        dtypes |= dict.fromkeys(("experts", "ids"), "int32")  # or int64, to which both are cast
        symbols = {
            name: graph.Symbol(partial(_add_node, nodes), value, dtypes[name])
            for name, value in self.operands.items()
        }
        if "ids" in symbols:
            y = graph.effective_rows(self.layout, symbols, symbols["ids"]).cast(self.dtype)
        else:
            x, bias, experts = symbols["x"], symbols.get("bias"), symbols.get("experts")
            y = graph.multiply(self.layout, symbols, x, bias, experts, self.activations)
        return nodes, y.value

    def replace(self, nodes: list[ir.Node], y: ir.Value) -> None:
        old = self.node
        ir.convenience.replace_nodes_and_values(old.graph, old, [old], nodes, old.outputs, [y])


def _add_node(
    nodes: list[ir.Node], kind: str, /, *inputs: object, **attributes: object
) -> ir.Value:
    """A `graph.Operator`."""
    operands = [
        _add_node(nodes, "Constant", value=ir.tensor(each.copy()))
        if isinstance(each, np.ndarray)
        else each
        for each in inputs
    ]
    if kind == "Cast":
        attributes = {"to": int(ir.DataType.from_numpy(np.dtype(str(attributes["to"]))))}
    nodes.append(ir.node(kind, operands, attributes, num_outputs=2 if kind == "TopK" else 1))
    return nodes[-1].outputs[-1]


def _source(value: ir.Value) -> ir.Value:
    """An exporter may store equal tensors once, and reach the copies through Identity nodes."""
    node = value.producer()
    return _source(node.inputs[0]) if node and node.op_type == "Identity" else value
