"""Policies: a tag for each component, turned into an ordinary flag for a given model."""

import re
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from functools import cache, cached_property
from typing import Annotated, Any, Self

from qregistry.base.documents import read_document
from qregistry.base.errors import QuantizationError, abbreviate, error_context, unknown_choice
from qregistry.base.options import Listed, Lower, Options
from qregistry.base.registry import fold
from qregistry.naming.names import without_numbers
from qregistry.naming.rules import Rules

from .base import build_config
from .blocks import EXTRA_KEYS, presets
from .flags import Flag, Spec, read_flag
from .precisions import COMPONENTS, QUANTIZED_TAGS, resolve_dtype

_BESIDE = EXTRA_KEYS | {"runtime"}  # keys of a flag that may stand beside a policy
_DIFFUSION_CLASS = re.compile(r"Transformer(\dD)?(Model)?$|^UNet|DiT")


class Component(Options):
    """A row of a policy.

    Attributes:
        modules: Patterns of the submodules that form it; by default its usual names.
        recipe: The flag for its layers; by default the tag's. The options under its key
            `calibrated` apply only when there is calibration data.
    """

    precision: Annotated[str, Lower]
    modules: Annotated[list[str] | None, Listed] = None
    recipe: str | dict[str, Any] | None = None


@dataclass(frozen=True)
class Policy:
    name: str
    components: dict[str, Component]
    beside: dict[str, Any] = field(default_factory=dict)  # `skip`, `rules` and the like

    @classmethod
    def read(cls, spec: Spec) -> Self:
        """From a shipped policy's name, or from a YAML file, JSON or a dict with `components`."""
        flag = read_flag(spec) or Flag({})
        block = dict(flag.block)
        base, rows = fold(str(block.pop("quantization", "none"))), block.pop("components", {})
        if base not in presets("policies"):
            raise unknown_choice("component policy", base, presets("policies"))
        for key in block.keys() - _BESIDE:
            raise unknown_choice(
                "key of a policy", key, ["quantization", "components", *sorted(_BESIDE)]
            )
        name = base
        if rows or block:
            name = f"{flag.file.stem if flag.file else base} (custom)"
        self = cls(name, _overlay(_shipped(base), rows), block)
        for component in self.components:
            with error_context(f"component {component}"):  # fail now, not when a model has it
                if recipe := self.recipe(component, calibrated=True):
                    build_config(recipe)
        return self

    def precisions(self) -> dict[str, str]:
        return {name: row.precision for name, row in self.components.items()}

    def recipe(self, component: str, calibrated: bool = False) -> dict[str, Any] | None:
        """The flag for a component's layers, or None if they stay float."""
        row = self.components[component]
        recipes = _built_in().get(component, {}).get("recipes", {})
        if row.recipe is None and row.precision in QUANTIZED_TAGS.keys() - recipes.keys():
            raise QuantizationError(f"there is no {row.precision} recipe for it; give a `recipe`")
        flag = read_flag(recipes.get(row.precision) if row.recipe is None else row.recipe)
        recipe = dict(flag.block) if flag else {}
        extra = recipe.pop("calibrated", {})
        if not isinstance(extra, Mapping):
            raise QuantizationError(f"calibrated must be a mapping of options, not {extra!r:.60}")
        return (recipe | dict(extra) if calibrated else recipe) or None

    @cached_property
    def modules(self) -> Rules[str]:
        """Patterns of submodules, each with its component. The user's come before the usual."""
        pairs = [(p, name) for name, row in self.components.items() for p in row.modules or ()]
        for name, usual in _built_in().items():
            if self.components[name].modules is None:
                pairs += [(pattern, name) for pattern in usual["modules"]]
        patterns: dict[str, str] = {}
        for pattern, name in pairs:
            patterns.setdefault(pattern, name)
        return Rules(patterns)

    def find(self, config: Mapping[str, Any], names: Iterable[str]) -> dict[str, str]:
        """The patterns that a model's names match, each with its component, in order of priority.

        The pattern "" stands for all the rest; alone, it means a model with one component.
        """
        names, whole = list(names), _whole(config)
        idle = set(self.modules.unused(names))
        given = [pattern for row in self.components.values() for pattern in row.modules or ()]
        if names and (missing := idle.intersection(given)):
            raise QuantizationError(
                f"the policy's modules {abbreviate(sorted(missing))} do not exist"
            )
        if not names and (given or not whole or "vision_config" in config):
            idle.clear()  # without names, any of them may be there
        found = {p: name for p, name in self.modules.values.items() if p not in idle}
        if whole and self.components[whole].modules is None:
            if set(found.values()) <= {whole}:
                return {"": whole}
            if whole not in found.values() or not names:
                found[""] = whole  # older checkpoints keep the language model at the top
        if not found:
            tops = dict.fromkeys(without_numbers(name).partition(".")[0] for name in names if name)
            raise QuantizationError(
                f"no component of the policy {self.name} is among the modules "
                f"{abbreviate(tops, 8)}. "
                'Name them: {"quantization": "fp8", "components": {"llm": {"modules": ["*"]}}}'
            )
        return found

    def flag(self, found: Mapping[str, str], calibrated: bool = False) -> dict[str, Any] | None:
        """The ordinary flag for the components that `find` gave."""
        recipes = {pattern: self.recipe(name, calibrated) for pattern, name in found.items()}
        if not any(recipes.values()):
            return dict(self.beside) or None
        flag = recipes.pop("", None) or {"quantization": "mix_quant"}
        rules = dict(self.beside.get("rules", {}))
        for pattern, recipe in (*recipes.items(), *flag.get("rules", {}).items()):
            rules.setdefault(pattern, recipe or "skip")
        return flag | self.beside | ({"rules": rules} if rules else {})


