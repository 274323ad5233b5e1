"""Results that do not depend on the modes that a caller has left on."""

from collections.abc import Iterator
from contextlib import contextmanager

import paddle


@contextmanager
def full_precision() -> Iterator[None]:
    """No mixed precision and no gradients."""
    with paddle.amp.auto_cast(enable=False), paddle.no_grad():
        yield
