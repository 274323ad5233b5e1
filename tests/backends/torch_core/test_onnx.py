"""Plain `torch.onnx.export` of quantized models, run in onnxruntime."""

import io
from collections import Counter

import numpy as np
import pytest

import qregistry as qr
from graph_cases import KINDS, SHAPE, by_expert, fill, packed_bytes
from qregistry.kernels.matmul.reference import MatmulKernel, MatmulSpec
from qregistry.layers.packed import layout_of
from support import MOE_MODELS, error, tiny_model

torch = pytest.importorskip("torch")
onnx = pytest.importorskip("onnx")
onnxruntime = pytest.importorskip("onnxruntime")
nn = torch.nn
N, K = SHAPE

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
both_exporters = pytest.mark.parametrize("dynamo", [True, False], ids=["dynamo", "torchscript"])


def export(model, path, dynamo, inputs, **options):
    """Each axis of each input may vary, but the last of a float one."""
    axes = {
        name: {axis: f"{name}_{axis}" for axis in range(x.ndim - (x.dtype == np.float32))}
        for name, x in inputs.items()
    }
    if dynamo:
        vary = [dict.fromkeys(each, torch.export.Dim.AUTO) for each in axes.values()]
        options |= {"dynamic_shapes": vary, "verbose": False}
    else:
        options |= {"dynamic_axes": axes}
    tensors = tuple(map(torch.from_numpy, inputs.values()))
    torch.onnx.export(model.eval(), tensors, path, input_names=[*inputs], dynamo=dynamo, **options)
    onnx.checker.check_model(path, full_check=True)
    return onnx.load(path)


def run(path, inputs):
    return onnxruntime.InferenceSession(path).run(None, inputs)


def stored_bytes(model):
    return sum(len(tensor.raw_data) for tensor in model.graph.initializer)


def operators(model):
    return Counter(node.op_type for node in model.graph.node)


@pytest.fixture(autouse=True)
def reference_kernel(monkeypatch):
    """TorchScript runs the layers that it traces, and each kind would compile a kernel."""

    def build(spec, mode, runtime, x):
        matmul = MatmulSpec(layout_of(spec), runtime.device(x), runtime.dtype(x), mode == "native")
        return MatmulKernel(matmul, runtime)

    monkeypatch.setattr("qregistry_torch_core.ops.kernel_for_input", build)


class EveryKind(nn.Module):
    def __init__(self, rng):
        from qregistry_torch_core.experts import FloatStack

        super().__init__()
        self.dense = nn.ModuleList(nn.Linear(K, N, bias=False) for _ in KINDS)
        self.tables = nn.ModuleList(nn.Embedding(N, K) for _ in KINDS)
        self.stacks = nn.ModuleList(FloatStack(torch.empty(3, N, K)) for _ in KINDS)
        self.weights, self.rows, self.stacked = (
            [fill(*pair, rng, experts) for pair in zip(layers, KINDS.values(), strict=True)]
            for layers, experts in ((self.dense, 0), (self.tables, 0), (self.stacks, 3))
        )

    def forward(self, x, ids, experts):
        outputs = [layer(x) for layer in self.dense] + [table(ids) for table in self.tables]
        return outputs + [stack(x[0], experts) for stack in self.stacks]

    def expected(self, x, ids, experts):
        outputs = [x @ weight.T for weight in self.weights] + [rows[ids] for rows in self.rows]
        return outputs + [by_expert(x[0], weights, experts) for weights in self.stacked]


