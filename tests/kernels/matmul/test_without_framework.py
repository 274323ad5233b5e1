"""Choosing, checking and running the matrix kernels, with no framework."""

from itertools import cycle
from unittest import mock

import numpy as np
import pytest

import qregistry as qr
from gpu_fixtures import on, sized
from matmul_cases import A100, ADA, EIGHT_BIT, H100, SCHEMES, case, tolerance
from qregistry.kernels import candidates, dispatch, problem_for
from qregistry.kernels.cuda import launch
from qregistry.kernels.cuda.driver_runtime import DriverRuntime
from qregistry.kernels.dispatch import distance
from qregistry.kernels.matmul.cuda.check import reference
from qregistry.kernels.matmul.cuda.few_rows import FewRows
from qregistry.kernels.matmul.cuda.kernel import GluonMatmul, TritonMatmul
from qregistry.kernels.matmul.reference import MatmulSpec
from qregistry.kernels.runtime import Device
from qregistry.layout import Layout
from simulator import driver as simulated_driver
from simulator.machine import machine
from support import ROOT, run_python

SIZE_CLASSES = [1, 13, 17, 60, 100, 250]


def assert_right(device, name, dtype, rows, shape, experts=0):
    spec, x, buffers, bias, owners = case(name, device, dtype, rows, shape, experts)
    with DriverRuntime(device) as runtime:
        arguments = (
            runtime.upload(x),
            runtime.upload_all(buffers),
            runtime.upload(bias),
            runtime.upload(owners),
        )
        product = (TritonMatmul if dtype == "float32" else GluonMatmul)(spec, runtime)
        first, again = (runtime.array(product(*arguments)).astype(np.float32) for _ in range(2))
    assert distance(first, reference(spec, x, buffers, bias, owners)) < tolerance(spec)
    assert np.array_equal(first, again)


def every_scheme():
    """A real GPU takes every combination. On the simulator, sizes and types take turns."""
    halves = ["bfloat16", "float16"]
    every = [(name, dtype, rows) for name in SCHEMES for dtype in halves for rows in SIZE_CLASSES]
    turns = zip(SCHEMES, cycle(halves), cycle([13, 60, 100]))
    return sized(every, list(turns))


@pytest.mark.gpu
@pytest.mark.parametrize(("name", "dtype", "rows"), every_scheme())
def test_every_scheme(gpu, name, dtype, rows):
    assert_right(gpu, name, dtype, rows, sized((1000, 2600), (136, 328)))


@pytest.mark.gpu
@on(80, 89, 100, 120)
@pytest.mark.parametrize(
    ("name", "dtype", "rows", "experts"),
    [
        ("int4", "bfloat16", 1, 0),
        ("nvfp4", "float16", 13, 0),
        ("int4", "bfloat16", 60, 0),
        ("fp8 block a8", "bfloat16", 100, 0),
        ("w8a8", "float16", 17, 0),
        ("mxfp4", "bfloat16", 40, 4),
        ("int8", "float32", 60, 0),
    ],
)
def test_other_architectures(gpu, name, dtype, rows, experts):
    assert_right(gpu, name, dtype, rows, (136, 384), experts)


@pytest.mark.gpu
@pytest.mark.parametrize("rows", [*SIZE_CLASSES, sized(4096, 600)])
@pytest.mark.parametrize("shape", sized([(6144, 4096), (4096, 14336)], [(256, 4096)]))
def test_full_size_layers(gpu, shape, rows):
    assert_right(gpu, "int4", "bfloat16", rows, shape)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("name", "tokens"),
    [("int4", 1), ("int4", 20), ("int4", sized(2000, 300)), ("mxfp4", 100), ("w4afp8", 300)],
)
def test_many_experts(gpu, name, tokens):
    assert_right(gpu, name, "bfloat16", tokens, sized((200, 704), (72, 256)), experts=32)


@pytest.mark.gpu
@pytest.mark.parametrize(("rows", "experts"), [(1, 0), (60, 0), (1, 4), (60, 4)])
@pytest.mark.parametrize("name", ["int4", "fp8 block a8"])
def test_only_weights_are_read_before_the_previous_kernel_ends(gpu, name, rows, experts):
    spec, x, buffers, bias, owners = case(name, gpu, "bfloat16", rows, (136, 328), experts)
    with DriverRuntime(gpu) as runtime:
        product, blocks = GluonMatmul(spec, runtime), runtime.upload_all(buffers)
        arguments = runtime.upload(x), blocks, runtime.upload(bias), runtime.upload(owners)
        product(*arguments)
        with simulated_driver.recording() as made:
            y = runtime.array(product(*arguments)).astype(np.float32)
    early = {allocation.address for each in made for allocation in each.early_reads}
    assert early <= {block.address for block in blocks.values()}
    assert distance(y, reference(spec, x, buffers, bias, owners)) < tolerance(spec)


