"""Every kernel compiles for its targets, fits them, and uses the instructions it is meant to."""

import re
import subprocess
from types import SimpleNamespace

import pytest
import triton
from triton.backends.compiler import GPUTarget

from matmul_cases import EMULATED, SCHEMES, case
from qregistry.backend import get_backend
from qregistry.kernels.cuda import launch
from qregistry.kernels.matmul import plain
from qregistry.kernels.matmul.cuda.expanded import Expanded
from qregistry.kernels.matmul.cuda.expansion import Gradient
from qregistry.kernels.matmul.cuda.few_rows import FewRows
from qregistry.kernels.matmul.cuda.inputs import Inputs
from qregistry.kernels.matmul.cuda.many_rows import ManyRows
from qregistry.kernels.matmul.cuda.pipeline import Pipeline
from qregistry.kernels.matmul.cuda.portable import Portable
from qregistry.kernels.matmul.cuda.tcgen05 import Tcgen05
from qregistry.kernels.matmul.cuda.tiled import Tiled
from qregistry.kernels.matmul.cuda.variant import SizeClass
from qregistry.kernels.matmul.reference import MatmulSpec
from qregistry.kernels.runtime import Device
from qregistry.layout import Layout
from simulator.machine import MODELS

SQUARE, UP, DOWN = (4096, 4096), (28672, 4096), (4096, 14336)  # of Llama-3-8B
WARM_UP = {"warmup": True}


@pytest.fixture(autouse=True)
def compile_only(monkeypatch):
    def build(program, device):
        binary = program.compile(device.capability)
        assert binary.metadata.shared <= MODELS[device.capability][1]
        return SimpleNamespace(binary=binary)

    monkeypatch.setattr(launch, "build", build)


def problem_of(name, capability, dtype="bfloat16", experts=0, shape=SQUARE):
    layout = Layout.plan(SCHEMES[name], shape).stacked(experts)
    return MatmulSpec(layout, Device("cuda", 0, capability), dtype, layout.scheme.input is not None)


def product(variant, spec, rows):
    size = SizeClass.of(spec.layout, rows, MODELS[spec.device.capability][0])
    return Pipeline(spec, variant, size).variant.kernel.binary


def dump(binary, option, folder):
    (folder / "kernel.cubin").write_bytes(binary.asm["cubin"])
    command = [triton.knobs.nvidia.cuobjdump.path, option, folder / "kernel.cubin"]
    return subprocess.run(command, capture_output=True, text=True, check=True).stdout


def spilled(binary, folder):
    return int(re.search(r"STACK:(\d+)", dump(binary, "-res-usage", folder))[1])


def instructions(binary, folder):
    """Each instruction's text by its address, without its predicate."""
    found = re.findall(r"/\*([0-9a-f]{4})\*/\s+(?:@\S+ )?([^;]+);", dump(binary, "-sass", folder))
    return {int(address, 16): text for address, text in found if not text.startswith("NOP")}


def main_loop(code):
    """The operations of the loop that is densest in matrix instructions."""
    loops = [
        [text.split()[0] for at, text in code.items() if int(branch[1], 16) <= at <= end]
        for end, last in code.items()
        if (branch := re.match(r"BRA.*0x(\w+)", last))
    ]
    return max(filter(None, loops), key=lambda loop: count(loop, r"\w*HMMA") / len(loop))


def count(operations, pattern):
    return sum(bool(re.match(pattern, operation)) for operation in operations)


@pytest.mark.parametrize(
    ("variant", "name", "capability", "dtype", "rows", "experts", "instruction"),
    [
        (FewRows, "int8 g64", 80, "bfloat16", 8, 0, "mma.sync"),
        (FewRows, "nvfp4 a4", 80, "float16", 8, 0, "mma.sync"),
        (FewRows, "ccq", 90, "bfloat16", 64, 128, "mma.sync"),
        (ManyRows, "int4", 90, "bfloat16", 32, 0, "wgmma.*bf16"),
        (ManyRows, "mxfp4", 90, "float16", 4096, 0, "wgmma.*m64n256k16.f32.f16"),
        (ManyRows, "fp8 block", 90, "bfloat16", 2048, 128, "wgmma.*bf16"),
        (ManyRows, "fp8 block a8", 90, "bfloat16", 32, 0, "wgmma.*e4m3.e4m3"),
        (ManyRows, "w4a8 channel", 90, "bfloat16", 64, 0, "wgmma.*s8.s8"),
        (Tcgen05, "int5", 100, "float16", 4096, 128, "tcgen05.mma.*f16"),
        (Tiled, "int4", 89, "bfloat16", 4096, 128, "mma.sync.*bf16"),
        (Tiled, "ccq", 90, "float16", 64, 0, "mma.sync.*f16"),
        (Tiled, "w8a8", 80, "float16", 512, 0, "mma.sync.*s8.s8"),
        (Tiled, "fp8 block a8", 89, "bfloat16", 64, 0, "mma.sync.*e4m3.e4m3"),
        (Portable, "int3 g24", 80, "float32", 64, 0, "fma.rn.f32"),
        (Portable, "w8a8", 80, "float16", 512, 0, "mma.sync.*s8.s8"),
        (Portable, "w4afp8", 89, "bfloat16", 64, 0, "mma.sync.*e4m3.e4m3"),
    ],
)
@pytest.mark.slow
def test_products(tmp_path, variant, name, capability, dtype, rows, experts, instruction):
    binary = product(variant, problem_of(name, capability, dtype, experts), rows)
    assert re.search(instruction, binary.asm["ptx"])
    assert ("griddepcontrol.wait" in binary.asm["ptx"]) == binary.metadata.launch_pdl
    assert variant is Portable or spilled(binary, tmp_path) == 0


