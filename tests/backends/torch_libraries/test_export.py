import json
import runpy
import shutil
import sys
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy

import qregistry as qr
from qregistry.components import Bundle, verify
from qregistry.components.bundle import seal
from qregistry.components.verification import cosine
from support import ROOT, read_tensors, tiny_model

torch, onnx = pytest.importorskip("torch"), pytest.importorskip("onnx")
for package in ("onnxruntime", "onnxscript", "diffusers"):
    pytest.importorskip(package)
export = pytest.importorskip("qregistry_torch.export").export

EXAMPLE = ROOT / "examples" / "robot_policy.py"
METADATA = "export_metadata.json"
AUX = ("state_encoder", "action_encoder", "action_decoder", "vl_self_attention")
GRAPHS = ("vit_fp8", "llm_nvfp4", "dit_nvfp4", "dit_cross_kv_nvfp4", *AUX)

# Logs its arguments, and writes them as the engine.
TRTEXEC = f"""#!{sys.executable} -S
import os, sys
path = dict(a.partition("=")[::2] for a in sys.argv)["--saveEngine"]
if os.environ.get("FAIL", "?") in os.path.basename(path):
    sys.exit("[E] no tactic")
open(path, "w").write("\\n".join(sys.argv[1:]))
"""


def make():
    return runpy.run_path(str(EXAMPLE))["make"](depth=1)


@pytest.fixture(scope="module")
def exported(tmp_path_factory):
    """A portable bundle, and the quantized model that it was made from."""
    folder, (model, samples) = tmp_path_factory.mktemp("portable"), make()
    export(model, samples[:3], folder, "mixed_nvfp4", execution_profile="optimized", dataset="d")
    return folder, model


@pytest.fixture(scope="module")
def for_tensorrt(tmp_path_factory):
    folder, (model, samples) = tmp_path_factory.mktemp("tensorrt"), make()
    export(model, samples[:2], folder, "mixed_nvfp4", "tensorrt", "optimized", "action_head")
    return folder


@pytest.fixture
def bundle(exported, tmp_path):
    return shutil.copytree(exported[0], tmp_path / "bundle")


def edit_metadata(folder, **changes):
    path = folder / "onnx" / METADATA
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def reseal(folder):
    metadata = json.loads((folder / METADATA).read_text())
    (folder / METADATA).unlink()
    seal(folder, metadata)


def test_files_and_metadata(exported):
    folder = exported[0] / "onnx"
    files = {f"{name}.onnx{end}" for name in GRAPHS for end in ("", ".data")}
    files |= {"action_head_constants.pt", "reference.safetensors"}
    assert {path.name for path in folder.iterdir()} == files | {METADATA}
    metadata = json.loads((folder / METADATA).read_text())
    assert metadata["files"].keys() == files
    expected = {
        "schema_version": 1,
        "quantization": "mixed_nvfp4",
        "aux_precision": "fp16",
        "optimized_action_head": True,
        "action_head_format_version": 1,
        "batch_size": 1,
        "calibration": {"dataset": "d", "embodiment": None, "samples": 3},
    }
    assert {key: metadata[key] for key in expected} == expected
    for name, layers in {"vit_fp8": 6, "llm_nvfp4": 7, "dit_nvfp4": 8, AUX[3]: 2}.items():
        graph = onnx.load(folder / f"{name}.onnx").graph
        weights = [t for t in graph.initializer if t.name.endswith(".weight") and t.data_type == 17]
        assert (
            len(weights) == [node.op_type for node in graph.node].count("QuantizeLinear") == layers
        )
        assert graph.input[0].type.tensor_type.elem_type == onnx.TensorProto.FLOAT16
        awq = [t for t in graph.initializer if t.name.endswith(".column_scale")]
        assert len(awq) == 5 * (name == "llm_nvfp4")
        assert str(ROOT).encode() not in (folder / f"{name}.onnx").read_bytes()


