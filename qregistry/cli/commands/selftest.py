from collections import Counter, defaultdict
from dataclasses import asdict
from typing import TYPE_CHECKING, Annotated

import typer

from qregistry.cli import options
from qregistry.cli.output import note, print_json, print_table, say

if TYPE_CHECKING:
    from qregistry.selftest import Report, Result

WORDS = {"passed": "passed", "failed": "FAILED", "unavailable": "not available"}


def selftest(
    backend: options.Backend = None,
    device: options.Device = None,
    dtype: Annotated[
        str | None, typer.Option(help="[default: float32 on a CPU, bfloat16 on a GPU]")
    ] = None,
    only: Annotated[
        list[str] | None,
        typer.Option(
            metavar="PART",
            help="decoding, matmul, experts, cache, training, quantizing or speed. Repeatable.",
        ),
    ] = None,
    jobs: Annotated[
        int | None, typer.Option(min=1, help="Parts at a time. [default: one per core, up to 6]")
    ] = None,
    json: options.Json = False,
) -> None:
    """Check every kernel on this device, and time a layer and a token. Under five minutes."""
    from qregistry.selftest import PARTS, Setup, run  # which other commands need not wait for

    started: set[str] = set()

    def progress(result: "Result") -> None:
        if result.part not in started:
            started.add(result.part)
            note(f"checking {result.part}")

    report = run(Setup(backend, device, dtype), only or PARTS, jobs, progress)
    if json:
        head = {"passed": report.passed, "versions": report.versions}
        print_json(head | report.machine | {"checks": list(map(asdict, report.results))})
    else:
        _print(report)
    if not report.passed:
        raise typer.Exit(1)


def _print(report: "Report") -> None:
    say(", ".join(f"{name} {version}" for name, version in report.versions.items()))
    if report.machine:
        say("{backend} on {device} ({hardware}), {dtype}".format(**report.machine))
    say()
    _print_results(report.results)
    if times := [each for result in report.results for each in result.found.get("times", ())]:
        say()
        _print_times(times, report.machine["dtype"])
    counts = Counter[str](result.status for result in report.results)
    say("\n" + ", ".join(f"{counts[status]} {word.lower()}" for status, word in WORDS.items()))


def _print_results(results: list["Result"]) -> None:
    """A part's checks share a line where they came out alike."""
    alike: dict[tuple[str, str, str], list[Result]] = defaultdict(list)
    for result in results:
        alike[result.part, WORDS[result.status], result.reason].append(result)
    lines = []
    for (part, word, reason), each in alike.items():
        kernels = dict.fromkeys(name for one in each for name in one.found.get("kernels", ()))
        names = ", ".join(one.name for one in each).replace(", M=", ",")
        lines.append((part, names, word, reason or ", ".join(kernels)))
    print_table(("part", "checks", "result", "kernels, or the reason"), lines)


def _print_times(times: list[dict], dtype: str) -> None:
    floats = {each["what"]: each["us"] for each in times if each["name"] == dtype}
    lines: list[tuple[str | None, ...]] = []
    for what in dict.fromkeys(each["what"] for each in times):
        for each in (each for each in times if each["what"] == what):
            if "us" not in each:
                lines.append((what, each["name"], None, each["problem"]))
                continue
            speed = f"{floats[what] / each['us']:.2f}x" if what in floats else None
            lines.append((what, each["name"], f"{each['us']:.1f}", speed))
    print_table(("time of a", "by", "us", f"speed over {dtype}"), lines)
