"""Hub ids, with huggingface_hub's own client and a Hub on this machine."""

import hashlib
import json
import threading
from functools import partial
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import huggingface_hub
import pytest

import qregistry as qr
from qregistry.checkpoint import Checkpoint
from support import tiny_model

COMMIT = "a" * 40
CODE = """
from transformers import LlamaConfig, LlamaForCausalLM

class OwnConfig(LlamaConfig):
    model_type = "own"

class OwnForCausalLM(LlamaForCausalLM):
    config_class = OwnConfig
"""


class Hub(BaseHTTPRequestHandler):
    """Serves the files of `server.folder` as any model. Those of `org/gated` are withheld."""

    def do_GET(self):
        folder, path = self.server.folder, self.path.partition("?")[0]
        files = {str(p.relative_to(folder)): p for p in folder.rglob("*") if p.is_file()}
        if "/tree/" in path:
            entries = [
                {"type": "file", "path": name, "size": file.stat().st_size, "oid": tag(file)}
                for name, file in files.items()
            ]
            return self.answer(200, json.dumps(entries).encode())
        if path.startswith("/api/"):
            siblings = [{"rfilename": name} for name in files]
            about = {"id": "org/model", "sha": COMMIT, "siblings": siblings}
            return self.answer(200, json.dumps(about).encode())
        if path.startswith("/org/gated/"):
            return self.answer(401, b"", {"X-Error-Code": "GatedRepo"})
        file = files[path.partition(f"{COMMIT}/")[2]]
        return self.answer(200, file.read_bytes(), {"X-Repo-Commit": COMMIT, "ETag": tag(file)})

    do_HEAD = do_GET

    def answer(self, status, body, headers=()):
        self.send_response(status)
        for key, value in (dict(headers) | {"Content-Length": len(body)}).items():
            self.send_header(key, str(value))
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    def log_message(self, *_):
        pass


def tag(file):
    return hashlib.sha1(file.read_bytes()).hexdigest()


@pytest.fixture
def served(tmp_path, monkeypatch):
    server = ThreadingHTTPServer(("127.0.0.1", 0), Hub)
    server.folder = tmp_path / "served"
    tiny_model().save_pretrained(server.folder, max_shard_size="500KB")
    where = {"endpoint": f"http://127.0.0.1:{server.server_port}", "cache_dir": tmp_path / "cache"}
    download = partial(huggingface_hub.snapshot_download, token=False, **where)
    monkeypatch.setattr(huggingface_hub, "snapshot_download", download)
    monkeypatch.setattr("qregistry.checkpoint.hub.remote_headers", lambda *_, **__: {})
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", False)
    monkeypatch.setenv("NO_PROXY", "127.0.0.1")
    threading.Thread(target=server.serve_forever, args=(0.01,)).start()
    yield server.folder
    server.shutdown()
    server.server_close()


def names(folder):
    return {str(path.relative_to(folder)) for path in folder.rglob("*") if path.is_file()}


def test_only_the_weights_in_use_and_the_side_files_are_fetched(served):
    (served / "1_Pooling").mkdir()
    (served / "1_Pooling/config.json").write_text("{}")
    needed = names(served)
    (served / "original").mkdir()
    for name in ("model.fp16.safetensors", "pytorch_model.bin", "original/params.json", "own.py"):
        (served / name).write_text("unwanted")
    assert names(Checkpoint.of("org/model", weights=True).folder) == needed


def test_remote_code_is_fetched_and_run_only_on_request(served, tmp_path, monkeypatch):
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", tmp_path / "modules")
    monkeypatch.syspath_prepend(tmp_path / "modules")
    (served / "own.py").write_text(CODE)
    classes = {"AutoConfig": "own.OwnConfig", "AutoModelForCausalLM": "own.OwnForCausalLM"}
    own = {"model_type": "own", "architectures": ["OwnForCausalLM"], "auto_map": classes}
    config = served / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | own))
    with pytest.raises(qr.QuantizationError, match="trust_remote_code"):
        qr.load("org/model", "wint8")
    assert not list((tmp_path / "cache").rglob("*.py"))
    assert type(qr.load("org/model", "wint8", trust_remote_code=True)).__name__ == "OwnForCausalLM"


def test_a_gated_model_says_to_log_in(served):
    with pytest.raises(qr.QuantizationError, match="gated model.*hf auth login"):
        qr.load("org/gated")


def test_an_adapter_on_the_hub_brings_its_base_model(served, tmp_path):
    peft = pytest.importorskip("peft")
    base = qr.load(served.rename(tmp_path / "base"))
    peft.get_peft_model(base, peft.LoraConfig(target_modules=["q_proj"])).save_pretrained(served)
    assert qr.resolve("wint8", "org/adapter").name() == "wint8"
    model = qr.load("org/adapter", "wint8")
    assert model.active_adapters() == ["default"] and model.name_or_path == str(tmp_path / "base")


def test_a_model_loads_offline_from_a_cache_without_its_card(served):
    (served / "README.md").write_text("A card")
    huggingface_hub.snapshot_download("org/model", ignore_patterns="README.md")
    assert Checkpoint.of("org/model", weights=True, local_files_only=True).tensors
