"""Compiling a Triton or Gluon function, and launching it with no framework.

    types = {"X": "*bf16:16", "Y": "*fp32", "M": "i32"}
    scale = build(Program(kernel, types, {"BLOCK": 1024}, num_warps=4), device)  # once
    scale((blocks, 1, 1), runtime.stream(device), x.data_ptr(), y.data_ptr(), m)  # per call

`Program.compile` needs no GPU. Triton keeps its results on disk, safely across processes.
"""

import ctypes
import re
import struct
import subprocess
import tempfile
import threading
from collections.abc import Mapping
from functools import lru_cache

import triton
from cuda.bindings import driver as cuda
from triton.backends.compiler import GPUTarget
from triton.backends.nvidia.compiler import get_ptxas
from triton.compiler import ASTSource, CompiledKernel
from triton.experimental.gluon._runtime import GluonASTSource

from qregistry.kernels.runtime import Device

from . import driver, triton_cache
from .driver import checked
from .support import pointer as pointer

_SCALARS = {"i32": "i", "u32": "I", "i64": "q", "u64": "Q", "fp32": "f"}
_MAP = "128s2i2q"  # a matrix's tensor map, then its shape and strides
_FIRST_DRIVERS = {12: 525, 13: 580}  # by the major version of CUDA

Grid = tuple[int, int, int]


class Program:
    """A kernel with all that is fixed when it is compiled.

    Attributes:
        function: A `triton.jit` or `gluon.jit` function.
        types: Each run-time parameter's type: `i32`, `i64`, `fp32`, a pointer such as `*bf16`, or
            a matrix's `tensordesc<...>`. The suffix `:16` promises a multiple of 16, without which
            loads are not vectorized. They are passed in the function's order.
        constants: The other parameters. A pointer that is absent may be the constant None.
        options: Triton's: `num_warps`, `num_stages`, `maxnreg`, `enable_fp_fusion`. With
            `launch_pdl` (sm_90) the kernel may start before the previous one ends, and must
            execute `griddepcontrol.wait` before it touches memory that any other kernel uses.
    """

    def __init__(
        self,
        function: triton.JITFunction,
        types: Mapping[str, str],
        constants: Mapping[str, object],
        **options: object,
    ) -> None:
        self.function = function
        self.constants = dict(constants)
        self.options = {"enable_fp_fusion": True} | options  # the default differs by release
        self.types = {name: types[name] for name in function.arg_names if name not in constants}

    def compile(self, capability: int) -> CompiledKernel:
        """Triton's compiled kernel: `asm["cubin"]`, `asm["ptx"]`, `metadata` and `hash`."""
        names = self.function.arg_names
        signature = {name: self.types.get(name, "constexpr").removesuffix(":16") for name in names}
        aligned = [names.index(name) for name, kind in self.types.items() if kind.endswith(":16")]
        promises = {(index,): [["tt.divisibility", 16]] for index in aligned}
        kind = GluonASTSource if self.function.is_gluon() else ASTSource
        source = kind(self.function, signature, self.constants, promises)
        triton_cache.ensure_writable()
        return triton.compile(source, GPUTarget("cuda", capability, 32), self.options)

    def spills(self, capability: int) -> bool:
        """Whether the assembler ran out of registers, and keeps some values in memory."""
        with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
            file.write(self.compile(capability).asm["cubin"])
            file.flush()
            command = triton.knobs.nvidia.cuobjdump.path, "-res-usage", file.name
            usage = subprocess.run(command, capture_output=True, text=True, check=False).stdout
        return bool(re.search(r"STACK:[1-9]", usage))


def build(program: Program, device: Device) -> "Launcher":
    """Compile a program and load it on a device. Keep the result: even a repeat is slow."""
    loaded = driver.open_gpu(device).kernels
    key = repr((id(program.function), device, program.types, program.constants, program.options))
    if key not in loaded:
        loaded[key] = Launcher(program, device)
    return loaded[key]


