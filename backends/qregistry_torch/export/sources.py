"""What the commands are given: a model by folder or factory, and samples by file."""

import os
import pkgutil
import re
import runpy
import sys
from collections.abc import Callable, Iterable
from itertools import islice
from pathlib import Path

import torch
from torch import nn

import qregistry
from qregistry.base.errors import QuantizationError, error_context
from qregistry.calibration import Calibration
from qregistry.calibration.data import batches_for
from qregistry.calibration.harness import Harness
from qregistry.checkpoint.headers import read_safetensors
from qregistry_torch.placement import parse_device
from qregistry_torch_core.runtime import from_array

TEXT_LENGTH = 256  # tokens in a sample of text


def open_model(name: str, device: object = None) -> tuple[nn.Module, Iterable | None]:
    """The float model, with its samples if a factory gives `(model, samples)`."""
    factory = re.fullmatch(r"(.+):(\w+)", name)
    if factory and not Path(name).exists():
        made = _factory(*factory.groups())()
    else:
        made = qregistry.load(name, backend="torch", device=device, dtype="float32")
    model, samples = made if isinstance(made, tuple) and len(made) == 2 else (made, None)
    if not isinstance(model, nn.Module):
        raise QuantizationError(
            f"{name} gives a {type(model).__name__}, and a torch Module is needed; for a pipeline, "
            "name the folder of its transformer"
        )
    return model.to(parse_device(device)), samples


def samples_for(
    model: nn.Module, supplied: Iterable | None, file: str | None, count: int
) -> tuple[list, str]:
    """Up to `count` samples, and a name for them."""
    if file is None and supplied is not None:
        return list(islice(supplied, count)), "factory"
    if file is not None and file.endswith(".safetensors"):
        return _read_samples(Path(file).expanduser(), count), Path(file).name
    if not hasattr(model, "generate"):
        raise QuantizationError(
            "this model needs samples of its inputs: pass --calibration FILE.safetensors, or have "
            "the factory return (model, samples)"
        )
    options = Calibration(data=file or "self", tokens=count * TEXT_LENGTH, length=TEXT_LENGTH)
    with torch.no_grad():
        batches: list = batches_for(Harness(model), options, 0, False)
    samples = [
        {name: column[row : row + 1] for name, column in batch.items()}
        for batch in batches
        for row in range(len(batch["input_ids"]))
    ]
    return samples[:count], Path(file or "self").name


def _factory(where: str, name: str) -> Callable:
    where = os.path.expanduser(where)
    sys.path.insert(0, str(Path(where).resolve().parent))  # as `python FILE` and `python -m` do
    try:
        if where.endswith(".py"):
            found = runpy.run_path(where).get(name)
        else:
            found = getattr(pkgutil.resolve_name(f"{where}:"), name, None)
    except ModuleNotFoundError as error:
        raise QuantizationError(
            f"the factory {where}:{name} cannot be imported: {error}"
        ) from error
    if not callable(found):
        raise QuantizationError(f"{where} has no function {name}")
    return found


def _read_samples(path: Path, count: int) -> list[dict[str, torch.Tensor]]:
    """Each tensor is a keyword of the model, and row i of all of them is sample i."""
    with error_context(path):
        headers = read_safetensors(path)
        lengths = {header.shape[:1] for header in headers.values()}
        if len(lengths) != 1 or () in lengths:
            raise QuantizationError("its tensors must all have one row for each sample")
        tensors = {name: from_array(header.read()) for name, header in headers.items()}
    rows = range(min(count, *lengths.pop()))
    return [{name: tensor[i : i + 1] for name, tensor in tensors.items()} for i in rows]
