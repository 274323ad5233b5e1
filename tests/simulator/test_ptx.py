"""The PTX simulator passes kernels that are known to be right, and fails on planted faults."""

import ml_dtypes
import numpy as np
import pytest
import triton
import triton.language as tl
from triton.experimental.gluon import language as gl

from gpu_fixtures import caught, replacing
from qregistry.kernels.cuda import launch
from qregistry.kernels.cuda.driver_runtime import DriverRuntime
from qregistry.kernels.runtime import Device
from simulator import prototype
from support import error

pytestmark = pytest.mark.gpu

N, K = 256, 2048
TYPES = {
    **dict.fromkeys(("X", "S", "Y"), "*bf16:16"),
    "W": "*i16:16",
    "PARTS": "*fp32:16",
    "ARRIVED": "*i32:16",
    "M": "i32",
}
ROUNDING = 4e-3  # of the weights and the result, by at most 2^-8 each


class Layer:
    """A random weight and inputs on the GPU, and the prototype's two kernels for them."""

    def __init__(self, bare):
        rng = np.random.default_rng(0)
        codes = rng.integers(0, 16, (N, K))
        scales = rng.uniform(0.5, 2, (N, K // 128)).astype(ml_dtypes.bfloat16)
        x = rng.normal(size=(300, K)).astype(ml_dtypes.bfloat16)
        planes = codes.reshape(N // 64, 64, K // 128, 4, 32) << 4 * np.arange(4)[:, None]
        self.bare = bare
        self.x = bare.upload(x)
        self.words = bare.upload(planes.sum(3).astype(np.int16).swapaxes(1, 2))
        self.scales = bare.upload(scales.reshape(N // 64, 64, -1).swapaxes(1, 2))
        self.exact = x.astype(float) @ ((codes - 8) * scales.astype(float).repeat(128, 1)).T

    def build(self, function, types, constants, **options):
        constants = {"N": N, "K": K} | constants
        program = launch.Program(function, TYPES | types, constants, launch_pdl=True, **options)
        return launch.build(program, self.bare.place)

    def few_rows(self, rows, x=None, y=None):
        """The result's error. `x` and `y` replace the right inputs and the room for the result."""
        tiles = {"BM": 8 if rows <= 8 else 16, "BN": 16, "WARPS": 8, "DEPTH": 2}
        kernel = self.build(prototype.few_rows, {}, tiles, num_warps=8, maxnreg=80)
        y = y or self.bare.empty(self.x, (rows, N))
        pointers = (block.address for block in (x or self.x, self.words, self.scales, y))
        kernel((N // 16, 1, 1), self.bare.gpu.stream, *pointers, rows)
        return error(self.bare.array(y), self.exact[:rows])

    def many_rows(self, rows, tile=32, split=2):
        maps = {
            "XD": f"tensordesc<bf16[{tile},64],{gl.NVMMASharedLayout(128, 16, 2)!r}>",
            "WD": f"tensordesc<i16[64,32],{gl.NVMMASharedLayout(64, 16, 2)!r}>",
        }
        tiles = {"BM": tile, "SPLIT": split, "STAGES": 3, "REGISTERS": 232}
        kernel = self.build(prototype.many_rows, maps, tiles, num_warps=4, maxnreg=168)
        y = self.bare.empty(self.x, (rows, N))
        parts = self.bare.empty(self.x, (split, rows + tile, N), "float32")
        arrived = self.bare.upload(np.zeros(64, np.int32))
        kernel(
            (3, 1, 1),
            self.bare.gpu.stream,
            *kernel.tensor_map(0, self.x.address, rows, K, K),
            *kernel.tensor_map(1, self.words.address, N * K // 128, 32, 32),
            *(block.address for block in (self.scales, y, parts, arrived)),
            rows,
        )
        return error(self.bare.array(y), self.exact[:rows])


@pytest.fixture
def layer(gpu):
    if gpu.capability != 90:
        pytest.skip("the prototype is for Hopper")
    with DriverRuntime(gpu) as bare:
        yield Layer(bare)


@pytest.mark.parametrize("rows", [1, 13])
def test_the_prototype_passes_for_few_rows(layer, rows):
    assert layer.few_rows(rows) < ROUNDING


@pytest.mark.parametrize(("rows", "tile", "split"), [(30, 32, 2), (300, 256, 1)])
def test_the_prototype_passes_for_many_rows(layer, rows, tile, split):
    assert layer.many_rows(rows, tile, split) < ROUNDING


def test_a_removed_barrier(layer, plant):
    plant(replacing(r"bar\.sync\s+0;"))
    with caught("race in shared memory: warp .* read follows warp .* write"):
        layer.few_rows(1)


def test_a_removed_barrier_before_a_split_sum(layer, plant):
    """Triton may add barriers of its own, so all between the stores and the atomic go."""

    def edit(text):
        before, atomic, after = text.partition("atom.global")
        start = before.rindex("st.global")
        return before[:start] + replacing(r"bar(rier)?\.sync.*;")(before[start:]) + atomic + after

    plant(edit)
    with caught("race in global memory"):
        layer.many_rows(30)


def test_a_wait_that_always_passes(layer, plant):
    plant(replacing(r"mbarrier\.try_wait\S* (\w+),.*;", r"mov.pred \1, 1;"))
    with caught("race in shared memory|before griddepcontrol.wait"):
        layer.many_rows(30)


def test_a_tile_released_while_a_product_reads_it(layer, plant):
    plant(replacing(r"wgmma\.wait_group\.sync\.aligned 0", "wgmma.wait_group.sync.aligned 1"))
    with caught("race in shared memory"):
        layer.many_rows(30)


@pytest.mark.parametrize("change", [-4096, 16])
def test_a_wrong_mbarrier_byte_count(layer, plant, change):
    plant(replacing(r"(expect_tx.*\], )(\d+)", lambda m: f"{m[1]}{int(m[2]) + change}"))
    with caught("deadlock|byte count|bytes due"):
        layer.many_rows(30)


def test_registers_that_no_warp_gives_up(layer, plant):
    plant(replacing(r"(setmaxnreg\.inc\S*\s+)232", r"\g<1>248"))
    with caught("deadlock.*setmaxnreg"):
        layer.many_rows(30)


def test_a_write_before_the_dependent_launch_wait(layer, plant):
    plant(replacing(r"griddepcontrol\.wait;"))
    with caught("write to global memory before griddepcontrol.wait"):
        layer.few_rows(1)


def test_a_wrong_argument(layer, plant):
    layer.words, layer.scales = layer.scales, layer.words
    with caught("illegal address"):
        layer.few_rows(1)


def test_a_wrong_instruction_shows_in_the_result(layer, plant):
    plant(replacing("0x43084308", "0x43074307", count=1))
    assert layer.few_rows(1) > 2 * ROUNDING


@pytest.mark.parametrize(("name", "shape"), [("x", (2, K)), ("y", (1, 3 * N - 1))])
def test_an_access_out_of_bounds(layer, plant, name, shape):
    with caught("illegal address"):
        layer.few_rows(3, **{name: layer.bare.empty(layer.x, shape)})


def test_a_misaligned_address(layer, plant):
    layer.x.address += 2
    with caught("misaligned"):
        layer.few_rows(1)


def test_host_memory(layer, plant):
    host = np.zeros(2 * K, np.uint16)
    layer.x.address = host.ctypes.data // 16 * 16 + 16
    with caught("illegal address"):
        layer.few_rows(1)


def test_freed_memory(layer, plant):
    y = layer.bare.empty(layer.x, (1, N))
    with DriverRuntime(layer.bare.place) as other:
        x = other.empty(layer.x, (1, K))
    with caught("illegal address"):
        layer.few_rows(1, x, y)


def test_another_devices_memory(layer, plant):
    with DriverRuntime(Device("cuda", 1, 90)) as other, caught("it is on device 1"):
        layer.few_rows(1, other.empty(layer.x, (1, K)))


@triton.jit
def increment(X, Y):
    i = tl.arange(0, 128)
    x = tl.load(X + i)
    tl.inline_asm_elementwise("griddepcontrol.wait; // $0", "=r", [], tl.int32, False, 1)
    tl.store(Y + i, x + 1)


def test_a_read_before_the_dependent_launch_wait(gpu, plant):
    types = dict.fromkeys("XY", "*i32:16")
    kernel = launch.build(launch.Program(increment, types, {}, launch_pdl=True), gpu)
    with DriverRuntime(gpu) as bare:
        a, b, c = (bare.upload(np.zeros(128, np.int32)).address for _ in range(3))
        kernel((1, 1, 1), bare.gpu.stream, a, b)
        kernel((1, 1, 1), bare.gpu.stream, a, c)  # no kernel wrote what this one reads early
        with caught("read of the previous kernel's result before griddepcontrol.wait"):
            kernel((1, 1, 1), bare.gpu.stream, c, b)


@triton.jit
def reverse_in_place(X):
    i = tl.program_id(0) * 128 + tl.arange(0, 128)
    tl.store(X + i, tl.load(X + 255 - i))


def test_blocks_that_overwrite_each_others_inputs(gpu, plant):
    kernel = launch.build(launch.Program(reverse_in_place, {"X": "*i32:16"}, {}), gpu)
    with (
        DriverRuntime(gpu) as bare,
        caught("race in global memory: a write follows another warp's read"),
    ):
        kernel((2, 1, 1), bare.gpu.stream, bare.upload(np.zeros(256, np.int32)).address)
