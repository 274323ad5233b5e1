"""Recipes, and finding one by name, number or file. The shipped ones are in configs/recipes."""

import os
from collections.abc import Mapping
from enum import Enum
from functools import cached_property
from pathlib import Path
from typing import Annotated, Any, Literal, Self, TypeAlias

from pydantic import BeforeValidator, field_validator, model_validator

from qregistry.base.documents import check_size, parse_json, read_document
from qregistry.base.errors import QuantizationError, error_context, unknown_choice
from qregistry.base.options import Integer, tidy
from qregistry.base.registry import fold
from qregistry.config.blocks import presets
from qregistry.kernels.training.params import Params, Quantizer
from qregistry.naming.rules import Rules

# torch.bfloat16 and paddle.bfloat16 print as their name behind a prefix.
FloatName = Annotated[
    Literal["float32", "float16", "bfloat16"], BeforeValidator(lambda t: str(t).rpartition(".")[2])
]


class MMParams(Params):
    """One matmul's options. Sums are float32, whatever `use_split_accumulator` says."""

    out_dtype: FloatName | None = None
    use_split_accumulator: bool = True


class QLinearParams(Params):
    """A recipe. An operand without a quantizer stays float.

    Attributes:
        x_quantizer, w_quantizer, g_quantizer: For the input, the weight and the output's gradient.
        mm_fprop, mm_dgrad, mm_wgrad: For the output, the input's and the weight's gradient.
        rules: Patterns of layer names, each with `skip` or another recipe. The first match wins.
        layers: The same by block number, where no rule matches. -1 is the last block.
    """

    x_quantizer: Quantizer | None = None
    w_quantizer: Quantizer | None = None
    g_quantizer: Quantizer | None = None
    mm_fprop: MMParams | None = None
    mm_dgrad: MMParams | None = None
    mm_wgrad: MMParams | None = None
    rules: dict[str, Any] = {}
    layers: dict[Integer, Any] = {}

    @field_validator("rules", "layers")
    @classmethod
    def _read_overrides(cls, overrides: dict) -> dict:
        found = {}
        for key, spec in overrides.items():
            with error_context(repr(key)):
                found[key] = read_override(spec)
        return found

    @model_validator(mode="after")
    def _can_train(self) -> Self:
        x, w, g = self.quantizers
        x_signs, g_signs = (q.with_random_sign_mask if q and q.with_rht else None for q in (x, g))
        if x_signs != g_signs:
            raise ValueError(
                "x_quantizer and g_quantizer disagree on the Hadamard transform, so it would not "
                "cancel in the weight gradient; give both the same with_rht and "
                "with_random_sign_mask"
            )
        if w and w.with_rht:
            raise ValueError("w_quantizer takes no with_rht: nothing would undo the transform")
        if any(q and q.stochastic_rounding for q in (x, w)):
            raise ValueError("only g_quantizer takes stochastic_rounding: forward passes repeat")
        if any(q and not (q.rowwise and q.columnwise) for q in (x, w, g)):
            raise ValueError("training needs both copies; leave rowwise and columnwise true")
        _ = self.matcher  # a bad pattern fails now
        return self

    @property
    def quantizers(self) -> tuple[Quantizer | None, Quantizer | None, Quantizer | None]:
        return self.x_quantizer, self.w_quantizer, self.g_quantizer

    @cached_property
    def matcher(self) -> "Rules[QLinearParams | None]":
        return Rules(self.rules)

    def for_layer(
        self, number: int | None, name: str | None, count: int | None = None
    ) -> "QLinearParams | None":
        """What applies to a layer in block `number` of `count`; None if it stays float."""
        found: QLinearParams | None = self
        if name is not None and (pattern := self.matcher.match(name)):
            found = self.rules[pattern]
        elif number is not None and self.layers:
            if count is None and min(self.layers) < 0:
                raise QuantizationError("this recipe counts blocks from the end; pass layer_count")
            found = self.layers.get(number, self.layers.get(number - (count or 0), self))
        if found is not None and found is not self:
            return found.for_layer(number, name, count)
        return found if any(self.quantizers) else None

    def __str__(self) -> str:
        return ", ".join(f"{a} {q or 'float'}" for a, q in zip("xwg", self.quantizers, strict=True))


class QuantizeRecipe(Enum):
    """Transformer Engine's reference recipes."""

    NON_QUANTIZE = "non_quantize"
    NVFP4_REF = "nvfp4_ref"
    NVFP4_REF_RHT_ONLY = "nvfp4_ref_rht_only"
    NVFP4_REF_2D_QUANTIZATION_ONLY = "nvfp4_ref_2d_quantization_only"
    NVFP4_REF_RHT_AND_2D_QUANTIZATION = "nvfp4_ref_rht_and_2d_quantization"


