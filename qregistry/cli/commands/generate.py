import io
import os
import sys
import time
from contextlib import redirect_stdout
from typing import Annotated

import typer

from qregistry.api.generation import TextGenerator
from qregistry.api.loading import load
from qregistry.base.errors import QuantizationError
from qregistry.cli import options
from qregistry.cli.output import note, plain, print_json
from qregistry.cli.progress import progress
from qregistry.loading.generation import Sampling
from qregistry.loading.state import QuantizationState
from qregistry.loading.tokenizer import load_tokenizer


def generate(
    model: options.Model,
    prompt: Annotated[
        list[str] | None,
        typer.Option(help="The text to continue. May be repeated. [default: stdin]"),
    ] = None,
    quantization: options.Quantization = None,
    calibration: options.Calibration = None,
    max_new_tokens: options.MaxNewTokens = 64,
    chat: Annotated[bool, typer.Option("--chat", help="Use the model's chat template.")] = False,
    system: options.System = None,
    stop: options.Stop = None,
    temperature: options.Temperature = None,
    top_p: options.TopP = None,
    top_k: options.TopK = None,
    repetition_penalty: options.RepetitionPenalty = None,
    seed: options.Seed = None,
    backend: options.Backend = None,
    device: options.Device = None,
    dtype: options.Dtype = None,
    activations: options.Activations = None,
    kv_cache: options.KvCache = None,
    tensor_parallel_size: options.TensorParallelSize = None,
    trust_remote_code: options.TrustRemoteCode = False,
    config: options.Config = None,
    json: options.Json = False,
) -> None:
    """Load a model, quantize it if asked, and stream its continuation of each prompt."""
    sampling = Sampling(temperature, top_p, top_k, repetition_penalty, seed)
    given = options.settle(
        config,
        quantization=quantization,
        backend=backend,
        device=device,
        dtype=dtype,
        activations=activations,
        kv_cache=kv_cache,
        tensor_parallel_size=tensor_parallel_size,
    )
    prompts = prompt or [_read_stdin(given.get("tensor_parallel_size", 1))]
    if os.environ.get("RANK", os.environ.get("PADDLE_TRAINER_ID", "0")) != "0":
        sys.stdout = io.StringIO()  # under a launcher, the first process speaks for all
    with progress() as report, redirect_stdout(sys.stderr):  # model libraries print freely
        if calibration is not None:
            given["calibration"] = {"data": calibration, "progress": report}
        loaded = load(model, trust_remote_code=trust_remote_code, **given)
        tokenizer = load_tokenizer(loaded, trust_remote_code=trust_remote_code)
    chat = chat or system is not None
    generator = TextGenerator(loaded, tokenizer, max_new_tokens, sampling, stop, chat, system)
    for each in prompts:
        generator.encode(each)  # refuse a bad one before anything is printed
    results = [_continue(generator, each, json) for each in prompts]
    if json:
        print_json(results if len(results) > 1 else results[0])


def _read_stdin(processes: int) -> str:
    if processes > 1:
        raise QuantizationError("several processes cannot share stdin; give --prompt")
    if sys.stdin.isatty():
        raise QuantizationError("give --prompt or pipe a text in; `qregistry chat` converses")
    return sys.stdin.read().removesuffix("\n")


def _continue(generator: TextGenerator, prompt: str, quiet: bool) -> dict[str, object]:
    out = io.StringIO() if quiet else sys.stdout
    times: list[float] = []

    def on_text(text: str) -> None:
        if not (times or generator.chat):  # only now, so that no warning splits the line
            text = prompt + text
        times.append(time.perf_counter())
        print(plain(text), end="", flush=True, file=out)

    with redirect_stdout(sys.stderr):
        text = generator.generate(prompt, on_text)
    print(flush=True, file=out)
    steps = times[:-1]  # the last only ends the text
    rate = (len(steps) - 1) / (steps[-1] - steps[0]) if len(steps) > 1 else None
    if rate and not quiet:
        note(f"{rate:.1f} tokens/s")
    config = QuantizationState.of(generator.model).config
    method = config and config.name()
    return {"prompt": prompt, "text": text, "quantization": method, "tokens_per_second": rate}
