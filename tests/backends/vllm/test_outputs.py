"""Without the plugin, vLLM loads what `qregistry quantize` says it does, and refuses the rest."""

import json
import os

import pytest
import vllm

from qregistry.writing.readers import VLLM

from . import gpu_kernels
from .engine import METHODS, Refused, assert_same, expected, in_vllm

COMPRESSED = "compressed-tensors"
MODELS = {
    "dense": {},
    "ragged": {"hidden_size": 192, "num_attention_heads": 6, "num_key_value_heads": 6},
    "experts": {"model_type": "qwen3_moe", "moe_intermediate_size": 128, "num_key_value_heads": 4},
    "qwen2": {"model_type": "qwen2"},
    "tied": {"tie_word_embeddings": True},
    "narrow_experts": {"model_type": "qwen3_moe"},
    "gpt_oss": {"model_type": "gpt_oss"},
    "granite": {"model_type": "granitemoe", "num_local_experts": 4, "num_experts_per_tok": 2},
}
CASES = [
    *(f"dense -q {method}" for method in METHODS),
    *(f"experts -q {method}" for method in METHODS),
    *(f"ragged -q {method}" for method in ("wint4", "w4afp8", "nvfp4", "block_wise_fp8")),
    *(f"narrow_experts -q {method}" for method in ("wint4", "block_wise_fp8")),
    *(f"gpt_oss -q {method}" for method in ("wint4", "mxfp4")),
    *(f"dense -q wint4 --format {format}" for format in ("awq", "gptq")),
    "dense -q wint3 --format gptq",
    *(
        f'{model} -q {{"quantization":"wint4","rules":{{"embed_tokens":"{method}"}}}}'
        for model in ("dense", "qwen2", "tied")  # vLLM's Llama does not tell its table's name
        for method in ("wint6", "wint8")
    ),
    *(
        f'{model} -q {{"quantization":"wint4","rules":{{"lm_head":"wint6"}}}} --format {COMPRESSED}'
        for model in ("dense", "tied")
    ),
    "granite -q wint8",
    'dense -q {"quantization":"wint4","skip":["v_proj"]}',
    'dense -q {"quantization":"wint4","symmetric":false} --format gptq',
]


def without_plugin():
    os.environ["VLLM_PLUGINS"] = ""
    gpu_kernels.install()


def test_it_has_the_architectures_that_we_promise():
    assert set(VLLM.architectures) <= set(vllm.ModelRegistry.get_supported_archs())


@pytest.mark.parametrize("case", CASES)
def test_an_output_is_read_rightly_or_refused(float_model, cli, tmp_path, case):
    model, *arguments = case.split()
    source = float_model(dtype="bfloat16", **MODELS[model])
    out = tmp_path / "out"
    code, report, message = cli("quantize", source, *arguments, "-o", out, "--json")
    assert code == 0, message
    if json.loads(report)["readers"]["vLLM"]["loads"]:
        assert_same(in_vllm(out, prepare=without_plugin), expected(out, dtype="float32"))
    else:
        with pytest.raises(Refused) as refusal:
            in_vllm(out, prepare=without_plugin)
        assert "gpu_kernels.py" not in str(refusal.value)  # by vLLM, and not by our stand-ins
