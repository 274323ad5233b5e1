"""The fallbacks for GPUs without the fast kernels, on CPU tensors, against the reference."""

import os
import sys

import numpy as np
import pytest

from qregistry.backend import get_backend
from qregistry.kernels.dispatch import distance
from qregistry.kernels.matmul import dequantize
from qregistry.kernels.matmul.dequantize import Blocks, DequantizingMatmul
from qregistry.kernels.matmul.reference import MatmulKernel
from qregistry.kernels.runtime import Device
from support import run_python

pytest.importorskip("triton")
from matmul_cases import ROUNDING, SCHEMES, case


def assert_agrees(kind, backend, name, dtype, rows, experts=0, gradient=True):
    like = pytest.importorskip(backend).zeros([1]).cpu()
    runtime = get_backend(backend)
    spec, x, buffers, bias, owners = case(name, Device(), dtype, rows, experts=experts)

    def placed(array):
        return None if array is None else runtime.tensor(array, like)

    def compare(found, expected):
        found, expected = (runtime.array(y).astype(np.float32) for y in (found, expected))
        # The result is rounded on both sides, and once more before a stack's bias is added.
        assert distance(found, expected) < 2 * ROUNDING[dtype], (name, dtype, rows, experts)

    buffers, owners = {key: placed(array) for key, array in buffers.items()}, placed(owners)
    ours, oracle = kind(spec, runtime), MatmulKernel(spec, runtime)
    y = oracle(placed(x), buffers, placed(bias), owners)
    compare(ours(placed(x), buffers, placed(bias), owners), y)
    if gradient:
        compare(ours.input_gradient(y, buffers, owners), oracle.input_gradient(y, buffers, owners))


@pytest.mark.parametrize("name", SCHEMES)
def test_array_operations_agree_with_the_reference(name):
    assert_agrees(DequantizingMatmul, "torch", name, "float16", 5)
    assert_agrees(DequantizingMatmul, "torch", name, "bfloat16", 2, experts=3)
    assert_agrees(DequantizingMatmul, "torch", name, "float32", 20, experts=3)


@pytest.mark.parametrize("backend", ["torch", "paddle"])
@pytest.mark.parametrize("experts", [0, 3])
def test_a_large_weight_is_dequantized_in_panels(monkeypatch, backend, experts):
    monkeypatch.setattr(dequantize, "PANEL", 64 * 384)
    assert dequantize.panels(72, 384) == [slice(0, 64), slice(64, 72)]
    assert_agrees(DequantizingMatmul, backend, "int4 ordered", "float32", 9, experts)


@pytest.mark.parametrize("ids", [[0] * 9, [3] * 10, [0, 1, 2, 3] * 4, [2] * 8 + [0, 1, 3]])
def test_any_routing_fits_in_twice_as_many_blocks_as_experts(ids):
    blocks = Blocks.of(np.array(ids), 4)
    assert len(blocks.owners) <= 8 and len(set(blocks.places)) == len(ids)
    assert blocks.owners[blocks.places // blocks.height].tolist() == ids


@pytest.mark.slow
def test_plain_triton_agrees_with_the_reference():
    """Triton decides on import whether it interprets, hence the process."""
    pytest.importorskip("torch")
    run_python(__file__, env={"TRITON_INTERPRET": "1", "PYTHONPATH": os.pathsep.join(sys.path)})


if __name__ == "__main__":
    import torch

    from qregistry.kernels.matmul.builtin import Plain
    from qregistry.kernels.matmul.check import check_on_sample
    from qregistry.kernels.matmul.plain import PlainMatmul

    for name in ("int4 g16", "int3 g24", "int8 g32", "fp8 block a8", "nvfp4", "mxfp4", "ccq"):
        assert_agrees(PlainMatmul, "torch", name, "float16", 1)
    for name in ("int2", "int5", "int6"):
        assert_agrees(PlainMatmul, "torch", name, "float32", 1, gradient=False)
    assert_agrees(PlainMatmul, "torch", "int4 ordered", "float32", 2, experts=3)
    assert_agrees(PlainMatmul, "torch", "int4 channel", "float32", 13, experts=3, gradient=False)
    spec = case("int8", Device(), "float16", 1, (8, 128)).spec
    check_on_sample(Plain("plain"), spec, get_backend("torch"), torch.zeros(1))
