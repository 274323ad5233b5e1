"""Time prompts, decoding and quantizing on a CPU, beside llama.cpp if its tools are on the PATH.

Build `llama-bench` and `llama-quantize` for this processor: generic builds are many times slower.
The two take turns, and each figure is a median.
The models and their quantized forms are made once in --folder, which needs 8 GB.
"""

import json
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import tokenizers
import torch
import transformers
from huggingface_hub import snapshot_download
from safetensors import safe_open
from targets import ANY, Target, parser, report

import qregistry as qr
from qregistry import bench
from qregistry.base.threads import thread_count

SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
RANDOM_LLAMA = {
    "hidden_size": 2048,
    "intermediate_size": 8192,
    "num_hidden_layers": 16,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "vocab_size": 49152,
    "max_position_embeddings": 8192,
    "tie_word_embeddings": True,
}
SPEC = json.dumps({"quantization": "wint4", "rules": {"lm_head": "wint8"}})  # near Q4_0's bytes
# The tokens of the prompt, and how many are decoded after it. Without any, the prompt is timed.
JOBS = {"prompt": (512, 0), "decoding": (1, 64), "long": (2048, 32)}
FACTORS = {
    "1b": {"prompt": 2, "decoding": 1.45, "long": 2, "quantizing": 2},
    "135m": {"prompt": 1.5, "decoding": 1.8, "long": 2},
}
TARGETS = [
    Target((f"qregistry, {job}",), ANY, (f"llama.cpp, {job}",), factor, models=(model,))
    for model, factors in FACTORS.items()
    for job, factor in factors.items()
]


def source_of(model, folder):
    if model == "135m":
        return Path(snapshot_download(SMOLLM, allow_patterns=["*.json", "model.safetensors"]))
    if not (folder / model).exists():
        config = transformers.LlamaConfig(**RANDOM_LLAMA)
        llama = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
        llama.save_pretrained(folder / model)
    return folder / model


def write_gguf(source, path):
    """A file for timing alone: it has no tokenizer, and rotary pairs stay in their own order."""
    import gguf

    config = transformers.AutoConfig.from_pretrained(source)
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_tokenizer_model("none")
    writer.add_vocab_size(config.vocab_size)
    writer.add_context_length(config.max_position_embeddings)
    writer.add_embedding_length(config.hidden_size)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_block_count(config.num_hidden_layers)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config.num_hidden_layers)
    with safe_open(source / "model.safetensors", "pt") as file:
        for key in file.keys():  # noqa: SIM118
            name, tensor = names.get_name(key, [".weight"]), file.get_tensor(key)
            if tensor.dim() == 1:
                writer.add_tensor(name, tensor.float().numpy())
            else:
                octets = tensor.view(torch.uint8).numpy()
                writer.add_tensor(name, octets, raw_dtype=gguf.GGMLQuantizationType.BF16)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def output_of(*command):
    return subprocess.run(list(map(str, command)), check=True, capture_output=True).stdout


class Qregistry:
    name = "qregistry"

    def __init__(self, source, stem, testbed):
        self.source = source
        quantized = stem.with_suffix(".wint4")
        if not quantized.exists():
            self.quantize(quantized, SPEC)
        self.model = qr.load(quantized, None, testbed.backend.name, "cpu", testbed.dtype)
        self.model.generation_config.eos_token_id = None
        vocabulary = {f"w{i}": i for i in range(self.model.config.vocab_size)}
        words = tokenizers.Tokenizer(tokenizers.models.WordLevel(vocabulary, "w0"))
        words.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
        self.tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=words)
        self.per_token(32, 4)  # compiles

    def quantize(self, out, spec="wint4"):
        output_of(sys.executable, "-m", "qregistry", "quantize", self.source, "-q", spec, "-o", out)

    def per_token(self, prompt, decoded):
        text, times = " ".join(f"w{100 + i}" for i in range(prompt)), [time.perf_counter()]

        def note(_):
            times.append(time.perf_counter())

        qr.generate(self.model, text, decoded + 1, tokenizer=self.tokenizer, on_text=note)
        first, last = times[1], times[decoded + 1]
        return (last - first) / decoded if decoded else (first - times[0]) / prompt


class LlamaCpp:
    name = "llama.cpp"

    def __init__(self, source, stem, testbed):
        self.source = stem.with_suffix(".bf16.gguf")
        self.model = stem.with_suffix(".q4_0.gguf")
        if not self.model.exists():
            write_gguf(source, self.source)
            self.quantize(self.model)

    def quantize(self, out):
        output_of("llama-quantize", self.source, out, "Q4_0", thread_count())

    def per_token(self, prompt, decoded):
        sizes = ("-p", 0, "-d", prompt, "-n", decoded) if decoded else ("-p", prompt, "-n", 0)
        options = "-m", self.model, "-t", thread_count(), "-r", 1, "-o", "json"
        (run,) = json.loads(output_of("llama-bench", *sizes, *options))
        return 1 / run["avg_ts"]


def seconds(engine, job, folder):
    """For a token, or for the whole command that quantizes a model from file to file."""
    os.sync()  # or the files of an earlier job would be written meanwhile
    if job in JOBS:
        return engine.per_token(*JOBS[job])
    with tempfile.TemporaryDirectory(dir=folder) as spare:
        start = time.perf_counter()
        engine.quantize(Path(spare, "out"))
        return time.perf_counter() - start


def main():
    options = parser(__doc__)
    jobs = [*JOBS, "quantizing"]
    options.add_argument("--folder", type=Path, default=Path(tempfile.gettempdir(), "llamacpp"))
    options.add_argument("--models", nargs="+", choices=FACTORS, default=list(FACTORS))
    options.add_argument("--jobs", nargs="*", choices=jobs, default=jobs)
    options.add_argument("--rounds", type=int, default=5)
    args = options.parse_args()
    args.folder.mkdir(parents=True, exist_ok=True)
    testbed, records = bench.Testbed("torch", "cpu", args.dtype or "bfloat16"), []
    has_peer = all(map(shutil.which, ("llama-bench", "llama-quantize")))
    for model in args.models:
        source = source_of(model, args.folder)
        kinds = (Qregistry, LlamaCpp) if has_peer else (Qregistry,)
        engines = [kind(source, args.folder / model, testbed) for kind in kinds]
        for job in args.jobs:
            turns = [[seconds(e, job, args.folder) for e in engines] for _ in range(args.rounds)]
            for engine, samples in zip(engines, zip(*turns, strict=True), strict=True):
                name, taken = f"{engine.name}, {job}", statistics.median(samples)
                figure = f"{1 / taken:8.1f} tokens/s" if job in JOBS else f"{taken:8.1f} s"
                print(f"{model:6}{name:24}{figure}", flush=True)
                records.append({"model": model, "rows": 1, "name": name, "us": 1e6 * taken})
    report(testbed, TARGETS, records, args.json)


if __name__ == "__main__":
    main()