@pytest.mark.parametrize(
    ("variant", "name", "capability", "rows", "shape"),
    [
        (FewRows, "int4", 90, 1, SQUARE),
        (FewRows, "int4", 90, 1, DOWN),
        (FewRows, "mxfp4", 90, 1, DOWN),
        (FewRows, "int4 g32", 120, 1, DOWN),
        (Tiled, "int4", 90, 16, DOWN),
        (FewRows, "int4", 80, 16, UP),
        (ManyRows, "int4", 90, 64, SQUARE),
        (ManyRows, "int4", 90, 128, SQUARE),
        (Tiled, "int4", 80, 64, SQUARE),
        (Tiled, "int4", 80, 64, (4096, 128)),
        (Tiled, "mxfp4", 89, 32, DOWN),
        (Tiled, "int8", 100, 128, UP),
        (Tiled, "nvfp4", 120, 64, SQUARE),
    ],
)
@pytest.mark.slow
def test_no_registers_spill(tmp_path, variant, name, capability, rows, shape):
    assert spilled(product(variant, problem_of(name, capability, shape=shape), rows), tmp_path) == 0


def test_few_rows_stays_lean(tmp_path):
    """A warp multiplies 4 strips of 16 outputs, which is 128 registers of weights."""
    code = instructions(product(FewRows, problem_of("int4", 90), 8), tmp_path)
    assert len(code) < 700
    assert count(code.values(), r"LDG\S*\.128") == 8 + 16  # weights and inputs, all as vectors


def test_tensor_cores_bound_the_tiled_kernel(tmp_path):
    """An A100's scheduler has 8 cycles to each HMMA, and a warp's strip is 32 x 64 x 128."""
    loop = main_loop(instructions(product(Tiled, problem_of("int4", 80), 64), tmp_path))
    assert count(loop, "HMMA") == 32 * 64 * 128 // (16 * 8 * 16)
    assert len(loop) < 5 * count(loop, "HMMA")
    assert count(loop, r"LDGSTS\S*\.128") == (64 * 128 * 2 + 128 * 128 // 2) // (128 * 16)
    assert count(loop, "BAR") <= 2


def test_a_wide_tile_leaves_half_of_an_a100s_shared_memory_idle(tmp_path):
    """It moves 128 bytes in a cycle, and serves four warps that take 8 cycles to each HMMA."""
    loop = main_loop(instructions(product(Tiled, problem_of("int4", 80, shape=UP), 512), tmp_path))
    assert count(loop, "HMMA") == 64 * 64 * 128 // (16 * 8 * 16)
    assert 4 * 512 * count(loop, "LDSM|LDGSTS") / 128 < 8 * count(loop, "HMMA") / 2
    assert len(loop) < 4.5 * count(loop, "HMMA") and not count(loop, "STL")


def test_blackwells_tensor_cores_outlast_the_decoding(tmp_path):
    """A scheduler runs a warp of each of two warpgroups, whose products take 1,024 cycles."""
    binary = product(Tcgen05, problem_of("int4", 100, shape=UP), 128)
    loop = main_loop(instructions(binary, tmp_path))
    assert count(loop, "UTCHMMA") == 128 // 16 and len(loop) < 400
    assert spilled(binary, tmp_path) == 0


@pytest.mark.parametrize("name", ["int3", "w6a8"])
@pytest.mark.slow
def test_a_second_bit_plane_costs_under_half_an_instruction_for_each_weight(tmp_path, name):
    """A thread of `few_rows` decodes 256 weights."""
    code = instructions(product(FewRows, problem_of(name, 90), 8), tmp_path)
    assert len(code) < 700 + 256 / 2


def test_expanding_stores_whole_vectors(tmp_path):
    code = instructions(product(Expanded, problem_of("int4", 80), 4096), tmp_path).values()
    assert count(code, "STG") == count(code, r"STG\S*\.128") == 64 * 128 * 2 // (128 * 16)


@pytest.mark.parametrize("name", EMULATED)
def test_emulated_inputs(name):
    spec = problem_of(name, 80, "float16", shape=(4096, 384))
    inputs = Inputs(spec, "float16", spec.layout.width, sort=False, aligned=False)
    for kernel, _ in inputs.launches:
        assert "fma.rn.f32" not in kernel.binary.asm["ptx"]  # it would change the codes


def test_the_gradient_compiles():
    assert Gradient(problem_of("int4 ordered", 80, experts=4), None).kernel.binary.asm["cubin"]


@pytest.mark.parametrize("target", [GPUTarget("cuda", 75, 32), GPUTarget("hip", "gfx942", 64)])
@pytest.mark.parametrize(("rows", "function"), [(1, plain.matvec), (20, plain.expand)])
def test_plain_triton_compiles_for_a_t4_and_for_rocm(monkeypatch, target, rows, function):
    """Triton's own launcher takes the real arguments, and stops short of loading the binary."""
    like, runtime = pytest.importorskip("torch").zeros(1), get_backend("torch")
    gpu = SimpleNamespace(
        get_current_device=lambda: target.arch,
        get_current_stream=lambda device: 0,
        get_current_target=lambda: target,
    )
    binaries, run = [], function.run
    monkeypatch.setattr(triton.runtime.driver, "_active", gpu)
    monkeypatch.setattr(function, "run", lambda *a, **k: binaries.append(run(*a, **k | WARM_UP)))
    spec, x, buffers, bias, owners = case("nvfp4", Device(), "float16", rows, experts=2)
    buffers = {name: runtime.tensor(array, like) for name, array in buffers.items()}
    x, bias, owners = (runtime.tensor(array, like) for array in (x, bias, owners))
    plain.PlainMatmul(spec, runtime)(x, buffers, bias, owners)
    assert binaries[0].asm["cubin" if target.backend == "cuda" else "hsaco"]
