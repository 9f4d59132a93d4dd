"""Play a trace against a modelled fleet, a tick at a time, and score the result."""

import math
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from warmfleet.core.autoscaler import Autoscaler
from warmfleet.core.capacity import Capacity
from warmfleet.core.decision import Alert, Decision, Snapshot
from warmfleet.core.lengths import Mix, lengths_of
from warmfleet.core.pool import Pool
from warmfleet.core.profile import Profile
from warmfleet.errors import InputError
from warmfleet.replay.fleet import ModelledFleet
from warmfleet.traffic.trace import Requests, Trace

MOST_TICKS = 5_000_000
_FIRST_MINUTES_S = 300


@dataclass(frozen=True, kw_only=True)
class Setup:
    """What is replayed, apart from the traffic."""

    pool: Pool
    profile: Profile  # of the modelled engines
    skip_s: float = 0.0
    learn: bool = False  # the autoscaler is not shown the profile
    gateway: bool = False  # it is shown a gateway's exact counts
    fixed_replicas: int | None = None  # instead of the autoscaler


@dataclass
class Outcome:
    """The scored part of a replay. The timeline and the changes cover all of it."""

    requests: int = 0
    met: int = 0
    replica_hours: float = 0.0
    hours: float = 0.0
    timeline: list[tuple[float, int, int, int]] = field(default_factory=list)
    changes: list[Decision] = field(default_factory=list)  # those that moved the desired count
    alert_ticks: Counter[Alert] = field(default_factory=Counter)
    alerts: dict[Alert, Decision] = field(default_factory=dict)  # the neediest to raise each

    @property
    def attainment(self) -> float:
        return self.met / self.requests if self.requests else 1.0


def replay(
    trace: Trace, setup: Setup, on_progress: Callable[[float], None] = lambda share: None
) -> Outcome:
    pool = setup.pool
    _check(trace, setup)
    fleet = ModelledFleet(pool, setup.profile, setup.fixed_replicas or _first_count(trace, setup))
    autoscaler = None
    if setup.fixed_replicas is None:
        schedules = () if trace.origin_unix_s is None else pool.schedules
        prior = None if setup.learn else setup.profile
        autoscaler = Autoscaler(replace(pool, profile=prior, schedules=schedules))

    outcome = Outcome(hours=(trace.duration_s - setup.skip_s) / 3600)
    readings, desired = fleet.readings(), fleet.ready
    for requests, is_scored, until_s in _ticks(trace, pool.tick_s, setup.skip_s):
        if autoscaler:
            gateway = fleet.gateway_sample() if setup.gateway else None
            epoch_s = trace.origin_unix_s or 0.0
            snapshot = Snapshot(fleet.now_s, fleet.replicas, readings, gateway, epoch_s=epoch_s)
            readings = fleet.readings()  # seen a tick late, as through Prometheus
            decision = autoscaler.decide(snapshot)
            if decision.desired != desired:
                outcome.changes.append(decision)
            if fleet.now_s >= setup.skip_s:
                for alert in decision.alerts:
                    outcome.alert_ticks[alert] += 1
                    worst = outcome.alerts.get(alert, decision)
                    outcome.alerts[alert] = max(worst, decision, key=lambda each: each.wanted)
            desired = decision.desired
            fleet.resize(desired)
        outcome.timeline.append((fleet.now_s, fleet.ready, fleet.starting, fleet.draining))
        fleet.serve(requests, is_scored, until_s)
        if len(outcome.timeline) % 128 == 0:
            on_progress(until_s / trace.duration_s)
    fleet.finish()
    outcome.requests, outcome.met = fleet.score
    outcome.replica_hours = fleet.replica_hours(setup.skip_s)
    on_progress(1.0)
    return outcome


def _check(trace: Trace, setup: Setup) -> None:
    if setup.skip_s > 0 and setup.skip_s >= trace.duration_s:
        raise InputError(
            f"--skip is {setup.skip_s / 3600:.3g} h but the trace lasts only "
            f"{trace.duration_s / 3600:.3g} h, so nothing would be scored. Skip less."
        )
    if (ticks := trace.duration_s / setup.pool.tick_s) > MOST_TICKS:
        raise InputError(
            f"The trace lasts {ticks:,.0f} ticks of {setup.pool.tick_s:g} s, and a replay takes "
            f"at most {MOST_TICKS:,}. Use a longer `tick` or a shorter trace."
        )


def _first_count(trace: Trace, setup: Setup) -> int:
    """Enough replicas for the first minutes, as if the fleet had been running before."""
    pool, span_s = setup.pool, min(_FIRST_MINUTES_S, max(trace.duration_s, setup.pool.tick_s))
    first, _, _ = next(_ticks(trace, span_s, 0))
    if not len(first):
        return pool.min_replicas
    mix = Mix(lengths_of(first.prompt_tokens), lengths_of(first.output_tokens))
    capacity = Capacity(setup.profile, mix, pool.objective)
    needed = capacity.replicas_for(len(first) / span_s * capacity.work_s)
    return min(max(needed, pool.min_replicas), pool.max_replicas)


def _ticks(
    trace: Trace, tick_s: float, skip_s: float
) -> Iterator[tuple[Requests, NDArray[np.bool_], float]]:
    """Each tick's requests, which of them are scored, and the time at which the tick ends."""
    batches = trace.batches()
    gap_edges_s = np.ravel(trace.gaps_s)
    kinds = (np.float64, np.int32, np.int32, np.bool_)
    held: list[NDArray[Any]] = [np.zeros(0, kind) for kind in kinds]
    count = max(math.ceil(trace.duration_s / tick_s), 1)
    for tick in range(1, count + 1):
        before_s = tick * tick_s if tick < count else math.inf
        while (not len(held[0]) or held[0][-1] < before_s) and (batch := next(batches, None)):
            is_in_gap = gap_edges_s.searchsorted(batch.time_s, side="right") % 2 == 1
            is_scored = (batch.time_s >= skip_s) & ~is_in_gap
            columns = (batch.time_s, batch.prompt_tokens, batch.output_tokens, is_scored)
            held = [np.concatenate(pair) for pair in zip(held, columns, strict=True)]
        end = held[0].searchsorted(before_s)
        *columns_now, is_scored = (column[:end] for column in held)
        held = [column[end:] for column in held]
        yield Requests(*columns_now), is_scored, min(before_s, trace.duration_s)
