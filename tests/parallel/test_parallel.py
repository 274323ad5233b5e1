"""Real processes on gloo, over loopback."""

import json
import socket
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path

import pytest

import qregistry as qr
from support import DATA, MOE_MODELS, SMOLLM, error, run_python, tiny_model

HERE, STORED = Path(__file__).parent, DATA / "checkpoints"
LOOPBACK = {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}


def free_ports(count):
    with ExitStack() as stack:
        servers = [
            stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(count)
        ]
        return [server.getsockname()[1] for server in servers]


def torchrun(size, *arguments):
    where = ("--master-addr", "127.0.0.1", "--master-port", *free_ports(1))
    launcher = ("-m", "torch.distributed.run", "--nproc-per-node", size, *where)
    return run_python(*launcher, *arguments, env=LOOPBACK)


def saved(folder, model_type="llama", **settings):
    model = tiny_model(model_type, **MOE_MODELS.get(model_type, {}) | settings)
    for name, parameter in model.named_parameters():
        if name.endswith("bias"):
            parameter.data.normal_(0, 0.1)
    model.save_pretrained(folder)
    return str(folder)


def test_two_ranks_agree_with_one(tmp_path):
    dense = saved(tmp_path / "dense", intermediate_size=384, attention_bias=True, mlp_bias=True)
    moe = saved(tmp_path / "moe", "qwen3_moe", moe_intermediate_size=256)
    partly = {"quantization": "wint8", "skip": ["o_proj", "up_proj"], "rules": {"lm_head": "wint4"}}
    cases = [(dense, spec, False) for spec in ("wint4", "wint8", "nvfp4", partly, None)]
    cases += [
        (dense, "wint4", True),
        (moe, "wint4", True),
        (moe, "w4a8", False),
        (moe, None, False),
    ]
    cases += [(saved(tmp_path / name, name), "mxfp4", False) for name in ("gpt_oss", "phi3")]
    stored = ("gptq-int4-desc-act", "fp8-block", "modelopt-int4-awq", "modelopt-nvfp4-qwen3-moe")
    cases += [(str(STORED / name), None, False) for name in (*stored, "gptoss-mxfp4")]
    assert torchrun(2, HERE / "torch_worker.py", 2, json.dumps(cases)).count("agreed on 16") == 2


@pytest.mark.slow
def test_four_ranks_cut_through_blocks(tmp_path):
    folder = saved(tmp_path, intermediate_size=768, num_key_value_heads=4, tie_word_embeddings=True)
    cases = [(folder, spec, False) for spec in ("block_wise_fp8", "wint4")]
    assert torchrun(4, HERE / "torch_worker.py", 4, json.dumps(cases)).count("agreed on 2") == 4


@pytest.mark.hub
@pytest.mark.slow
def test_generate_under_torchrun_speaks_once():
    pytest.importorskip("torch")
    options = ("-q", "wint8", "--tensor-parallel-size", 3, "--max-new-tokens", 2, "--json")
    command = ("-m", "qregistry", "generate", SMOLLM, "--prompt", "The capital of France is")
    assert json.loads(torchrun(3, *command, *options, "--device", "cpu"))["text"] == " Paris."


@pytest.mark.parametrize("size", [2, 4])
def test_paddles_column_and_row_parallel_layers(size):
    pytest.importorskip("paddle")
    places = [f"127.0.0.1:{port}" for port in free_ports(size)]
    folder = STORED / "gptq-int4-desc-act"

    def rank(number):
        env = LOOPBACK | {
            "PADDLE_DISTRI_BACKEND": "gloo",
            "PADDLE_TRAINERS_NUM": str(size),
            "PADDLE_TRAINER_ID": str(number),
            "PADDLE_TRAINER_ENDPOINTS": ",".join(places),
            "PADDLE_CURRENT_ENDPOINT": places[number],
        }
        return run_python(HERE / "paddle_worker.py", size, *[folder] * (size == 2), env=env)

    with ThreadPoolExecutor(size) as pool:
        assert all("agreed" in out for out in pool.map(rank, range(size)))


def test_a_split_that_cannot_work_is_refused_in_advance(tmp_path, cli):
    folder = saved(tmp_path, "qwen3_moe", moe_intermediate_size=256, num_key_value_heads=4)
    for size, spec, reason in (
        (3, "wint4", "heads is 4. These do: 1, 2, 4"),
        (4, "w4a8", "128. These do: 1, 2."),
    ):
        with pytest.raises(qr.QuantizationError, match=reason):
            qr.load(folder, spec, tensor_parallel_size=size)
        code, _, message = cli("explain", folder, "-q", spec, "--tensor-parallel-size", size)
        assert code == 2 and reason in message
    with pytest.raises(qr.QuantizationError, match="torchrun --nproc-per-node 2"):
        qr.load(folder, "wint4", tensor_parallel_size=2)


def test_explain_gives_bytes_per_rank(cli):
    _, out, _ = cli("explain", STORED / "fp8-block", "--tensor-parallel-size", 2, "--json")
    report = json.loads(out)
    totals, each = report["totals"], report["tensor_parallel"]["bytes_per_rank"]
    assert each == pytest.approx(totals["float_bytes"] + totals["quantized_bytes"] / 2, rel=0.01)


@pytest.mark.parametrize("name", ["ct-w4a16", "modelopt-nvfp4-qwen3-moe"])
def test_device_map_spreads_a_model(name, tmp_path):
    torch = pytest.importorskip("torch")
    folder, ids = STORED / name, torch.arange(3, 27).view(2, 12)
    places = {"model.layers.0": "disk", "lm_head": "disk"}
    places |= {f"model.{name}": "cpu" for name in ("embed_tokens", "norm", "rotary_emb")}
    expected = qr.load(folder, device="cpu")(ids).logits
    for device_map in (places, "auto"):
        model = qr.load(folder, device_map=device_map, offload_folder=tmp_path)
        assert error(model(ids).logits, expected) < (1e-6 if model.device.type == "cpu" else 0.03)
