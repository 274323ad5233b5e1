"""The plugin as vLLM finds it, in processes that have imported nothing for it."""

import json
import os
import signal
import socket
import subprocess
import sys
import time
import urllib.request
from contextlib import contextmanager, suppress
from pathlib import Path

import pytest
import vllm
from vllm.model_executor.layers.quantization import QUANTIZATION_METHODS, get_quantization_config

import qregistry as qr
from qregistry.config.blocks import ALIASES, presets

from . import gpu_kernels
from .engine import PROMPT, Refused, assert_same, copy_of, expected, in_vllm, logprobs

LOCAL = urllib.request.build_opener(urllib.request.ProxyHandler({}))


@contextmanager
def server(folder, temporary, *arguments):
    """Its processes get the CPU operators as they get us: through an entry point."""
    info = temporary / "cpu_operators-0.dist-info"
    info.mkdir()
    (info / "METADATA").write_text("Name: cpu_operators\nVersion: 0\n")
    (info / "entry_points.txt").write_text("[vllm.general_plugins]\ncpu = cpu_operators:install\n")
    (temporary / "cpu_operators.py").symlink_to(Path(__file__).with_name("cpu_operators.py"))
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    command = [Path(sys.executable).with_name("vllm"), "serve", folder, *arguments]
    command += ["--host", "127.0.0.1", "--port", str(port)]
    path = os.pathsep.join(filter(None, [str(temporary), os.environ.get("PYTHONPATH")]))
    env = os.environ | {"PYTHONPATH": path, "TORCH_COMPILE_DISABLE": "1"}
    process = subprocess.Popen(command, env=env, start_new_session=True)
    try:
        deadline = time.monotonic() + 600
        while True:
            assert process.poll() is None and time.monotonic() < deadline, "it did not start"
            with suppress(OSError), LOCAL.open(f"http://127.0.0.1:{port}/health"):
                break
            time.sleep(0.5)
        yield f"http://127.0.0.1:{port}"
    finally:
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()


def test_vllm_serve_answers_a_request(float_model, tmp_path):
    folder = float_model()
    arguments = "--quantization wint4 --dtype float32 --enforce-eager --skip-tokenizer-init"
    arguments += " --max-model-len 64 --kv-cache-memory-bytes 16777216 -cc.custom_ops+ none"
    arguments += " --hf-overrides.qregistry.group_size 32 --hf-overrides.qregistry.activations a16"
    body = {"prompt": PROMPT, "max_tokens": 1, "prompt_logprobs": 0, "temperature": 0}
    with server(folder, tmp_path, *arguments.split()) as address:
        request = urllib.request.Request(
            f"{address}/v1/completions",
            json.dumps(body).encode(),
            {"Content-Type": "application/json"},
        )
        with LOCAL.open(request) as response:
            table = json.load(response)["choices"][0]["prompt_logprobs"]
    found = [row[str(token)]["logprob"] for token, row in zip(PROMPT[1:], table[1:], strict=True)]
    assert_same(found, expected(folder, {"quantization": "wint4", "group_size": 32}))


def test_serving_without_us_replaces_nothing_and_imports_no_qregistry(tmp_path):
    own = {name: get_quantization_config(name) for name in QUANTIZATION_METHODS}

    def forget_qregistry():
        gpu_kernels.install()
        for name in [name for name in sys.modules if name.startswith("qregistry")]:
            del sys.modules[name]

    def work(llm):
        assert all(get_quantization_config(name) is own[name] for name in own)
        return set(QUANTIZATION_METHODS), {n for n in sys.modules if n.startswith("qregistry")}

    names, imported = in_vllm(copy_of("awq-gemm", tmp_path), work, prepare=forget_qregistry)
    assert imported == {"qregistry_vllm", "qregistry_vllm.config"}
    assert names == {*own, *qr.QUANTIZATION_METHODS, *ALIASES, *presets()}


def test_another_release_is_refused_only_when_we_are_named(float_model):
    def pretend():
        vllm.__version__ = "0.99.0"

    folder = float_model()
    assert_same(in_vllm(folder, logprobs, prepare=pretend), expected(folder))
    with pytest.raises(Refused, match="--quantization wint4 needs vLLM 0.33.* this is 0.99.0"):
        in_vllm(folder, prepare=pretend, quantization="wint4")
