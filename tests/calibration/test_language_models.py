"""Calibration from text and from the model itself, stacked experts, and the KV cache."""

import copy
import json

import numpy as np
import pytest

import qregistry as qr
from qregistry.calibration import Calibration
from qregistry.calibration.data import batches_for
from qregistry.calibration.harness import Harness
from qregistry.loading.state import quantized_layers
from support import child, error, tiny_model

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")

SMALL = {"tokens": 256, "length": 16}
MOE = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 64}


@pytest.fixture(autouse=True)
def no_gradients():
    with torch.no_grad():
        yield


@pytest.fixture
def ids():
    return torch.randint(3, 160, (8, 32), generator=torch.Generator().manual_seed(0))


def uneven(model):
    """Gives every layer's inputs loud channels, as trained models have."""
    for name, tensor in model.named_parameters():
        if "embed" not in name and "wte" not in name and "head" not in name and tensor.dim() < 3:
            rows = tensor.T if "transformer.h" in name and tensor.dim() == 2 else tensor
            rows[::16] = rows[::16] * 6 if tensor.dim() == 2 else 6.0
    return model


def median_error(logits, expected):
    """Over tokens: in a random model, one whose attention flips outweighs all the others."""
    pairs = zip(logits.flatten(0, 1), expected.flatten(0, 1), strict=True)
    return np.median([error(found, wanted) for found, wanted in pairs])


def texts(model, **options):
    batches = batches_for(Harness(model), Calibration(**options), 0, False)
    return torch.cat([batch["input_ids"] for batch in batches])


@pytest.mark.parametrize(
    ("kind", "dtype", "unfolded"),
    [
        ("llama", "float32", ()),
        ("llama", "bfloat16", ()),
        ("llama", "float16", ()),
        ("qwen2", "float32", ()),  # biases
        ("phi3", "float32", ()),  # fused projections
        ("gpt2", "float32", ("mlp.c_proj",)),  # after GELU
        ("gemma2", "float32", ("q_proj", "k_proj", "v_proj", "gate_proj", "up_proj")),  # 1 + weight
        ("olmo2", "float32", ("q_proj", "k_proj", "v_proj", "gate_proj", "up_proj")),  # post-norm
    ],
)
def test_scaling_folds_wherever_the_architecture_allows(kind, dtype, unfolded, ids):
    model = uneven(tiny_model(kind)).to(getattr(torch, dtype))
    expected, plain = model(ids).logits, qr.quantize(copy.deepcopy(model), "w8a8", None, "native")
    qr.quantize(model, "w8a8", {"data": ids, "scaling": "all", "rounding": "nearest"}, "native")
    for name, layer in quantized_layers(model):
        assert layer.quant_method.scheme.column_scale == name.endswith(unfolded), name
    scaled, unscaled = (median_error(each(ids).logits, expected) for each in (model, plain))
    assert scaled < 0.9 * unscaled


def test_a_head_that_is_tied_is_never_scaled_in_place(ids):
    model = uneven(tiny_model(tie_word_embeddings=True))
    embedding = model.model.embed_tokens.weight.detach().clone()
    spec = {"quantization": "wint8", "rules": {"lm_head": "wint8"}}
    expected, plain = model(ids).logits, qr.quantize(copy.deepcopy(model), spec)
    qr.quantize(model, spec, ids)
    assert error(model(ids).logits, expected) < error(plain(ids).logits, expected)
    assert model.model.embed_tokens.codes is model.lm_head.codes
    assert error(model.model.embed_tokens(ids), embedding[ids]) < 0.03


def test_self_samples_the_models_own_distribution():
    model = tiny_model(initializer_range=0.2)
    drawn = texts(model, tokens=2048, length=16)
    assert drawn.shape == (128, 16) and torch.equal(drawn, texts(model, tokens=2048, length=16))
    assert not torch.equal(drawn, texts(model, tokens=2048, length=16, seed=1))
    predictions = model(drawn).logits[:, 1:-1].log_softmax(-1)
    surprise = -predictions.gather(-1, drawn[:, 2:, None]).mean()
    entropy = -(predictions.exp() * predictions).sum(-1).mean()
    assert abs(surprise / entropy - 1) < 0.05 and entropy < 0.8 * np.log(160)


