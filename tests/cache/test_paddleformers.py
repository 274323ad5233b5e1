"""The packed cache inside paddleformers models."""

import copy

import numpy as np
import pytest

import qregistry as qr
from qregistry.cache.layer import PackedLayer
from support import DATA, error

formers = pytest.importorskip("paddleformers.transformers")
paddle = pytest.importorskip("paddle")

IDS = np.random.default_rng(0).integers(3, 160, (2, 12))
MASK = (np.arange(12) >= np.array([[4], [0]])).astype(np.int64)
SIZES = {
    "hidden_size": 128,
    "intermediate_size": 64,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 32,
    "vocab_size": 160,
    "fuse_rms_norm": False,
}


@pytest.fixture(autouse=True)
def _no_gradients():
    with paddle.no_grad():
        yield


def build(name="Llama", **settings):
    paddle.seed(0)
    config = getattr(formers, f"{name}Config")(**SIZES | settings)
    model = getattr(formers, f"{name}ForCausalLM")(config)
    model.eval()
    return model


def packed(model, kind="int8"):
    return qr.quantize(model, {"quantization": "kvcache", "kv_cache_quant_type": kind})


def forward(model, ids, cache=None, mask=None):
    positions = (
        np.zeros_like(ids) + np.arange(ids.shape[1]) + (cache.get_seq_length() if cache else 0)
    )
    output = model(
        position_ids=paddle.to_tensor(positions),
        input_ids=paddle.to_tensor(ids),
        attention_mask=mask if mask is None else paddle.to_tensor(mask),
        past_key_values=cache,
        use_cache=True,
        return_dict=True,
    )
    return output.logits.numpy(), output.past_key_values


def stepwise(model):
    logits, cache = forward(model, IDS[:, :7], mask=MASK[:, :7])
    steps = [forward(model, IDS[:, t : t + 1], cache, MASK[:, : t + 1])[0] for t in range(7, 12)]
    return np.concatenate([logits[:, -1:], *steps], axis=1), cache


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("Llama", {}),
        ("Llama", {"_attn_implementation": "sdpa"}),
        ("Ernie4_5", {}),
        ("Phi3", {"pad_token_id": 0, "sliding_window": 6}),
    ],
)
def test_architectures(name, settings):
    model = build(name, **settings)
    expected = stepwise(model)[0]
    found, cache = stepwise(packed(model))
    assert 0 < error(found, expected) < 0.015
    assert all(isinstance(layer, PackedLayer) for layer in cache.layers)
    assert np.array_equal(stepwise(copy.deepcopy(model))[0], found)


def test_generate_never_unpacks_to_decode(monkeypatch):
    model = packed(build(), "int4_zp")
    kernel, reads = type(forward(model, IDS)[1].layers[0].tokens.kernel), []
    read = kernel.read
    monkeypatch.setattr(kernel, "read", lambda *a: reads.append(a[1].length) or read(*a))
    options = {"max_new_tokens": 6, "decode_strategy": "greedy_search"}
    new = model.generate(input_ids=paddle.to_tensor(IDS), **options)[0].numpy()
    assert reads == [12] * 4
    logits = forward(model, np.concatenate([IDS, new[:, :-1]], axis=1))[0]
    assert np.array_equal(logits[:, -6:].argmax(-1), new)


def test_beam_search():
    def search(model):
        options = {"max_new_tokens": 5, "decode_strategy": "beam_search", "num_beams": 3}
        return [each.numpy() for each in model.generate(input_ids=paddle.to_tensor(IDS), **options)]

    (ids, scores), (expected_ids, expected) = search(packed(build(), "int8_zp")), search(build())
    assert np.array_equal(ids, expected_ids)
    assert 0 < error(scores, expected) < 0.015


def test_cropping_and_reordering():
    model = packed(build(), "int4_zp")
    expected, cache = forward(model, IDS)
    cache.crop(11)
    cache.reorder_cache(paddle.to_tensor([1, 1, 0]))
    assert error(forward(model, IDS[[1, 1, 0], 11:], cache)[0], expected[[1, 1, 0], 11:]) < 1e-4
    cache.crop(0)
    assert cache.get_seq_length() == 0


def test_gradients_pass_through_the_cache():
    def gradient(model):
        with paddle.enable_grad():
            model(input_ids=paddle.to_tensor(IDS), use_cache=True)[0].square().sum().backward()
        return model.model.layers[0].self_attn.k_proj.weight.grad

    assert 0 < error(gradient(packed(build())), gradient(build())) < 0.03


def test_static_scales():
    folder = DATA / "checkpoints" / "ct-fp8-static-kv"
    ours, floats = (
        forward(qr.load(folder, backend="paddle", kv_cache=kind), IDS % 50)[1].layers[0]
        for kind in ("auto", None)
    )
    assert ours.tokens.keys.fields is None
    assert 0.01 < error(ours.keys, floats.keys) < 0.06


@pytest.mark.gpu
def test_decoding_on_a_gpu(paddle_gpu):
    expected = stepwise(build(num_hidden_layers=1))[0]
    found, cache = stepwise(packed(build(num_hidden_layers=1)))
    assert cache.layers[0].tokens.kernel.attends
    assert 0 < error(found, expected) < 0.02
