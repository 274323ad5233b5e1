"""`qr.load` and `qr.quantize` on the models of transformers and paddleformers."""

import copy
import json

import ml_dtypes
import numpy as np
import pytest

import qregistry as qr
from qregistry.loading.state import quantized_layers
from support import DATA, error, read_tensors, run_python, tiny_model, write_checkpoint

SIZES = {"hidden_size": 64, "num_hidden_layers": 2, "num_attention_heads": 2, "vocab_size": 99}
KINDS = {
    "llama": "CausalLM",
    "gpt2": "CausalLM",
    "phi3": "CausalLM",
    "falcon": "CausalLM",
    "gpt_neox": "CausalLM",
    "opt": "CausalLM",
    "gemma2": "CausalLM",
    "t5": "Seq2SeqLM",
    "bart": "Seq2SeqLM",
    "bert": "MaskedLM",
    "distilbert": "SequenceClassification",
    "roberta": "",
}


def build(model_type):
    torch, transformers = pytest.importorskip("torch"), pytest.importorskip("transformers")
    extra = {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2, "decoder_start_token_id": 0}
    extra |= {"intermediate_size": 96, "num_key_value_heads": 2, "decoder_attention_heads": 2}
    config = transformers.AutoConfig.for_model(model_type, **SIZES, **extra)
    torch.manual_seed(0)
    kind = KINDS[model_type]
    return getattr(transformers, f"AutoModel{kind and 'For'}{kind}").from_config(config).eval()


def output(model):
    ids = pytest.importorskip("torch").arange(3, 23).view(2, 10)
    return model(ids, **{"decoder_input_ids": ids} if model.config.is_encoder_decoder else {})[0]


@pytest.mark.parametrize("model_type", KINDS)
def test_load_quantize_and_explain_agree(model_type, tmp_path, cli):
    model = build(model_type)
    model.save_pretrained(tmp_path)
    loaded, in_memory = (
        qr.load(tmp_path, "wint8", device="cpu"),
        qr.quantize(copy.deepcopy(model), "wint8"),
    )
    assert type(loaded) is type(model)
    assert dict(quantized_layers(loaded)).keys() == dict(quantized_layers(in_memory)).keys()
    groups = json.loads(cli("explain", tmp_path, "-q", "wint8", "--json")[1])["layers"]
    assert sum(g["count"] for g in groups if g["scheme"]) == len(dict(quantized_layers(loaded)))
    assert error(output(loaded), output(in_memory)) < 1e-6
    assert 0 < error(output(loaded), output(model)) < 0.06


def test_from_pretrained_with_our_config_and_a_state_dict_round_trip(tmp_path):
    model = tiny_model()
    from qregistry_torch import QRegistryConfig

    model.save_pretrained(tmp_path)
    loaded = type(model).from_pretrained(tmp_path, quantization_config=QRegistryConfig("wint4"))
    assert error(output(loaded), output(qr.quantize(model, "wint4"))) == 0
    blank = qr.load(tmp_path, "wint4", device="cpu", dynamic_load_weight=True)
    blank.load_state_dict(copy.deepcopy(loaded).state_dict())
    assert error(output(blank), output(loaded)) == 0


def test_pickled_float_weights_are_quantized_after_loading(tmp_path):
    torch, model = pytest.importorskip("torch"), tiny_model()
    model.save_pretrained(tmp_path)
    (tmp_path / "model.safetensors").unlink()
    torch.save(model.state_dict(), tmp_path / "pytorch_model.bin")
    assert (
        error(output(qr.load(tmp_path, "wint4", device="cpu")), output(qr.quantize(model, "wint4")))
        == 0
    )


def test_a_multimodal_model_with_a_nested_block_and_renamed_layers(tmp_path):
    torch, transformers = pytest.importorskip("torch"), pytest.importorskip("transformers")
    source = DATA / "checkpoints" / "ct-w4a16"
    text, stored = (
        json.loads((source / "config.json").read_text()),
        read_tensors(source / "model.safetensors"),
    )
    vision = {
        "model_type": "clip_vision_model",
        "image_size": 28,
        "patch_size": 14,
        "intermediate_size": 32,
    } | SIZES
    plain = {key: value for key, value in text.items() if key != "quantization_config"}
    config = transformers.LlavaConfig(
        vision_config=vision, text_config=plain, image_token_index=127
    )
    transformers.LlavaForConditionalGeneration(config).save_pretrained(tmp_path)
    tensors = read_tensors(tmp_path / "model.safetensors")
    tensors = {k: v for k, v in tensors.items() if "language_model" not in k and "lm_head" not in k}
    tensors |= {f"language_model.{name}": array for name, array in stored.items()}
    saved = json.loads((tmp_path / "config.json").read_text())
    write_checkpoint(tmp_path, saved | {"text_config": text}, tensors)
    model, expected = (
        qr.load(tmp_path, dtype="float32", device="cpu", activations="a16"),
        read_tensors(source / "expected.safetensors"),
    )
    assert all("language_model" in name for name, _ in quantized_layers(model))
    assert (
        error(
            model(torch.tensor(expected["input_ids"]) % 127).logits[:, :1],
            expected["logits"][:, :1],
        )
        < 1e-4
    )


