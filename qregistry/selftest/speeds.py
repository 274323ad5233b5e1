"""A layer and a decoding step, timed beside the float ones and the installed peers."""

import statistics
import time
from functools import partial
from itertools import pairwise

from qregistry.api.quantizing import quantize
from qregistry.bench import Testbed, cases_for, measure
from qregistry.bench.layers import FLOAT
from qregistry.bench.testbed import Generate
from qregistry.kernels import KernelFailure
from qregistry.loading.library import language_library

from .checks import Found, Unavailable
from .setup import random_model, refusal

METHOD = "wint4"
SHAPES = {"cpu": (4096, 4096), "cuda": (14336, 4096)}
ROWS = 1, 16, 256
MODELS = {
    "cpu": {
        "hidden_size": 1024,
        "intermediate_size": 3072,
        "num_hidden_layers": 4,
        "num_attention_heads": 8,
        "num_key_value_heads": 2,
        "vocab_size": 1024,
    },
    "cuda": {  # a quarter of Llama-3-8B's layers, which takes 3.5 GB
        "hidden_size": 4096,
        "intermediate_size": 14336,
        "num_hidden_layers": 8,
        "num_attention_heads": 32,
        "num_key_value_heads": 8,
        "vocab_size": 1024,
    },
}
PROMPT, TOKENS = [3, 4, 5, 6], 32


def layer(testbed: Testbed, peers: bool) -> Found:
    """Our layer and the float one, or else the peers."""
    (case,) = cases_for(None, [METHOD], [SHAPES[testbed.device.type]], testbed.device.type)
    records = measure(testbed, case, ROWS, peers=("",) if peers else ())
    times = []
    for record in records:
        if record["peer"] != peers:
            continue
        if "problem" in record and not peers:
            raise KernelFailure(f"{record['name']} at {record['rows']} rows is {record['problem']}")
        what = "layer {}x{}, M={}".format(*case.shape, record["rows"])
        result = {key: record[key] for key in ("us", "problem") if key in record}
        times.append({"what": what, "name": _label(testbed, record["name"])} | result)
    if not times:
        raise Unavailable("no peer is installed")
    return {"times": times}


def decoding(testbed: Testbed, peers: bool) -> Found:
    """`qregistry.generate` on the float model and the quantized one, or else the peers."""
    sizes = MODELS[testbed.device.type]
    model = random_model(testbed, sizes)
    if peers:
        found = {name: _per_token(way) for name, way in testbed.decoding_peers(model).items()}
    else:
        generate = partial(language_library(model).generate, model)
        found = {FLOAT: _per_token(generate)}
        quantize(model, METHOD)
        found[METHOD] = _per_token(generate)
    if not found:
        raise Unavailable("no peer is installed")
    what = "token, {num_hidden_layers} layers of width {hidden_size}".format(**sizes)
    return {
        "times": [{"what": what, "name": _label(testbed, n), "us": us} for n, us in found.items()]
    }


def _per_token(generate: Generate) -> float:
    """The median leaves out the prompt, compiling and capturing."""
    arrivals: list[float] = []
    generate(PROMPT, TOKENS, lambda token: arrivals.append(time.perf_counter()))
    return 1e6 * statistics.median(later - earlier for earlier, later in pairwise(arrivals))


def _label(testbed: Testbed, name: str) -> str:
    if name == METHOD and refusal(testbed):
        return f"{name} (fallback)"
    return testbed.dtype if name == FLOAT else name
