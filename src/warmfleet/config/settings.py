"""fleet.yaml. An attribute's docstring is its description in the JSON Schema."""

import math
import os
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, Self

from pydantic import (
    AfterValidator,
    Field,
    PrivateAttr,
    ValidationInfo,
    field_validator,
    model_validator,
)

from warmfleet.config.fields import Duration, Section, Version, between, parsed, refuse
from warmfleet.config.fleet import FleetSettings
from warmfleet.config.schedules import ScheduleSettings
from warmfleet.config.units import Address, parse_address, parse_attainment
from warmfleet.core.objective import Objective
from warmfleet.core.pool import Pool
from warmfleet.core.profile import Profile
from warmfleet.errors import InputError

_MOST_REPLICAS = 10_000


@dataclass(frozen=True)
class Surroundings:
    """The validation context: what the settings need from outside their file."""

    path: Path
    load_profile: Callable[[Path], Profile]

    @property
    def directory(self) -> Path:
        return self.path.parent.resolve()


def _parse_path(text: str) -> Path:
    if not text.strip():
        raise ValueError("give a path, or remove the key")
    return Path(os.path.expanduser(text))  # noqa: PTH111 (pathlib's raises on an unknown user)


def _beside_file(path: Path, info: ValidationInfo) -> Path:
    assert isinstance(info.context, Surroundings)
    return Path(os.path.normpath(info.context.directory / path))


def _read_profile(path: Path, info: ValidationInfo) -> Profile:
    assert isinstance(info.context, Surroundings)
    try:
        return info.context.load_profile(_beside_file(path, info))
    except InputError as error:
        raise ValueError(f"this profile cannot be used:\n{error}") from error


_Limit = Annotated[Duration, between("1ms", "1d")]
_Listen = Annotated[Address, parsed(parse_address)]
_ProfileFile = Annotated[Profile, parsed(_parse_path), AfterValidator(_read_profile)]


class SloSettings(Section):
    """The latency objective. It needs `ttft` or `latency`."""

    ttft_s: _Limit | None = Field(None, alias="ttft", examples=["3s"])
    """The longest wait for the first token."""
    tpot_s: _Limit | None = Field(None, alias="tpot", examples=["150ms"])
    """The longest mean gap between a request's later tokens."""
    latency_s: _Limit | None = Field(None, alias="latency", examples=["30s"])
    """The longest time for the whole request."""
    attainment: Annotated[float, parsed(parse_attainment, "number")] = Field(
        "99%", validate_default=True
    )
    """The share of requests that must be inside every limit."""

    @model_validator(mode="after")
    def _bounds_the_wait(self) -> Self:
        if self.ttft_s is None and self.latency_s is None:
            raise ValueError(
                "needs `ttft` or `latency`, or a queue could grow unseen; add ttft: 3s"
            )
        return self

    def objective(self) -> Objective:
        return Objective(
            ttft_s=self.ttft_s or math.inf,
            tpot_s=self.tpot_s or math.inf,
            latency_s=self.latency_s or math.inf,
            attainment=self.attainment,
        )


class ReplicaBounds(Section):
    """The fewest and the most replicas."""

    min: int = Field(1, json_schema_extra={"minimum": 1})
    max: int = Field(ge=1, le=_MOST_REPLICAS, examples=[8])

    @field_validator("min")
    @classmethod
    def _never_zero(cls, fewest: int) -> int:
        if fewest < 1:
            raise ValueError("must be at least 1; this version cannot wake a model from zero")
        return fewest

    @model_validator(mode="after")
    def _ordered(self) -> Self:
        if self.min > self.max:
            refuse({("min",): f"is above max ({self.max}); lower it, or raise max"})
        return self


