"""The matrix kernels under torch's layers, streams, graphs and autograd."""

import copy
from concurrent.futures import ThreadPoolExecutor
from itertools import pairwise
from unittest import mock

import pytest

import qregistry as qr
from gpu_fixtures import on, sized
from matmul_cases import ROUNDING, case
from qregistry.backend import get_backend
from qregistry.kernels import dispatch, matmul_for
from qregistry.kernels.cuda.driver import open_gpu
from qregistry.kernels.matmul.reference import MatmulKernel
from support import error

pytestmark = pytest.mark.gpu


@pytest.fixture
def torch(gpu):
    torch = pytest.importorskip("torch")
    torch.manual_seed(0)
    with torch.no_grad():
        yield torch


def model_and_input(
    torch, method="wint4", rows=4, device="cuda", sizes=(1536, 256, 128), dtype="bfloat16"
):
    dtype = getattr(torch, dtype)
    layers = [torch.nn.Linear(k, n) for k, n in pairwise(sizes)]
    model = qr.quantize(torch.nn.Sequential(*layers).to(device, dtype), method)
    return model, torch.randn(rows, sizes[0], device=device, dtype=dtype)


def dequantized(model, x):
    for layer in model:
        x = x.float() @ layer.dequantize().T + layer.bias
    return x


@pytest.mark.parametrize(
    ("gpu", "dtype", "rows"),
    [(90, "bfloat16", 1), (90, "float16", 17), (90, "float32", 1), (80, "bfloat16", 17)],
    indirect=["gpu"],
)
def test_a_layer_reaches_its_kernel(torch, gpu, launches, dtype, rows):
    model, x = model_and_input(torch, rows=rows, sizes=(256, 80), dtype=dtype)
    model(x)
    launches.clear()
    y = model(x)
    many = "many_rows" if gpu.capability == 90 else "tiled"
    expected = "portable" if dtype == "float32" else "few_rows" if rows == 1 else many
    assert [name for name, _ in launches] == [expected]
    assert error(y, dequantized(model, x)) < 6e-3
    assert model(x[:0]).shape == (0, 80)


def test_unaligned_inputs_and_their_gradient(torch, launches):
    model, x = model_and_input(torch, "wint8", rows=3, sizes=(256, 80))
    x = x.flatten()[1:513].view(2, 256).requires_grad_()
    with torch.enable_grad():
        y = model(x)
        y.sum().backward()
    assert {"transform", "few_rows", "gradient"} <= set(dict(launches))
    assert error(y, dequantized(model, x)) < 6e-3
    assert error(x.grad[0], model[0].dequantize().sum(0)) < 6e-3