@pytest.mark.parametrize(
    ("dynamo", "opset"),
    [
        pytest.param(True, None, marks=pytest.mark.slow),
        (False, None),
        pytest.param(False, 13, marks=pytest.mark.slow),
    ],
)
def test_every_kind_of_layer_stays_packed_at_any_batch_size(tmp_path, rng, dynamo, opset):
    def inputs(batch, tokens):
        return {
            "x": rng.standard_normal((batch, tokens, K), np.float32),
            "ids": rng.integers(0, N, (batch, tokens)),
            "experts": rng.integers(-1, 4, 2 * tokens),
        }

    model, path = EveryKind(rng), tmp_path / "model.onnx"
    written = export(model, path, dynamo, inputs(2, 3), opset_version=opset)
    assert stored_bytes(written) < 1.01 * packed_bytes(model)
    assert written.opset_import[0].version == (opset or 21)
    for given in (inputs(1, 1), inputs(3, 9)):
        for found, expected in zip(run(path, given), model.expected(**given), strict=True):
            assert error(found, expected) < 1e-6
    with pytest.raises(Exception, match="out of data bounds"):
        run(path, given | {"ids": np.array([[N]])})


class Logits(nn.Module):
    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, ids):
        causal = torch.ones_like(ids[0, :, None] * ids[0]).tril().bool()
        return self.model(ids, attention_mask=causal[None, None], use_cache=False).logits


@pytest.mark.slow
@both_exporters
def test_a_language_model_with_experts_agrees(tmp_path, rng, dynamo):
    settings = MOE_MODELS["qwen3_moe"] | {"mlp_only_layers": [0], "tie_word_embeddings": True}
    flag = {"quantization": "wint4", "rules": {"embed_tokens": "wint6", "lm_head": "wint6"}}
    model = Logits(qr.quantize(tiny_model("qwen3_moe", **settings), flag, activations="a16"))
    path = tmp_path / "model.onnx"
    written = export(model, path, dynamo, {"ids": rng.integers(0, 32, (2, 3))})
    int4 = [each for each in written.graph.initializer if each.data_type == onnx.TensorProto.INT4]
    assert len(int4) == 2 * operators(written)["DequantizeLinear"] == 2 * 11  # with zero points
    table = list(model.model.lm_head.codes.shape)
    assert [list(each.dims) for each in written.graph.initializer].count(table) == 1
    ids = rng.integers(0, 32, (3, 8))
    assert error(run(path, {"ids": ids})[0], model(torch.from_numpy(ids)).detach()) < 1e-5


def mlp():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(K, 64), nn.LayerNorm(64), nn.Linear(64, 8))


@both_exporters
def test_calibrated_inputs_are_rounded_on_request(tmp_path, rng, dynamo):
    x = rng.standard_normal((16, K), np.float32)
    calibration = {"data": [torch.from_numpy(x)], "rounding": "nearest"}
    model = qr.quantize(mlp(), "tensor_wise_fp8", calibration, "native")
    path = tmp_path / "model.onnx"
    assert operators(export(model, path, dynamo, {"x": x}))["QuantizeLinear"] == 2
    assert error(run(path, {"x": x})[0], model(torch.from_numpy(x)).detach()) < 1e-5


@pytest.mark.parametrize("kind", ["program", "traced", "half"])
def test_other_forms_of_a_model_and_a_file(kind):
    model = qr.quantize(
        mlp().half() if kind == "half" else mlp(), "wint4", activations="a16"
    ).eval()
    x = torch.randn(2, K, dtype=model[1].weight.dtype)
    forms = {"program": torch.export.export, "traced": torch.jit.trace}
    given = forms[kind](model, (x,)) if kind in forms else model
    file = io.BytesIO()
    torch.onnx.export(given, (x,), file, input_names=["x"], dynamo=False)
    (found,) = run(file.getvalue(), {"x": x.numpy()})
    assert error(found, model(x).detach()) < (2e-3 if kind == "half" else 1e-5)


@pytest.mark.parametrize(
    ("activations", "options", "message"),
    [
        ("native", {}, "activations='native'"),
        ("auto", {"opset_version": 11}, "opset_version 13 or later"),
        ("auto", {"verify": True}, "verify"),
    ],
)
def test_what_a_graph_cannot_do_is_refused(tmp_path, activations, options, message):
    model = qr.quantize(mlp(), "w8a8", activations=activations)
    with pytest.raises(qr.QuantizationError, match=message):
        torch.onnx.export(model, torch.ones(1, K), tmp_path / "m.onnx", dynamo=False, **options)
    assert not any(tmp_path.iterdir())
