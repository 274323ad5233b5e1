"""Validated options: pydantic, with our errors and people's ways of spelling."""

from collections.abc import Mapping
from typing import Annotated, Any, Self

from pydantic import (
    AfterValidator,
    AliasChoices,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    ValidationError,
    model_validator,
)

from .errors import QuantizationError, unknown_choice

Lower = BeforeValidator(lambda v: v.strip().lower() if isinstance(v, str) else v)
Upper = BeforeValidator(lambda v: v.strip().upper() if isinstance(v, str) else v)
Listed = BeforeValidator(lambda v: [v] if isinstance(v, str) else v)


def _not_boolean(value: Any) -> Any:
    if isinstance(value, bool):
        raise ValueError("a number is expected")
    return value


def _group_size(size: int) -> int:
    if size < 1 and size != -1:
        raise ValueError("a positive size is expected, or -1 for one scale per channel")
    return size


def _power_of_two(size: int) -> int:
    if size & (size - 1):
        raise ValueError("a power of two is expected, or 0 for none")
    return size


Integer = Annotated[int, BeforeValidator(_not_boolean), Field(lt=1 << 31)]
Size = Annotated[Integer, Field(gt=0)]
GroupSize = Annotated[Integer, AfterValidator(_group_size)]
HadamardBlock = Annotated[Integer, Field(ge=0, le=4096), AfterValidator(_power_of_two)]


def spelled(default: Any, *names: str) -> Any:
    """A field with several spellings."""
    return Field(default, validation_alias=AliasChoices(*names))


def tidy(block: Mapping[Any, Any]) -> dict[str, Any]:
    """Keys in lower case and without stray spaces; a null is the same as no entry."""
    tidied: dict[str, Any] = {}
    for key, value in block.items():
        if value is not None and tidied.setdefault(str(key).strip().lower(), value) is not value:
            raise QuantizationError(f"the key {key!r:.60} is given twice, in different spellings")
    return tidied


class Validated(BaseModel):
    """A pydantic model whose errors are ours."""

    model_config = ConfigDict(protected_namespaces=(), defer_build=True)

    @classmethod
    def parse(cls, block: object) -> Self:
        try:
            return cls.model_validate(block)
        except ValidationError as error:
            raise QuantizationError("; ".join(map(describe_error, error.errors()[:3]))) from None


class Options(Validated):
    """Keeps unknown keys, which producers write; `refuse_unknown` is for what users type."""

    model_config = ConfigDict(extra="allow")

    @model_validator(mode="before")
    @classmethod
    def _tidy(cls, block: object) -> object:
        return tidy(block) if isinstance(block, Mapping) else block

    @classmethod
    def keys(cls) -> list[str]:
        """Every spelling of every option."""
        fields = cls.model_fields.items()
        return [k for name, f in fields for k in getattr(f.validation_alias, "choices", [name])]

    def refuse_unknown(self) -> None:
        for key in self.model_extra or ():
            if key in self.keys():
                raise QuantizationError(f"{key} is also given under another spelling; keep one")
            raise unknown_choice("option", key, self.keys())


def describe_error(error: Any) -> str:
    key, message = ".".join(map(str, error["loc"])), error["msg"].removeprefix("Value error, ")
    if error["type"] == "missing":
        return f"{key} is required"
    if error["type"] == "extra_forbidden":
        return f"unknown field {key!r:.100}"
    return f"{key}: {message} (got {error['input']!r:.60})" if key else message
