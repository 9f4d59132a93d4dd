"""An engine's gauges of requests, checked against the rest of the evidence.

Engines refresh their gauges when they take a step, so after every request is aborted the gauges may
show those requests for ever. A hung engine shows the same page, and so does a cache in front of a
working one. A probe tells them apart: the hung one gives no answer, and the cached page does not
count it. Where none is sent, the gauges are stuck if no request arrives anywhere.

What is contradicted is taken out of the readings here, so no later step has to doubt a gauge.
"""

import math
from collections.abc import Set
from dataclasses import dataclass, replace

import numpy as np

from warmfleet.core.activity import paired
from warmfleet.core.decision import Doubts, Snapshot
from warmfleet.core.readings import (
    AT_S,
    DECODE_GAPS,
    FIRST_COUNTER,
    FIRST_HISTOGRAM,
    KV_USE,
    OUTPUT_TOKENS,
    QUEUE_S,
    QUEUE_WAITS,
    RUNNING,
    STEPS,
    TTFT,
    WAITING,
    Floats,
    Readings,
)
from warmfleet.core.stalls import STALL_S

_PROBE_AFTER_S, _PROBE_AFTER_TICKS = 10.0, 2
_UNWITNESSED_TICKS = 120  # with only the doubted pages to go by, which may all be cached
_PROBE_MOVES = 2  # a probe may straddle a scrape; a page that moves more often has traffic
_SHORT_WAIT = 0.25  # of the wait that a standing queue implies
_SHORT_WAIT_TICKS = 2  # fewer than a guard takes to act
_LEAP = 8  # requests
_NO_DOUBTS = Doubts()
_GAUGES, _HELD = slice(RUNNING, KV_USE + 1), slice(RUNNING, WAITING + 1)
_SIGNS_OF_WORK = [STEPS, OUTPUT_TOKENS, DECODE_GAPS, KV_USE]
_FIRST_TOKENS, _FIRST_TOKEN_S = FIRST_HISTOGRAM, FIRST_HISTOGRAM + 1  # in `_without_buckets`
_COUNTED_AS_IT_WORKS = [STEPS, DECODE_GAPS, _FIRST_TOKENS]


@dataclass(frozen=True, slots=True)
class CheckedGauges:
    """The readings as far as they are believed, and what that says of each replica."""

    readings: Readings
    doubts: Doubts = _NO_DOUBTS
    working: Set[str] = frozenset()  # whatever its page shows, it has not stalled
    hung: Set[str] = frozenset()  # it has done nothing for long, and fails a probe too
    is_in_demand: bool = True  # something other than a standing gauge shows requests


@dataclass(slots=True)
class _Suspect:
    """A replica that has shown requests and no work, and whose gauges have not changed since."""

    gauges: bytes
    still_since_s: float
    moves: int = 0  # of its counters
    has_answered: bool | None = None
    is_stuck: bool = False


