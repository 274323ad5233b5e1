"""`torch.cuda`: devices, streams, events and graphs."""

import copyreg
import time
from contextlib import contextmanager
from functools import cache, partial
from types import SimpleNamespace

import torch

from simulator.machine import MODELS, Fault, machine

from .memory import gpu_named

NAME = "Simulated GPU"


def _index(device=None):
    if device is None:
        return machine.device
    if (index := gpu_named(device)) is None:
        raise ValueError(f"Expected a cuda device, but got: {device}")
    return index


def _set_device(device):
    machine.device = _index(device)


class Selected:
    """`torch.cuda.device`, which must be a class."""

    def __init__(self, device):
        self.index = machine.device if device == -1 else _index(device)

    def __enter__(self):
        self.before = machine.device
        machine.device = self.index

    def __exit__(self, *error):
        machine.device = self.before


class Event:
    """Work is done once it is enqueued, so an event is just the host's time."""

    def __init__(self, enable_timing=False, blocking=False):
        self.time = None

    def record(self, stream=None):
        self.time = time.perf_counter()

    def synchronize(self):
        machine.synchronize("event")

    def elapsed_time(self, end):
        return 1000 * (end.time - self.time)


class Stream:
    """Streams never run at the same time, so one need not wait for another."""

    def __init__(self, device=None, priority=0, handle=None):
        self.device = torch.device("cuda", _index(device))
        self.cuda_stream = machine.new_stream() if handle is None else handle

    def __eq__(self, other):
        return vars(self) == vars(other)

    def __hash__(self):
        return self.cuda_stream

    def synchronize(self):
        machine.synchronize("stream", self.cuda_stream)

    def wait_stream(self, other):
        pass

    def wait_event(self, event):
        pass

    def record_event(self, event=None):
        event = event or Event()
        event.record(self)
        return event


def _current_stream(device=None):
    return Stream(device, handle=machine.stream_of(_index(device)))


@contextmanager
def _on_stream(stream):
    with Selected(stream.device), machine.configured(stream=stream.cuda_stream):
        yield


class Graph:
    def capture_begin(self, pool=None, capture_error_mode="global"):
        if not machine.stream:
            raise Fault("CUDA graphs must be captured on a non-default stream")
        machine.begin_capture()

    def capture_end(self):
        self.captured = machine.end_capture()

    def replay(self):
        machine.replay(self.captured)


_capture_stream = cache(Stream)


@contextmanager
def _capturing(graph, pool=None, stream=None, capture_error_mode="global"):
    machine.synchronize("device")
    with _on_stream(stream or _capture_stream(machine.device)):
        graph.capture_begin()
        try:
            yield
        finally:
            graph.capture_end()


def _replace_constructor(cls, construct):
    """torch's C++ classes cannot be patched, so a twin takes the name and passes for the class."""

    class Twin(type):
        def __call__(self, *arguments, **options):
            return construct(*arguments, **options)

        def __instancecheck__(self, instance):
            return isinstance(instance, cls)

        def __getattr__(self, name):
            return getattr(cls, name)

        def __eq__(self, other):
            return other is self or other is cls

        def __hash__(self):
            return hash(cls)

    setattr(torch, cls.__name__, Twin(cls.__name__, (), {"__module__": "torch"}))


def _new_device(*arguments, original=torch.device, **options):
    is_number = len(arguments) == 1 and type(arguments[0]) is int
    return original("cuda", *arguments) if is_number else original(*arguments, **options)


def _new_generator(device="cpu", original=torch.Generator):
    return original()


def _capability(device=None):
    return divmod(machine.capability, 10)


def _properties(device=None):
    major, minor = _capability()
    return SimpleNamespace(
        name=NAME,
        major=major,
        minor=minor,
        total_memory=machine.memory_limit,
        multi_processor_count=machine.processors or MODELS[machine.capability][0],
        L2_cache_size=1 << 20,
        memory_clock_rate=2_619_000,
        memory_bus_width=5120,
    )


def _memory_used(device=None):
    return machine.memory_used(_index(device))


def _memory_info(device=None):
    return machine.memory_limit - _memory_used(device), machine.memory_limit


def install():
    torch._C._ensureCUDADeviceGuardSet()
    torch._C._cuda_getCurrentRawStream = machine.stream_of
    copyreg.pickle(torch.device, lambda device: (torch.device, (str(device),)))
    _replace_constructor(torch.device, _new_device)
    _replace_constructor(torch.Generator, _new_generator)
    shared = {
        "is_available": lambda: True,
        "device_count": lambda: machine.device_count,
        "current_stream": _current_stream,
        "synchronize": lambda device=None: machine.synchronize("device"),
        "empty_cache": lambda: machine.counters.syncs.update(["empty_cache"]),
        "memory_allocated": _memory_used,
        "memory_reserved": _memory_used,
    }
    vars(torch.accelerator).update(
        {name: partial(each) for name, each in shared.items()},  # Dynamo refuses one object twice
        current_accelerator=lambda check_available=False: torch.device("cuda"),
        current_device_index=_index,
        get_memory_info=_memory_info,
    )
    vars(torch.cuda).update(
        shared,
        _lazy_init=lambda: None,
        current_device=_index,
        set_device=_set_device,
        device=Selected,
        get_device_capability=_capability,
        get_device_name=lambda device=None: NAME,
        get_device_properties=_properties,
        is_bf16_supported=lambda including_emulation=True: True,
        mem_get_info=_memory_info,
        Event=Event,
        Stream=Stream,
        default_stream=lambda device=None: Stream(device, handle=0),
        stream=_on_stream,
        CUDAGraph=Graph,
        graph=_capturing,
        is_current_stream_capturing=machine.capturing,
        # Random numbers come from the CPU's generator.
        manual_seed_all=lambda seed: None,
        get_rng_state=lambda device=None: torch.get_rng_state(),
        set_rng_state=lambda state, device=None: torch.set_rng_state(state),
    )
