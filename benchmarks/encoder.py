"""Time BERT-base, with random weights, in `w8a8` beside torch's dynamic int8, on a CPU."""

import copy
import warnings
from functools import partial

import torch
import transformers
from targets import ANY, Target, parser, report

import qregistry as qr
from qregistry import bench

TARGETS = [Target(("w8a8",), ANY, ("torch dynamic int8",), 1.1)]
LENGTH = 128  # more tokens make a batch


def main():
    options = parser(__doc__)
    options.add_argument("--tokens", nargs="+", type=int, default=(16, 128, 1024))
    args = options.parse_args()
    testbed = bench.Testbed("torch", "cpu", args.dtype)
    model = transformers.BertModel(transformers.BertConfig()).eval()
    with warnings.catch_warnings(action="ignore"):  # torch has deprecated it
        peer = torch.ao.quantization.quantize_dynamic(model, {torch.nn.Linear})
    ours = qr.quantize(copy.deepcopy(model).to(testbed.like.dtype), "w8a8")
    models = {"torch dynamic int8": peer, "w8a8": ours}
    records = []
    with testbed.inference():
        for tokens in args.tokens:
            ids = torch.randint(1000, (max(tokens // LENGTH, 1), min(tokens, LENGTH)))
            calls = {name: [partial(each, ids)] * 2 for name, each in models.items()}
            for name, times in bench.time_calls(testbed, calls).items():
                print(f"{name:20}{ids.numel():6} tokens{times['us'] / 1e3:10.1f} ms")
                records.append({"model": "BERT-base", "rows": ids.numel(), "name": name} | times)
    report(testbed, TARGETS, records, args.json)


if __name__ == "__main__":
    main()
