"""torch's operators: the CPU computes them, under CUDA's rules and on the machine's streams."""

import ctypes
import threading
from functools import cache

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes

from simulator.machine import machine

from .memory import gpu_named, gpu_of, is_undecided, leave_undecided, place, storage_of
from .tensors import is_wrapper, request

# The host needs their result, or its size.
WAITING = {"_local_scalar_dense", "nonzero", "masked_select", "equal", "bincount"}
WAITING |= {"_unique2", "unique_dim", "unique_consecutive", "_linalg_check_errors"}
FLOAT_ONLY = {"mm", "addmm", "bmm", "baddbmm", "mv", "addmv", "dot"}
INDEXING = {"index", "index_put", "index_put_", "_index_put_impl_"}  # indices may be the host's
UNINITIALIZED = {"empty", "empty_like", "empty_strided", "new_empty", "new_empty_strided"}
NO_KERNEL = UNINITIALIZED | {"_unsafe_view", "set_", "resize_", "_local_scalar_dense"}
_COMPOSITE = torch._C.DispatchKey.CompositeImplicitAutograd


class Operator:
    def __init__(self, function):
        self.function = function
        self.name = function.__name__.partition(".")[0]
        self.is_composite = function.has_kernel_for_dispatch_key(_COMPOSITE)
        self.writes = function._schema.is_mutable
        only_reshapes = function.is_view or torch.Tag.inplace_view in function.tags
        self.launches = not (only_reshapes or self.name in NO_KERNEL)


_operator = cache(Operator)


def _as_on_cuda(operator, arguments, options):
    """Its result. Only CUDA's `histc` counts integers."""
    if operator.name == "histc":
        values, *rest = arguments
        return operator.function(values.double(), *rest, **options).to(values.dtype)
    return operator.function(*arguments, **options)


class CudaMode(TorchDispatchMode):
    supports_higher_order_operators = True

    def __torch_dispatch__(self, function, types, arguments=(), options=None):
        options = dict(options or {})
        if any(map(is_wrapper, types)):
            return NotImplemented
        if function.namespace == "qregistry":  # its body is host code like any other
            with self:
                definition = torch._library.custom_ops.OPDEFS[function._name]
                return definition._init_fn(*arguments, **options)
        operator = _operator(function)
        if operator.is_composite:
            with self:
                return function._op_dk(_COMPOSITE, *arguments, **options)
        return _dispatch(operator, arguments, options)


def _dispatch(operator, arguments, options):
    inputs = _tensors_in((*arguments, *options.values()))
    if operator.name == "copy_" and len(inputs) == 2:
        target, source = map(gpu_of, inputs)
        if target is None and is_undecided(inputs[0]):
            target = source
    else:
        source = _common_gpu(operator, arguments, inputs)
        target = _destination(source, options)
    if source is None and target is None:
        return _on_host(operator, arguments, options, inputs)
    if operator.name in ("copy_", "_to_copy"):
        blocking = not options.get("non_blocking") and arguments[2:] != (True,)
        _count_transfer(inputs[-1], source, target, blocking)
    else:
        _check(operator, arguments, inputs)
    return _on_gpu(operator, arguments, options, inputs, source, target)


def _tensors_in(values):
    found = []
    for value in values:
        if isinstance(value, Tensor):
            found.append(value)
        elif isinstance(value, list | tuple):
            found += _tensors_in(value)
    return found


def _common_gpu(operator, arguments, inputs):
    """The GPU that an operator runs on, or None."""
    gpus = [gpu_of(tensor) for tensor in inputs]
    found = set(gpus) - {None}
    if not found or operator.name == "set_":
        return gpus[-1] if gpus else None
    hosted = [t for t, gpu in zip(inputs, gpus, strict=True) if gpu is None and not is_undecided(t)]
    written = inputs[0] if operator.writes else None
    strangers = [tensor for tensor in hosted if tensor.dim() or tensor is written]
    if strangers and operator.name in INDEXING and gpus[0] is not None:
        strangers = [t for t in strangers if not any(t is index for index in arguments[1])]
        machine.synchronize("indices from the host")
    if strangers or len(found) > 1:
        devices = ", ".join(sorted({str(tensor.device) for tensor in inputs}))
        raise RuntimeError(
            f"Expected all tensors to be on the same device, but {operator.name} found {devices}"
        )
    return found.pop()


def _destination(source, options):
    """The GPU of an operator's result, or None. The CPU takes its place in `options`."""
    options.pop("pin_memory", None)
    device = options.get("device")
    if device is None:
        return source
    if device.type == "cuda":
        options["device"] = torch.device("cpu")
        return gpu_named(device)
    return source if device.type == "cpu" and not request.from_python else None


def _count_transfer(tensor, source, target, blocking):
    if (source is None) == (target is None) or not tensor.numel():
        return
    direction = "to host" if target is None else "to device"
    machine.counters.bytes[direction] += tensor.nbytes
    is_constant = source is None and not tensor.dim()  # it travels as a kernel's argument
    if blocking and not is_constant:
        machine.synchronize(f"copy {direction}")


def _check(operator, arguments, inputs):
    name = operator.name
    if name in FLOAT_ONLY and not inputs[-1].is_floating_point():
        raise NotImplementedError(f'"{name}_cuda" not implemented for {inputs[-1].dtype}')
    by_mask = name in INDEXING and any(i.dtype == torch.bool for i in _tensors_in(arguments[1]))
    if name in WAITING or by_mask:
        machine.synchronize(name)


def _on_host(operator, arguments, options, inputs):
    result = operator.function(*arguments, **options)
    made_in_cpp = "device" in options and not request.from_python
    if all(map(is_undecided, inputs)) if inputs else made_in_cpp:
        for tensor in _tensors_in([result]):
            leave_undecided(tensor)
    return result


def _on_gpu(operator, arguments, options, inputs, source, target):
    stream = machine.stream_of(source if target is None else target)
    deferred = operator.launches and machine.capturing(stream)
    if deferred and operator.writes:
        result = options.get("out", arguments[0])
    else:
        result = _as_on_cuda(operator, arguments, options)
    outputs = _tensors_in([result])
    if target is not None:
        for tensor in outputs:
            place(tensor, target)
    if operator.name in UNINITIALIZED and target is not None:
        storage = storage_of(result)
        ctypes.memset(storage.data_ptr(), 0xFF, storage.nbytes())  # NaN, in every float type

    def replay():
        if not deferred:
            return
        with _disable_current_modes(), torch.inference_mode():
            fresh = _tensors_in([_as_on_cuda(operator, arguments, options)])
            if not operator.writes:
                for output, value in zip(outputs, fresh, strict=True):
                    output.copy_(value)

    if operator.launches:
        machine.counters.bytes["operators"] += sum(map(_footprint, inputs + outputs))
        machine.enqueue(f"aten.{operator.name}", replay, stream)
    return result


def _footprint(tensor):
    return min(tensor.nbytes, storage_of(tensor).nbytes())


def install():
    start = threading.Thread._bootstrap_inner

    def start_in_mode(thread):  # a mode belongs to one thread
        with CudaMode():
            start(thread)

    threading.Thread._bootstrap_inner = start_in_mode
    CudaMode().__enter__()
