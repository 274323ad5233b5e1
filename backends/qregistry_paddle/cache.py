"""The packed KV cache on Paddle, where paddleformers may not be installed."""

import sys
from typing import Any

from qregistry.cache import attach as generic
from qregistry.models import Applied


def attach(model: Any, trial: Applied | None = None) -> None:
    if "paddleformers" in sys.modules:
        from .formers_cache import LIBRARY

        generic.attach(model, LIBRARY, trial)
    else:
        generic.pass_over(model, trial)
