"""What transformers, vLLM and FastDeploy load, as data.

It settles open options, chooses the default format, and is reported to the user. The tests run
transformers and vLLM against it. FastDeploy's rows follow its source, and have never been run.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Mapping
from dataclasses import dataclass, replace
from typing import NamedTuple

from qregistry.base.arrays import FLOATS
from qregistry.formats.checkpoint_format import Block, Schemes, common_group, commonest, shape_of
from qregistry.formats.compressed_tensors import CompressedTensors, CompressedTensorsFormat
from qregistry.formats.fp8 import is_misaligned
from qregistry.naming.classes import (
    OWN_INITIALIZERS,
    REARRANGED,
    RENAMED,
    SPLITTING_RULES,
    is_among,
)
from qregistry.naming.names import Layer, fused_name
from qregistry.numerics.scheme import NVFP4, Scheme

COMPRESSED = "compressed-tensors"
_LEAST_GROUP = 32  # that engines have kernels for


class Output(NamedTuple):
    """A checkpoint that is to be written.

    Attributes:
        floats: The matrices that stay float.
        architecture: The name of its model class, or "".
        model_types: Those in its config.json: its own, and its parts'.
        quantized_types: The same, without towers that are float throughout.
        embeds_text: It is of a kind that sentence-transformers runs.
        stacked: That class loads experts only as stacks, and they are written one by one.
    """

    format: str
    schemes: Schemes
    floats: list[Layer]
    architecture: str
    model_types: set[str]
    quantized_types: set[str]
    embeds_text: bool
    stacked: bool

    @property
    def dense(self) -> Schemes:
        return {layer: scheme for layer, scheme in self.schemes.items() if not layer.is_expert}

    @property
    def tables(self) -> list[Scheme]:
        return [scheme for layer, scheme in self.schemes.items() if layer.kind == "embedding"]

    @property
    def experts(self) -> Schemes:
        return {layer: scheme for layer, scheme in self.schemes.items() if layer.is_expert}


@dataclass(frozen=True)
class Limit:
    """Something in some formats that a reader does not load.

    Attributes:
        options: Those that would keep an output within it.
        silent: The reader may load wrong weights rather than fail.
        except_for: Beginnings of the names of model classes that are free of it.
    """

    formats: tuple[str, ...]
    reason: str
    is_exceeded: Callable[[Output], bool]
    options: Callable[[Output], Block] = lambda output: {}
    silent: bool = False
    except_for: tuple[str, ...] = ()


class Verdict(NamedTuple):
    """`reason` is why the reader does not load an output, or the condition on which it does."""

    loads: bool
    reason: str | None = None
    silent: bool = False

    def report(self) -> dict[str, object]:
        return {"loads": self.loads, "reason": self.reason}


@dataclass(frozen=True)
class Reader:
    """A program that loads checkpoints.

    Attributes:
        formats: Those that it knows, each with any condition.
        architectures: If it lacks many model classes, some that it is known to have.
    """

    name: str
    formats: Mapping[str, str | None]
    limits: tuple[Limit, ...]
    architectures: tuple[str, ...] = ()

    def exceeded(self, output: Output) -> list[Limit]:
        return [
            limit
            for limit in self.limits
            if output.format in limit.formats
            and not output.architecture.startswith(limit.except_for)
            and limit.is_exceeded(output)
        ]

    def verdict(self, output: Output) -> Verdict:
        if limits := self.exceeded(output):
            return Verdict(False, limits[0].reason, any(limit.silent for limit in limits))
        if output.format not in self.formats:
            return Verdict(False, f"it does not know the format {output.format}")
        if self.architectures and output.architecture not in self.architectures:
            return Verdict(True, "if it can run the float model")
        return Verdict(True, self.formats[output.format])


def _any_layer(test: Callable[[Scheme], object]) -> Callable[[Output], bool]:
    return lambda output: any(map(test, set(output.schemes.values())))


def _any_expert(test: Callable[[Scheme], object]) -> Callable[[Output], bool]:
    return lambda output: any(map(test, set(output.experts.values())))


def _differ(set_of: Callable[[Layer], Hashable | None]) -> Callable[[Output], bool]:
    """Whether layers of one set differ in their scheme, or in having one. None is no set."""

    def is_exceeded(output: Output) -> bool:
        sets = defaultdict(set)
        for layer, scheme in (dict.fromkeys(output.floats) | output.schemes).items():
            sets[set_of(layer)].add(scheme)
        return any(len(schemes) > 1 for key, schemes in sets.items() if key is not None)

    return is_exceeded


def _has_partial_blocks(output: Output) -> bool:
    return any(
        size > span and size % span
        for layer, scheme in output.schemes.items()
        for size, span in zip(shape_of(layer), scheme.weight.group, strict=True)
        if min(scheme.weight.group) > 1
    )


def _is_block_fp8(scheme: Scheme) -> bool:
    return scheme.weight.element == "e4m3" and scheme.weight.group[1] > 0


def _has_experts_to_unpack(output: Output) -> bool:
    """Float experts that transformers stacks as it loads, and would first decode like the rest."""
    is_packed = any(scheme.weight.element != "e4m3" for scheme in output.schemes.values())
    return is_packed and any(".experts.0." in layer.name for layer in output.floats)


def _has_rearranged_layers(output: Output) -> bool:
    return any(is_among(layer, REARRANGED, output.model_types) for layer in output.dense)


def _is_packed(scheme: Scheme) -> bool:
    """Whether compressed-tensors stores it without a tensor that is called `weight`."""
    return CompressedTensorsFormat().weight_format(scheme) == CompressedTensors(packed=True)


def _has_one_decoder(schemes: Iterable[Scheme]) -> bool:
    grids = {(replace(s.weight, scale="float32", fit="amax"), _is_packed(s)) for s in set(schemes)}
    return len(grids) == 1


def _fails_to_initialize(output: Output) -> bool:
    """After loading, an initializer asks for the `weight` of each table, and maybe of the rest."""
    is_own = not OWN_INITIALIZERS.isdisjoint(output.quantized_types)
    return any(map(_is_packed, set(output.dense.values() if is_own else output.tables)))


def _is_renamed(output: Output) -> bool:
    """The block names layers as they are stored, and transformers compares its own names."""
    return not RENAMED.isdisjoint(output.quantized_types)


def _mixes_renamed_layers(output: Output) -> bool:
    return _is_renamed(output) and len(set(output.dense.values())) > 1


def _singles_out_renamed_layers(output: Output) -> bool:
    """Whether names matter, even though the block may ask for decoding while loading.

    Older releases first give each layer the scheme that its name finds, and invent what it lacks.
    """
    has_floats = any(layer.kind in ("linear", "unknown") for layer in output.floats)
    inputs_differ = len({scheme.input for scheme in output.dense.values()}) > 1
    if _is_renamed(output) and (has_floats or inputs_differ):
        return True
    return _mixes_renamed_layers(output) and not dequantizes(output)


def _needs_decoding(output: Output) -> bool:
    """transformers must decode the weights while it loads, and so keep its own linear layers.

    It would else do so on the first forward pass, in a hook that sentence-transformers goes past.
    """
    return output.format == COMPRESSED and (
        output.embeds_text or _fails_to_initialize(output) or _mixes_renamed_layers(output)
    )


def dequantizes(output: Output) -> bool:
    """Whether the block is to ask for that.

    transformers then decodes every dense layer by the block's first scheme, which is the commonest.
    """
    if not (output.dense and _needs_decoding(output)):
        return False
    return _has_one_decoder([commonest(output.schemes.values()), *output.dense.values()])


def fitted_to_transformers(output: Output, dtype: str) -> Schemes:
    """The same weights, with scales widened or repeated where transformers could not load them."""
    schemes = dict(output.schemes)
    if output.format == COMPRESSED and dtype == "float32":
        for layer, scheme in output.experts.items():  # it decodes them to their scales' type
            if _is_packed(scheme) and scheme.weight.scale in FLOATS:
                schemes[layer] = scheme.with_weight(scale=dtype)
    if _needs_decoding(output) and output.dense and not dequantizes(output):
        groups = [s.weight.group_shape(shape_of(layer)) for layer, s in output.dense.items()]
        width = math.gcd(*(columns for _, columns in groups))
        alike = {layer: s.with_weight(group=(1, width)) for layer, s in output.dense.items()}
        is_plain = all(
            not (s.permuted or s.input or s.weight.number.is_float) for s in alike.values()
        )
        if is_plain and width % _LEAST_GROUP == 0 and _has_one_decoder(alike.values()):
            schemes |= alike
    return schemes


def _symmetric(output: Output) -> Block:
    return {"symmetric": True}


def _one_group_size(output: Output) -> Block:
    return common_group(output.experts)


_FOR_TORCH = (COMPRESSED, "modelopt", "fp8", "mxfp4", "gptq", "awq")
_FOR_FASTDEPLOY = ("fastdeploy", "fp8", "modelopt")
_FASTDEPLOY_MODELS = ("Ernie4_5", "Qwen2For", "Qwen3For", "Qwen3Moe", "DeepseekV3", "Glm4Moe")
_SPLITS_EXPERTS = ("Llama4",)  # transformers gives each of its experts linear layers
_ONLY_STACKS = "it loads this model's experts only as float stacks"
_FUSED = Limit(
    (*_FOR_TORCH, "fastdeploy"),
    "it needs one scheme for q, k and v, and one for gate and up",
    _differ(lambda layer: fused_name(layer.name)),
)
_ONE_LAYERS_EXPERTS = Limit(
    (*_FOR_TORCH, "fastdeploy"),
    "it needs one scheme for a layer's experts",
    _differ(lambda layer: layer.name.partition("experts.")[0] if layer.is_expert else None),
    _one_group_size,
)

TRANSFORMERS = Reader(
    "transformers",
    {
        COMPRESSED: None,
        "fp8": None,
        "mxfp4": None,
        "gptq": "with GPTQModel installed",
        "awq": "with GPTQModel installed",
    },
    (
        Limit(
            ("qregistry", "modelopt"),
            "it knows this format only after `import qregistry_torch`",
            lambda output: True,
            silent=True,
        ),
        Limit(
            (COMPRESSED, "fp8", "gptq", "awq"),
            "it splits or reorders some of this model's layers, and can do so only in float",
            _has_rearranged_layers,
            silent=True,
        ),
        Limit(
            (COMPRESSED, "fp8"),
            "it has a rule to split some of this model's layers, which works only in float",
            lambda output: not SPLITTING_RULES.isdisjoint(output.model_types),
            silent=True,
        ),
        Limit(
            (COMPRESSED,),
            "it renames this model's layers, and so needs one scheme for all but the experts",
            _singles_out_renamed_layers,
            silent=True,
        ),
        Limit(
            (COMPRESSED,),
            "it loads this model's layers packed only if all but the experts have one scheme",
            lambda output: _fails_to_initialize(output) and not dequantizes(output),
            silent=True,
        ),
        Limit(
            ("fp8",),
            _ONLY_STACKS,
            lambda output: output.stacked and bool(output.experts),
            silent=True,
        ),
        Limit(
            (COMPRESSED,),
            _ONLY_STACKS,
            lambda output: output.stacked and bool(output.experts),
            silent=True,
            except_for=_SPLITS_EXPERTS,
        ),
        Limit(
            (COMPRESSED, "fp8"),
            "it parts text and image experts only in float",
            lambda output: bool(output.experts) and output.architecture.startswith("Ernie4_5_VL"),
            silent=True,
        ),
        Limit(
            ("gptq", "awq"),
            "it has no experts in this format",
            lambda output: bool(output.experts),
            silent=True,
        ),
        Limit(
            (COMPRESSED,),
            "it loads no experts with zero points",
            _any_expert(lambda scheme: scheme.weight.zero_point),
            _symmetric,
            except_for=_SPLITS_EXPERTS,
        ),
        Limit(
            (COMPRESSED,),
            "it loads no int8 experts with quantized inputs",
            _any_expert(lambda scheme: scheme.weight.element == "int8" and scheme.input),
            except_for=_SPLITS_EXPERTS,
        ),
        Limit(
            (COMPRESSED,),
            "it loads no experts in NVFP4, in FP8 blocks or in activation order",
            _any_expert(lambda s: s.weight.second_scale or s.permuted or _is_block_fp8(s)),
            silent=True,
            except_for=_SPLITS_EXPERTS,
        ),
        Limit(
            (COMPRESSED,),
            "it needs one scheme for all experts",
            _differ(lambda layer: layer.is_expert or None),
            _one_group_size,
            silent=True,
            except_for=_SPLITS_EXPERTS,
        ),
        Limit(
            (COMPRESSED,),
            "it takes float experts for packed ones",
            _has_experts_to_unpack,
            silent=True,
        ),
        Limit(
            (COMPRESSED,),
            "it takes this model's float experts for quantized ones",
            lambda output: output.architecture.startswith(_SPLITS_EXPERTS) and not output.experts,
            silent=True,
        ),
        Limit(("fp8",), "it has partial blocks only on a GPU with FP8", _has_partial_blocks),
    ),
)

VLLM = Reader(
    "vLLM",
    dict.fromkeys(_FOR_TORCH),
    (
        Limit(
            ("qregistry", "fastdeploy"),
            "it knows this format only with qregistry installed, by --quantization qregistry",
            lambda output: True,
        ),
        _FUSED,
        _ONE_LAYERS_EXPERTS,
        Limit(
            _FOR_TORCH,
            "it does not find this model's experts, even in float",
            lambda output: output.architecture.startswith("Dbrx"),
        ),
        Limit(
            (COMPRESSED,),
            "it takes this model's token table only in float",
            lambda output: bool(output.tables),
            except_for=("Qwen2For", "Qwen3For", "Qwen3MoeFor", "Gemma3For", "Ernie4_5_MoeFor"),
        ),
        Limit(
            (COMPRESSED,),
            "it takes token tables only in 2, 4 or 8 bits, without zero points",
            lambda output: any(
                s.weight.zero_point or 32 % s.weight.number.bits for s in output.tables
            ),
        ),
        Limit(
            ("gptq",),
            "it takes GPTQ only without zero points",
            _any_layer(lambda scheme: scheme.weight.zero_point),
            _symmetric,
        ),
        Limit(
            ("gptq",),
            "it takes GPTQ only in 4 or 8 bits, without activation order",
            _any_layer(lambda scheme: scheme.permuted or scheme.weight.number.bits < 4),
        ),
        Limit(
            (COMPRESSED, "fp8"),
            "it fuses q, k and v, or gate and up, only where their blocks are whole",
            lambda output: any(is_misaligned(*pair) for pair in output.schemes.items()),
        ),
    ),
    tuple(
        f"{name}ForCausalLM"
        for name in ("Llama", "Mistral", "Qwen2", "Qwen3", "Qwen3Moe", "GptOss", "GraniteMoe")
    ),
)

FASTDEPLOY = Reader(
    "FastDeploy",
    {"fastdeploy": "with --load-choices default", "fp8": None, "modelopt": None},
    (
        Limit(
            _FOR_FASTDEPLOY,
            "it has no such model",
            lambda output: not output.architecture.startswith(_FASTDEPLOY_MODELS),
        ),
        _FUSED,
        _ONE_LAYERS_EXPERTS,
        Limit(
            ("fp8",),
            "it takes this format only in blocks of 128 x 128",
            _any_layer(lambda scheme: scheme.weight.group != (128, 128)),
        ),
        Limit(
            ("modelopt",),
            "it takes this format only as calibrated NVFP4",
            _any_layer(lambda s: s.weight != NVFP4 or not (s.input and s.input.static)),
        ),
    ),
)

READERS = (TRANSFORMERS, VLLM, FASTDEPLOY)
RELEASES = "transformers 5.27 and vLLM 0.33"  # that the tables describe


def verdicts(output: Output) -> dict[str, Verdict]:
    """None are given for a diffusers model or a network of the user's own."""
    if not (output.architecture or output.model_types):
        return {}
    return {reader.name: reader.verdict(output) for reader in READERS}


def wanted_options(output: Output) -> Block:
    """The options with which more readers would load it."""
    wanted: Block = {}
    for reader in READERS:
        remedies = [limit.options(output) for limit in reader.exceeded(output)]
        if output.format in reader.formats and all(remedies):
            wanted |= {key: value for options in remedies for key, value in options.items()}
    return wanted
