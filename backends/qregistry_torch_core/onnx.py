"""`torch.onnx.export` of a quantized model. Both exporters turn our operators into placeholders."""

import io
import warnings
from collections.abc import Callable, Sequence
from os import PathLike
from pathlib import Path
from tempfile import TemporaryDirectory

import onnx
import torch
from onnxscript import ir, values
from onnxscript.onnx_types import TensorType
from torch import Value
from torch.onnx import ONNXProgram, symbolic_helper

from qregistry.base.errors import QuantizationError
from qregistry.components import placeholders, qdq
from qregistry.layers.packed import layout_of

DEFAULT_OPSET = 20  # torch's, and the last of the TorchScript exporter
Destination = str | PathLike | io.BytesIO | None


def export_quantized(export: Callable, f: Destination, **options: object) -> ONNXProgram | None:
    """`export` is torch's, with its model and arguments bound."""
    for name in ("verify", "export_modules_as_functions"):
        if options.get(name):
            raise QuantizationError(f"a quantized model cannot be exported with `{name}`")
    opset = options.get("opset_version")
    if isinstance(opset, int) and opset < placeholders.OLDEST_OPSET:
        raise QuantizationError(
            f"quantized layers need opset_version {placeholders.OLDEST_OPSET} or later, not {opset}"
        )
    options["opset_version"] = opset or DEFAULT_OPSET
    initializers = {
        "include_initializers": options.get("export_params", True),
        "keep_initializers_as_inputs": options.get("keep_initializers_as_inputs", False),
    }
    # Q/DQ nodes have tensors of their own, so a state dict could not be fed to them.
    is_fed = not initializers["include_initializers"] or initializers["keep_initializers_as_inputs"]
    allow_qdq = not is_fed and not (isinstance(opset, int) and opset < qdq.OPSET)
    if options.get("dynamo", True):
        program = _by_dynamo(export, options)
        placeholders.expand(program.model, allow_qdq)
        _save(program, f, external_data=options.get("external_data", True), **initializers)
        return program
    model = _by_torchscript(export, options)
    placeholders.expand(model, allow_qdq)
    _save(ONNXProgram(model, None), f)
    return None


def _save(program: ONNXProgram, f: Destination, **options: object) -> None:
    if isinstance(f, str | PathLike):
        program.save(f, **options)
    elif f is not None:
        onnx.save(program.model_proto, f)


def _operands(spec: str, buffers: Sequence, **others: object) -> dict[str, object]:
    named = dict(zip(layout_of(spec).buffers, buffers[:-1], strict=True))  # the last is the tag
    return named | {name: value for name, value in others.items() if value is not None}


# The exporter that is built on torch.export

_schema = onnx.defs.OpSchema
_VARIADIC = {"param_option": _schema.FormalParameterOption.Variadic, "is_homogeneous": False}
_PLACEHOLDER = values.Op(
    values.Opset(qdq.DOMAIN, 1),
    placeholders.PLACEHOLDER,
    _schema(
        placeholders.PLACEHOLDER,
        qdq.DOMAIN,
        1,
        inputs=[_schema.FormalParameter("operands", "T", **_VARIADIC)],
        outputs=[_schema.FormalParameter("y", "tensor(float)")],
        type_constraints=[("T", ["tensor(float)"], "")],
        attributes=[_schema.Attribute("call", _schema.AttrType.STRING, "")],
    ),
)


def _by_dynamo(export: Callable, options: dict) -> ONNXProgram:
    operators = torch.ops.qregistry
    table = {operators.linear.default: _translate_linear, operators.rows.default: _translate_rows}
    table |= options.get("custom_translation_table") or {}
    return export(**options | {"custom_translation_table": table})


def _translate_linear(
    x: TensorType,
    buffers: Sequence[TensorType],
    bias: TensorType | None,
    experts: TensorType | None,
    spec: str,
    mode: str,
) -> TensorType:
    operands = _operands(spec, buffers, x=x, bias=bias, experts=experts)
    call = placeholders.describe(spec, operands, x.dtype.numpy().name, mode)
    return _PLACEHOLDER(*operands.values(), call=call)


def _translate_rows(ids: TensorType, buffers: Sequence[TensorType], spec: str) -> TensorType:
    operands = _operands(spec, buffers, ids=ids)
    call = placeholders.describe(spec, operands, buffers[-1].dtype.numpy().name)
    return _PLACEHOLDER(*operands.values(), call=call)


# The exporter that is built on TorchScript


def _by_torchscript(export: Callable, options: dict) -> ir.Model:
    for name, symbolic in (("linear", _trace_linear), ("rows", _trace_rows)):
        torch.onnx.register_custom_op_symbolic(f"qregistry::{name}", symbolic, 1)
    try:
        with TemporaryDirectory() as folder, warnings.catch_warnings():
            # Our layers compare shapes only to check their arguments.
            warnings.filterwarnings("ignore", category=torch.jit.TracerWarning, module="qregistry")
            export(path := Path(folder, "model.onnx"), **options)
            return ir.external_data.load_to_model(ir.load(path))
    finally:  # else an export that goes around us would write placeholders
        for name in ("linear", "rows"):
            torch.onnx.unregister_custom_op_symbolic(f"qregistry::{name}", 1)


@symbolic_helper.parse_args("v", "v", "v", "v", "s", "s")
def _trace_linear(
    g: torch.Graph, x: Value, packed: Value, bias: Value, experts: Value, spec: str, mode: str
) -> Value:
    buffers = list(packed.node().inputs())
    given = {"bias": bias, "experts": experts}
    given = {name: value for name, value in given.items() if not value.node().mustBeNone()}
    like = x if x.type().dtype() else buffers[-1]
    operands = _operands(spec, buffers, x=x, **given)
    return _traced(g, operands, like, layout_of(spec).n, spec, mode)


@symbolic_helper.parse_args("v", "v", "s")
def _trace_rows(g: torch.Graph, ids: Value, packed: Value, spec: str) -> Value:
    buffers = list(packed.node().inputs())
    operands = _operands(spec, buffers, ids=ids)
    return _traced(g, operands, buffers[-1], layout_of(spec).k, spec, "a16")


def _traced(g: torch.Graph, operands: dict, like: Value, width: int, spec: str, mode: str) -> Value:
    dtype = str(like.type().dtype()).removeprefix("torch.")
    call = placeholders.describe(spec, operands, dtype, mode)
    y = g.op(f"{qdq.DOMAIN}::{placeholders.PLACEHOLDER}", *operands.values(), call_s=call)
    return y.setType(like.type().with_sizes([None, width]))
