"""Speed targets as data, and the verdict on each. The other scripts here share this."""

import argparse
import json
import math
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path

from qregistry.cli.output import print_table


@dataclass(frozen=True)
class Target:
    """`schemes` are `factor` times as fast as the fastest whose name starts with one of `against`.

    Times are summed over a model's shapes, unless `each_layer` is set.
    """

    schemes: tuple[str, ...]
    rows: tuple[float, float]
    against: tuple[str, ...]
    factor: float
    unit: str = "us"
    each_layer: bool = False
    models: tuple[str, ...] | None = None  # by default, all

    def applies(self, model, rows):
        return self.rows[0] <= rows <= self.rows[1] and model in (self.models or [model])

    def rivals(self):
        words = [" or ".join(self.against)]
        if self.unit == "host_us":
            words.append("host time")
        if self.each_layer:
            words.append("worst layer")
        return ", ".join(words)


ANY = (1, math.inf)


def off_hopper(testbed):
    """Whether the testbed is a GPU for which the targets are set against the unquantized layer."""
    return testbed.device.type != "cpu" and testbed.device.capability != 90


def off_hopper_targets(schemes, unquantized):
    """For sm_80, sm_89 and Blackwell."""
    return [Target(schemes, (1, 64), unquantized, 1.5), Target(schemes, ANY, unquantized, 0.9)]


def parser(description):
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--device", help="cpu or cuda; by default a GPU if there is one")
    parser.add_argument("--dtype")
    parser.add_argument("--json", type=Path, help="write the measurements and verdicts here")
    return parser


def judge(targets, records):
    """A verdict for each target, model, scheme and number of rows that was run."""
    races = defaultdict(list)
    for record in records:
        races[record["model"], record["rows"]].append(record)
    for target in targets:
        for scheme in target.schemes:
            for (model, rows), race in races.items():
                race = [record for record in race if record.get("scheme", scheme) == scheme]
                own = [record for record in race if record["name"] == scheme]
                if own and target.applies(model, rows):
                    ratio = _ratio(target, own, race)
                    met = "met" if ratio and ratio >= target.factor else "MISSED"
                    yield {
                        "model": model,
                        "scheme": scheme,
                        "rows": rows,
                        "against": target.rivals(),
                        "target": target.factor,
                        "ratio": ratio and round(ratio, 2),
                        "verdict": "no peer ran" if ratio is None else met,
                    }


def _ratio(target, own, race):
    pairs = []
    for record in own:
        rivals = [
            other[target.unit]
            for other in race
            if other["name"].startswith(target.against)
            and other.get("shape") == record.get("shape")
            and target.unit in other
        ]
        if not rivals:
            return None
        pairs.append((min(rivals), record.get(target.unit, math.inf)))  # a wrong result loses
    if target.each_layer:
        return min(theirs / ours for theirs, ours in pairs)
    return sum(theirs for theirs, _ in pairs) / sum(ours for _, ours in pairs)


def report(testbed, targets, records, path):
    verdicts = list(judge(targets, records))
    print("{backend} on {device} ({hardware}), {dtype}\n".format(**testbed.describe()))
    for name, problem in {(r["name"], r["problem"]) for r in records if "problem" in r}:
        print(f"{name}: {problem}")
    if verdicts:
        print_table(list(verdicts[0]), [verdict.values() for verdict in verdicts])
    print(f"\n{sum(v['verdict'] == 'met' for v in verdicts)} of {len(verdicts)} targets met")
    if path:
        path.write_text(json.dumps(testbed.describe() | {"results": records, "verdicts": verdicts}))
