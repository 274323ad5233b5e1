"""The kernels for many rows on GPUs other than Hopper, and what layers fall back to."""

import importlib.util
import re
from itertools import cycle
from unittest import mock

import numpy as np
import pytest

pytest.importorskip("triton")
pytest.importorskip("cuda.bindings")

import qregistry as qr
from gpu_fixtures import on
from matmul_cases import SCHEMES, case, tolerance
from matmul_pipelines import assert_right, built
from qregistry.backend import get_backend
from qregistry.kernels import dispatch, matmul_for
from qregistry.kernels.cache import reference as cache
from qregistry.kernels.cache.codec import CacheCodec
from qregistry.kernels.cuda import driver, launch
from qregistry.kernels.dispatch import distance
from qregistry.kernels.matmul import dequantize
from qregistry.kernels.matmul.cuda import check
from qregistry.kernels.matmul.cuda.few_rows import FewRows
from qregistry.kernels.matmul.cuda.tiled import Tiled
from qregistry.kernels.training.operands import operands_for
from qregistry.kernels.training.params import Quantizer
from qregistry.numerics.scheme import CacheScheme
from simulator.machine import machine
from simulator.process import is_simulated

pytestmark = pytest.mark.gpu
simulated = pytest.mark.skipif(not is_simulated(), reason="it needs a GPU of a given kind")

OFF_HOPPER = 80, 89, 100, 120


class Call:
    """A case in a framework's tensors on the GPU, run through the kernel that is chosen for it."""

    def __init__(self, spec, *arguments, backend="torch"):
        like = pytest.importorskip(backend).zeros([1])
        like = like.cuda() if backend == "torch" else like  # Paddle's device is set
        self.runtime = runtime = get_backend(backend)
        self.spec, self.expected = spec, check.reference(spec, *arguments)
        x, buffers, bias, owners = arguments
        self.x, self.bias = runtime.tensor(x, like), runtime.tensor(bias, like)
        self.buffers = {name: runtime.tensor(array, like) for name, array in buffers.items()}
        self.owners = None if owners is None else runtime.tensor(owners, like)

    def __call__(self):
        product = matmul_for(self.spec, self.runtime, self.x)
        return product(self.x, self.buffers, self.bias, self.owners)

    def assert_right(self, y):
        found = self.runtime.array(y.cpu()).astype(np.float32)
        assert distance(found, self.expected) < tolerance(self.spec)


@pytest.mark.parametrize(
    ("name", "gpu", "dtype"),
    list(zip(SCHEMES, cycle(OFF_HOPPER), cycle(("bfloat16", "float16", "bfloat16")))),
    indirect=["gpu"],
)
def test_tiled_takes_every_scheme_on_ragged_shapes(gpu, name, dtype):
    spec, *arguments = case(name, gpu, dtype, 20)
    assert_right(built(Tiled, spec, 20), spec, *arguments)


@on(*OFF_HOPPER, 90)
def test_tiled_splits_k_and_repeats_its_bits(gpu):
    """Each part has more strips than the ring has stages, and the last block is part empty."""
    spec, *arguments = case("int4", gpu, "bfloat16", 70, (130, 10 * 128))
    pipeline = built(Tiled, spec, 70, processors=8)
    assert pipeline.variant.split == 2
    first = assert_right(pipeline, spec, *arguments)
    assert np.array_equal(check.run(pipeline, *arguments), first)


@pytest.mark.parametrize(
    ("gpu", "name"),
    list(zip(OFF_HOPPER, ("int4", "fp8 block a8", "ccq", "mxfp4"), strict=True)),
    indirect=["gpu"],
)
def test_tiled_routes_rows_to_experts(gpu, name):
    spec, *arguments = case(name, gpu, "bfloat16", 30, experts=3)
    assert_right(built(Tiled, spec, 60), spec, *arguments)


@on(80)
@pytest.mark.parametrize("k", [8, 256])
def test_tiled_takes_a_k_shorter_than_its_ring(gpu, k):
    spec, *arguments = case("int4", gpu, "float16", 17, (8, k))
    assert_right(built(Tiled, spec, 17, processors=1), spec, *arguments)


@on(80)
@pytest.mark.parametrize(
    ("name", "experts", "split"), [("int4", 0, 2), ("int3", 0, 1), ("mxfp4", 2, 1)]
)
def test_an_a100_gets_wide_tiles_for_many_rows(gpu, name, experts, split):
    spec, *arguments = case(
        name, gpu, "bfloat16", 70, (200, 384 if split == 1 else 2560), experts, 1
    )
    pipeline = built(Tiled, spec, 70, processors=2 * split)
    if gpu.capability == 80:
        assert (pipeline.variant.block_outputs, pipeline.variant.split) == (256, split)
    assert_right(pipeline, spec, *arguments)


@on(80)
def test_narrow_layers_get_narrow_tiles(gpu):
    spec, *arguments = case("int4", gpu, "float16", 17, (200, 512))
    pipeline = built(Tiled, spec, 17, processors=108)
    assert (pipeline.variant.block_outputs, pipeline.variant.split) == (64, 2)
    assert_right(pipeline, spec, *arguments)


@pytest.mark.parametrize(
    ("gpu", "name", "rows"),
    [(80, "mxfp4", 1), (89, "int4", 16), (100, "int4 g32", 3), (120, "int8", 9)],
    indirect=["gpu"],
)
def test_few_rows_of_a_long_k(gpu, name, rows):
    spec, *arguments = case(name, gpu, "bfloat16", rows, (40, 35 * 128))
    assert_right(built(FewRows, spec, rows, processors=1), spec, *arguments)


