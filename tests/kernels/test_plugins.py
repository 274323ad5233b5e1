"""Kernels from other packages: how they are chosen, checked and contained."""

import os
import shutil
import sys
from importlib.metadata import EntryPoint, EntryPoints, entry_points

import numpy as np
import pytest

import qregistry as qr
from qregistry.backend import get_backend
from qregistry.base import registry
from qregistry.kernels import (
    KERNELS,
    Kernel,
    KernelFailure,
    MatmulKernel,
    candidates,
    dispatch,
    problem_for,
)
from qregistry.kernels.matmul import choice
from qregistry.kernels.runtime import Device
from qregistry.layout import Layout
from qregistry.numerics.elements import ELEMENTS, SmallFloat
from qregistry.testing import check_kernel
from support import ROOT, error, run_python, tiny_model

CPU, H100 = Device(), Device("cuda", 0, 90)


class Right(Kernel):
    elements = ("int8",)
    matmul = MatmulKernel

    def applies(self, spec):
        return True

    def build(self, spec, runtime):
        return self.matmul(spec, runtime)


class DropsTheBias(MatmulKernel):
    def __call__(self, x, buffers, bias, experts=None):
        return super().__call__(x, buffers, None, experts)


class DoublesTheGradient(MatmulKernel):
    def input_gradient(self, dy, buffers, experts=None):
        return super().input_gradient(dy, buffers, experts) * 2


class ReturnsFloat64(MatmulKernel):
    def __call__(self, x, buffers, bias, experts=None):
        y = self.runtime.array(super().__call__(x, buffers, bias, experts))
        return self.runtime.tensor(y, x, "float64")


def fail(*arguments):
    raise KernelFailure("it was asked to fail")


@pytest.fixture
def register(monkeypatch):
    """`register(name, **attributes)` adds a kernel that is right but for these attributes."""
    before = set(KERNELS.names())
    monkeypatch.setattr(choice, "_broken", set())
    dispatch.forget()
    yield lambda name, **attributes: KERNELS.register(name)(type(name, (Right,), attributes))
    for name in set(KERNELS.names()) - before:
        KERNELS.remove(name)
    dispatch.forget()


def spec_of(method, device=CPU, activations="auto"):
    scheme = qr.resolve(method).scheme_for("proj", (64, 128)).for_dtype("float16")
    return problem_for(Layout.plan(scheme, (64, 128)), device, "float16", activations)


def names(spec):
    return [kernel.name for kernel in candidates(spec)]


def assert_layers_are_right(framework, rng, method="wint8"):
    for k in (64, 128):
        weight, x = rng.standard_normal((2, 32, k), np.float32)
        layer = qr.quantize(framework.linear(weight), method)
        assert error(layer(framework.tensor(x)), x @ weight.T) < 0.01


def test_priority_orders_the_kernels_and_elements_select_them(register):
    register("second")
    register("first", priority=101)
    register("late", priority=-1)
    assert names(spec_of("wint8")) == ["first", "second", "cpu", "late", "reference"]
    assert names(spec_of("wint4")) == ["cpu", "reference"]


def test_the_best_kernel_says_whether_inputs_are_quantized(register):
    assert not spec_of("fp8").quantize_inputs and spec_of("fp8", H100).quantize_inputs
    register("fp8", elements=("e4m3",), quantizes_inputs=lambda self, spec: spec.device == CPU)
    assert spec_of("fp8").quantize_inputs and not spec_of("fp8", H100).quantize_inputs
    assert not spec_of("fp8", activations="a16").quantize_inputs


def test_a_kernel_for_float_inputs_keeps_its_narrow_weights(register):
    register("exact", elements=("int4",), applies=lambda self, spec: not spec.quantize_inputs)
    assert names(spec_of("wint4"))[0] == "exact"


@pytest.mark.parametrize(
    ("fault", "reason"),
    [
        ({"matmul": DropsTheBias}, "results differ from the reference"),
        ({"matmul": DoublesTheGradient}, "input gradients differ from the reference"),
        ({"matmul": ReturnsFloat64}, "results are float64"),
        ({"build": fail}, "asked to fail; falling back to the slower cpu kernel"),
        ({"refusal": lambda self, spec: "it needs AMX"}, "needs AMX"),
        ({"applies": fail}, "left out: it was asked to fail"),
    ],
)
def test_a_broken_kernel_costs_one_warning(register, framework, rng, fault, reason):
    register("broken", **fault)
    with pytest.warns(qr.QuantizationWarning, match=f"broken kernel .*{reason}") as said:
        assert_layers_are_right(framework, rng)
    assert [each.category for each in said].count(qr.QuantizationWarning) == 1


