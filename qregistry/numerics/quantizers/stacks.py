"""Several experts at once. On a GPU a batch takes the launches of one expert."""

from collections.abc import Sequence

from qregistry.base.arrays import Array, cast, namespace
from qregistry.numerics.scheme import Scheme, Shape
from qregistry.numerics.weight import QuantizedWeight

from .grid import extremes, fit_range, to_groups
from .loops import PLAIN_LOOPS, Loops
from .weights import (
    GPU_BAND,
    choose_fit,
    encode,
    prepare,
    quantize_weight,
    settle,
    weight_second_scale,
)


def expert_batches(count: int, shape: Shape, on_cpu: bool) -> list[range]:
    """The batches in which to quantize `count` experts of this shape. A CPU gains nothing."""
    n, k = shape
    step = 1 if on_cpu else max(1, GPU_BAND // (n * k))
    return [range(start, min(start + step, count)) for start in range(0, count, step)]


def quantize_stack(
    weights: Sequence[Array],
    scheme: Scheme,
    loops: Loops = PLAIN_LOOPS,
    energies: Array | None = None,
) -> list[QuantizedWeight]:
    """What `quantize_weight` gives for each of one batch of weights, with its row of `energies`."""
    xp, count, shape = namespace(weights[0]), len(weights), weights[0].shape
    height, width = scheme.weight.group_shape(shape)
    alike = all((weight.shape, weight.dtype) == (shape, weights[0].dtype) for weight in weights)
    if count == 1 or not alike or shape[0] % height or scheme.weight.number.has_code_map:
        return [
            quantize_weight(weight, scheme, None if energies is None else energies[expert], loops)
            for expert, weight in enumerate(weights)
        ]

    # No group reaches from one expert into the next, so they can be rounded as one tall weight.
    scheme = settle(scheme, weights[0])
    tall = prepare(xp.concat(weights), scheme)
    grid = scheme.with_weight(group=(height, width)).weight
    groups, second, second_rows = to_groups(tall, grid), None, None
    if grid.second_scale:
        own = weight_second_scale(xp.max(abs(tall).reshape(count, -1), axis=1), scheme)[:, None]
        second_rows = xp.tile(own, (1, shape[0]))
        second = second_rows[:, ::height].reshape(-1, 1)
    if scheme.weight.group[0] == -1:
        fit = fit_range(*extremes(groups), grid, second)
    else:
        importance = None
        if energies is not None and height == 1:
            importance = to_groups(xp.tile(energies, (1, shape[0])).reshape(tall.shape), grid)
        fit = choose_fit(groups, scheme, second, importance, loops)
    arrays = {
        "codes": encode(groups, fit, grid, scheme.algorithm, tall.shape).reshape(count, *shape),
        "scales": fit.scale.reshape(count, -1, fit.scale.shape[1]),
    }
    if fit.zero is not None:
        arrays["zeros"] = cast(fit.zero, "int8").reshape(arrays["scales"].shape)
    if second_rows is not None:
        arrays["second_scale"] = second_rows
    return [
        QuantizedWeight(scheme, **{name: array[expert] for name, array in arrays.items()})
        for expert in range(count)
    ]