def component_precisions(policy: Spec) -> dict[str, str]:
    """Each component's tag."""
    return Policy.read(policy).precisions()


def expand_policy(
    flag: Flag | None,
    config: Mapping[str, Any] | None,
    names: Callable[[], Iterable[str]],
    calibrated: bool = False,
) -> Flag | None:
    """A policy as an ordinary flag for one model. Any other flag comes back as it is.

    Args:
        config: The model's config.json, which says what a model of one component is.
        names: Gives the names of its modules or tensors, or none if they are not known.
    """
    block = flag.block if flag else {}
    name = fold(str(block.get("quantization", "")))
    if "components" not in block and (name == "fp8" or name not in presets("policies")):
        return flag
    policy = Policy.read(flag)
    return read_flag(policy.flag(policy.find(config or {}, names()), calibrated))


@cache
def _built_in() -> dict[str, Any]:
    return read_document(presets("components")["built_in"])


def _shipped(name: str) -> dict[str, Component]:
    document = read_document(presets("policies")[name])
    base = document.get("quantization")
    return _overlay(_shipped(base) if base else {}, document["components"])


def _overlay(base: dict[str, Component], rows: Any) -> dict[str, Component]:
    if not isinstance(rows, Mapping):
        raise QuantizationError(f"components must map names to precisions, not {rows!r:.60}")
    merged = dict(base)
    for name, row in rows.items():
        fields = dict(row) if isinstance(row, Mapping) else {"precision": row}
        if name not in COMPONENTS and not (re.fullmatch(r"\w+", str(name)) and "modules" in fields):
            raise unknown_choice("component (a new one needs `modules`)", name, COMPONENTS)
        if name in base:  # a recipe goes with its precision
            kept = {"modules"} if "precision" in fields else None
            fields = base[name].model_dump(include=kept) | fields
        with error_context(f"component {name}"):
            merged[name] = Component.parse(fields)
            merged[name].refuse_unknown()
            resolve_dtype(merged[name].precision)
    return merged


def _whole(config: Mapping[str, Any]) -> str | None:
    """The component that a config.json describes, leaving aside any towers that it has."""
    classes = config.get("architectures")
    name = config.get("_class_name") or (
        classes[0] if classes and isinstance(classes, list) else ""
    )
    if "model_type" not in config and _DIFFUSION_CLASS.search(str(name)):
        return "dit"
    if "vocab_size" in config or "text_config" in config:
        return "llm"
    return "vit" if "patch_size" in config or "image_size" in config else None