def test_a_kernel_that_does_not_import_costs_one_warning(register, monkeypatch):
    absent = EntryPoint("absent", "no_such_module:Kernel", KERNELS.group)
    points = EntryPoints([*entry_points(group=KERNELS.group), absent])
    monkeypatch.setattr(registry, "_entry_points", lambda: points)
    monkeypatch.setattr(choice, "KERNELS", registry.Registry("kernel", KERNELS.group, Kernel))
    with pytest.warns(qr.QuantizationWarning, match="No module named 'no_such_module'") as said:
        assert [names(spec_of(method))[0] for method in ("wint4", "wint8")] == ["cpu", "cpu"]
    assert len(said) == 1


def test_a_new_element_type_reaches_only_kernels_that_decode_it(register, monkeypatch, rng):
    ml_dtypes, torch = pytest.importorskip("ml_dtypes"), pytest.importorskip("torch")
    e5m2 = SmallFloat("e5m2", 8, 57344.0, mantissa=2, min_exponent=-14)
    monkeypatch.setitem(ELEMENTS, "e5m2", e5m2)
    codes = rng.integers(0, 0x7C, (8, 128), np.uint8)
    weight = qr.QuantizedWeight(qr.Scheme(qr.Grid("e5m2")), codes, np.ones((8, 1), np.float32))
    layout = Layout.of(weight)
    buffers = {name: torch.from_numpy(array) for name, array in layout.pack(weight).items()}
    spec, x = problem_for(layout, CPU, "float32", "auto"), torch.eye(128)
    assert names(spec) == names(problem_for(layout, H100, "float16", "auto")) == ["reference"]
    with pytest.warns(qr.QuantizationWarning, match="none has a decoder for e5m2"):
        y = choice.matmul_for(spec, get_backend("torch"), x)(x, buffers, None)
    np.testing.assert_array_equal(y.T, codes.view(ml_dtypes.float8_e5m2).astype(np.float32))
    register("wide_range", elements=("e5m2",))
    assert choice.matmul_for(spec, get_backend("torch"), x) and names(spec)[0] == "wide_range"


def test_check_kernel_passes_ours():
    check_kernel("cpu", ["wint4", "w8a8"])


@pytest.mark.gpu
def test_check_kernel_passes_ours_on_a_gpu(gpu, monkeypatch):
    for name, value in {"SHAPES": [(64, 128)], "ROWS": (1,), "EXPERTS": (0,)}.items():
        monkeypatch.setattr(f"qregistry.testing.kernels.{name}", value)
    pytest.importorskip("torch")
    check_kernel("gluon", ["wint4"], "torch", "cuda")


class IgnoresRouting(MatmulKernel):
    def __call__(self, x, buffers, bias, experts=None):
        return super().__call__(x, buffers, bias, None if experts is None else experts * 0)


@pytest.mark.parametrize(
    ("fault", "reason"),
    [
        ({"matmul": IgnoresRouting}, "results differ .*experts=3"),
        ({"elements": ("e5m2",)}, "applies to none"),
        ({"refusal": lambda self, spec: "it needs AMX"}, "refuses to run: it needs AMX"),
    ],
)
def test_check_kernel_catches_a_wrong_one(register, fault, reason):
    register("wrong", **fault)
    with pytest.raises(AssertionError, match=reason):
        check_kernel("wrong")


USE_THE_EXAMPLE = """
import contextlib, io, sys, qregistry as qr
from qregistry.cli import main

folder = sys.argv[1]
with contextlib.suppress(SystemExit), contextlib.redirect_stdout(io.StringIO()) as out:
    main(["explain", folder, "-q", "wint8", "--device", "cpu", "--json"])
assert '"kernel": "numpy_int8"' in out.getvalue() and "numba" not in sys.modules

import torch, transformers, qregistry_numpy_int8 as plugin

shapes, call = set(), plugin.NumpyInt8Matmul.__call__
plugin.NumpyInt8Matmul.__call__ = lambda s, x, *a: shapes.add(x.shape[0]) or call(s, x, *a)
floats = transformers.AutoModelForCausalLM.from_pretrained(folder)
ids = torch.arange(3, 10)[None]
expected = floats(ids).logits
for model in (qr.load(folder, "wint8", "torch", "cpu"), qr.quantize(floats, "wint8")):
    shapes.clear()
    print(float((model(ids).logits - expected).norm() / expected.norm()))
    assert 7 in shapes
qr.testing.check_kernel("numpy_int8", backend="torch")
"""


def test_the_example_works_in_a_fresh_process(tmp_path):
    tiny_model().save_pretrained(tmp_path / "model")
    source = shutil.copytree(ROOT / "examples" / "kernel", tmp_path / "kernel")
    run_python("-m", "pip", "install", "--no-deps", "--target", tmp_path / "site", source)
    path = os.pathsep.join([str(tmp_path / "site"), *sys.path])
    arguments = "-c", USE_THE_EXAMPLE, tmp_path / "model"
    loaded, quantized = map(float, run_python(*arguments, env={"PYTHONPATH": path}).split())
    assert 0 < loaded < 0.02 and 0 < quantized < 0.02
