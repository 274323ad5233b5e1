"""Names, plugins, and what importing costs."""

import shutil
from importlib.metadata import EntryPoint, EntryPoints, entry_points

import pytest

import qregistry as qr
from qregistry.base import registry
from qregistry.config.base import METHODS
from support import DATA, ROOT, error, run_python, tiny_model


@pytest.fixture
def register():
    added = []
    yield lambda name: added.append(name) or qr.register(name)
    for name in added:
        METHODS.remove(name)


def registry_with(monkeypatch, **paths):
    """The installed methods, and these."""
    added = [EntryPoint(name, path, METHODS.group) for name, path in paths.items()]
    points = EntryPoints([*entry_points(group=METHODS.group), *added])
    monkeypatch.setattr(registry, "_entry_points", lambda: points)
    return registry.Registry("method", METHODS.group, METHODS.base)


def test_every_built_in_name_loads_its_class():
    assert len(METHODS.names()) >= 20
    for name in METHODS.names():
        assert METHODS.name_of(qr.get_quantization_config(name)) == name


def test_a_broken_plugin_breaks_only_its_own_name(monkeypatch):
    methods = registry_with(monkeypatch, absent="no_such_module:Config", wrong="json:loads")
    assert methods.get("WINT4").__name__ == "WINT4Config"
    with pytest.raises(qr.QuantizationError, match="'absent'.*No module named 'no_such_module'"):
        methods.get("absent")
    with pytest.raises(qr.QuantizationError, match="'wrong'.*not a QuantConfig"):
        methods.get("wrong")
    with pytest.warns(qr.QuantizationWarning, match="fails to load"):
        assert len(methods.values()) == len(methods.names()) - 2


def test_a_duplicate_name_is_an_error_naming_both_owners(monkeypatch):
    with pytest.raises(qr.QuantizationError, match="both qregistry .*and .*other:Config"):
        registry_with(monkeypatch, Wint4="other:Config").get("wint4")
    with pytest.raises(qr.QuantizationError, match=f"both qregistry .*and {__name__}"):
        qr.register("wint4")(type("Mine", (qr.QuantConfig,), {"__module__": __name__}))


def test_the_decorator_and_a_plugin_inside_mix_quant(register, framework, rng):
    @register("my_int6")
    class Int6(qr.QuantConfig):
        def scheme(self, layer):
            return qr.Scheme(qr.Grid("int6", (1, 32)))

    assert "my_int6" in qr.QUANTIZATION_METHODS
    weight = rng.standard_normal((16, 64))
    spec = {"quantization": "mix_quant", "dense_quant_type": "My-Int6"}
    assert 0.01 < error(qr.quantize(framework.linear(weight), spec).dequantize(), weight) < 0.03


def test_a_plugin_may_bring_its_own_linear_method(register, tmp_path):
    torch = pytest.importorskip("torch")

    class Halved(qr.LinearMethod):
        def process_weights_after_loading(self, layer):
            layer.weight.data = layer.weight.data.half()

        def apply(self, layer, x):
            return torch.nn.functional.linear(x, layer.weight.float(), layer.bias)

    @register("halved")
    class HalvedConfig(qr.QuantConfig):
        def get_quant_method(self, layer, prefix=""):
            return Halved()

    model, ids = tiny_model(), torch.arange(9)[None]
    model.save_pretrained(tmp_path)
    for spec in ("halved", {"quantization": "wint8", "rules": {"mlp": "halved"}}):
        loaded = qr.load(tmp_path, spec, device="cpu")
        assert loaded.model.layers[0].mlp.up_proj.weight.dtype == torch.float16
        assert loaded.lm_head.weight.dtype == torch.float32
        assert 0 < error(loaded(ids).logits, model(ids).logits) < 0.02


def test_an_installed_plugin_works_in_a_fresh_process(tmp_path):
    source = shutil.copytree(ROOT / "examples" / "plugin", tmp_path / "plugin")
    run_python("-m", "pip", "install", "--no-deps", "--target", tmp_path / "site", source)
    env = {"PYTHONPATH": str(tmp_path / "site")}
    listing = run_python("-m", "qregistry", "methods", env=env)
    assert any("my_int3" in line and "qregistry-int3" in line for line in listing.splitlines())
    check = "import qregistry as qr; qr.testing.check_method('my_int3')"
    run_python("-c", check, env=env)


HEAVY = ("torch", "paddle", "transformers", "numba", "triton", "huggingface_hub", "onnx")


def test_explain_and_read_weight_import_no_framework():
    folder = DATA / "checkpoints" / "awq-gemm"
    code = f"""
import contextlib, sys, qregistry as qr
from qregistry.cli import main
assert not [m for m in sys.modules if m.startswith("qregistry.methods.")]
with contextlib.suppress(SystemExit):
    main(["explain", {str(folder)!r}])
assert "ml_dtypes" not in sys.modules
qr.read_weight({str(folder)!r}, "model.layers.0.mlp.up_proj")
print([m for m in {HEAVY} if m in sys.modules])
"""
    assert run_python("-c", code).splitlines()[-2:][1] == "[]"


@pytest.mark.parametrize(("omp", "expected"), [(None, "all"), ("1", "1")])
def test_paddle_needs_no_torch_and_does_not_cost_us_the_cores(omp, expected, monkeypatch):
    pytest.importorskip("paddle")
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    code = """
import os, sys
sys.modules["torch"] = None
import paddle, qregistry as qr
layer = qr.quantize(paddle.nn.Linear(64, 64), "wint4")
layer(paddle.ones([1, 64]))
import numba
print(numba.get_num_threads(), len(os.sched_getaffinity(0)))
"""
    used, cores = run_python("-c", code, env=omp and {"OMP_NUM_THREADS": omp}).split()[-2:]
    assert used == (cores if expected == "all" else expected)


def test_kernels_follow_torchs_thread_count_and_leave_it_alone(monkeypatch):
    pytest.importorskip("torch")
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    code = """
import numba, torch, qregistry as qr
torch.set_num_threads(1)
qr.quantize(torch.nn.Linear(64, 64), "wint4")(torch.ones(1, 64))
print(numba.get_num_threads(), torch.get_num_threads())
"""
    assert run_python("-c", code).split() == ["1", "1"]


def test_a_missing_framework_says_what_to_install(monkeypatch):
    monkeypatch.setattr("importlib.util.find_spec", lambda name: None)
    for backend in (None, "paddle"):
        with pytest.raises(qr.QuantizationError, match="not installed.*pip install"):
            qr.load(DATA / "checkpoints" / "awq-gemm", backend=backend)
