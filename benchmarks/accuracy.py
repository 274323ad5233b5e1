"""Error against size on four kinds of text, the time that each way takes, and the targets.

python benchmarks/accuracy.py wikitext2-test.txt --folder DIR [--only quick 90MB] [--plot FILE.png]

Results gather in the folder, and the plot shows all that are there.
"""

import json
import sys
import time
import warnings
from pathlib import Path
from typing import NamedTuple

from panel import SMOLLM, TEXTS, Panel, parser

import qregistry as qr
from qregistry.writing.choice import choose
from qregistry.writing.destination import SHARD_BYTES
from qregistry.writing.from_model import read_model
from qregistry.writing.output import file_bytes

# From accuracy_peers.py: megabytes, and the KL on each of `TEXTS` or on the first alone.
PEERS = {
    "HQQ": (113, (0.2464, 0.2902, 0.2812, 0.2399)),
    "Q4_0": (90, (0.132,)),
    "IQ4_XS": (89, (0.0711, 0.0974, 0.0917, 0.0793)),
    "Q4_K_M": (104, (0.0311, 0.0382, 0.0371, 0.0311)),
    "Q5_K_M": (110, (0.011,)),
}


class Case(NamedTuple):
    """What `qr.load` is given, and for SmolLM2 the most KL on each text and the most seconds."""

    options: dict
    most_kl: tuple = ()
    most_seconds: float | None = None  # on two cores


def half_of(peer):
    return tuple(kl / 2 for kl in PEERS[peer][1])


def method(name, calibration=None, **others):
    return {"quantization": name, "calibration": calibration, **others}


CASES = {
    "wint4": Case(method("wint4"), (0.24,), 15),
    "quick": Case(method("wint4", "quick"), half_of("HQQ"), 6),
    "self": Case(method("wint4", "self"), (0.090,), 60),
    "90MB": Case({"target_size": "90MB"}, half_of("IQ4_XS")),
    "104MB": Case({"target_size": "104MB"}, half_of("Q4_K_M")),
    "nvfp4": Case(method("nvfp4"), (0.155,)),
    "nvfp4-self": Case(method("nvfp4", "self"), (0.10,)),
    "mxfp4-self": Case(method("mxfp4", "self"), (0.22,)),
    "w8a8-self": Case(method("w8a8", "self", activations="native"), (0.05,)),
}


def run(name, model, panel):
    qr.load(model, "wint8")  # importing the model's class is no part of the time
    start = time.perf_counter()
    quantized = qr.load(model, **{"activations": "a16"} | CASES[name].options)
    seconds = time.perf_counter() - start
    with warnings.catch_warnings(action="ignore", category=qr.QuantizationWarning):
        size = file_bytes(choose(read_model(quantized), None), SHARD_BYTES)
    return {"megabytes": size / 1e6, "seconds": seconds, "kl": panel.score(quantized)}


def misses(case, record):
    limits = zip(TEXTS, case.most_kl, strict=False)
    found = [f"{text} above {most:.4f}" for text, most in limits if record["kl"][text] > most]
    if case.most_seconds and record["seconds"] > case.most_seconds:
        found.append(f"over {case.most_seconds} s")
    return found


def plot(records, path):
    from matplotlib.figure import Figure
    from matplotlib.ticker import FormatStrFormatter, LogLocator, NullFormatter

    def point(record):
        return record["megabytes"], record["kl"]["prose"]

    sized = sorted(point(record) for name, record in records.items() if name.endswith("MB"))
    labels = {"wint4": "wint4", "quick": "wint4, quick", "self": "wint4, self"}
    fixed = {label: point(records[name]) for name, label in labels.items() if name in records}
    peers = {name: (size, kls[0]) for name, (size, kls) in PEERS.items() if name != "HQQ"}
    figure = Figure(figsize=(7, 4), layout="constrained")
    axes = figure.subplots()
    axes.plot(*zip(*sized, strict=True), "o-", label="qregistry --target-size")
    for points, style, label in (
        (fixed, "C0s", "qregistry -q wint4"),
        (peers, "C1x", "llama.cpp, with an importance matrix"),
    ):
        axes.plot(*zip(*points.values(), strict=True), style, fillstyle="none", label=label)
        for name, place in points.items():
            axes.annotate(name, place, xytext=(6, -3), textcoords="offset points", fontsize=8)
    axes.set(yscale="log", xlabel="weight files, MB", ylabel="KL from the float model")
    axes.set_title("SmolLM2-135M-Instruct on WikiText-2; lower is better", fontsize=10)
    axes.yaxis.set_major_locator(LogLocator(subs=(1, 2, 5)))
    axes.yaxis.set_major_formatter(FormatStrFormatter("%g"))
    axes.yaxis.set_minor_formatter(NullFormatter())
    axes.margins(x=0.2)
    axes.grid(alpha=0.25)
    axes.legend(fontsize=8, loc="lower left")
    figure.savefig(path, dpi=130)


def main():
    options = parser(__doc__)
    options.add_argument("--model", default=SMOLLM)
    options.add_argument("--windows", type=int, default=4)
    options.add_argument("--only", nargs="*", choices=CASES, default=CASES)
    options.add_argument("--plot", type=Path)
    args = options.parse_args()
    panel = Panel(args.model, args.prose, args.folder, args.windows)
    results = args.folder / f"{Path(args.model).name}.json"
    records = json.loads(results.read_text()) if results.exists() else {}
    missed = []
    for name in args.only:
        record = records[name] = run(name, args.model, panel)
        results.write_text(json.dumps(records, indent=2))
        kls = ", ".join(f"{text} {kl:.4f}" for text, kl in record["kl"].items())
        print(f"{name}: {record['megabytes']:.1f} MB, {record['seconds']:.1f} s, {kls}", flush=True)
        if args.model == SMOLLM:
            missed += [f"MISSED: {name}, {miss}" for miss in misses(CASES[name], record)]
    if args.plot:
        plot(records, args.plot)
    sys.exit("\n".join(missed) or None)


if __name__ == "__main__":
    main()
