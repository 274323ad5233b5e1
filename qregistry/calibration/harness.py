"""Calling and watching a model of either framework."""

import inspect
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any, TypeGuard

import numpy as np

from qregistry.backend import Slot, backend_of
from qregistry.base.arrays import Array, Tensor, cast, to_numpy
from qregistry.base.errors import QuantizationError

Wrapper = Callable[..., Any]  # takes the forward pass, then its arguments
Tap = tuple[str, Wrapper]  # after a module's name


class Harness:
    """A model, its modules by name."""

    def __init__(self, model: Any) -> None:
        self.model = model
        self.backend = backend_of(model)
        self.modules = dict(self.backend.modules(model))
        self.parameters = inspect.signature(model.forward).parameters
        self.anchor = self.backend.empty(next(iter(self.backend.state(model).values())), (1,))

    def setting(self, name: str) -> Any:
        """An entry of a language model's config, or None."""
        config = getattr(self.model, "config", None)
        return getattr(getattr(config, "text_config", None) or config, name, None)

    def accepted(self, **keywords: Any) -> dict[str, Any]:
        """Those of the keywords that the model's forward pass names."""
        return {key: value for key, value in keywords.items() if key in self.parameters}

    def is_function(self, batch: object) -> TypeGuard[Callable]:
        """paddleformers makes tensors callable."""
        return callable(batch) and not self.backend.is_tensor(batch)

    def call(self, batch: object, **defaults: Any) -> Any:
        """Run a batch: one input, a tuple or a dict of arguments, or a function of the model."""
        if self.is_function(batch):
            return batch(self.model)
        batch = self.map(lambda t: self.backend.move(t, self.anchor), batch)
        args = batch if type(batch) is tuple else (batch,)
        if isinstance(batch, Mapping):
            args = ()
        taken = list(self.parameters)[: len(args)]
        keywords = {k: v for k, v in self.accepted(**defaults).items() if k not in taken}
        try:
            return self.model(*args, **keywords | (batch if isinstance(batch, dict) else {}))
        except Exception as error:
            name = type(self.model).__name__
            raise QuantizationError(f"{name} does not run on this batch: {error}") from error

    def logits(self, ids: np.ndarray, **keywords: Any) -> tuple[Array, Any]:
        """A language model's float32 logits for token ids [B, T], and its cache."""
        output = self.call({"input_ids": self.tensor(ids), **keywords}, return_dict=True)
        if getattr(output, "logits", None) is None or len(output.logits.shape) != 3:
            raise QuantizationError(f"a {type(self.model).__name__} does not predict tokens")
        cache = next((v for v in output.values() if hasattr(v, "get_seq_length")), None)
        return self.array(output.logits), cache

    def tensor(self, array: np.ndarray) -> Tensor:
        return self.backend.tensor(array, self.anchor)

    def array(self, tensor: Tensor) -> Array:
        return cast(self.backend.array(tensor), "float32")

    def map(self, change: Callable[[Tensor], Any], tree: Any) -> Any:
        """The same tuples, lists and dicts, with each tensor changed."""
        if self.backend.is_tensor(tree):
            return change(tree)
        if type(tree) in (tuple, list):
            return type(tree)(self.map(change, branch) for branch in tree)
        if type(tree) is dict:
            return {key: self.map(change, branch) for key, branch in tree.items()}
        return tree

    def values(self, tree: Any) -> np.ndarray:
        """A flat copy of all the numbers in an output."""
        found = [np.empty(0, np.float32)]
        tree = dict(tree) if isinstance(tree, Mapping) else tree
        self.map(lambda tensor: found.append(to_numpy(self.array(tensor)).reshape(-1)), tree)
        return np.concatenate(found)

    @contextmanager
    def wrapped(self, wrappers: list[Tap]) -> Iterator[None]:
        """While this lasts, the named modules' forward passes go through the wrappers."""
        with ExitStack() as undo:
            for name, wrapper in wrappers:
                undo.enter_context(intercepted(self.modules[name], "forward", wrapper))
            yield

    def taps(self, slot: Slot, listen: Callable[[int, Tensor], None]) -> list[Tap]:
        """Wrappers that pass each input of a float layer to `listen`, after its expert's number."""

        def single(expert: int, forward: Callable, *args: Any, **kwargs: Any) -> Any:
            listen(expert, (*args, *kwargs.values())[0])
            return forward(*args, **kwargs)

        layers = slot.layers()
        if layers[0].name in self.modules:
            return [(layer.name, partial(single, e)) for e, layer in enumerate(layers)]
        parent, _, leaf = slot.name.rpartition(".")
        parent = parent if parent in self.modules else ""

        def stacked(forward: Callable, *args: Any, **kwargs: Any) -> Any:
            module = self.modules[parent]
            for expert, x in self.backend.expert_inputs(module, leaf, *args, **kwargs):
                listen(expert, x)
            return forward(*args, **kwargs)

        return [(parent, stacked)]


@contextmanager
def intercepted(owner: object, method: str, wrapper: Wrapper) -> Iterator[None]:
    """Send one object's calls of a method through a wrapper."""
    own = vars(owner)
    before = own.get(method)
    own[method] = partial(wrapper, getattr(owner, method))
    try:
        yield
    finally:
        del own[method]
        if before is not None:
            own[method] = before


def alike(found: np.ndarray, expected: np.ndarray, tolerance: float) -> bool:
    """Whether two results of `Harness.values` agree. Empty ones prove nothing."""
    if found.shape != expected.shape or not expected.size:
        return False
    same = found == expected  # infinite masks are passed from block to block
    with np.errstate(invalid="ignore"):
        distance = np.abs(np.where(same, 0, found - expected)).mean()
    return bool(distance <= tolerance * np.median(np.abs(expected)))
