"""Choosing, checking and falling back, through real layers whose CPU memory passes for a GPU's."""

from unittest import mock

import numpy as np
import pytest

import qregistry as qr
from cuda import ptx
from cuda.cases import SCHEMES, case
from cuda.interpreter import A100, H100
from qregistry.backend import backend_of
from qregistry.kernels import candidates, product_for
from qregistry.kernels.cuda import check
from qregistry.kernels.cuda.bare import Bare
from qregistry.kernels.cuda.many_rows import ManyRows
from qregistry.kernels.cuda.product import GluonProduct
from qregistry.kernels.reference import Problem
from qregistry.kernels.runtime import Device, Runtime
from qregistry.layout import Layout
from support import Framework, error, run_python


@pytest.fixture
def pretend(gpu, monkeypatch):
    """Makes a framework's tensors report that they are on a device."""

    def on(device, tensor):
        for kind in type(backend_of(tensor)).__mro__:
            if kind is not Runtime and "stream" in vars(kind):
                monkeypatch.setattr(kind, "device", lambda self, tensor: device)
                monkeypatch.setattr(kind, "stream", lambda self, device: 0)

    gpu.strict = False
    product_for.cache_clear()
    yield on
    product_for.cache_clear()


def layer_of(framework, rng, method, shape=(80, 256), dtype="bfloat16"):
    """A quantized layer, and its float32 product for numpy inputs."""
    bias = rng.integers(-4, 4, shape[0]) / 4
    linear = framework.linear(rng.normal(size=shape) / shape[1] ** 0.5, bias, dtype)
    layer = qr.quantize(framework.tree({"proj": linear}), method).proj
    weight = np.array(backend_of(layer).array(layer.dequantize()))
    return layer, lambda x: x @ weight.T + bias


def unchecked():
    return mock.patch("qregistry.kernels.cuda.product.check_pipeline", lambda built, _: built)


def kernels_run(gpu):
    return {program.function.__name__ for program, _ in gpu.launches}


@pytest.mark.parametrize(
    ("device", "dtype", "rows", "kernel"),
    [
        (H100, "bfloat16", 1, "few_rows"),
        (H100, "float16", 17, "many_rows"),
        (H100, "float32", 1, "portable"),
        (A100, "bfloat16", 17, "portable"),
    ],
)
def test_a_layer_reaches_its_kernel(gpu, pretend, framework, rng, device, dtype, rows, kernel):
    layer, exact = layer_of(framework, rng, "wint4", dtype=dtype)
    x = rng.normal(size=(rows, 256))
    pretend(device, layer.bias)
    assert error(layer(framework.tensor(x, dtype)), exact(x)) < 6e-3
    assert kernels_run(gpu) == {kernel}
    assert list(layer(framework.tensor(x[:0], dtype)).shape) == [0, 80]


def test_unaligned_inputs_and_gradients(gpu, pretend, rng):
    torch = Framework("torch")
    layer, exact = layer_of(torch, rng, "wint8")
    pretend(H100, layer.bias)
    x = torch.tensor(rng.normal(size=513), "bfloat16")[1:].view(2, 256).requires_grad_()
    y = layer(x)
    assert error(y, exact(x.detach().float().numpy())) < 6e-3
    y.sum().backward()
    assert error(x.grad[0], layer.dequantize().sum(0)) < 6e-3
    assert kernels_run(gpu) == {"transform", "few_rows", "gradient"}


