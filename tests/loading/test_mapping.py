"""Stored tensors become a model's layers in one way, whatever they hold."""

import numpy as np
import pytest

import qregistry as qr
from qregistry.layers.shard import STYLES, Shard
from qregistry.loading.mapping import Arrangement, Source, Sources
from qregistry.numerics.folds import Fold
from qregistry.numerics.quantizers import quantize_weight

PARTS = [f"attn.{letter}_proj" for letter in "qkv"]


@pytest.mark.parametrize("rows", [None, slice(3, 9), np.arange(12)[::-1].copy()])
def test_weights_floats_and_folds_get_the_same_rows(rows, rng):
    scheme = qr.resolve("wint8", None).scheme_for("attn.q_proj", (8, 32)).for_dtype("float32")
    weights = [quantize_weight(rng.standard_normal((n, 32), np.float32), scheme) for n in (8, 4)]
    floats = [weight.dequantize() for weight in weights]
    factors = rng.uniform(1, 2, 8).astype(np.float32)
    source, index = Source(("a", "b"), rows), slice(None) if rows is None else rows
    np.testing.assert_array_equal(source.floats(floats), np.vstack(floats)[index])
    np.testing.assert_array_equal(source.weight(weights).dequantize(), np.vstack(floats)[index])
    fold = source.fold([Fold(factors), Fold()], [8, 4])
    np.testing.assert_array_equal(fold.rows, np.append(factors, np.ones(4))[index])


def test_a_layer_is_found_whole_in_parts_or_inside_a_fused_module():
    assert Sources(PARTS).find("model.attn.qkv_proj").names == tuple(PARTS)
    assert Sources(PARTS[:2]).find("attn.qkv_proj") is None
    key = Sources(["attn.qkv_proj"], heights=dict(zip(PARTS, (8, 2, 2), strict=True)))
    source = key.find("attn.k_proj")
    assert source.floats([np.arange(12)]).tolist() == [8, 9]
    with pytest.raises(qr.QuantizationError, match=r"needs the shape \[12, 4\]"):
        source.check([(13, 4)], (2, 4))


@pytest.mark.parametrize(
    ("name", "style", "shape", "part"),
    [
        ("experts.up_proj", "colwise", (3, 4, 6), np.s_[:, :, 3:]),
        ("experts.down_proj", "rowwise", (3, 4, 6), np.s_[:, 2:]),
        ("experts.up_proj_bias", "colwise", (3, 6), np.s_[:, 3:]),
    ],
)
def test_a_rank_takes_its_part_of_a_transposed_stack(name, style, shape, part, rng):
    whole = rng.standard_normal(shape)
    expert = name.replace(".", ".0.").removesuffix("_bias")
    held = Arrangement(name, 3, True, {expert: Shard(STYLES[style], rank=1, size=2)})
    np.testing.assert_array_equal(held.tensor(held.matrices(whole)), whole[part])
    assert held.tensor_shape(held.matrix_shape(shape)) == whole[part].shape
