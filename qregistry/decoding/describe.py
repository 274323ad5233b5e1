"""Describing a library's model to the fused step, by the names that its families share."""

import inspect
import math
from collections.abc import Hashable, Mapping
from dataclasses import dataclass
from operator import attrgetter
from typing import Any, TypeAlias

import numpy as np

from qregistry.base.arrays import FLOATS, Module, Tensor
from qregistry.cache.attach import packer_of
from qregistry.kernels.cache.reference import CacheSpec, kernel_for
from qregistry.kernels.decoding.decoder import (
    Attention,
    CachePacking,
    Decoder,
    DecoderBlock,
    Experts,
    FloatMatmul,
    Matmul,
    Mlp,
    Norm,
    Routing,
    Sizes,
)
from qregistry.kernels.decoding.step import kernels_for
from qregistry.kernels.dispatch import KernelFailure
from qregistry.kernels.matmul.reference import MatmulKernel
from qregistry.layers.linear import packed_method
from qregistry.naming.names import FUSED, canonical

from . import guards
from .embedding import Embedding
from .families import ACTIVATIONS, FIXED_ROTATIONS
from .library import NotCovered, StepLibrary, require
from .rotary import Rotary

Part: TypeAlias = Any  # a library's module, whose attributes only its family declares
SLIDING = "sliding_attention"


@dataclass
class Description:
    """A decoder, and what the framework still runs.

    Attributes:
        slots: Each block's place in the library's own cache.
        original_context: A longer text has other rotary tables, from its first token on.
        signature: What decides the code that a step runs.
    """

    model: Module
    library: StepLibrary
    decoder: Decoder
    embedding: Embedding
    slots: list[int]
    original_context: float
    signature: Hashable


def describe(model: Module, library: StepLibrary, length: int) -> Description:
    """The model as it is now, for a text of this length. Raises `NotCovered`."""
    try:
        return _Describer(model, library, length).describe()
    except AttributeError as error:
        raise NotCovered(f"it is not built as its architecture is ({error})") from error
    except KernelFailure as error:
        raise NotCovered(str(error)) from error


