"""The building blocks of the settings: a section of keys, and the kinds of value."""

from collections.abc import Callable, Mapping
from typing import Annotated, Any

from pydantic import (
    AfterValidator,
    BaseModel,
    ConfigDict,
    Field,
    GetPydanticSchema,
    PlainValidator,
    ValidationError,
    WithJsonSchema,
)
from pydantic_core import InitErrorDetails, core_schema

from warmfleet.config.document import Place
from warmfleet.config.units import parse_duration_s

_VERSION = 1


class Section(BaseModel):
    """A mapping with fixed keys. A field's `examples` are what its error messages suggest."""

    model_config = ConfigDict(
        extra="forbid",
        frozen=True,
        allow_inf_nan=False,
        use_attribute_docstrings=True,
    )


def refuse(reasons: Mapping[Place, str]) -> None:
    """From a validator, report any mistakes at places below the value it checks."""
    errors = [
        InitErrorDetails(type="value_error", loc=place, input=None, ctx={"error": ValueError(why)})
        for place, why in reasons.items()
    ]
    if errors:
        raise ValidationError.from_exception_data("settings", errors)


def parsed(parse: Callable[[str], object], *json_types: str) -> GetPydanticSchema:
    """An annotation for a value that is written as text and read by `parse`."""
    schema = core_schema.no_info_after_validator_function(parse, core_schema.str_schema())
    json_schema = {"type": ["string", *json_types] if json_types else "string"}
    return GetPydanticSchema(lambda _type, _handler: schema, lambda _core, _handler: json_schema)


def between(shortest: str, longest: str) -> AfterValidator:
    """An annotation that bounds a duration."""

    def check(seconds: float) -> float:
        if not parse_duration_s(shortest) <= seconds <= parse_duration_s(longest):
            raise ValueError(f"must be from {shortest} to {longest}")
        return seconds

    return AfterValidator(check)


def _check_version(version: Any) -> int:
    if str(version).isdecimal() and int(version) > _VERSION:
        raise ValueError(f"this warmfleet reads version {_VERSION}; upgrade it to use this file")
    if str(version) != str(_VERSION):
        raise ValueError(f"the only version is {_VERSION}")
    return _VERSION


Duration = Annotated[float, parsed(parse_duration_s, "integer")]
Version = Annotated[
    int,
    PlainValidator(_check_version),
    WithJsonSchema({"const": _VERSION}),
    Field(description="The version of this file's format."),
]
