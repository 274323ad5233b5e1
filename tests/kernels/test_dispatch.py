"""Falling back warns once for each cause, and a lack of memory is never held against a kernel."""

import importlib.util
from pathlib import Path
from unittest import mock

import numpy as np
import pytest

import qregistry as qr
from qregistry.backend import get_backend
from qregistry.kernels import candidates, dispatch, matmul_for
from qregistry.kernels.cache import reference as cache
from qregistry.kernels.cache.codec import CacheCodec
from qregistry.kernels.dispatch import Candidate, Dispatcher, KernelFailure, Verdict
from qregistry.kernels.matmul import builtin
from qregistry.kernels.matmul.reference import MatmulSpec
from qregistry.kernels.runtime import Device
from qregistry.kernels.training.operands import operands_for
from qregistry.layout import Layout
from qregistry.numerics.scheme import CacheScheme, Grid, Scheme

torch = pytest.importorskip("torch")

T4, A100, ROCM = Device("cuda", 0, 75), Device("cuda", 0, 80), Device("rocm")
NO_MEMORY = [
    RuntimeError("the CUDA driver answered CUDA_ERROR_OUT_OF_MEMORY"),
    torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2.00 MiB."),
    RuntimeError("CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate(handle)`"),
    MemoryError("ResourceExhaustedError"),
]


@pytest.fixture(autouse=True)
def afresh():
    dispatch.forget()
    yield
    dispatch.forget()


def matmul_problem(device, n=64):
    return MatmulSpec(Layout.plan(Scheme(Grid("int4")), (n, 128)), device, "float16", False)


def matmul(device, n):
    with mock.patch.object(builtin.Plain, "needs_check", False):  # that GPU is not here
        return matmul_for(matmul_problem(device, n), get_backend("torch"), torch.zeros(1))


def kv_cache(device, n):
    codec = CacheCodec(CacheScheme("int8"), n, 1)
    spec = cache.CacheSpec((codec, codec), 1, device, "float16")
    return cache.kernel_for(spec, get_backend("torch"), torch.zeros(1))


def training(device, n):
    return operands_for(get_backend("torch"), device, "float32" if n == 64 else "bfloat16")


def uninstall(monkeypatch, package):
    find = importlib.util.find_spec
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: name != package and find(name))


def choose(dispatcher, build, runtime=None, key=0):
    each = Candidate("fast", build), Candidate("slow", lambda: "slow")
    return dispatcher.choose(key, each, A100, runtime)


@pytest.mark.parametrize("operation", [matmul, kv_cache, training])
@pytest.mark.parametrize(
    ("device", "missing", "reason"),
    [(T4, None, "sm_80 or later"), (ROCM, None, "NVIDIA"), (A100, "triton", "needs triton")],
)
def test_a_gpu_without_the_fast_kernels_warns_once(monkeypatch, operation, device, missing, reason):
    pytest.importorskip("triton")
    uninstall(monkeypatch, missing)
    with pytest.warns(qr.QuantizationWarning, match=f"{reason}.*falling back") as said:
        operation(device, 64)
        operation(device, 128)
    assert len(said) == 1


@pytest.mark.parametrize("operation", [matmul, kv_cache])
def test_a_cpu_without_numba_warns_once(monkeypatch, operation):
    uninstall(monkeypatch, "numba")
    with pytest.warns(qr.QuantizationWarning, match="needs numba.*reference") as said:
        operation(Device(), 64)
        operation(Device(), 128)
    assert len(said) == 1


@pytest.mark.parametrize(
    ("device", "missing", "kernel"),
    [
        (A100, None, "gluon"),
        (A100, "cuda.bindings", "plain"),
        (T4, None, "plain"),
        (ROCM, None, "plain"),
        (ROCM, "triton", "dequantize"),
        (Device("mps"), None, "dequantize"),
    ],
)
def test_no_gpu_gets_the_reference(monkeypatch, device, missing, kernel):
    pytest.importorskip("cuda.bindings")
    uninstall(monkeypatch, missing)
    assert candidates(matmul_problem(device))[0].name == kernel


