"""The fast step, against transformers' own `generate` and forward pass."""

from concurrent.futures import ThreadPoolExecutor
from unittest.mock import Mock

import pytest

import qregistry as qr
from generating import lively, ours, theirs
from qregistry.base import performance
from stepping import stepped, words
from support import SMOLLM

torch = pytest.importorskip("torch")
pytest.importorskip("transformers")

from qregistry.decoding import check  # noqa: E402
from qregistry.decoding.describe import describe  # noqa: E402
from qregistry.kernels import dispatch  # noqa: E402
from qregistry.kernels.decoding import step  # noqa: E402
from qregistry.kernels.decoding.cpu.kernels import CpuStepKernels  # noqa: E402
from qregistry.kernels.matmul.cpu import dense  # noqa: E402
from qregistry_torch.transformers import decoding  # noqa: E402
from qregistry_torch.transformers.decoding.library import STEP  # noqa: E402
from qregistry_torch_core.fusion import PROJECTIONS  # noqa: E402
from qregistry_torch_core.runtime import RUNTIME  # noqa: E402

LLAMA3_ROPE = {
    "rope_type": "llama3",
    "rope_theta": 5e5,
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 16,
}


def quantized(model, spec="wint4"):
    """With exact inputs: rounded ones turn a difference in the last bit into another token."""
    return qr.quantize(model, spec, activations="a16")


@pytest.fixture(autouse=True)
def _warn_anew():
    dispatch._warned.clear()


@pytest.mark.parametrize(
    ("kind", "settings", "spec"),
    [
        ("llama", {}, None),
        ("llama", {"tie_word_embeddings": True}, "wint4"),
        ("llama", {"attention_bias": True, "mlp_bias": True}, "wint8"),
        ("llama", {"rope_parameters": LLAMA3_ROPE, "num_key_value_heads": 1}, "wint4"),
        ("llama", {"head_dim": 24, "intermediate_size": 200}, "wint4"),
        ("llama", {}, {"quantization": "wint4", "rules": {"*k_proj": "skip", "lm_head": "wint8"}}),
        ("llama", {}, {"quantization": "wint4", "rules": {"*embed_tokens": "wint8"}}),
        ("mistral", {}, "wint4"),
        ("qwen2", {}, "wint4"),
        ("qwen3", {}, "wint4"),
        ("ernie4_5", {}, "wint8"),  # rotates neighbouring columns
    ],
)
def test_it_gives_the_tokens_of_transformers(fast, kind, settings, spec):
    model = quantized(lively(kind, **settings), spec)
    assert ours(model) == theirs(model) and fast


@pytest.mark.parametrize(("dtype", "bound"), [("bfloat16", 0.04), ("float16", 0.005)])
def test_16_bit_logits_are_as_near_to_float32_as_the_models_own(dtype, bound):
    model = qr.quantize(
        lively("qwen3").to(getattr(torch, dtype)).float(), "wint4", activations="a16"
    )
    ids = torch.randint(160, (1, 80))
    with torch.no_grad():
        exact = model(ids).logits[0, 5:]
        own = model.to(getattr(torch, dtype))(ids).logits[0, 5:]
    found = torch.tensor(stepped(model, STEP, ids[0].tolist(), range(6, 81)))
    assert (found - exact).norm() < min(1.1 * (own - exact).norm(), bound * exact.norm())


@pytest.mark.parametrize("activations", ["auto", "native"])
@pytest.mark.parametrize("spec", ["wint4", "w8a8", "wfp8afp8"])
def test_rounded_inputs_give_the_models_own_logits(spec, activations):
    """Most tokens round alike in both, and so agree to the last bits."""
    model, text = qr.quantize(lively(), spec, activations=activations), words(7)
    expected = model(torch.tensor([text])).logits[0, 2:].detach()
    errors = (torch.tensor(stepped(model, STEP, text, range(3, 8))) - expected).norm(dim=1)
    assert errors.min() < 1e-4 * expected.norm() and errors.max() < 0.03 * expected.norm()


@pytest.mark.parametrize("n", [1, 2, 7, 130])
@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float16"])
def test_the_cpus_float_matmul_is_exact_on_small_integers(n, dtype):
    x, weight, bias = (torch.randint(-2, 3, shape) for shape in ((1, 37), (n, 37), (n,)))
    operands = (each.to(getattr(torch, dtype)) for each in (x, weight, bias))
    found = dense.linear(RUNTIME, *operands)
    assert found.tolist() == (x @ weight.T + bias).tolist()


