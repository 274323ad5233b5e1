"""The CUDA driver of the simulated machine. The product reaches it through cuda-bindings.

Call `install` before asking cuda-bindings for a device.
"""

import ctypes
import mmap
import os
import threading
import uuid
from contextlib import contextmanager
from ctypes import POINTER, c_char_p, c_int, c_ubyte, c_uint, c_uint64, c_void_p
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path

import numpy as np

from . import libcuda
from .libcuda import Refusal, export
from .machine import MODELS, Fault, machine
from .ptx.copies import TensorMap
from .ptx.executor import Launch
from .ptx.parser import Kernel

INVALID_VALUE, NO_DEVICE, INVALID_DEVICE, NO_BINARY_FOR_GPU = 1, 100, 101, 209
_FIRST_CONTEXT = 0x100
_MAP_NORESERVE = 0x4000
_MAX_DYNAMIC_SHARED_SIZE, _STREAM_SERIALIZATION = 8, 6  # attributes of a function and of a launch
# Verdicts of first-use checks are kept under the device's name, so each process makes its own.
_NAME = f"Simulated GPU {uuid.uuid4().hex[:8]}"

Int, Handle = POINTER(c_int), POINTER(c_uint64)

_ptx_paths = {}  # by cubin
_functions = [None]  # by handle
_buffers = {}  # the memory that the driver allocated, by address
_recordings = []
_order = np.random.default_rng(0)


@cache
def install():
    """Put the simulated driver under cuda-bindings, for the rest of the process."""
    import triton

    caches = Path(os.environ.get("XDG_CACHE_HOME", Path.home() / ".cache"))
    folder = os.environ.get("QREGISTRY_SIMULATOR_CACHE", caches / "qregistry-simulator")
    os.environ["TRITON_CACHE_DIR"] = str(folder)
    triton.knobs.compilation.listener = _note_compiled
    libcuda.load()


@contextmanager
def recording():
    """A list of each `Launch` that runs inside the block."""
    launches = []
    _recordings.append(launches)
    try:
        yield launches
    finally:
        _recordings.pop()


def parse(text):
    """Tests that plant a fault replace this function."""
    return Kernel(text)


def _note_compiled(*, metadata_group, **_):
    paths = {Path(name).suffix: Path(path) for name, path in metadata_group.items()}
    _ptx_paths[paths[".cubin"].read_bytes()] = paths[".ptx"]


def _require(condition):
    if not condition:
        raise Refusal(INVALID_VALUE)


# Devices and contexts


class _Contexts(threading.local):
    def __init__(self):
        self.stack = [0]


_contexts = _Contexts()


def _current_device():
    if not _contexts.stack[-1]:
        raise Fault("no context is current")
    return _contexts.stack[-1] - _FIRST_CONTEXT


@export(c_uint)
def cuInit(flags):
    if not machine.device_count:
        raise Refusal(NO_DEVICE)


@export(Int)
def cuDriverGetVersion(version):
    version[0] = 13000


@export(Int)
def cuDeviceGetCount(count):
    count[0] = machine.device_count


@export(Int, c_int)
def cuDeviceGet(device, index):
    if not 0 <= index < machine.device_count:
        raise Refusal(INVALID_DEVICE)
    device[0] = index


@export(c_void_p, c_int, c_int)
def cuDeviceGetName(name, length, device):
    text = f"{_NAME}\0".encode()[:length]
    ctypes.memmove(name, text, len(text))


@export(Int, Int, c_int)
def cuDeviceComputeCapability(major, minor, device):
    cuDeviceGet([None], device)
    major[0], minor[0] = divmod(machine.capability, 10)


