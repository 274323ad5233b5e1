"""What only a real GPU can show. Compiling every case takes several minutes on a cold cache."""

from concurrent.futures import ThreadPoolExecutor
from itertools import pairwise
from pathlib import Path

import numpy as np
import pytest

import qregistry as qr
from cuda.cases import EIGHT_BIT, ROUNDING, SCHEMES, case
from qregistry.kernels import product_for
from qregistry.kernels.cuda.bare import Bare
from qregistry.kernels.cuda.check import distance, reference
from qregistry.kernels.cuda.product import GluonProduct, TritonProduct
from qregistry.kernels.devices import find_device
from support import error, run_python

pytestmark = pytest.mark.gpu


def assert_right(kind, name, dtype, rows, shape, experts=0):
    problem, x, buffers, bias, owners = case(name, find_device("cuda"), dtype, rows, shape, experts)
    with Bare(problem.device) as bare:
        arguments = bare.upload(x), bare.upload_all(buffers), bare.upload(bias), bare.upload(owners)
        product = kind(problem, bare)
        first, again = (bare.array(product(*arguments)).astype(np.float32) for _ in range(2))
    # FP8 sums keep about 13 bits between two promotions.
    limit = max(ROUNDING[dtype], 2e-3 * (name in EIGHT_BIT))
    assert distance(first, reference(problem, x, buffers, bias, owners)) < limit
    assert np.array_equal(first, again)


@pytest.mark.parametrize("rows", [1, 13, 17, 100, 1000])
@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
@pytest.mark.parametrize("name", SCHEMES)
def test_every_scheme(name, dtype, rows):
    assert_right(GluonProduct, name, dtype, rows, (1000, 2600))


@pytest.mark.parametrize(("dtype", "rows"), [("float32", 3), ("bfloat16", 300)])
@pytest.mark.parametrize("name", SCHEMES)
def test_the_portable_kernel(name, dtype, rows):
    assert_right(TritonProduct, name, dtype, rows, (201, 1000))


@pytest.mark.parametrize("rows", [1, 16, 64, 256, 4096])
@pytest.mark.parametrize("shape", [(6144, 4096), (4096, 14336)])
def test_full_size_layers(shape, rows):
    assert_right(GluonProduct, "int4", "bfloat16", rows, shape)


@pytest.mark.parametrize("tokens", [1, 20, 100, 2000])
@pytest.mark.parametrize("name", ["int4", "mxfp4", "nvfp4", "fp8 block a8", "w4afp8", "ccq"])
def test_experts(name, tokens):
    assert_right(GluonProduct, name, "bfloat16", tokens, (200, 704), experts=32)


@pytest.mark.parametrize("name", ["int4 ordered", "fp8 block", "nvfp4", "ccq"])
def test_expand(name):
    problem, _, buffers, _, _ = case(name, find_device("cuda"), "bfloat16", 9, (256, 256))
    with Bare(problem.device) as bare:
        product, blocks = TritonProduct(problem, bare), bare.upload_all(buffers)
        values = product.expand(blocks, 0, 256)
    np.testing.assert_allclose(values, product.reference.expand(buffers, 0, 256), rtol=3e-7)


@pytest.fixture
def torch():
    torch = pytest.importorskip("torch")
    torch.manual_seed(0)
    with torch.no_grad():
        yield torch


def model_and_input(torch, method="wint4", rows=4, device="cuda", sizes=(2048, 2048, 512)):
    layers = [torch.nn.Linear(k, n) for k, n in pairwise(sizes)]
    model = qr.quantize(torch.nn.Sequential(*layers).to(device, torch.bfloat16), method)
    return model, torch.randn(rows, sizes[0], device=device, dtype=torch.bfloat16)


def dequantized(model, x):
    for layer in model:
        x = x.float() @ layer.dequantize().T + layer.bias
    return x


@pytest.mark.parametrize("method", ["wfp8afp8", "block_wise_fp8"])
def test_the_vendors_fp8_product_agrees_with_ours(torch, method):
    model, x = model_and_input(torch, method, 301, sizes=(2048, 1024))
    assert error(model(x), torch.cat([model(part) for part in x.split(100)])) < 6e-3


@pytest.mark.parametrize("rows", [1, 40, 300])
@pytest.mark.parametrize("method", ["wint4", "block_wise_fp8"])
def test_p27_first_use_inside_a_cuda_graph(torch, tmp_path, monkeypatch, method, rows):
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    product_for.cache_clear()
    model, x = model_and_input(torch, method, rows)
    x @ x.T  # cuBLAS itself cannot start inside a capture
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        y = model(x)
    for _ in range(3):
        x.normal_()
        graph.replay()
        assert torch.equal(y, model(x))


@pytest.mark.parametrize("tokens", [1, 8, 512])
def test_experts_in_a_cuda_graph(torch, tokens):
    from qregistry_torch.runtime import RUNTIME, from_array

    problem, *arrays = case("int4", find_device("cuda"), "bfloat16", tokens, (256, 512), 16, 4)
    x, bias, owners = (from_array(arrays[i]).cuda() for i in (0, 2, 3))
    buffers = {name: from_array(array).cuda() for name, array in arrays[1].items()}
    product, graph = product_for(problem, RUNTIME), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        y = product(x, buffers, bias, owners)
    owners.random_(0, 16)
    graph.replay()
    assert error(y, product.reference(x, buffers, bias, owners)) < 6e-3


@pytest.mark.parametrize("rows", [2, 40])
def test_side_streams_in_threads(torch, rows):
    model, x = model_and_input(torch, rows=rows)
    expected = model(x)
    torch.cuda.synchronize()

    def work(_):
        with torch.cuda.stream(torch.cuda.Stream()), torch.no_grad():
            return all(torch.equal(y, expected) for y in [model(x) for _ in range(200)])

    with ThreadPoolExecutor(4) as pool:
        assert all(pool.map(work, range(4)))


@pytest.mark.parametrize("rows", [2, 40])
def test_a_device_that_is_not_current(torch, rows):
    if torch.cuda.device_count() < 2:
        pytest.skip("needs two GPUs")
    model, x = model_and_input(torch, rows=rows, device="cuda:1")
    assert error(model(x), dequantized(model, x)) < 1e-2 and torch.cuda.current_device() == 0


def test_torch_compile_makes_one_graph(torch):
    model, x = model_and_input(torch, rows=64)
    compiled = torch.compile(model, fullgraph=True, dynamic=True)
    compiled(x[:2].clone())
    with torch.compiler.set_stance("fail_on_recompile"):
        for rows in (2, 7, 64):
            assert torch.equal(compiled(x[:rows].clone()), model(x[:rows]))


def test_the_input_gradient(torch):
    model, x = model_and_input(torch, rows=70, sizes=(1000, 520))
    with torch.enable_grad():
        model(x.requires_grad_()).sum().backward()
    assert error(x.grad[-1], model[0].dequantize().sum(0)) < 6e-3


def test_a_result_of_more_than_2_to_the_31_elements(torch):
    model, x = model_and_input(torch, rows=32769, sizes=(16, 65536))
    assert error(model(x)[-3:], dequantized(model, x[-3:])) < 6e-3


def test_cupy_memory_with_torch_blocked():
    pytest.importorskip("cupy")
    here = Path(__file__)
    run_python(here.with_name("on_cupy.py"), env={"PYTHONPATH": str(here.parents[1])})
