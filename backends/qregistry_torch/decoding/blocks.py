"""Recognizing a Llama-style decoder by what its code does, whatever its name."""

import importlib
import inspect
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from functools import cache
from typing import Any, NamedTuple

import torch
import transformers
from torch import Tensor, nn
from transformers.models.llama import modeling_llama as llama
from transformers.models.mistral import modeling_mistral as mistral
from transformers.models.qwen3 import modeling_qwen3 as qwen3

from qregistry.arrays import FLOATS
from qregistry.kernels.reference import Product
from qregistry.names import FUSED

from ..fusion import Projections, is_plain
from ..runtime import RUNTIME

FIXED_ROTATIONS = ("default", "linear", "llama3", "yarn")  # others change with the text's length
ATTENTIONS = ("eager", "sdpa", "flex_attention", "flash_attention_2", "flash_attention_3")


class Norm(NamedTuple):
    weight: Tensor
    epsilon: float


class Block(NamedTuple):
    attention_norm: Norm
    qkv: Projections
    head_norms: tuple[Norm, ...]  # of queries and keys, or none
    scaling: float
    out: Projections
    mlp_norm: Norm
    gate_up: Projections
    down: Projections


class Sizes(NamedTuple):
    hidden: int
    inner: int
    heads: int
    key_heads: int
    head: int
    vocabulary: int
    head_norms: bool
    dtype: str


@dataclass
class Decoder:
    """A model's weights as they are now. It is made anew for each text, so it is never stale."""

    sizes: Sizes
    device: torch.device
    kernels: Any  # the module named after the device's type
    code: frozenset[Callable]  # every module's forward pass
    embedding: nn.Embedding
    rotary: nn.Module
    rotate: Callable  # the model's `apply_rotary_pos_emb`
    blocks: list[Block]
    norm: Norm
    head: Projections

    def products(self) -> list[Product]:
        parts = [part for block in self.blocks for part in block if isinstance(part, Projections)]
        return [product for part in (*parts, self.head) for product in part.products]

    def signature(self) -> Hashable:
        """What decides the code that a step runs."""
        return self.sizes, self.device, self.code, self.rotate, frozenset(self.products())

    def tolerances(self) -> tuple[float, float]:
        """The relative error that rounding alone can cause in the first block, and after it."""
        if any(product.problem.quantize_inputs for product in self.products()):
            return 0.05, 0.35  # inputs that differ at all soon round to other codes
        return (1e-4, 1e-3) if self.sizes.dtype == "float32" else (0.02, 0.1)


class _Unfamiliar(Exception):
    pass


def recognize(model: Any, length: int) -> Decoder | None:
    """The model's parts, if a fast step can do all that it would for a text of this length."""
    try:
        _expect(_undisturbed(model) and _generates_plainly(model, length))
        return _decoder(_like(model, "ForCausalLM"))
    except (_Unfamiliar, AttributeError, ModuleNotFoundError):  # the last: no numba or no Triton
        return None


def _expect(condition: Any) -> None:
    if not condition:
        raise _Unfamiliar


def _undisturbed(model: Any) -> bool:
    """No hook, offloading, dropout or autocast would be skipped."""
    hooks = [*nn.modules.module._global_forward_hooks.values()]
    hooks += nn.modules.module._global_forward_pre_hooks.values()
    for module in model.modules():
        if "forward" in vars(module) or (
            module.training and getattr(module, "attention_dropout", 0)
        ):
            return False
        hooks += (*module._forward_hooks.values(), *module._forward_pre_hooks.values())
    idle = "transformers.utils.output_capturing"  # left behind by `output_hidden_states`
    return all(getattr(hook, "__module__", None) == idle for hook in hooks) and not (
        torch._C._is_any_autocast_enabled()
    )


def _generates_plainly(model: Any, length: int) -> bool:
    config, settings = model.config, model.generation_config
    spans = [getattr(config, key, None) for key in ("sliding_window", "attention_chunk_size")]
    return (
        getattr(model.generate, "__func__", None) is transformers.GenerationMixin.generate
        and not getattr(getattr(model, "qregistry", None), "cache", None)
        and settings.cache_implementation in (None, "dynamic", "static", "hybrid")
        and not any(getattr(settings, key, None) for key in ("penalty_alpha", "dola_layers"))
        and config._attn_implementation in ATTENTIONS
        and all(span is None or length < span for span in spans)
    )


