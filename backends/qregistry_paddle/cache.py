from typing import Any


def attach(model: Any) -> None:
    pass
