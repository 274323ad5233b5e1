"""Unpickling that runs nothing: each name in a file stands for a harmless function of ours."""

import pickle
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import ClassVar

from qregistry.base.errors import QuantizationError


class Restricted:
    """Goes before an unpickler among a class's bases."""

    stand_ins: ClassVar[Mapping[tuple[str, str], object]]

    def find_class(self, module: str, name: str) -> object:
        if (module, name) not in self.stand_ins:
            raise pickle.UnpicklingError(f"it asks to run {module}.{name}")
        return self.stand_ins[module, name]


@contextmanager
def expecting(what: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # a damaged pickle can raise nearly anything
        raise QuantizationError(f"truncated, or not {what} ({error!r:.200})") from error