def test_the_runtime_matches_torch_on_new_inputs(exported):
    folder, quantized = exported
    model, samples = make()
    outputs = []
    for each in (make()[0], quantized, Bundle.open(folder).attach(model)):
        torch.manual_seed(5)
        outputs.append(each(**samples[-1]).detach().numpy())
    assert cosine(outputs[2], outputs[1]) > max(0.999, cosine(outputs[0], outputs[1]))
    assert cosine(outputs[2], outputs[0]) > 0.99
    assert all(each.result == "pass" for each in verify(Bundle.open(folder / "onnx"), make()[0]))
    with pytest.raises(qr.QuantizationError, match=r"vit_fp8.onnx: .*\[1, 3, 32, 32\], not \[2,"):
        model(**samples[0] | {"pixel_values": torch.zeros(2, 3, 32, 32)})
    with pytest.raises(qr.QuantizationError, match="llm_nvfp4.onnx was exported for the arguments"):
        model.llm(inputs_embeds=torch.zeros(1, 4, 64), output_hidden_states=True)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda b: (b / "onnx/vit_fp8.onnx").unlink(), "vit_fp8.onnx is missing"),
        (lambda b: (b / "onnx/action_head_constants.pt").unlink(), "constants.pt is missing"),
        (lambda b: (b / "onnx/llm_nvfp4.onnx.data").write_text("x"), "onnx.data is stale"),
        (lambda b: (b / "onnx" / METADATA).unlink(), f"{METADATA} is missing"),
        (lambda b: edit_metadata(b, schema_version=2), "schema_version is 2"),
        (lambda b: edit_metadata(b, action_head_format_version=None), "format_version is None"),
        (lambda b: edit_metadata(b, dit_precision="bf16"), "dit_bf16.onnx is missing"),
        (lambda b: edit_metadata(b, dit_precision="../x"), "unknown precision"),
        (lambda b: edit_metadata(b, graphs={"../x": {}}), "graphs"),
    ],
)
def test_verify_refuses_by_name(bundle, cli, damage, message):
    damage(bundle)
    code, out, err = cli("verify", bundle)
    assert (code, out) == (2, "")
    assert message in err


def test_verify_fails_on_other_outputs(bundle, cli):
    path = bundle / "onnx" / "reference.safetensors"
    tensors = read_tensors(path)
    tensors["dit/1/outputs/output"] = tensors["dit/1/outputs/output"][:, ::-1].copy()
    safetensors.numpy.save_file({name: t.copy() for name, t in tensors.items()}, path)
    reseal(path.parent)
    code, out, _ = cli("verify", bundle, "--json")
    failed = {row["name"]: row["result"] for row in json.loads(out) if row["result"] != "pass"}
    assert (code, failed) == (1, {"dit_nvfp4.onnx": "fail"})
    edit_metadata(bundle, repeatability={"dit": 0})
    code, out, _ = cli("verify", bundle)
    assert (code, out.count("inconclusive")) == (1, 1)


def test_constants_are_never_run(bundle):
    class Trap:
        def __reduce__(self):
            return Path.touch, (bundle / "sprung",)

    torch.save({"format_version": 1, "x": Trap()}, bundle / "onnx" / "action_head_constants.pt")
    reseal(bundle / "onnx")
    with pytest.raises(qr.QuantizationError, match="only tensors and plain values"):
        Bundle.open(bundle).attach(make()[0])
    assert not (bundle / "sprung").exists()


