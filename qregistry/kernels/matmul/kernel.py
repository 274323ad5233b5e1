"""What a kernel says about itself, so that it can be chosen without being imported or built."""

from abc import ABC, abstractmethod
from collections.abc import Collection

from qregistry.kernels.runtime import Runtime

from .reference import MatmulKernel, MatmulSpec


class Kernel(ABC):
    """A way to multiply, registered in the entry-point group `qregistry.kernels`.

    Attributes:
        name: The one it is registered under.
        priority: The highest is tried first. Ours lie between 0 and 50, above the reference.
        elements: The weights' element types that it decodes, by `Element.packed_as`.
        standby: It stands in for the kernels before it, and is not listed where one accepts.
        needs_check: Whether the dispatcher compares it with the reference before its first use.
    """

    priority: float = 100
    elements: Collection[str]
    standby = False
    needs_check = True

    def __init__(self, name: str) -> None:
        self.name = name

    def decodes(self, spec: MatmulSpec) -> bool:
        return spec.layout.scheme.weight.number.packed_as in self.elements

    @abstractmethod
    def applies(self, spec: MatmulSpec) -> bool:
        """Whether it is meant for this device, input type and layout. If not, nothing is said."""

    def refusal(self, spec: MatmulSpec) -> str | None:
        """Why it cannot run here although it applies, if so. That draws a warning."""
        return None

    def quantizes_inputs(self, spec: MatmulSpec) -> bool:
        """Whether it is faster with the scheme's quantized inputs, so that `auto` asks for them."""
        return False

    @abstractmethod
    def build(self, spec: MatmulSpec, runtime: Runtime) -> MatmulKernel:
        """Import compilers here, and no earlier. If it raises, the next kernel serves."""
