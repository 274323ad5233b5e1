"""`qregistry selftest`: its processes, its results and its report."""

import ctypes
import importlib.util
import json
import subprocess
import sys
import time
import warnings
from functools import partial
from pathlib import Path

import numpy as np
import pytest

import qregistry as qr
from qregistry.bench import timing
from qregistry.kernels import dispatch, quantizing
from qregistry.selftest import Setup, kernels, plan, setup, speeds
from qregistry.selftest.checks import Check
from qregistry.selftest.processes import run_checks
from simulator.machine import machine
from simulator.process import is_simulated
from support import TINY_SIZES

PASS = partial(dict, answer=42)
HANG = partial(time.sleep, 600)
SEGFAULT = partial(ctypes.string_at, 0)


@pytest.fixture
def small(monkeypatch):
    """Sizes for which a simulated GPU takes seconds."""
    for name, value in {"SHAPE": (64, 256), "CACHED_TOKENS": 20, "TRAINING_ROWS": 32}.items():
        monkeypatch.setattr(kernels, name, value)
    monkeypatch.setattr(kernels, "MODEL", TINY_SIZES | {"num_hidden_layers": 1})
    monkeypatch.setattr(quantizing, "MIN_VALUES", 0)
    monkeypatch.setattr(plan, "METHODS", ("wint4", "block_wise_fp8"))
    monkeypatch.setattr(plan, "ROWS", (1, 30))
    monkeypatch.setattr(plan, "TOKENS", (1,))
    monkeypatch.setattr(speeds, "SHAPES", dict.fromkeys(("cpu", "cuda"), (64, 128)))
    monkeypatch.setattr(speeds, "MODELS", dict.fromkeys(("cpu", "cuda"), kernels.MODEL))
    monkeypatch.setattr(speeds, "ROWS", (1,))
    monkeypatch.setattr(speeds, "TOKENS", 4)
    monkeypatch.setattr(timing, "ROUNDS", 1)
    monkeypatch.setattr(timing, "MAX_COPIES", {"cpu": 2, "cuda": 2})
    monkeypatch.setattr(timing, "_ballast", lambda: np.ones(8))
    yield
    setup._testbed.cache_clear()
    dispatch.forget()
    if "paddle" in sys.modules:
        sys.modules["paddle"].set_device("cpu")


@pytest.fixture
def in_process(small, monkeypatch):
    """The command's checks run here, where the small sizes and planted faults are."""
    monkeypatch.setattr(plan, "run_checks", lambda checks, *limits: map(Check.judge, checks))


def outcomes(report):
    return {(check["part"], check["name"]): check for check in json.loads(report)["checks"]}


def test_a_crash_an_exit_and_an_error_are_results_and_the_rest_goes_on():
    runs = {"before": PASS, "segfault": SEGFAULT, "exit": partial(sys.exit, "no device")}
    checks = [Check("first", name, run) for name, run in (runs | {"after": PASS}).items()]
    checks += [Check("second", "error", partial(int, "x")), Check("peer", "crash", SEGFAULT, True)]
    results = {result.name: result for result in run_checks(checks, 3, 120, 60)}
    assert {name: result.status for name, result in results.items()} == {
        **dict.fromkeys(("before", "after"), "passed"),
        **dict.fromkeys(("segfault", "exit", "error"), "failed"),
        "crash": "unavailable",
    }
    assert results["after"].found == {"answer": 42}
    assert "Segmentation fault" in results["segfault"].reason
    assert "exit status 1): no device" in results["exit"].reason
    assert results["error"].reason.startswith("ValueError")


def test_a_hang_is_ended_with_the_processes_that_it_started(tmp_path):
    script = f"echo $$ > {tmp_path}/pid; exec sleep 600"
    hang = Check("part", "hang", partial(subprocess.run, ["sh", "-c", script]))
    first, second = run_checks([hang, Check("part", "after", PASS)], 1, 120, 5)
    assert (first.status, first.reason) == ("failed", "it did not finish in 5 s")
    assert second.status == "passed"
    state = Path("/proc", (tmp_path / "pid").read_text().strip(), "stat")
    assert not state.exists() or state.read_text().split()[2] == "Z"


def test_what_the_deadline_leaves_undone_has_failed():
    checks = [Check("a", "hang", HANG), Check("a", "next", PASS), Check("b", "waiting", PASS)]
    results = list(run_checks(checks, 1, 0.3, 600))
    assert sorted(result.name for result in results) == ["hang", "next", "waiting"]
    assert {result.status for result in results} == {"failed"}


def test_a_warning_of_a_fallback_is_no_pass():
    warn = partial(warnings.warn, "falling back", qr.QuantizationWarning)
    result = Check("part", "name", warn).judge()
    assert (result.status, result.reason) == ("failed", "falling back")


def test_the_command_runs_its_parts_in_processes(cli):
    code, out, _ = cli("selftest", "--device", "cpu", "--only", "cache", "--json")
    report = json.loads(out)
    assert code == 0 and report["passed"] and report["device"] == "cpu"
    assert report["versions"]["numpy"] == np.__version__
    assert [check["found"] for check in report["checks"]] == [{"kernels": ["cpu"]}] * 3


