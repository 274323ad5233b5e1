"""The packed cache inside transformers models."""

import copy
import inspect
import pickle
from typing import get_args

import numpy as np
import pytest

import qregistry as qr
from qregistry.cache.layer import PackedLayer
from qregistry.loading.state import quantized_layers
from qregistry.numerics.scheme import CacheType
from support import SMOLLM, error, external, tiny_model

torch, transformers = pytest.importorskip("torch"), pytest.importorskip("transformers")

IDS = torch.from_numpy(np.random.default_rng(0).integers(3, 160, (2, 14)))
MASK = torch.arange(14) >= torch.tensor([[4], [0]])
EXPERTS = {"num_experts": 4, "num_local_experts": 4, "num_experts_per_tok": 4}
LATENT = {"kv_lora_rank": 48, "q_lora_rank": 32, "qk_rope_head_dim": 32, "qk_nope_head_dim": 16}
ARCHITECTURES = {
    "llama": {},
    "mistral": {"sliding_window": 6},
    "gemma2": {"sliding_window": 6, "attn_implementation": "eager"},  # softcapping
    "gpt_oss": {"sliding_window": 6, **EXPERTS},  # sinks
    "llama4_text": {"attention_chunk_size": 6, "intermediate_size_mlp": 64, "moe_layers": []},
    "gpt2": {},
    "bloom": {},  # attends by itself
    "diffllama": {},  # rearranges values before it attends
    "deepseek_v3": {"num_key_value_heads": 4, "v_head_dim": 24, **LATENT},
    "lfm2": {"layer_types": ["conv", "full_attention"]},
}


@pytest.fixture(autouse=True)
def _no_gradients():
    with torch.no_grad():
        yield


def packed(model, kind="int8"):
    return qr.quantize(model, {"quantization": "kvcache", "kv_cache_quant_type": kind})


def cache_of(output):
    return next(each for each in output.values() if isinstance(each, transformers.Cache))


def forward(model, ids, cache=None, **options):
    keyword = (
        "cache" if "cache" in inspect.signature(model.forward).parameters else "past_key_values"
    )
    output = model(ids, use_cache=True, **{keyword: cache}, **options)
    return output.logits, cache_of(output)


def stepwise(model, prompt=8):
    """Logits of the left-padded batch: the prompt at once, then token by token."""
    logits, cache = forward(model, IDS[:, :prompt], attention_mask=MASK[:, :prompt])
    steps = [logits[:, -1:]]
    for t in range(prompt, IDS.shape[1]):
        steps.append(forward(model, IDS[:, t : t + 1], cache, attention_mask=MASK[:, : t + 1])[0])
    return torch.cat(steps, 1), cache


def generate(model, ids=IDS, mask=MASK, **options):
    options = {"max_new_tokens": 8, "min_new_tokens": 8, "do_sample": False} | options
    return model.generate(ids, attention_mask=mask, return_dict_in_generate=True, **options)


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_architectures(architecture):
    model = tiny_model(architecture, **ARCHITECTURES[architecture])
    expected, floats = stepwise(model)
    found, cache = stepwise(packed(model))
    assert 0 < error(found, expected) < 0.015
    assert error(found, forward(model, IDS, attention_mask=MASK)[0][:, 7:]) < 1e-3
    for ours, theirs in zip(cache.layers, floats.layers, strict=True):
        if isinstance(theirs, transformers.DynamicLayer):
            assert isinstance(ours, PackedLayer)
            assert ours.get_mask_sizes(3) == theirs.get_mask_sizes(3)
            assert error(ours.keys[1], theirs.keys[1]) < 0.02


@pytest.mark.parametrize("kind", get_args(CacheType))
def test_generate_needs_no_arguments_and_never_unpacks_to_decode(kind, monkeypatch):
    model = packed(tiny_model(), kind)
    kernel, reads = type(forward(model, IDS)[1].layers[0].tokens.kernel), []
    read = kernel.read
    monkeypatch.setattr(kernel, "read", lambda *a: reads.append(a[1].length) or read(*a))
    output = generate(model, output_logits=True)
    assert reads == [14] * 4
    codes = cache_of(output).layers[1].tokens.keys.codes
    assert (codes.dtype, codes.shape[3]) == (torch.uint8, 16 if kind == "int4_zp" else 32)
    unpadded = forward(model, output.sequences[:1, 4:-1])[0][:, -8:]
    assert error(torch.stack(output.logits, 1)[:1], unpadded) < (0.2 if "4_" in kind else 0.05)


