"""One decision a tick: observe, forecast, size, limit, explain.

The live controller and the replay both call `Autoscaler.decide`, and nothing else. It reads no
clock and does no I/O, so the same snapshots always give the same decisions.
"""

import math
from dataclasses import dataclass, field

from warmfleet.core.activity import (
    Activity,
    ActivityMeter,
    GatewayActivity,
    gateway_activity_between,
)
from warmfleet.core.budget import ErrorBudget, LoadShares
from warmfleet.core.capacity import Capacity
from warmfleet.core.census import CensusTaker
from warmfleet.core.decision import Alert, Census, Decision, Limit, Reason, Sizing, Snapshot
from warmfleet.core.demand import REQUEST_RATE, offered_demand
from warmfleet.core.estimator import EngineKnowledge, Estimator
from warmfleet.core.guards import Guards, Symptoms, symptoms
from warmfleet.core.history import DemandHistory
from warmfleet.core.limits import RecentNeed, binding_limit, hold_window_s, schedule_floors
from warmfleet.core.misses import Misses, count_misses, quantile_range
from warmfleet.core.pool import Pool
from warmfleet.core.readings import FINISHED, TTFT
from warmfleet.core.samples import GatewaySample
from warmfleet.core.sizing import Sizer, size_by_concurrency, size_by_work
from warmfleet.core.start_time import StartTimes

_STALE_TICKS = 3
_RECOVERY_TICKS = 8  # slow requests are counted when they end, well after the overload
_LOADED, _FULL = 0.5, 0.98  # of capacity


@dataclass
class Memory:
    """All that is worth keeping across a restart."""

    engines: EngineKnowledge = field(default_factory=EngineKnowledge)
    history: DemandHistory = field(default_factory=DemandHistory)
    starts: StartTimes = field(default_factory=StartTimes)
    budget: ErrorBudget = field(default_factory=ErrorBudget)


