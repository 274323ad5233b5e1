"""Giving one object a method of its own, without a reference cycle."""

import weakref
from collections.abc import Callable


class WeaklyBound:
    """`partial(function, owner)`, for storing on the owner, which is then still freed at once."""

    def __init__(self, function: Callable, owner: object) -> None:
        self.function = function
        self.owner = weakref.ref(owner)

    def __call__(self, *args: object, **kwargs: object) -> object:
        return self.function(self.owner(), *args, **kwargs)

    def __reduce__(self) -> tuple:
        return WeaklyBound, (self.function, self.owner())  # a copy belongs to the owner's copy
