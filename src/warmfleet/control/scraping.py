"""Scrapes a pool's replicas, and keeps what that says about their requests in flight."""

import asyncio
import time
from collections import Counter
from collections.abc import Sequence

import aiohttp

from warmfleet.core.replicas import Replica, ReplicaState
from warmfleet.core.samples import EngineSample
from warmfleet.signals.scrape import ScrapeError, scrape

LONGEST_SCRAPE_S = 5.0
_MUTE_AFTER_FAILURES = 5


class Scraper:
    def __init__(self, session: aiohttp.ClientSession, tick_s: float) -> None:
        self._session = session
        self._timeout_s = min(LONGEST_SCRAPE_S, max(tick_s, 2))
        self.problems: list[str] = []
        self._failures: Counter[str] = Counter()  # in a row
        # By id and state, so that a count from before a drain began never ends that drain.
        self._held: dict[tuple[str, ReplicaState], float] = {}

    def held_by(self, replica: Replica) -> float | None:
        """Its running and waiting requests, if the last scrape told."""
        return self._held.get((replica.id, replica.state))

    def is_mute(self, replica: Replica) -> bool:
        """Whether it is no use waiting for it to tell. A busy engine may miss a scrape or two."""
        return self._failures[replica.id] >= _MUTE_AFTER_FAILURES

    async def scrape(self, replicas: Sequence[Replica]) -> dict[str, EngineSample]:
        started = [replica for replica in replicas if replica.state is not ReplicaState.STARTING]
        results = await asyncio.gather(*map(self._scrape_one, started))
        samples, held, problems = {}, {}, {}
        for replica, result in zip(started, results, strict=True):
            if isinstance(result, ScrapeError):
                if replica.state is ReplicaState.READY:
                    problems["scrape"] = f"Cannot read the metrics of {replica.id}: {result}."
                continue
            samples[replica.id] = result
            problems |= {note: f"Metrics of {replica.id}: {note}." for note in result.notes}
            if result.running is not None and result.running + (result.waiting or 0) >= 0:
                held[replica.id, replica.state] = result.running + (result.waiting or 0)
        untold = [replica.id for replica in started if (replica.id, replica.state) not in held]
        self._failures = Counter({name: self._failures[name] + 1 for name in untold})
        self._held, self.problems = held, list(problems.values())
        return samples

    async def _scrape_one(self, replica: Replica) -> EngineSample | ScrapeError:
        try:
            return await scrape(self._session, replica.url, self._timeout_s, time.time)
        except ScrapeError as error:
            return error
