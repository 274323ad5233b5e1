"""The table of instructions, which the modules that implement them fill.

A handler takes the `Threads` and the `Instruction`. One that must wait does nothing, returns
which of the threads could go on, and is called again later.
"""

from collections.abc import Callable
from functools import cache
from typing import NamedTuple


class Entry(NamedTuple):
    handler: Callable
    modifiers: set | None
    collective: bool


_entries = {}


def instruction(*names, modifiers=None, collective=False):
    """Register a handler for opcodes, each perhaps with leading modifiers, as in `cp.async.bulk`.

    Args:
        modifiers: All that the handler understands, so that no other is ignored. None allows any.
        collective: Whether all threads of a warp execute it together.
    """

    def register(handler):
        known = None if modifiers is None else set(modifiers.split())
        _entries.update(dict.fromkeys(names, Entry(handler, known, collective)))
        return handler

    return register


@cache
def look_up(opcode, modifiers):
    for length in range(len(modifiers), -1, -1):
        entry = _entries.get(".".join((opcode, *modifiers[:length])))
        if entry and (entry.modifiers is None or entry.modifiers >= set(modifiers[length:])):
            return entry
    raise NotImplementedError("the simulator lacks this instruction")
