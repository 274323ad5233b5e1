"""What qregistry changes in huggingface_hub on any backend, once something is quantized.

`ModelHubMixin.save_pretrained` refuses a quantized model, since its reader skips packed buffers.
"""

from typing import NoReturn

from huggingface_hub import ModelHubMixin

from qregistry.base.errors import QuantizationError
from qregistry.writing.pretrained import Save, intercept


def apply() -> None:
    intercept(ModelHubMixin, "save_pretrained", _refuse)


def _refuse(original: Save, model: object, /, *arguments: object, **keywords: object) -> NoReturn:
    raise QuantizationError(
        f"{type(model).__name__}.from_pretrained would leave the quantized layers random; save "
        "with qregistry.save, and read the folder with qregistry.load_weights"
    )
