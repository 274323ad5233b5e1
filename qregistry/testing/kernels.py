"""A conformance check for matmul kernels, a plugin's or our own."""

import importlib.util
from collections.abc import Iterator, Sequence
from itertools import product

from qregistry.backend import BACKENDS, get_backend
from qregistry.base.arrays import FLOATS
from qregistry.config.flags import Spec
from qregistry.config.resolution import resolve
from qregistry.kernels import KERNELS, KernelFailure, MatmulSpec
from qregistry.kernels.dispatch import rechecking
from qregistry.kernels.matmul.check import check_on_sample
from qregistry.kernels.runtime import Device
from qregistry.layout import Layout

METHODS = "wint4", "wint8", "wint2", "w8a8", "w4a8", "block_wise_fp8", "nvfp4", "mxfp4"
SHAPES = (128, 256), (70, 320)
EXPERTS = 0, 3
ROWS = 1, 17, 130


def check_kernel(
    name: str, methods: Sequence[Spec] = METHODS, backend: str | None = None, device: str = "cpu"
) -> None:
    """Raise AssertionError if a kernel differs from the reference in a case that it says it takes.

    Args:
        name: The one that it is registered under.
        methods: Their schemes are tried, dense and as experts, with inputs of each type.
        backend: By default, every installed one.
    """
    kernel = KERNELS.get(name)(name)
    names = [backend] if backend else list(filter(importlib.util.find_spec, BACKENDS.names()))
    assert names, "no framework is installed"
    for runtime in map(get_backend, names):
        like = runtime.on_device(device)
        specs = _specs(methods, runtime.device(like))
        taken = [spec for spec in specs if kernel.decodes(spec) and kernel.applies(spec)]
        accepted = [spec for spec in taken if not kernel.refusal(spec)]
        assert taken, f"the {name} kernel applies to none of these methods on {device}"
        assert accepted, f"the {name} kernel refuses to run: {kernel.refusal(taken[0])}"
        for spec in accepted:
            try:
                with rechecking() as verdicts:
                    check_on_sample(kernel, spec, runtime, like, ROWS)
            except KernelFailure as failure:
                raise AssertionError(f"the {name} kernel failed: {failure}, for {spec}") from None
            for _, part, reason in verdicts:  # a fallback within it would hide the fault
                assert not reason, f"the {name} kernel's {part} failed: {reason}, for {spec}"


def _specs(methods: Sequence[Spec], device: Device) -> Iterator[MatmulSpec]:
    for method, shape, experts, dtype in product(methods, SHAPES, EXPERTS, FLOATS):
        config = resolve(method)
        scheme = config.scheme_for("proj", shape) if config else None
        assert scheme, f"{method!r} leaves a linear layer float"
        layout = Layout.plan(scheme.for_dtype(dtype), shape).stacked(experts)
        yield MatmulSpec(layout, device, dtype, quantize_inputs=False)
        if scheme.input:
            yield MatmulSpec(layout, device, dtype, quantize_inputs=True)
