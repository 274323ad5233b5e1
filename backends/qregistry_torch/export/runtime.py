"""A bundle inside a torch model: graphs replace submodules, and the code between them stays."""

import pickle
from collections.abc import Mapping
from functools import partial
from pathlib import Path

import torch
from torch import nn

from qregistry.base.errors import QuantizationError, error_context
from qregistry.components import Bundle
from qregistry.components.artifacts import ACTION_HEAD_FORMAT_VERSION
from qregistry.components.bundle import Arrays, Graph
from qregistry_torch_core.runtime import from_array

from .calls import Flat, flat_call, flat_result


def attach(model: nn.Module, bundle: Bundle) -> nn.Module:
    if bundle.optimized:
        split_action_head(model, bundle.optimized.constants)
    modules = dict(model.named_modules())
    for name, graph in bundle.graphs.items():
        if graph.module not in modules:
            raise QuantizationError(f"the model has no {graph.module} for {bundle.file(name)}")
    for name, graph in bundle.graphs.items():
        modules[graph.module].forward = partial(_forward, bundle, name, modules[graph.module])
    return stateless(model)


def stateless(model: nn.Module) -> nn.Module:
    """A graph has no dropout and no KV cache."""
    for module in model.modules():
        if getattr(getattr(module, "config", None), "use_cache", False):
            module.config.use_cache = False
    return model.eval()


def split_action_head(model: nn.Module, path: Path) -> None:
    """Hand the model its constants. The file is read as data, never as code."""
    with error_context(path):
        try:
            constants = torch.load(path, "cpu", weights_only=True)
        except (pickle.UnpicklingError, RuntimeError, EOFError) as error:
            raise QuantizationError("it must hold only tensors and plain values") from error
        version = constants.get("format_version") if isinstance(constants, Mapping) else None
        if version != ACTION_HEAD_FORMAT_VERSION:
            raise QuantizationError(
                f"its format_version is {version!r:.60}, not {ACTION_HEAD_FORMAT_VERSION}"
            )
        if not hasattr(model, "split_action_head"):
            raise QuantizationError(f"{type(model).__name__} has no method split_action_head")
    model.split_action_head(constants)


def run_whole(model: nn.Module, call: Flat, seed: int = 0) -> Flat:
    """The model's result for a sample. Any noise that it draws is the same each time."""
    like = next(model.parameters(), torch.empty(0))
    with torch.no_grad(), torch.random.fork_rng(), error_context(type(model).__name__):
        torch.manual_seed(seed)
        try:
            return flat_result(call.map(lambda tensor: tensor.to(like.device)).call(model))
        except (TypeError, ValueError, RuntimeError, LookupError) as error:
            given = ", ".join(call.tensors)
            raise QuantizationError(f"it does not run on the sample ({given}): {error}") from error


def run_sample(model: nn.Module, bundle: Bundle, inputs: Arrays) -> Arrays:
    """The whole model on the bundle's graphs, for the sample that export recorded."""
    call = Flat(bundle.metadata.get("call"), {n: from_array(a) for n, a in inputs.items()})
    return run_whole(attach(model, bundle), call).arrays()


def _forward(
    bundle: Bundle, name: str, module: nn.Module, /, *args: object, **kwargs: object
) -> object:
    graph = bundle.graphs[name]
    call = flat_call(module, args, kwargs)
    if call.skeleton != graph.call:
        raise QuantizationError(
            f"{bundle.file(name)} was exported for the arguments {graph.call}, not {call.skeleton}"
        )
    outputs = bundle.run(name, call.arrays())
    like = next(module.parameters(), torch.empty(0))
    tensors = {key: from_array(array).to(like.device) for key, array in outputs.items()}
    return Flat(graph.result, tensors).cast(like.dtype).value()


class Engine:
    """Runs a TensorRT engine on torch's current GPU and stream."""

    def __init__(self, path: Path, graph: Graph) -> None:
        try:
            import tensorrt
        except ImportError as error:
            raise QuantizationError("it needs NVIDIA's Python package tensorrt") from error
        self.outputs = graph.outputs
        self.runtime = tensorrt.Runtime(tensorrt.Logger())
        self.engine = self.runtime.deserialize_cuda_engine(path.read_bytes())
        if self.engine is None:
            raise QuantizationError("this TensorRT or GPU cannot load it; build it again here")
        self.context = self.engine.create_execution_context()

    def __call__(self, inputs: Arrays) -> Arrays:
        tensors = {name: from_array(array).cuda() for name, array in inputs.items()}
        for name, tensor in tensors.items():
            if not self.context.set_input_shape(name, tuple(tensor.shape)):
                raise QuantizationError(f"{name} of {list(tensor.shape)} is outside its profile")
        outputs = {
            name: torch.empty(
                tuple(self.context.get_tensor_shape(name)),
                dtype=getattr(torch, port.dtype),
                device="cuda",
            )
            for name, port in self.outputs.items()
        }
        for name, tensor in (tensors | outputs).items():
            self.context.set_tensor_address(name, tensor.data_ptr())
        if not self.context.execute_async_v3(torch.cuda.current_stream().cuda_stream):
            raise QuantizationError("TensorRT failed to run it")
        return Flat(None, outputs).arrays()
