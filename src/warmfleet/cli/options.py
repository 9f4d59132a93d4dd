"""Options and output that several commands share."""

import json
from pathlib import Path
from typing import Annotated, Any

import typer

from warmfleet.config.units import parse_duration_s

DEFAULT_CONFIG = Path("fleet.yaml")

Config = Annotated[Path, typer.Option("--config", "-c", metavar="FILE", help="The fleet.yaml.")]
AsJson = Annotated[bool, typer.Option("--json", help="Print the result as JSON.")]


def duration_option(name: str, description: str, default: str) -> Any:
    """An option such as `--skip 24h`, which arrives in seconds."""
    return typer.Option(
        name, parser=_duration_s, metavar="DURATION", help=description, show_default=default
    )


def _duration_s(value: str | float) -> float:
    try:
        return parse_duration_s(value) if isinstance(value, str) else value
    except ValueError as error:
        raise typer.BadParameter(f"{value!r}: {error}") from error


def print_json(result: object) -> None:
    print(json.dumps(result, indent=2))


def print_fields(fields: dict[str, str]) -> None:
    width = max(map(len, fields))
    for name, value in fields.items():
        print(f"  {name:{width}}  {value}")
