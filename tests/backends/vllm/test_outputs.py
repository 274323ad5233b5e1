"""Without the plugin, vLLM reads what `qregistry quantize` writes rightly, or refuses it."""

import os

import pytest

from . import gpu_kernels
from .engine import METHODS, Refused, assert_same, expected, in_vllm

MODELS = {
    "dense": {},
    "ragged": {"hidden_size": 192, "num_attention_heads": 6, "num_key_value_heads": 6},
    "experts": {"model_type": "qwen3_moe", "moe_intermediate_size": 128, "num_key_value_heads": 4},
    "gpt_oss": {"model_type": "gpt_oss"},
}
CASES = [
    *(f"dense -q {method}" for method in METHODS if method != "tensor_wise_fp8"),
    *(f"experts -q {method}" for method in METHODS),
    *(f"ragged -q {method}" for method in ("wint4", "w4afp8", "nvfp4")),
    *(f"gpt_oss -q {method}" for method in ("wint4", "mxfp4")),
    *(f"dense -q wint4 --format {format}" for format in ("awq", "gptq")),
]
MAY_BE_REFUSED = {
    *(f"dense -q {m}" for m in ("w4afp8", "block_wise_fp8", "wint2", "wint4_sensitive_int8")),
    *(f"experts -q {m}" for m in ("w4a8", "w4afp8", "tensor_wise_fp8", "wint4_sensitive_int8")),
    "ragged -q w4afp8",
    "gpt_oss -q wint4",
    "dense -q wint4 --format gptq",
}


def without_plugin():
    os.environ["VLLM_PLUGINS"] = ""
    gpu_kernels.install()


@pytest.mark.parametrize("case", CASES)
def test_an_output_is_read_rightly_or_refused(float_model, cli, tmp_path, case):
    model, *arguments = case.split()
    source = float_model(dtype="bfloat16", **MODELS[model])
    out = tmp_path / "out"
    code, _, message = cli("quantize", source, *arguments, "-o", out)
    assert code == 0, message
    try:
        found = in_vllm(out, prepare=without_plugin)
    except Refused as refusal:
        by_stand_ins = "gpu_kernels.py" in str(refusal) or "_OpNamespace" in str(refusal)
        if by_stand_ins or case not in MAY_BE_REFUSED:
            raise
    else:
        assert_same(found, expected(out, dtype="float32"))
