"""The fast step, against transformers' own `generate` and forward pass."""

from concurrent.futures import ThreadPoolExecutor

import pytest

import qregistry as qr
from support import SMOLLM, tiny_model

torch = pytest.importorskip("torch")
pytest.importorskip("transformers")

from qregistry_torch import decoding  # noqa: E402
from qregistry_torch.decoding import cpu, step  # noqa: E402

PROMPT = [5, 17, 99, 3, 42]
LLAMA3_ROPE = {
    "rope_type": "llama3",
    "rope_theta": 5e5,
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 16,
}


def lively(kind="llama", **settings):
    """A model whose norms, biases and attention all matter, and that never ends its text."""
    model = tiny_model(kind, **{"initializer_range": 0.1, "eos_token_id": None} | settings)
    for parameter in model.parameters():
        if parameter.dim() == 1:
            parameter.data += 0.3 * torch.randn_like(parameter)
    return model


def ours(model, count=12, prompt=PROMPT):
    tokens = []
    decoding.generate(model, prompt, count, tokens.append)
    return tokens


def theirs(model, count=12, prompt=PROMPT):
    ids = torch.tensor([prompt], device=model.device)
    options = {"attention_mask": torch.ones_like(ids), "max_new_tokens": count, "do_sample": False}
    return model.generate(ids, **options)[0, len(prompt) :].tolist()


@pytest.fixture
def fast(monkeypatch):
    """A list that grows with each text that takes the fast path."""
    texts, decode = [], decoding._decode
    monkeypatch.setattr(decoding, "_decode", lambda *a, **k: texts.append(decode(*a, **k)))
    return texts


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
    model = qr.quantize(lively(kind, **settings), spec)
    assert ours(model) == theirs(model) and fast


@pytest.mark.parametrize(("dtype", "bound"), [("bfloat16", 0.04), ("float16", 0.005)])
def test_16_bit_logits_are_as_near_to_float32_as_the_models_own(dtype, bound):
    model = qr.quantize(lively("qwen3").to(getattr(torch, dtype)).float(), "wint4")
    ids = torch.randint(160, (1, 80))
    with torch.no_grad():
        exact = model(ids).logits[0, 5:]
        own = model.to(getattr(torch, dtype))(ids).logits[0, 5:]
        one = step.Step(decoding.recognize(model, 80), step.prefill(model, ids[:, :5])[1], 80)
        found = torch.cat([one(ids[:, i : i + 1]).clone() for i in range(5, 80)])
    assert (found - exact).norm() < min(1.1 * (own - exact).norm(), bound * exact.norm())


@pytest.mark.parametrize("n", [1, 2, 7, 130])
@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float16"])
def test_the_cpus_float_product_is_exact_on_small_integers(n, dtype):
    x, weight, bias = (torch.randint(-2, 3, shape) for shape in ((1, 37), (n, 37), (n,)))
    found = cpu.linear(*(each.to(getattr(torch, dtype)) for each in (x, weight, bias)))
    assert found.tolist() == (x @ weight.T + bias).tolist()


def test_the_cache_grows_with_the_text(fast, monkeypatch):
    monkeypatch.setattr(decoding, "ROOM", 3)
    model = lively()
    assert ours(model, 45, [7]) == theirs(model, 45, [7])
    assert ours(model, 1) == theirs(model, 1) and len(fast) == 2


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
    """Llama's names with other arithmetic, which only running it can tell."""
    norm = model.model.layers[1].input_layernorm

    class Offset(type(norm)):
        def forward(self, x):
            return (1 + self.weight) * x * torch.rsqrt(x.pow(2).mean(-1, True))

    norm.__class__ = Offset


@pytest.mark.parametrize("change", [hooked, wrapped, adapted, with_other_norm])
def test_it_steps_aside_for_a_changed_model_even_after_serving_it(fast, change):
    model = lively()
    before = ours(model)
    change(model)
    assert ours(model) == theirs(model) != before and len(fast) == 1


@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        ("mistral", {"sliding_window": 14}),  # wider than the text of the proof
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


def test_a_quantized_cache_is_not_bypassed(fast):
    model = qr.quantize(lively(), {"quantization": "wint8", "kv_cache_quant_type": "int8"})
    assert ours(model) == theirs(model) and not fast


def test_a_step_that_cannot_run_gives_way_with_one_warning(fast, monkeypatch):
    monkeypatch.setattr(cpu, "_gate", lambda *arguments: 1 / 0)
    model = lively()
    with pytest.warns(qr.QuantizationWarning, match="ZeroDivisionError"):
        assert ours(model) == theirs(model)
    assert ours(model) == theirs(model) and not fast


def test_it_follows_changed_weights(fast):
    model = lively()
    first = ours(model)
    model.model.norm.weight = torch.nn.Parameter(torch.randn(128))
    assert ours(model) == theirs(model) != first
    assert ours(qr.quantize(model, "wint4")) == theirs(model) and len(fast) == 3


def test_loading_fuses_and_updates_and_saving_see_ordinary_layers(fast, tmp_path):
    lively().save_pretrained(tmp_path / "float")
    model, trained = (
        qr.load(tmp_path / "float", "wint4", device="cpu"),
        lively(initializer_range=0.2),
    )
    before = ours(model)
    qr.update_weights(model, trained.state_dict().items())
    assert len(decoding.recognize(model, 20).products()) == 2 * 4
    assert ours(model) == theirs(qr.quantize(trained, "wint4")) != before
    qr.save(model, tmp_path / "saved")
    assert ours(qr.load(tmp_path / "saved", device="cpu")) == ours(model) and len(fast) == 4


def test_threads_share_a_model(fast):
    model, prompts = qr.quantize(lively(), "wint4"), [[i, i + 1, 9] for i in range(3, 9)]
    with ThreadPoolExecutor(6) as pool:
        found = list(pool.map(lambda prompt: ours(model, 20, prompt), prompts))
    assert found == [theirs(model, 20, prompt) for prompt in prompts] and len(fast) == 6


@pytest.mark.hub
def test_a_real_model_passes_the_proof_in_bfloat16(fast):
    model = qr.load(SMOLLM, device="cpu")
    assert "Paris" in qr.generate(model, "The capital of France is", 4) and fast


@pytest.mark.gpu
@pytest.mark.parametrize("spec", [None, "wint4", "wint8", "wfp8afp8"])
def test_on_a_gpu_each_token_is_the_best_or_tied_with_it(fast, monkeypatch, spec):
    monkeypatch.setattr(decoding, "ROOM", 40)
    model = qr.quantize(lively("qwen3").to("cuda", torch.float16), spec, activations="a16")
    with ThreadPoolExecutor(3) as pool:
        tokens, *others = pool.map(lambda _: ours(model, 150), range(3))
    logits = model(torch.tensor([PROMPT + tokens[:-1]], device="cuda")).logits[0, len(PROMPT) - 1 :]
    assert (logits.amax(1) - logits[range(150), tokens]).max() < 0.02 * logits.std()
    assert others == [tokens] * 2 and len(fast) == 3
