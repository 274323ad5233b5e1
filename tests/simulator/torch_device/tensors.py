"""What Python sees of a tensor on a GPU: its device, and the ways on and off it."""

import functools
import threading
from contextlib import contextmanager

import torch
import torch.utils._device
from torch import Tensor
from torch.utils._python_dispatch import _disable_current_modes

from .memory import Residence, gpu_named, gpu_of, place, storage_of

_Base = torch._C.TensorBase
_FILLS = ("empty", "zeros", "ones", "full")
_RANDOM = ("rand", "randn", "randint")
_OTHER_FACTORIES = ("arange", "eye", "linspace", "logspace", "randperm", "empty_strided", "normal")


class _Request(threading.local):
    from_python = False  # whether an operator's `device` is the caller's own choice


request = _Request()


@contextmanager
def _choosing_device(chosen=True):
    before = request.from_python
    request.from_python = chosen
    try:
        yield
    finally:
        request.from_python = before


def is_wrapper(cls):
    return cls.__torch_dispatch__ is not Tensor.__torch_dispatch__


def _device(tensor):
    index = gpu_of(tensor)
    return _Base.device.__get__(tensor) if index is None else torch.device("cuda", index)


def _with_named_device(options):
    """A number is a GPU's, which torch's C++ cannot know."""
    device = options.get("device")
    return options | {"device": f"cuda:{device}"} if type(device) is int else options


def _parse_to(*arguments, original=torch._C._nn._parse_to, **options):
    if arguments and type(arguments[0]) is int:
        arguments = (f"cuda:{arguments[0]}", *arguments[1:])
    return original(*arguments, **_with_named_device(options))


def _to(tensor, *arguments, copy=False, **options):
    if arguments and isinstance(arguments[0], Tensor):
        arguments = (arguments[0].device, arguments[0].dtype, *arguments[1:])
    device, dtype, non_blocking, memory_format = _parse_to(*arguments, **options)
    dtype = dtype or tensor.dtype
    here = tensor.device
    if device is None or (device.type, gpu_named(device)) == (here.type, here.index):
        return _Base.to(tensor, dtype, copy=copy, memory_format=memory_format)
    if device.type == "meta":
        return _Base.to(tensor, device, dtype)
    return _Move.apply(tensor, device, dtype, non_blocking)


class _Move(torch.autograd.Function):
    """Autograd's own rule would not move the gradient back, since it sees only the CPU."""

    @staticmethod
    def forward(ctx, tensor, device, dtype, non_blocking):
        ctx.origin = tensor.device, tensor.dtype
        with _choosing_device():
            return torch.ops.aten._to_copy(
                tensor, device=device, dtype=dtype, non_blocking=non_blocking
            )

    @staticmethod
    def backward(ctx, gradient):
        return gradient.to(*ctx.origin), None, None, None


def _numpy(tensor, *, force=False):
    if gpu_of(tensor) is not None:
        if not force:
            raise TypeError(f"can't convert {tensor.device} device type tensor to numpy")
        tensor = tensor.cpu()
    with _disable_current_modes():
        return _Base.numpy(tensor, force=force)


def _tolist(tensor):
    tensor = tensor.detach().cpu()
    with _disable_current_modes():
        return _Base.tolist(tensor)


def _cuda(tensor, device=None, non_blocking=False):
    return tensor.to("cuda" if device is None else device, non_blocking=non_blocking)


def _from_data(original):
    """These functions copy to the device beneath the dispatcher, so the move is made here."""

    @functools.wraps(original)
    def make(data, *arguments, device=None, requires_grad=False, pin_memory=False, **options):
        if isinstance(data, Tensor):
            data = data if device is None else data.to(device)
            made = original(data, *arguments, **options)
        elif device is not None and gpu_named(device) is not None:
            made = original(data, *arguments, device="cpu", **options).to(device)
        else:
            made = original(data, *arguments, device=device, **options)
        return made.requires_grad_() if requires_grad else made

    return make


def _new_tensor(like, data, dtype=None, device=None, **options):
    return torch.tensor(data, dtype=dtype or like.dtype, device=device or like.device, **options)


def _factory(original, follows_a_tensor):
    @functools.wraps(original)
    def make(*arguments, pin_memory=False, **options):
        options = _with_named_device(options)
        with _choosing_device(not follows_a_tensor or options.get("device") is not None):
            return original(*arguments, **options)

    return make


def _storage_at(address, device, size, original=torch._C._construct_storage_from_data_pointer):
    storage = original(address, torch.device("cpu"), size)
    if (index := gpu_named(device)) is not None:
        storage.residence = Residence(index)
    return storage


def _make_wrapper(cls, *arguments, device=None, **options):
    index = None if device is None else gpu_named(device)
    device = device if index is None else "cpu"
    tensor = _Base._make_wrapper_subclass(cls, *arguments, device=device, **options)
    if index is not None:
        storage_of(tensor).residence = Residence(index)
    return tensor


def _saved_location(storage):
    residence = getattr(storage, "residence", None)
    return residence and f"cuda:{residence.device}"


def _restored(storage, location):
    if not location.startswith("cuda"):
        return None
    place(torch.empty(0, dtype=torch.uint8).set_(storage), gpu_named(location))
    return storage


def install():
    torch.serialization.register_package(0, _saved_location, _restored)  # pickling uses it too
    Tensor.device = property(_device)
    Tensor.is_cuda = property(lambda tensor: gpu_of(tensor) is not None)
    Tensor.is_cpu = property(lambda tensor: tensor.device.type == "cpu")
    Tensor.get_device = lambda tensor: tensor.device.index if tensor.is_cuda else -1
    Tensor.to = _to
    Tensor.cuda = _cuda
    Tensor.cpu = lambda tensor: tensor.to("cpu")
    Tensor.numpy = _numpy
    Tensor.tolist = _tolist
    Tensor.new_tensor = _new_tensor
    Tensor.pin_memory = Tensor.clone
    Tensor.record_stream = lambda tensor, stream: None
    Tensor._make_wrapper_subclass = staticmethod(_make_wrapper)
    torch._C._nn._parse_to = _parse_to
    torch._C._construct_storage_from_data_pointer = _storage_at

    torch.utils._device._device_constructors()  # `with torch.device(...)` must know the originals
    for name in ("tensor", "as_tensor", "asarray"):
        setattr(torch, name, _from_data(getattr(torch, name)))
    for name in (*_FILLS, *_RANDOM, *_OTHER_FACTORIES):
        setattr(torch, name, _factory(getattr(torch, name), follows_a_tensor=False))
    for name in (f"{fill}_like" for fill in (*_FILLS, *_RANDOM)):
        setattr(torch, name, _factory(getattr(torch, name), follows_a_tensor=True))
    for name in (f"new_{fill}" for fill in _FILLS):
        setattr(Tensor, name, _factory(getattr(Tensor, name), follows_a_tensor=True))
