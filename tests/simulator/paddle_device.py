"""A GPU for Paddle's CPU build, on the simulated machine.

Paddle has no hook on its operators. So after `paddle.set_device("gpu")` every tensor is on that GPU
but those that `cpu()` returned or that were made from or beside them. Only the kernels and CuPy are
strict about what they are given.
"""

import weakref
from functools import partial
from types import SimpleNamespace

import numpy as np
import paddle
from paddle import Tensor
from paddle.base import core
from paddle.device.cuda import graphs

from qregistry.base.arrays import numpy_dtype

from . import cupy_device
from .machine import machine

_real = SimpleNamespace(
    place=Tensor.place,
    data_ptr=Tensor.data_ptr,
    to=Tensor.to,
    from_dlpack=paddle.from_dlpack,
    set_device=paddle.set_device,
)
_selected = SimpleNamespace(gpu=None, graph=None)
_residences = weakref.WeakValueDictionary()


class GpuPlace(core.Place):
    """A GPU to Python, and the CPU to Paddle's C++."""

    def __init__(self, index):
        super().__init__()
        self.set_place(paddle.CPUPlace())
        self.index = index

    def is_gpu_place(self):
        return True

    def is_cpu_place(self):
        return False

    def gpu_device_id(self):
        return self.index

    def _equals(self, other):
        return other.is_gpu_place() and other.gpu_device_id() == self.index

    def __str__(self):
        return f"Place(gpu:{self.index})"


class Residence:
    """An allocation of the machine's, for as long as a tensor that showed its address lives."""

    def __init__(self, address, size):
        self.size = size
        weakref.finalize(self, machine.release, machine.register(address, size, _selected.gpu))


class Graph:
    """It replays kernels, and of Paddle's own operators only those of a float linear layer."""

    def __init__(self, place=None):
        self.pool = []  # what it has seen the address of

    def capture_begin(self):
        machine.begin_capture()
        _selected.graph = self

    def capture_end(self):
        _selected.graph = None
        self.captured = machine.end_capture()

    def replay(self):
        machine.replay(self.captured)


def _replayable(operator):
    def call(*arguments, **options):
        result = operator(*arguments, **options)
        if _selected.graph:
            again = partial(operator, *arguments, **options)
            machine.enqueue(operator.__name__, lambda: paddle.assign(again(), result))
        return result

    return call


def _on_gpu(tensor):
    return _selected.gpu is not None and not vars(tensor).get("on_host")


def _place(tensor):
    return GpuPlace(_selected.gpu) if _on_gpu(tensor) else _real.place.__get__(tensor)


def _data_ptr(tensor):
    address = _real.data_ptr(tensor)
    if _on_gpu(tensor) and 0 not in tensor.shape:
        start = address - tensor._offset()
        steps = zip(tensor.shape, tensor.strides, strict=True)
        span = 1 + sum((size - 1) * stride for size, stride in steps)
        size = tensor._offset() + span * tensor.element_size()
        known = _residences.get(start)
        if known is None or known.size < size:
            known = _residences[start] = Residence(start, size)
        tensor.residence = known
        if _selected.graph:
            _selected.graph.pool.append(tensor)
    return address


def _device_memory(tensor):
    """What DLPack would give CuPy: a writable view that keeps the tensor alive."""
    dtype = numpy_dtype(str(tensor.dtype).removeprefix("paddle."))
    if 0 in tensor.shape:
        return np.empty(tensor.shape, dtype)
    interface = {
        "version": 3,
        "shape": tuple(tensor.shape),
        "strides": tuple(stride * dtype.itemsize for stride in tensor.strides),
        "typestr": f"|V{dtype.itemsize}",
        "data": (tensor.data_ptr(), False),
    }
    return np.asarray(SimpleNamespace(__array_interface__=interface, owner=tensor)).view(dtype)


def _from_dlpack(array, **options):
    if not isinstance(array, cupy_device.ndarray):
        return _real.from_dlpack(array, **options)
    values = array.values
    bits = values.view(np.uint16) if values.dtype.name == "bfloat16" else values
    return paddle.to_tensor(bits.copy())


def _cpu(tensor):
    copy = tensor.clone()
    copy.on_host = True
    return copy


def _keeping_host(function):
    """Its result is on the host if it is given a tensor or a place that is."""

    def is_host(value):
        if isinstance(value, Tensor):
            return vars(value).get("on_host")
        return isinstance(value, core.Place) and not isinstance(value, GpuPlace)

    def call(*arguments, **options):
        result = function(*arguments, **options)
        if _selected.gpu is not None and any(map(is_host, (*arguments, *options.values()))):
            result.on_host = True
        return result

    return call


def _to(tensor, *arguments, **options):
    if arguments and str(arguments[0]).startswith("gpu"):
        _set_device(arguments[0])
        arguments = ("cpu", *arguments[1:])
    return _real.to(tensor, *arguments, **options)


def _set_device(device):
    kind, _, index = str(device).partition(":")
    if kind != "gpu":
        _selected.gpu = None
        return _real.set_device(device)
    if int(index or 0) >= machine.device_count:
        raise ValueError(f"Invalid CUDAPlace({index})")
    _selected.gpu = machine.device = int(index or 0)
    return GpuPlace(_selected.gpu)


def _get_device():
    return "cpu" if _selected.gpu is None else f"gpu:{_selected.gpu}"


def _current_stream(device=None):
    return SimpleNamespace(stream_base=SimpleNamespace(cuda_stream=machine.stream))


def install():
    Tensor.place = property(_place)
    Tensor.data_ptr = _data_ptr
    Tensor.device_memory = _device_memory
    Tensor.cpu = _cpu
    Tensor.to = _to
    for name in ("__getitem__", "astype", "contiguous", "detach", "reshape"):
        setattr(Tensor, name, _keeping_host(getattr(Tensor, name)))
    paddle.to_tensor = _keeping_host(paddle.to_tensor)
    paddle._C_ops.empty = _keeping_host(paddle._C_ops.empty)
    paddle.from_dlpack = _from_dlpack
    paddle.CUDAPlace = GpuPlace
    graphs.CUDAGraph = Graph
    paddle.matmul = _replayable(paddle.matmul)
    Tensor.__add__ = _replayable(Tensor.__add__)
    paddle.set_device = paddle.device.set_device = _set_device
    paddle.get_device = paddle.device.get_device = _get_device
    paddle.device.current_stream = _current_stream
    paddle.device.synchronize = lambda device=None: machine.synchronize("device")
    paddle.device.cuda.empty_cache = lambda: machine.counters.syncs.update(["empty_cache"])
    paddle.device.cuda.get_device_capability = lambda device=None: divmod(machine.capability, 10)
    paddle.device.cuda.device_count = lambda: machine.device_count
    paddle.device.cuda.get_device_name = lambda device=None: "Simulated GPU"
    core.gpu_memory_available = lambda: machine.memory_limit
    paddle.version.cuda = lambda: "12.9"
