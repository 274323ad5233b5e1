"""The last step of loading and of quantizing, once a model's layers have been replaced."""

from qregistry.backend import backend_of
from qregistry.base.arrays import Module
from qregistry.loading.library import language_library, libraries_in
from qregistry.loading.state import QuantizationState
from qregistry.steps import attach_stored


def finish(model: Module, state: QuantizationState) -> None:
    """Give a model its state, and the cache and the step policy that the state asks for."""
    state.attach(model)
    for library in list(libraries_in(model)):
        library.finish(model)
    backend_of(model).finish(model)
    if state.cache:
        language_library(model).attach_cache(model)
    attach_stored(model)
