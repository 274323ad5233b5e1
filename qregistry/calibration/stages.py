"""Running a model one block at a time, with no knowledge of its architecture.

The model's own forward pass supplies each block's arguments. Finished blocks answer from memory,
and the pass ends after the block in question. The last stage, "", is the whole model.
"""

import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import numpy as np

from qregistry.base.arrays import Tensor
from qregistry.base.errors import QuantizationError, error_context

from .harness import Harness, Tap, alike

_BLOCK = re.compile(r"(.*?\.)??\d+(?=\.|$)")


class _Stop(BaseException):
    """Ends a forward pass. A model's own `except Exception` lets it through."""


class StageRunner:
    """`defaults` are keywords for the model's forward pass."""

    def __init__(self, harness: Harness, batches: list[object], **defaults: object) -> None:
        self.harness = harness
        self.batches = batches
        self.defaults = defaults
        self.finished: list[str] = []
        self.memory: list[dict[str, Any]] = [{} for _ in batches]  # each list's latest output
        self.device: Tensor | None = None

    def run(self, stage: str, number: int = 0) -> Any:
        """A stage's output for one batch; None if the batch does not reach that block."""
        harness = self.harness
        move = harness.backend.move
        memory = harness.map(lambda t: t.clone(), self.memory[number])  # models work in place

        def recall(block_list: str, forward: Callable, *args: Any, **kwargs: Any) -> Any:
            return memory[block_list] if block_list in memory else forward(*args, **kwargs)

        def stop(forward: Callable, *args: Any, **kwargs: Any) -> None:
            device = self.device
            if device is None:
                raise _Stop(forward(*args, **kwargs))
            args, kwargs = harness.map(lambda t: move(t, device), (args, kwargs))
            raise _Stop(harness.map(lambda t: move(t, harness.anchor), forward(*args, **kwargs)))

        wrappers: list[Tap] = [(name, partial(recall, _list_of(name))) for name in self.finished]
        if stage:
            wrappers.append((stage, stop))
        with harness.wrapped(wrappers), error_context(f"batch {number}"):
            try:
                output = harness.call(self.batches[number], **self.defaults)
            except _Stop as stopped:
                return stopped.args[0]
        return None if stage else output

    def advance(self, stage: str, number: int) -> Any:
        """Run a batch through a stage for the last time."""
        output = self.run(stage, number)
        if stage and output is not None:
            self.memory[number][_list_of(stage)] = output
        return output

    @contextmanager
    def visit(self, stage: str, device: Tensor | None = None) -> Iterator[None]:
        """Hold a block on a device; afterwards it is back home, and finished."""
        block = self.harness.modules[stage]
        move = self.harness.backend.move
        self.device = device if stage else None
        try:
            if self.device is not None:
                move(block, self.device)
            yield
        finally:
            if self.device is not None:
                move(block, self.harness.anchor)
        self.finished.append(stage)

    def find_blocks(self, layers: list[str]) -> list[str]:
        """The blocks around these layers, in order; none unless a staged run equals a plain one."""
        harness = self.harness
        lists = {_list_of(block_of(n)) for n in layers if block_of(n) not in ("", n)}
        blocks = [n for n in harness.modules if n and block_of(n) == n and _list_of(n) in lists]
        calls: list[tuple[str, np.ndarray]] = []

        def record(name: str, forward: Callable, *args: Any, **kwargs: Any) -> Any:
            output = forward(*args, **kwargs)
            calls.append((name, _digest(harness.values(output))))
            return output

        with harness.wrapped([(name, partial(record, name)) for name in blocks]):
            whole = self.run("")
        blocks = [name for name, _ in calls]
        if len(set(blocks)) < len(blocks):
            return []
        if any(block_of(layer) not in blocks for layer in layers):
            calls.append(("", _digest(harness.values(whole))))
        trial = StageRunner(harness, self.batches[:1], **self.defaults)
        for name, expected in calls:
            try:
                with trial.visit(name):
                    found = _digest(harness.values(trial.advance(name, 0)))
            except QuantizationError:
                return []
            if not alike(found, expected, 1e-3):
                return []
        return blocks


def block_of(name: str) -> str:
    """The outermost member of a numbered list that a module lies in, or ""."""
    match = _BLOCK.match(name)
    return match[0] if match else ""


def _list_of(block: str) -> str:
    return block.rpartition(".")[0]


def _digest(values: np.ndarray) -> np.ndarray:
    """Enough of an output to recognize it."""
    return values[:: (len(values) >> 14) | 1].copy()
