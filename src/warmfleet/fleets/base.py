"""What the controller asks of any place where replicas live."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Protocol

from warmfleet.core.replicas import Replica


@dataclass(frozen=True)
class FleetView:
    replicas: tuple[Replica, ...]
    problems: tuple[str, ...] = ()  # sentences for the operator


class Fleet(Protocol):
    """One pool's replicas. Each turn, observe, route to the ready ones only, and then resize."""

    can_resize: bool

    async def observe(self, now_s: float) -> FleetView:
        """The replicas now. Only the first call waits for a slow replica's answer."""

    async def resize(self, desired: int, in_flight: Mapping[str, float], now_s: float) -> None:
        """Take the next step toward `desired`. An id missing from `in_flight` may be busy."""

    async def close(self, stop_replicas: bool) -> None:
        """Stop the replicas at once, or leave them for the next controller to adopt."""
