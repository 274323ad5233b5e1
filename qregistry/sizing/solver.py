"""Spending the bytes where they remove the most error."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass

import numpy as np

from qregistry.base.errors import QuantizationError
from qregistry.config.blocks import Block

from .menu import AS_FLOAT, CANDIDATES, Choices, Menu


@dataclass(frozen=True)
class Allocation:
    """A choice for each of a menu's units, and the exact bytes of the files that hold them."""

    menu: Menu
    choices: Choices
    file_bytes: int

    def rules(self) -> Block:
        return self.menu.rules(self.choices)

    def report(self) -> dict[str, object]:
        menu = self.menu
        layers = []
        for unit, choice, sizes in zip(menu.units, self.choices, menu.sizes, strict=True):
            layer = {"name": unit.name, "weights": unit.weights, "bytes": int(sizes[choice])}
            layers.append(layer | ({} if choice == AS_FLOAT else CANDIDATES[choice]._asdict()))
        return {
            "target_bytes": menu.limit,
            "file_bytes": self.file_bytes,
            "bits_per_parameter": 8 * self.file_bytes / menu.parameters,
            "layers": layers,
            "rules": self.rules(),
        }


def allocate(menu: Menu, errors: Mapping[str, np.ndarray]) -> Allocation:
    """`errors` has each candidate's cost for the units that the data reached, by their names."""
    table = _with_unreached(menu, errors)
    with suppress(QuantizationError):
        return _fit(menu, next(menu.families()), table)
    fitting = [*_each_that_fits(menu, table)]
    return min(fitting, key=lambda each: table[np.arange(len(table)), each.choices].sum())


def _with_unreached(menu: Menu, errors: Mapping[str, np.ndarray]) -> np.ndarray:
    """[units, choices]. A unit that no data reached counts as a typical one of its size."""
    each_weight = [errors[unit.name] / unit.weights for unit in menu.units if unit.name in errors]
    if not each_weight:
        raise QuantizationError("the calibration data reaches none of the model's layers")
    typical = np.median(each_weight, axis=0)
    return np.array([[*errors.get(u.name, typical * u.weights), 0.0] for u in menu.units])


def _each_that_fits(menu: Menu, errors: np.ndarray) -> Iterator[Allocation]:
    for sizes in menu.families():
        with suppress(QuantizationError):
            yield _fit(menu, sizes, errors)


def _fit(menu: Menu, sizes: np.ndarray, errors: np.ndarray) -> Allocation:
    """The files' headers depend on the choices, so the budget shrinks until all of it fits."""
    rows = np.arange(len(sizes))
    smallest = sizes.argmin(1).tolist()
    budget = sizes[rows, smallest].sum() + menu.limit - menu.file_bytes(smallest)
    while True:
        choices = knapsack(sizes, errors, budget)
        found = menu.file_bytes(choices)
        if found <= menu.limit:
            return Allocation(menu, choices, found)
        if choices == smallest:
            raise QuantizationError("it does not fit")
        budget = sizes[rows, choices].sum() - (found - menu.limit)


def knapsack(sizes: np.ndarray, errors: np.ndarray, budget: float) -> Sequence[int]:
    """A column for each row. From the smallest, it takes the step that gains most for its bytes."""
    rows = np.arange(len(sizes))
    choices = sizes.argmin(1)
    if sizes[rows, choices].sum() > budget:
        return choices.tolist()
    while True:
        now = sizes[rows, choices]
        extra = sizes - now[:, None]
        gains = errors[rows, choices][:, None] - errors
        rates = np.where(extra <= budget - now.sum(), gains / extra.clip(1), 0)
        row, column = np.unravel_index(rates.argmax(), rates.shape)
        if rates[row, column] <= 0:
            return choices.tolist()
        choices[row] = column
