"""What qregistry knows of transformers' classes by name, against the installed ones."""

import math
import re
import warnings

import pytest

from architectures.catalog import shrunk
from qregistry.checkpoint import Header
from qregistry.formats.compressed_tensors import _pattern
from qregistry.loading import Plan
from qregistry.naming import classes
from qregistry.naming.families import family_of
from qregistry.naming.names import Layer, classify, without_numbers
from qregistry.writing.contents import virtual_checkpoint

torch, transformers = pytest.importorskip("torch"), pytest.importorskip("transformers")

from transformers.conversion_mapping import get_model_conversion_mapping  # noqa: E402
from transformers.core_model_loading import WeightConverter, revert_weight_conversion  # noqa: E402
from transformers.models.auto import modeling_auto as auto  # noqa: E402

from qregistry_torch.transformers.naming import Naming  # noqa: E402
from qregistry_torch_core.backend import BACKEND  # noqa: E402

MAIN_CLASSES = (
    auto.MODEL_MAPPING_NAMES
    | auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES
    | auto.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING_NAMES
    | auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES
)
SAMPLE = ("qwen2_moe", "nomic_bert", "dinov2", "t5", "opt")


def pytest_generate_tests(metafunc):
    types = MAIN_CLASSES if metafunc.config.getoption("all_architectures") else SAMPLE
    metafunc.parametrize("model_type", types)


def skeleton(model_type):
    """The model without values, and small if its config allows."""
    name = MAIN_CLASSES[model_type]
    for is_small in (True, False):
        try:
            cls = getattr(transformers, name if isinstance(name, str) else name[0])
            settings = shrunk(cls.config_class(), {}) if is_small else {}
            with torch.device("meta"), warnings.catch_warnings(action="ignore"):
                return cls(cls.config_class(**settings))
        except Exception:
            continue
    pytest.skip("it cannot be built from its default config")


def stored_matrices(model):
    """For one layer of each kind: its name in the model, and the layer as checkpoints have it."""
    weights = {n: p for n, p in model.named_parameters() if n.endswith(".weight") and p.ndim == 2}
    for name in {without_numbers(name): name for name in weights}.values():
        try:
            stored = next(iter(revert_weight_conversion(model, {name: weights[name].detach()})))
        except (KeyError, ValueError, RuntimeError):  # it is saved only together with others
            continue
        if stored.endswith(".weight"):
            stored = stored.removesuffix(".weight")
            yield name.removesuffix(".weight"), Layer(stored, classify(stored))


def rearranged_layers(model):
    """Those that a conversion starts from, and whether it splits a `weight`."""
    for each in get_model_conversion_mapping(model):
        for source in each.source_patterns if isinstance(each, WeightConverter) else ():
            name = source.replace("\\", "").strip(".")
            leaf = name.removesuffix(".weight").rpartition(".")[2]
            is_layer = name.endswith(".weight") or len(each.target_patterns) > 1
            if is_layer and not re.search(r"experts|moe|mlp\.gate\.|conv|shard|bias|_weight", name):
                yield Layer(leaf), name.endswith(".weight") and len(each.target_patterns) > 1


def has_own_initializer(model, slots):
    for slot in slots.values():
        if slot.kind == "linear" and isinstance(layer := slot.open(), torch.nn.Linear):
            del layer.weight
    for module in model.modules():
        module._is_hf_initialized = False
    try:
        model.initialize_weights()
    except AttributeError:
        return True
    return False


def test_the_tables_have_each_trait_of_a_class(model_type):
    model = skeleton(model_type)
    types = classes.model_types(model.config.to_dict())
    slots = {slot.name: slot for slot in BACKEND.slots(model)}
    has_experts = any("experts" in name for name, _ in model.named_parameters())
    for layer, splits_weight in rearranged_layers(model):
        assert classes.is_among(layer, classes.REARRANGED, types), layer.name
        assert not splits_weight or types & classes.SPLITTING_RULES
    for name, layer in stored_matrices(model):
        slot = slots.get(name)
        if slot or (layer.kind == "router" and has_experts):
            only_floats = not slot or bool(slot.obstacle)
            assert classes.holds_only_floats(layer, types, has_experts) == only_floats, layer.name
        is_found = name == layer.name or re.match(_pattern(layer).removeprefix("re:"), name)
        if slot and slot.kind == "linear" and not is_found:
            assert types & classes.RENAMED, layer.name
    tied = [key for key in type(model)._tied_weights_keys or () if key.endswith("weight")]
    if tied and "lm_head.weight" not in tied and re.search("Causal|LMHead", type(model).__name__):
        assert model_type in classes.OTHER_HEADS
    assert has_own_initializer(model, slots) == bool(types & classes.OWN_INITIALIZERS)


def test_a_class_s_experts_are_found_and_written_as_it_stores_them(model_type):
    model = skeleton(model_type)
    stacks = [slot for slot in BACKEND.slots(model) if slot.experts and not slot.obstacle]
    if not stacks:
        return
    parameters = dict(model.named_parameters())  # tied ones once
    stacks = [slot for slot in stacks if slot.name in parameters]
    stored = revert_weight_conversion(model, {s.name: parameters[s.name].detach() for s in stacks})
    headers = (Header(name, "float32", tuple(each.shape)) for name, each in stored.items())
    settings = model.config.to_dict() | {"architectures": [type(model).__name__]}
    plan = Plan(virtual_checkpoint(settings, headers), None)
    found = [each for each in plan.entries.values() if each.layer.is_expert]
    assert sum(math.prod(each.shape) for each in found) == sum(t.numel() for t in stored.values())
    if not Naming(model).is_loaded(f"{found[-1].name}.weight"):
        assert family_of(settings).stacks