class _Describer:
    def __init__(self, model: Part, library: StepLibrary, length: int) -> None:
        self.family = guards.family_of(model, library)
        self.model = model
        self.library = library
        self.backend = library.projections.backend
        self.length = length
        self.body = self._own(getattr(self._own(model.model), "language_model", model.model))
        self.config = self.body.config
        self.layers = list(self.body.layers)[: self.config.num_hidden_layers]
        self.modules = [module for _, module in self.backend.modules(model)]
        self.packer = packer_of(self.modules)
        self.like = self.body.norm.weight
        self.device = self.backend.device(self.like)

    def describe(self) -> Description:
        model, body, config, library = self.model, self.body, self.config, self.library
        library.require_plain_generation(model)
        guards.require_undisturbed(self.modules, model, body.embed_tokens, config, library)
        for key, usual in self.family.expects.items():
            found = getattr(config, key, usual)
            require((found or None) == usual, f"its config sets {key} to {found!r}")
        # The library takes the text's length from slot 0, and layers in one slot both fill it.
        slots = [layer.self_attn.layer_idx for layer in self.layers]
        distinct = 0 in slots and len(set(slots)) == len(slots)
        require(distinct, "its layers' `layer_idx` repeat, or leave out 0")
        kernels_for(self.device)
        self.sizes = sizes = self._sizes()
        rotate = attrgetter("apply_rotary_pos_emb")(
            inspect.getmodule(guards.forward_of(self.layers[0].self_attn))
        )
        original_context = self._original_context()
        decoder = Decoder(
            sizes,
            [self._block(position, layer) for position, layer in enumerate(self.layers)],
            self._norm(body.norm, sizes.hidden),
            self._matmuls({"lm_head": model.lm_head}, [sizes.vocabulary], sizes.hidden)[0],
            Rotary(body.rotary_emb, rotate, sizes.head, self.like, self.backend),
        )
        kernels = frozenset(decoder.kernels())
        # The reference matmul waits for the device, which a graph cannot.
        is_fast = self.device.type == "cpu" or MatmulKernel not in map(type, kernels)
        require(is_fast, "a layer runs on the reference kernel")
        code = frozenset(getattr(cls, "forward", None) for cls in set(map(type, self.modules)))
        signature = decoder.cache_layout(), self.device, code, rotate, kernels
        parts = decoder, Embedding(body.embed_tokens, library), slots, original_context
        return Description(model, library, *parts, signature)

    def _sizes(self) -> Sizes:
        dtype, head = self.backend.dtype(self.like), self.layers[0].self_attn.head_dim
        require(dtype in FLOATS, f"its dtype is {dtype}")
        first = self.layers[0].self_attn
        queries = self._shape(first.o_proj, "o_proj")[1]
        if hasattr(first, "qkv_proj"):
            keys = (self._shape(first.qkv_proj, "qkv_proj")[0] - queries) // 2
        else:
            keys = self._shape(first.k_proj, "k_proj")[0]
        is_regular = head % 8 == 0 and keys > 0 and queries % keys == 0 and keys % head == 0
        require(is_regular, "its heads have unusual sizes")
        words = self._shape(self.model.lm_head, "lm_head")[0]
        return Sizes(self.like.shape[0], queries // head, keys // head, head, words, dtype)

    def _original_context(self) -> float:
        kinds = self.body.rotary_emb.rope_type
        if kinds == "longrope" and self.family.rereads:
            return self.config.rope_parameters["original_max_position_embeddings"]
        for kind in kinds.values() if isinstance(kinds, dict) else [kinds]:
            require(kind in FIXED_ROTATIONS, f"its rotary embedding is {kind!r}")
        return math.inf

    def _block(self, position: int, layer: Part) -> DecoderBlock:
        names, hidden = self.family.norms, self.sizes.hidden

        def norm_if_named(name: str | None) -> Norm | None:
            return self._norm(getattr(layer, name), hidden) if name else None

        mlp = self._own(self._own(layer).mlp)
        return DecoderBlock(
            self._norm(getattr(layer, names.attention), hidden),
            self._attention(position, self._own(layer.self_attn)),
            norm_if_named(names.after_attention),
            self._norm(getattr(layer, names.mlp), hidden),
            self._experts(mlp) if hasattr(mlp, "experts") else self._mlp(mlp),
            norm_if_named(names.after_mlp),
        )

    def _attention(self, position: int, module: Part) -> Attention:
        sizes, children = self.sizes, self.library.projections.children(module)
        queries, keys = sizes.heads * sizes.head, sizes.key_heads * sizes.head
        is_fused = "qkv_proj" in children
        head_norms = [children[name] for name in ("q_norm", "k_norm") if name in children]
        require(len(head_norms) != 1, "only some of its heads are normalized")
        kinds = getattr(self.config, "layer_types", None)
        kind = kinds[position] if kinds else SLIDING
        require(
            not kinds or kind == kinds[module.layer_idx],
            "a layer was moved to another kind's place",
        )
        return Attention(
            self._projection(children, "qkv_proj", [queries, keys, keys], sizes.hidden),
            is_fused and self.library.qkv_by_key_head and not self.family.plain_qkv,
            tuple(self._norm(norm, sizes.head) for norm in head_norms),
            float(module.scaling),
            kind if isinstance(self.body.rotary_emb.rope_type, dict) else None,
            self._window(module, kind),
            self._packing(module.layer_idx),
            self._projection(children, "o_proj", [sizes.hidden], queries)[0],
        )

    def _window(self, attention: Part, kind: str) -> int:
        """Where the mask, the attention and the cache may disagree, the text must fit in it."""
        span = getattr(self.config, "sliding_window", None)
        window = span if kind == SLIDING else None
        agree = self.family.slides and window == getattr(attention, "sliding_window", span)
        for key in (
            ("attention_chunk_size",) if agree else ("attention_chunk_size", "sliding_window")
        ):
            span = getattr(self.config, key, None)
            require(span is None or self.length < span, f"the text may outgrow its {key} of {span}")
        return window if agree and window else 0

    def _packing(self, slot: int) -> CachePacking | None:
        if not (self.packer and (spec := self.packer.specs.get(slot))):
            return None
        sizes, (codec, other) = self.sizes, spec.codecs
        shapes = {table.shape for table in spec.tables}
        fits = codec == other and shapes == {(sizes.key_heads, 2, sizes.head)}
        require(fits, "its quantized cache is for heads of other sizes")
        case = CacheSpec(spec.codecs, sizes.group, self.device, sizes.dtype)
        require(
            kernel_for(case, self.backend, self.like).attends,
            "its cache runs on the reference kernel",
        )
        keys, values = (self.backend.tensor(table, self.like) for table in spec.tables)
        return CachePacking(codec, (keys, values))

    def _mlp(self, module: Part, layers: dict[str, Module] | None = None, experts: int = 0) -> Mlp:
        children = self.library.projections.children(module)
        function = children.get("act_fn") or getattr(module, "activation_fn", None) or module.act_fn
        name = type(function).__name__
        require(name in ACTIVATIONS, f"its activation is {name}")
        layers = layers or {canonical(leaf): layer for leaf, layer in children.items()}
        require("down_proj" in layers, "an MLP has no down_proj")
        hidden, inner = self.sizes.hidden, self._shape(layers["down_proj"], "down_proj")[1]
        return Mlp(
            self._projection(layers, "gate_up_proj", [inner, inner], hidden, experts),
            ACTIVATIONS[name],
            self._projection(layers, "down_proj", [hidden], inner, experts)[0],
        )

    def _experts(self, module: Part) -> Experts:
        gate = module.gate
        # The libraries keep these settings in the router, or in its parent.
        settings = gate if hasattr(gate, "top_k") else module
        count, least_sum = settings.num_experts, getattr(settings, "norm_min", None)
        if least_sum is None:
            least_sum = 0 if settings.norm_topk_prob else 1
        require(0 < settings.top_k <= count, "it routes a token to more experts than it has")
        has_room = all(capacity >= count for capacity in getattr(gate, "cap", ()))
        require(has_room, "its experts drop tokens beyond their capacity")
        router = self._router(gate, count)
        expert, stacks = self.library.projections.stacks(module.experts)
        is_packed = "down_proj" in stacks and len(stacks) > 1
        require(is_packed, "some of its experts are not quantized, or have biases")
        shared = getattr(module, "shared_experts", None)
        return Experts(
            router,
            Routing(count, settings.top_k, float(least_sum), self.backend.dtype(router.weight)),
            self._correction(module, gate, count),
            self._mlp(expert, stacks, count),
            None if shared is None else self._mlp(self._own(shared)),
        )

    def _router(self, module: Part, count: int) -> FloatMatmul:
        backend, projections = self.backend, self.library.projections
        require(not packed_method(module), "its router is quantized")
        weight = self._dense((module if projections.takes(module) else self._own(module)).weight)
        if self.family.routes_in_float32 or backend.dtype(weight) != self.sizes.dtype:
            weight = backend.tensor(backend.array(weight), self.like, "float32")
        router = FloatMatmul(projections.linear, weight, None, backend.is_transposed(module))
        is_usual = router.shape == (count, self.sizes.hidden) and backend.bias(module) is None
        require(is_usual, "its router has an unusual shape, or a bias")
        return router

    def _correction(self, module: Part, gate: Part, count: int) -> Tensor:
        values = np.zeros(count, np.float32)
        if name := self.family.correction:
            owner = gate if hasattr(gate, name.partition(".")[0]) else module
            values = self.backend.array(self._dense(attrgetter(name)(owner)))
            require(math.prod(values.shape) == count, "its correction bias has an unusual shape")
        return self.backend.tensor(values, self.like, "float32")

    def _projection(
        self,
        layers: Mapping[str, Module],
        name: str,
        outputs: list[int],
        inputs: int,
        experts: int = 0,
    ) -> tuple[Matmul, ...]:
        """The layer of this name, or else those that it stands for."""
        if name in layers:
            return self._matmuls({name: layers[name]}, [sum(outputs)], inputs, experts)
        parts = FUSED.get(name, (name,))
        require(all(part in layers for part in parts), f"it has no {name}")
        return self._matmuls({part: layers[part] for part in parts}, outputs, inputs, experts)

    def _matmuls(
        self, layers: dict[str, Part], outputs: list[int], inputs: int, experts: int = 0
    ) -> tuple[Matmul, ...]:
        for (name, layer), width in zip(layers.items(), outputs, strict=True):
            require(self._shape(layer, name) == (width, inputs), f"{name} has an unusual shape")
            if method := packed_method(layer):
                require(
                    method.layout.experts == experts, f"{name} has an unusual number of experts"
                )
                device = self.backend.device(self.backend.anchor(layer))
                require(device == self.device, f"{name} is on another device")
            else:
                self._parameter(layer.weight)
            if (bias := self.backend.bias(layer)) is not None:
                self._parameter(bias)
        return self.library.projections.matmuls(list(layers.values()), self.like)

    def _shape(self, layer: Part, name: str) -> tuple[int, ...]:
        is_plain = self.library.projections.takes(layer)
        require(is_plain, f"{name} is more than one matmul, as with an adapter")
        if method := packed_method(layer):
            return method.layout.n, method.layout.k
        shape = tuple(layer.weight.shape)
        return shape[::-1] if self.library.projections.is_transposed(layer) else shape

    def _norm(self, module: Part, width: int) -> Norm:
        weight = self._parameter(self._own(module).weight)
        require(tuple(weight.shape) == (width,), "a norm has an unusual width")
        epsilon = module.eps if self.family.norm_offset else module.variance_epsilon
        return Norm(weight, float(epsilon), self.family.norm_offset)

    def _own(self, module: Part) -> Part:
        guards.require_own_code(module, self.model, self.family, self.library)
        return module

    def _dense(self, tensor: Tensor) -> Tensor:
        """Its memory as it is now, which a step knows by address."""
        is_plain = self.library.is_dense(tensor) and tensor.is_contiguous()
        require(is_plain, "a parameter is not a plain, dense tensor")
        require(self.backend.has_memory(tensor), "a parameter holds no values")
        require(self.backend.device(tensor) == self.device, "its parameters differ in device")
        return tensor.detach()

    def _parameter(self, tensor: Tensor) -> Tensor:
        dense = self._dense(tensor)
        require(dense.dtype == self.like.dtype, "its parameters differ in dtype")
        return dense
