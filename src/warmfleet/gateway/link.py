"""What a controller and a gateway tell each other, within one process or over HTTP."""

import msgspec

from warmfleet.core.allowance import Allowance
from warmfleet.core.samples import GatewaySample


class ReadyReplica(msgspec.Struct, frozen=True):
    id: str
    url: str
    adapters: tuple[str, ...] = ()  # running, by its last scrape if that was in this tick
    max_adapters: int | None = None


class Assignment(msgspec.Struct, frozen=True, kw_only=True):
    """One pool, as the controller sees it."""

    replicas: tuple[ReadyReplica, ...]
    allowance: Allowance
    weight: float  # its share of the model's traffic
    ready_in_s: float  # the expected wait while there is no replica


class PoolReport(msgspec.Struct, frozen=True, kw_only=True):
    sample: GatewaySample
    outcomes: dict[str, int]  # since the gateway started
    waiting: int
    in_flight: dict[str, int]  # by replica: all that it may still send to, and any with a request
    ejected: tuple[str, ...]