def scaled_mm(a, b, scale_a, scale_b, out_dtype):
    """torch's operator on a GPU, with the shapes and strides that it demands there."""
    (m, k), n = a.shape, b.shape[1]
    assert a.stride() == (k, 1) and b.stride() == (1, k) and n % 16 == 0
    if scale_a.shape == (m, 1):
        assert scale_b.shape == (1, n) and scale_a.is_contiguous() and scale_b.is_contiguous()
    else:
        assert scale_a.stride() == (1, m) and scale_b.stride() == (1, k // 128) and m % 4 == 0
        scale_a = scale_a.repeat_interleave(128, 1)
        scale_b = scale_b.repeat_interleave(128, 0).repeat_interleave(128, 1)
    return ((a.float() * scale_a) @ (b.float() * scale_b)).to(out_dtype)


@pytest.mark.parametrize(("method", "n"), [("wfp8afp8", 80), ("block_wise_fp8", 256)])
def test_many_rows_of_fp8_go_to_the_vendor_if_it_takes_them(gpu, pretend, rng, method, n):
    torch = Framework("torch")
    layer, _ = layer_of(torch, rng, method, (n, 512))
    pretend(H100, layer.bias)
    x = torch.tensor(rng.normal(size=(129, 512)), "bfloat16")
    with mock.patch("torch._scaled_mm", side_effect=scaled_mm) as vendor, torch.lib.no_grad():
        with unchecked():
            lent = layer(x)
        assert vendor.call_count == 1 and kernels_run(gpu) == {"transform"}
        vendor.side_effect = RuntimeError("this cuBLAS is too old")
        assert error(lent, layer(x)) < 4e-3 and "many_rows" in kernels_run(gpu)
        assert vendor.call_count == 2


def test_a_wrong_kernel_gives_way_and_the_verdict_is_kept(gpu):
    problem, *_ = case("int4", H100, "float16", 1)
    with Bare(H100) as bare:
        wrong = mock.patch.dict(ptx.INSTRUCTIONS, {"shr.b32": np.left_shift})
        with wrong, pytest.warns(qr.QuantizationWarning, match="away from the reference") as said:
            product = GluonProduct(problem, bare)
            assert product._plan(1) is product.reference
        assert ["few_rows" in str(warning.message) for warning in said] == [True, False]
        gpu.launches.clear()
        with pytest.warns(qr.QuantizationWarning):
            GluonProduct(problem, bare)._plan(1)
        assert not gpu.launches


def test_a_kernel_that_does_not_compile_gives_way_to_the_next(gpu):
    problem, *arguments = case("mxfp4", H100, "bfloat16", 20, experts=2, shape=(8, 128))
    broken = mock.patch.object(ManyRows, "build", side_effect=AttributeError("a name has moved"))
    with broken, pytest.warns(qr.QuantizationWarning, match="many_rows .*sm_90.*has moved"):
        plan = GluonProduct(problem, Bare(H100))._plan(64)
    assert plan.func.product.name == "portable"
    found = check.run(plan.func, *arguments)
    assert check.distance(found, check.reference(problem, *arguments)) < 6e-3


@pytest.mark.parametrize("experts", [0, 2])
def test_expand_passes_its_check(gpu, experts):
    problem, _, buffers, _, _ = case("int4 ordered", H100, "float16", 1, experts=experts)
    with Bare(H100) as bare:
        assert GluonProduct(problem, bare).expand(bare.upload_all(buffers), 0, 72).shape == (
            72,
            328,
        )
    assert kernels_run(gpu) == {"expand"}


@pytest.mark.parametrize("shape", [(4096, 4096), (28672, 4096), (576, 1536), (8192, 28672)])
def test_any_batch_needs_only_a_handful_of_binaries(gpu, shape):
    gpu.processors = 132
    problem = Problem(Layout.plan(SCHEMES["int4"], shape), H100, "bfloat16", False)
    with unchecked():
        for exponent in range(20):
            GluonProduct(problem, Bare(H100))._plan(1 << exponent)
    assert len(gpu.kernels) <= 10


def test_the_order_of_kernels():
    def names(device, dtype):
        problem = Problem(Layout.plan(SCHEMES["int4"], (64, 128)), device, dtype, False)
        return [kernel.name for kernel in candidates(problem)]

    assert names(H100, "bfloat16") == ["gluon", "triton", "reference"]
    assert names(A100, "float32") == ["triton", "reference"]
    assert names(Device("cuda", 0, 75), "float16") == ["reference"]


def test_the_kernels_need_no_framework():
    code = """if True:
        import sys
        import qregistry.kernels
        assert "triton" not in sys.modules
        from qregistry.kernels.cuda import few_rows, many_rows, portable, product
        assert not {"torch", "paddle"} & set(sys.modules)
    """
    run_python("-c", code)
