"""A `QuantizedWeight` as ONNX nodes: Q/DQ around a MatMul, over quantized initializers."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

import ml_dtypes
import numpy as np
from numpy.typing import ArrayLike, DTypeLike
from onnxscript import ir

from qregistry.base.errors import QuantizationError, error_context
from qregistry.numerics.scheme import NVFP4, TENSOR, Scheme
from qregistry.numerics.weight import QuantizedWeight

DOMAIN = "qregistry"
PLACEHOLDER = "Linear"  # the node that a traced layer leaves; see `expand`
OPSET = 21  # the first with blocked DequantizeLinear; torch's later ones bring fused operators
FP4_OPSET = 23
FP4_IR_VERSION = 11

FP8 = ml_dtypes.float8_e4m3fn
_CODES = {"e4m3": FP8, "e2m1": ml_dtypes.float4_e2m1fn, "int8": np.int8, "int4": ml_dtypes.int4}
_NVFP4_INPUT = replace(NVFP4, static=True)
_BLOCK = NVFP4.group[1]


def check(scheme: Scheme, inputs: int, target: str) -> None:
    """Refuse what has no ONNX form for the target."""
    grid = scheme.weight
    given = scheme.input
    if given is None or given == _NVFP4_INPUT:
        inputs_fit = True
    else:
        is_8_bit = given.element in ("e4m3", "int8")
        inputs_fit = is_8_bit and given.group == TENSOR and not given.zero_point
    ragged = inputs % _BLOCK
    reasons = {
        "ONNX has no such weight type": grid.element not in _CODES,
        "4-bit floats are exported only as NVFP4": grid.element == "e2m1" and grid != NVFP4,
        "transformed columns are not exported": scheme.permuted or scheme.hadamard,
        "TensorRT takes no zero points": grid.zero_point and target == "tensorrt",
        "inputs need one calibrated scale, or NVFP4": not inputs_fit,
        f"NVFP4 needs a multiple of {_BLOCK} inputs, not {inputs}": grid == NVFP4 and ragged,
    }
    for reason in filter(reasons.get, reasons):
        raise QuantizationError(f"{scheme} cannot be exported: {reason}. Give it another rule.")


def expand(model: ir.Model, weight_of: Callable[[str], QuantizedWeight], target: str) -> None:
    """Replace each placeholder with its layer's matmul. Its attribute `layer` names the layer."""
    graph = model.graph
    for node in [node for node in graph if node.domain == DOMAIN]:
        name = node.attributes["layer"].value
        old = node.outputs[0]
        layer = LayerNodes(graph, name, old.dtype.numpy(), target)
        with error_context(name):
            y = layer.matmul(node.inputs[0], weight_of(name))
        ir.convenience.replace_nodes_and_values(graph, node, [node], layer.nodes, [old], [y])
    graph.opset_imports.pop(DOMAIN, None)
    if any(node.domain == "trt" for node in graph):
        graph.opset_imports["trt"] = 1
    if any(value.dtype == ir.DataType.FLOAT4E2M1 for value in graph.initializers.values()):
        graph.opset_imports[""] = FP4_OPSET
        model.ir_version = FP4_IR_VERSION


def narrow(model: ir.Model, dtype: str) -> None:
    """Store float32 matrices that lose nothing by it in a 16-bit type, behind a Cast."""
    graph = model.graph
    for value in list(_matrices(graph)):
        wide = value.const_value.numpy()
        with np.errstate(over="ignore"):
            stored = wide.astype(dtype)
        if stored.itemsize < wide.itemsize and np.array_equal(stored, wide):
            cast = ir.node("Cast", [value], {"to": int(ir.DataType.FLOAT)})
            for user, index in list(value.uses()):
                if user is not cast:
                    user.replace_input_with(index, cast.outputs[0])
            value.const_value = ir.tensor(stored, name=value.name)
            value.dtype = value.const_value.dtype
            cast.outputs[0].name = f"{value.name}.float32"
            graph.insert_before(graph[0], cast)


def _matrices(graph: ir.Graph) -> Iterator[ir.Value]:
    for value in graph.initializers.values():
        is_scale = any(user.op_type == "DequantizeLinear" for user in value.consumers())
        if value.dtype == ir.DataType.FLOAT and len(value.shape) > 1 and not is_scale:
            yield value