def test_text_becomes_windows_from_all_of_it(language_model, tmp_path):
    model, path = qr.load(language_model), tmp_path / "long.txt"
    path.write_text(" ".join(f"w{number // 100}" for number in range(16000)))
    windows = texts(model, data=path, tokens=64, length=8)
    assert windows.shape == (8, 8) and windows.min() == 0 and windows.max() > 135
    assert texts(model, data=["w5 w6", "w7"], tokens=3).tolist() == [[5, 6, 7]]


def test_a_list_of_files_is_read(language_model, tmp_path, monkeypatch):
    model, numbers = qr.load(language_model), list(range(3, 131))
    words = " ".join(f"w{number}" for number in numbers)
    (tmp_path / "my notes").write_text(words)
    (tmp_path / "b.txt").write_text(words.replace(" ", "\r\n"), "utf-8-sig")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", str(tmp_path))
    for data in (
        ["my notes", "b.txt"],
        ("~/my notes", "~/b.txt"),
        tmp_path.iterdir(),
        [words, tmp_path / "b.txt"],
    ):
        assert texts(model, data=data).tolist() == [numbers * 2]
    assert texts(model, data="~/b.txt", tokens=128).tolist() == [numbers]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "is empty"),
        (b"\xef\xbb\xbf \r\n", "is empty"),
        (b"w5", "has 1 of the 256 tokens"),
        (b"w5 " * 999, "only repeats 1 token"),
        (b"\xff\xfe", "not UTF-8"),
        ("w5 w6".encode("utf-16-le"), "not UTF-8"),
        (None, "No such file"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_text_that_cannot_calibrate_is_refused(content, message, language_model, tmp_path):
    model, path = qr.load(language_model), tmp_path / "text.txt"
    if content is not None:
        path.write_bytes(content)
    for data in (path, [str(path)]):
        with pytest.raises(qr.QuantizationError, match=message):
            qr.quantize(model, "wint4", data)
    assert not any(quantized_layers(model))


def test_an_encoder_and_decoder_take_text_but_write_none(language_model):
    sizes = {"d_model": 64, "d_ff": 64, "d_kv": 16, "num_heads": 4, "num_layers": 2}
    model = transformers.T5ForConditionalGeneration(transformers.T5Config(vocab_size=160, **sizes))
    with pytest.raises(qr.QuantizationError, match="only a causal language model"):
        qr.quantize(model, "wint4", "self")
    tokenizer, stages = transformers.AutoTokenizer.from_pretrained(language_model), []
    options = {"data": language_model / "test.txt", "tokenizer": tokenizer, **SMALL}
    qr.quantize(model, "nvfp4", options | {"progress": lambda *step: stages.append(step)})
    assert stages == [("calibrating", done, 4) for done in (1, 2, 3, 4)]
    assert all(layer.quant_method.scheme.input.static for _, layer in quantized_layers(model))


@pytest.mark.parametrize(
    ("spec", "format"),
    [
        ("wint4", "awq"),
        ("wint4", "gptq"),
        ("w8a8", "compressed-tensors"),
        ("nvfp4", "modelopt"),
        ("tensor_wise_fp8", "modelopt"),
    ],
)
def test_a_calibrated_model_fits_the_engines_formats(spec, format, language_model, ids, tmp_path):
    model = uneven(qr.load(language_model))
    qr.save(qr.quantize(model, spec, SMALL, "native"), tmp_path / "out", format)
    block = json.loads((tmp_path / "out" / "config.json").read_text())["quantization_config"]
    assert block["quant_method"] == format
    again = qr.load(tmp_path / "out", dtype="float32", activations="native")
    assert error(again(ids).logits, model(ids).logits) < 1e-3


@pytest.mark.parametrize("scaling", ["fold", "all"])
def test_stacked_experts_are_calibrated_each_on_its_own_tokens(scaling, ids):
    model = uneven(tiny_model("qwen3_moe", num_hidden_layers=1, **MOE))
    moe, calls = model.model.layers[0].mlp, []
    moe.gate.register_forward_hook(lambda _, x, out: (*out[:2], out[2] % 3))  # none for expert 3
    moe.experts.register_forward_pre_hook(lambda _, args: calls.append(args))
    model(ids)
    (x, chosen, _), up, down = calls[0], moe.experts.gate_up_proj, moe.experts.down_proj
    spec = {"quantization": "nvfp4", "skip": "self_attn"}
    plain = qr.quantize(copy.deepcopy(model), spec).model.layers[0].mlp.experts
    qr.quantize(model, spec, {"data": ids, "scaling": scaling})
    peaks = {"gate_up_proj": [], "down_proj": []}
    for expert in range(3):
        own = x[(chosen == expert).any(1)]
        gate, lifted = (own @ up[expert].T).chunk(2, dim=-1)
        hidden = torch.nn.functional.silu(gate) * lifted
        for leaf, inputs, weight in [("gate_up_proj", own, up), ("down_proj", hidden, down)]:
            owners, expected = torch.full([len(inputs)], expert), inputs @ weight[expert].T
            tuned, rounded = (getattr(e, leaf)(inputs, owners) for e in (moe.experts, plain))
            assert error(tuned, expected) < 0.95 * error(rounded, expected)
            peaks[leaf].append(inputs.abs().max().item())
    for leaf, found in peaks.items():
        stack = getattr(moe.experts, leaf)
        assert torch.equal(stack.dequantize()[3], getattr(plain, leaf).dequantize()[3])
        scales = {stack.quant_method.weight(stack, e).input_scale[0] for e in range(4)}
        assert len(scales) == 1
        assert scaling == "all" or scales.pop() == pytest.approx(max(found) / 2688, rel=1e-4)


@pytest.mark.parametrize(
    ("kind", "axes", "top"),
    [("float8_e4m3fn", (0, 1, 2, 3), 448), ("int8", (0, 2, 3), 127), ("int4_zp", (0, 2), None)],
)
def test_cache_scales_cover_what_the_cache_holds(kind, axes, top, ids):
    model = uneven(tiny_model())
    spec = {"quantization": "wint8", "kv_cache_quant_type": kind}
    scales = qr.quantize(copy.deepcopy(model), spec, ids).qregistry.cache_scales
    cache = transformers.DynamicCache()
    folded = qr.quantize(model, "wint8", ids)  # values are cached with their factors folded in
    keyword = "cache" if "cache" in Harness(model).parameters else "past_key_values"
    folded(ids, use_cache=True, **{keyword: cache})
    assert list(scales) == ["model.layers.0.self_attn", "model.layers.1.self_attn"]
    for own, layer in zip(scales.values(), cache.layers, strict=True):
        for side, states in (("k", layer.keys.numpy()), ("v", layer.values.numpy())):
            low, high = states.min(axes).ravel().clip(None, 0), states.max(axes).ravel().clip(0)
            step, zero = getattr(own, f"{side}_scale"), getattr(own, f"{side}_zero_point")
            expected = np.maximum(-low, high) / top if top else (high - low) / 15
            assert error(step, expected) < 0.02  # this cache was filled by int8 weights
            assert zero is None if top else np.abs(zero + 8 + low / step).max() < 1


def test_key_scales_hold_at_positions_beyond_the_calibration_length():
    model = tiny_model(max_position_embeddings=4096)
    keys = child(model, "model.layers.0.self_attn.k_proj").weight.view(2, 2, 16, -1)
    keys[:, 1] = 0  # channels that only the rotation fills
    spec = {"kv_cache_quant_type": "int4_zp"}
    scales = qr.quantize(model, spec, SMALL | {"tokens": 1024}).qregistry.cache_scales
    steps = scales["model.layers.0.self_attn"].k_scale.reshape(2, 2, 16)
    assert (steps[:, 1] > 0.2 * steps[:, 0]).all()