def test_each_cause_warns_and_its_details_do_not():
    dispatcher = Dispatcher("matmul")
    with pytest.warns(qr.QuantizationWarning) as said:
        for reason in ("it is wrong (by 0.3)", "it is wrong (by 0.5)", "it does not compile"):
            choose(dispatcher, mock.Mock(side_effect=KernelFailure(reason)), key=reason)
    assert ["compile" in str(warning.message) for warning in said] == [False, True]


@pytest.mark.parametrize("error", NO_MEMORY)
def test_a_check_that_lacks_memory_frees_the_cache_and_is_tried_again(error):
    runtime, build = mock.Mock(), mock.Mock(side_effect=[error, "fast"])
    assert choose(Dispatcher("matmul"), build, runtime) == "fast"
    runtime.release_memory.assert_called_once_with(A100)


def test_a_lack_of_memory_is_not_remembered_but_a_failure_is():
    dispatcher = Dispatcher("matmul")
    build = mock.Mock(side_effect=[*NO_MEMORY[:2], "fast", KernelFailure("it is wrong")])
    with pytest.warns(qr.QuantizationWarning, match="no memory"):
        assert choose(dispatcher, build, mock.Mock()) == "slow"
    assert [choose(dispatcher, build) for _ in range(2)] == ["fast", "fast"]
    with pytest.warns(qr.QuantizationWarning, match="it is wrong"):
        assert [choose(dispatcher, build, key=1) for _ in range(2)] == ["slow", "slow"]
    assert build.call_count == 4


@pytest.mark.parametrize(
    ("found", "tolerance", "reason"),
    [
        ([[3, 4], [0, 1e-3]], 0.1, "by 0.5"),  # a small row counts as much as a large one
        ([[3, 4], [0, np.nan]], 0.1, "by nan"),
        ([[3, 4.001], [0, 2e-3]], 0, "by 0.0002"),
        ([[3, 4]], 0.1, "in shape"),
    ],
)
def test_a_check_holds_each_row_to_the_reference(found, tolerance, reason):
    expected = np.array([[3, 4], [0, 2e-3]])
    dispatch.compare("results", expected * (1 + tolerance / 2), expected, tolerance)
    with pytest.raises(dispatch.Mismatch, match=reason):
        dispatch.compare("results", np.array(found), expected, tolerance)


def test_numbas_cache_is_renewed_when_a_decoder_changes(monkeypatch):
    pytest.importorskip("numba")
    from qregistry.kernels.cpu.compiling import source_digest
    from qregistry.kernels.matmul.cpu import decoders

    before, read = source_digest(), Path.read_bytes
    edited = Path(decoders.__file__)
    monkeypatch.setattr(Path, "read_bytes", lambda path: b"" if path == edited else read(path))
    assert source_digest.__wrapped__() != before


def test_rechecking_lists_verdicts_and_leaves_the_choices_alone():
    dispatcher = Dispatcher("matmul")
    build = mock.Mock(side_effect=["fast", KernelFailure("it is wrong")])
    choose(dispatcher, build)
    with dispatch.rechecking() as verdicts:
        assert choose(dispatcher, build) == "slow"
    assert verdicts == [Verdict("matmul", "fast", "it is wrong"), Verdict("matmul", "slow", None)]
    assert choose(dispatcher, build) == "fast"


@pytest.mark.parametrize(
    ("version", "capability", "lent"),
    [("2.11.0+cu128", 89, False), ("2.9.1", 89, False), ("2.12.0", 89, True), ("2.9.1", 90, True)],
)
def test_row_wise_fp8_is_not_lent_where_it_ignores_the_stream(version, capability, lent):
    with mock.patch.object(torch, "__version__", version):
        found = get_backend("torch").has_scaled_matmul(Device("cuda", 0, capability), blocks=False)
    assert found == lent


@pytest.mark.parametrize(
    ("cuda", "capability", "lent"), [("12.8", 90, False), ("13.0", 90, True), ("13.0", 89, False)]
)
def test_block_fp8_is_lent_only_where_cublas_has_it(cuda, capability, lent):
    with mock.patch.object(torch.version, "cuda", cuda):
        found = get_backend("torch").has_scaled_matmul(Device("cuda", 0, capability), blocks=True)
    assert found == lent
