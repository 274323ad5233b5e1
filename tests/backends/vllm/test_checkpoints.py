"""`--quantization qregistry` serves what we read, whether or not vLLM does."""

import json

import numpy as np
import pytest

import qregistry as qr
from support import DATA, read_tensors, write_checkpoint

from .engine import assert_same, copy_of, expected, in_vllm, model_of, options

RELEASED = DATA / "release-0.1.0" / "checkpoints"


def check(folder, ranks=1, **settings):
    wanted = expected(folder, dtype="float32")
    assert_same(
        in_vllm(folder, ranks=ranks, quantization="qregistry", **options(), **settings), wanted
    )


@pytest.mark.parametrize(
    "name",
    [
        *("awq-gemm", "ct-mixed", "ct-w4a16-actorder-legacy", "ct-w8a8-int8-static-asym"),
        *("fp8-block-qwen3-moe", "gptoss-mxfp4", "gptq-int4-desc-act", "modelopt-int4-awq"),
        *("modelopt-w4a8-awq", "modelopt-nvfp4-qwen3-moe"),
    ],
)
def test_other_producers_checkpoints_on_two_ranks(name, tmp_path):
    check(copy_of(name, tmp_path), 2)


def test_blocks_that_end_inside_a_fused_layer(tmp_path):
    check(copy_of("fp8-block-ragged", tmp_path))


@pytest.mark.parametrize(
    "name",
    [
        *("fastdeploy-ernie", "fastdeploy-fp8", "gptq", "qregistry-calibrated", "qregistry-conv1d"),
        *("qregistry-w4a8-experts", "qregistry-wint2"),
    ],
)
@pytest.mark.filterwarnings("ignore:the stored KV scales are not used")
def test_what_the_last_release_wrote(name):
    check(RELEASED / name)


def test_paddles_names_and_transposed_floats(float_model, tmp_path):
    """As in ERNIE's Paddle checkpoints, whose FastDeploy block asks for quantizing on loading."""
    source = float_model("ernie4_5_moe", tie_word_embeddings=False)
    tensors = read_tensors(source / "model.safetensors")
    fusions = {"qkv_proj": ("q_proj", "k_proj", "v_proj"), "up_gate_proj": ("gate_proj", "up_proj")}
    for fused, parts in fusions.items():
        for name in [name for name in tensors if parts[0] in name]:
            weights = [tensors.pop(name.replace(parts[0], part)) for part in parts]
            tensors[name.replace(parts[0], fused)] = np.concatenate(weights)
    in_paddle = {
        name.replace("model.", "ernie."): array if "embed" in name or "bias" in name else array.T
        for name, array in tensors.items()
    }
    config = json.loads((source / "config.json").read_text())
    config["quantization_config"] = {"quantization": "wint8"}
    folder = write_checkpoint(tmp_path, config, in_paddle)
    found = in_vllm(folder, ranks=2, quantization="qregistry", **options())
    assert_same(found, expected(source, "wint8"))


@pytest.mark.filterwarnings("ignore:vLLM has no quantized layer for 1 ")
def test_our_own_format_needs_no_flag_and_may_hold_tables(float_model, tmp_path):
    flag = {"quantization": "wint4", "rules": {"embed_tokens": "wint8", "lm_head": "wint8"}}
    qr.save(qr.load(float_model(), flag), tmp_path / "out", format="qregistry")
    assert_same(in_vllm(tmp_path / "out", **options()), expected(tmp_path / "out"))


@pytest.mark.filterwarnings("ignore:vLLM has no quantized layer for 1 ")
@pytest.mark.parametrize("format", ["compressed-tensors", "qregistry"])
def test_a_tied_table_that_is_stored_quantized(float_model, tmp_path, format):
    flag = {"quantization": "wint4", "rules": {"lm_head": "wint6"}}
    qr.save(qr.load(float_model(tie_word_embeddings=True), flag), tmp_path / "out", format=format)
    check(tmp_path / "out", 2)


def test_stored_kv_scales_reach_vllms_cache(tmp_path, monkeypatch):
    # vLLM's own FP8 attention needs AVX-512, but the tests' runs in its place.
    monkeypatch.setattr("torch.cpu._is_avx512_supported", lambda: True)

    def key_scale(llm):
        return model_of(llm).model.layers[0].self_attn.attn._k_scale.item()

    folder = copy_of("modelopt-fp8-sidecar-only", tmp_path)
    stored = read_tensors(folder / "model.safetensors")["model.layers.0.self_attn.k_proj.k_scale"]
    found = in_vllm(folder, key_scale, quantization="qregistry", kv_cache_dtype="fp8")
    assert found == float(stored.item())