class Autoscaler:
    """Decides for one pool, and updates `memory` as it does."""

    def __init__(self, pool: Pool, memory: Memory | None = None) -> None:
        self.pool = pool
        self.memory = memory or Memory()
        self.estimator = Estimator(pool, self.memory.engines)
        self._sizer = Sizer(self.memory.history, pool)
        self._census_taker = CensusTaker(self.memory.starts, pool.start_s, pool.tick_s)
        self._guards = Guards()
        self._recent_need = RecentNeed()
        self._meter = ActivityMeter()
        self._last_gateway: GatewaySample | None = None
        self._load = _load_shares(math.nan, 0, None, 1.0)
        self._desired = self._recovering_ticks = 0

    def decide(self, snapshot: Snapshot) -> Decision:
        pool, now_s = self.pool, snapshot.now_s
        is_first = not self._desired
        engines = self._meter.measure(snapshot.readings, now_s - _STALE_TICKS * pool.tick_s)
        gateway = gateway_activity_between(self._last_gateway, snapshot.gateway)
        self._last_gateway = snapshot.gateway
        census = self._census_taker.take(snapshot, engines.ids if engines else ())
        start_s = self._census_taker.start_s

        sizing, seen = self._size(now_s, start_s, census, engines, gateway)
        wanted = sizing.replicas if sizing else 0
        guard_floor = self._guards.floor(seen, census.ready, census.starting - census.overdue)
        breach = seen.breach if seen and guard_floor > wanted else None
        if breach:
            wanted = guard_floor
            self.memory.budget.observe_breach(self._load)

        # A garbled number with no traffic is only the mean of nothing.
        is_garbled = bool(engines and engines.is_garbled and not _is_idle(engines))
        is_blind = bool(census.unmeasured or census.unready or is_garbled or not sizing)
        standing = max(census.current, self._desired)
        # What is needed is unknown at first and during an outage, so a whole hold follows both.
        if is_first:
            self._recent_need.add(now_s, standing, Reason.ADOPTED)
        elif census.silent or is_garbled:
            self._recent_need.add(now_s, standing)
        if sizing and (tried := self.estimator.untried_below(sizing.demand, census.ready)) > wanted:
            self._recent_need.add(now_s, tried, Reason.UNTRIED)
        self._recent_need.add(now_s, wanted)
        floors = schedule_floors(pool, snapshot, start_s, standing)
        if is_blind and not is_first:
            floors.append(Limit(Reason.BLIND, standing))
        floors.append(self._recent_need.hold(now_s, hold_window_s(pool, start_s), standing))
        limit = binding_limit(pool, snapshot, wanted, floors)
        self._desired = limit.replicas if limit else wanted

        capacity = self.estimator.capacity
        is_hopeless = bool(capacity and not capacity.is_attainable)
        reason = Reason.UNATTAINABLE if is_hopeless else Reason.FORECAST
        alerts = {
            Alert.BLIND: census.silent,
            Alert.GARBLED: is_garbled,
            Alert.UNREADY: census.unready,
            Alert.STUCK_STARTING: census.overdue,
            Alert.CAPPED: wanted > pool.max_replicas,
            Alert.UNATTAINABLE: is_hopeless,
        }
        ttft = engines.histogram(TTFT) if engines else None
        return Decision(
            at_s=now_s,
            desired=self._desired,
            wanted=wanted,
            reason=limit.reason if limit else breach.guard if breach else reason,
            census=census,
            start_s=start_s,
            sizing=sizing,
            breach=breach,
            limit=limit,
            alerts=tuple(alert for alert, is_raised in alerts.items() if is_raised),
            lone_miss_share=capacity.lone_miss_share if capacity else 0.0,
            queue_wait_s=seen.queue_wait_s if seen else math.nan,
            kv_use=engines.kv_use if engines else math.nan,
            ttft_range_s=quantile_range(ttft, pool.objective.attainment) if ttft else None,
        )

    def _size(
        self,
        now_s: float,
        start_s: float,
        census: Census,
        engines: Activity | None,
        gateway: GatewayActivity | None,
    ) -> tuple[Sizing | None, Symptoms | None]:
        pool, known, budget = self.pool, self.memory.engines, self.memory.budget
        self.estimator.observe(engines, gateway)
        capacity = self.estimator.capacity
        demand = offered_demand(engines, gateway, known.lengths, self.estimator.context_tokens)
        is_counted = bool(gateway and gateway.offered)
        is_partial = bool(census.unmeasured) and not is_counted
        self._sizer.price(capacity)
        self._sizer.observe(now_s, demand, is_partial=is_partial)
        level = self._sizer.level()

        load = self._load = _load_shares(level, census.ready, capacity, budget.capacity_trust)
        seen = None
        if engines:
            seen = symptoms(
                pool.objective,
                engines,
                served_per_s=demand[REQUEST_RATE],
                is_attainable=not capacity or capacity.is_attainable,
                is_loaded=load.calculated > _LOADED,
            )
        self._spend(count_misses(pool.objective, engines, gateway), load, seen)

        # An order takes effect a start later, and is placed on numbers up to a tick old.
        tail = budget.tail(pool.objective.budget)
        forecast = self._sizer.forecast(level, start_s + pool.tick_s, tail)
        if not forecast:
            return None, seen
        is_full = load.trusted > _FULL or bool(seen and seen.breach)
        is_lower_bound = is_partial or (is_full and not is_counted)
        if not capacity:
            return size_by_concurrency(forecast, known.limits, is_lower_bound=is_lower_bound), seen
        sizing = size_by_work(
            forecast,
            capacity,
            trust=budget.capacity_trust,
            waiting=seen.waiting if seen and seen.breach and seen.waiting > 0 else 0.0,
            tick_s=pool.tick_s,
            is_lower_bound=is_lower_bound,
        )
        return sizing, seen

    def _spend(self, misses: Misses, load: LoadShares, seen: Symptoms | None) -> None:
        capacity, budget = self.estimator.capacity, self.memory.budget
        budget.observe(misses, self.pool.tick_s)
        if load.trusted > 1 or (self._recovering_ticks and seen and seen.breach):
            self._recovering_ticks = _RECOVERY_TICKS
        elif self._recovering_ticks:
            self._recovering_ticks -= 1
        elif capacity and capacity.is_attainable and seen:
            budget.observe_calm(misses, capacity.allowed_miss_share, load)


def _load_shares(work: float, ready: int, capacity: Capacity | None, trust: float) -> LoadShares:
    if not capacity:
        return LoadShares(math.nan, math.nan, can_rise=False)
    ready = max(ready, 1)
    load, trusted_load = work / ready, capacity.load(ready, trust)
    can_rise = capacity.load(ready, 1.01 * trust) > trusted_load
    return LoadShares(load / capacity.load(ready), load / trusted_load, can_rise)


def _is_idle(engines: Activity) -> bool:
    return engines.running + engines.waiting == 0 and not engines.total[FINISHED] > 0
