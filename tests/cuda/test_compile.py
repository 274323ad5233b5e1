"""Every kernel compiles for its targets, fits them, and uses the instructions it is meant to."""

import re
import subprocess

import pytest
import triton

from cuda.cases import EMULATED, SCHEMES
from cuda.interpreter import A100, ADA, H100, interpreted
from qregistry.kernels.cuda.expansion import Expander, Gradient
from qregistry.kernels.cuda.family import Size
from qregistry.kernels.cuda.few_rows import FewRows
from qregistry.kernels.cuda.inputs import Inputs
from qregistry.kernels.cuda.many_rows import ManyRows
from qregistry.kernels.cuda.pipeline import Pipeline
from qregistry.kernels.cuda.portable import Portable
from qregistry.kernels.reference import Problem
from qregistry.layout import Layout

SHARED = {H100: 227 * 1024, ADA: 99 * 1024, A100: 99 * 1024}  # sm_86 runs sm_80's tiles


def problem_of(name, device, dtype, experts=0, k=4096):
    layout = Layout.plan(SCHEMES[name], (4096, k)).stacked(experts)
    return Problem(layout, device, dtype, layout.scheme.input is not None)


def compiled(kernel, device):
    binary = kernel.program.compile(device.capability)
    assert binary.metadata.shared <= SHARED[device]
    return binary


def dump(binary, option, folder):
    (folder / "kernel.cubin").write_bytes(binary.asm["cubin"])
    command = [triton.knobs.nvidia.cuobjdump.path, option, folder / "kernel.cubin"]
    return subprocess.run(command, capture_output=True, text=True, check=True).stdout


@pytest.mark.parametrize(
    ("family", "name", "device", "dtype", "rows", "experts", "instruction"),
    [
        (FewRows, "int4", H100, "bfloat16", 8, 0, "mma.sync"),
        (FewRows, "int8 g64", A100, "bfloat16", 8, 0, "mma.sync"),
        (FewRows, "nvfp4 a4", A100, "float16", 8, 0, "mma.sync"),
        (FewRows, "ccq", H100, "bfloat16", 64, 128, "mma.sync"),
        (ManyRows, "int4", H100, "bfloat16", 32, 0, "wgmma.*bf16"),
        (ManyRows, "mxfp4", H100, "float16", 4096, 0, "wgmma.*m64n256k16.f32.f16"),
        (ManyRows, "fp8 block", H100, "bfloat16", 2048, 128, "wgmma.*bf16"),
        (ManyRows, "fp8 block a8", H100, "bfloat16", 32, 0, "wgmma.*e4m3.e4m3"),
        (ManyRows, "w4a8 channel", H100, "bfloat16", 64, 0, "wgmma.*s8.s8"),
        (Portable, "int3 g24", A100, "float32", 64, 0, "fma.rn.f32"),
        (Portable, "w8a8", A100, "float16", 512, 0, "mma.sync.*s8.s8"),
        (Portable, "w4afp8", ADA, "bfloat16", 64, 0, "mma.sync.*e4m3.e4m3"),
    ],
)
def test_products(tmp_path, family, name, device, dtype, rows, experts, instruction):
    problem = problem_of(name, device, dtype, experts)
    with interpreted():
        pipeline = Pipeline(problem, family, Size.of(problem.layout, rows, 132))
    product, *_ = [compiled(kernel, device) for kernel in pipeline.kernels()]
    assert re.search(instruction, product.asm["ptx"])
    assert ("griddepcontrol.wait" in product.asm["ptx"]) == product.metadata.launch_pdl
    if family is not Portable:
        spilled = int(re.search(r"STACK:(\d+)", dump(product, "-res-usage", tmp_path))[1])
        assert spilled <= 32


def test_few_rows_stays_lean(tmp_path):
    """A warp multiplies 4 strips of 16 outputs, which is 128 registers of weights."""
    problem = problem_of("int4", H100, "bfloat16")
    with interpreted():
        kernel = FewRows(problem, Size(8, 1, "dense", 132)).kernel
    text = dump(compiled(kernel, H100), "-sass", tmp_path)
    assert len(re.findall(r"/\*[0-9a-f]{4}\*/\s+(?!NOP)\S", text)) < 700
    assert len(re.findall(r"LDG\S*\.128", text)) == 8 + 16  # weights and inputs, all as vectors


@pytest.mark.parametrize("name", EMULATED)
def test_emulated_inputs(name):
    problem = problem_of(name, A100, "float16", k=384)
    with interpreted():
        inputs = Inputs(problem, "float16", problem.layout.width, sort=False, aligned=False)
    for kernel, _ in inputs.launches:
        assert "fma.rn.f32" not in compiled(kernel, A100).asm["ptx"]  # it would change the codes


@pytest.mark.parametrize("helper", [Expander, Gradient])
def test_helpers(helper):
    with interpreted():
        kernel = helper(problem_of("int4 ordered", A100, "bfloat16", experts=4), None).kernel
    compiled(kernel, A100)
