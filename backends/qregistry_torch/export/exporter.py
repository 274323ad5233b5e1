"""The stages of an export: capture inputs, cast, calibrate and quantize, write, seal."""

from collections import Counter
from collections.abc import Iterable, Mapping
from contextlib import ExitStack
from functools import partial
from os import PathLike
from pathlib import Path

import torch
from torch import nn

import qregistry
from qregistry.api.quantizing import settings_of
from qregistry.backend import backend_of
from qregistry.base.errors import QuantizationError, abbreviate, error_context, unknown_choice
from qregistry.checkpoint.staging import staged
from qregistry.components import Bundle, Policy, artifacts
from qregistry.components.bundle import seal
from qregistry.components.verification import MIN_COSINE, WHOLE, lowest_cosine
from qregistry.config.flags import Spec
from qregistry.config.precisions import QUANTIZED_TAGS, resolve_dtype
from qregistry.layers.linear import packed_method
from qregistry.loading.state import quantized_layers
from qregistry.naming.names import without_numbers

from .calls import Flat, flat_call
from .graphs import Part
from .reference import Reference, examples_of
from .runtime import run_whole, split_action_head, stateless

TARGETS = ("portable", "tensorrt")
PROFILES = ("baseline", "optimized")
MODES = {"full_pipeline": None, "action_head": ("dit", "aux"), "dit_only": ("dit",)}


@torch.no_grad()
def export(
    model: nn.Module,
    samples: Iterable[object],
    output: str | PathLike,
    quantization: Spec = None,
    target: str = "portable",
    execution_profile: str = "baseline",
    export_mode: str = "full_pipeline",
    dataset: str | None = None,
    embodiment: str | None = None,
) -> Bundle:
    """Write `output`/onnx. The model is quantized in place, and then computes what the graphs do.

    Args:
        samples: Calls of the model, each a tensor, a tuple or a dict. The first gives the shapes.
        quantization: A component policy.
        dataset, embodiment: Names of the samples, for the metadata.
    """
    for what, word, choices in (
        ("target", target, TARGETS),
        ("execution profile", execution_profile, PROFILES),
        ("export mode", export_mode, MODES),
    ):
        if word not in choices:
            raise unknown_choice(what, word, choices)
    policy = Policy.read(quantization)
    optimized = execution_profile == "optimized"
    if optimized and export_mode == "dit_only":
        raise QuantizationError("the optimized profile needs the whole action head, not dit_only")
    if any(quantized_layers(model)):
        raise QuantizationError("the model is quantized already; export starts from the float one")
    calls = [_as_call(model, sample) for sample in samples]
    if not calls:
        raise QuantizationError("export needs at least one sample of the model's inputs")
    stateless(model)
    with staged(Path(output, artifacts.FOLDERS["onnx"])) as folder:
        if optimized:
            _optimize(model, calls[0], folder / artifacts.CONSTANTS)
        found = _find(model, policy, MODES[export_mode])
        parts = _parts(model, policy, found, target)
        if optimized and artifacts.CROSS_KV not in [part.name for part in parts]:
            raise QuantizationError(
                f"split_action_head must add the dit module {artifacts.CROSS_KV}"
            )
        _capture(model, parts, calls)
        for part in parts:
            part.cast()
        flag = policy.flag(found, calibrated=True)
        if flag:
            batches = [partial(_replay, parts, index) for index in range(len(calls))]
            # GPTQ would hold the statistics of every layer at once.
            qregistry.quantize(model, flag, {"data": batches, "rounding": "nearest"}, "native")
        tags = policy.precisions()
        _check_tags(parts, tags)
        graphs = {}
        reference = Reference()
        reference.add(WHOLE, model, partial(run_whole, model), calls[:1])
        for part in parts:
            name = artifacts.artifact_name(part.name, part.component, tags[part.component], "onnx")
            with error_context(name):
                described = part.write(folder / name, target)
                examples = examples_of(part, described)
                reference.add(part.name, part.module, part.run, examples)
            graphs[part.name] = described | {"examples": len(examples)}
        reference.save(folder / artifacts.REFERENCE)
        calibration = {"dataset": dataset, "embodiment": embodiment, "samples": len(calls)}
        head_version = artifacts.ACTION_HEAD_FORMAT_VERSION if optimized else None
        metadata = {
            "schema_version": artifacts.SCHEMA_VERSION,
            "quantization": policy.name,
            **{f"{component}_precision": tag for component, tag in tags.items()},
            "precision": "bf16",  # of a component without a tag, to readers that allow one
            "target": target,
            "execution_profile": execution_profile,
            "optimized_action_head": optimized,
            "action_head_format_version": head_version,
            "export_mode": export_mode,
            "batch_size": next((len(t) for t in calls[0].tensors.values() if t.dim()), 1),
            **({"calibration": calibration} if flag else {}),
            "repeatability": reference.repeatability,
            "call": calls[0].skeleton,
            "graphs": graphs,
        }
        seal(folder, metadata)
    return Bundle(Path(output, artifacts.FOLDERS["onnx"]).expanduser(), "onnx")


