"""Single layers as ONNX, against numpy arithmetic on ml_dtypes' own casts."""

from dataclasses import replace

import ml_dtypes
import numpy as np
import pytest

import qregistry as qr
from qregistry.numerics.quantizers import quantize_weight
from support import error

onnx, ort = pytest.importorskip("onnx"), pytest.importorskip("onnxruntime")
ir, qdq = pytest.importorskip("onnxscript").ir, pytest.importorskip("qregistry.components.qdq")
reference = pytest.importorskip("onnx.reference")

FP8, FP4 = ml_dtypes.float8_e4m3fn, ml_dtypes.float4_e2m1fn
N, K = 24, 64


def to_nvfp4(x, second):
    blocks = x.astype(np.float32).reshape(*x.shape[:-1], -1, 16)
    scales = (abs(blocks).max(-1) / (6 * second)).clip(2.0**-9, 448).astype(FP8)
    step = (scales.astype(np.float32) * second)[..., None]
    return (blocks / step).clip(-6, 6).astype(FP4).reshape(x.shape), scales


class TRT_FP4DynamicQuantize(reference.op_run.OpRun):
    op_domain = "trt"

    def _run(self, x, second, axis=None, block_size=None, scale_type=None):
        assert (axis, block_size, scale_type, second.shape) == (-1, 16, 17, ())
        return to_nvfp4(x, second)


def layer(flag, rng, target, dtype=np.float32):
    """The graph, an input that saturates in places, and the expected output."""
    scheme = qr.resolve(flag).scheme_for("proj", (N, K))
    weight = quantize_weight(rng.standard_normal((N, K), np.float32), scheme)
    x = rng.standard_normal((2, 5, K)).astype(dtype)
    x[0, 0, :16] = 0
    seen = x.astype(np.float32)
    if scheme.input:
        scale = np.float32(2.0**-10 if scheme.input.second_scale else 2.0**-8)
        factors = np.exp2(rng.integers(-1, 2, K)).astype(np.float32)
        changed = replace(weight.scheme, input=scheme.input, column_scale=True)
        weight = replace(weight, scheme=changed, input_scale=scale[None], column_scale=factors)
        if scheme.input.second_scale:
            codes, scales = to_nvfp4(seen * factors, scale)
            seen = codes.astype(np.float32) * scales.astype(np.float32).repeat(16, -1) * scale
        else:
            seen = (seen * factors / scale).clip(-448, 448).astype(FP8).astype(np.float32) * scale
    kind = ir.TensorType(ir.DataType.from_numpy(x.dtype))
    source = ir.Value(name="x", type=kind, shape=ir.Shape(x.shape))
    result = ir.Value(name="y", type=kind, shape=ir.Shape([2, 5, N]))
    node = ir.node("Linear", [source], {"layer": "proj"}, domain=qdq.DOMAIN, outputs=[result])
    graph = ir.Graph([source], [result], nodes=[node], opset_imports={"": qdq.OPSET}, name="g")
    model = ir.Model(graph, ir_version=10)
    qdq.check(weight.scheme, K, target)
    qdq.expand(model, lambda name: weight, target)
    proto = ir.to_proto(model)
    onnx.checker.check_model(proto, full_check=True)
    return proto, x, seen @ weight.values().T


@pytest.mark.parametrize(
    "flag",
    [
        "tensor_wise_fp8",
        "nvfp4",
        "wint8",
        "wint4_per_channel",
        '{"quantization": "wint4", "group_size": 32}',
    ],
)
def test_portable_in_a_default_onnxruntime_session(flag, rng):
    proto, x, expected = layer(flag, rng, "portable")
    (found,) = ort.InferenceSession(proto.SerializeToString()).run(None, {"x": x})
    assert error(found, expected) < 1e-6
    stored = next(each for each in proto.graph.initializer if each.name == "proj.weight")
    assert len(stored.raw_data) <= N * K


@pytest.mark.parametrize("flag", ["tensor_wise_fp8", "nvfp4"])
def test_tensorrt_forms(flag, rng):
    proto, x, expected = layer(flag, rng, "tensorrt", np.float16)
    evaluator = reference.ReferenceEvaluator(proto, new_ops=[TRT_FP4DynamicQuantize])
    assert error(evaluator.run(None, {"x": x})[0], expected) < 1e-3  # float16 rounds at 5e-4
    types = {each.name.removeprefix("proj."): each.data_type for each in proto.graph.initializer}
    nodes = " ".join(node.op_type.replace("DequantizeLinear", "DQ") for node in proto.graph.node)
    if flag == "nvfp4":
        assert nodes == "Mul TRT_FP4DynamicQuantize DQ DQ Cast DQ DQ Cast Transpose MatMul"
        wanted = {"weight": 23, "weight_scale": 17, "weight_scale_2": 1, "input_scale": 1}
        assert {each.domain: each.version for each in proto.opset_import} == {"": 23, "trt": 1}
        assert proto.ir_version == 11
    else:
        assert nodes == "Mul QuantizeLinear DQ DQ Transpose MatMul"
        wanted = {"weight": 17, "weight_scale": 10, "input_scale": 10, "input_zero": 17}
    assert wanted.items() <= types.items()


@pytest.mark.parametrize(
    ("flag", "inputs", "message"),
    [
        ("fp8", 64, "one calibrated scale"),
        ("mxfp4", 64, "only as NVFP4"),
        ("nvfp4", 24, "multiple of 16"),
        ("wint4", 64, "no zero points"),
    ],
)
def test_refusals(flag, inputs, message):
    with pytest.raises(qr.QuantizationError, match=message):
        qdq.check(qr.resolve(flag).scheme_for("proj", (N, inputs)), inputs, "tensorrt")
