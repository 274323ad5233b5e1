"""Codes of 2, 3, 5 and 6 bits take that many bits, in memory and on disk."""

import numpy as np
import pytest

import qregistry as qr
from qregistry.formats.codecs import signed_words
from qregistry.layout import Layout
from qregistry.numerics.weight import QuantizedWeight
from support import DATA, child, error, read_tensors, tiny_model, to_numpy, write_checkpoint
from written import block_of, tensors_of

WIDTHS = [2, 3, 5, 6]
DOWN = "model.layers.0.mlp.down_proj"


def method(bits):
    return (
        {"quantization": "weight_only", "algo": "weight_only_int2"} if bits == 2 else f"wint{bits}"
    )


def random_codes(rng, bits, shape):
    return rng.integers(-(2 ** (bits - 1)), 2 ** (bits - 1), shape, np.int8)


@pytest.mark.parametrize(
    ("bits", "planes"), [(2, [2]), (3, [2, 1]), (4, [4]), (5, [4, 1]), (6, [4, 2])]
)
def test_a_strip_is_its_bit_planes_in_turn(bits, planes, rng):
    codes = random_codes(rng, bits, (128, 256))
    weight = QuantizedWeight(qr.Scheme(qr.Grid(f"int{bits}")), codes, np.ones((128, 1), "f"))
    packed = Layout.of(weight).pack(weight)["codes"]
    assert packed.nbytes == codes.size * bits // 8
    words = iter(packed[1, 1].view(np.uint16).ravel().tolist())
    found, lowest = np.zeros((64, 128), int), 0
    for width in planes:
        for row, c in np.ndindex(64, 8 * width):
            word = next(words)
            for j in range(16 // width):
                found[row, 8 * width * j + c] += (word >> j * width) % 2**width << lowest
        lowest += width
    np.testing.assert_array_equal(found - 2 ** (bits - 1), codes[64:, 128:])


@pytest.mark.parametrize("bits", WIDTHS)
def test_layers_and_embeddings_on_both_backends(bits, framework, rng):
    table, x = rng.standard_normal((2, 70, 256), np.float32)
    embedding = framework.nn.Embedding(70, 256)
    model = framework.tree({"fc": framework.linear(table), "embed_tokens": embedding})
    floats = to_numpy(embedding.weight)
    rules = dict.fromkeys(("fc", "embed_tokens"), method(bits))
    qr.quantize(model, {"rules": rules}, activations="a16")
    for layer, weight in ((model.fc, table), (model.embed_tokens, floats)):
        assert np.prod(layer.codes.shape) * 16 == 128 * 256 * bits
        assert 0.5 / 2**bits < error(layer.dequantize(), weight) < 2 / 2**bits
    assert error(model.fc(framework.tensor(x)), x @ to_numpy(model.fc.dequantize()).T) < 1e-5
    rows = model.embed_tokens(framework.tensor([69, 0], "int64"))
    assert error(rows, to_numpy(model.embed_tokens.dequantize())[[69, 0]]) == 0


@pytest.mark.filterwarnings("ignore:a zero point is the lowest")
@pytest.mark.parametrize(
    ("bits", "format", "suffix"),
    [(b, f, "weight_packed") for b in WIDTHS for f in ("qregistry", "compressed-tensors")]
    + [(3, "gptq", "qweight")],
)
def test_a_checkpoint_holds_the_true_width(bits, format, suffix, tmp_path):
    model = qr.quantize(tiny_model(num_hidden_layers=1), method(bits))
    qr.save(model, tmp_path / "out", format)
    assert tensors_of(tmp_path / "out")[f"{DOWN}.{suffix}"].nbytes == 128 * 256 * bits // 8
    assert error(qr.read_weight(tmp_path / "out", DOWN), child(model, DOWN).dequantize()) == 0
    if format == "qregistry":  # release 0.1.0 refuses any version but the first
        assert block_of(tmp_path / "out")["version"] == (1 if bits == 2 else 2)


@pytest.mark.parametrize("bits", range(2, 9))
@pytest.mark.parametrize("count", [64, 45])
def test_words_are_those_of_compressed_tensors(bits, count, rng):
    torch = pytest.importorskip("torch")
    helpers = pytest.importorskip("compressed_tensors.compressors.pack_quantized.helpers")
    codes = random_codes(rng, bits, (3, count))
    words = helpers.pack_to_int32(torch.tensor(codes), bits).numpy()
    np.testing.assert_array_equal(signed_words(bits, count).encode(codes), words)
    np.testing.assert_array_equal(signed_words(bits, count).decode(words), codes)


@pytest.mark.parametrize(
    ("layer", "zeros", "format"),
    [("v1", "v1", "gptq"), ("v2", "v2", "gptq_v2"), ("v2", "wrapped", "gptq")],
)
def test_3_bit_gptq_is_read_as_its_producers_packed_it(layer, zeros, format, tmp_path):
    vectors = read_tensors(DATA / "vectors" / "gptq_3_bits.safetensors")
    tensors = {f"{DOWN}.{suffix}": vectors[f"{layer}.{suffix}"] for suffix in ("qweight", "scales")}
    tensors[f"{DOWN}.qzeros"] = vectors[f"{zeros}.qzeros"]
    block = {"quant_method": "gptq", "bits": 3, "group_size": 32, "sym": False}
    config = {"quantization_config": block | {"checkpoint_format": format}}
    found = qr.read_weight(write_checkpoint(tmp_path, config, tensors), DOWN)
    np.testing.assert_array_equal(found, vectors[f"{layer}.weight"])


@pytest.mark.parametrize("options", [{"bits": 3, "checkpoint_format": "gptq_p"}, {"bits": 5}])
def test_gptq_in_bit_planes_is_refused(options):
    with pytest.raises(qr.QuantizationError, match="gptq_p|bits"):
        qr.resolve(None, {"quantization_config": {"quant_method": "gptq", **options}})