@simulated
@pytest.mark.parametrize(
    ("gpu", "name", "dtype", "rows", "last"),
    [
        (80, "int4", "bfloat16", 17, "tiled"),
        (80, "int4 ordered", "bfloat16", 2049, "expand"),
        (80, "int5", "float16", 513, "expand"),
        (89, "mxfp4", "float16", 2049, "expand"),
        (100, "w8a8", "bfloat16", 129, "tcgen05"),
        (100, "int4", "bfloat16", 2049, "expand"),
        (100, "ccq", "float16", 17, "tiled"),
        (120, "int8", "float32", 65, "expand"),
    ],
    indirect=["gpu"],
)
def test_many_rows_reach_their_kernel(gpu, launches, monkeypatch, name, dtype, rows, last):
    call = Call(*case(name, gpu, dtype, rows, (72, 136)))
    call.assert_right(call())
    assert launches[-1][0] == last
    monkeypatch.setattr(dequantize, "PANEL", 64 * 256)
    call.assert_right(call())


@on(80)
def test_a_check_that_finds_no_memory_does_not_demote_its_size_class(gpu, launches, monkeypatch):
    call, device = Call(*case("int4", gpu, "bfloat16", 1)), driver.open_gpu(gpu)

    def refuse(*_):
        raise driver.DriverError("the CUDA driver answered CUDA_ERROR_OUT_OF_MEMORY")

    with monkeypatch.context() as patch:
        patch.setattr(device, "name", "a GPU with no verdicts yet")
        patch.setattr(device, "allocate", refuse)
        with pytest.warns(qr.QuantizationWarning, match="no memory.*dequantize"):
            call.assert_right(call())
    call.assert_right(call())
    assert launches[-1][0] == "few_rows"


def read_cache(gpu, runtime, like):
    codec = CacheCodec(CacheScheme("int8"), 32, 1)
    cache.kernel_for(cache.CacheSpec((codec, codec), 0, gpu, "float16"), runtime, like)


def quantize_operand(gpu, runtime, like):
    operands_for(runtime, gpu, "float16").quantize(like, Quantizer(), ["operand", None], [0, 0])


@pytest.mark.parametrize("use", [read_cache, quantize_operand])
def test_cache_and_training_kernels_return_once_there_is_memory(gpu, launches, monkeypatch, use):
    torch = pytest.importorskip("torch")
    arguments = gpu, get_backend("torch"), torch.ones(32, 32, device="cuda").half()
    with monkeypatch.context() as patch:
        patch.setattr(
            launch, "build", mock.Mock(side_effect=torch.OutOfMemoryError("out of memory"))
        )
        patch.setattr(torch.cuda, "empty_cache", freed := mock.Mock())
        with pytest.warns(qr.QuantizationWarning, match="no memory"):
            use(*arguments)
    assert freed.call_count == 1 and not launches
    use(*arguments)
    assert launches


@on(80)
def test_rechecking_ignores_a_stored_verdict(gpu, launches):
    call = Call(*case("int4", gpu, "bfloat16", 1))
    call()
    launches.clear()
    with dispatch.rechecking() as verdicts:
        call()
    assert [name for name, _ in launches] == ["few_rows", "few_rows"]
    assert verdicts[-1] == ("matmul", "few_rows", None)


@simulated
@on(120)
def test_a_driver_too_old_for_triton_is_named(gpu, monkeypatch):
    device = driver.open_gpu(gpu)

    def refuse(*_):
        raise driver.DriverError("the CUDA driver answered CUDA_ERROR_INVALID_IMAGE")

    for name, value in {"kernels": {}, "load": refuse, "version": 11080}.items():
        monkeypatch.setattr(device, name, value)
    call = Call(*case("int4", gpu, "bfloat16", 1))
    with pytest.warns(qr.QuantizationWarning, match="supports CUDA 11.8") as said:
        call.assert_right(call())
    assert len(said) == 1
    assert re.search("CUDA (12, .* driver 525|13, .* driver 580)", str(said[0].message))


@pytest.mark.parametrize(
    ("name", "rows", "experts"),
    [
        ("int4", 1, 0),
        ("int3 g24", 9, 0),
        ("nvfp4 a4 dynamic", 2, 0),
        ("mxfp4", 1, 3),
        ("int4 ordered", 9, 3),
        ("w4afp8", 9, 3),
    ],
)
def test_without_triton_a_graph_captures_the_fallback(gpu, monkeypatch, name, rows, experts):
    torch, find = pytest.importorskip("torch"), importlib.util.find_spec
    call = Call(*case(name, gpu, "float16", rows, experts=experts))
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: name != "triton" and find(name))
    with pytest.warns(qr.QuantizationWarning, match="needs triton.*dequantize"):
        call()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph), machine.counting() as counted:
        y = call()
    assert not counted.syncs and not counted.bytes["to device"]
    graph.replay()
    call.assert_right(y)


@simulated
@on(75)
@pytest.mark.parametrize(("name", "experts"), [("mxfp4", 0), ("int4 ordered", 3)])
def test_paddle_on_a_t4_gets_array_operations(gpu, paddle_gpu, name, experts):
    call = Call(*case(name, gpu, "float32", 9, experts=experts), backend="paddle")
    with pytest.warns(qr.QuantizationWarning, match="sm_80 or later|only with torch") as said:
        call.assert_right(call())
    assert "dequantize" in str(said[-1].message)
