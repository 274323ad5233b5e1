import sys
from collections.abc import Iterator
from contextlib import redirect_stdout, suppress

from qregistry.api.generation import TextGenerator
from qregistry.api.loading import load
from qregistry.base.errors import QuantizationError
from qregistry.cli import options
from qregistry.cli.output import note, plain, say
from qregistry.cli.progress import progress
from qregistry.loading.generation import PrefixCache, Sampling
from qregistry.loading.tokenizer import load_tokenizer


def chat(
    model: options.Model,
    quantization: options.Quantization = None,
    calibration: options.Calibration = None,
    max_new_tokens: options.MaxNewTokens = 512,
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
    trust_remote_code: options.TrustRemoteCode = False,
    config: options.Config = None,
) -> None:
    """Load a model, quantize it if asked, and hold a conversation: a line is a message."""
    sampling = Sampling(temperature, top_p, top_k, repetition_penalty, seed)
    given = options.settle(
        config,
        quantization=quantization,
        backend=backend,
        device=device,
        dtype=dtype,
        activations=activations,
        kv_cache=kv_cache,
    )
    with progress() as report, redirect_stdout(sys.stderr):  # model libraries print freely
        if calibration is not None:
            given["calibration"] = {"data": calibration, "progress": report}
        loaded = load(model, trust_remote_code=trust_remote_code, **given)
        tokenizer = load_tokenizer(loaded, trust_remote_code=trust_remote_code)
    generator = TextGenerator(
        loaded, tokenizer, max_new_tokens, sampling, stop, True, system, PrefixCache()
    )
    generator.encode("Hello")  # a model that cannot chat says so before anyone types
    is_typed = sys.stdin.isatty()
    messages: list[dict[str, str]] = []
    for line in _typed_lines() if is_typed else _piped_lines():
        if line.strip() == "/clear":
            messages = []
        elif line.strip():
            asked = [*messages, {"role": "user", "content": line}]
            try:
                reply = _reply(generator, asked, is_typed)
                messages = [*asked, {"role": "assistant", "content": reply}]
            except QuantizationError as error:
                if not is_typed:
                    raise
                note(f"error: {error}. /clear starts a new conversation")


def _typed_lines() -> Iterator[str]:
    with suppress(ImportError):
        import readline  # noqa: F401  (it gives `input` editing and history)
    note("Ctrl-C stops a reply, /clear starts again, and Ctrl-D leaves.")
    while True:
        try:
            yield input("> ")
        except KeyboardInterrupt:
            say()
        except EOFError:
            say()
            return


def _piped_lines() -> Iterator[str]:
    for line in sys.stdin:
        line = line.rstrip("\r\n")
        if sys.stdout.isatty():  # whoever watches sees both sides
            say(f"> {line}")
        yield line


def _reply(generator: TextGenerator, messages: list[dict[str, str]], is_typed: bool) -> str:
    """Stream it. One that is stopped from the keyboard counts as far as it was shown."""
    out = sys.stdout
    pieces = []

    def on_text(text: str) -> None:
        pieces.append(text)
        print(plain(text), end="", flush=True, file=out)

    try:
        with redirect_stdout(sys.stderr):
            generator.generate(messages, on_text)
    except KeyboardInterrupt:
        if not is_typed:
            raise
    print(end="\n\n" if out.isatty() else "\n", flush=True)
    return "".join(pieces)
