"""The packed KV cache on Paddle, where paddleformers may not be installed."""

import sys
from typing import Any

from qregistry.cache import attach as generic
from qregistry.loading.models import QuantizationState


def attach(model: Any, trial: QuantizationState | None = None) -> None:
    if "paddleformers" in sys.modules:
        from .paddleformers.cache import LIBRARY

        generic.attach(model, LIBRARY, trial)
    else:
        generic.pass_over(model, trial)
