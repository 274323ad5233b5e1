"""Quantized models in forked children, on pinned threads, and in a read-only install."""

import json
import os
import sys

import pytest

from qregistry.base.cache_folder import fallback_cache_folder
from support import ROOT, run_python

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="needs fork and thread affinity")

FORK_TORCH = """
import multiprocessing, sys, torch, qregistry as qr
sys.path.insert(0, sys.argv[1])
from qregistry.loading.library import language_library
from support import tiny_model
torch.set_num_threads(2)
torch.set_grad_enabled(False)
plain = qr.quantize(tiny_model(), "wint4")
cached = qr.quantize(tiny_model(), {"quantization": "wint4", "kv_cache_quant_type": "int8"})

def work(seed):
    ids = torch.arange(3, 9)[None] + seed
    fused = []
    language_library(plain).generate(plain, ids[0].tolist(), 3, fused.append)
    many_rows = plain.model.layers[0].mlp.up_proj(torch.ones(300, 128) * seed)
    return fused, cached.generate(ids, max_new_tokens=3).tolist(), many_rows[-1].tolist()

def in_pool():
    with multiprocessing.get_context("fork").Pool(2) as pool:
        return pool.map_async(work, [1, 2]).get(300)

expected = [work(1), work(2)]
assert in_pool() == expected
loader = torch.utils.data.DataLoader(
    [1, 2], batch_size=None, collate_fn=work, num_workers=2, multiprocessing_context="fork"
)
assert [tuple(each) for each in loader] == expected
assert work(1) == expected[0] and torch.get_num_threads() == 2
"""

FORK_PADDLE = """
import multiprocessing, paddle, qregistry as qr
layer = qr.quantize(paddle.nn.Linear(256, 256), "wint4")

def work(seed):
    return layer(paddle.full([2, 256], float(seed))).tolist()

expected = [work(1), work(2), work(3)]
# The later workers are forked by one of the pool's own threads.
with multiprocessing.get_context("fork").Pool(1, paddle.disable_static, maxtasksperchild=1) as pool:
    assert pool.map_async(work, [1, 2, 3], 1).get(300) == expected
"""


def test_torch_models_run_in_fork_pools_and_data_loader_workers():
    pytest.importorskip("torch")
    run_python("-c", FORK_TORCH, ROOT / "tests", env={"OMP_NUM_THREADS": "2"})


def test_paddle_layers_run_in_fork_pools():
    pytest.importorskip("paddle")
    run_python("-c", FORK_PADDLE, env={"OMP_NUM_THREADS": "2"})


PINNED = """
import json, os, sys, numpy as np
lib = __import__(sys.argv[1])
import qregistry as qr
if sys.argv[2] == "host":
    os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
pinned = os.sched_getaffinity(0)
layer = qr.quantize(lib.nn.Linear(128, 256), "wint4")
before = set(os.listdir("/proc/self/task"))
for _ in range(20):
    layer(lib.ones([32, 128]))  # a few rows would take a single thread
import numba
workers = set(os.listdir("/proc/self/task")) - before
used = pinned.union(*(os.sched_getaffinity(int(worker)) for worker in workers))
assert len(pinned) == 1 and os.sched_getaffinity(0) == pinned
print(json.dumps([numba.get_num_threads(), len(used)]))
"""


@pytest.mark.parametrize("by", ["openmp", "host"])
def test_a_pinned_main_thread_leaves_the_kernels_their_other_cores(framework, by):
    if len(os.sched_getaffinity(0)) < 2:
        pytest.skip("needs two cores")
    env = {"OMP_NUM_THREADS": "2"} | ({"OMP_PROC_BIND": "true"} if by == "openmp" else {})
    output = run_python("-c", PINNED, framework.name, by, env=env)
    threads, cores = json.loads(output.splitlines()[-1])
    assert threads == 2 and cores >= 2


def test_a_process_confined_to_one_core_stays_there():
    code = "import os; os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])\n"
    code += "from qregistry.base.threads import cores; print(len(cores()))"
    assert run_python("-c", code).split() == ["1"]


@pytest.fixture
def temporary_folder(tmp_path, monkeypatch):
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    fallback_cache_folder.cache_clear()
    yield tmp_path
    fallback_cache_folder.cache_clear()


@pytest.mark.parametrize("fallback", ["private", "open to others"])
def test_kernels_compile_where_numba_has_no_folder(temporary_folder, monkeypatch, fallback):
    """Files stand where numba wants folders, since permissions would not stop root."""
    numba = pytest.importorskip("numba")
    from qregistry.kernels.cpu.compiling import kernel

    source = temporary_folder / "installed.py"
    source.write_text("def double(x):\n    return 2 * x\n")
    (temporary_folder / "__pycache__").touch()
    monkeypatch.setenv("XDG_CACHE_HOME", str(source))
    monkeypatch.setattr(numba.config, "CACHE_DIR", "")
    ours = temporary_folder / f"qregistry-{os.getuid()}"
    if fallback == "open to others":
        ours.mkdir()
        ours.chmod(0o777)
    names = {"__name__": __name__}
    exec(compile(source.read_text(), source, "exec"), names)
    with pytest.raises(RuntimeError, match="no locator"):
        numba.njit(cache=True)(names["double"])
    assert kernel()(names["double"])(21) == 42
    assert any(ours.rglob("*.nbi")) == (fallback == "private")
    assert numba.config.CACHE_DIR == ""