class ModelSettings(Section):
    """One model, with one pool of replicas."""

    slo: SloSettings = Field(examples=[{"ttft": "3s"}])
    replicas: ReplicaBounds = Field(examples=[{"min": 1, "max": 8}])
    start_s: Annotated[Duration, between("0s", "1d")] = Field(
        "10m", alias="start_time", validate_default=True
    )
    """A first guess at the time from ordering a replica to its being ready."""
    release_s: Annotated[Duration, between("0s", "1d")] = Field(
        "0s", alias="release_time", validate_default=True
    )
    """How long a replica is still billed after its drain."""
    cost_per_hour: float | None = Field(None, ge=0, examples=[43.92])
    """The price of one replica."""
    profile: _ProfileFile | None = Field(None, examples=["llama-70b.yaml"])
    """A profile file: the engine in a replay, and a prior for what is learned live."""
    schedules: tuple[ScheduleSettings, ...] = ()
    """Floors that are ready by a time on the clock."""
    fleet: FleetSettings | None = None

    @field_validator("schedules")
    @classmethod
    def _within_bounds(
        cls, schedules: tuple[ScheduleSettings, ...], info: ValidationInfo
    ) -> tuple[ScheduleSettings, ...]:
        if bounds := info.data.get("replicas"):
            why = f"is above replicas.max ({bounds.max}); lower it, or raise replicas.max"
            too_many = [at for at, entry in enumerate(schedules) if entry.replicas > bounds.max]
            refuse({(at, "replicas"): why for at in too_many})
        return schedules

    @field_validator("fleet")
    @classmethod
    def _has_enough_devices(
        cls, fleet: FleetSettings | None, info: ValidationInfo
    ) -> FleetSettings | None:
        bounds = info.data.get("replicas")
        devices = len(fleet.local.devices) if fleet and fleet.local else 0
        if bounds and 0 < devices < bounds.max:
            why = f"replicas.max is {bounds.max}; list as many entries, or lower it to {devices}"
            refuse({("local", "devices"): why})
        return fleet


class GatewaySettings(Section):
    """An OpenAI-compatible address in front of the replicas."""

    listen: _Listen = Field("127.0.0.1:8080", validate_default=True)
    """Where it takes requests."""


class Settings(Section):
    """warmfleet's fleet.yaml. Paths are relative to the file."""

    version: Version = 1
    listen: _Listen = Field("127.0.0.1:9090", validate_default=True)
    """Where the controller serves /status, /metrics and /healthz."""
    gateway: GatewaySettings | None = Field(None, examples=[{"listen": "127.0.0.1:8080"}])
    tick_s: Annotated[Duration, between("10ms", "1h")] = Field(
        "15s", alias="tick", validate_default=True
    )
    """The time between decisions."""
    state_dir: Annotated[Path, parsed(_parse_path), AfterValidator(_beside_file)] = Field(
        ".warmfleet", validate_default=True
    )
    """Holds what was learned and decided, and the logs of local replicas."""
    models: dict[str, ModelSettings] = Field(
        min_length=1, examples=[{"chat": {"slo": {"ttft": "3s"}, "replicas": {"max": 8}}}]
    )
    """Each model, under the name that requests give as `model`."""

    _path: Path = PrivateAttr()
    _directory: Path = PrivateAttr()

    def model_post_init(self, context: Any) -> None:
        self._path, self._directory = context.path, context.directory

    @field_validator("gateway")
    @classmethod
    def _has_its_own_port(
        cls, gateway: GatewaySettings | None, info: ValidationInfo
    ) -> GatewaySettings | None:
        listen = info.data.get("listen")
        if gateway and listen and gateway.listen.collides_with(listen):
            refuse({("listen",): f"the controller listens on {listen}; choose another port"})
        return gateway

    @field_validator("models")
    @classmethod
    def _are_named(cls, models: dict[str, ModelSettings]) -> dict[str, ModelSettings]:
        why = "a model's name is 1 to 200 printable characters"
        refuse(
            {(name,): why for name in models if not (name.isprintable() and 0 < len(name) <= 200)}
        )
        return models

    @property
    def path(self) -> Path:
        """The file, as the user named it."""
        return self._path

    @property
    def directory(self) -> Path:
        """The folder that holds the file."""
        return self._directory

    def pools(self, model: str) -> list[tuple[Pool, FleetSettings | None]]:
        """A model's pools, each with the place where its replicas live."""
        settings = self.models[model]
        pool = Pool(
            model=model,
            objective=settings.slo.objective(),
            min_replicas=settings.replicas.min,
            max_replicas=settings.replicas.max,
            tick_s=self.tick_s,
            start_s=settings.start_s,
            release_s=settings.release_s,
            cost_per_hour=settings.cost_per_hour,
            profile=settings.profile,
            schedules=tuple(entry.schedule() for entry in settings.schedules),
        )
        return [(pool, settings.fleet)]