@export(Int, c_int, c_int)
def cuDeviceGetAttribute(value, attribute, device):
    from cuda.bindings.driver import CUdevice_attribute

    processors, shared_bytes = MODELS[machine.capability]
    values = {
        "MULTIPROCESSOR_COUNT": machine.processors or processors,
        "MAX_SHARED_MEMORY_PER_BLOCK_OPTIN": shared_bytes,
        "COMPUTE_CAPABILITY_MAJOR": machine.capability // 10,
        "COMPUTE_CAPABILITY_MINOR": machine.capability % 10,
        "L2_CACHE_SIZE": 1 << 20,
    }
    value[0] = values[CUdevice_attribute(attribute).name.removeprefix("CU_DEVICE_ATTRIBUTE_")]


@export(Handle, c_int)
def cuDeviceTotalMem(size, device):
    size[0] = machine.memory_limit


@export(Handle, c_int)
def cuDevicePrimaryCtxRetain(context, device):
    context[0] = _FIRST_CONTEXT + device


@export(c_uint64)
def cuCtxPushCurrent(context):
    _contexts.stack.append(context)


@export(Handle)
def cuCtxPopCurrent(context):
    context[0] = _contexts.stack.pop()


@export(Handle)
def cuCtxGetCurrent(context):
    context[0] = _contexts.stack[-1]


# Streams


@export(Handle, c_uint)
def cuStreamCreate(stream, flags):
    stream[0] = machine.new_stream()


@export(c_uint64)
def cuStreamSynchronize(stream):
    machine.synchronize("cuStreamSynchronize", stream)


@export(c_uint64, Int, Handle)
def cuStreamGetCaptureInfo(stream, status, number):
    status[0] = machine.capturing(stream)
    number[0] = machine.capture_number(stream)


@export(Int)
def cuThreadExchangeStreamCaptureMode(mode):
    mode[0] = 0


# Memory


def _device_bytes(address, size):
    allocation = machine.find(address)
    if allocation is None or address + size > allocation.address + allocation.size:
        raise Fault(f"illegal address {address:#x} for {size} bytes")
    return allocation.bytes()[address - allocation.address :][:size]


@export(Handle, Handle)
def cuMemGetInfo(free, total):
    free[0] = machine.memory_limit - machine.memory_used(_current_device())
    total[0] = machine.memory_limit


@export(Handle, c_uint64, c_uint64)
def cuMemAllocAsync(address, size, stream):
    # Untouched pages cost nothing, and the spare byte keeps the next allocation apart.
    pages = mmap.mmap(-1, size + 1, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | _MAP_NORESERVE)
    address[0] = np.frombuffer(pages, np.uint8).ctypes.data
    _buffers[address[0]] = pages, machine.register(address[0], size, _current_device())


@export(c_uint64, c_uint64)
def cuMemFreeAsync(address, stream):
    _, allocation = _buffers.pop(address)
    machine.release(allocation)


@export(c_uint64, c_ubyte, c_uint64, c_uint64)
def cuMemsetD8Async(address, value, size, stream):
    if size:
        machine.enqueue("memset", lambda: _device_bytes(address, size).fill(value), stream)


@export(c_uint64, c_void_p, c_uint64, c_uint64)
def cuMemcpyHtoDAsync(target, source, size, stream):
    if size:
        ctypes.memmove(_device_bytes(target, size).ctypes.data, source, size)


@export(c_void_p, c_uint64, c_uint64, c_uint64)
def cuMemcpyDtoHAsync(target, source, size, stream):
    if size:
        ctypes.memmove(target, _device_bytes(source, size).ctypes.data, size)


@export(c_void_p, c_int, c_uint, c_uint64, Handle, Handle, Int, Int, c_int, c_int, c_int, c_int)
def cuTensorMapEncodeTiled(
    result, dtype, rank, address, shape, strides, box, steps, interleave, swizzle, promotion, fill
):
    if rank != 2 or steps[:2] != [1, 1] or interleave or fill or dtype > 2:
        raise NotImplementedError("only plain matrices of unsigned integers have tensor maps")
    size = 1 << dtype
    matrix = TensorMap(
        address=address,
        item_size=size,
        height=shape[1],
        width=shape[0] * size,
        stride=strides[0],
        box_height=box[1],
        box_width=box[0] * size,
        swizzle=16 << swizzle,
    )
    _require(address % 16 == matrix.stride % 16 == matrix.box_width % 16 == 0)
    _require(matrix.width <= matrix.stride < 1 << 40)
    _require(all(0 < length <= 1 << 32 for length in shape[:2]))
    _require(all(0 < length <= 256 for length in box[:2]))
    _require(not swizzle or matrix.box_width == matrix.swizzle)
    data = matrix.encode()
    ctypes.memmove(result, data, len(data))


