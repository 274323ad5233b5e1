import io
import os
import sys
import time
from contextlib import redirect_stdout
from typing import Annotated

import typer

from qregistry.api import generation
from qregistry.api.loading import load
from qregistry.cli import options
from qregistry.cli.output import note, plain, print_json
from qregistry.loading.tokenizer import load_tokenizer


def generate(
    model: options.Model,
    prompt: Annotated[str, typer.Option(help="The text to continue.")],
    quantization: options.Quantization = None,
    max_new_tokens: Annotated[int, typer.Option(min=1)] = 64,
    chat: Annotated[bool, typer.Option("--chat", help="Use the model's chat template.")] = False,
    backend: options.Backend = None,
    device: options.Device = None,
    dtype: options.Dtype = None,
    activations: options.Activations = None,
    kv_cache: Annotated[str | None, typer.Option(help="auto, none, or a cache type.")] = None,
    tensor_parallel_size: options.TensorParallelSize = None,
    trust_remote_code: options.TrustRemoteCode = False,
    config: options.Config = None,
    json: options.Json = False,
) -> None:
    """Load a model, quantize it if asked, and stream its greedy continuation."""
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
    if os.environ.get("RANK", os.environ.get("PADDLE_TRAINER_ID", "0")) != "0":
        sys.stdout = io.StringIO()  # under a launcher, the first process speaks for all
    out = sys.stdout
    times: list[float] = []

    def on_text(text: str) -> None:
        times.append(time.perf_counter())
        if not json:
            print(plain(text), end="", flush=True, file=out)

    with redirect_stdout(sys.stderr):  # model libraries print as they please
        loaded = load(model, trust_remote_code=trust_remote_code, **given)
        tokenizer = load_tokenizer(loaded, trust_remote_code=trust_remote_code)
        if not (chat or json):
            print(plain(prompt), end="", flush=True, file=out)
        text = generation.generate(
            loaded, prompt, max_new_tokens, chat=chat, tokenizer=tokenizer, on_text=on_text
        )
    steps = times[:-1]  # the last only ends the text
    rate = (len(steps) - 1) / (steps[-1] - steps[0]) if len(steps) > 1 else None
    if json:
        method = loaded.qregistry.config and loaded.qregistry.config.name()
        print_json(
            {"prompt": prompt, "text": text, "quantization": method, "tokens_per_second": rate}
        )
    else:
        print(flush=True)
        if rate:
            note(f"{rate:.1f} tokens/s")
