"""One model's replicas as the gateway sees them: who is ready, how busy, and who is failing."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass

from warmfleet.core.routing import least_loaded
from warmfleet.gateway.upstream import Endpoint

FIRST_REST_S = 1.0
LONGEST_REST_S = 16.0
ERRORS_BEFORE_REST = 3  # one 5xx may be the request's fault: llama.cpp answers bad input with 500


@dataclass(eq=False, slots=True)
class Replica:
    """A replica that fails fast looks idle, so after a failure it rests: it is chosen last."""

    id: str
    endpoint: Endpoint
    in_flight: int = 0
    rests_until_s: float = 0.0
    _next_rest_s: float = FIRST_REST_S
    _errors_in_a_row: int = 0

    def note_success(self) -> None:
        self._next_rest_s = FIRST_REST_S
        self._errors_in_a_row = 0

    def note_error_reply(self, now_s: float) -> None:
        self._errors_in_a_row += 1
        if self._errors_in_a_row >= ERRORS_BEFORE_REST:
            self.rest(now_s)

    def rest(self, now_s: float) -> None:
        if now_s >= self.rests_until_s:  # requests that fail together are one failure
            self.rests_until_s = now_s + self._next_rest_s
            self._next_rest_s = min(2 * self._next_rest_s, LONGEST_REST_S)


class ReplicaSet:
    """Every `acquire` is followed by one `release`, whatever happens to the set in between."""

    def __init__(self) -> None:
        self.ready: dict[str, Replica] = {}
        self._leaving: dict[str, Replica] = {}  # no longer ready, with requests in flight
        self._turn = 0

    def update(self, urls: Mapping[str, str]) -> None:
        before = self.ready | self._leaving
        ready = {}
        for replica_id, url in urls.items():
            replica = before.pop(replica_id, None) or Replica(replica_id, Endpoint(url))
            if replica.endpoint.url != url or replica_id in self._leaving:
                replica.endpoint.close()
                replica.endpoint = Endpoint(url)
            ready[replica_id] = replica
        for replica in before.values():
            replica.endpoint.close()
        self.ready = ready
        self._leaving = {replica.id: replica for replica in before.values() if replica.in_flight}

    def acquire(self, now_s: float, tried: Collection[Replica]) -> Replica | None:
        untried = [replica for replica in self.ready.values() if replica not in tried]
        choices = [replica for replica in untried if replica.rests_until_s <= now_s] or untried
        if not choices:
            return None
        self._turn += 1
        loads = [replica.in_flight for replica in choices]
        chosen = choices[least_loaded(loads, len(loads), self._turn)]
        chosen.in_flight += 1
        return chosen

    def release(self, replica: Replica) -> None:
        replica.in_flight -= 1
        if not replica.in_flight:
            self._leaving.pop(replica.id, None)

    def in_flight(self) -> dict[str, int]:
        return {replica.id: replica.in_flight for replica in (self.ready | self._leaving).values()}
