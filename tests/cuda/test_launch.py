"""The real launcher and cuda-bindings' own structures, against a mock of the driver's functions."""

import ctypes
import re
import struct
import threading
from types import SimpleNamespace

import pytest
from cuda.bindings import driver as cuda

from cuda.cases import case
from cuda.interpreter import H100
from qregistry.kernels.cuda import driver, launch
from qregistry.kernels.cuda.bare import Block
from qregistry.kernels.cuda.family import Size
from qregistry.kernels.cuda.few_rows import FewRows
from qregistry.kernels.cuda.many_rows import ManyRows
from qregistry.kernels.runtime import Device

OK = cuda.CUresult.CUDA_SUCCESS


class MockDriver:
    """Device i has context 100 + i. A launch reads as many arguments as the PTX declares."""

    def __init__(self):
        self.calls, self.launches, self.sizes, self.stacks, self.answer = [], [], [], {}, OK

    def __getattr__(self, name):
        real = getattr(cuda, name)
        if not name.startswith("cu") or isinstance(real, type):
            return real
        values = {
            "cuDeviceGet": lambda index: index,
            "cuDevicePrimaryCtxRetain": lambda device: cuda.CUcontext(100 + device),
            "cuDeviceGetAttribute": lambda what, _: 132 if "COUNT" in what.name else 232448,
            "cuDeviceGetName": lambda *_: b"Mock\0  ",
            "cuCtxGetCurrent": lambda: self.stack()[-1],
            "cuCtxPushCurrent": lambda context: self.stack().append(context),
            "cuCtxPopCurrent": lambda: self.stack().pop(),
            "cuTensorMapEncodeTiled": lambda *_: cuda.CUtensorMap(),
        }

        def call(*arguments):
            self.calls.append((name, arguments))
            return OK, values.get(name, lambda *_: 4096)(*arguments)

        return call

    def stack(self):
        return self.stacks.setdefault(threading.get_ident(), [cuda.CUcontext(0)])

    def cuStreamGetCaptureInfo(self, stream):
        return OK, cuda.CUstreamCaptureStatus(0), 0

    def cuLaunchKernelEx(self, config, function, table, extra):
        addresses = (ctypes.c_void_p * len(self.sizes)).from_address(table)
        values = [ctypes.string_at(a, size) for a, size in zip(addresses, self.sizes, strict=True)]
        self.launches.append(
            SimpleNamespace(config=config, values=values, table=table, context=self.stack()[-1])
        )
        return (self.answer,)

    def expect(self, kernel):
        text = kernel.program.compile(90).asm["ptx"]
        entry = text[text.index(".entry") :].partition(")")[0]
        found = re.findall(r"\.param .*?\.[usbf](\d+) .*?(?:\[(\d+)\])?,?$", entry, re.MULTILINE)
        self.sizes = [int(bits) // 8 * int(count or 1) for bits, count in found]
        assert len(self.sizes) == len(kernel.arguments.table)
        return int(re.search(r"\.(?:reqntid|maxntid) (\d+)", text)[1])

    def arguments_of(self, name):
        return [arguments for called, arguments in self.calls if called == name]


@pytest.fixture
def mock_driver(monkeypatch):
    mock = MockDriver()
    for module in (driver, launch):
        monkeypatch.setattr(module, "cuda", mock)
    driver.open_gpu.cache_clear()
    yield mock
    driver.open_gpu.cache_clear()


def family_for(kind, rows, device=H100):
    problem, *_ = case("int4", device, "bfloat16", 1, (16, 4096))
    return kind(problem, Size(rows, 1, "dense", 132))


def numbers(values):
    return [int.from_bytes(value, "little") for value in values]


POINTERS = [(1 << 40) + 256 * i for i in range(11)]


def test_arguments_grid_stream_and_overlap(mock_driver):
    family = family_for(FewRows, 8)
    threads = mock_driver.expect(family.kernel)
    family(None, None, 77, *POINTERS, 3, 4096, 0, 1, 1)
    [made] = mock_driver.launches
    config = made.config
    assert numbers(made.values) == [*POINTERS, 3, 4096, 0, 1, 1, 0, 0]
    assert (config.gridDimX, config.gridDimY, config.gridDimZ) == (256, 1, 1)
    assert (config.blockDimX, int(config.hStream), config.numAttrs) == (threads, 77, 1)
    assert config.attrs[0].value.programmaticStreamSerializationAllowed == 1


def test_tensor_maps_and_shared_memory(mock_driver):
    family = family_for(ManyRows, 32)
    threads = mock_driver.expect(family.kernel)
    runtime = SimpleNamespace(empty=lambda _, shape, dtype: Block(512, shape, dtype))
    for _ in range(2):
        family(runtime, None, 5, *POINTERS, 20, 128, 0, 1, 1)
    made = mock_driver.launches[0]
    assert made.config.blockDimX == threads == 384
    [(_, _, allowed)] = mock_driver.arguments_of("cuFuncSetAttribute")
    assert made.config.sharedMemBytes == allowed > 48 * 1024
    assert numbers(made.values[1:5] + made.values[6:10]) == [20, 4096, 4096, 1, 4096, 32, 32, 1]
    assert numbers(made.values[10:]) == [512, 4096, *POINTERS[2:], 20, 128, 0, 1, 1, 0, 0]
    described = [
        (kind.name[-6:], address, *(list(map(int, v)) for v in (shape, strides, box)), swizzle.name)
        for kind, _, address, shape, strides, box, _, _, swizzle, _, _ in mock_driver.arguments_of(
            "cuTensorMapEncodeTiled"
        )
    ]
    assert described == [
        ("UINT16", POINTERS[0], [4096, 20], [8192], [64, 32], "CU_TENSOR_MAP_SWIZZLE_128B"),
        ("UINT16", POINTERS[1], [32, 4096], [64], [32, 64], "CU_TENSOR_MAP_SWIZZLE_64B"),
    ]


def test_each_thread_has_its_own_arguments_and_gets_the_right_context(mock_driver):
    family = family_for(FewRows, 8, Device("cuda", 1, 90))
    mock_driver.expect(family.kernel)
    mock_driver.stack().append(cuda.CUcontext(100))
    arguments = None, None, 0, *POINTERS, 1, 16, 0, 1, 1
    family(*arguments)
    other = threading.Thread(target=family, args=arguments)
    other.start()
    other.join()
    first, second = mock_driver.launches
    assert int(first.context) == int(second.context) == 101 and first.table != second.table
    assert int(mock_driver.stack()[-1]) == 100


def test_a_refused_launch_and_a_size_that_does_not_fit_are_python_errors(mock_driver):
    family = family_for(FewRows, 8)
    mock_driver.answer = cuda.CUresult.CUDA_ERROR_INVALID_VALUE
    with pytest.raises(driver.DriverError, match="INVALID_VALUE"):
        family(None, None, 0, *POINTERS, 1, 16, 0, 1, 1)
    with pytest.raises(struct.error):
        family(None, None, 0, *POINTERS, 1 << 31, 16, 0, 1, 1)
