"""The schemes that the GPU kernels are tested on, and weights for them."""

from dataclasses import replace

from qregistry.kernels.matmul.check import sample
from qregistry.kernels.matmul.reference import MatmulSpec
from qregistry.kernels.runtime import Device
from qregistry.layout import Layout
from qregistry.numerics.scheme import MXFP4, NVFP4, ROW, TENSOR, Grid, Scheme
from simulator.process import is_simulated

H100, ADA, A100 = Device("cuda", 0, 90), Device("cuda", 0, 89), Device("cuda", 0, 80)

INT4 = Grid("int4", (1, 128), "bfloat16", zero_point=True)
INT8, FP8, FP8_BLOCK = Grid("int8"), Grid("e4m3"), Grid("e4m3", (128, 128))
STATIC = Grid("e4m3", TENSOR, static=True)

WEIGHT_ONLY = {
    "int4": Scheme(INT4),
    "int4 symmetric": Scheme(replace(INT4, zero_point=False)),
    "int4 g64": Scheme(Grid("int4", (1, 64), "float16", zero_point=True)),
    "int4 g32": Scheme(Grid("int4", (1, 32))),
    "int4 g16": Scheme(Grid("int4", (1, 16), zero_point=True)),
    "int4 channel": Scheme(Grid("int4", ROW, "float16", zero_point=True)),
    "int4 ordered": Scheme(INT4, permuted=True, column_scale=True),
    "int3 g24": Scheme(Grid("int3", (1, 24)), hadamard=8),
    "int2": Scheme(Grid("int2", (1, 64), "float16", zero_point=True)),
    "int3": Scheme(replace(INT4, element="int3")),
    "int5": Scheme(Grid("int5", (1, 32), "bfloat16", zero_point=True)),
    "int6": Scheme(Grid("int6")),
    "int8": Scheme(Grid("int8", ROW, "bfloat16")),
    "int8 g32": Scheme(Grid("int8", (1, 32), "float16", zero_point=True)),
    "int8 g64": Scheme(Grid("int8", (1, 64), zero_point=True)),
    "fp8 tensor": Scheme(Grid("e4m3", TENSOR)),
    "fp8 block": Scheme(FP8_BLOCK),
    "mxfp8": Scheme(Grid("e4m3", (1, 32), "e8m0")),
    "nvfp4": Scheme(NVFP4),
    "mxfp4": Scheme(MXFP4),
    "ccq": Scheme(Grid("ccq", (1, 64), "e4m3", second_scale=True)),
    "nf4": Scheme(Grid("nf4", (1, 64))),
}
EIGHT_BIT = {
    "w8a8": Scheme(INT8, INT8, column_scale=True),
    "w8a8 static": Scheme(INT8, Grid("int8", TENSOR, static=True)),
    "fp8 token": Scheme(FP8, FP8),
    "fp8 static": Scheme(Grid("e4m3", TENSOR), STATIC, hadamard=4),
    "fp8 block a8": Scheme(FP8_BLOCK, Grid("e4m3", (1, 128))),
    "fp8 block 64": Scheme(Grid("e4m3", (64, 64), "e8m0"), Grid("e4m3", (1, 64), "e8m0")),
    "w4a8": Scheme(INT4, INT8, permuted=True),
    "w4a8 channel": Scheme(Grid("int4"), Grid("int8", (1, 32))),
    "w3afp8": Scheme(replace(INT4, element="int3"), FP8),
    "w6a8": Scheme(replace(INT4, element="int6"), INT8),
    "w4afp8": Scheme(replace(INT4, group=(1, 64)), FP8, hadamard=4),
}
EMULATED = {
    "nvfp4 a4": Scheme(NVFP4, replace(NVFP4, static=True)),
    "nvfp4 a4 dynamic": Scheme(NVFP4, NVFP4),
    "mxfp4 a4": Scheme(MXFP4, replace(MXFP4, fit="mx")),
    "w8a8 zero": Scheme(INT8, Grid("int8", zero_point=True)),
    "w8a8 static zero": Scheme(INT8, Grid("int8", TENSOR, static=True, zero_point=True)),
    "odd groups": Scheme(
        Grid("int4", (1, 24)), Grid("int8", (1, 24), "float16", fit="range"), hadamard=4
    ),
}
SCHEMES = WEIGHT_ONLY | EIGHT_BIT | EMULATED

# Inputs, weights and results are each rounded once, by at most 2^-8 or 2^-11.
ROUNDING = {"bfloat16": 6e-3, "float16": 8e-4, "float32": 1e-5}


def tolerance(spec):
    """Hopper's FP8 sums keep about 13 bits between two promotions."""
    inputs = spec.layout.scheme.input
    short_sums = spec.quantize_inputs and inputs.element == "e4m3" and not is_simulated()
    return max(ROUNDING[spec.dtype], 2e-3 if short_sums else 0)


def case(name, device, dtype, rows, shape=(72, 328), experts=0, fan=2):
    """A problem, and random numpy arguments for it: x, buffers, bias and expert numbers."""
    scheme = SCHEMES[name]
    layout = Layout.plan(scheme, shape).stacked(experts)
    return sample(MatmulSpec(layout, device, dtype, scheme.input is not None), rows, fan)