@pytest.mark.gpu
def test_a_wrong_kernel_is_replaced_and_the_verdict_is_kept(gpu, plant, launches):
    spec, *_ = case("int4", gpu, "float16", 1)
    plant(lambda text: text.replace("shr.b32", "shl.b32"))
    with DriverRuntime(gpu) as runtime:
        with pytest.warns(qr.QuantizationWarning, match="few_rows .*differ from the reference"):
            product = GluonMatmul(spec, runtime)
            assert product._choose(1) is product.fallback
        launches.clear()
        dispatch.forget()
        with pytest.warns(qr.QuantizationWarning):
            GluonMatmul(spec, runtime)._choose(1)
    assert not launches and not machine.faults


@pytest.mark.gpu
def test_a_kernel_that_does_not_compile_is_replaced_by_the_next(gpu, launches):
    broken = mock.patch.object(FewRows, "build", side_effect=AttributeError("a name has moved"))
    with broken, pytest.warns(qr.QuantizationWarning, match="few_rows .*sm_.*has moved"):
        assert_right(gpu, "mxfp4", "bfloat16", 3, (8, 128), experts=2)
    assert launches and "few_rows" not in dict(launches)


@pytest.mark.gpu
@pytest.mark.parametrize("shape", [(4096, 4096), (28672, 4096), (576, 1536), (8192, 28672)])
def test_any_batch_needs_only_a_handful_of_binaries(gpu, monkeypatch, shape):
    spec, binaries = (
        MatmulSpec(Layout.plan(SCHEMES["int4"], shape), gpu, "bfloat16", False),
        set(),
    )
    monkeypatch.setattr(
        "qregistry.kernels.matmul.cuda.kernel.check_pipeline", lambda built, _: built
    )
    monkeypatch.setattr(launch, "build", lambda program, _: binaries.add(repr(vars(program))))
    for exponent in range(20):
        GluonMatmul(spec, DriverRuntime(gpu))._choose(1 << exponent)
    assert 2 <= len(binaries) <= 10


@pytest.mark.gpu
def test_the_kernels_run_with_no_framework():
    code = """if True:
        import sys
        sys.modules.update(torch=None, paddle=None)
        sys.path += sys.argv[1:]
        from test_without_framework import assert_right
        from qregistry.kernels.devices import find_device
        for rows in (1, 60):
            assert_right(find_device("cuda"), "int4", "bfloat16", rows, (136, 328))
    """
    run_python("-c", code, ROOT / "tests", ROOT / "tests/kernels/matmul")


def test_choosing_a_kernel_imports_no_compiler():
    code = """if True:
        import sys, qregistry as qr
        from qregistry.kernels import candidates, problem_for
        from qregistry.kernels.devices import find_device
        from qregistry.layout import Layout
        layout = Layout.plan(qr.Scheme(qr.Grid("int8"), qr.Grid("int8")), (64, 128))
        for device in ("cpu", "sm_90"):
            candidates(problem_for(layout, find_device(device), "float16", "auto"))
        assert not {"triton", "numba", "torch", "paddle"} & sys.modules.keys()
    """
    run_python("-c", code)


def test_the_order_of_kernels():
    def names(device, dtype):
        spec = MatmulSpec(Layout.plan(SCHEMES["int4"], (64, 128)), device, dtype, False)
        return [kernel.name for kernel in candidates(spec)]

    assert names(H100, "bfloat16")[:2] == ["gluon", "triton"]
    assert names(A100, "float32")[0] == "triton"
    assert not {"gluon", "triton"} & set(names(Device("cuda", 0, 75), "float16"))


def test_which_schemes_are_multiplied_in_8_bits():
    def real(device):
        layouts = {name: Layout.plan(scheme, (64, 512)) for name, scheme in SCHEMES.items()}
        specs = {
            name: problem_for(each, device, "bfloat16", "auto") for name, each in layouts.items()
        }
        return {name for name, spec in specs.items() if spec.quantize_inputs}

    assert real(H100) == real(ADA) == set(EIGHT_BIT)
    assert real(A100) == {"w8a8", "w8a8 static", "w6a8", "w4a8", "w4a8 channel"}
    assert real(Device("cuda", 0, 75)) == set()