def test_on_a_cpu_each_part_passes_or_says_why_it_has_no_kernel(cli, framework, in_process):
    code, out, _ = cli("selftest", "--backend", framework.name, "--device", "cpu", "--json")
    found = outcomes(out)
    assert code == 0, [check for check in found.values() if check["status"] == "failed"]
    assert found["matmul wint4", "M=30"]["found"] == {"kernels": ["cpu"]}
    assert found["quantizing", "GPTQ"]["reason"] == "it has kernels only for GPUs"
    step = found["decoding", "fused step"]["status"]
    has_library = framework.name == "torch" or importlib.util.find_spec("paddleformers")
    assert step == ("passed" if has_library else "unavailable")
    if has_library:
        assert found["speed", "decoding"]["status"] == "passed"
    times = found["speed", "layer"]["found"]["times"]
    assert [each["name"] for each in times if each["us"] > 0] == ["float32", "wint4"]


def test_a_wrong_kernel_is_a_line_of_the_report_and_fails_the_command(cli, in_process, monkeypatch):
    from qregistry.kernels.matmul.cpu.integer.kernel import IntegerMatmul
    from qregistry.kernels.matmul.cpu.kernel import CpuMatmul

    for kernel in (CpuMatmul, IntegerMatmul):
        monkeypatch.setattr(kernel, "__call__", lambda *a, call=kernel.__call__: call(*a) * 1.1)
    code, out, _ = cli("selftest", "--device", "cpu", "--only", "matmul", "--only", "cache")
    line = next(line for line in out.splitlines() if line.startswith("matmul wint4"))
    assert code == 1 and "FAILED" in line and "differ from the reference (by 0.1)" in line
    assert out.endswith("3 passed, 4 failed, 0 not available\n")


def test_a_device_that_cannot_be_opened_is_the_whole_report(cli, monkeypatch):
    monkeypatch.setattr(plan, "DEVICE_DEADLINE", 0.01)
    code, out, _ = cli("selftest")
    assert code == 1 and "device  opening  FAILED" in out
    assert out.endswith("0 passed, 1 failed, 0 not available\n")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--only", "matmuls"], "'matmul'"),
        (["--device", "tpu"], "tpu"),
        (["--backend", "x"], "'x'"),
    ],
)
def test_bad_input(cli, in_process, arguments, message):
    code, out, err = cli("selftest", *arguments)
    assert (code, out) == (2, "") and message in err


@pytest.mark.gpu
def test_on_a_gpu_every_kernel_passes(cli, in_process):
    pytest.importorskip("torch")
    code, out, _ = cli("selftest", "--backend=torch", "--device=cuda", "--json")
    found = outcomes(out)
    others = [c for c in found.values() if c["status"] != "passed" and "peers" not in c["part"]]
    assert (code, others) == (0, [])
    assert "few_rows" in found["matmul wint4", "M=1"]["found"]["kernels"]
    assert "fused step in a CUDA graph" in found["decoding", "fused step"]["found"]["kernels"]
    assert found["quantizing", "GPTQ"]["found"]["kernels"] == ["scale search", "GPTQ"]


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("dtype", "parts"),
    [
        ("bfloat16", ("matmul", "experts", "cache", "quantizing")),
        ("float32", ("training",)),  # a simulated GPU lacks Paddle's own bfloat16 product
    ],
)
def test_on_paddles_gpu_every_kernel_passes(cli, paddle_gpu, in_process, dtype, parts):
    only = [f"--only={part}" for part in parts]
    code, out, _ = cli("selftest", "--backend=paddle", f"--dtype={dtype}", *only, "--json")
    others = [check for check in outcomes(out).values() if check["status"] != "passed"]
    assert (code, others) == (0, []) and json.loads(out)["device"].startswith("cuda")


@pytest.mark.gpu
def test_on_a_gpu_the_command_runs_its_parts_in_processes(cli):
    code, out, _ = cli("selftest", "--device", "cuda", "--only", "cache")
    assert code == 0 and " on cuda:0 " in out
    assert out.endswith("3 passed, 0 failed, 0 not available\n")


@pytest.mark.gpu
def test_a_kernel_that_passed_before_is_checked_afresh_and_its_fallback_is_no_pass(
    small, monkeypatch
):
    pytest.importorskip("torch")  # Paddle's CPU build lacks the fallback's 16-bit matmul
    from qregistry.kernels.matmul.cuda import check

    first = next(each for each in plan.kernel_checks(Setup(device="cuda")) if "M=1" in each.name)
    assert first.judge().status == "passed"
    run = check.run
    monkeypatch.setattr(check, "run", lambda *arguments: run(*arguments) * 2)
    result = first.judge()
    assert result.status == "failed" and "the few_rows kernel failed" in result.reason
    monkeypatch.setattr(check, "run", run)
    assert first.judge().status == "passed"


@pytest.mark.gpu
def test_an_old_gpu_has_no_kernels_and_no_failure(cli, in_process):
    if not is_simulated():
        pytest.skip("only the simulated GPU can be made older")
    pytest.importorskip("torch")
    from qregistry_torch_core import runtime

    runtime._device.cache_clear()
    with machine.configured(capability=75):
        code, out, _ = cli("selftest", "--backend=torch", "--device=cuda", "--json")
    runtime._device.cache_clear()
    found = [check for check in outcomes(out).values() if "speed" not in check["part"]]
    assert code == 0 and all("sm_80" in check["reason"] for check in found)
    assert "wint4 (fallback)" in out
