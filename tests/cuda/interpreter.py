"""Runs the launches of `qregistry.kernels.cuda.launch` in Triton's interpreter, on CPU memory.

Host code runs unchanged: the same grids, addresses and arguments reach the same kernel bodies.
No subprocess and no TRITON_INTERPRET are needed. Pass CPU tensors, and any stream:

    from cuda.interpreter import H100, interpreted  # tests/cuda joins the `cuda` namespace

    with interpreted() as gpu:  # build the kernels inside, and do not keep them afterwards
        kernel = launch.build(program, H100)
        kernel((4, 1, 1), 0, x.data_ptr(), y.data_ptr(), len(x))
    gpu.launches  # [(program, grid), ...]

`interpreted(compile=True)` also compiles each program for its device. After `gpu.track(address,
size)` for every buffer, an access outside them fails, as it would under compute-sanitizer.

Unlike the stock interpreter, this one computes bfloat16 and FP8 correctly, checks each `:16`
promise, runs the inline PTX that ptx.py knows and the Gluon that stand_ins.py knows, and leaves
Triton as it found it.
"""

import ctypes
import uuid
from contextlib import ExitStack, contextmanager
from functools import cache, partial
from types import SimpleNamespace
from unittest import mock

import ml_dtypes
import numpy as np
import triton.language as tl
from triton.runtime import interpreter as stock
from triton.runtime.jit import JITFunction

from cuda import ptx, stand_ins
from qregistry.kernels.cuda import driver, launch
from qregistry.kernels.runtime import Device

H100, ADA, A100 = Device("cuda", 0, 90), Device("cuda", 0, 89), Device("cuda", 0, 80)
NARROW = {tl.bfloat16: ml_dtypes.bfloat16, tl.float8e4nv: ml_dtypes.float8_e4m3fn}
COMPARISONS = (np.equal, np.not_equal, np.less, np.less_equal, np.greater, np.greater_equal)
Builder, Handle = stock.InterpreterBuilder, stock.TensorHandle


