"""What qregistry needs from a library that builds, runs and saves models, and finding the one."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import dataclass, field
from os import PathLike
from typing import TYPE_CHECKING, Any

import numpy as np

from qregistry.backend import Backend, backend_of
from qregistry.base.arrays import Module, Tensor
from qregistry.base.errors import QuantizationError, require, warn
from qregistry.base.registry import Registry
from qregistry.checkpoint import Checkpoint
from qregistry.config.flags import Flag

from .generation import GREEDY, Emit, PrefixCache, Sampling
from .plan import Plan
from .state import QuantizationState

if TYPE_CHECKING:
    from .loader import Loader

Saver = Callable[[str | PathLike, str | None, bool, int], None]  # takes the arguments of `save`


@dataclass
class OnDisk:
    """A live model as its library's checkpoints hold it.

    Attributes:
        names: Each quantized layer's. A stack's have no expert number, and gate and up are two.
        is_loaded: Whether the model has a place for the tensor that is stored under a name.
        tied: The layers that are left out because they share another's weight.
        stacked: Whether a layer's experts lie in one tensor.
        keeps_transposed: Whether a float weight that the model holds as [K, N] is stored so.
        from_paddle: Whether Paddle's fused layers and names are still to be turned into torch's.
    """

    floats: dict[str, Tensor]
    names: dict[str, list[str]]
    is_loaded: Callable[[str], bool]
    tied: list[str] = field(default_factory=list)
    stacked: bool = False
    keeps_transposed: bool = False
    from_paddle: bool = False


class ModelLibrary:
    """Registered under its import name, in the entry-point group qregistry.libraries.

    This class itself serves the models that belong to no library.

    Attributes:
        backend: The name of the backend that its models run on.
        model_class: The base of the models that it saves and loads.
        has_language_models: Whether `generate`, `attach_cache` and `row_order` are its to answer.
    """

    name: str
    backend: str
    model_class: type | tuple[()] = ()
    has_language_models = False
    has_fused_step = False

    # Checkpoints

    def load(self, loader: "Loader", device: object, dtype: object, **options: Any) -> Module:
        """Build the checkpoint's model and fill it through the loader."""
        raise QuantizationError(
            f"the {loader.backend.name} backend builds no models; use load_weights"
        )

    def missing_tensors(self, plan: Plan) -> list[str] | None:
        """What the checkpoint's model class needs and its files lack; None if it is unknown."""
        return None

    # Live models, or any that have some of the library's layers

    def finish(self, model: Module) -> None:
        """Called once a model's layers have been replaced."""

    def without_adapters(self, model: Module) -> AbstractContextManager[Module]:
        """For a while, take the library's adapters out of a model. Gives the base model."""
        return nullcontext(model)

    def merge_adapters(self, model: Module) -> Module | None:
        """The model with the library's adapters in its weights; None if the library has none."""
        return None

    def row_order(self, model: Module, name: str) -> np.ndarray | None:
        """How a fused layer's rows are arranged, if not as its parts one after the other."""
        return None

    def attach_cache(self, model: Module, trial: QuantizationState | None = None) -> None:
        """Make the model store keys and values as its state says, or only check a trial."""
        if not trial:
            warn(
                f"{type(model).__name__} holds no transformers or paddleformers model, so any KV "
                "cache that it has stays float; kv_cache=None leaves the cache out"
            )

    def generate(
        self,
        model: Module,
        prompt: list[int],
        max_new_tokens: int,
        emit: Emit,
        sampling: Sampling = GREEDY,
        prefix: PrefixCache | None = None,
    ) -> None:
        """Call `emit` with each new token. A `prefix` lends its cache, and gets the new one."""
        raise QuantizationError(f"a {type(model).__name__} does not generate text")

    def check_step(self, model: Module) -> None:
        """Raise unless the fused decoding step gives what the model's own forward pass does."""
        raise QuantizationError(f"a {type(model).__name__} has no fused decoding step")

    # Saving

    def settings(self, model: Module) -> dict[str, Any]:
        """The config.json of one of its models."""
        return {}

    def on_disk(
        self, model: Module, floats: dict[str, Tensor], layers: Mapping[str, Module]
    ) -> OnDisk:
        """How one of its models is stored, given its float tensors and its quantized layers."""
        live = {*floats, *(f"{name}.weight" for name in layers)}
        firsts = {id(tensor): name for name, tensor in reversed(floats.items())}  # of tied ones
        untied = {name: tensor for name, tensor in floats.items() if firsts[id(tensor)] == name}
        return OnDisk(untied, {name: [name] for name in layers}, live.__contains__)

    def saver(self, model: Module) -> Saver | None:
        """What `qregistry.save` calls for a wrapper that has files of its own."""
        return None

    def adapter_saver(self, model: Module) -> Callable[..., None] | None:
        """What writes a model's adapters into a folder, if the library can load them from there."""
        return None

    def is_adapter(self, module: Module) -> bool:
        return False


