"""Time whole models per token, and judge the targets.

On a CPU: SmolLM2-135M-Instruct. On a GPU: Llama-3-8B's shapes with random weights, which needs
16 GB in the temporary folder. Times include the prompt.
"""

import os
import statistics
import tempfile
import time
from functools import partial

from targets import ANY, Target, parser, report

import qregistry as qr
from qregistry import bench
from qregistry.loading.tokenizer import load_tokenizer

SMOLLM, PROMPT = "HuggingFaceTB/SmolLM2-135M-Instruct", "Once upon a time"
LLAMA = {
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "vocab_size": 128256,
    "max_position_embeddings": 8192,
    "eos_token_id": None,
}
LIMITS = {"2.5 ms": 2.5e3, "20 s": 20e6}

CPU_TARGETS = [
    Target((f"wint4{dtype}, {way}",), ANY, (f"float32, {way}",), 1.5)
    for way in ("qr.generate", "model.generate")
    for dtype in ("", " on float32")
]
GPU_TARGETS = [
    Target(("wint4, qr.generate",), ANY, ("2.5 ms",), 1),
    Target(("wint4, qr.generate",), ANY, ("bfloat16, compiled",), 3),
    Target(("wint4, model.generate",), ANY, ("bfloat16, model.generate",), 1),
    Target(("wint4, loading", "wint4, first text"), ANY, ("20 s",), 1),
]


def ours(model, tokenizer, count):
    pieces = []
    qr.generate(model, PROMPT, count, tokenizer=tokenizer, on_text=pieces.append)
    return len(pieces) - 1  # the last only ends the text


def plain(stage, model, tokenizer, count, **options):
    ids = stage.backend.tensor(tokenizer(PROMPT, return_tensors="np")["input_ids"], stage.like)
    if stage.backend.name == "paddle":
        new, _ = model.generate(ids, max_new_tokens=count, decode_strategy="greedy_search")
        return new.shape[1]
    text = model.generate(ids, max_new_tokens=count, do_sample=False, **options)
    return text.shape[1] - ids.shape[1]


def microseconds(stage, call):
    """The time of a call, and its result."""
    stage.synchronize()
    start = time.perf_counter()
    result = call()
    stage.synchronize()
    return 1e6 * (time.perf_counter() - start), result


def per_token(stage, ways, count, rounds):
    samples = {name: [] for name in ways}
    for name, way in ways.items():  # a compiled model is captured on its second text
        way(count if "compiled" in name else 3)
        way(count if "compiled" in name else 3)
    for _ in range(rounds):
        for name, way in ways.items():
            total, tokens = microseconds(stage, partial(way, count))
            samples[name].append(total / tokens)
    return {name: statistics.median(each) for name, each in samples.items()}


def both_ways(stage, models, tokenizer):
    ways = {f"{name}, qr.generate": partial(ours, m, tokenizer) for name, m in models.items()}
    return ways | {
        f"{name}, model.generate": partial(plain, stage, m, tokenizer) for name, m in models.items()
    }


def on_cpu(stage, count, rounds):
    load, times = partial(qr.load, SMOLLM, backend=stage.backend.name, device="cpu"), {}
    models = {"float32": load(dtype="float32")}
    times["wint4, loading"], models["wint4"] = microseconds(stage, partial(load, "wint4"))
    if stage.backend.name == "torch":  # where the checkpoint's bfloat16 is the default
        models["wint4 on float32"] = load("wint4", dtype="float32")
    ways = both_ways(stage, models, load_tokenizer(models["float32"]))
    return times | per_token(stage, ways, count or 48, rounds)


def on_gpu(stage, count, rounds):
    import tokenizers
    import transformers

    with stage.like.device:
        config = transformers.LlamaConfig(**LLAMA)
        dense = transformers.AutoModelForCausalLM.from_config(config, dtype=stage.like.dtype).eval()
    words = tokenizers.models.WordLevel({f"w{i}": i for i in range(config.vocab_size)}, "w0")
    words = tokenizers.Tokenizer(words)
    words.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    tokenizer, times = transformers.PreTrainedTokenizerFast(tokenizer_object=words), {}
    with tempfile.TemporaryDirectory() as folder:
        os.environ["TRITON_CACHE_DIR"] = f"{folder}/triton"  # so the first text compiles it all
        dense.save_pretrained(folder)
        load = partial(qr.load, folder, "wint4", "torch", stage.like.device)
        times["wint4, loading"], model = microseconds(stage, load)
        times["wint4, first text"], _ = microseconds(stage, partial(ours, model, tokenizer, 8))
        ways = both_ways(stage, {"wint4": model, "bfloat16": dense}, tokenizer)
        ways["bfloat16, compiled"] = partial(
            plain, stage, dense, tokenizer, cache_implementation="static"
        )
        return times | per_token(stage, ways, count or 256, rounds)


def main():
    options = parser(__doc__)
    options.add_argument("--backend")
    options.add_argument("--tokens", type=int)
    options.add_argument("--rounds", type=int, default=3)
    args = options.parse_args()
    stage = bench.Testbed(args.backend, args.device, args.dtype)
    model, run, targets = "SmolLM2-135M", on_cpu, CPU_TARGETS
    if stage.device.type == "cuda":
        model, run, targets = "Llama-3-8B", on_gpu, GPU_TARGETS
    with stage.inference():
        times = run(stage, args.tokens, args.rounds)
    for name, us in times.items():
        print(f"{name:35}{us / 1e3:10.2f} ms")
    records = [
        {"model": model, "rows": 1, "name": n, "us": us} for n, us in (times | LIMITS).items()
    ]
    report(stage, targets, records, args.json)


if __name__ == "__main__":
    main()
