"""The packed KV cache beside a float one.

attention  one layer's decoding step at 8,192 tokens and batch 8; on a GPU, the target is 1.0x
decode     whole tokens of SmolLM2-135M
memory     the cache's bytes and the peak of live tensors, for a long prompt read in chunks
"""

import statistics
import time
from functools import partial
from itertools import accumulate

import numpy as np
import torch
import transformers
from targets import ANY, Target, parser, report

import qregistry as qr
from qregistry.bench import Testbed, time_calls
from qregistry.kernels.cache.codec import CacheCodec, dynamic_table, static_table
from qregistry.kernels.cache.reference import CacheSpec, kernel_for
from qregistry.kernels.cache.store import Tokens
from qregistry.numerics.scheme import CacheScheme

KINDS = ("int8", "float8_e4m3fn", "int4_zp")
BATCH, HEADS, GROUP, SIZE, CONTEXT = 8, 8, 4, 128, 8192  # the heads of Llama-3-8B


def attention(stage, path):
    runtime, calls = stage.backend, {}
    keys, values = stage.tensor(stage.random(2, BATCH, HEADS, CONTEXT, SIZE))
    query = stage.tensor(stage.random(BATCH, HEADS * GROUP, 1, SIZE))
    sdpa = partial(torch.nn.functional.scaled_dot_product_attention, query, enable_gqa=True)
    calls["unquantized"] = [partial(sdpa, keys.clone(), values.clone()) for _ in range(4)]
    for kind in KINDS:
        for static in (False, True):
            scheme = CacheScheme(kind)
            codec = CacheCodec(scheme, SIZE, 0 if static else 1 + scheme.zero_point)
            table = dynamic_table(np.random.default_rng(0).standard_normal((HEADS, 64, SIZE)))
            if static:
                table = static_table(np.float32([4 / scheme.number.max]), None, HEADS, SIZE)
            spec = CacheSpec((codec, codec), GROUP, runtime.device(keys), stage.dtype)
            kernel = kernel_for(spec, runtime, keys)
            tokens = Tokens.empty(kernel, (table, table), keys).extended(keys, values)
            copies = [tokens.rows(list(range(BATCH))) for _ in range(4)]
            calls[f"{kind} static" if static else kind] = [
                partial(kernel.attend, each, query, None, SIZE**-0.5) for each in copies
            ]
    records = [
        {"model": f"{CONTEXT} tokens", "rows": BATCH, "name": name, **times}
        for name, times in time_calls(stage, calls).items()
    ]
    report(stage, [Target(tuple(calls)[1:], ANY, ("unquantized",), 1.0)], records, path)


def _each_kind(model):
    yield "float"
    for kind in KINDS:
        qr.quantize(model, {"quantization": "kvcache", "kv_cache_quant_type": kind})
        yield kind


def decode(model):
    for kind in _each_kind(model):
        for context in (16, 1024):
            ids, stamps = torch.arange(100, 100 + context, device=model.device)[None], []

            def stamp(_, scores, stamps=stamps):
                scores.max().item()  # waits for a GPU
                stamps.append(time.perf_counter())
                return scores

            model.generate(ids, min_new_tokens=30, max_new_tokens=30, logits_processor=[stamp])
            print(
                f"{kind:14} {context:5} tokens {1e3 * statistics.median(np.diff(stamps)):7.2f} ms"
            )


def memory(stage):
    """Narrow layers with the keys and values of a wide model keep this quick on a CPU."""
    sizes = {"hidden_size": 64, "intermediate_size": 64, "vocab_size": 256, "head_dim": SIZE}
    config = transformers.LlamaConfig(num_hidden_layers=32, num_attention_heads=1, **sizes)
    model = transformers.LlamaForCausalLM(config).to(stage.like.device, torch.bfloat16).eval()
    ids = torch.ones(1, 4096, dtype=torch.long, device=model.device)
    options = {"max_new_tokens": 4, "prefill_chunk_size": 128, "return_dict_in_generate": True}
    for kind in _each_kind(model):
        with torch.profiler.profile(profile_memory=True) as profile:
            output = model.generate(ids, attention_mask=torch.ones_like(ids), **options)
        events = [e for e in profile.profiler.kineto_results.events() if e.name() == "[memory]"]
        peak = max(accumulate(e.nbytes() for e in sorted(events, key=lambda e: e.start_ns())))
        cache = next(each for each in output.values() if isinstance(each, transformers.Cache))
        held = sum(getattr(each, "nbytes", 0) or 2 * each.keys.nbytes for each in cache.layers)
        del output, cache
        print(f"{kind:14} cache {held / 2**20:6.1f} MiB   peak {peak / 2**20:6.1f} MiB")


if __name__ == "__main__":
    arguments = parser(__doc__)
    arguments.add_argument("what", choices=("attention", "decode", "memory"))
    args = arguments.parse_args()
    stage = Testbed("torch", args.device, args.dtype)
    with stage.inference():
        if args.what == "attention":
            attention(stage, args.json)
        elif args.what == "decode":
            name = "HuggingFaceTB/SmolLM2-135M-Instruct"
            decode(qr.load(name, backend="torch", device=stage.like.device, dtype=stage.dtype))
        else:
            memory(stage)
