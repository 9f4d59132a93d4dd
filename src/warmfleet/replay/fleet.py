"""A modelled fleet: replicas that take time to start, serve, drain and are billed."""

import math
import sys
from dataclasses import asdict, replace

import numpy as np
from numpy.typing import NDArray

from warmfleet.core.buckets import LENGTH_EDGES
from warmfleet.core.pool import Pool
from warmfleet.core.profile import Profile
from warmfleet.core.readings import OUTPUT_LENGTHS, PROMPT_LENGTHS, Floats, Readings
from warmfleet.core.replicas import Replica, ReplicaState, plan_resize
from warmfleet.core.samples import GatewaySample, Histogram
from warmfleet.replay import counters, engines
from warmfleet.replay.records import ENGINE, JOB, NONE, WORLD
from warmfleet.traffic.trace import NO_REQUESTS, Requests

_NO_LENGTHS = Histogram(LENGTH_EDGES, (0.0,) * len(LENGTH_EDGES), 0.0, 0.0)


class ModelledFleet:
    """Times count from the trace's start. A replica's engine lives in a slot that is reused."""

    def __init__(self, pool: Pool, profile: Profile, ready: int) -> None:
        self._pool = pool
        self._kv_tokens = profile.kv_tokens
        self._world = np.zeros(1, WORLD)
        for name, value in (asdict(profile) | asdict(pool.objective)).items():
            if name in (WORLD.names or ()):
                self._world[name] = value
        self._world["free_job"] = NONE
        self._jobs = np.zeros(0, JOB)
        # Draining replicas are resumed before any is started, so the bound holds for all together.
        self._engines = np.zeros(pool.max_replicas, ENGINE)
        for name in ("waiting", "prefilling", "prefilled", "wheel"):
            self._engines[name] = NONE
        self._engines["step_ends_s"] = math.inf
        self._in_flight = self._engines["in_flight"]
        self._counters = np.zeros((pool.max_replicas, counters.LAYOUT.width))
        self._scratch = np.zeros(pool.max_replicas, np.int64)

        self._replicas: dict[str, Replica] = {}
        self._slots: dict[str, int] = {}
        self._ordered = 0
        self._billed_s: list[tuple[float, float]] = []
        self.now_s = 0.0
        for _ in range(ready):
            self._order(ReplicaState.READY)
        self._index()

    @property
    def score(self) -> tuple[int, int]:
        """The scored requests so far, and how many of them have met the objective."""
        return int(self._world["scored"][0]), int(self._world["scored_met"][0])

    @property
    def too_long(self) -> int:
        """The requests that could never fit the KV cache."""
        return int(self._world["too_long"][0])

    def serve(self, requests: Requests, is_scored: NDArray[np.bool_], until_s: float) -> None:
        """Run to `until_s`, which no request is later than."""
        self._reserve_jobs(len(requests))
        while self._next_ready_s <= until_s:
            ready_s = self._next_ready_s
            early, requests = requests.split_at(ready_s)
            self._run(early, is_scored[: len(early)], ready_s)
            is_scored = is_scored[len(early) :]
            for replica in self._in_state(ReplicaState.STARTING):
                if replica.ordered_at_s + self._pool.start_s <= ready_s:
                    self._change(replica.id, ReplicaState.READY, self._pool.start_s)
            self._index()
        self._run(requests, is_scored, until_s)
        if self.draining:
            self._stop_drained()

    def resize(self, desired: int) -> None:
        if desired == self.ready + self.starting:
            return
        in_flight = {name: float(self._in_flight[slot]) for name, slot in self._slots.items()}
        plan = plan_resize(self.replicas, in_flight, desired)
        for name in plan.resume:
            self._change(name, ReplicaState.READY)
        for name in plan.drain:
            self._change(name, ReplicaState.DRAINING)
            self._engines["idle_since_s"][self._slots[name]] = self.now_s
        for _ in range(plan.start):
            self._order(ReplicaState.STARTING)
        self._index()
        self._stop_drained()

    def finish(self) -> None:
        """Let every request in flight end, without moving the clock that bills."""
        now_s = self.now_s
        self._run(NO_REQUESTS, np.zeros(0, bool), sys.float_info.max)
        self.now_s = now_s

    def replica_hours(self, from_s: float) -> float:
        """From each order to the end of its drain and release, between `from_s` and now."""
        billed_s = self._billed_s + [(each.ordered_at_s, math.inf) for each in self.replicas]
        inside_s = np.clip(billed_s, from_s, self.now_s)
        return float(np.diff(inside_s).sum()) / 3600

    def readings(self) -> Readings:
        return Readings(self._live_ids, self._scrape(self._live_slots), counters.LAYOUT)

    def gateway_sample(self) -> GatewaySample:
        # A slot's counters outlive its replicas, so their sum is all that was ever served.
        slots = np.arange(min(self._ordered, len(self._engines)))
        served = self._scrape(slots).sum(axis=0).tolist()
        offered, met, missed = self._world[["offered", "met", "missed"]].item()
        histogram = counters.LAYOUT.histogram
        return GatewaySample(
            at_s=self.now_s,
            offered=offered,
            met=met,
            missed=missed,
            invalid=self.too_long,
            prompt_lengths=histogram(served, PROMPT_LENGTHS) or _NO_LENGTHS,
            output_lengths=histogram(served, OUTPUT_LENGTHS) or _NO_LENGTHS,
        )

    def _scrape(self, slots: NDArray[np.int64]) -> Floats:
        rows = np.empty((len(slots), counters.LAYOUT.width))
        counters.scrape(self._engines, self._counters, slots, self._kv_tokens, self.now_s, rows)
        return rows

    def _run(self, requests: Requests, is_scored: NDArray[np.bool_], until_s: float) -> None:
        state = (self._world, self._engines, self._counters, self._jobs)
        slots = (self._ready_slots, self._live_slots, self._scratch)
        lengths = (requests.prompt_tokens, requests.output_tokens)
        engines.serve(*state, *slots, requests.time_s, *lengths, is_scored, until_s)
        self.now_s = until_s

    def _reserve_jobs(self, arriving: int) -> None:
        needed, had = int(self._in_flight.sum()) + arriving, len(self._jobs)
        if needed > had:
            self._jobs = np.concatenate([self._jobs, np.zeros(2 * needed - had, JOB)])
            self._jobs["next"][had:] = np.arange(had + 1, len(self._jobs) + 1)
            self._jobs["next"][-1] = self._world["free_job"][0]
            self._world["free_job"] = had

    def _order(self, state: ReplicaState) -> None:
        self._ordered += 1
        name = str(self._ordered)
        taken = set(self._slots.values())
        self._slots[name] = next(slot for slot in range(len(self._engines)) if slot not in taken)
        self._replicas[name] = Replica(name, state, ordered_at_s=self.now_s)

    def _change(self, name: str, state: ReplicaState, start_s: float | None = None) -> None:
        replica = self._replicas[name]
        self._replicas[name] = replace(replica, state=state, start_s=start_s or replica.start_s)

    def _stop_drained(self) -> None:
        for replica in self._in_state(ReplicaState.DRAINING):
            slot = self._slots[replica.id]
            if self._in_flight[slot] == 0:
                released_s = self._engines["idle_since_s"][slot] + self._pool.release_s
                self._billed_s.append((replica.ordered_at_s, released_s))
                del self._replicas[replica.id], self._slots[replica.id]
                self._index()

    def _in_state(self, state: ReplicaState) -> list[Replica]:
        return [replica for replica in self._replicas.values() if replica.state is state]

    def _index(self) -> None:
        """Work out once, on a change, what every tick needs."""
        ready, starting, draining = map(
            self._in_state, (ReplicaState.READY, ReplicaState.STARTING, ReplicaState.DRAINING)
        )
        self.replicas = tuple(self._replicas.values())
        self.ready, self.starting, self.draining = len(ready), len(starting), len(draining)
        self._live_ids = tuple(replica.id for replica in ready + draining)
        self._live_slots = np.array([self._slots[name] for name in self._live_ids], np.int64)
        self._ready_slots = self._live_slots[: len(ready)]
        orders_s = [replica.ordered_at_s for replica in starting]
        self._next_ready_s = min(orders_s, default=math.inf) + self._pool.start_s