def test_the_cache_grows_with_the_text(fast, monkeypatch):
    monkeypatch.setattr(step, "ROOM", 3)
    model = lively()
    assert ours(model, 45, [7]) == theirs(model, 45, [7])
    assert ours(model, 1) == theirs(model, 1) and len(fast) == 2


def test_a_prompt_of_several_pieces_and_a_text_of_several_spans(fast, monkeypatch):
    monkeypatch.setattr(CpuStepKernels, "most_rows", 126)
    model, prompt = lively(), words(253)
    assert ours(model, 8, prompt) == theirs(model, 8, prompt) and fast


def test_a_huge_limit_reserves_no_huge_cache(fast):
    model = lively()
    model.generation_config.eos_token_id = theirs(model)[4]
    assert ours(model, 10**12) == theirs(model) and fast


@pytest.mark.parametrize(
    "change",
    [
        lambda free: {"eos_token_id": [159, free[3]]},
        lambda free: {"eos_token_id": free[1], "min_new_tokens": 6, "suppress_tokens": [free[0]]},
        lambda free: {"repetition_penalty": 0.3},
        lambda free: {"max_time": 1e-9},
        lambda free: {"bad_words_ids": [free[2:4]], "forced_eos_token_id": 2},
    ],
)
def test_the_generation_config_is_honoured(fast, change):
    model = lively()
    free = theirs(model)
    model.generation_config.update(**change(free))
    assert ours(model) == theirs(model) != free and fast


def hooked(model):
    model.model.layers[1].mlp.down_proj.register_forward_hook(lambda layer, x, y: -y)


def wrapped(model):
    mlp = model.model.layers[0].mlp
    mlp.forward = lambda x, forward=mlp.forward: 2 * forward(x)


def adapted(model):
    peft = pytest.importorskip("peft")
    config = peft.LoraConfig(target_modules=["v_proj"], init_lora_weights=False)
    peft.inject_adapter_in_model(config, model)


def with_other_norm(model):
    """Other arithmetic in the library's own code, as a new release may bring."""
    norm = model.model.layers[1].input_layernorm

    class Offset(type(norm)):
        def forward(self, x):
            return (1 + self.weight) * x * torch.rsqrt(x.pow(2).mean(-1, True))

    Offset.forward.__module__ = type(norm).__module__
    norm.__class__ = Offset


def without_the_first_layer(model):
    del model.model.layers[0]


def with_a_layer_twice(model):
    model.model.layers[1] = model.model.layers[0]
    model.generation_config.use_cache = False  # transformers 5.17 cannot run it with one


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        (hooked, "it has hooks"),
        (wrapped, "forward pass of a LlamaMLP is replaced"),
        (adapted, "v_proj is more than one matmul"),
        (without_the_first_layer, "layer_idx"),
        (with_a_layer_twice, "layer_idx"),
    ],
)
def test_it_steps_aside_for_a_changed_model_and_says_why_once(fast, change, reason):
    model = lively()
    before = ours(model)
    change(model)
    performance.warn_once.cache_clear()
    with pytest.warns(performance.PerformanceWarning, match=reason) as said:
        assert ours(model) == ours(model) == theirs(model) != before
    assert len(fast) == len(said) == 1


def reordered(model):
    model.model.layers = model.model.layers[::-1]


def shortened(model):
    del model.model.layers[1]


def with_a_new_layer(model):
    model.model.layers[1] = lively(num_hidden_layers=4).model.layers[1]


def with_swapped_projections(model):
    mlp = model.model.layers[0].mlp
    mlp.gate_proj, mlp.up_proj = mlp.up_proj, mlp.gate_proj


@pytest.mark.parametrize("served", [False, True])
@pytest.mark.parametrize(
    "change", [reordered, shortened, with_a_new_layer, with_swapped_projections]
)
def test_it_follows_rearranged_layers(fast, change, served):
    model = quantized(lively(num_hidden_layers=3))
    before = ours(model) if served else theirs(model)
    change(model)
    assert ours(model) == theirs(model) != before and len(fast) == 1 + served


def test_a_step_that_fails_its_check_falls_back_with_one_warning(fast):
    model = lively()
    before = ours(model)
    with_other_norm(model)
    with pytest.warns(qr.QuantizationWarning, match="keys in block 1 differ .* falling back"):
        assert ours(model) == theirs(model) != before
    assert ours(model) == theirs(model) and len(fast) == 1
    with pytest.raises(qr.QuantizationError, match="keys in block 1 differ"):
        decoding.check_step(model)


