import json
import sys

import numpy as np
import pytest

import qregistry as qr
from qregistry import bench
from qregistry.bench import timing
from qregistry.layers.linear import PackedLinearMethod
from simulator import process
from support import DATA, ROOT, write_checkpoint

SMALL = "--shape", "128x256", "--rows", "1,3", "--device", "cpu"


@pytest.fixture(autouse=True)
def quick(monkeypatch):
    monkeypatch.setattr(timing, "ROUNDS", 1)
    monkeypatch.setattr(timing, "_ballast", lambda: np.ones(8))


def test_it_times_each_scheme_beside_the_float_layer_and_peers(cli, framework):
    specs = "-q", "wint4", "-q", "wint8"
    code, out, _ = cli("bench", *SMALL, *specs, "--backend", framework.name, "--json")
    report = json.loads(out)
    assert code == 0 and report["backend"] == framework.name
    found = {(r["name"], r["rows"]): r for r in report["results"]}
    assert all(record["us"] > 0 for record in found.values())
    # Rounding normal values to a step s leaves s / sqrt(12): 5.2 / 15 and 3 / 127 sigma here.
    assert found["wint4", 3]["error"] == pytest.approx(0.1, rel=0.2)
    assert found["wint8", 3]["error"] == pytest.approx(0.0068, rel=0.2)
    assert found["float", 1]["error"] < 1e-5
    if "torch" in sys.modules:
        assert found["torch int4", 1]["peer"]


def test_a_wrong_kernel_gets_no_time_and_fails_the_command(cli, monkeypatch):
    apply = PackedLinearMethod.apply
    monkeypatch.setattr(PackedLinearMethod, "apply", lambda *arguments: apply(*arguments) * 1.05)
    code, out, err = cli("bench", *SMALL, "--json")
    ours = [record for record in json.loads(out)["results"] if record["name"] == "wint4"]
    assert code == 1 and "wrong" in err
    assert len(ours) == 2 and all("us" not in r and "wrong" in r["problem"] for r in ours)


def test_a_peer_that_refuses_a_shape_is_listed_with_its_reason(cli):
    pytest.importorskip("torch")
    code, out, _ = cli("bench", "--shape", "100x96", "--rows", "1", "--device", "cpu")
    assert code == 0 and "refused" in next(s for s in out.splitlines() if "torch int4" in s)


def test_shapes_come_from_headers_or_else_from_the_config(tmp_path):
    sizes = {"hidden_size": 64, "intermediate_size": 192, "num_attention_heads": 4}
    (tmp_path / "config.json").write_text(json.dumps(sizes | {"num_key_value_heads": 2}))
    cases = bench.cases_for(str(tmp_path), [], [], "cpu")
    assert [case.shape for case in cases] == [(128, 64), (64, 64), (384, 64), (64, 192)]
    tensors = {f"model.layers.{i}.mlp.up_proj.weight": np.ones((192, 64), "f") for i in range(3)}
    write_checkpoint(tmp_path, sizes, tensors | {"lm_head.weight": np.ones((7, 64), "f")})
    (case,) = bench.cases_for(str(tmp_path), ["wint8"], [], "cpu")
    assert (case.shape, case.count, list(case.schemes)) == ((192, 64), 3, ["wint8"])


def test_a_quantized_checkpoint_is_timed_in_its_own_scheme():
    folder = next((DATA / "checkpoints").glob("*nvfp4*"))
    cases = bench.cases_for(str(folder), [], [], "cpu")
    assert {case.schemes["stored"].weight.element for case in cases} == {"e2m1"}


def test_rounds_are_interleaved(monkeypatch):
    monkeypatch.setattr(timing, "ROUNDS", 2)
    order = []
    calls = {name: [lambda name=name: order.append(name)] * 2 for name in "ab"}
    bench.time_calls(bench.Testbed(device="cpu"), calls)
    assert "".join(order[-8:]) == "aabbaabb"


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--rows", "0"], "--rows"),
        (["--rows", "1;2"], "--rows"),
        (["--shape", "128"], "--shape"),
        (["-q", "wint7"], "wint7"),
        (["-q", "none"], "quantizes none"),
        (["--dtype", "int8"], "dtype"),
        (["folder", "--shape", "64x64"], "either"),
    ],
)
def test_bad_input(cli, arguments, message):
    code, out, err = cli("bench", *arguments)
    assert (code, out) == (2, "") and message in err


def test_targets_are_judged_by_the_fastest_rival_and_a_wrong_result_misses(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "benchmarks")
    from targets import ANY, Target, judge

    def verdict(ours, **options):
        times = {"ours": ours, "peer a": (30, 10), "peer b": (40, 6)}
        records = [
            {"model": "m", "rows": 1, "shape": shape, "name": name} | ({"us": us} if us else {})
            for name, each in times.items()
            for shape, us in enumerate(each)
        ]
        (found,) = judge([Target(("ours",), ANY, ("peer",), 2, **options)], records)
        return found["ratio"], found["verdict"]

    assert verdict((10, 8)) == (2, "met")
    assert verdict((10, 8), each_layer=True) == (0.75, "MISSED")
    assert verdict((1, None)) == (0, "MISSED")


@pytest.mark.gpu
@pytest.mark.parametrize("spec", ["wint4", "wfp8afp8", "block_wise_fp8", "w8a8"])
def test_on_a_gpu_every_layer_is_right_and_has_a_host_time(spec):
    pytest.importorskip("torch")
    case = bench.Case((1024, 2048), {spec: qr.resolve(spec).scheme_for("proj", (1024, 2048))})
    records = list(bench.measure(bench.Testbed("torch", "cuda"), case, [32]))
    if process.is_simulated():  # the peers' kernels are binaries, which the simulator cannot run
        records = [record for record in records if not record["peer"]]
    assert {"float", spec} <= {record["name"] for record in records}
    assert [record for record in records if "host_us" not in record] == []