class LayerNodes:
    """Builds one layer's nodes. `dtype` is that of its input and output."""

    def __init__(self, graph: ir.Graph, name: str, dtype: np.dtype, target: str) -> None:
        self.graph = graph
        self.name = name
        self.dtype = dtype
        self.for_tensorrt = target != "portable"
        self.nodes: list[ir.Node] = []

    def matmul(self, x: ir.Value, weight: QuantizedWeight) -> ir.Value:
        if weight.column_scale is not None:
            x = self.op("Mul", x, self.scale("column_scale", weight.column_scale))
        if weight.scheme.input and weight.input_scale is not None:
            if weight.scheme.input.second_scale:
                quantize = self.nvfp4_tensorrt if self.for_tensorrt else self.nvfp4_portable
                x = quantize(x, weight.input_scale[0], weight.shape[1])
            else:
                scale = self.scale("input_scale", weight.input_scale[0])
                zero = self.constant("input_zero", 0, _CODES[weight.scheme.input.element])
                x = self.op("QuantizeLinear", x, scale, zero)
                x = self.op("DequantizeLinear", x, scale, zero)
        return self.op("MatMul", x, self.op("Transpose", self.weight(weight), perm=[1, 0]))

    def weight(self, weight: QuantizedWeight) -> ir.Value:
        grid = weight.scheme.weight
        kind = _CODES[grid.element]
        codes = weight.codes.view(kind) if grid.number.is_float else weight.codes.astype(kind)
        if weight.second_scale is not None:
            if np.ptp(weight.second_scale):
                raise QuantizationError("its parts have different global scales")
            # onnxruntime has no FP4 kernels, and FP8 holds every FP4 value.
            return self.double_dequantize(
                self.constant("weight", codes, kind if self.for_tensorrt else FP8),
                self.constant("weight_scale", weight.scales, FP8),
                self.constant("weight_scale_2", weight.second_scale[0]),
            )
        width = grid.group_shape(weight.shape)[1]
        rows = weight.row_groups()
        index: Any = rows
        attributes = {"axis": 1, "block_size": width}
        # onnxruntime would run per-channel integers as MatMulNBits, which rounds the inputs.
        if width == weight.shape[1] and (self.for_tensorrt or grid.number.is_float):
            is_per_row = rows[-1] > 0
            index = (rows if is_per_row else 0, 0)
            attributes = {"axis": 0} if is_per_row else {}
        inputs = [
            self.constant("weight", codes, kind),
            self.scale("weight_scale", weight.scales[index]),
        ]
        if weight.zeros is not None:
            inputs.append(self.constant("weight_zero", weight.zeros[index], kind))
        return self.op("DequantizeLinear", *inputs, **attributes)

    def nvfp4_tensorrt(self, x: ir.Value, second: np.float32, _: int) -> ir.Value:
        scale = self.constant("input_scale", second)
        attributes = {"axis": -1, "block_size": _BLOCK, "scale_type": int(ir.DataType.FLOAT8E4M3FN)}
        node = ir.node(
            "TRT_FP4DynamicQuantize", [x, scale], attributes, domain="trt", num_outputs=2
        )
        self.nodes.append(node)
        codes, scales = node.outputs
        return self.double_dequantize(codes, scales, scale)

    def nvfp4_portable(self, x: ir.Value, second: np.float32, k: int) -> ir.Value:
        """The arithmetic of `fake_quantize`, with the rounding to E2M1 spelled out."""
        op = self.op
        number = self.number
        blocks = op("Reshape", x, self.constant("blocks", [-1, k // _BLOCK, _BLOCK], np.int64))
        amax = op("ReduceMax", op("Abs", blocks), self.constant("last_axis", [-1], np.int64))
        wanted = op("Div", amax, self.constant("input_range", np.float32(6) * second))
        zero = self.constant("input_zero", 0, FP8)
        scales = op("QuantizeLinear", op("Max", wanted, number(2.0**-9)), number(1), zero)
        scales = op("DequantizeLinear", scales, self.constant("input_scale", second), zero)
        values = op("Clip", op("Div", blocks, scales), number(-6), number(6))
        size = op("Abs", values)
        step = op("Where", op("Less", size, number(4)), number(1), number(2))
        step = op("Where", op("Less", size, number(2)), number(0.5), step)
        values = op("Mul", op("Round", op("Div", values, step)), step)
        return op("Reshape", op("Mul", values, scales), op("Shape", x))

    def double_dequantize(self, codes: ir.Value, scales: ir.Value, second: ir.Value) -> ir.Value:
        """In float32, where the product of the two scales cannot underflow."""
        scales = self.op("DequantizeLinear", scales, second)
        values = self.op("DequantizeLinear", codes, scales, axis=-1, block_size=_BLOCK)
        if self.dtype == np.float32:
            return values
        return self.op("Cast", values, to=int(ir.DataType.from_numpy(self.dtype)))

    def op(self, kind: str, *inputs: ir.Value, **attributes: object) -> ir.Value:
        self.nodes.append(ir.node(kind, inputs, attributes))
        return self.nodes[-1].outputs[0]

    def scale(self, name: str, values: ArrayLike) -> ir.Value:
        """A factor in the graph's own type, which DequantizeLinear then gives its output."""
        with np.errstate(over="ignore"):
            held = np.asarray(values).astype(self.dtype).astype(np.float32)
        if not np.allclose(held, values, rtol=0.02, atol=0):
            raise QuantizationError(f"{self.dtype} cannot hold its {name}; skip the layer")
        return self.constant(name, values, self.dtype)

    def number(self, value: float) -> ir.Value:
        return self._initializer(f"number_{value}", np.asarray(value, np.float32))

    def constant(self, name: str, values: ArrayLike, dtype: DTypeLike = np.float32) -> ir.Value:
        array = np.asarray(values)
        array = array if array.dtype == dtype else array.astype(np.float32).astype(dtype)
        return self._initializer(f"{self.name}.{name}", array)

    def _initializer(self, name: str, array: np.ndarray) -> ir.Value:
        """A layer that is called twice has its weight once."""
        if name not in self.graph.initializers:
            tensor = ir.tensor(np.require(array, requirements="C"), name=name)
            kind = ir.TensorType(tensor.dtype)
            value = ir.Value(name=name, type=kind, shape=tensor.shape, const_value=tensor)
            self.graph.register_initializer(value)
        return self.graph.initializers[name]
