"""Threads that are at the same instruction, and their registers."""

from functools import cached_property

import numpy as np

from .parser import TYPES, UNSIGNED, Negated

WARP = 32
_UNWRITTEN = 0x7FC1_7FC1_FFFF_7FC1  # NaN in each float type, and no valid address


class Threads:
    """Each register is an array with one element per thread, and is never changed in place.

    Attributes:
        wave: The resident blocks, of which these are some threads.
        ids: The threads' numbers in the wave, ascending.
        active: Which threads pass the current instruction's guard; None for all.
    """

    def __init__(self, wave, ids, registers):
        self.wave = wave
        self.ids = ids
        self.registers = registers
        self.active = None
        self._constants = {}

    def __len__(self):
        return len(self.ids)

    @cached_property
    def blocks(self):
        return self.ids // self.wave.kernel.threads

    @cached_property
    def warps(self):
        return self.ids // WARP

    @cached_property
    def lanes(self):
        return self.ids % WARP

    @cached_property
    def in_whole_warps(self):
        """For each thread, whether all of its warp is here."""
        return np.bincount(self.warps)[self.warps] == WARP

    @cached_property
    def are_whole_warps(self):
        return bool(self.in_whole_warps.all())

    def subset(self, chosen):
        index = np.flatnonzero(chosen)
        registers = {name: values[index] for name, values in self.registers.items()}
        return Threads(self.wave, self.ids[index], registers)

    def joined(self, other):
        ids = np.concatenate([self.ids, other.ids])
        order = np.argsort(ids, kind="stable")
        registers = {
            name: np.concatenate([self.bits(name), other.bits(name)])[order]
            for name in self.registers.keys() | other.registers.keys()
        }
        return Threads(self.wave, ids[order], registers)

    def select(self, values):
        """The active threads' elements."""
        return values if self.active is None else values[self.active]

    def bits(self, register):
        values = self.registers.get(register)
        if values is not None:
            return values
        if register in self.wave.kernel.registers:
            return self._constant(_UNWRITTEN, self.wave.kernel.registers[register])
        return self._special(register).astype(np.uint32)

    def read(self, operand, kind):
        """An operand's values as a PTX type. A type of pairs gives two columns."""
        dtype = TYPES[kind]
        if type(operand) is int:
            return self._constant(operand, dtype)
        if type(operand) is Negated:
            return ~self.bits(operand.predicate)
        values = self.bits(operand)
        if values.itemsize != dtype.itemsize:
            values = values.astype(UNSIGNED[dtype.itemsize])
        return values.view(dtype)

    def uniform(self, operand, kind="u32"):
        """An operand that is the same for all active threads."""
        if type(operand) is int:
            return operand
        values = self.select(self.read(operand, kind))
        if (values != values[0]).any():
            raise NotImplementedError(f"{operand} differs between threads")
        return int(values[0])

    def write(self, register, values):
        """Set the active threads' register. Columns are packed, with the first lowest."""
        if register == "_":
            return
        dtype = self.wave.kernel.registers[register]
        if values.ndim == 2:
            size = values.itemsize * values.shape[1]
            values = np.ascontiguousarray(values).view(UNSIGNED[size])[:, 0]
        if values.itemsize == dtype.itemsize:
            values = values.view(dtype)
        elif values.dtype.kind in "iu":
            values = values.astype(dtype)
        else:
            values = values.view(UNSIGNED[values.itemsize]).astype(dtype)
        if self.active is not None:
            values = np.where(self.active, values, self.bits(register))
        self.registers[register] = values

    def write_selected(self, register, values):
        """Like `write`, given only the active threads' values."""
        if self.active is not None:
            spread = np.zeros(len(self), values.dtype)
            spread[self.active] = values
            values = spread
        self.write(register, values)

    def address(self, operand, space):
        """The active threads' addresses in a state space; only global ones need 64 bits."""
        base = self.select(self.read(operand.base, "s64" if space == "global" else "s32"))
        return (base + operand.offset).astype(np.int64, copy=False)

    def _constant(self, bits, dtype):
        values = self._constants.get((bits, dtype))
        if values is None:
            limit = 2 if dtype == np.bool_ else 1 << 8 * dtype.itemsize
            values = np.full(len(self), bits % limit, UNSIGNED[dtype.itemsize]).view(dtype)
            self._constants[bits, dtype] = values
        return values

    def _special(self, register):
        name, _, letter = register.partition(".")
        axis, wave = "xyz".find(letter), self.wave
        match name:
            case "%tid":
                return self.ids % wave.kernel.threads if axis == 0 else np.zeros(len(self))
            case "%ntid":
                return np.full(len(self), wave.kernel.threads if axis == 0 else 1)
            case "%ctaid":
                return wave.block_indices[self.blocks, axis]
            case "%nctaid":
                return np.full(len(self), wave.launch.grid[axis])
            case "%laneid":
                return self.lanes
        raise NotImplementedError(f"the register {register}")