class HostGpu(driver.Gpu):
    """Stands in for `driver.Gpu`."""

    name, stream, shared_memory = "interpreter", 1, 232448

    def __init__(self, processors):
        self.processors, self.launches, self.blocks, self.spans = processors, [], {}, {}
        self.strict, self.capturing, self.kernels, self._counters = False, 0, {}, {}

    def allocate(self, size, fill=0):
        block = np.full(size + 256, fill, np.uint8)
        address = -(-block.ctypes.data // 256) * 256
        self.blocks[address], self.spans[address] = block, size
        return address

    def free(self, address):
        del self.blocks[address], self.spans[address]

    def write(self, address, array):
        ctypes.memmove(address, array.ctypes.data, array.nbytes)

    def read(self, address, array):
        ctypes.memmove(array.ctypes.data, address, array.nbytes)

    def capture(self, stream):
        return self.capturing

    def track(self, address, size):
        self.strict, self.spans[address] = True, size

    def check(self, pointers, mask):
        """All that one instruction touches lies in one buffer."""
        touched = pointers.data[np.broadcast_to(mask.data, pointers.data.shape)]
        if self.strict and touched.size:
            low, high = int(touched.min()), int(touched.max())
            assert any(a <= low and high < a + n for a, n in self.spans.items()), "out of bounds"


class InterpretedLauncher:
    """Stands in for `launch.Launcher`."""

    def __init__(self, program, device, gpu, compile):
        self.program, self.gpu, self.identity = program, gpu, uuid.uuid4()
        if compile:
            assert program.compile(device.capability).metadata.shared <= gpu.shared_memory

    def tensor_map(self, index, address, rows, columns, stride):
        return ((address, rows, columns, stride),)

    def __call__(self, grid, stream, *arguments):
        assert min(grid) > 0 and max(grid[1:]) < 65536
        self.gpu.launches.append((self.program, grid))
        types, builder = self.program.types, stock.interpreter_builder
        with _language(self.gpu, self.program.function), np.errstate(all="ignore"):
            values = {n: _argument(types[n], a) for n, a in zip(types, arguments, strict=True)}
            builder.set_grid_dim(*grid)
            for index in np.ndindex(*grid[::-1]):
                builder.set_grid_idx(*index[::-1])
                self.program.function(**values, **self.program.constants)


@contextmanager
def interpreted(compile=False, processors=132):
    gpu = HostGpu(processors)
    with (
        mock.patch.object(driver, "open_gpu", lambda device: gpu),
        mock.patch.object(launch, "Launcher", lambda *a: InterpretedLauncher(*a, gpu, compile)),
    ):
        yield gpu


def _argument(kind, value):
    if kind.startswith("tensordesc"):
        return stand_ins.TensorMap(kind, *value)
    assert not (kind.endswith(":16") and value % 16), f"{value} breaks the promise of {kind}"
    dtype = tl.str_to_ty(kind.removesuffix(":16"), None)
    return tl.tensor(Handle(np.array([value], stock._get_np_dtype(dtype)), dtype), dtype)


def numbers(handle):
    """A handle's values. The interpreter holds the types that numpy lacks as their bits."""
    narrow = NARROW.get(handle.dtype.scalar)
    return handle.data.view(narrow).astype(np.float32) if narrow else handle.data


def handle_of(values, dtype):
    dtype, values = dtype.scalar, np.asarray(values)
    if dtype == tl.float8e4nv:
        values = values.clip(-448, 448)
    carrier = stock._get_np_dtype(dtype)
    return Handle(values.astype(NARROW.get(dtype, carrier)).view(carrier), dtype)


@cache
def _rewritten(function):
    return stock.FunctionRewriter(function).rewrite_ast()


def _arithmetic(gpu):
    """Replacements for the builder's methods."""
    binary, load, store = Builder.binary_op, Builder.create_masked_load, Builder.create_masked_store

    def binary_op(self, a, b, op):
        narrow = a.dtype.scalar in NARROW
        result = op(numbers(a), numbers(b)) if narrow else binary(self, a, b, op).data
        if op in COMPARISONS:
            return Handle(result.astype(bool), tl.int1)
        return handle_of(result, a.dtype) if narrow else Handle(result, a.dtype.scalar)

    def create_dot(self, a, b, total, *options):
        product = np.matmul(*(numbers(h).astype(np.float64) for h in (a, b)))
        return handle_of(product + total.data, total.dtype)

    def create_masked_load(self, pointers, mask, *rest):
        gpu.check(pointers, mask)
        return load(self, pointers, mask, *rest)

    def create_masked_store(self, pointers, value, mask, *rest):
        gpu.check(pointers, mask)
        return store(self, pointers, value, mask, *rest)

    def create_inline_asm(self, text, constraints, values, types, pure, pack):
        dtype = types[0].scalar
        result = ptx.execute(text, [v.data for v in values], stock._get_np_dtype(dtype), pack)
        return SimpleNamespace(get_result=lambda index: Handle(result, dtype))

    def cast(self, source, dtype, rounding=None):
        return handle_of(numbers(source), dtype)

    return {
        "binary_op": binary_op,
        "create_dot": create_dot,
        "create_masked_load": create_masked_load,
        "create_masked_store": create_masked_store,
        "create_inline_asm": create_inline_asm,
        "cast_impl": cast,
        "create_fp_to_fp": cast,
        "get_bf16": lambda self, value: handle_of([value], tl.bfloat16),
    }


@contextmanager
def _language(gpu, function):
    """Triton's language bound to the interpreter, until the launch ends."""
    with ExitStack() as stack:
        call = lambda self, *a, **k: _rewritten(self.fn)(*a, **k)  # noqa: E731
        stack.enter_context(mock.patch.object(JITFunction, "__call__", call))
        bind = lambda self, owner, _: self if owner is None else partial(self, owner)  # noqa: E731
        stack.enter_context(mock.patch.object(JITFunction, "__get__", bind, create=True))
        stack.enter_context(mock.patch.multiple(Builder, create=True, **_arithmetic(gpu)))
        both = mock.Mock(__globals__={"tl": tl, "core": tl.core})
        stack.callback(stock._patch_lang(both).restore)
        index = lambda self: self.handle.data.item()  # noqa: E731  (3.6's fails on numpy 2.4)
        stack.enter_context(mock.patch.object(tl.tensor, "__index__", index))
        if function.is_gluon():
            _rewritten(function.fn)  # adds names to the module, which must outlast the patch
            stack.enter_context(mock.patch.dict(function.fn.__globals__, stand_ins.names()))
            stack.enter_context(mock.patch.object(tl.block_type, "layout", None, create=True))
        yield
