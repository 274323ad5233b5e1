"""CPU matmuls that compiled code runs by address, in parts."""

from dataclasses import replace

import numpy as np
import pytest

import qregistry as qr
from qregistry.backend import get_backend
from qregistry.kernels import matmul_for, problem_for
from qregistry.kernels.runtime import Device
from qregistry.layout import Layout
from qregistry.numerics.quantizers import quantize_weight
from qregistry.numerics.scheme import Grid, Scheme
from support import error, to_numpy

pytest.importorskip("numba")

N, K, EXPERTS = 130, 200, 3


def in_parts(bound, x, y, experts, parts):
    """The parts run last to first, in scratch memory that is full of NaNs and has a guard."""
    from qregistry.kernels.matmul.cpu.bound import Job, multiply, stage

    rows = y.shape[0]
    memory = np.full(bound.scratch_size(rows, parts) + 64, 255, np.uint8)
    owners = 0 if experts is None else experts.data_ptr()
    job = Job(x.data_ptr(), y.data_ptr(), rows, rows // x.shape[0], owners, memory.ctypes.data + 1)
    for function in (stage, multiply) if bound.needs_staging(rows, parts) else (multiply,):
        for part in reversed(range(parts)):
            function(bound.address, job, part, parts)
    assert (memory[-63:] == 255).all()
    return to_numpy(y)


def stack_of(scheme, activations, framework, rng):
    """A kernel and its buffers, for experts that each have their own column scales and order."""
    layout, packed, weights = None, [], []
    for _ in range(EXPERTS):
        weight = replace(
            quantize_weight(rng.normal(size=(N, K)).astype("f"), scheme),
            scheme=replace(scheme, column_scale=True, permuted=True),
            column_scale=rng.uniform(0.5, 2, K).astype("f"),
            group_index=rng.permutation(K).astype(np.int32) // 128,
        )
        layout = Layout.of(weight)
        packed.append(layout.pack(weight))
        weights.append(weight)
    backend, like = get_backend(framework.name), framework.tensor(np.zeros(1))
    buffers = {n: backend.tensor(np.stack([each[n] for each in packed]), like) for n in packed[0]}
    spec = problem_for(layout.stacked(EXPERTS), Device(), "float32", activations)
    return matmul_for(spec, backend, like), buffers, weights


@pytest.mark.parametrize(("activations", "tolerance"), [("a16", 1e-6), ("auto", 8e-3)])
@pytest.mark.parametrize("tokens", [1, 7, 90])
def test_any_number_of_parts_gives_the_same_bits(tokens, activations, tolerance, framework, rng):
    scheme = Scheme(Grid("int4", (1, 128), "bfloat16", zero_point=True), algorithm="rtn")
    kernel, buffers, weights = stack_of(scheme, activations, framework, rng)
    inputs, offsets = rng.normal(size=(tokens, K)), rng.normal(size=(EXPERTS, N))
    owners = np.array([1, *rng.choice([-1, 0, 0, 0, 2], 2 * tokens - 1)])
    expected = [
        weights[e].effective() @ inputs[row // 2] + offsets[e] if e >= 0 else np.zeros(N)
        for row, e in enumerate(owners)
    ]
    x, bias = framework.tensor(inputs), framework.tensor(offsets)
    experts = framework.tensor(owners, "int32")
    whole = to_numpy(kernel(x, buffers, bias, experts))
    assert error(whole, np.array(expected)) < tolerance
    bound = kernel.bind(buffers, bias)
    for parts in (1, 2, 5, 40):
        y = framework.tensor(np.full(whole.shape, np.nan))
        np.testing.assert_array_equal(in_parts(bound, x, y, experts, parts), whole)


@pytest.mark.parametrize(
    ("rows", "parts"), [(1, 40), (23, 16), (30, 2), (31, 16), (1101, 2), (1101, 6)]
)
def test_a_dense_integer_layer_is_the_same_however_its_rows_are_shared(rows, parts, framework, rng):
    """Parts stage all inputs for themselves, or a run of them, or all for each other."""
    layer = framework.linear(rng.normal(size=(N, K)))
    qr.quantize(framework.tree({"proj": layer}), "wint4")
    backend, x = get_backend(framework.name), framework.tensor(rng.normal(size=(rows, K)))
    spec = problem_for(layer.quant_method.layout, Device(), "float32", "auto")
    bound = matmul_for(spec, backend, x).bind(backend.buffers(layer), None)
    whole, found = (
        in_parts(bound, x, framework.tensor(np.full((rows, N), np.nan)), None, count).copy()
        for count in (1, parts)
    )
    assert error(whole, to_numpy(x) @ to_numpy(layer.dequantize()).T) < 8e-3
    np.testing.assert_array_equal(found, whole)


def test_emulated_inputs_need_python(framework, rng):
    scheme = Scheme(Grid("int4", (1, 128)), Grid("e4m3"), algorithm="rtn")
    kernel, buffers, _ = stack_of(scheme, "native", framework, rng)
    assert kernel.bind(buffers, None) is None


@pytest.mark.parametrize("transposed", [False, True])
def test_a_float_layer_runs_in_parts(transposed, framework, rng):
    from qregistry.kernels.matmul.cpu import dense

    weight, inputs, offsets = (rng.normal(size=size) for size in ((N, 203), (3, 203), N))
    stored = framework.tensor(np.ascontiguousarray(weight.T) if transposed else weight)
    bound = dense.bind(get_backend(framework.name), stored, framework.tensor(offsets), transposed)
    y = in_parts(bound, framework.tensor(inputs), framework.tensor(np.zeros((3, N))), None, 7)
    assert error(y, inputs @ weight.T + offsets) < 1e-6
