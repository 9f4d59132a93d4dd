"""One pool, live: scrape and decide every tick, and tend the replicas more often than that."""

import asyncio
import logging
import sqlite3
import time
from collections import deque
from collections.abc import Awaitable, Callable

import aiohttp

from warmfleet.control.memory_format import encode_memory
from warmfleet.control.store import LoggedDecision, Store
from warmfleet.core.autoscaler import Autoscaler
from warmfleet.core.decision import Decision, Snapshot
from warmfleet.core.explain import explain, explain_alert
from warmfleet.core.pool import Pool
from warmfleet.core.readings import Readings
from warmfleet.core.replicas import Replica, ReplicaState
from warmfleet.core.samples import EngineSample
from warmfleet.core.wording import as_sentence
from warmfleet.fleets.base import Fleet, FleetView
from warmfleet.gateway.server import Gateway
from warmfleet.signals.scrape import ScrapeError, scrape

_TEND_S = 1.0
_SCRAPE_TIMEOUT_S = 5.0
_SHOWN_DECISIONS = 20
_SAVED_BYTES_A_TICK = 20_000  # two weeks of history are then rewritten every ten minutes or so

_log = logging.getLogger(__name__)


class PoolLoop:
    def __init__(
        self,
        pool: Pool,
        fleet: Fleet,
        store: Store,
        session: aiohttp.ClientSession,
        gateway: Gateway | None,
    ) -> None:
        self.pool, self.fleet = pool, fleet
        self._store, self._session, self._gateway = store, session, gateway
        self.autoscaler = Autoscaler(pool, store.memories.get((pool.model, pool.name)))
        self.view = FleetView(())
        self.decision: Decision | None = None
        self.log = deque(
            store.recent_decisions(pool.model, pool.name, _SHOWN_DECISIONS), _SHOWN_DECISIONS
        )
        self._troubles: dict[str, tuple[str, ...]] = {}  # by the step that met them
        # By id and state, so that a count from before a drain began never ends that drain.
        self._held_by_engine: dict[tuple[str, ReplicaState], float] = {}
        self._ticks_to_save = 0
        self._decided_at_s = time.monotonic()

    @property
    def problems(self) -> list[str]:
        """Sentences for the operator."""
        alerts = []
        if decision := self.decision:
            alerts = [as_sentence(explain_alert(alert, decision)) for alert in decision.alerts]
        troubles = [trouble for step in self._troubles.values() for trouble in step]
        return [*alerts, *self.view.problems, *troubles]

    @property
    def is_healthy(self) -> bool:
        """Whether decisions are still being made."""
        return time.monotonic() - self._decided_at_s < 3 * self.pool.tick_s + 2 * _SCRAPE_TIMEOUT_S

    async def start(self) -> None:
        """Adopt what is running, and decide once."""
        await self._tend()
        await self._tick()

    async def run(self) -> None:
        async with asyncio.TaskGroup() as tasks:
            tasks.create_task(self._repeat(self._tend, min(_TEND_S, self.pool.tick_s / 2)))
            tasks.create_task(self._repeat(self._tick, self.pool.tick_s))

    async def save(self) -> None:
        encoded = encode_memory(self.autoscaler.memory)
        self._ticks_to_save = len(encoded) // _SAVED_BYTES_A_TICK
        pool = self.pool
        await self._write(
            lambda: self._store.save_memory(pool.model, pool.name, encoded, time.time())
        )

    def in_flight(self) -> dict[str, float]:
        """Requests by replica, where that is known. Clients may go round the gateway."""
        relayed = self._gateway.in_flight(self.pool.model) if self._gateway else {}
        return {
            replica.id: max(held, relayed.get(replica.id, 0))
            for replica in self.view.replicas
            if (held := self._held_by_engine.get((replica.id, replica.state))) is not None
        }

    async def _repeat(self, step: Callable[[], Awaitable[None]], period_s: float) -> None:
        due_s = time.monotonic()
        while True:
            # After a pause, carry on from now: a burst of late ticks would measure nothing.
            due_s = max(due_s + period_s, time.monotonic() + period_s / 2)
            await asyncio.sleep(due_s - time.monotonic())
            try:
                await step()
            except Exception as error:  # a fault in one pool must not stop the others' traffic
                if self._report(step.__name__, f"Internal error: {error!r}."):
                    _log.exception("%s: please report this", self.pool.model)
            else:
                self._report(step.__name__)

    async def _tend(self) -> None:
        known_problems = self.view.problems
        self.view = await self.fleet.observe(time.time())
        if self.view.problems and not known_problems:
            _log.warning("%s: %s", self.pool.model, " ".join(self.view.problems))
        if self._gateway:
            ready = (each for each in self.view.replicas if each.state is ReplicaState.READY)
            self._gateway.set_replicas(self.pool.model, {each.id: each.url for each in ready})
        if self.decision:
            await self.fleet.resize(self.decision.desired, self.in_flight(), time.time())

    async def _tick(self) -> None:
        replicas, model = self.view.replicas, self.pool.model
        samples = await self._scrape_all(replicas)
        now_s = time.time()
        gateway = self._gateway.sample(model, now_s) if self._gateway else None
        pin = self._store.pins.get(model)
        snapshot = Snapshot(now_s, replicas, Readings.of(samples), gateway, pin)
        previous, self.decision = self.decision, self.autoscaler.decide(snapshot)
        self._decided_at_s = time.monotonic()
        await self._record(self.decision, previous)

    async def _scrape_all(self, replicas: tuple[Replica, ...]) -> dict[str, EngineSample]:
        started = [replica for replica in replicas if replica.state is not ReplicaState.STARTING]
        results = await asyncio.gather(*map(self._scrape, started))
        samples, held, troubles = {}, {}, {}
        for replica, result in zip(started, results, strict=True):
            if self._gateway:  # its own count stands in for an engine that gives none
                held[replica.id, replica.state] = 0.0
            if isinstance(result, ScrapeError):
                if replica.state is ReplicaState.READY:
                    troubles["scrape"] = f"Cannot read the metrics of {replica.id}: {result}."
                continue
            samples[replica.id] = result
            troubles |= {note: f"Metrics of {replica.id}: {note}." for note in result.notes}
            if result.running is not None and result.running + (result.waiting or 0) >= 0:
                held[replica.id, replica.state] = result.running + (result.waiting or 0)
        self._held_by_engine = held
        self._report("scrape", *troubles.values())
        return samples

    async def _scrape(self, replica: Replica) -> EngineSample | ScrapeError:
        timeout_s = min(_SCRAPE_TIMEOUT_S, max(self.pool.tick_s, 1))
        try:
            return await scrape(self._session, replica.url, timeout_s, time.time)
        except ScrapeError as error:
            return error

    async def _record(self, decision: Decision, previous: Decision | None) -> None:
        pool = self.pool
        for alert in set(decision.alerts).difference(previous.alerts if previous else ()):
            _log.warning("%s: %s", pool.model, as_sentence(explain_alert(alert, decision)))
        has_moved = not previous or decision.desired != previous.desired
        if has_moved or (previous and decision.reason != previous.reason):
            entry = LoggedDecision(
                decision.at_s, decision.desired, decision.reason, explain(decision)
            )
            self.log.append(entry)
            _log.log(
                logging.INFO if has_moved else logging.DEBUG, "%s: %s", pool.model, entry.reason
            )
            await self._write(lambda: self._store.log_decision(pool.model, pool.name, entry))
        self._ticks_to_save -= 1
        if self._ticks_to_save < 0:
            await self.save()

    async def _write(self, write: Callable[[], None]) -> None:
        """Off the loop that relays tokens. A full disk costs what is learned, never the fleet."""
        try:
            await asyncio.to_thread(write)
        except sqlite3.Error as error:
            self._report("store", f"Cannot save state: {error}.")
        else:
            self._report("store")

    def _report(self, step: str, *troubles: str) -> bool:
        """Replace a step's troubles. Logs them, and returns True, if it had none."""
        is_new = bool(troubles and not self._troubles.get(step))
        self._troubles[step] = troubles
        if is_new:
            _log.warning("%s: %s", self.pool.model, " ".join(troubles))
        return is_new
