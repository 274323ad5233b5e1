"""Recognizing a Llama-style decoder by what its code does, whatever its name."""

import inspect
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from functools import cache, partial

import torch
import transformers
from torch import nn
from transformers import PreTrainedModel
from transformers.models.llama import modeling_llama as llama
from transformers.models.mistral import modeling_mistral as mistral
from transformers.models.qwen3 import modeling_qwen3 as qwen3

from qregistry.base.arrays import FLOATS
from qregistry.kernels.decoding.decoder import Decoder, DecoderBlock, Norm, Sizes
from qregistry.kernels.decoding.step import kernels_for
from qregistry.kernels.dispatch import KernelFailure
from qregistry.kernels.matmul.reference import MatmulKernel
from qregistry.naming.names import FUSED
from qregistry_torch_core.fusion import Projections, is_plain
from qregistry_torch_core.memory import has_memory
from qregistry_torch_core.runtime import RUNTIME

FIXED_ROTATIONS = ("default", "linear", "llama3", "yarn")  # others change with the text's length
ATTENTIONS = ("eager", "sdpa", "flex_attention", "flash_attention_2", "flash_attention_3")


@dataclass
class TorchDecoder(Decoder):
    """With the parts of the model that torch still runs."""

    device: torch.device
    embedding: nn.Embedding
    rotary: nn.Module
    rotate: Callable  # the model's `apply_rotary_pos_emb`
    code: frozenset[Callable]  # every module's forward pass

    def signature(self) -> Hashable:
        """What decides the code that a step runs."""
        return self.sizes, self.device, self.code, self.rotate, frozenset(self.matmuls())


class NotCovered(Exception):
    """Why the fused step cannot do all that the model's own code would."""


def recognize(model: PreTrainedModel, length: int) -> TorchDecoder:
    """The model's parts, for a text of this length."""
    try:
        _require_llama_like(model)
        _require_plain_generation(model, length)
        _require_undisturbed(model)
        return _decoder(model)
    except AttributeError as error:
        raise NotCovered(f"it is not built like Llama ({error})") from error
    except KernelFailure as error:
        raise NotCovered(str(error)) from error


def layers_of(model: PreTrainedModel) -> list[nn.Module]:
    """The decoder layers that run, in their order."""
    return list(model.model.layers)[: model.config.num_hidden_layers]


def _require(condition: object, otherwise: str) -> None:
    if not condition:
        raise NotCovered(otherwise)


def _require_llama_like(model: PreTrainedModel) -> None:
    _like(_like(model, "ForCausalLM").model, "Model")
    for layer in layers_of(model):
        _like(layer, "DecoderLayer")
        _like(layer.self_attn, "Attention")
        _like(layer.mlp, "MLP")


def _require_undisturbed(model: PreTrainedModel) -> None:
    """No hook, offloading, dropout or autocast would be skipped."""
    hooks = [*nn.modules.module._global_forward_hooks.values()]
    hooks += nn.modules.module._global_forward_pre_hooks.values()
    for module in model.modules():
        _require(
            _has_usual_forward(module, model),
            f"the forward pass of a {type(module).__name__} is replaced, as offloading does",
        )
        drops = module.training and getattr(module, "attention_dropout", 0)
        _require(not drops, "it is in training mode, with dropout")
        hooks += (*module._forward_hooks.values(), *module._forward_pre_hooks.values())
    idle = "transformers.utils.output_capturing"  # left behind by `output_hidden_states`
    _require(all(getattr(hook, "__module__", None) == idle for hook in hooks), "it has hooks")
    _require(not torch._C._is_any_autocast_enabled(), "autocast is on")


def _has_usual_forward(module: nn.Module, model: PreTrainedModel) -> bool:
    """Its class's own, or a kernel from the Hub, which computes the same."""
    if (forward := vars(module).get("forward")) is None:
        return True
    if getattr(forward, "__self__", None) is not module:
        return False
    kernelized = hasattr(module, "_kernel_repo") or getattr(model, "use_kernels", False)
    is_kernel = kernelized and hasattr(module, "kernel_layer_name")
    return is_kernel or forward.__func__ is inspect.getattr_static(type(module), "forward")


def _require_plain_generation(model: PreTrainedModel, length: int) -> None:
    config, settings = model.config, model.generation_config
    usual = getattr(model.generate, "__func__", None) is transformers.GenerationMixin.generate
    _require(usual, "it has a `generate` of its own")
    _require(not getattr(getattr(model, "qregistry", None), "cache", None), "its cache is packed")
    cache, attention = settings.cache_implementation, config._attn_implementation
    _require(cache in (None, "dynamic", "static", "hybrid"), f"its cache is {cache!r}")
    _require(attention in ATTENTIONS, f"its attention is {attention!r}")
    for key in ("penalty_alpha", "dola_layers"):
        _require(not getattr(settings, key, None), f"its generation config sets {key}")
    for key in ("sliding_window", "attention_chunk_size"):
        span = getattr(config, key, None)
        _require(span is None or length < span, f"the text may outgrow its {key} of {span}")


