from typing import Annotated, Any

import typer

from qregistry.api import conversion, explanation
from qregistry.checkpoint import Checkpoint
from qregistry.cli import options
from qregistry.cli.output import print_json, print_table, say, size
from qregistry.cli.writing import say_readers
from qregistry.config.resolution import resolve
from qregistry.kernels import check_activations
from qregistry.kernels.devices import find_device


def explain(
    model: options.Model,
    quantization: options.Quantization = None,
    device: Annotated[
        str | None, typer.Option(help="cpu, cuda, or sm_90 for any such GPU.")
    ] = None,
    dtype: options.Dtype = None,
    activations: options.Activations = None,
    tensor_parallel_size: options.TensorParallelSize = None,
    config: options.Config = None,
    json: options.Json = False,
) -> None:
    """Show what would happen to each layer, and why. No weights are read."""
    given = options.settle(
        config,
        quantization=quantization,
        device=device,
        dtype=dtype,
        activations=activations,
        tensor_parallel_size=tensor_parallel_size,
        dynamic_load_weight=None,
    )
    check_activations(mode := given.get("activations", "auto"))
    checkpoint, ranks = Checkpoint.of(model), given.get("tensor_parallel_size", 1)
    resolved = resolve(
        given.get("quantization"), checkpoint, ranks, given.get("dynamic_load_weight", False)
    )
    target = find_device(given.get("device"))
    report = explanation.explain(checkpoint, resolved, target, given.get("dtype"), mode, ranks)
    report["output"] = conversion.forecast(checkpoint, resolved)
    if json:
        print_json(report)
    else:
        _print(report)


def _print(report: dict[str, Any]) -> None:
    if report["method"]:
        state = "stored quantized" if report["is_quantized"] else "quantized while loading"
        say(f"{report['method']}, from the {report['source']}; {state}; on {report['device']}\n")
    else:
        say("No quantization is asked for or stored.\n")
    if report["layers"]:
        _print_layers(report)
    else:
        say("There are no tensor headers, so these are the rules alone; the first match wins.")
        print_table(("layers", "scheme"), [*report["rules"].items(), *report["defaults"].items()])
        say("Heads, embeddings and routers stay float unless they are named.")
    if report["kv_cache"]:
        _print_cache(report["kv_cache"], report["totals"]["bytes"])
    if output := report["output"]:
        state = "It is stored as" if report["is_quantized"] else "quantize would write"
        say(f"\n{state} {output['format']}{':' if output['readers'] else '.'}")
        say_readers(output["readers"])


def _print_cache(cache: dict[str, Any], model_bytes: int) -> None:
    """`model_bytes` is 0 without tensor headers, and then the kind of scales is unknown too."""
    line = f"KV cache: {cache['scheme']}"
    if model_bytes:
        line += ", stored scales" if cache["static_scales"] else ", dynamic scales"
    say(line)
    if per_token := cache.get("bytes_per_token"):
        line = (
            f"  {size(per_token)} a token, from {size(cache['float_bytes_per_token'])} in 16 bits"
        )
        if model_bytes:
            share = 4096 * per_token / (4096 * per_token + model_bytes)
            line += f"; {share:.1%} of the bytes at 4,096 tokens"
        say(line)


def _print_layers(report: dict[str, Any]) -> None:
    totals, rows = report["totals"], []
    for group in sorted(report["layers"], key=lambda group: not group["scheme"]):
        scheme, kernel = group["scheme"] or "float", group["kernel"]
        if "inputs" in scheme or group["inputs"] == "quantized":
            kernel += f", {group['inputs']} inputs"
        shape = "x".join(map(str, group["shape"]))
        rows.append(
            (
                group["name"],
                group["count"],
                shape,
                scheme,
                group["rule"],
                kernel,
                size(group["bytes"]),
            )
        )
    print_table(("layers", "count", "shape", "scheme", "decided by", "kernel", "bytes"), rows)
    say(f"\nTotal: {size(totals['bytes'])}, from {size(totals['checkpoint_bytes'])} on disk")
    if bits := totals["bits_per_quantized_weight"]:
        say(f"Quantized: {size(totals['quantized_bytes'])} at {bits:.2f} bits per weight")
    for label, key in (("Experts", "expert_bytes"), ("Stays float", "float_bytes")):
        if totals[key]:
            say(f"{label}: {size(totals[key])} ({totals[key] / totals['bytes']:.1%})")
    for name, count in report["other_matrices"].items():
        say(f"  not a linear layer: {name}, {size(count)}")
    if split := report["tensor_parallel"]:
        say(f"Each of {split['size']} ranks: {size(split['bytes_per_rank'])}, by the usual plan")
    if report["unmatched_rules"]:
        say(f"Rules that matched nothing: {', '.join(report['unmatched_rules'])}")
