"""Element types that are tables, by way of a plugin that brings its own."""

import json

import numpy as np
import pytest

import qregistry as qr
from qregistry.config.base import METHODS
from qregistry.layout import Layout
from qregistry.numerics.quantizers import quantize_weight
from support import MOE_MODELS, child, error, run_python, tiny_model, to_numpy

# Out of order, lopsided, far from 1, and without a zero.
LEVELS = (-3, 90, 4, -120, 11, -10, 19, -18, 29, -28, 42, -41, 60, -58, 113, -83)
SCHEME = qr.Scheme(qr.Grid("lopsided", (1, 32), "model", table=LEVELS))


class LopsidedConfig(qr.QuantConfig):
    """The whole plugin."""

    def scheme(self, layer):
        return SCHEME


@pytest.fixture
def plugin():
    qr.register("lopsided")(LopsidedConfig)
    yield "lopsided"
    METHODS.remove("lopsided")


def test_values_go_to_the_nearest_level(rng):
    number, values = SCHEME.weight.number, rng.uniform(-150, 150, 4000).astype(np.float32)
    nearest = abs(values[:, None] - np.array(LEVELS)).argmin(axis=1)
    np.testing.assert_array_equal(number.encode(number.round(values)), nearest)
    np.testing.assert_array_equal(number.decode(nearest), np.array(LEVELS)[nearest])


def test_torch_rounds_as_numpy_does_and_searching_helps(rng):
    torch = pytest.importorskip("torch")
    weight = rng.standard_normal((16, 128), np.float32)
    plain = qr.Scheme(SCHEME.weight, algorithm="rtn")
    ours = quantize_weight(weight, plain)
    np.testing.assert_array_equal(quantize_weight(torch.tensor(weight), plain).codes, ours.codes)
    searched = quantize_weight(weight, SCHEME, np.ones(weight.shape[1], np.float32))
    assert error(searched.values(), weight) < error(ours.values(), weight) < 0.11


@pytest.mark.filterwarnings("error", "ignore:No ccache found")  # as Paddle is imported
def test_methods_conform(plugin):
    for method in (plugin, "nf4", "mxfp8"):
        qr.testing.check_method(method, max_error=0.11)


@pytest.mark.filterwarnings("error")
def test_an_embedding_and_a_weight_of_zeros(plugin, rng):
    torch = pytest.importorskip("torch")
    model = torch.nn.ModuleDict({"embed_tokens": torch.nn.Embedding(70, 64)})
    weight = to_numpy(model.embed_tokens.weight.detach())
    qr.quantize(model, {"rules": {"embed_tokens": plugin}})
    found = model.embed_tokens(torch.arange(70))
    assert error(found, quantize_weight(weight, SCHEME).values()) < 1e-6
    assert not qr.QuantizedWeight.zero(SCHEME.for_dtype("float32"), (4, 64)).values().any()


def test_a_plugins_table_is_streamed_explained_saved_and_read_without_it(plugin, tmp_path, cli):
    torch = pytest.importorskip("torch")
    source, saved = tmp_path / "float", tmp_path / "saved"
    tiny_model("qwen3_moe", num_hidden_layers=1, **MOE_MODELS["qwen3_moe"]).save_pretrained(source)
    model = qr.load(source, plugin, device="cpu")
    layouts = [m.quant_method.layout for m in model.modules() if hasattr(m, "quant_method")]
    assert {layout.scheme.weight.table for layout in layouts} == {LEVELS}
    assert {layout.experts for layout in layouts} == {0, 4}
    explained = json.loads(cli("explain", source, "-q", plugin, "--json")[1])
    assert explained["totals"]["quantized_bytes"] == sum(layout.nbytes for layout in layouts)

    with pytest.warns(qr.QuantizationWarning, match="saved in the format qregistry"):
        qr.save(model, saved)
    as_float = "--format", "float", "--dtype", "float32"
    assert cli("convert", saved, *as_float, "-o", tmp_path / "plain")[0] == 0
    ids = torch.arange(8)[None]
    with torch.no_grad():
        logits = model(ids).logits
        assert torch.equal(qr.load(saved, device="cpu")(ids).logits, logits)
        assert error(logits, qr.load(tmp_path / "plain", device="cpu")(ids).logits) < 1e-5

    module, out = "model.layers.0.self_attn.q_proj", tmp_path / "weight.npy"
    read = f"qregistry.read_weight({str(saved)!r}, {module!r})"
    run_python("-c", f"import numpy, qregistry; numpy.save({str(out)!r}, {read})")
    assert error(np.load(out), child(model, module).dequantize()) == 0


def test_a_scheme_without_a_table_is_stored_as_before():
    assert "table" not in qr.Scheme(qr.Grid("int4")).to_dict()["weight"]


def test_a_state_dict_shows_which_table_it_holds():
    schemes = SCHEME, SCHEME.with_weight(table=LEVELS[::-1])
    assert len({Layout.plan(scheme, (64, 64)).tag for scheme in schemes}) == 2


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: qr.Grid("mine", table=LEVELS[1:]), "16 finite values"),
        (lambda: qr.Grid("mine", table=(np.nan, *LEVELS[1:])), "16 finite values"),
        (lambda: qr.Grid("mine", table=(0,) * 16), "not all the same"),
        (lambda: qr.Grid("int4", table=LEVELS), "a word of its own"),
        (lambda: qr.Grid("nf4", zero_point=True), "no zero point"),
        (lambda: qr.Scheme(qr.Grid("int4"), qr.Grid("nf4")), "only weights"),
    ],
)
def test_bad_tables_are_refused(make, message):
    with pytest.raises(qr.QuantizationError, match=message):
        make()
