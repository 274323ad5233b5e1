"""Running vLLM on a CPU. It is slow to import and keeps global state, so each case forks."""

import gc
import json
import multiprocessing.connection
import os
import shutil
import tempfile
import threading
import traceback

import numpy as np
import torch
import vllm
import vllm.entrypoints.llm  # this and the next two, so that no fork has to
import vllm.v1.engine.core
import vllm.v1.worker.cpu_worker
from tqdm import tqdm
from vllm.model_executor.layers.quantization import get_quantization_config
from vllm.platforms import current_platform

import qregistry as qr
from support import DATA

from . import cpu_operators

PROMPT = np.random.default_rng(0).integers(3, 32, 48).tolist()
# Those that quantize float weights. `wint2` is `wint4` in a model's first layers.
METHODS = [
    *("wint4", "wint8", "w8a8", "w4a8", "w4afp8", "wfp8afp8", "block_wise_fp8", "tensor_wise_fp8"),
    *("nvfp4", "mxfp4", "mxfp8", "nf4", "wint2", "wint3", "wint5", "wint6"),
    *("experts_int4", "wint4_per_channel", "wint4_sensitive_int8"),
]
SETTINGS = {
    "dtype": "float32",
    "enforce_eager": True,
    "skip_tokenizer_init": True,
    "kv_cache_memory_bytes": 16 << 20,
    "max_model_len": 64,
    "max_num_batched_tokens": 64,
    "max_num_seqs": 2,
    "enable_prefix_caching": False,
    "compilation_config": {"custom_ops": ["none"]},
}

cpu_operators.install()
# tqdm's own lock spans processes, so an engine that is killed while it holds that would hang us.
tqdm.set_lock(threading.RLock())
tqdm.monitor_interval = 0  # and its thread might hold this one at a fork

# This looks through every module, and fails on numba's. So it is done once, before they are there.
current_platform.register_triton_kernel_overrides()
current_platform.register_triton_kernel_overrides = lambda: None
get_quantization_config("fp8")  # this imports them all


class Refused(Exception):
    """vLLM raised an error. The message is its traceback."""


def in_vllm(folder, work=None, ranks=1, prepare=None, **settings):
    """What `work(llm)` gives on the first rank; by default, `logprobs`.

    `prepare` is called in each process before the engine is built.
    """
    _import_model(folder)
    gc.freeze()  # vLLM collects garbage often, which would copy every page
    context = multiprocessing.get_context("fork")
    receiver, sender = context.Pipe(duplex=False)

    def run(rank, meeting_point):
        try:
            if settings.get("enforce_eager", True):  # vLLM would still compile its sampler
                torch.compiler.set_stance("force_eager")
            if prepare:
                prepare()
            parallel = _join(rank, ranks, meeting_point) if ranks > 1 else {}
            llm = vllm.LLM(str(folder), **SETTINGS | parallel | settings)
            result = (work or logprobs)(llm)
            if not rank:
                sender.send(result)
        except BaseException:
            sender.send(Refused(traceback.format_exc(-4)))
        os._exit(0)

    with tempfile.TemporaryDirectory() as temporary:
        processes = [context.Process(target=run, args=(r, temporary)) for r in range(ranks)]
        for process in processes:
            process.start()
        try:
            ready = [receiver, processes[0].sentinel]
            assert receiver in multiprocessing.connection.wait(ready, 300), "it died or hung"
            result = receiver.recv()
        finally:
            for process in processes:
                process.kill()
                process.join()
    if isinstance(result, Refused):
        raise result
    return result


def logprobs(llm, **options):
    """Of each token of `PROMPT` but the first."""
    sampling = vllm.SamplingParams(max_tokens=1, prompt_logprobs=0, temperature=0, detokenize=False)
    (output,) = llm.generate({"prompt_token_ids": PROMPT}, sampling, use_tqdm=False, **options)
    found = zip(PROMPT[1:], output.prompt_logprobs[1:], strict=True)
    return np.array([candidates[token].logprob for token, candidates in found])


def logprobs_of(model):
    """The same, from a transformers model."""
    ids = torch.tensor([PROMPT])
    with torch.no_grad():
        table = model(ids).logits[0, :-1].float().log_softmax(-1)
    return table.gather(1, ids[0, 1:, None])[:, 0].numpy()


def expected(folder, quantization=None, activations="a16", **options):
    return logprobs_of(
        qr.load(folder, quantization, activations=activations, kv_cache=None, **options)
    )


def options(activations="a16", **block):
    """The engine's settings that pass these options to the plugin."""
    return {"hf_overrides": {"qregistry": block | {"activations": activations}}}


def model_of(llm):
    return llm.apply_model(lambda model: model)[0]


def packed_parts(model):
    methods = [getattr(module, "quant_method", None) for module in model.modules()]
    projections = [getattr(m, name, None) for m in methods for name in ("projection", "up", "down")]
    return [part for projection in projections if projection for part in projection.parts]


def copy_of(checkpoint, folder):
    """A reference checkpoint without its expected values, which vLLM would take for weights."""
    ignore = shutil.ignore_patterns("expected.*")
    return shutil.copytree(DATA / "checkpoints" / checkpoint, folder / checkpoint, ignore=ignore)


def _import_model(folder):
    """Else vLLM would start another process to inspect the class."""
    for name in json.loads((folder / "config.json").read_text()).get("architectures", ()):
        if known := vllm.ModelRegistry.models.get(name):
            vllm.ModelRegistry.register_model(name, known.load_model_cls())


def _join(rank, ranks, meeting_point):
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=str(ranks))
    torch.distributed.init_process_group(
        "gloo", f"file://{meeting_point}/store", world_size=ranks, rank=rank
    )
    return {"tensor_parallel_size": ranks, "distributed_executor_backend": "external_launcher"}


def assert_same(found, wanted):
    """In float32, where 8-bit rounding of the weights moves log-probabilities by 0.01."""
    np.testing.assert_allclose(found, wanted, atol=1e-4, rtol=0)
