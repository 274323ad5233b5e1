"""`qregistry.load` for paddleformers models.

paddleformers builds the model without weights and qregistry fills it, so the float model is never
in memory and nothing is written to the model's folder.
"""

import inspect
from contextlib import suppress
from typing import Any

import paddle
from paddle import nn
from paddleformers.generation import GenerationConfig
from paddleformers.transformers import AutoConfig, AutoModelForCausalLM, PretrainedConfig

from qregistry.base.arrays import float_name
from qregistry.base.binding import WeaklyBound
from qregistry.base.documents import utf8_folder
from qregistry.base.errors import QuantizationError
from qregistry.checkpoint.folder import FILE_OPTIONS
from qregistry.kernels.matmul.cpu import dense
from qregistry.loading import Loader
from qregistry_paddle.runtime import RUNTIME

from .patches import fleet_optional


def load(loader: Loader, device: object, dtype: object, **options: object) -> nn.Layer:
    checkpoint = loader.plan.checkpoint
    unknown = [key for key in options if key not in FILE_OPTIONS]  # those chose the checkpoint
    if unknown or options.get("trust_remote_code"):
        raise QuantizationError(f"the paddle backend does not take {unknown or 'remote code'}")
    if not loader.empty:
        checkpoint.require_weights()
    assert checkpoint.folder
    folder = str(utf8_folder(checkpoint.folder))
    if loader.ranks > 1:
        loader.backend.rank(loader.ranks)  # this picks the process's GPU
    if device not in (None, "auto"):
        try:
            paddle.set_device(str(device).replace("cuda", "gpu"))
        except ValueError as error:
            raise QuantizationError(f"the device {device} cannot be used: {error}") from error
    on_cpu = paddle.get_device() == "cpu"
    dtype = float_name(dtype) or ("float32" if on_cpu else checkpoint.dtype)
    if on_cpu and dtype != "float32":
        raise QuantizationError("Paddle computes only in float32 on a CPU; leave out the dtype")
    try:
        settings = {k: v for k, v in checkpoint.config.items() if k != "quantization_config"}
        config = type(AutoConfig.from_pretrained(folder)).from_dict(settings)
        config.fuse_rms_norm = config.get("fuse_rms_norm", False) and not on_cpu
        with paddle.LazyGuard():
            model = model_class(config)._from_config(config, dtype=dtype)
    except (ImportError, ValueError, KeyError, TypeError, RuntimeError, AttributeError) as error:
        raise QuantizationError(
            f"{checkpoint.folder}: paddleformers cannot build it: {error}"
        ) from error
    loader.load_into(model)
    for name in loader.shards:
        if name.endswith(".o_proj"):  # its attention reshapes by these counts
            attention: nn.Layer = loader.modules[name.removesuffix(".o_proj")]
            attention.num_heads //= loader.ranks
            attention.num_key_value_heads //= loader.ranks
    with suppress(OSError):
        model.generation_config = GenerationConfig.from_pretrained(folder)
    head = getattr(model, "lm_head", None)
    if on_cpu and head is not None and type(head).__name__ == "LMHead":
        head.forward = WeaklyBound(head_forward, head)
    model.eval()
    return model


def model_class(config: PretrainedConfig) -> Any:
    """Where the usual name builds PaddleFleet's pipeline, which cannot generate, the plain one."""
    with fleet_optional():
        usual = AutoModelForCausalLM._get_model_class_from_config(None, None, config)
    return getattr(inspect.getmodule(usual), f"{usual.__name__}Deprecated", usual)


def head_forward(
    head: nn.Layer, x: paddle.Tensor, *rest: object, **options: object
) -> paddle.Tensor:
    """Paddle would multiply one token by a float head on one thread."""
    if "weight" not in head._parameters:  # it has been quantized since
        return type(head).forward(head, x, *rest, **options)
    weight, bias = head.weight, head.bias
    one_token = x.shape[:-1] == [1, 1] and x.shape[-1] == weight.shape[1]
    plain = x.place.is_cpu_place() and weight.place.is_cpu_place() and x.dtype == weight.dtype
    if not (one_token and plain) or paddle.is_grad_enabled():
        return type(head).forward(head, x, *rest, **options)
    return dense.linear(RUNTIME, x.contiguous(), weight, bias).reshape([1, 1, -1])
