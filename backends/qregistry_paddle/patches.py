"""What qregistry changes in Paddle, once something is quantized: it checks state dicts.

Paddle loads whichever tensors fit and only warns of the others, which would leave a packed layer
with one scheme's codes under another's scales. It has no hook for a sublayer, hence the wrapper.
"""

from collections.abc import Callable, Mapping
from functools import wraps

import numpy as np
import paddle
from paddle import Tensor, nn

from qregistry.base.errors import QuantizationError
from qregistry.layers.linear import packed_method
from qregistry.layers.operands import check_state, state_mismatch

State = Mapping[str, Tensor]  # or numpy arrays


def _check(model: nn.Layer, state: State) -> None:
    for name, layer in model.named_sublayers(include_self=True):
        method = packed_method(layer)
        if method is None:
            continue
        prefix = f"{name}." if name else ""
        if mismatch := state_mismatch(method.layout, state, prefix):
            raise QuantizationError(f"{mismatch}; quantize the model as the saved one was")
        keys = [prefix + buffer for buffer in method.layout.buffers if prefix + buffer in state]
        check_state(method.layout, {key: _tensor(state[key]) for key in keys}, method.backend)


def _tensor(value: Tensor | np.ndarray) -> Tensor:
    return value if isinstance(value, Tensor) else paddle.to_tensor(value, place="cpu")


def _checking(load: Callable) -> Callable:
    @paddle.base.framework.deprecate_stat_dict  # the old spelling of the keyword
    @wraps(load)
    def checked(model: nn.Layer, state_dict: State, *args: object, **kwargs: object) -> object:
        _check(model, state_dict)
        return load(model, state_dict, *args, **kwargs)

    return checked


def apply() -> None:
    """Models without packed layers load as before."""
    for name in ("set_state_dict", "set_dict", "load_dict"):
        setattr(nn.Layer, name, _checking(getattr(nn.Layer, name)))
