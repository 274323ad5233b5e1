"""Wrote this folder, under release 0.1.0. Never run it again: add a folder for a later release."""

import re
import sys
import tempfile
import warnings
from pathlib import Path

import torch
import transformers
from safetensors.torch import save_file

import qregistry as qr
from qregistry_torch.export import export

HERE = Path(__file__).parent
IDS = torch.arange(3, 27)[None]
SIZES = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 1, "vocab_size": 32}
SIZES |= {"num_attention_heads": 2, "num_key_value_heads": 1, "head_dim": 32, "pad_token_id": 0}
SIZES |= {"bos_token_id": 1, "eos_token_id": 2, "initializer_range": 0.1}
SETTINGS = {
    "qwen3_moe": {"num_experts": 2, "num_experts_per_tok": 2, "moe_intermediate_size": 64},
    "gpt_oss": {"num_local_experts": 2, "num_experts_per_tok": 2, "intermediate_size": 64},
}
TWO_BITS = {
    "quantization": "wint2",
    "moe_quant_config": {"moe_w4_quant_config": {"quant_end_layer": -1}},
}
CACHE = {"kv_cache_quant_type": "int8_zp"}
# Folder: the model type, the flag, the format, and whether it is calibrated.
CHECKPOINTS = {
    "qregistry-w4a8-experts": ("qwen3_moe", "w4a8", "qregistry", False),
    "qregistry-wint2": ("qwen3_moe", TWO_BITS, "qregistry", False),
    "qregistry-calibrated": ("llama", {"quantization": "wint4", **CACHE}, "qregistry", True),
    "qregistry-conv1d": ("gpt2", "wint8", "qregistry", False),
    "compressed-tensors-wint4": ("llama", "wint4", "compressed-tensors", False),
    "compressed-tensors-w8a8": ("llama", "w8a8", "compressed-tensors", True),
    "compressed-tensors-experts": ("qwen3_moe", "wint4", "compressed-tensors", False),
    "modelopt-nvfp4": ("llama", "nvfp4", "modelopt", False),
    "modelopt-nvfp4-calibrated": ("llama", "nvfp4", "modelopt", True),
    "fp8-blocks": ("llama", "block_wise_fp8", "fp8", False),
    "mxfp4-gpt-oss": ("gpt_oss", "mxfp4", "mxfp4", False),
    "gptq": ("llama", {"quantization": "wint4", "group_size": 32}, "gptq", False),
    "awq": ("llama", {"quantization": "wint4", "group_size": 32}, "awq", False),
    "fastdeploy-ernie": ("ernie4_5", "wint4_per_channel", "fastdeploy", False),
    "fastdeploy-fp8": ("llama", "wfp8afp8", "fastdeploy", False),
}


def float_model(model_type):
    config = transformers.AutoConfig.for_model(model_type, **SIZES | SETTINGS.get(model_type, {}))
    config.max_position_embeddings = 64
    torch.manual_seed(0)
    return transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()


def write_checkpoints():
    logits = {}
    for name, (model_type, flag, format, calibrated) in CHECKPOINTS.items():
        model = float_model(model_type)
        batches = [{"input_ids": torch.randint(32, (4, 64))}] if calibrated else None
        qr.save(qr.quantize(model, flag, batches), HERE / "checkpoints" / name, format)
        logits[name] = qr.load(HERE / "checkpoints" / name, dtype="float32")(IDS).logits.detach()
    save_file(logits, HERE / "logits.safetensors")


def write_state_dict():
    torch.manual_seed(0)
    layer, x = qr.quantize(torch.nn.Linear(200, 24), "wint4"), torch.randn(3, 200)
    save_file({**layer.state_dict(), "x": x, "y": layer(x).detach()}, HERE / "state.safetensors")


def write_bundle():
    with tempfile.TemporaryDirectory() as folder:
        float_model("llama").save_pretrained(folder)
        export(qr.load(folder), [{"input_ids": IDS}], HERE / "bundle", "fp8")


def write_manual(root):
    """The examples of each page, without the text between them."""
    (HERE / "manual").mkdir()
    for page in (root / "README.md", *root.glob("docs/*.md")):
        blocks = re.findall(r"^```\w+\n.*?^```\n", page.read_text(), re.M | re.S)
        if any("qr." in block or "my-model" in block for block in blocks):
            (HERE / "manual" / page.name).write_text("\n".join(blocks))


if __name__ == "__main__":
    warnings.simplefilter("ignore", qr.QuantizationWarning)
    write_checkpoints()
    write_state_dict()
    write_bundle()
    write_manual(Path(sys.argv[1]))