def test_build(for_tensorrt, bundle, tmp_path, cli, monkeypatch):
    folder, trtexec = shutil.copytree(for_tensorrt, tmp_path / "a b; $x"), tmp_path / "trtexec"
    graph = onnx.load(folder / "onnx" / "dit_nvfp4.onnx").graph
    assert [node.op_type for node in graph.node].count("TRT_FP4DynamicQuantize") == 2
    assert "was not found" in cli("build", folder, "--trtexec", trtexec)[2]
    assert "run qregistry build" in cli("verify", folder)[2]
    trtexec.write_text(TRTEXEC)
    trtexec.chmod(0o755)
    assert "--target tensorrt" in cli("build", bundle, "--trtexec", trtexec)[2]

    monkeypatch.setenv("FAIL", "dit")
    code, _, err = cli("build", folder, "--trtexec", trtexec)
    assert (code, err.count("[E] no tactic")) == (2, 2)
    assert [path.name for path in folder.iterdir()] == ["onnx"]

    monkeypatch.delenv("FAIL")
    assert cli("build", folder, "--trtexec", trtexec)[0] == 0
    built = {path.stem for path in (folder / "engines").glob("*.engine")}
    assert built == {"dit_nvfp4", "dit_cross_kv_nvfp4", *AUX}
    source, _, *rest = (folder / "engines" / "dit_cross_kv_nvfp4.engine").read_text().splitlines()
    assert source == f"--onnx={folder}/onnx/dit_cross_kv_nvfp4.onnx"
    assert rest == [
        "--stronglyTyped",
        "--memPoolSize=workspace:8192",
        "--skipInference",
        "--minShapes=context:1x1x64",
        "--optShapes=context:1x22x64",
        "--maxShapes=context:1x86x64",
    ]
    assert Bundle.open(folder).optimized.constants.parent.name == "engines"
    edit_metadata(folder, batch_size=2)
    assert "engines is stale" in cli("verify", folder)[2]


def test_a_factory_without_quantization(tmp_path, cli):
    factory = f"{EXAMPLE}:make"
    arguments = ("export", factory, "-o", tmp_path, "--export-mode", "dit_only", "--calib-size", 1)
    code, out, _ = cli(*arguments)
    assert (code, out.splitlines()[0]) == (0, "Quantization: none")
    graph = onnx.load(tmp_path / "onnx" / "dit_bf16.onnx").graph
    assert {t.data_type for t in graph.initializer if len(t.dims) == 2} == {
        onnx.TensorProto.BFLOAT16
    }
    code, out, _ = cli("verify", tmp_path, "--model", factory, "--json")
    assert (code, [row["name"] for row in json.loads(out)]) == (0, ["dit_bf16.onnx", "whole model"])
    assert "exists already" in cli(*arguments)[2]


def test_a_model_folder(tmp_path, cli, rng):
    model = tiny_model(num_hidden_layers=1)
    model.save_pretrained(tmp_path / "model")
    samples, out = tmp_path / "ids.safetensors", tmp_path / "out"
    safetensors.numpy.save_file({"input_ids": rng.integers(160, size=(4, 24))}, samples)
    assert (
        cli("export", tmp_path / "model", "-q", "fp8", "-o", out, "--calibration", samples)[0] == 0
    )
    assert cli("verify", out)[0] == 0
    with pytest.raises(qr.QuantizationError, match="llm_fp8.onnx: it does not run"):
        Bundle.open(out).run("llm", {"input_ids": np.array([[5, 1000]])})
    ids = np.arange(3, 10)[None]
    logits = Bundle.open(out).run("llm", {"input_ids": ids})["output_logits"]
    assert 0.99 < cosine(logits, model(torch.tensor(ids)).logits.detach().numpy()) < 0.99999


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"execution_profile": "optimized", "export_mode": "dit_only"}, "not dit_only"),
        ({"samples": [{"pixels": torch.zeros(1)}]}, r"does not run on the sample \(pixels\)"),
        ({"target": "trt"}, "unknown target"),
        ({"quantization": "wint4"}, "unknown component policy"),
        ({"quantization": {"components": {"vit": {"modules": "llm.layers.0"}}}}, "lies inside llm"),
        (
            {"quantization": {"components": {"dit": {"precision": "nvfp4", "recipe": "wint8"}}}},
            "no layer of dit became nvfp4",
        ),
    ],
)
def test_a_failed_export_leaves_nothing(tmp_path, options, message):
    model, samples = make()
    with pytest.raises(qr.QuantizationError, match=message):
        export(model, output=tmp_path, **{"samples": samples[:1]} | options)
    assert not list(tmp_path.iterdir())