def _as_call(model: nn.Module, sample: object) -> Flat:
    if isinstance(sample, Mapping):
        return flat_call(model, (), sample)
    return flat_call(model, tuple(sample) if isinstance(sample, list | tuple) else (sample,), {})


def _optimize(model: nn.Module, call: Flat, path: Path) -> None:
    if not hasattr(model, "action_head_constants"):
        raise QuantizationError(
            f"the optimized profile needs the methods action_head_constants and split_action_head, "
            f"which {type(model).__name__} lacks; use the baseline profile"
        )
    plain = run_whole(model, call)
    version = {"format_version": artifacts.ACTION_HEAD_FORMAT_VERSION}
    torch.save({**model.action_head_constants(), **version}, path)
    split_action_head(model, path)
    split = run_whole(model, call)
    if (found := lowest_cosine(split.arrays(), plain.arrays())) < MIN_COSINE:
        raise QuantizationError(f"split_action_head changes the output: the cosine is {found:.5f}")


def _find(model: nn.Module, policy: Policy, wanted: tuple[str, ...] | None) -> dict[str, str]:
    found = policy.find(settings_of(model) or {}, dict(model.named_modules()))
    if len(found) > 1 and "" in found:
        raise QuantizationError(
            f"no submodule holds the {found['']} component alone; name its `modules` in the policy"
        )
    found = {pattern: name for pattern, name in found.items() if not wanted or name in wanted}
    if wanted and "dit" not in found.values():
        raise QuantizationError("this export mode needs a dit component; use full_pipeline")
    return found


def _outermost(model: nn.Module, policy: Policy, found: dict[str, str]) -> dict[str, str]:
    """The component of each module that lies in no other of that component, by its path."""
    if "" in found:
        return {"": found[""]}
    owners: dict[str, str] = {}
    for path, _ in model.named_modules():
        if component := found.get(policy.modules.match(path) or ""):
            outer = next((p for p in owners if not p or path.startswith(f"{p}.")), None)
            if outer is None:
                owners[path] = component
            elif owners[outer] != component:
                raise QuantizationError(
                    f"{path} ({component}) lies inside {outer or 'the model'} ({owners[outer]}), "
                    "so they cannot be two graphs; name their `modules` in the policy"
                )
    return owners


def _parts(model: nn.Module, policy: Policy, found: dict[str, str], target: str) -> list[Part]:
    owners = _outermost(model, policy, found)
    leaves = {path: path.rpartition(".")[2] for path in owners}
    count = Counter(c for path, c in owners.items() if leaves[path] != artifacts.CROSS_KV)
    parts = []
    for path, component in owners.items():
        name = leaves[path]
        is_alone = name != artifacts.CROSS_KV and component != "aux" and count[component] == 1
        if is_alone or not name:
            name = component
        elif list(leaves.values()).count(name) > 1 or not name.isidentifier():
            name = f"{component}_{path.replace('.', '_')}"
        dtype = getattr(torch, resolve_dtype(policy.components[component].precision))
        # onnxruntime's CPU kernels are float32 ones; it has none for bfloat16.
        inner = torch.float32 if target == "portable" else dtype
        parts.append(Part(name, component, path, model.get_submodule(path), dtype, inner))
    return parts


def _capture(model: nn.Module, parts: list[Part], calls: list[Flat]) -> None:
    """One pass over the float model, so that no component is calibrated on another's errors."""

    def record(part: Part, module: nn.Module, args: tuple, kwargs: dict) -> None:
        with error_context(part.path or "the model"):
            call = flat_call(module, args, kwargs)
        part.calls[-1].append(call.map(lambda t: t.clone(memory_format=torch.contiguous_format)))

    with ExitStack() as hooks:
        for part in parts:
            hook = part.module.register_forward_pre_hook(partial(record, part), with_kwargs=True)
            hooks.enter_context(hook)
        for seed, call in enumerate(calls):
            for part in parts:
                part.calls.append([])
            run_whole(model, call, seed)
    if idle := [part.path for part in parts if not part.calls[0]]:
        raise QuantizationError(
            f"the first sample never calls {abbreviate(idle)}; name the `modules` that it does call"
        )


def _replay(parts: list[Part], index: int, _: nn.Module) -> None:
    for part in parts:
        for call in part.calls[index]:
            part.run(call)


def _check_tags(parts: list[Part], tags: Mapping[str, str]) -> None:
    """A file's name must not promise a precision that none of its layers has."""
    for component in {part.component for part in parts}:
        modules = [part.module for part in parts if part.component == component]
        methods = [packed_method(layer) for module in modules for layer in module.modules()]
        element = QUANTIZED_TAGS.get(tags[component])
        if element and element not in [each.scheme.weight.element for each in methods if each]:
            slots = [slot for module in modules for slot in backend_of(module).slots(module)]
            raise QuantizationError(
                f"no layer of {component} became {tags[component]}; give it a `recipe` that fits "
                "its layers "
                f"({abbreviate(dict.fromkeys(without_numbers(slot.name) for slot in slots), 8)})"
            )
