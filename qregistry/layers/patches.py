"""When qregistry changes other packages' classes: once something is quantized, and no sooner.

A patch is a function in the entry-point group `qregistry.patches`, under the name of the module
that it changes. It is called once, and only if someone else has imported that module.
"""

import sys
from collections.abc import Callable
from types import FunctionType
from typing import Self

from qregistry.base.errors import QuantizationError, warn
from qregistry.base.registry import Registry

PATCHES: Registry[Callable[[], None]] = Registry("patch", "qregistry.patches", FunctionType)
_patched: set[str] = set()


class NeedsPatches:
    """Applies the patches whenever an instance is made, copied or unpickled."""

    def __new__(cls, *args: object, **kwargs: object) -> Self:
        apply_patches()
        return super().__new__(cls)


def apply_patches() -> None:
    """Patch the modules that were imported since the last call."""
    for module in PATCHES.names():
        if module not in _patched and sys.modules.get(module):
            _patched.add(module)
            try:
                PATCHES.get(module)()
            except QuantizationError as error:
                warn(f"{error}. Until that is mended, do not give {module} a quantized model")
