"""A batch of experts gets the codes and buffers that each would get alone."""

from dataclasses import replace

import numpy as np
import pytest

import qregistry as qr
from qregistry.layers.shard import STYLES, Shard
from qregistry.layers.stacking import cut_stack, pack_stack
from qregistry.layout import Layout
from qregistry.numerics.quantizers import expert_batches, quantize_stack, quantize_weight
from qregistry.numerics.scheme import MXFP4, NVFP4, TENSOR, Grid, Scheme

SCHEMES = {
    "int4": Scheme(Grid("int4", (1, 128), "model", zero_point=True)),
    "int4 rotated": Scheme(Grid("int4"), hadamard=32),
    "int4 odd groups": Scheme(Grid("int4", (1, 24))),
    "int4 tensor": Scheme(Grid("int4", TENSOR)),
    "int8": Scheme(Grid("int8"), algorithm="rtn"),
    "fp8 tensor": Scheme(Grid("e4m3", TENSOR)),
    "fp8 blocks": Scheme(Grid("e4m3", (128, 128))),
    "nvfp4": Scheme(NVFP4),
    "nvfp4 blocks": Scheme(Grid("e2m1", (16, 16), "e4m3", second_scale=True)),
    "mxfp4": Scheme(MXFP4),
}


def assert_same(batch, alone):
    layout = Layout.of(alone[0])
    buffers = pack_stack(layout.stacked(8), batch)
    for expert, (found, expected) in enumerate(zip(batch, alone, strict=True)):
        assert found.scheme == expected.scheme
        np.testing.assert_equal(found.arrays(), expected.arrays())
        np.testing.assert_equal({k: v[expert] for k, v in buffers.items()}, layout.pack(expected))


@pytest.mark.parametrize("rows", [40, 64, 192, 256])
@pytest.mark.parametrize("name", SCHEMES)
def test_a_batch_equals_its_experts_alone(name, rows, rng):
    weights = [rng.normal(0, size, (rows, 288)).astype(np.float32) for size in (1, 0.01, 30)]
    alone = [quantize_weight(weight, SCHEMES[name]) for weight in weights]
    assert_same(quantize_stack(weights, SCHEMES[name]), alone)


@pytest.mark.parametrize("name", ["int4", "int4 odd groups", "nvfp4", "nvfp4 blocks"])
def test_each_expert_is_searched_with_the_energy_of_its_own_inputs(name, rng):
    weights = rng.normal(size=(3, 32, 288)).astype(np.float32)
    energies = rng.uniform(size=(3, 288)).astype(np.float32) ** 4
    alone = [quantize_weight(weights[e], SCHEMES[name], energies[e]) for e in range(3)]
    assert_same(quantize_stack(list(weights), SCHEMES[name], energies=energies), alone)


def test_each_expert_keeps_its_own_input_scales(rng):
    static = Grid("int8", TENSOR, static=True, zero_point=True)
    scheme = Scheme(Grid("int8"), static, column_scale=True)
    sizes = {"column_scale": 136, "input_scale": 1, "input_zero": 1}
    weights = [
        replace(
            quantize_weight(weight, Scheme(scheme.weight)),
            scheme=scheme,
            **{name: rng.random(size, np.float32) for name, size in sizes.items()},
        )
        for weight in rng.normal(size=(3, 40, 136)).astype(np.float32)
    ]
    assert_same(weights, weights)


@pytest.mark.parametrize("style", ["colwise", "packed_colwise", "rowwise"])
@pytest.mark.parametrize("name", [name for name in SCHEMES if "rotated" not in name])
def test_a_batch_is_cut_for_a_rank_as_its_experts_are_alone(name, style, rng):
    """The cuts go through blocks of rows and groups of columns."""
    weights = quantize_stack(list(rng.normal(size=(3, 200, 272)).astype(np.float32)), SCHEMES[name])
    shard = Shard(STYLES[style], rank=1, size=2)
    assert_same(cut_stack(weights, shard.weight), [shard.weight(weight) for weight in weights])


def test_a_damaged_expert_is_refused():
    weights = np.ones((3, 64, 128), np.float32)
    weights[2, 5, 7] = np.inf
    with pytest.raises(qr.QuantizationError, match="NaN or infinity"):
        quantize_stack(list(weights), SCHEMES["int4"])


def test_batches_are_bounded_and_a_cpu_takes_one_expert_at_a_time():
    assert expert_batches(3, (64, 64), on_cpu=True) == [range(1), range(1, 2), range(2, 3)]
    assert expert_batches(10, (2048, 4096), on_cpu=False) == [range(4), range(4, 8), range(8, 10)]
