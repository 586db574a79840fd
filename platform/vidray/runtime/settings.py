"""The base class of validated settings."""

from collections.abc import Iterator, Mapping
from difflib import get_close_matches
from pathlib import Path
from typing import Any, Self, get_args

from pydantic import (
    BaseModel,
    ConfigDict,
    ValidationError,
    ValidationInfo,
    field_validator,
    model_validator,
)

from vidray.errors import VidrayError


class Settings(BaseModel):
    """An immutable pydantic model that rejects unknown keys, infinities and NaN."""

    model_config = ConfigDict(frozen=True, allow_inf_nan=False)

    @model_validator(mode="before")
    @classmethod
    def _reject_unknown_keys(cls, values: Any) -> Any:
        for key in values if isinstance(values, dict) else ():
            if key not in cls.model_fields:
                similar_keys = get_close_matches(str(key), cls.model_fields, n=1)
                valid_keys = ", ".join(cls.model_fields)
                error_hint = (
                    f"did you mean {similar_keys[0]!r}?"
                    if similar_keys
                    else f"the keys are {valid_keys}"
                )
                raise ValueError(f"unknown key {key!r:.200}; {error_hint}")
        return values

    @field_validator("*", mode="before")
    @classmethod
    def _reject_boolean_as_number(cls, value: Any, info: ValidationInfo) -> Any:
        """Reject a boolean `value` in a numeric field: pydantic parses `epochs: yes` as 1."""
        if isinstance(value, bool) and info.field_name:
            annotation = cls.model_fields[info.field_name].annotation
            field_types = get_args(annotation) or (annotation,)
            if bool not in field_types and (int in field_types or float in field_types):
                raise ValueError(f"expected a number, not the boolean {str(value).lower()}")
        return value

    @classmethod
    def from_dict(cls, values: Any, error_type: type[VidrayError] = VidrayError) -> Self:
        """Validate `values`, and raise `error_type` with one line for each invalid key."""
        try:
            return cls.model_validate(values)
        except ValidationError as error:
            raise error_type(*map(_format_validation_error, error.errors())) from None

    def with_overrides(self, **values: Any) -> Self:
        """Return a validated copy with `values` applied. A value of None is ignored."""
        overrides = {key: value for key, value in values.items() if value is not None}
        return self.from_dict({**dict(self), **overrides})


def find_absolute_paths(value: object) -> Iterator[Path]:
    """Yield the absolute paths in `value`, searching settings, mappings and sequences."""
    if isinstance(value, BaseModel | Mapping):
        value = list(dict(value).values())
    if isinstance(value, list | tuple):
        for member in value:
            yield from find_absolute_paths(member)
    elif isinstance(value, str | Path) and Path(value).is_absolute():
        yield Path(value)


def _format_validation_error(error_details: Any) -> str:
    message = error_details["msg"].removeprefix("Value error, ")
    if error_details["type"] not in ("missing", "value_error"):
        message += f", not {error_details['input']!r:.200}"
    dotted_key = ".".join(map(str, error_details["loc"]))
    return f"{dotted_key}: {message}" if dotted_key else message