def test_rotating_outliers_are_balanced_at_every_position():
    model = tiny_model(attention_bias=True, max_position_embeddings=8192)
    attention = model.model.layers[0].self_attn
    # A slow pair of channels: keys are large in one and queries in the other, until they turn.
    attention.k_proj.bias[14::32], attention.q_proj.bias[30::32] = 4, 4
    expected = model(IDS).logits
    packed(model, "int4_zp")
    errors = [
        error(model(IDS, position_ids=torch.arange(14)[None] + start).logits, expected)
        for start in range(0, 8000, 1000)
    ]
    assert max(errors) < 1.3 * errors[0]


def test_only_the_cache_is_quantized():
    model = tiny_model()
    expected = model(IDS).logits
    qr.quantize(model, {"quantization": "mix_quant", "kv_cache_quant_type": "float8_e4m3fn"})
    assert not list(quantized_layers(model))
    assert torch.equal(model(IDS, use_cache=False).logits, expected)
    assert 0.005 < error(model(IDS).logits, expected) < 0.05


@pytest.mark.parametrize("architecture", ["llama", "mistral"])
def test_beam_scores_are_those_of_their_sequences(architecture):
    model = packed(tiny_model(architecture, **ARCHITECTURES[architecture]), "int4_zp")
    options = {"num_beams": 3, "num_return_sequences": 3, "length_penalty": 0.0}
    output = generate(model, IDS[1:], MASK[1:], output_scores=True, **options)
    steps = forward(model, output.sequences[:, :-1])[0][:, -8:].log_softmax(-1)
    scores = steps.gather(2, output.sequences[:, -8:, None]).sum((1, 2))
    assert error(output.sequences_scores, scores) < 1e-4


@pytest.mark.parametrize("architecture", ["llama", "mistral"])
def test_speculative_decoding_crops(architecture):
    model = packed(tiny_model(architecture, **ARCHITECTURES[architecture]))
    ids, mask = IDS[1:, :5].repeat(1, 3), torch.ones(1, 15)
    expected = generate(model, ids, mask).sequences
    assert torch.equal(generate(model, ids, mask, prompt_lookup_num_tokens=3).sequences, expected)


def test_cropping_and_copying_a_cache():
    model = packed(tiny_model(), "int4_zp")
    expected, cache = forward(model, IDS)
    twin = copy.deepcopy(cache)
    cache.crop(-5)
    assert error(forward(model, IDS[:, 9:], cache)[0], expected[:, 9:]) < 1e-4
    twin.crop(-1)
    twin.batch_repeat_interleave(2)
    twin.batch_select_indices(torch.tensor([3, 0]))
    assert error(forward(model, IDS[[1, 0], 13:], twin)[0], expected[[1, 0], 13:]) < 1e-4
    with pytest.raises(qr.QuantizationError, match=r"layers.0.self_attn: .* takes \[2, 2, 1, 32\]"):
        forward(model, IDS[:1, :1], twin)
    twin.reset()
    assert error(forward(model, IDS[:1], twin)[0], expected[:1]) < 1e-4


def test_a_window_forgets():
    model = packed(tiny_model("mistral", sliding_window=6))
    cache = forward(model, IDS.repeat(1, 20))[1]
    assert (cache.get_seq_length(), cache.layers[0].tokens.capacity) == (280, 16)
    with pytest.raises(qr.QuantizationError, match="activate_past_recording"):
        cache.crop(-2)


def test_a_users_own_cache_is_packed():
    model = tiny_model()
    expected, filled = model(IDS).logits[:, 9:], forward(model, IDS[:, :9])[1]
    empty = transformers.DynamicCache()
    forward(packed(model), IDS[:, :9], empty)
    for cache in (filled, empty):
        assert error(forward(model, IDS[:, 9:], cache)[0], expected) < 0.015
        assert all(isinstance(layer, PackedLayer) for layer in cache.layers)


