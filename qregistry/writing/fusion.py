"""Which projections are one tensor on disk. Hub checkpoints keep them apart; ERNIE's fuse them."""

import re

import numpy as np

from qregistry.base.errors import QuantizationError
from qregistry.formats.target import shape_of
from qregistry.naming.names import FUSED, parts_of

from .contents import Contents

_ERNIE_FUSED = {"q_proj": "qkv_proj", "gate_proj": "up_gate_proj"}


def layer_names(contents: Contents) -> list[str]:
    floats = [name.removesuffix(".weight") for name in contents.tensors if name.endswith(".weight")]
    return [*contents.matrices, *floats]


def unfuse(
    contents: Contents, name: str, parts: list[str] | None = None, order: np.ndarray | None = None
) -> None:
    """Split q, k and v, or gate and up. `order` is as for `Backend.row_order`."""
    matrix, parts = contents.matrices.get(name), parts or parts_of(name)
    height = (shape_of(matrix.layer) if matrix else contents.tensors[f"{name}.weight"].shape)[0]
    shares = [1, 1]
    if len(parts) == len(FUSED["qkv_proj"]):
        heads = contents.setting("num_attention_heads") or 0
        shares = [heads, *[contents.setting("num_key_value_heads") or heads] * 2]
    if not all(shares) or height % sum(shares):
        raise QuantizationError(f"{name}: its {height} rows do not fit the sizes in config.json")
    ends = np.cumsum(shares) * (height // sum(shares))
    rows = np.split(np.arange(height) if order is None else np.argsort(order), ends[:-1])
    contents.split(name, dict(zip(parts, rows, strict=True)))


def arranged(contents: Contents, for_paddle: bool) -> Contents:
    """ERNIE under the names of the framework that is to read it. Other models have one set."""
    contents, names = contents.copy(), layer_names(contents)
    is_fused = any(name.startswith("ernie.") for name in names)
    if is_fused and not for_paddle:
        for name in filter(parts_of, names):
            if name.startswith("ernie."):
                unfuse(contents, name)
        contents.rename(lambda name: re.sub(r"^ernie\.", "model.", name))
    elif for_paddle and not is_fused and contents.family.paddle_root:
        for parent, _, leaf in (name.rpartition(".") for name in names):
            if leaf in _ERNIE_FUSED:
                fused = f"{parent}.{_ERNIE_FUSED[leaf]}"
                contents.join(fused, parts_of(fused))
        contents.rename(lambda name: re.sub(r"^model\.", "ernie.", name))
    return contents
