"""Draw the JSON of layers.py, experts.py, generate.py and llamacpp.py: a panel for each file."""

import argparse
import json
from collections import defaultdict
from pathlib import Path

from matplotlib import colormaps
from matplotlib.figure import Figure
from matplotlib.ticker import FormatStrFormatter, LogLocator, NullFormatter

JOBS = {
    "prompt": "prompt of 512",
    "decoding": "decoding",
    "long": "decoding at 2,048",
    "quantizing": "quantizing",
}


def draw_layers(axes, records):
    """Speed over the float layer, summed over the shapes. Peers are dashed."""
    times, peers = defaultdict(lambda: defaultdict(dict)), set()
    for record in records:
        if record["name"] != "memory ceiling":
            times[record["name"]][record["rows"]][tuple(record["shape"])] = record["us"]
            peers |= {record["name"]} if record["peer"] else set()
    floats = times.pop("torch float32", None) or times.pop("float")
    colors = colormaps["tab20"].colors
    axes.set_prop_cycle(color=colors[::2] + colors[1::2])  # the default has too few
    for name, by_rows in times.items():
        rows = sorted(by_rows)
        speeds = [sum(map(floats[m].get, by_rows[m])) / sum(by_rows[m].values()) for m in rows]
        axes.plot(rows, speeds, "x--" if name in peers else "o-", label=name, markersize=4)
    axes.axhline(1, color="gray", linewidth=0.8)
    axes.set(xscale="log", yscale="log", xlabel="rows", ylabel="times as fast as unquantized")
    axes.set_xticks(sorted(floats), map(str, sorted(floats)))
    axes.yaxis.set_major_locator(LogLocator(subs=(1, 2, 3, 5)))
    axes.yaxis.set_major_formatter(FormatStrFormatter("%gx"))
    for axis in (axes.xaxis, axes.yaxis):
        axis.set_minor_formatter(NullFormatter())
    axes.legend(fontsize=7, frameon=False, ncols=2)


def draw_tokens(axes, records):
    """Time for one token, of a whole model or of a layer of experts."""
    whole = [r for r in records if r["name"].endswith(("generate", "compiled"))]
    shown = whole or [r for r in records if r["rows"] == records[0]["rows"]]
    names = [record["name"] for record in shown]
    floats = "float", "bfloat", "transformers", "humming"
    colors = ["silver" if name.startswith(floats) else "tab:blue" for name in names]
    axes.bar_label(axes.barh(names, [r["us"] / 1e3 for r in shown], color=colors), fmt=" %.3g")
    axes.invert_yaxis()
    axes.margins(x=0.15)
    axes.set_xlabel("milliseconds per token" if whole else "milliseconds, one layer of experts")


def draw_llamacpp(axes, records):
    """Speed over llama.cpp, for each model and job."""
    times = {(record["model"], *record["name"].split(", ")): record["us"] for record in records}
    speeds = {
        f"{model.upper()}: {JOBS[job]}": us / times[model, "qregistry", job]
        for (model, engine, job), us in times.items()
        if engine == "llama.cpp"
    }
    axes.bar_label(axes.barh(list(speeds), list(speeds.values())), fmt=" %.2fx")
    axes.axvline(1, color="gray", linewidth=0.8)
    axes.invert_yaxis()
    axes.margins(x=0.15)
    axes.set_xlabel("times as fast as llama.cpp's Q4_0")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("files", nargs="+", type=Path)
    parser.add_argument("-o", type=Path, default=Path(__file__).parents[1] / "docs/performance.png")
    args = parser.parse_args()
    columns = min(len(args.files), 2)
    rows = -(-len(args.files) // columns)
    figure = Figure(figsize=(6 * columns, 4 * rows), layout="constrained")
    for number, path in enumerate(args.files, 1):
        run, axes = json.loads(path.read_text()), figure.add_subplot(rows, columns, number)
        records = [record for record in run["results"] if "us" in record]
        if any(record["name"].startswith("llama.cpp") for record in records):
            subject = "wint4"
            draw_llamacpp(axes, records)
        else:
            subject = records[0]["model"]
            records = [record for record in records if record["model"] == subject]
            (draw_layers if "shape" in records[0] else draw_tokens)(axes, records)
        axes.set_title(f"{subject} on {run['backend']}\n{run['hardware']}", fontsize=10)
        axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(args.o, dpi=110)


if __name__ == "__main__":
    main()
