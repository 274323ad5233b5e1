"""PTX text as a list of instructions."""

import operator
import re
from dataclasses import dataclass, field
from functools import cache, reduce
from typing import NamedTuple

import ml_dtypes
import numpy as np

SHARED_BASE = 1024  # a block's first kilobyte of shared memory is the system's
PARAMETER_SLOT = 128  # bytes between two parameters' addresses; the largest is a tensor map

UNSIGNED = {size: np.dtype(f"u{size}") for size in (1, 2, 4, 8)}
_SCALARS = {
    "pred": np.bool_,
    "f16": np.float16,
    "bf16": ml_dtypes.bfloat16,
    "tf32": np.float32,
    "f32": np.float32,
    "f64": np.float64,
    "e4m3": ml_dtypes.float8_e4m3fn,
    "e5m2": ml_dtypes.float8_e5m2,
    **{f"{kind}{8 * size}": f"u{size}" for kind in "bu" for size in UNSIGNED},
    **{f"s{8 * size}": f"i{size}" for size in UNSIGNED},
}
TYPES = {name: np.dtype(dtype) for name, dtype in _SCALARS.items()}
TYPES |= {f"{name}x2": np.dtype((dtype, 2)) for name, dtype in _SCALARS.items()}

_STATEMENT = re.compile(r"\s*(\{|\}|[\w$]+:(?!:)|[^;]*;)")
_INSTRUCTION = re.compile(r"(?:@(\S+)\s+)?([\w.:]+)\s*(.*)", re.DOTALL)
_OPERAND = re.compile(r"\{[^}]*\}|\[[^\]]*\]|[^,\s][^,]*")
_PARAMETER = re.compile(r"\.param .*?\.[usbf](\d+) .*?(\w+_param_\d+)(?:\[(\d+)\])?")
_BRANCHES = ("bra", "brx")


class Address(NamedTuple):
    """`[base + offset]`, or a tensor map's `[base, {coordinates}]`."""

    base: str | int
    offset: int = 0
    coordinates: tuple = ()


class Negated(NamedTuple):
    predicate: str


@dataclass(slots=True)
class Instruction:
    """`@guard opcode.modifiers.types operands`.

    An operand is a register's name, a constant's bits, an `Address`, a `Negated` predicate or a
    list of operands. A branch has `targets` in place of labels.
    """

    text: str
    opcode: str
    modifiers: tuple
    types: tuple
    guard: str | Negated | None
    operands: list
    targets: list = field(default_factory=list)
    last_uses: list = field(default_factory=list)  # registers that are dead afterwards

    def among(self, choices, default=None):
        """The first modifier that is one of `choices`."""
        return next((word for word in self.modifiers if word in choices), default)


