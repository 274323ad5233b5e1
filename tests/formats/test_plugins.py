"""Formats from outside the package, and the conformance check."""

import json
import os
import runpy
import shutil
from dataclasses import replace

import numpy as np
import pytest

import qregistry as qr
from qregistry.formats import FORMATS, CheckpointFormat, codecs
from qregistry.testing import check_format
from support import DATA, ROOT, read_tensors, run_python, tiny_model, write_checkpoint
from written import block_of

EXAMPLE = ROOT / "examples" / "format"
PLUGIN = runpy.run_path(str(EXAMPLE / "qregistry_nibbles.py"))
NibblesFormat, NibblesLayer = PLUGIN["NibblesFormat"], PLUGIN["NibblesLayer"]
UP = "model.layers.0.mlp.up_proj"


def decode(tensors, name):
    """The example's format in plain numpy."""
    pairs, steps = tensors[f"{name}.nibbles"], tensors[f"{name}.nibble_steps"].T
    codes = np.stack([pairs % 16, pairs // 16], axis=-1).reshape(len(pairs), -1) - np.float32(8)
    return codes * steps.repeat(codes.shape[1] // steps.shape[1], axis=1)


def produce(folder, config, floats):
    """As the format's own producer would: random codes, and the block only in the side file."""
    rng, tensors = np.random.default_rng(0), {}
    for name, array in floats.items():
        if name.endswith("_proj.weight"):
            layer, (n, k) = name.removesuffix(".weight"), array.shape
            tensors[f"{layer}.nibbles"] = rng.integers(0, 256, (n, k // 2), np.uint8)
            tensors[f"{layer}.nibble_steps"] = rng.uniform(0.002, 0.01, (k // 32, n)).astype(
                np.float32
            )
        else:
            tensors[name] = array
    write_checkpoint(folder, config, tensors)
    (folder / "nibbles.json").write_text('{"group_size": 32}')
    layers = [
        name.removesuffix(".nibble_steps") for name in tensors if name.endswith(".nibble_steps")
    ]
    return {layer: decode(tensors, layer) for layer in layers}


@pytest.fixture
def register():
    """Registers a format as `nibbles` for one test."""
    yield FORMATS.register("nibbles")
    FORMATS.remove("nibbles")


@pytest.fixture
def floats(tmp_path):
    weight = np.random.default_rng(0).standard_normal((64, 128), np.float32)
    return write_checkpoint(tmp_path / "float", {}, {f"{UP}.weight": weight})


@pytest.fixture
def produced(tmp_path, floats):
    return produce(tmp_path / "stored", {}, read_tensors(floats / "model.safetensors"))


def test_an_installed_format_is_explained_loaded_and_written_in_a_fresh_process(tmp_path):
    torch, model = pytest.importorskip("torch"), tiny_model()
    model.save_pretrained(tmp_path / "float")
    floats = read_tensors(tmp_path / "float" / "model.safetensors")
    config = json.loads((tmp_path / "float" / "config.json").read_text())
    weights = produce(tmp_path / "stored", config, floats)
    source = shutil.copytree(EXAMPLE, tmp_path / "source")
    site = tmp_path / "site"
    run_python("-m", "pip", "install", "--no-deps", "--no-build-isolation", "-t", site, source)
    code = """
import contextlib, numpy, qregistry as qr
from qregistry.cli import main
for command in ("explain stored", "quantize float -q wint4 --format nibbles -o written"):
    with contextlib.suppress(SystemExit):
        main(command.split())
import torch
model = qr.load("stored", device="cpu", activations="a16")
numpy.save("logits.npy", model(torch.arange(8)[None]).logits.detach().numpy())
qr.save(model, "saved")
"""
    path = os.pathsep.join(filter(None, [str(site), os.environ.get("PYTHONPATH")]))
    said = run_python("-c", code, env={"PYTHONPATH": path}, cwd=tmp_path)
    assert "stored as nibbles" in said and "int4 group 32" in said

    model.load_state_dict({f"{k}.weight": torch.tensor(w) for k, w in weights.items()}, False)
    logits = model(torch.arange(8)[None]).logits.detach().numpy()
    np.testing.assert_allclose(np.load(tmp_path / "logits.npy"), logits, atol=1e-4)

    saved = read_tensors(tmp_path / "saved" / "model.safetensors")
    written = read_tensors(tmp_path / "written" / "model.safetensors")
    for name, weight in weights.items():
        np.testing.assert_array_equal(decode(saved, name), weight)
        original = floats[f"{name}.weight"]
        assert np.linalg.norm(decode(written, name) - original) < 0.13 * np.linalg.norm(original)
    side_file = json.loads((tmp_path / "written" / "nibbles.json").read_text())
    assert side_file == block_of(tmp_path / "written")


def test_a_plugins_side_file_goes_with_its_checkpoint(register, produced, floats, cli, tmp_path):
    register(NibblesFormat)
    stored, other = tmp_path / "stored", tmp_path / "other"
    assert cli("convert", stored, "--format", "gptq", "-o", other)[0] == 0
    assert not (other / "nibbles.json").exists()
    assert cli("quantize", floats, "-q", "wint8", "-o", stored, "--overwrite")[0] == 0
    assert not (stored / "nibbles.json").exists()


@pytest.mark.parametrize(
    "flag", ["wint8", "nvfp4", '{"quantization": "wint4", "symmetric": false}']
)
def test_what_a_plugins_block_cannot_say_is_refused(flag, register, floats, cli, tmp_path):
    register(NibblesFormat)
    code, _, err = cli("quantize", floats, "-q", flag, "--format", "nibbles", "-o", tmp_path / "o")
    assert code == 2 and "the format nibbles cannot hold this model" in err


def test_a_flag_may_repeat_what_the_checkpoint_says(register, produced, tmp_path):
    register(NibblesFormat)
    config = qr.resolve(None, tmp_path / "stored")
    for flag in ("nibbles", "wint4", config, config.to_dict()):
        assert qr.resolve(flag, tmp_path / "stored").resolution.overruled is None


def test_a_block_that_lacks_a_key_is_refused(register, produced, tmp_path):
    register(NibblesFormat)
    (tmp_path / "stored" / "nibbles.json").write_text('{"size": 32}')
    with pytest.raises(qr.QuantizationError, match="nibbles cannot read its block.*group_size"):
        qr.read_weight(tmp_path / "stored", UP)


def test_a_read_only_format_converts_to_others(register, produced, floats, cli, tmp_path):
    @register
    class ReadOnly(NibblesFormat):
        block = CheckpointFormat.block

    check_format("nibbles", model=tmp_path / "stored", expected=produced)
    code, _, err = cli(
        "quantize", floats, "-q", "wint4", "--format", "nibbles", "-o", tmp_path / "o"
    )
    assert code == 2 and "read-only" in err
    assert (
        cli("convert", tmp_path / "stored", "--format", "qregistry", "-o", tmp_path / "o")[0] == 0
    )
    np.testing.assert_array_equal(qr.read_weight(tmp_path / "o", UP), produced[UP])


def test_a_broken_plugin_breaks_only_itself(floats, tmp_path):
    info = tmp_path / "broken-1.0.dist-info"
    info.mkdir()
    (info / "METADATA").write_text("Name: broken\nVersion: 1.0\n")
    (info / "entry_points.txt").write_text("[qregistry.formats]\nbroken = broken:Broken\n")
    (tmp_path / "broken.py").write_text(
        "from qregistry.formats import CheckpointFormat\n"
        "class Broken(CheckpointFormat):\n    markers = ('weight',)\n"
    )
    code = """
import contextlib, sys
from qregistry.cli import main
sys.stderr = sys.stdout
sys.modules["torch"] = None  # it is slow to import, and not needed
for rest in ("-o good", "-o bad --format broken"):
    with contextlib.suppress(SystemExit):
        main(f"quantize float -q wint8 {rest}".split())
"""
    said = run_python("-c", code, cwd=tmp_path)
    assert block_of(tmp_path / "good")["quant_method"] == "compressed-tensors"
    assert not (tmp_path / "bad").exists()
    assert "error: the format 'broken' from broken fails to load" in said


@pytest.mark.parametrize(
    ("format", "method"),
    [
        ("awq", "wint4"),
        ("compressed-tensors", "wint4"),
        ("fastdeploy", "wint8"),
        ("fp8", "block_wise_fp8"),
        ("gptq", "wint8"),
        ("modelopt", "wfp8afp8"),
        ("qregistry", "nvfp4"),
    ],
)
def test_our_formats_conform(format, method):
    check_format(format, method)


def test_stacked_experts_conform():
    folder = DATA / "checkpoints" / "gptoss-mxfp4"
    tensors, stack = read_tensors(folder / "model.safetensors"), "model.layers.0.mlp.experts"
    blocks, exponents = (tensors[f"{stack}.down_proj_{part}"][1] for part in ("blocks", "scales"))
    sizes = np.float32([0, 0.5, 1, 1.5, 2, 3, 4, 6])
    values = np.concatenate([sizes, -sizes])[np.stack([blocks % 16, blocks // 16], axis=-1)]
    weight = (values * 2.0 ** (exponents[..., None, None] - 127.0)).reshape(len(blocks), -1)
    check_format("mxfp4", model=folder, expected={f"{stack}.1.down_proj": weight})


def with_codec(codec):
    """The example's layer, with a further step for its codes."""

    class Changed(NibblesLayer):
        def tensors(self, scheme, shape):
            codes, scales = super().tensors(scheme, shape)
            return [replace(codes, codec=codes.codec | codec), scales]

    return (Changed(),)


class Unchecked(NibblesLayer):
    def check(self, headers, scheme, shape):
        pass


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"weight_formats": with_codec(codecs.Codec(np.fliplr, np.copy))}, "read with an error"),
        ({"weight_formats": (Unchecked(),)}, "without its nibble_steps is accepted"),
        ({"side_documents": lambda *_: {"nibbles.json": {"group_size": 129}}}, "side file"),
    ],
)
def test_the_check_catches_a_wrong_format(changes, message, register):
    register(type("Wrong", (NibblesFormat,), changes))
    with pytest.raises(AssertionError, match=message):
        check_format("nibbles", "wint4")


def test_only_the_producers_weights_show_a_mistake_that_undoes_itself(register, produced, tmp_path):
    @register
    class Mirrored(NibblesFormat):
        weight_formats = with_codec(codecs.involution(np.fliplr))

    check_format("nibbles", "wint4")
    with pytest.raises(AssertionError, match="read with an error"):
        check_format("nibbles", model=tmp_path / "stored", expected=produced)
