"""Which of the registered kernels multiplies a layer."""

from collections.abc import Iterator
from dataclasses import replace
from functools import cache, partial
from typing import Literal, NamedTuple, get_args

from qregistry.base.arrays import Tensor
from qregistry.base.errors import QuantizationError, unknown_choice, warn
from qregistry.base.registry import Registry
from qregistry.kernels.dispatch import Candidate, Dispatcher, reason_of, warn_of_fallback
from qregistry.kernels.runtime import Device, Runtime
from qregistry.layout import Layout

from .check import check_on_sample, shrunk
from .kernel import Kernel
from .reference import MatmulKernel, MatmulSpec

Activations = Literal["auto", "native", "a16"]
NARROW_BITS = 5  # weights whose own error is far greater than that of int8 inputs in small groups

KERNELS = Registry[type[Kernel]]("kernel", "qregistry.kernels", Kernel)
_matmuls = Dispatcher[MatmulKernel]("matmul")
_broken: set[str] = set()


class _Offer(NamedTuple):
    """What a kernel that is meant for a spec says about it."""

    kernel: Kernel
    refusal: str | None
    quantizes_inputs: bool


def problem_for(layout: Layout, device: Device, dtype: str, activations: str) -> MatmulSpec:
    """Under `auto`, inputs are quantized if the best kernel gains by that."""
    check_activations(activations)
    spec = MatmulSpec(layout, device, dtype, quantize_inputs=False)
    quantized = replace(spec, quantize_inputs=True)
    if activations == "auto":
        return quantized if _gains_by_quantizing(quantized, *KERNELS.names()) else spec
    return quantized if activations == "native" and layout.scheme.input else spec


@cache  # a compiled layer asks at each call; the answer holds while the same kernels are known
def _gains_by_quantizing(spec: MatmulSpec, *names: str) -> bool:
    scheme = spec.layout.scheme
    if scheme.input:
        return _best(spec).quantizes_inputs
    number = scheme.weight.number
    if spec.device.type != "cpu" or not number.is_integer or number.bits > NARROW_BITS:
        return False
    # Nobody asked for these inputs, so they never take a layer away from a kernel.
    best, for_floats = _best(spec), _best(replace(spec, quantize_inputs=False))
    return best.quantizes_inputs and best.kernel.name == for_floats.kernel.name


def _best(spec: MatmulSpec) -> _Offer:
    return next(offer for offer in _offers(spec) if not offer.refusal)


def check_activations(activations: str) -> None:
    if activations not in get_args(Activations):
        raise unknown_choice("activations mode", activations, get_args(Activations))


def candidates(spec: MatmulSpec) -> list[Kernel]:
    """The kernels that accept a spec, best first. The last is always the reference."""
    best, *others = (offer.kernel for offer in _offers(spec) if not offer.refusal)
    return [best, *(kernel for kernel in others if best.standby or not kernel.standby)]


def matmul_for(spec: MatmulSpec, runtime: Runtime, like: Tensor) -> MatmulKernel:
    """The first kernel that accepts, builds and passes its check on the device of `like`."""
    key = spec, runtime, *KERNELS.names()
    return _matmuls.choose(key, _to_try(spec, runtime, like), spec.device, runtime)


def _to_try(spec: MatmulSpec, runtime: Runtime, like: Tensor) -> Iterator[Candidate[MatmulKernel]]:
    offers = _offers(spec)
    if len(offers) == 1:
        reason = f"none has a decoder for {spec.layout.scheme.weight.element}"
        warn_of_fallback("matmul", "fast", spec.device, reason, "reference")
    for kernel, refusal, _ in offers:
        check = partial(_check, kernel, like) if kernel.needs_check else None
        yield Candidate(kernel.name, partial(kernel.build, spec, runtime), refusal, check)


def _check(kernel: Kernel, like: Tensor, matmul: MatmulKernel) -> None:
    """On a small layer of the same kind, if the kernel takes one."""
    small = shrunk(matmul.spec)
    takes_small = kernel.applies(small) and not kernel.refusal(small)
    check_on_sample(kernel, small if takes_small else matmul.spec, matmul.runtime, like)


def _offers(spec: MatmulSpec) -> list[_Offer]:
    """Best first, and by name among equals. A kernel that cannot answer is asked no more."""
    ranked = []
    for name in sorted(set(KERNELS.names()) - _broken):
        try:
            kernel = KERNELS.get(name)(name)
            if kernel.decodes(spec) and kernel.applies(spec):
                offer = _Offer(kernel, kernel.refusal(spec), kernel.quantizes_inputs(spec))
                ranked.append((-float(kernel.priority), name, offer))
        except Exception as error:  # a plugin may raise anything
            _broken.add(name)
            warn(f"the {name} kernel is left out: {reason_of(error)}")
    if not any(name == "reference" for _, name, _ in ranked):
        raise QuantizationError("the reference kernel is not registered; reinstall qregistry")
    return [offer for _, _, offer in sorted(ranked)]