def _like(module: Any, role: str) -> Any:
    """The module, if its forward pass uses no attribute or function that Llama's kin do not.

    This finds what a numerical check could miss, such as a clamp, or a scale that starts far into
    the text.
    """
    _expect(_names(type(module).forward) <= _familiar(role))
    return module


@cache
def _names(function: Callable) -> frozenset[str]:
    return frozenset(inspect.unwrap(function).__code__.co_names)


@cache
def _familiar(role: str) -> frozenset[str]:
    kin = {"Llama": llama, "Mistral": mistral, "Qwen3": qwen3}
    classes = [getattr(code, name + role) for name, code in kin.items()]
    return frozenset().union(*(_names(cls.forward) for cls in classes))


def _decoder(model: Any) -> Decoder:
    body = _like(model.model, "Model")
    like, layers = body.norm.weight, body.layers[: model.config.num_hidden_layers]
    device, dtype = RUNTIME.device(like), RUNTIME.dtype(like)
    _expect(len(layers) and dtype in FLOATS and body.rotary_emb.rope_type in FIXED_ROTATIONS)
    _expect(device.type == "cpu" or (device.type == "cuda" and device.capability >= 80))
    kernels = importlib.import_module(f"{__package__}.{device.type}")
    for tensor in model.parameters():
        plain = type(tensor) is nn.Parameter  # not sharded, nor another library's quantized one
        _expect(plain and tensor.is_contiguous())
        _expect((tensor.device, tensor.dtype) == (like.device, like.dtype))

    def norm(module: Any, width: int) -> Norm:
        weight = _like(module, "RMSNorm").weight
        _expect(weight.shape == (width,))
        return Norm(weight, float(module.variance_epsilon))

    def project(
        parent: Any, names: tuple[str, ...], outputs: list[int], inputs: int
    ) -> Projections:
        linears = [getattr(parent, name) for name in names]
        _expect(all(type(each) is nn.Linear or is_plain(each) for each in linears))
        _expect([each.weight.shape for each in linears] == [(n, inputs) for n in outputs])
        _expect(all(each.weight.device == like.device for each in linears))
        return Projections(linears, like, kernels.linear)

    first = layers[0].self_attn
    hidden, inner, head = len(like), layers[0].mlp.up_proj.out_features, first.head_dim
    queries, keys = first.q_proj.out_features, first.k_proj.out_features
    head_norms = ("q_norm", "k_norm") * hasattr(first, "q_norm")
    _expect(head % 8 == 0 and queries % keys == 0 and keys % head == 0)

    def block(layer: Any) -> Block:
        attention, mlp = _like(layer.self_attn, "Attention"), _like(layer.mlp, "MLP")
        _expect(type(mlp.act_fn).__name__ in ("SiLU", "SiLUActivation"))
        return Block(
            norm(layer.input_layernorm, hidden),
            project(attention, FUSED["qkv_proj"], [queries, keys, keys], hidden),
            tuple(norm(getattr(attention, name), head) for name in head_norms),
            float(attention.scaling),
            project(attention, ("o_proj",), [hidden], queries),
            norm(layer.post_attention_layernorm, hidden),
            project(mlp, FUSED["gate_up_proj"], [inner, inner], hidden),
            project(mlp, ("down_proj",), [hidden], inner),
        )

    heads, words = (queries // head, keys // head, head), model.lm_head.out_features
    decoder = Decoder(
        Sizes(hidden, inner, *heads, words, bool(head_norms), dtype),
        like.device,
        kernels,
        frozenset(type(module).forward for module in model.modules()),
        body.embed_tokens,
        body.rotary_emb,
        inspect.getmodule(type(first)).apply_rotary_pos_emb,  # type: ignore[union-attr]
        [block(_like(layer, "DecoderLayer")) for layer in layers],
        norm(body.norm, hidden),
        project(model, ("lm_head",), [words], hidden),
    )
    # The reference product waits for the device, which a graph cannot.
    _expect(device.type == "cpu" or Product not in map(type, decoder.products()))
    return decoder
