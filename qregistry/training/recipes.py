"""Finding a recipe by name, number or file. The shipped ones are in configs/recipes."""

import os
from collections.abc import Mapping
from enum import Enum
from pathlib import Path
from typing import Any, TypeAlias

from qregistry.base.documents import check_size, parse_json, read_document
from qregistry.base.errors import QuantizationError, error_context, unknown_choice
from qregistry.base.options import tidy
from qregistry.base.registry import fold
from qregistry.config.blocks import presets
from qregistry.kernels.training.params import QLinearParams, Quantizer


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


def read_override(recipe: Any) -> QLinearParams | None:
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