MEMORY = """
import re, sys, qregistry as qr
def status(key):
    return int(re.search(key + r":\\s+(\\d+)", open("/proc/self/status").read())[1]) << 10
qr.load(sys.argv[1], "wint4", backend=sys.argv[3], device="cpu")  # imports all that loading needs
open("/proc/self/clear_refs", "w").write("5")
before = status("VmRSS")
model = qr.load(sys.argv[2], "wint4", backend=sys.argv[3], device="cpu")
state = model.state_dict().values()
print(status("VmHWM") - before, sum(qr.backend.backend_of(t).array(t).nbytes for t in state))
"""


def llama_files(folder, width, blocks):
    block = {f"self_attn.{c}_proj": (width, width) for c in "qkvo"}
    block |= {
        "mlp.gate_proj": (4 * width, width),
        "mlp.up_proj": (4 * width, width),
        "mlp.down_proj": (width, 4 * width),
    }
    block |= dict.fromkeys(("input_layernorm", "post_attention_layernorm"), (width,))
    shapes = {
        f"model.layers.{i}.{name}": shape for i in range(blocks) for name, shape in block.items()
    }
    shapes |= {"model.embed_tokens": (64, width), "lm_head": (64, width), "model.norm": (width,)}
    row = np.linspace(-1, 1, 4 * width).astype(ml_dtypes.bfloat16)
    config = {
        "model_type": "llama",
        "architectures": ["LlamaForCausalLM"],
        "torch_dtype": "bfloat16",
        "vocab_size": 64,
    }
    config |= {
        "hidden_size": width,
        "intermediate_size": 4 * width,
        "num_hidden_layers": blocks,
        "num_attention_heads": 4,
    }
    return write_checkpoint(
        folder, config, {f"{name}.weight": np.resize(row, shape) for name, shape in shapes.items()}
    )


@pytest.mark.parametrize("backend", ["torch", "paddle"])
@pytest.mark.slow
def test_peak_memory_is_the_quantized_model_plus_two_tensors(backend, tmp_path):
    pytest.importorskip({"torch": "torch", "paddle": "paddleformers"}[backend])
    # The small model is just wide enough for the compiled rounding, whose compiler is a fixed cost.
    small, large = llama_files(tmp_path / "small", 384, 1), llama_files(tmp_path / "large", 2048, 3)
    peak, model = map(int, run_python("-c", MEMORY, small, large, backend).split()[-2:])
    assert model < (large / "model.safetensors").stat().st_size / 3.5
    print(f"peak {peak / 1e6:.0f} MB for a model of {model / 1e6:.0f} MB")
    assert peak < model + 2 * 8192 * 2048 * 2


@pytest.mark.parametrize(
    "name",
    [
        *("gptq-int4-desc-act", "modelopt-nvfp4", "ct-mixed", "modelopt-w4a8-awq"),
        *("ct-w4a16-qwen3-moe", "fp8-block-qwen3-moe", "modelopt-nvfp4-qwen3-moe"),
    ],
)
@pytest.mark.filterwarnings("error::qregistry.QuantizationWarning")  # nothing is dequantized
def test_paddleformers_gives_the_producers_logits(name):
    pytest.importorskip("paddleformers")
    paddle, folder = pytest.importorskip("paddle"), DATA / "checkpoints" / name
    expected = read_tensors(folder / "expected.safetensors")
    model = qr.load(folder, backend="paddle", activations="a16")
    assert (
        error(model(input_ids=paddle.to_tensor(expected["input_ids"]))[0], expected["logits"])
        < 1e-4
    )


def test_paddleformers_ernie_has_its_fused_rows_in_another_order(tmp_path):
    formers, paddle = (
        pytest.importorskip("paddleformers.transformers"),
        pytest.importorskip("paddle"),
    )
    sizes = SIZES | {
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "head_dim": 16,
        "intermediate_size": 128,
    }
    model = formers.Ernie4_5ForCausalLM(formers.Ernie4_5Config(**sizes, fuse_rms_norm=False))
    model.eval()
    model.save_pretrained(str(tmp_path))
    ids = paddle.arange(3, 23).reshape([2, 10])
    expected = model(input_ids=ids)[0]
    assert error(qr.load(tmp_path, backend="paddle")(input_ids=ids)[0], expected) < 1e-6
    found = qr.load(tmp_path, "wint8", backend="paddle")(input_ids=ids)[0]
    assert error(found, qr.quantize(model, "wint8")(input_ids=ids)[0]) < 1e-6


def test_save_pretrained_after_quantizing_a_loaded_model(tmp_path):
    tiny_model().save_pretrained(tmp_path / "float")
    model = qr.quantize(qr.load(tmp_path / "float", device="cpu"), "wint8")
    model.save_pretrained(tmp_path / "saved")
    assert error(output(qr.load(tmp_path / "saved", device="cpu")), output(model)) < 1e-6