# Kernels


@dataclass
class _Function:
    kernel: Kernel
    device: int
    shared_limit: int = 48 << 10


class _LaunchAttribute(ctypes.Structure):
    _fields_ = [("kind", c_int), ("padding", c_int), ("value", c_int * 16)]


class _LaunchConfig(ctypes.Structure):
    _fields_ = [
        ("grid", c_uint * 3),
        ("block", c_uint * 3),
        ("shared_bytes", c_uint),
        ("stream", c_uint64),
        ("attributes", POINTER(_LaunchAttribute)),
        ("attribute_count", c_uint),
    ]


@export(Handle, c_void_p)
def cuModuleLoadData(module, image):
    header = ctypes.string_at(image, 64)  # an ELF header fixes the file's length
    alike = (cubin for cubin in list(_ptx_paths) if cubin.startswith(header))
    cubin = next(cubin for cubin in alike if ctypes.string_at(image, len(cubin)) == cubin)
    kernel = parse(_ptx_paths[cubin].read_text())
    if kernel.capability != machine.capability:
        raise Refusal(NO_BINARY_FOR_GPU)
    with machine.lock:
        module[0] = len(_functions)
        _functions.append(_Function(kernel, _current_device()))


@export(Handle, c_uint64, c_char_p)
def cuModuleGetFunction(function, module, name):
    _require(_functions[module].kernel.name == name.decode())
    function[0] = module


@export(c_uint64, c_int, c_int)
def cuFuncSetAttribute(function, attribute, value):
    _require(attribute == _MAX_DYNAMIC_SHARED_SIZE and value <= MODELS[machine.capability][1])
    _functions[function].shared_limit = value


@export(POINTER(_LaunchConfig), c_uint64, POINTER(c_void_p), c_void_p)
def cuLaunchKernelEx(config, handle, table, extra):
    config, function = config[0], _functions[handle]
    kernel, grid = function.kernel, tuple(config.grid)
    attributes = {a.kind: a.value[0] for a in config.attributes[: config.attribute_count]}
    overlaps = bool(attributes.pop(_STREAM_SERIALIZATION, False))
    _require(not extra and not attributes and (kernel.capability >= 90 or not overlaps))
    _require(min(grid) > 0 and grid[0] < 1 << 31 and max(grid[1:]) < 1 << 16)
    _require(tuple(config.block) == (kernel.threads, 1, 1))
    _require(config.shared_bytes <= function.shared_limit)
    if function.device != _current_device():
        raise Fault(f"{kernel.name} was loaded in another device's context")
    arguments = [ctypes.string_at(table[i], size) for i, size in enumerate(kernel.parameter_sizes)]
    launch = Launch(
        kernel, grid, config.shared_bytes, arguments, function.device, config.stream, overlaps
    )
    machine.enqueue(kernel.name, lambda: _run(launch), config.stream)


_latest = {}  # by device and stream: the step of the last kernel, and what may be unfinished


def _run(template):
    queue = template.device, template.stream
    step, unfinished = _latest.get(queue, (None, set()))
    if step != machine.steps - 1 or not template.overlaps:
        unfinished = set()
    launch = replace(template, unfinished=unfinished, early_reads=set(), written=set())
    for launches in _recordings:
        launches.append(launch)
    launch.run(_order)
    _latest[queue] = (
        machine.steps,
        launch.written | (unfinished if launch.releases_early else set()),
    )
