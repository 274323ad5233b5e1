"""Options that several commands take, and FastDeploy's flat YAML that may supply them."""

import difflib
from pathlib import Path
from typing import Annotated, Any

import typer

from qregistry.base.documents import read_document
from qregistry.base.errors import QuantizationError, abbreviate, unknown_choice
from qregistry.base.options import tidy
from qregistry.base.registry import fold
from qregistry.config.blocks import EXTRA_KEYS

Model = Annotated[str, typer.Argument(help="A folder or a Hugging Face id.")]
Quantization = Annotated[
    str | None,
    typer.Option(
        "--quantization", "-q", metavar="SPEC", help="A method, JSON, preset or YAML file."
    ),
]
Backend = Annotated[str | None, typer.Option(help="torch or paddle. [default: the one installed]")]
Device = Annotated[str | None, typer.Option(help="cpu, cuda or cuda:N. [default: a GPU if any]")]
Dtype = Annotated[
    str | None, typer.Option(help="bfloat16, float16 or float32. [default: as stored]")
]
Activations = Annotated[str | None, typer.Option(help="auto, native or a16. [default: auto]")]
TensorParallelSize = Annotated[int | None, typer.Option(min=1, help="Ranks that share each layer.")]
TrustRemoteCode = Annotated[bool, typer.Option(help="Run the model's own Python files.")]
Config = Annotated[
    Path | None, typer.Option(metavar="FILE.yaml", help="Defaults for these options.")
]
Json = Annotated[bool, typer.Option("--json", help="Print JSON alone on stdout.")]
Calibration = Annotated[
    str | None,
    typer.Option(
        metavar="quick|self|FILE",
        help="Calibrate on random tokens, on text that the model writes, or on a file.",
    ),
]
KvCache = Annotated[str | None, typer.Option(help="auto, none, or a cache type.")]

MaxNewTokens = Annotated[int, typer.Option(min=1, help="The most tokens in one answer.")]
System = Annotated[str | None, typer.Option(help="A system prompt, for the chat template.")]
Stop = Annotated[list[str] | None, typer.Option(help="End before this text. May be repeated.")]
Temperature = Annotated[float | None, typer.Option(help="Sample at this. [default: greedy]")]
TopP = Annotated[float | None, typer.Option(help="Sample among the tokens that hold this share.")]
TopK = Annotated[int | None, typer.Option(help="Sample among this many tokens; 0 is all.")]
RepetitionPenalty = Annotated[float | None, typer.Option(help="Above 1 discourages repeats.")]
Seed = Annotated[int | None, typer.Option(help="Makes sampling repeat.")]

# What a config file may set, with the types that each takes.
FILE_OPTIONS: dict[str, type | tuple[type, ...]] = {
    "quantization": (str, dict),
    "backend": str,
    "device": str,
    "dtype": str,
    "activations": str,
    "kv_cache": str,
    "tensor_parallel_size": int,
    "dynamic_load_weight": bool,
}


def settle(config: Path | None, **flags: Any) -> dict[str, Any]:
    """The given options that have a value: from the command line, or else from the file."""
    file = (
        {fold(key): value for key, value in tidy(read_document(config)).items()} if config else {}
    )
    for key, value in file.items():
        if key not in FILE_OPTIONS:
            continue
        if FILE_OPTIONS[key] is int and isinstance(value, str) and value.strip().isdecimal():
            file[key] = int(value)
        elif not isinstance(value, FILE_OPTIONS[key]):
            raise QuantizationError(f"{config}: {key} cannot be {value!r:.60}")
    # FastDeploy's files hold server settings too, so only near misses are errors.
    ignored = [key for key in file if key not in FILE_OPTIONS]
    for key in ignored:
        if difflib.get_close_matches(key[:100], FILE_OPTIONS, cutoff=0.9):
            raise QuantizationError(f"{config}: {unknown_choice('option', key, FILE_OPTIONS)}")
    if stray := [key for key in ignored if key in EXTRA_KEYS or key.endswith("quant_type")]:
        raise QuantizationError(
            f"{config}: {abbreviate(stray)} belongs in a mapping under quantization"
        )
    merged = {key: file.get(key) if value is None else value for key, value in flags.items()}
    return {key: value for key, value in merged.items() if value is not None}
