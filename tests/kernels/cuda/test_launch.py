"""The launcher, cuda-bindings and the driver together."""

import struct
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest
import triton
import triton.language as tl
from cuda.bindings import driver as cuda

from qregistry.kernels.cuda import driver, launch
from qregistry.kernels.cuda.driver_runtime import DriverRuntime

pytestmark = pytest.mark.gpu


@triton.jit
def report(small, Out, large, fraction):
    """Each program writes its arguments in its own row."""
    x, y, z = tl.program_id(0), tl.program_id(1), tl.program_id(2)
    Out += ((x * tl.num_programs(1) + y) * tl.num_programs(2) + z) * 3
    tl.store(Out, small)
    tl.store(Out + 1, large)
    tl.store(Out + 2, (fraction * 4).to(tl.int64))


def reported(device, grid, small=0, large=0, fraction=0.0):
    types = {"small": "i32", "Out": "*i64:16", "large": "i64", "fraction": "fp32"}
    kernel = launch.build(launch.Program(report, types, {}), device)
    with DriverRuntime(device) as bare:
        out = bare.empty(None, (*grid, 3), "int64")
        kernel(grid, bare.gpu.stream, small, out.address, large, fraction)
        return bare.array(out)


def test_arguments_of_mixed_sizes_reach_every_program(gpu):
    assert (reported(gpu, (4, 3, 2), -7, 1 << 40, 2.75) == [-7, 1 << 40, 11]).all()


def test_each_thread_has_its_own_arguments(gpu):
    with ThreadPoolExecutor(4) as pool:
        found = pool.map(lambda n: reported(gpu, (1, 1, 1), n).item(0), range(200))
    assert list(found) == list(range(200))


def test_another_devices_context_is_used_and_then_left(gpu):
    if driver.checked(cuda.cuDeviceGetCount()) < 2:
        pytest.skip("needs two GPUs")
    first = driver.open_gpu(gpu)
    with first.current():
        assert reported(replace(gpu, index=1), (1, 1, 1), 5).item(0) == 5
        assert int(driver.checked(cuda.cuCtxGetCurrent())) == first.handle


def test_a_refused_launch_and_a_size_that_does_not_fit_are_python_errors(gpu):
    with pytest.raises(driver.DriverError, match="INVALID_VALUE"):
        reported(gpu, (1, 1 << 16, 1))
    with pytest.raises(struct.error):
        reported(gpu, (1, 1, 1), 1 << 31)
