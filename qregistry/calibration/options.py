"""What `calibration=` may say."""

from collections.abc import Callable, Mapping
from typing import Annotated, Any, Literal

from pydantic import Field

from qregistry.base.errors import error_context
from qregistry.base.options import Integer, Lower, Options, Size

Progress = Callable[[str, int, int], None]  # a stage's name, the steps done and their total


class Calibration(Options):
    """How to calibrate. `auto` does nothing to a scheme whose algorithm is `rtn`.

    Attributes:
        data: `quick`, `self`, text files, strings, or batches of the model's inputs.
        tokens: How much text to use; the default depends on the data and on the widest layer.
            Batches are always used in full.
        length: Tokens per sequence of text.
        rounding: `gptq` or `nearest`.
        scaling: `fold` scales the channels whose factors the layer before can absorb; `all` keeps
            the other factors in the layer, which few formats can store; `none` scales nothing.
        device: Where each block is calibrated in turn; by default where it is.
        seed: Of the tokens that `quick` and `self` draw.
        tokenizer: By default the one in the model's folder.
        progress: Called after each sampled token and each block.
    """

    data: Any = "self"
    tokens: Size | None = None
    length: Annotated[Integer, Field(ge=2)] | None = None
    rounding: Annotated[Literal["auto", "gptq", "nearest"], Lower] = "auto"
    scaling: Annotated[Literal["auto", "fold", "all", "none"], Lower] = "auto"
    device: object = None
    seed: Annotated[Integer, Field(ge=0)] = 0
    tokenizer: Any = None
    progress: Progress = lambda stage, done, total: None

    @property
    def is_quick(self) -> bool:
        """Random tokens show which channels are loud, but not their correlations or their range."""
        return isinstance(self.data, str) and self.data == "quick"

    @classmethod
    def of(cls, given: object) -> "Calibration":
        """A mapping holds options if it has the name of one, and is one batch otherwise."""
        if not isinstance(given, cls):
            named = isinstance(given, Mapping) and given.keys() & cls.keys()
            with error_context("calibration"):
                given = cls.parse(given if named else {"data": given})
        with error_context("calibration"):
            given.refuse_unknown()
        return given