class GaugeCheck:
    """Call `check` with each tick's snapshot, and probe the replicas that it asks for."""

    def __init__(self, tick_s: float) -> None:
        self._probe_after_s = max(_PROBE_AFTER_S, _PROBE_AFTER_TICKS * tick_s)
        # Half a stall, so that gauges are found stuck before they would mark one.
        self._witnessed_s = max(STALL_S / 2, 2 * self._probe_after_s)
        self._unwitnessed_s = max(_UNWITNESSED_TICKS * tick_s, 1.5 * STALL_S)
        self._earlier: Readings | None = None
        self._believed: dict[str, Floats] = {}  # running and waiting, where those were corrected
        self._suspects: dict[str, _Suspect] = {}
        self._false_queues: dict[str, float] = {}  # the part of the gauge that is no queue
        self._short_wait_ticks: dict[str, int] = {}
        self._demand_s = math.inf  # when requests were last seen

    def check(self, snapshot: Snapshot, has_arrivals: bool = False) -> CheckedGauges:
        """`has_arrivals` is the word of a gateway."""
        readings, now_s = snapshot.readings, snapshot.now_s
        earlier, self._earlier = self._earlier or readings, readings
        has_doubts = self._suspects or self._false_queues or self._believed
        if not has_doubts and _is_plainly_working(earlier, readings):
            self._demand_s, self._short_wait_ticks = now_s, {}
            return CheckedGauges(readings)
        ids, before, after = paired(_without_buckets(earlier), _without_buckets(readings))
        has_moved = ((after != before) & np.isfinite(after))[:, FIRST_COUNTER:].any(axis=1)
        has_work = has_moved.any() or (after[:, _HELD] > before[:, _HELD]).any()
        if has_work or has_arrivals or snapshot.held or snapshot.is_relaying:
            self._demand_s = now_s
        self._demand_s = min(self._demand_s, now_s)  # the clock may have been set back
        self._check_queues(ids, before, after)

        is_still = ~has_moved & (after[:, RUNNING] + after[:, WAITING] > 0)
        if not (has_doubts or self._false_queues or is_still.any()):
            return CheckedGauges(readings)
        is_still &= np.isfinite(after[:, _SIGNS_OF_WORK]).any(axis=1)  # a gauge alone may repeat
        believed = {}
        for row, name in enumerate(ids):
            self._follow(name, before[row], after[row], has_moved[row], is_still[row])
            if is_still[row] and np.isfinite(after[row, _COUNTED_AS_IT_WORKS]).any():
                was_held = self._believed.get(name, before[row, _HELD])
                believed[name] = _without_rise(was_held, after[row, _HELD])
        return self._judged(snapshot, believed)

    def _follow(
        self, name: str, before: Floats, after: Floats, has_moved: bool, is_still: bool
    ) -> None:
        suspect, gauges = self._suspects.pop(name, None), after[_GAUGES].tobytes()
        if suspect and suspect.gauges == gauges:
            if has_moved:
                suspect.still_since_s, suspect.moves = after[AT_S], suspect.moves + 1
                suspect.has_answered = suspect.has_answered or None
            if suspect.is_stuck or suspect.moves <= _PROBE_MOVES:
                self._suspects[name] = suspect
        elif is_still:
            since = before if before[_GAUGES].tobytes() == gauges else after
            self._suspects[name] = _Suspect(gauges, since[AT_S])

    def _check_queues(self, ids: tuple[str, ...], before: Floats, after: Floats) -> None:
        """A queue that stands through a tick makes those served wait (Little's law)."""
        earlier, self._short_wait_ticks = self._short_wait_ticks, {}
        for row in np.flatnonzero(after[:, WAITING] > 0).tolist():
            name, was, now = ids[row], before[row].tolist(), after[row].tolist()
            count, total = _FIRST_TOKENS, _FIRST_TOKEN_S
            if math.isnan(now[count]):
                count, total = QUEUE_WAITS, QUEUE_S
            served, waited_s = now[count] - was[count], now[total] - was[total]
            # A real burst also takes the free slots. One that does not is doubted for a tick.
            is_leap = (
                now[WAITING] - was[WAITING] > 2 * now[RUNNING] + _LEAP
                and now[RUNNING] <= 1.5 * was[RUNNING] + 2
            )
            queue = now[WAITING] if is_leap else min(was[WAITING], now[WAITING])
            ticks = earlier.get(name, 0)
            if served > 0 and waited_s >= 0 and 0 < queue < math.inf:
                implied_s = (now[AT_S] - was[AT_S]) * min(queue, served)
                ticks = ticks + 1 if waited_s < _SHORT_WAIT * implied_s else 0
                if ticks >= (1 if is_leap else _SHORT_WAIT_TICKS):
                    self._false_queues[name] = queue
                elif not ticks:
                    self._false_queues.pop(name, None)
            elif 0 < ticks < _SHORT_WAIT_TICKS:  # nobody was served, as a real queue would have it
                ticks = 0
                self._false_queues.pop(name, None)
            self._short_wait_ticks[name] = ticks

    def _judged(self, snapshot: Snapshot, believed: dict[str, Floats]) -> CheckedGauges:
        readings, present = snapshot.readings, {each.id for each in snapshot.replicas}
        present -= readings.asleep
        self._suspects = {name: each for name, each in self._suspects.items() if name in present}
        self._false_queues = {name: n for name, n in self._false_queues.items() if name in present}
        values, quiet_s = readings.values.copy(), snapshot.now_s - self._demand_s
        rows = list(zip(readings.ids, values, strict=True))
        idle = sum(name in present and not row[_HELD].any() for name, row in rows)
        # A gateway speaks for every replica.
        witnesses = 1.0 if snapshot.gateway else idle / max(len(rows), 1)
        to_probe, empty, working, hung = [], [], set(), set()
        for name, row in rows:
            if suspect := self._suspects.get(name):
                suspect.has_answered = snapshot.probes.get(name, suspect.has_answered)
                still_s = row[AT_S] - suspect.still_since_s
                if not suspect.is_stuck and self._is_stuck(suspect, still_s, quiet_s, witnesses):
                    suspect.is_stuck, self._false_queues[name] = True, row[WAITING]
                if suspect.is_stuck or suspect.has_answered:
                    working.add(name)
                if still_s >= self._probe_after_s and name not in working:
                    to_probe.append(name)
                if still_s >= self._probe_after_s and suspect.is_stuck:
                    empty.append(name)
                if still_s >= STALL_S and suspect.has_answered is False and not suspect.is_stuck:
                    hung.add(name)
            if name in self._false_queues:
                self._false_queues[name] = false = min(self._false_queues[name], row[WAITING])
                row[WAITING] -= false
            if name in believed:
                row[_HELD] = np.minimum(row[_HELD], believed[name])
            if suspect and suspect.is_stuck:
                row[_GAUGES] *= 0
        self._false_queues = {name: n for name, n in self._false_queues.items() if n > 0}
        gauges = zip(readings.ids, values[:, _HELD], readings.values[:, _HELD], strict=True)
        self._believed = {name: held for name, held, shown in gauges if (held < shown).any()}
        stuck = {name for name, each in self._suspects.items() if each.is_stuck}
        stuck |= {
            name
            for name in self._false_queues
            if self._short_wait_ticks.get(name, 0) > _SHORT_WAIT_TICKS
        }
        doubts = Doubts(tuple(to_probe), tuple(sorted(stuck)), tuple(empty))
        is_in_demand = quiet_s < self._witnessed_s
        return CheckedGauges(replace(readings, values=values), doubts, working, hung, is_in_demand)

    def _is_stuck(
        self, suspect: _Suspect, still_s: float, quiet_s: float, witnesses: float
    ) -> bool:
        """`witnesses` is the share of the replicas that are idle, and would show any arrival."""
        if suspect.has_answered is False:
            return False
        if suspect.has_answered and suspect.moves:  # it takes steps, and none for these requests
            return still_s >= self._probe_after_s
        if suspect.has_answered and witnesses < 0.5:  # the page left out the probe: it is frozen
            return False
        return min(still_s, quiet_s) >= (self._witnessed_s if witnesses else self._unwitnessed_s)


def _is_plainly_working(earlier: Readings, later: Readings) -> bool:
    """Every engine wrote tokens, and none has a queue. Most ticks of a replay end here."""
    if not later.ids or earlier.ids != later.ids or later.values[:, WAITING].any():
        return False
    return bool((later.values[:, OUTPUT_TOKENS] > earlier.values[:, OUTPUT_TOKENS]).all())


def _without_rise(before: Floats, after: Floats) -> Floats:
    """New requests count once the engine works. One is kept, so that it is not taken for idle."""
    held: Floats = np.minimum(before, after)
    if not held.any():
        held[0 if after[0] > 0 else 1] = 1
    return held


def _without_buckets(readings: Readings) -> Readings:
    """The plain numbers, and then the count and sum of first tokens, whatever the layout."""
    stop = readings.layout.spans[TTFT].stop
    values = readings.values[:, :FIRST_HISTOGRAM], readings.values[:, stop - 2 : stop]
    return Readings(readings.ids, np.concatenate(values, axis=1), readings.layout)