def _like(module: nn.Module, role: str) -> nn.Module:
    """The module, if its forward pass uses no attribute or function that Llama's kin do not.

    This finds what a numerical check could miss, such as a clamp, or a scale that starts far into
    the text.
    """
    familiar = _names(module.__class__.forward) <= _familiar(role)
    _require(familiar, f"{type(module).__name__} does not compute as Llama{role} does")
    return module


@cache
def _names(function: Callable) -> frozenset[str]:
    return frozenset(inspect.unwrap(function).__code__.co_names)


@cache
def _familiar(role: str) -> frozenset[str]:
    kin = {"Llama": llama, "Mistral": mistral, "Qwen3": qwen3}
    classes = [getattr(code, name + role) for name, code in kin.items()]
    return frozenset().union(*(_names(cls.forward) for cls in classes))


def _decoder(model: PreTrainedModel) -> TorchDecoder:
    body = model.model
    like, layers = body.norm.weight, layers_of(model)
    device, dtype = RUNTIME.device(like), RUNTIME.dtype(like)
    rotation = body.rotary_emb.rope_type
    _require(dtype in FLOATS, f"its dtype is {dtype}")
    _require(rotation in FIXED_ROTATIONS, f"its rotary embedding is {rotation!r}")
    # transformers takes the text's length from slot 0, and layers that share a slot both fill it.
    slots = [layer.self_attn.layer_idx for layer in layers]
    distinct = 0 in slots and len(set(slots)) == len(slots)
    _require(distinct, "its layers' `layer_idx` repeat, or leave out 0")
    linear = partial(kernels_for(device).linear, RUNTIME)
    for tensor in model.parameters():
        plain = type(tensor) is nn.Parameter  # not sharded, nor another library's quantized one
        _require(plain and tensor.is_contiguous(), "a parameter is not a plain, dense tensor")
        _require(has_memory(tensor), "a parameter holds no values")
        alike = (tensor.device, tensor.dtype) == (like.device, like.dtype)
        _require(alike, "its parameters differ in device or dtype")

    def norm(module: nn.Module, width: int) -> Norm:
        weight = _like(module, "RMSNorm").weight
        _require(weight.shape == (width,), "a norm is not as wide as in Llama")
        return Norm(weight, float(module.variance_epsilon))

    def project(
        parent: nn.Module, names: tuple[str, ...], outputs: list[int], inputs: int
    ) -> Projections:
        linears = [getattr(parent, name) for name in names]
        for name, layer, width in zip(names, linears, outputs, strict=True):
            plain = type(layer) is nn.Linear or is_plain(layer)
            _require(plain, f"{name} is more than one matmul, as with an adapter")
            _require(layer.weight.shape == (width, inputs), f"{name} has an unusual shape")
            _require(layer.weight.device == like.device, f"{name} is on another device")
        return Projections(linears, like, linear)

    first = layers[0].self_attn
    hidden, inner, head = len(like), layers[0].mlp.up_proj.out_features, first.head_dim
    queries, keys = first.q_proj.out_features, first.k_proj.out_features
    head_norms = ("q_norm", "k_norm") if hasattr(first, "q_norm") else ()
    regular = head % 8 == 0 and queries % keys == 0 and keys % head == 0
    _require(regular, "its heads have unusual sizes")

    def block(layer: nn.Module) -> DecoderBlock:
        attention, mlp = layer.self_attn, layer.mlp
        activation = type(mlp.act_fn).__name__
        _require(activation in ("SiLU", "SiLUActivation"), f"its activation is {activation}")
        alike = hasattr(attention, "q_norm") == bool(head_norms)
        _require(alike, "only some of its layers normalize their heads")
        return DecoderBlock(
            norm(layer.input_layernorm, hidden),
            project(attention, FUSED["qkv_proj"], [queries, keys, keys], hidden),
            tuple(norm(getattr(attention, name), head) for name in head_norms),
            float(attention.scaling),
            project(attention, ("o_proj",), [hidden], queries),
            norm(layer.post_attention_layernorm, hidden),
            project(mlp, FUSED["gate_up_proj"], [inner, inner], hidden),
            project(mlp, ("down_proj",), [hidden], inner),
        )

    words = model.lm_head.out_features
    decoder = TorchDecoder(
        Sizes(hidden, inner, queries // head, keys // head, head, words, bool(head_norms), dtype),
        [block(layer) for layer in layers],
        norm(body.norm, hidden),
        project(model, ("lm_head",), [words], hidden),
        like.device,
        body.embed_tokens,
        body.rotary_emb,
        inspect.getmodule(type(first)).apply_rotary_pos_emb,  # type: ignore[union-attr]
        frozenset(module.forward.__func__ for module in model.modules()),
    )
    # The reference matmul waits for the device, which a graph cannot.
    fast = device.type == "cpu" or MatmulKernel not in map(type, decoder.matmuls())
    _require(fast, "a layer runs on the reference kernel")
    return decoder