def test_a_step_that_gives_nan_is_not_taken_for_an_empty_model(fast, monkeypatch):
    monkeypatch.setattr(PROJECTIONS, "linear", lambda x, weight, *_: x @ weight.T * torch.nan)
    model = lively()
    with pytest.warns(qr.QuantizationWarning, match="by nan"):
        assert ours(model) == theirs(model) and not fast


def test_an_empty_model_gets_the_step_once_it_is_filled(fast, tmp_path):
    lively().save_pretrained(tmp_path)
    model = qr.load(tmp_path, "wint4", activations="a16", dynamic_load_weight=True)
    with pytest.warns(qr.QuantizationWarning, match="cannot be checked"):
        ours(model)
    qr.update_weights(model, lively().state_dict())
    assert ours(model) == theirs(model) and len(fast) == 1


def test_lack_of_memory_for_the_check_is_not_remembered(fast, monkeypatch):
    model = lively()
    with monkeypatch.context() as patch:
        patch.setattr(check, "Step", Mock(side_effect=MemoryError))
        with pytest.warns(qr.QuantizationWarning, match="no memory for its check"):
            assert ours(model) == theirs(model) and not fast
    assert ours(model) == theirs(model) and fast


@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        ("llama", {"hidden_act": "gelu"}),
        ("llama", {"rope_parameters": {"rope_type": "dynamic", "factor": 4.0, "rope_theta": 1e4}}),
        ("granite", {"residual_multiplier": 1.0001}),
        ("smollm3", {"no_rope_layer_interval": 2}),
        ("gemma2", {}),
        ("olmo2", {}),
        ("gpt2", {}),
    ],
)
def test_other_architectures_go_through_transformers(fast, kind, settings):
    model = lively(kind, **settings)
    assert ours(model) == theirs(model) and not fast


def test_the_reason_for_a_quantized_moe_is_its_architecture():
    model = qr.quantize(lively("mixtral", num_local_experts=2), "wint8")
    with pytest.raises(qr.QuantizationError, match="not that of an architecture"):
        decoding.check_step(model)


def test_a_step_that_cannot_run_falls_back_with_one_warning(fast, monkeypatch):
    monkeypatch.setattr(CpuStepKernels, "gate", lambda *arguments: 1 / 0)
    model = lively()
    with pytest.warns(qr.QuantizationWarning, match="division by zero"):
        assert ours(model) == theirs(model)
    assert ours(model) == theirs(model) and not fast


def test_it_follows_changed_weights(fast):
    model = lively()
    first = ours(model)
    model.model.norm.weight = torch.nn.Parameter(torch.randn(128))
    assert ours(model) == theirs(model) != first
    assert ours(quantized(model)) == theirs(model) and len(fast) == 3


def test_loading_fuses_and_updates_and_saving_see_ordinary_layers(fast, tmp_path):
    lively().save_pretrained(tmp_path / "float")
    model, trained = (
        qr.load(tmp_path / "float", "wint4", device="cpu", activations="a16"),
        lively(initializer_range=0.2),
    )
    before = ours(model)
    qr.update_weights(model, trained.state_dict().items())
    assert len(describe(model, STEP, 20).decoder.kernels()) == 2 * 4
    assert ours(model) == theirs(quantized(trained)) != before
    qr.save(model, tmp_path / "saved")
    assert (
        ours(qr.load(tmp_path / "saved", device="cpu", activations="a16")) == ours(model)
        and len(fast) == 4
    )


def test_threads_share_a_model(fast):
    model, prompts = quantized(lively()), [[i, i + 1, 9] for i in range(3, 9)]
    with ThreadPoolExecutor(6) as pool:
        found = list(pool.map(lambda prompt: ours(model, 20, prompt), prompts))
    assert found == [theirs(model, 20, prompt) for prompt in prompts] and len(fast) == 6


@pytest.mark.hub
@pytest.mark.parametrize("cache", [None, "int4_zp"])
def test_a_real_model_passes_the_proof_in_bfloat16(fast, cache):
    model = qr.load(SMOLLM, device="cpu", kv_cache=cache)
    assert "Paris" in qr.generate(model, "The capital of France is", 4) and fast