class PipelineLibrary(ModelLibrary, ABC):
    """A library whose pipelines run several models, of which the denoisers are quantized."""

    @abstractmethod
    def is_pipeline(self, model: object) -> bool: ...

    @abstractmethod
    def denoisers(self, pipeline: object) -> dict[str, Module]:
        """By name. It is an error if there is none."""

    @abstractmethod
    def follow_steps(self, pipeline: object) -> None:
        """From now on, each call of the pipeline drives its denoisers' step policies."""

    @abstractmethod
    def calibration(self, pipeline: object, calls: object) -> object:
        """The calibration that gives a denoiser the inputs of these calls of its pipeline."""

    @abstractmethod
    def load_folder(
        self,
        path: str | PathLike,
        flag: Flag | None,
        device: object,
        dtype: object,
        activations: str,
        **options: Any,
    ) -> Module:
        """A pipeline or one model, in place of `load`: each part needs a loader of its own."""

    @abstractmethod
    def save_pipeline(
        self,
        pipeline: object,
        folder: str | PathLike,
        format: str | None,
        overwrite: bool,
        shard_bytes: int,
    ) -> None:
        """As `qregistry.save`."""


LIBRARIES: Registry[ModelLibrary] = Registry("model library", "qregistry.libraries", ModelLibrary)
NO_LIBRARY = ModelLibrary()

_EXTRAS = {"transformers": "torch"}  # the others have an extra of their own name


def signer_of(checkpoint: Checkpoint) -> ModelLibrary | None:
    """The library that signed a checkpoint's config with `_NAME_version`, if one did."""
    if checkpoint.is_pipeline:
        return _installed("diffusers")
    names = (name for name in LIBRARIES.names() if f"_{name}_version" in checkpoint.config)
    return next(map(_installed, names), None)


def usual_library(backend: Backend) -> ModelLibrary:
    """The library that builds a backend's models, unless another signed the checkpoint."""
    return _installed(backend.library) if backend.library else NO_LIBRARY


def library_of(model: object) -> ModelLibrary:
    """The library that saves and loads a model of this class."""
    owners = (each for each in _authors(type(model)) if isinstance(model, each.model_class))
    return next(owners, NO_LIBRARY)


def saver_of(model: Module) -> Saver | None:
    return next(filter(None, (each.saver(model) for each in _authors(type(model)))), None)


def pipeline_library(model: object) -> PipelineLibrary | None:
    """A pipeline's library; None for anything else."""
    for library in _authors(type(model)):
        if isinstance(library, PipelineLibrary) and library.is_pipeline(model):
            return library
    return None


def language_library(model: Module) -> ModelLibrary:
    """The library of the language model that a model is, wraps or is a part of."""
    return next((each for each in libraries_in(model) if each.has_language_models), NO_LIBRARY)


def libraries_in(model: Module) -> Iterator[ModelLibrary]:
    """Those whose classes occur anywhere in a model, from the outside in."""
    classes, libraries = set(), set()
    for _, module in backend_of(model).modules(model):
        if type(module) not in classes:
            classes.add(type(module))
            for library in _authors(type(module)):
                if library not in libraries:
                    libraries.add(library)
                    yield library


@contextmanager
def without_adapters(model: Module) -> Iterator[Module]:
    """For a while, take out all of a model's adapters. Gives the base model."""
    with ExitStack() as stack:
        for library in list(libraries_in(model)):
            model = stack.enter_context(library.without_adapters(model))
        yield model


def _installed(name: str) -> ModelLibrary:
    require(name, _EXTRAS.get(name, name))
    return LIBRARIES.get(name)


def _authors(cls: type) -> Iterator[ModelLibrary]:
    """The libraries that define a class or its bases, and so have been imported already."""
    packages = (base.__module__.partition(".")[0] for base in cls.__mro__)
    return (LIBRARIES.get(package) for package in packages if package in LIBRARIES)
