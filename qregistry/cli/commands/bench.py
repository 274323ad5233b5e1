import re
import sys
from collections import defaultdict
from contextlib import redirect_stdout
from typing import Annotated, Any

import typer

from qregistry.base.errors import QuantizationError
from qregistry.cli import options
from qregistry.cli.output import note, print_json, print_table, say
from qregistry.kernels import check_activations


def bench(
    model: Annotated[str | None, typer.Argument(help="A folder or hub id, for its shapes.")] = None,
    quantization: Annotated[
        list[str] | None,
        typer.Option(
            "--quantization", "-q", metavar="SPEC", help="Repeatable. [default: stored, or wint4]"
        ),
    ] = None,
    rows: Annotated[str, typer.Option(help="Rows of the input, with commas between.")] = "1,16,256",
    shape: Annotated[
        list[str] | None, typer.Option(metavar="NxK", help="Outputs x inputs. Repeatable.")
    ] = None,
    backend: options.Backend = None,
    device: options.Device = None,
    dtype: Annotated[
        str | None, typer.Option(help="[default: float32 on a CPU, bfloat16 on a GPU]")
    ] = None,
    activations: options.Activations = None,
    config: options.Config = None,
    json: options.Json = False,
) -> None:
    """Time quantized layers beside the float layer and the other kernels that are installed."""
    from qregistry.bench import Testbed, cases_for, measure

    given = options.settle(
        config,
        quantization=quantization,
        backend=backend,
        device=device,
        dtype=dtype,
        activations=activations,
    )
    check_activations(mode := given.get("activations", "auto"))
    counts = _numbers(rows, r"N(,N)*", "--rows takes positive numbers, such as 1,16,256")
    pairs = (_numbers(s, "NxN", "--shape takes outputs x inputs: 4096x1024") for s in shape or ())
    shapes = [(outputs, inputs) for outputs, inputs in pairs]
    if model and shapes:
        raise QuantizationError("a model has its own shapes; give either it or --shape")
    specs = quantization or [given["quantization"]] if "quantization" in given else []
    with redirect_stdout(sys.stderr):  # peers print as they please
        testbed = Testbed(given.get("backend"), given.get("device"), given.get("dtype"))
        records: list[dict[str, Any]] = []
        for case in cases_for(model, specs, shapes, testbed.device.type):
            note("timing {}x{}".format(*case.shape))
            records += measure(testbed, case, counts, mode)
    machine = testbed.describe()
    if json:
        print_json(machine | {"results": records})
    else:
        say("{backend} on {device} ({hardware}), {dtype}, cold caches\n".format(**machine))
        _print(records)
    if any("problem" in record and not record["peer"] for record in records):
        note("error: a layer of qregistry's own gave a wrong result")
        raise typer.Exit(1)


def _numbers(text: str, pattern: str, hint: str) -> tuple[int, ...]:
    if not re.fullmatch(pattern.replace("N", r"\s*[1-9][0-9]{0,5}\s*"), text):
        raise QuantizationError(f"{hint}, not {text!r:.60}")
    return tuple(map(int, re.findall(r"[0-9]+", text)))


def _print(records: list[dict[str, Any]]) -> None:
    races: dict[tuple, list] = defaultdict(list)
    for record in records:
        races["x".join(map(str, record["shape"])), record["count"], record["rows"]].append(record)
    formats = {"us": "{:.1f}", "speed": "{:.2f}x", "host_us": "{:.1f}", "error": "{:.4f}"}
    formats |= {"problem": "{}"}
    lines = []
    for key, each in races.items():
        for record in each:
            if "us" in record and "us" in each[0]:
                record = record | {"speed": each[0]["us"] / record["us"]}
            lines.append((key, record))
    shown = [name for name in formats if any(name in record for _, record in lines)]
    print_table(
        ("shape", "layers", "rows", "kernel", *(name.replace("_", " ") for name in shown)),
        [
            (*key, r["name"], *(formats[c].format(r[c]) if c in r else None for c in shown))
            for key, r in lines
        ],
    )
    say("\nSpeed and error are against the float layer.")