def test_copies_of_a_model_are_independent():
    model = packed(tiny_model())
    expected = stepwise(model)[0]
    for twin in (copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        assert torch.equal(stepwise(twin)[0], expected)
        assert torch.equal(
            stepwise(packed(twin, "int4_zp"))[0], stepwise(packed(tiny_model(), "int4_zp"))[0]
        )
    assert torch.equal(stepwise(model)[0], expected)


def test_attaching_leaves_no_trace():
    model = tiny_model(attention_dropout=0.5).train()
    state = torch.get_rng_state()
    packed(packed(model))
    assert all(module.training for module in model.modules())
    assert torch.equal(torch.get_rng_state(), state)
    assert sum(len(module._forward_pre_hooks) for module in model.modules()) == 1


def test_gradients_pass_through_the_cache():
    def gradient(model):
        with torch.enable_grad():
            model(IDS, labels=IDS, use_cache=True).loss.backward()
        return model.model.layers[0].self_attn.k_proj.weight.grad

    assert 0 < error(gradient(packed(tiny_model())), gradient(tiny_model())) < 0.03


def test_other_ways_to_run():
    model = packed(tiny_model())
    expected = stepwise(model)[0]
    with torch.autocast("cpu", torch.bfloat16):
        assert error(stepwise(model)[0], expected) < 0.03
    assert error(stepwise(copy.deepcopy(model).bfloat16())[0], expected) < 0.03
    model.set_attn_implementation("eager")
    assert error(stepwise(model)[0], expected) < 1e-3


def test_caches_that_cannot_be_packed_are_refused():
    with pytest.raises(qr.QuantizationError, match="StaticCache cannot hold.*kv_cache=None"):
        generate(packed(tiny_model()), cache_implementation="static")


@pytest.mark.parametrize(
    ("architecture", "settings", "reason"),
    [
        ("mamba", {}, "no keys and values"),
        (
            "falcon_h1",
            {"mamba_d_ssm": 64, "mamba_n_heads": 4, "mamba_d_state": 8},
            "self_attn needs",
        ),
        ("llama", {"is_encoder_decoder": True}, "encoder-decoder"),
    ],
)
def test_architectures_that_cannot_be_packed_are_refused(architecture, settings, reason):
    with pytest.raises(qr.QuantizationError, match=f"{reason}.*kv_cache=None"):
        packed(tiny_model(architecture, **settings))


def test_a_refusal_changes_nothing():
    model = tiny_model("mamba")
    with pytest.raises(qr.QuantizationError):
        qr.quantize(model, {"quantization": "wint8", "kv_cache_quant_type": "int8"})
    assert not list(quantized_layers(model))
    assert not hasattr(model, "qregistry")


def test_weights_that_arrive_later(tmp_path):
    model, flag = tiny_model(), {"quantization": "kvcache", "kv_cache_quant_type": "int4_zp"}
    model.save_pretrained(tmp_path)
    empty = qr.load(tmp_path, flag, "torch", "cpu", dynamic_load_weight=True)
    qr.update_weights(empty, model.state_dict())
    assert torch.equal(stepwise(empty)[0], stepwise(qr.quantize(model, flag))[0])


@pytest.mark.slow
def test_compiling():
    floats, model = tiny_model(num_hidden_layers=1), packed(tiny_model(num_hidden_layers=1))
    whole = torch.compile(floats, backend="eager", fullgraph=True)  # other models are unaffected
    assert torch.equal(whole(IDS, use_cache=False).logits, floats(IDS, use_cache=False).logits)
    expected, cache = forward(model, IDS)
    cache.crop(-1)
    model.compile(backend="eager")
    assert error(forward(model, IDS[:, -1:], cache)[0], expected[:, -1:]) < 1e-4


def test_a_plain_module_warns(framework):
    with pytest.warns(qr.QuantizationWarning, match="stays float"):
        packed(framework.tree({"proj": framework.linear(np.eye(4))}))


def test_a_model_inside_a_plain_module():
    wrapper = packed(torch.nn.Sequential(tiny_model()))
    assert isinstance(cache_of(wrapper(IDS)).layers[0], PackedLayer)


@pytest.mark.gpu
@pytest.mark.parametrize("kind", get_args(CacheType))
def test_decoding_on_a_gpu(kind):
    model = packed(tiny_model().cuda(), kind)
    output = generate(model, IDS.cuda(), MASK.cuda(), output_logits=True)
    assert cache_of(output).layers[0].tokens.kernel.attends
    expected = forward(model, output.sequences[1:, :-1])[0][:, -8:]
    assert error(torch.stack(output.logits, 1)[1:], expected) < 0.02


@pytest.mark.hub
@pytest.mark.slow
def test_divergence_on_a_real_model():
    text = external("text/wikitext2-test.txt").read_text()[:2000]
    ids = transformers.AutoTokenizer.from_pretrained(SMOLLM)(text, return_tensors="pt").input_ids
    model = qr.load(SMOLLM, backend="torch", device="cpu", dtype="float32")
    expected = model(ids[:, :128]).logits.log_softmax(-1)
    for kind, limit in {"float8_e4m3fn": 0.01, "int4_zp": 0.04}.items():
        packed(model, kind)
        for start in (0, 7000):  # only differences of positions matter to the float model
            positions = torch.arange(128)[None] + start
            found = model(ids[:, :128], position_ids=positions).logits.log_softmax(-1)
            assert 0 < (expected.exp() * (expected - found)).sum(-1).mean() < limit
