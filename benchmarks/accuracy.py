"""The accuracy targets on SmolLM2-135M-Instruct, and the time that quantizing takes.

python benchmarks/accuracy.py wikitext2-test.txt [--only wint4] [--no-calibration]
"""

import argparse
import tempfile
import time

import qregistry as qr
from qregistry.api.evaluation import Reference
from qregistry.api.samples import first_windows
from qregistry.calibration.text import read_text, tokenize
from qregistry.loading.tokenizer import load_tokenizer

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
TARGETS = [  # method, calibration, activations, the most KL, the most seconds on two cores
    ("wint4", None, "a16", 0.22, 15),
    ("nvfp4", None, "a16", 0.155, None),
    ("wint4", "self", "a16", 0.12, 300),
    ("nvfp4", "self", "a16", 0.10, None),
    ("mxfp4", "self", "a16", 0.22, None),
    ("w8a8", "self", "native", 0.05, None),
]


def verdict(value: float, limit: float | None) -> str:
    return "" if limit is None else f" ({'met' if value <= limit else 'MISSED'}: {limit})"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text")
    parser.add_argument("--only", choices=sorted({row[0] for row in TARGETS}))
    parser.add_argument("--no-calibration", action="store_true")
    args = parser.parse_args()
    original = qr.load(MODEL, dtype="float32")
    ids = first_windows(original, tokenize(read_text(args.text), load_tokenizer(original)), 8, 512)
    with tempfile.TemporaryFile() as spool:
        reference = Reference(original, ids, spool, lambda *_: None)
        for method, calibration, activations, most_kl, most_seconds in TARGETS:
            if args.only not in (None, method) or (calibration and args.no_calibration):
                continue
            model, start = qr.load(MODEL, dtype="float32"), time.perf_counter()
            qr.quantize(model, method, calibration, activations)
            seconds, kl = time.perf_counter() - start, reference.score(method, model).kl
            print(
                f"{method:6} calibration {calibration!s:5} KL {kl:.4f}{verdict(kl, most_kl)}, "
                f"{seconds:.0f} s{verdict(seconds, most_seconds)}",
                flush=True,
            )


if __name__ == "__main__":
    main()
