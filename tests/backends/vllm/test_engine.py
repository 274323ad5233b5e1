"""vLLM's features on top of our layers: adapters, compilation and reloading."""

import peft
import pytest
import safetensors.torch
import torch
from vllm.lora.request import LoRARequest

import qregistry as qr

from .cpu_operators import install_lora_on_experts
from .engine import (
    Refused,
    assert_same,
    expected,
    in_vllm,
    logprobs,
    logprobs_of,
    model_of,
    options,
    packed_parts,
)

MIXED = {"rules": {"k_proj": "wint8", "v_proj": "skip"}}


def addresses(llm):
    parts = packed_parts(model_of(llm))
    tensors = [t for part in parts for t in getattr(part, "buffers", {"": part}).values()]
    assert tensors
    return [tensor.data_ptr() for tensor in tensors]


def reloading(**source):
    def work(llm):
        before = addresses(llm)
        logprobs(llm)
        llm.collective_rpc("reload_weights", kwargs=source)
        assert addresses(llm) == before
        return logprobs(llm)

    return work


def tensors_of(folder):
    return safetensors.torch.load_file(folder / "model.safetensors")


@pytest.mark.parametrize(
    ("model", "targets"), [("llama", None), ("qwen3_moe", ["qkv_proj", "o_proj"])]
)
def test_a_lora_adapter_applies(float_model, tmp_path, model, targets):
    folder = float_model(model)
    layers = ["q_proj", "v_proj", "o_proj"] if targets else "all-linear"
    config = peft.LoraConfig(r=8, target_modules=layers, init_lora_weights=False)
    adapted = peft.get_peft_model(qr.load(folder, "wint4", activations="a16"), config).eval()
    adapted.save_pretrained(tmp_path)

    def work(llm):
        return logprobs(llm, lora_request=LoRARequest("one", 1, str(tmp_path))), logprobs(llm)

    found, plain = in_vllm(
        folder,
        work,
        quantization="wint4",
        enable_lora=True,
        lora_target_modules=targets,
        **options(),
    )
    assert_same(found, logprobs_of(adapted))
    assert_same(plain, expected(folder, "wint4"))


def dequantized(folder):
    """A float model with the values of the `wint4` one."""
    model = qr.load(folder)
    parameters = dict(model.named_parameters())
    for name, layer in qr.load(folder, "wint4").named_modules():
        if hasattr(layer, "quant_method"):
            owner = model.get_submodule(name.rpartition(".")[0])
            weight = parameters.get(name, parameters.get(f"{name}.weight")).data
            (weight.mT if getattr(owner, "is_transposed", False) else weight)[:] = (
                layer.dequantize()
            )
    return model


def with_and_without_adapter(folder, adapter, ranks, **settings):
    def work(llm):
        return logprobs(llm, lora_request=LoRARequest("one", 1, str(adapter))), logprobs(llm)

    settings |= {"quantization": "wint4", "enable_lora": True, **options()}
    return in_vllm(folder, work, ranks, install_lora_on_experts, **settings)


@pytest.mark.parametrize(("ranks", "by_expert"), [(1, False), (2, False), (2, True)])
def test_an_adapter_for_each_expert_applies(float_model, tmp_path, ranks, by_expert):
    """It gives what a float model does, with the dequantized weights and the adapter merged."""
    folder = float_model("qwen3_moe")
    merged = dequantized(folder)
    torch.manual_seed(0)
    adapter = {}
    for name, stack in merged.named_parameters():
        owner, _, leaf = name.rpartition(".")
        if owner.endswith("experts"):
            parts = ["gate_proj", "up_proj"] if leaf == "gate_up_proj" else [leaf]
            for expert, matrix in enumerate(stack.data):
                for part, weight in zip(parts, matrix.chunk(len(parts)), strict=True):
                    a, b = torch.randn(8, weight.shape[1]) / 8, torch.randn(len(weight), 8) / 8
                    weight += b @ a
                    stem = f"base_model.model.{owner}.{expert}.{part}"
                    adapter |= {f"{stem}.lora_A.weight": a, f"{stem}.lora_B.weight": b}
    safetensors.torch.save_file(adapter, tmp_path / "adapter_model.safetensors")
    targets = ["gate_proj", "up_proj", "down_proj"]
    peft.LoraConfig(r=8, lora_alpha=8, target_modules=targets).save_pretrained(tmp_path)

    found, plain = with_and_without_adapter(
        folder, tmp_path, ranks, enable_expert_parallel=by_expert
    )
    assert_same(found, logprobs_of(merged))
    assert_same(plain, expected(folder, "wint4"))
    assert abs(found - plain).max() > 0.1