class Kernel:
    """The one entry of a module.

    Attributes:
        parameter_sizes: In bytes.
        registers: The unsigned dtype, or bool, of each register.
        register_limit: Registers to a thread at the start, where the kernel says so.
    """

    def __init__(self, text):
        text = re.sub(r"//.*|^\s*\.(loc|file)\s.*", "", text, flags=re.MULTILINE)
        head, _, body = text[text.index(".entry") :].partition("{")
        parameters = _PARAMETER.findall(head)
        limit = re.search(r"\.maxnreg (\d+)", head)
        self.name = re.match(r"\.entry\s+([\w$]+)", head)[1]
        self.capability = int(re.search(r"\.target sm_(\d+)", text)[1])
        self.threads = int(re.search(r"\.(?:reqntid|maxntid) (\d+)", head)[1])
        self.register_limit = int(limit[1]) if limit else 0
        self.parameter_sizes = [int(bits) // 8 * int(count or 1) for bits, _, count in parameters]
        self.registers = {}
        self.code = []
        self._symbols = {name: i * PARAMETER_SLOT for i, (_, name, _) in enumerate(parameters)}
        self._symbols["global_smem"] = SHARED_BASE
        self._scopes = [_Scope(0)]
        self._mentioned = []  # the registers of each instruction
        self._parse(body)
        self._mark_last_uses()

    def _parse(self, body):
        branches, position, label = [], 0, None
        while self._scopes:
            match = _STATEMENT.match(body, position)
            position, statement, scope = match.end(), match[1].rstrip(";"), self._scopes[-1]
            if statement == "{":
                self._scopes.append(_Scope(position))
            elif statement == "}":
                self._scopes.pop()
            elif statement.endswith(":"):
                label = statement[:-1]
                scope.labels[label] = [len(self.code)]
            elif statement.startswith(".branchtargets"):
                scope.labels[label] = statement.replace(",", " ").split()[1:]
            elif statement.startswith(".reg"):
                self._declare(statement, scope)
            elif statement and not statement.startswith("."):
                self.code.append(self._instruction(statement))
                if self.code[-1].opcode in _BRANCHES:
                    branches.append((self.code[-1], self._scopes.copy()))
        for branch, scopes in branches:
            branch.targets = _resolve(branch.operands.pop(), scopes)

    def _declare(self, statement, scope):
        kind, names = re.match(r"\.reg\s*\.(\w+)\s*(.*)", statement, re.DOTALL).groups()
        dtype = TYPES[kind] if kind == "pred" else UNSIGNED[TYPES[kind].itemsize]
        for stem, count in re.findall(r"([%\w$]+)(?:<(\d+)>)?", names):
            for name in [f"{stem}{i}" for i in range(int(count))] if count else [stem]:
                scope.registers[name] = f"{name}@{scope.number}" if scope.number else name
                self.registers[scope.registers[name]] = dtype

    def _instruction(self, statement):
        guard, name, rest = _INSTRUCTION.match(statement).groups()
        self._mentioned.append([])
        guard = guard and self._operand(guard)
        operands = [self._operand(text) for text in _OPERAND.findall(rest)]
        return Instruction(statement, *_split_name(name), guard, operands)

    def _operand(self, text):
        text = text.strip()
        for scope in reversed(self._scopes):
            if register := scope.registers.get(text):
                self._mentioned[-1].append(register)
                return register
        if text[0].isdigit() and "|" in text:
            return reduce(operator.or_, map(self._operand, text.split("|")))
        if text[0] == "{" or "|" in text:
            return [self._operand(part) for part in re.split("[,|]", text.strip("{}"))]
        if text[0] == "[":
            place, _, coordinates = text[1:-1].partition(",")
            base, _, offset = place.partition("+")
            coordinates = self._operand(coordinates) if coordinates else ()
            return Address(self._operand(base), int(offset.strip() or "0", 0), coordinates)
        if text[0] == "!":
            return Negated(self._operand(text[1:]))
        symbol, _, offset = text.partition("+")
        if symbol in self._symbols:
            return self._symbols[symbol] + int(offset or "0", 0)
        if text[:2] in ("0f", "0F", "0d", "0D"):
            return int(text[2:], 16)
        if re.match(r"-?\d+\.", text):  # only inline PTX has decimal floats
            return int(np.float32(text).view(np.uint32))
        return int(text.rstrip("U"), 0) if text[0] in "-0123456789" else text

    def _mark_last_uses(self):
        """Most registers never leave one run of straight code, and need not be kept after it."""
        starts = {target for instruction in self.code for target in instruction.targets}
        first_run, last_use, run = {}, {}, 0
        for index, instruction in enumerate(self.code):
            run += index in starts
            for register in self._mentioned[index]:
                is_local = first_run.setdefault(register, run) == run
                last_use[register] = instruction if is_local else None
            run += instruction.opcode in _BRANCHES
        for register, instruction in last_use.items():
            if instruction:
                instruction.last_uses.append(register)


@dataclass
class _Scope:
    """What is declared between two braces. A label names a position, or a table of labels."""

    number: int
    registers: dict = field(default_factory=dict)
    labels: dict = field(default_factory=dict)


def _resolve(label, scopes):
    if isinstance(label, int):
        return [label]
    entries = next(scope.labels[label] for scope in reversed(scopes) if label in scope.labels)
    return [target for entry in entries for target in _resolve(entry, scopes)]


@cache
def _split_name(name):
    opcode, *words = name.replace("::cta", "").replace("shared::cluster", "shared").split(".")
    modifiers = tuple(word for word in words if word not in TYPES)
    return opcode, modifiers, tuple(word for word in words if word in TYPES)
