"""A strict CuPy on the simulated machine: numpy computes, but the two kinds of array never mix.

It takes the name `cupy`, so array-api-compat wraps it as it wraps the real one.
"""

import functools
import sys
import weakref
from importlib.machinery import ModuleSpec
from importlib.util import module_from_spec
from types import SimpleNamespace

import numpy as np

from .machine import machine

_OPERATORS = "add sub mul truediv floordiv mod pow matmul and or xor lshift rshift"
_COMPARISONS_AND_UNARY = "eq ne lt le gt ge neg abs invert"
_CONVERSIONS = {"asarray", "array"}  # the only functions that take the host's arrays


class Device:
    def __init__(self, device=None):
        self.id = machine.device if device is None else int(device)

    def __int__(self):
        return self.id

    def __eq__(self, other):
        return isinstance(other, Device) and self.id == other.id

    def __hash__(self):
        return self.id

    def __enter__(self):
        self.before = machine.device
        self.use()

    def __exit__(self, *error):
        machine.device = self.before

    def use(self):
        machine.device = self.id


class MemoryPool:
    """Like CuPy's, it keeps the memory of dead arrays until it is told to free it."""

    def __init__(self):
        self.idle = 0

    def adopt(self, values):
        while isinstance(values.base, np.ndarray):
            values = values.base
        if values.flags.owndata and not machine.find(values.ctypes.data):
            allocation = machine.register(values.ctypes.data, values.nbytes, machine.device)
            weakref.finalize(values, self._take_back, allocation)

    def _take_back(self, allocation):
        machine.release(allocation)
        self.idle += allocation.size

    def free_bytes(self):
        return self.idle

    def free_all_blocks(self):
        self.idle = 0


POOL = MemoryPool()


class ndarray:
    __array_priority__ = 100
    __array_ufunc__ = None
    __hash__ = None

    def __init__(self, values):
        POOL.adopt(values)
        self.values = values
        owner = machine.find(values.ctypes.data)
        self.device = Device(owner and owner.device)

    @property
    def data(self):
        return SimpleNamespace(ptr=self.values.ctypes.data)

    def get(self, stream=None):
        machine.synchronize("copy to host")
        return self.values.copy()

    def __array__(self, dtype=None, copy=None):
        raise TypeError("Implicit conversion to a NumPy array is not allowed. Use `.get()`.")

    def __getattr__(self, name):
        if name.startswith("_") or name in ("values", "ctypes"):
            raise AttributeError(name)
        value = getattr(self.values, name)
        return _on_device(value) if callable(value) else _wrapped(value)

    def __getitem__(self, index):
        return _wrapped(self.values[_unwrapped(index, from_host=True)])

    def __setitem__(self, index, value):
        self.values[_unwrapped(index, from_host=True)] = _unwrapped(value)

    def __len__(self):
        return len(self.values)

    def __iter__(self):
        return (self[i] for i in range(len(self)))

    def __bool__(self):
        return bool(self.get())

    def __int__(self):
        return int(self.get())

    def __float__(self):
        return float(self.get())


def _wrapped(value):
    if isinstance(value, tuple | list):
        return (list if isinstance(value, list) else tuple)(map(_wrapped, value))
    return ndarray(np.asarray(value)) if isinstance(value, np.ndarray | np.generic) else value


def _unwrapped(value, from_host=False):
    if isinstance(value, ndarray):
        return value.values
    if isinstance(value, np.ndarray):
        if not from_host:
            raise TypeError("Unsupported type <class 'numpy.ndarray'>")
        return value.copy()
    if type(value) in (tuple, list):
        return type(value)(_unwrapped(each, from_host) for each in value)
    return value


def _on_device(function, from_host=False):
    @functools.wraps(function, updated=())
    def call(*arguments, **options):
        options = {name: _unwrapped(value) for name, value in options.items()}
        return _wrapped(function(*_unwrapped(arguments, from_host), **options))

    return call


def _add_operators():
    names = [f"__{side}{name}__" for name in _OPERATORS.split() for side in ("", "r", "i")]
    names += [f"__{name}__" for name in _COMPARISONS_AND_UNARY.split()]
    for name in names:
        setattr(ndarray, name, _on_device(getattr(np.ndarray, name)))


def _module(name, **members):
    module = module_from_spec(ModuleSpec(name, None, is_package=True))
    vars(module).update(members, __all__=[key for key in members if not key.startswith("_")])
    sys.modules[name] = module
    return module


def _members(library):
    """numpy's types and constants as they are, and its functions on device arrays."""
    members = {name: value for name, value in vars(library).items() if not name.startswith("_")}
    for name, value in members.items():
        if callable(value) and not isinstance(value, type):
            members[name] = _on_device(value, from_host=name in _CONVERSIONS)
    return members


def install():
    _add_operators()
    cuda = _module(
        "cupy.cuda",
        Device=Device,
        Stream=SimpleNamespace,
        get_current_stream=lambda: SimpleNamespace(ptr=machine.stream),
    )
    _module("cupy.cuda.device", Device=Device)
    own = {
        "__version__": "14.0.0",
        "ndarray": ndarray,
        "asnumpy": ndarray.get,
        "from_dlpack": lambda tensor: ndarray(tensor.device_memory()),
        "get_default_memory_pool": lambda: POOL,
        "cuda": cuda,
        "linalg": _module("cupy.linalg", **_members(np.linalg)),
        "fft": _module("cupy.fft", **_members(np.fft)),
    }
    _module("cupy", **_members(np) | own)