Recipe: TypeAlias = QLinearParams | QuantizeRecipe | Mapping | os.PathLike | str | int | None


def read_recipe(recipe: Recipe) -> QLinearParams | None:
    """The parameters for a name, a number, a mapping, JSON or a file; None for float training."""
    if isinstance(recipe, os.PathLike) or (
        isinstance(recipe, str) and recipe.strip().lower().endswith((".yaml", ".yml", ".json"))
    ):
        path = Path(os.fspath(recipe).strip()).expanduser()
        document = read_document(path)
        with error_context(path):
            return read_override(document)
    if isinstance(recipe, str) and recipe.lstrip().startswith("{"):
        recipe = parse_json(recipe)
    return read_override(recipe)


def read_override(recipe: object) -> QLinearParams | None:
    """A recipe inside another. It is never a path, so reading one opens no further file."""
    if recipe is None or isinstance(recipe, QLinearParams):
        return recipe
    if isinstance(recipe, QuantizeRecipe):
        recipe = recipe.value
    if isinstance(recipe, str) and recipe.strip().isdecimal():
        recipe = int(recipe)
    if isinstance(recipe, int) and not isinstance(recipe, bool):
        return get_qlinear_params_from_qat_params(recipe)
    if isinstance(recipe, str):
        name = "non_quantize" if fold(recipe) in ("skip", "float", "none") else fold(recipe)
        if name not in presets("recipes"):
            raise unknown_choice("training recipe", recipe, presets("recipes"))
        recipe = read_document(presets("recipes")[name])
    if not isinstance(recipe, Mapping):
        raise QuantizationError(f"a recipe is a name, a number or a mapping, not {recipe!r:.60}")
    check_size(dict(recipe))
    # A null here takes a quantizer of the base recipe away.
    cleared = {str(key).strip().lower() for key, value in recipe.items() if value is None}
    block = tidy(recipe)
    # A number labels a recipe that has quantizers. Without any, it names the one to start from.
    number = block.pop("qat_params", None)
    labels = any(key.endswith("_quantizer") for key in block)
    if base := read_override(block.pop("recipe", None if labels else number)):
        block = {key: getattr(base, key) for key in base.model_fields_set - cleared} | block
    return QLinearParams(**block) if block else None


def get_qlinear_params_from_predefined(recipe: QuantizeRecipe) -> QLinearParams | None:
    if not isinstance(recipe, QuantizeRecipe):
        raise QuantizationError(
            f"a QuantizeRecipe is expected, not {recipe!r:.60}; read_recipe takes names"
        )
    return read_override(recipe)


def get_qlinear_params_from_qat_params(qat_params_idx: int) -> QLinearParams | None:
    documents = [read_document(path) for path in presets("recipes").values()]
    numbered = {each["qat_params"]: each for each in documents if "qat_params" in each}
    if qat_params_idx not in numbered:
        raise unknown_choice("recipe number", qat_params_idx, map(str, sorted(numbered)))
    return read_override(numbered[qat_params_idx])


def set_qlinear_params(
    qlinear_params: QLinearParams | None = None,
    layer_number: int | None = None,
    layer_name: str | None = None,
    layer_count: int | None = None,
) -> QLinearParams | None:
    """A layer's parameters: from those given, or else from the variable `QAT_PARAMS`."""
    if qlinear_params is None:
        text = os.environ.get("QAT_PARAMS", "0")
        with error_context("QAT_PARAMS"):
            if not text.strip().removeprefix("-").isdecimal():
                raise QuantizationError(f"a recipe's number or 0 is expected, not {text!r:.60}")
            qlinear_params = get_qlinear_params_from_qat_params(int(text)) if int(text) else None
    if qlinear_params is None or (layer_number is None and layer_name is None):
        return qlinear_params
    return qlinear_params.for_layer(layer_number, layer_name, layer_count)


def get_experimental_quantizers(
    fp8: bool, qlinear_params: QLinearParams | None
) -> tuple[Quantizer | None, ...]:
    """Those of the input, weight, output, and of the input's, weight's and output's gradient."""
    if not fp8:
        raise QuantizationError("these quantizers need low precision to be on; pass fp8=True")
    x, w, g = (qlinear_params or QLinearParams()).quantizers
    return x, w, None, None, None, g