class Launcher:
    """A loaded kernel. Any thread may call it, whichever device is current there."""

    def __init__(self, program: Program, device: Device) -> None:
        compiled = program.compile(device.capability)
        self.program = program
        self.metadata = compiled.metadata
        self.identity = compiled.hash
        if self.metadata.global_scratch_size:
            raise driver.DriverError("tensor maps made on the device are not supported")
        self.gpu = driver.open_gpu(device)
        try:
            self.function = self.gpu.load(
                compiled.asm["cubin"], compiled.name, self.metadata.shared
            )
        except driver.DriverError as error:
            if reason := _outdated_driver(device.capability, self.gpu.version):
                raise driver.DriverError(reason) from error
            raise
        codes = [
            "Q" if kind[0] == "*" else _SCALARS.get(kind.removesuffix(":16"), _MAP)
            for kind in program.types.values()
        ]
        self.arguments = _Arguments(codes)
        self.pack = struct.Struct("".join(codes)).pack_into
        self.config = lru_cache(256)(self._config)
        self.tensor_map = lru_cache(1024)(self._tensor_map)

    def __call__(self, grid: Grid, stream: int, *arguments: float | bytes) -> None:
        """Launch a grid that is not empty. Pointers are integers; a tensor map is `*tensor_map`."""
        block, table = self.arguments.memory
        self.pack(block, 0, *arguments)
        config = self.config(grid, stream)
        if int(cuda.cuCtxGetCurrent()[1]) == self.gpu.handle:
            result = cuda.cuLaunchKernelEx(config, self.function, table, 0)
        else:
            with self.gpu.current():
                result = cuda.cuLaunchKernelEx(config, self.function, table, 0)
        if result[0]:
            checked(result)

    def _config(self, grid: Grid, stream: int) -> cuda.CUlaunchConfig:
        config = cuda.CUlaunchConfig()
        config.gridDimX, config.gridDimY, config.gridDimZ = grid
        config.blockDimX, config.blockDimY, config.blockDimZ = 32 * self.metadata.num_warps, 1, 1
        config.sharedMemBytes = self.metadata.shared
        config.hStream = stream
        if self.metadata.launch_pdl:
            overlap = cuda.CUlaunchAttribute()
            kinds = cuda.CUlaunchAttributeID
            overlap.id = kinds.CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION
            overlap.value.programmaticStreamSerializationAllowed = 1
            config.attrs, config.numAttrs = [overlap], 1
        return config

    def _tensor_map(self, index: int, address: int, rows: int, columns: int, stride: int) -> tuple:
        """The arguments for the `index`th tensor map: a matrix that reads as zero beyond its ends.

        Its address, and its stride in bytes, are multiples of 16.
        """
        meta = self.metadata.tensordesc_meta[index]
        size = meta["elem_size"]
        with self.gpu.current():
            encoded = cuda.cuTensorMapEncodeTiled(
                cuda.CUtensorMapDataType(size // 2),  # unsigned integers: a copy needs no more
                2,
                address,
                [cuda.cuuint64_t(columns), cuda.cuuint64_t(rows)],
                [cuda.cuuint64_t(stride * size)],
                [cuda.cuuint32_t(side) for side in reversed(meta["block_size"])],
                [cuda.cuuint32_t(1)] * 2,
                cuda.CUtensorMapInterleave.CU_TENSOR_MAP_INTERLEAVE_NONE,
                cuda.CUtensorMapSwizzle(meta["swizzle"]),
                cuda.CUtensorMapL2promotion.CU_TENSOR_MAP_L2_PROMOTION_L2_128B,
                cuda.CUtensorMapFloatOOBfill.CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE,
            )
        return ctypes.string_at(checked(encoded).getPtr(), 128), rows, columns, stride, 1


def _outdated_driver(capability: int, version: int) -> str | None:
    """A binary loads only on a driver of its assembler's major version of CUDA, or later."""
    needed = int(get_ptxas(capability).version.partition(".")[0])
    if version // 1000 >= needed:
        return None
    release = f"driver {_FIRST_DRIVERS[needed]}" if needed in _FIRST_DRIVERS else "a newer driver"
    return (
        f"Triton {triton.__version__} assembles for sm_{capability} with CUDA {needed}, which "
        f"needs {release}, but this one supports CUDA {version // 1000}.{version % 1000 // 10} "
        "(update the driver, or install an older Triton)"
    )


class _Arguments(threading.local):
    """A thread's block of arguments, and the table of their addresses that the driver reads."""

    def __init__(self, codes: list[str]) -> None:
        # Triton appends two scratch pointers, which stay null.
        fields = [field for code in codes for field in _fields(code)] + ["Q", "Q"]
        ends = [struct.calcsize("".join(fields[: i + 1])) for i in range(len(fields))]
        self.block = ctypes.create_string_buffer(ends[-1])
        base = ctypes.addressof(self.block)
        starts = [base + end - struct.calcsize(f) for end, f in zip(ends, fields, strict=True)]
        self.table = (ctypes.c_void_p * len(starts))(*starts)
        self.memory = self.block, ctypes.addressof(self.table)


def _fields(code: str) -> list[str]:
    return ["128s", "i", "i", "q", "q"] if code == _MAP else [code]
