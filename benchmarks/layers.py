"""Time dense layers in every format beside their peers, and judge the speed targets."""

import math
import sys

from targets import ANY, Target, off_hopper, off_hopper_targets, parser, report

import qregistry as qr
from qregistry import bench
from qregistry.numerics.scheme import Scheme

H100_BYTES_PER_US = 3.04e6

# A spec and an activations mode for each label. A CPU runs them all under `auto`.
SCHEMES = {
    "int4": ("wint4", "a16"),
    "int4 symmetric": ({"quantization": "wint4", "symmetric": True}, "a16"),
    "int3": ("wint3", "a16"),
    "int5": ("wint5", "a16"),
    "int6": ("wint6", "a16"),
    "nvfp4": ("nvfp4", "a16"),
    "mxfp4": ("mxfp4", "a16"),
    "nf4": ("nf4", "a16"),
    "int8": ("wint8", "a16"),
    "fp8": ("wfp8afp8", "a16"),
    "fp8 block": ("block_wise_fp8", "a16"),
    "w8a8 fp8 tensor": ("tensor_wise_fp8", "native"),
    "w8a8 fp8 channel": ("wfp8afp8", "native"),
    "w8a8 fp8 block": ("block_wise_fp8", "native"),
    "w8a8 int8": ("w8a8", "native"),
    "w4a8 int8": ("w4a8", "native"),
    "w4a8 fp8": ({"quantization": "mix_quant", "dense_quant_type": "w4afp8"}, "native"),
}
INT4, FP4 = ("int4", "int4 symmetric"), ("nvfp4", "mxfp4")
BYTE = "int8", "fp8", "fp8 block"
W8A8, W4A8 = (tuple(label for label in SCHEMES if label[:4] == w) for w in ("w8a8", "w4a8"))
WEIGHT_ONLY = INT4 + FP4 + BYTE

# Outputs x inputs of the fused qkv, o, fused gate and up, and down projections.
MODELS = {
    "4096x4096": [(4096, 4096)],
    "Llama-3-8B": [(6144, 4096), (4096, 4096), (28672, 4096), (4096, 14336)],
    "SmolLM2-135M": [(960, 576), (576, 576), (3072, 576), (576, 1536)],
    "Qwen2.5-1.5B": [(2048, 1536), (1536, 1536), (17920, 1536), (1536, 8960)],
    "Falcon-7B": [(4672, 4544), (4544, 4544), (18176, 4544), (4544, 18176)],
    "Llama-3-70B": [(10240, 8192), (8192, 8192), (57344, 8192), (8192, 28672)],
}
TUNED_ROWS, UNTUNED_ROWS = (1, 8, 16, 32, 64, 256, 4096), (1, 3, 17, 100, 1000)
FEW, SOME, MANY = (1, 8), (16, 64), (256, math.inf)
HUMMING = ("humming",)


CPU_INTEGERS = "int4", "w8a8 int8", "w4a8 int8", "int3", "int5"
CPU_SCHEMES = *CPU_INTEGERS, "int6", *FP4, "nf4", "int8", "fp8 block"
SMALL = ("SmolLM2-135M",)
CPU_TARGETS = [
    Target(INT4, (1, 1), ("torch int4",), 1.15, models=tuple(MODELS.keys() - SMALL)),
    Target(INT4, (1, 1), ("torch int4",), 1, models=SMALL),
    Target(INT4, (64, math.inf), ("oneDNN",), 0.8),
    Target(("w8a8 int8",), (64, math.inf), ("oneDNN",), 0.9),
    Target(tuple(SCHEMES), ANY, ("float",), 1),
]
GPU_TARGETS = [
    *(
        Target(schemes, rows, HUMMING, factor)
        for schemes, factors in {
            INT4: (1.4, 1.15, 1),
            FP4: (1.35, 1.1, 1),
            BYTE: (1.2, 1.1, 1),
            W8A8: (1.2, 1.05, 1),
            W4A8: (1.3, 1.05, 1),
        }.items()
        for rows, factor in zip((FEW, SOME, MANY), factors, strict=True)
    ),
    Target(INT4, (1, 1), ("memory ceiling",), 0.85),
    Target(W8A8, MANY, ("humming", "torch"), 1),
    Target(W8A8, (4096, 4096), ("float",), 1.35),
    Target(tuple(SCHEMES), (1, 1), ("float",), 1, unit="host_us"),
]
EVERY_LAYER = Target(tuple(SCHEMES), ANY, HUMMING, 0.9, each_layer=True)


def scheme_of(label, shape):
    spec, mode = SCHEMES[label]
    scheme = qr.resolve(spec).scheme_for("layers.1.mlp.up_proj", shape).dynamic()
    return Scheme(scheme.weight) if mode == "a16" else scheme


def on_cpu(testbed, model, labels, rows):
    for shape in MODELS[model]:
        case = bench.Case(shape, {label: scheme_of(label, shape) for label in labels})
        yield from bench.measure(testbed, case, rows, peers=("torch int4", "oneDNN"))


def on_gpu(testbed, model, labels, rows):
    for label in labels:
        print(model, label, file=sys.stderr)
        for shape in MODELS[model]:
            case = bench.Case(shape, {label: scheme_of(label, shape)})
            for record in bench.measure(testbed, case, rows, SCHEMES[label][1]):
                yield (record := record | {"scheme": label})
                if record["name"] == label and record["rows"] == 1:
                    least = record["bytes"] / H100_BYTES_PER_US
                    yield record | {"name": "memory ceiling", "peer": True, "us": least}


def main():
    options = parser(__doc__)
    options.add_argument("--backend")
    options.add_argument("--models", nargs="+", choices=MODELS)
    options.add_argument("--schemes", nargs="+", choices=SCHEMES)
    options.add_argument("--rows", nargs="+", type=int)
    args = options.parse_args()
    testbed, records = bench.Testbed(args.backend, args.device, args.dtype), []
    if testbed.device.type == "cpu":
        targets = CPU_TARGETS
        for model in args.models or ["4096x4096"]:
            rows = args.rows or (1, 16, 64, 512)
            found = on_cpu(testbed, model, args.schemes or CPU_SCHEMES, rows)
            records += [record | {"model": model} for record in found]
    else:
        targets = [*GPU_TARGETS, EVERY_LAYER]
        if off_hopper(testbed):
            targets = off_hopper_targets(tuple(SCHEMES), ("float",))
        for model in args.models or list(MODELS)[1:]:
            rows = args.rows or (TUNED_ROWS if model == "Llama-3-8B" else UNTUNED_ROWS)
            found = on_gpu(testbed, model, args.schemes or SCHEMES, rows)
            records += [record | {"model": model} for record in found]
    report(testbed, targets, records, args.json)


if __name__ == "__main__":
    main()
