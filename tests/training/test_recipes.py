import pytest

import qregistry as qr
from qregistry import training
from qregistry.config.blocks import presets
from qregistry.training import MMParams, QLinearParams, Quantizer, QuantizeRecipe, read_recipe

TABLE = [  # name, number, the transform, the weight's tile
    ("nvfp4_ref", 6010, False, (1, 16)),
    ("nvfp4_ref_rht_only", 960109, True, (1, 16)),
    ("nvfp4_ref_2d_quantization_only", 9002, False, (16, 16)),
    ("nvfp4_ref_rht_and_2d_quantization", 9003, True, (16, 16)),
]


@pytest.mark.parametrize(("name", "number", "rht", "tile"), TABLE)
def test_every_way_to_name_a_recipe(name, number, rht, tile, monkeypatch):
    x, w = Quantizer(with_rht=rht), Quantizer(quant_tile_shape=tile)
    expected = QLinearParams(x_quantizer=x, w_quantizer=w, g_quantizer=x)
    member = QuantizeRecipe[name.upper()]
    monkeypatch.setenv("QAT_PARAMS", str(number))
    assert training.get_qlinear_params_from_predefined(member) == expected
    assert training.get_qlinear_params_from_qat_params(number) == expected
    assert training.set_qlinear_params(None, 3, "fc1") == expected
    for spelling in (member, name, name.upper(), number, str(number), presets("recipes")[name]):
        assert read_recipe(spelling) == expected
    assert read_recipe({"qat_params": number}) == read_recipe(f'{{"recipe": {number}}}') == expected
    assert training.get_experimental_quantizers(True, expected) == (x, w, None, None, None, x)
    assert read_recipe(name).x_quantizer is not read_recipe(name).x_quantizer


def test_defaults_and_shipped_recipes():
    assert training.get_qlinear_params_from_predefined(QuantizeRecipe.NON_QUANTIZE) is None
    assert len(QuantizeRecipe) == 5
    assert QLinearParams().quantizers == (None,) * 3 and QLinearParams().mm_wgrad is None
    assert MMParams().model_dump() == {"out_dtype": None, "use_split_accumulator": True}
    assert [name for name in presets("recipes") if read_recipe(name) is None] == ["non_quantize"]
    assert str(read_recipe("nvfp4")) == (
        "x NVFP4 1x16 RHT, w NVFP4 16x16, g NVFP4 1x16 RHT stochastic"
    )


def test_the_environment(monkeypatch):
    monkeypatch.delenv("QAT_PARAMS", raising=False)
    assert training.set_qlinear_params() is None
    monkeypatch.setenv("QAT_PARAMS", "0")
    assert training.set_qlinear_params() is None
    own = read_recipe("mxfp4")
    for text in ("", "nvfp4_ref", "1.5", "-3", "7"):
        monkeypatch.setenv("QAT_PARAMS", text)
        with pytest.raises(qr.QuantizationError, match="^QAT_PARAMS"):
            training.set_qlinear_params()
        assert training.set_qlinear_params(own) is own


def test_overrides_from_a_file(tmp_path):
    path = tmp_path / "mine.yaml"
    path.write_text(
        "recipe: 9003\nlayers: {0: 6010, -1: skip}\n"
        "rules:\n  down_proj: mxfp4\n  o_proj: {recipe: 6010, g_quantizer: null}\n"
    )
    params = read_recipe(str(path))
    assert training.set_qlinear_params(params, 1, "up_proj", 4) is params
    assert training.set_qlinear_params(params, 0, "up_proj", 4) == read_recipe(6010)
    assert training.set_qlinear_params(params, 3, "up_proj", 4) is None
    assert training.set_qlinear_params(params, 3, "mlp.down_proj", 4) == read_recipe("mxfp4")
    assert params.for_layer(None, "o_proj").quantizers == (Quantizer(), Quantizer(), None)
    with pytest.raises(qr.QuantizationError, match="layer_count"):
        training.set_qlinear_params(params, 3)


RHT = {"with_rht": True}


@pytest.mark.parametrize(
    ("recipe", "message"),
    [
        ("nvfp4_reff", "Did you mean 'nvfp4_ref'"),
        (0, "unknown recipe number 0.*6010"),
        (True, "a name, a number or a mapping"),
        ("missing.yaml", "missing.yaml: cannot be read"),
        ({"x_quantizer": RHT, "g_quantizer": {}}, "disagree on the Hadamard"),
        ({"g_quantizer": RHT}, "disagree on the Hadamard"),
        ({"x_quantizer": RHT, "g_quantizer": RHT | {"with_random_sign_mask": False}}, "disagree"),
        ({"w_quantizer": RHT}, "w_quantizer takes no with_rht"),
        ({"x_quantizer": {"stochastic_rounding": True}}, "only g_quantizer"),
        ({"x_quantizer": {"columnwise": False}}, "both copies"),
        ({"x_quantizer": {"quant_tile_shape": [1, 32]}}, "x_quantizer.*pow_2_scales"),
        ({"x_quantizer": {"dtype": "e4m3"}}, "x_quantizer.*e2m1"),
        ({"x_quantizer": {"with_rth": True}}, "Did you mean 'with_rht'"),
        ({"w_quantiser": {}}, "Did you mean 'w_quantizer'"),
        ({"mm_fprop": {"out_dtype": "int8"}}, "mm_fprop.*bfloat16"),
        ({"rules": {"re:(": "skip"}}, "bad regular expression"),
        ({"rules": {"fc": "other.yaml"}}, "'fc': unknown training recipe"),
        ({"layers": {"last": "skip"}}, "layers.last"),
    ],
)
def test_bad_recipes_are_refused(recipe, message):
    with pytest.raises(qr.QuantizationError, match=message):
        read_recipe(recipe)


def test_bad_arguments_are_refused():
    with pytest.raises(qr.QuantizationError, match="a QuantizeRecipe is expected"):
        training.get_qlinear_params_from_predefined("nvfp4_ref")
    with pytest.raises(qr.QuantizationError, match="fp8=True"):
        training.get_experimental_quantizers(False, read_recipe(6010))
    with pytest.raises(qr.QuantizationError, match="quant_tile_shape"):
        Quantizer(quant_tile_shape=(8, 8))
