"""Each family's step, against transformers' own logits and `generate`."""

import numpy as np
import pytest

import qregistry as qr
from generating import FAMILIES, lively, ours, theirs
from qregistry.base import performance
from qregistry.kernels.decoding import step
from qregistry.kernels.decoding.cpu import packed
from stepping import stepped, words
from support import TINY_SIZES, error

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")

from qregistry_torch.transformers.decoding.library import STEP  # noqa: E402

# A prompt, single tokens, a prompt after them that spans several tiles, and more single tokens.
ENDS = [9, 10, 11, 290, 291, 292, 294]


def own_logits(model, text, ends):
    with torch.no_grad():
        return model(torch.tensor([text]), use_cache=True).logits[0, np.array(ends) - 1]


@pytest.mark.parametrize("name", FAMILIES)
def test_logits_and_tokens_are_those_of_transformers(fast, monkeypatch, name):
    monkeypatch.setattr(step, "ROOM", 2)  # so that caches grow, and windows drop tokens
    kind, settings = FAMILIES[name]
    model, text = qr.quantize(lively(kind, **settings), "wint8"), words(ENDS[-1])
    assert error(stepped(model, STEP, text, ENDS), own_logits(model, text, ENDS)) < 1e-4
    assert ours(model, 20) == theirs(model, 20) and fast


@pytest.mark.parametrize("name", ["llama", "gemma3"])
@pytest.mark.parametrize("table", ["wint8", "wint4"])
def test_a_tied_table_that_is_quantized_once(fast, name, table):
    kind, settings = FAMILIES[name]
    model = lively(kind, **settings, tie_word_embeddings=True)
    qr.quantize(model, {"quantization": "wint8", "rules": {"lm_head": table}}, activations="a16")
    text = words(ENDS[-1])
    assert model.lm_head.codes is model.model.embed_tokens.codes
    assert error(stepped(model, STEP, text, ENDS), own_logits(model, text, ENDS)) < 1e-4
    assert ours(model) == theirs(model) and fast


@pytest.mark.parametrize("name", ["gemma3", "ernie4_5_moe"])
def test_bfloat16_logits_are_as_near_to_float32_as_the_models_own(name):
    kind, settings = FAMILIES[name]
    model = qr.quantize(lively(kind, **settings).bfloat16().float(), "wint8")
    text, ends = words(60), range(20, 61)
    exact = own_logits(model, text, ends)
    own = own_logits(model.bfloat16(), text, ends).float()
    found = torch.tensor(stepped(model, STEP, text, ends))
    # The median leaves out tokens whose experts are nearly tied.
    assert (found - exact).norm(dim=1).median() < 1.1 * (own - exact).norm(dim=1).median()


@pytest.mark.parametrize(
    ("name", "cache"),
    [
        ("qwen3", "int8"),
        ("gemma3", "float8_e4m3fn"),
        ("phi3", "int4_zp"),
    ],
)
def test_a_quantized_cache_gives_the_logits_of_the_models_own(fast, monkeypatch, name, cache):
    monkeypatch.setattr(step, "ROOM", 2)
    kind, settings = FAMILIES[name]
    model, text = lively(kind, **settings), words(ENDS[-1])
    unquantized = own_logits(model, text, ENDS)
    expected = own_logits(qr.quantize(model, {"kv_cache_quant_type": cache}), text, ENDS)
    # A few values round the other way, which is much less than all the rounding.
    assert error(stepped(model, STEP, text, ENDS), expected) < 0.2 * error(unquantized, expected)
    assert ours(model) == theirs(model) and fast


def test_a_fault_in_attention_over_a_quantized_cache_fails_the_check(fast, monkeypatch):
    monkeypatch.setattr(packed, "restore", packed.meet)
    model = qr.quantize(lively(), {"kv_cache_quant_type": "int8"})
    with pytest.warns(qr.QuantizationWarning, match="keys in block 1 differ"):
        assert ours(model) == theirs(model) and not fast


@pytest.mark.parametrize("length", [5, 12, 13])
def test_phi3_reads_its_text_anew_beyond_the_original_context(fast, length):
    factors = {"short_factor": [1.0] * 16, "long_factor": [4.0] * 16}
    rope = {"rope_type": "longrope", "rope_theta": 1e4, **factors}
    model = lively("phi3", rope_parameters=rope, original_max_position_embeddings=12)
    expected = theirs(model, 16, words(length), use_cache=False)  # with one, 5.17 loses the text
    assert ours(model, 16, words(length)) == expected and fast


def test_gemma3_with_its_vision_tower_gets_the_step_for_text(fast):
    vision = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1}
    vision |= {"num_attention_heads": 1, "image_size": 8, "patch_size": 4}
    text = TINY_SIZES | FAMILIES["gemma3"][1] | {"initializer_range": 0.1}
    config = transformers.Gemma3Config(
        text_config=text, vision_config=vision, mm_tokens_per_image=4
    )
    torch.manual_seed(0)
    model = transformers.Gemma3ForConditionalGeneration(config).eval()
    assert ours(model) == theirs(model) and fast


def clamped(model):
    class ClampedMLP(type(model.model.layers[1].mlp)):
        def forward(self, x):
            return super().forward(x).clamp(-1e3, 1e3)

    model.model.layers[1].mlp.__class__ = ClampedMLP
    return model


def remote(model):
    class LlamaForCausalLM(type(model)):
        def forward(self, input_ids=None, attention_mask=None, **options):
            return super().forward(input_ids, attention_mask, **options)

    model.__class__ = LlamaForCausalLM
    return model


@pytest.mark.parametrize(
    ("make", "reason"),
    [
        (lambda: clamped(lively()), "ClampedMLP does not compute as"),
        (lambda: remote(lively()), "not that of an architecture"),
        (lambda: lively("ministral3"), "not that of an architecture"),  # scales far positions
        (lambda: lively("gemma3_text", final_logit_softcapping=1e3), "final_logit_softcapping"),
        (lambda: lively("llama", sliding_window=14), "may outgrow its sliding_window"),
        (lambda: lively(FAMILIES["qwen3_moe"][0], **FAMILIES["qwen3_moe"][1]), "not quantized"),
        (lambda: lively("phi3", resid_pdrop=0.1).train(), "with dropout"),
    ],
)
def test_what_a_short_check_would_miss_is_refused_with_its_reason(fast, make, reason):
    performance.warn_once.cache_clear()
    with pytest.warns(performance.PerformanceWarning, match=reason):
        assert len(ours(make())) == 12 and not fast


def test_a_subclass_that_computes_nothing_else_keeps_the_step(fast):
    model = lively()
    model.__class__ = type("Renamed", (type(model),), {})
    assert ours(model) == theirs(model) and fast