def scaled_mm(a, b, scale_a, scale_b, out_dtype):
    """torch's operator on Hopper, with the shapes and strides that it demands there."""
    (m, k), n = a.shape, b.shape[1]
    assert a.stride() == (k, 1) and b.stride() == (1, k) and n % 16 == 0
    if scale_a.shape == (m, 1):
        assert scale_b.shape == (1, n) and scale_a.is_contiguous() and scale_b.is_contiguous()
    else:
        assert scale_a.stride() == (1, m) and scale_b.stride() == (1, k // 128) and m % 4 == 0
        scale_a = scale_a.repeat_interleave(128, 1)
        scale_b = scale_b.repeat_interleave(128, 0).repeat_interleave(128, 1)
    return ((a.float() * scale_a) @ (b.float() * scale_b)).to(out_dtype)


@pytest.mark.parametrize("method", ["wfp8afp8", "block_wise_fp8"])
def test_many_rows_of_fp8_go_to_the_vendor_if_it_takes_them(torch, gpu, monkeypatch, method):
    monkeypatch.setattr(torch.version, "cuda", sized(torch.version.cuda, "12.9"))
    if not get_backend("torch").has_scaled_matmul(gpu, blocks=True):
        pytest.skip("cuBLAS takes both kinds of scales only on sm_90, from CUDA 12.9")
    model, x = model_and_input(torch, method, 129, sizes=(512, 256))
    with mock.patch("torch._scaled_mm", side_effect=sized(torch._scaled_mm, scaled_mm)) as vendor:
        theirs = model(x)
        vendor.side_effect = RuntimeError("this cuBLAS is too old")
        with pytest.warns(qr.QuantizationWarning, match="cuBLAS"):
            ours = model(x)
        assert torch.equal(model(x), ours) and vendor.call_count == 2
    assert error(theirs, ours) < sized(6e-3, 4e-3)


@pytest.mark.parametrize("rows", sized([1, 40, 300], [1, 40]))
@pytest.mark.parametrize("method", ["wint4", "block_wise_fp8"])
def test_first_use_inside_a_cuda_graph(torch, method, rows):
    model, x = model_and_input(torch, method, rows)
    x @ x.T  # cuBLAS itself cannot start inside a capture
    graph = torch.cuda.CUDAGraph()
    with dispatch.rechecking() as verdicts, torch.cuda.graph(graph):
        y = model(x)
    assert verdicts and not any(verdict.reason for verdict in verdicts)
    for _ in range(3):
        x.normal_()
        graph.replay()
        assert torch.equal(y, model(x))


@pytest.mark.parametrize("tokens", [1, 8, sized(512, 64)])
def test_experts_in_a_cuda_graph(torch, gpu, tokens):
    from qregistry_torch_core.runtime import RUNTIME, from_array

    spec, *arrays = case("int4", gpu, "bfloat16", tokens, (72, 256), 16, 4)
    x, bias, owners = (from_array(arrays[i]).cuda() for i in (0, 2, 3))
    buffers = {name: from_array(array).cuda() for name, array in arrays[1].items()}
    product, graph = matmul_for(spec, RUNTIME, x), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        y = product(x, buffers, bias, owners)
    owners.random_(0, 16)
    graph.replay()
    assert error(y, MatmulKernel(spec, RUNTIME)(x, buffers, bias, owners)) < 6e-3


def test_streams_and_graphs_have_their_own_counters(torch, gpu):
    counters, (one, other) = open_gpu(gpu).counters, (torch.cuda.Stream() for _ in range(2))
    addresses = [counters(stream.cuda_stream) for stream in (one, other, one)]
    x = torch.zeros(1, device="cuda")
    with torch.cuda.graph(torch.cuda.CUDAGraph(), stream=one):
        x += 1  # torch warns of an empty graph
        captured = counters(one.cuda_stream)
    assert addresses[0] == addresses[2] and len({*addresses, captured}) == 3


@pytest.mark.parametrize("rows", [2, 40])
def test_side_streams_in_threads(torch, rows):
    model, x = model_and_input(torch, rows=rows)
    expected = model(x)
    torch.cuda.synchronize()

    def work(_):
        with torch.cuda.stream(torch.cuda.Stream()), torch.no_grad():
            return all(torch.equal(y, expected) for y in [model(x) for _ in range(sized(200, 2))])

    with ThreadPoolExecutor(4) as pool:
        assert all(pool.map(work, range(4)))


@pytest.mark.parametrize("rows", [2, 40])
def test_a_device_that_is_not_current(torch, rows):
    if torch.cuda.device_count() < 2:
        pytest.skip("needs two GPUs")
    model, x = model_and_input(torch, rows=rows, device="cuda:1")
    assert error(model(x), dequantized(model, x)) < 1e-2 and torch.cuda.current_device() == 0


@pytest.mark.parametrize(
    ("traced_on", "compiler"), sized([("cpu", "eager"), ("cuda", "inductor")], [("cpu", "eager")])
)
def test_torch_compile_makes_one_graph_that_runs_on_the_gpu(torch, traced_on, compiler):
    """Dynamo traces nothing under a dispatch mode, which the simulated device is."""
    graphs, calls = [], []

    def backend(graph, examples):
        graphs.append(graph)
        compiled = torch._dynamo.lookup_backend(compiler)(graph, examples)
        return lambda *inputs: calls.append(inputs) or compiled(*inputs)

    with torch.utils._python_dispatch._disable_current_modes():
        model, x = model_and_input(torch, rows=64, device=traced_on)
        compiled = torch.compile(model, fullgraph=True, dynamic=True, backend=backend)
        for rows in (2, 7, 64):
            assert torch.equal(compiled(x[:rows].clone()), model(x[:rows]))
    [graph], model = graphs, copy.deepcopy(model).cuda()
    for rows, inputs in zip((2, 7, 64), calls, strict=True):
        [found] = graph(*(each.cuda() if torch.is_tensor(each) else each for each in inputs))
        assert found.is_cuda and torch.equal(found, model(x[:rows].cuda()))


@on(90, 80, 100)
@pytest.mark.parametrize("dtype", ["bfloat16", "float32"])
def test_the_input_gradient(torch, dtype):
    model, x = model_and_input(torch, rows=70, sizes=(200, 136), dtype=dtype)
    with torch.enable_grad():
        model(x.requires_grad_()).sum().backward()
    assert error(x.grad[-1], model[0].dequantize().sum(0)) < ROUNDING[dtype]


def test_a_very_large_result(torch):
    """On a real GPU it has more than 2^31 elements."""
    model, x = model_and_input(torch, rows=sized(32769, 65), sizes=(16, sized(65536, 4096)))
    assert error(model(x)[-3:], dequantized(model, x[-3:])) < 6e-3