def test_pefts_adapter_for_stacks_of_experts_applies(float_model, tmp_path):
    """gpt-oss has biases, and its gate and up rows alternate."""
    folder = float_model("gpt_oss")
    stacks = ["mlp.experts.gate_up_proj", "mlp.experts.down_proj"]
    config = peft.LoraConfig(
        r=8, target_modules=["o_proj"], target_parameters=stacks, init_lora_weights=False
    )
    adapted = peft.get_peft_model(dequantized(folder), config).eval()
    adapted.save_pretrained(tmp_path)
    found, _ = with_and_without_adapter(folder, tmp_path, 2)
    assert_same(found, logprobs_of(adapted))


def test_a_compiled_model_agrees(float_model):
    folder = float_model("qwen3_moe", mlp_only_layers=[0])
    wanted = expected(folder, {"quantization": "wint4", **MIXED})

    def work(llm):
        assert model_of(llm).model.compiled
        return logprobs(llm)

    assert_same(
        in_vllm(folder, work, quantization="wint4", enforce_eager=False, **options(**MIXED)), wanted
    )


def test_the_compile_cache_key_follows_the_layouts(float_model, tmp_path):
    """Every argument of vLLM's is the same each time; only the file's text changes."""
    path = tmp_path / "options.yaml"

    def key(group_size):
        path.write_text(f"quantization: wint4\ngroup_size: {group_size}\n")
        return in_vllm(
            float_model(),
            lambda llm: llm.collective_rpc(lambda worker: worker.vllm_config.compute_hash()),
            quantization="qregistry",
            hf_overrides={"qregistry": str(path)},
        )

    assert key(32) == key(32) != key(64)


@pytest.mark.parametrize("model", ["qwen2", "qwen3_moe", "gpt_oss"])
def test_reloading_floats_requantizes_in_place(float_model, model):
    new = float_model(model, seed=1)
    work = reloading(weights_iterator=tensors_of(new).items())
    wanted = expected(new, {"quantization": "wint4", **MIXED})
    assert_same(
        in_vllm(float_model(model), work, 2, quantization="wint4", **options(**MIXED)), wanted
    )


def test_a_trainer_may_send_stacks_for_separate_experts(float_model):
    new = float_model("qwen3_moe", seed=1)
    work = reloading(weights_iterator=qr.load(new).state_dict().items())
    found = in_vllm(float_model("qwen3_moe"), work, quantization="wint4", **options())
    assert_same(found, expected(new, "wint4"))


@pytest.mark.parametrize("as_floats", [False, True])
def test_a_stored_checkpoint_reloads_from_another(float_model, tmp_path, as_floats):
    for seed in (0, 1):
        qr.save(qr.load(float_model(seed=seed), "wfp8afp8"), tmp_path / str(seed))
    work = reloading(weights_path=str(float_model(seed=1) if as_floats else tmp_path / "1"))
    found = in_vllm(tmp_path / "0", work, quantization="qregistry", **options())
    assert_same(found, expected(tmp_path / "1"))


@pytest.mark.filterwarnings("ignore:vLLM has no quantized layer for 1 ")
def test_reloading_a_stored_table_reaches_its_tied_head(float_model, tmp_path):
    flag = {"quantization": "wint8", "rules": {"lm_head": "wint6"}}
    old, new = (float_model(seed=seed, tie_word_embeddings=True) for seed in (0, 1))
    qr.save(qr.load(old, flag), tmp_path / "out", format="qregistry")
    found = in_vllm(tmp_path / "out", reloading(weights_path=str(new)), **options())
    assert_same(found, expected(new, flag))


def test_half_of_a_fused_layer_cannot_be_reloaded(float_model):
    part = [("model.layers.0.mlp.up_proj.weight", torch.zeros(256, 128))]
    with pytest.raises(Refused, match="gate_up_proj got only some of its weights"):
        in_vllm(float_model(), reloading(weights_iterator=part), quantization="wint4")
