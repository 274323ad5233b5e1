"""Blackwell's kernel for many rows against the reference, and faults planted in it."""

import re
from itertools import cycle

import numpy as np
import pytest

from gpu_fixtures import caught, on, replacing
from matmul_cases import SCHEMES, case
from matmul_pipelines import assert_right, built
from qregistry.kernels.matmul.cuda import check
from qregistry.kernels.matmul.cuda.tcgen05 import Tcgen05

pytestmark = [pytest.mark.gpu, on(100)]


@pytest.mark.parametrize(
    ("name", "dtype"),
    list(zip([name for name in SCHEMES if name != "ccq"], cycle(("bfloat16", "float16")))),
)
def test_every_scheme_on_ragged_shapes(gpu, name, dtype):
    spec, *arguments = case(name, gpu, dtype, 20)
    assert_right(built(Tcgen05, spec, 20, processors=1), spec, *arguments)


@pytest.mark.parametrize("name", ["int4", "int5", "fp8 block"])
def test_two_warpgroups_take_several_tall_tiles(gpu, name):
    spec, *arguments = case(name, gpu, "bfloat16", 130, (450, 5 * 128))
    pipeline = built(Tcgen05, spec, 130, processors=2)
    assert (pipeline.variant.block_rows, pipeline.variant.block_outputs) == (128, 256)
    assert_right(pipeline, spec, *arguments)


@pytest.mark.parametrize(("n", "outputs"), [(100, 128), (200, 256)])
def test_a_split_k_repeats_its_bits(gpu, n, outputs):
    spec, *arguments = case("int4", gpu, "float16", 30, (n, 29 * 128))
    pipeline = built(Tcgen05, spec, 30, processors=3)
    assert (pipeline.variant.block_outputs, pipeline.variant.split) == (outputs, 3)
    first = assert_right(pipeline, spec, *arguments)
    pipeline.variant.programs = 2  # another order of arrival
    assert np.array_equal(check.run(pipeline, *arguments), first)


@pytest.mark.parametrize(("name", "n"), [("int4 ordered", 72), ("int3", 200), ("w8a8 static", 130)])
def test_experts_of_which_some_do_not_exist(gpu, name, n):
    spec, *arguments = case(name, gpu, "bfloat16", 40, (n, 136), experts=5)
    assert_right(built(Tcgen05, spec, 80, processors=2), spec, *arguments)


def after_the_store(pattern):
    """Remove what matches between each store to tensor memory and the next product."""
    between = re.compile(r"tcgen05\.st\..*?tcgen05\.mma", re.DOTALL)
    return lambda text: between.sub(lambda found: replacing(pattern)(found[0]), text)


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (after_the_store(r"tcgen05\.wait::st.*;"), "tensor memory: .*operand .* store"),
        (after_the_store(r"bar(rier)?\.sync.*;"), "race in tensor memory"),
        (replacing(r"tcgen05\.wait::ld.*;"), "tensor memory: .*sum .* load"),
        (replacing(r"(tcgen05\.alloc.*), \d+;", r"\1, 64;"), "out of bounds"),
        (replacing(r"tcgen05\.commit\S*", "mbarrier.arrive.shared::cta.b64 _,"), "race in"),
    ],
    ids=["no wait for a store", "no barrier", "no wait for a load", "too few columns", "no commit"],
)
def test_the_simulator_catches_a_planted_fault(gpu, plant, edit, message):
    spec, *arguments = case("int4", gpu, "bfloat16", 20, (300, 256))
    plant(edit)
    with caught(message):
        check.run(built(Tcgen05, spec, 20, processors=1), *arguments)
