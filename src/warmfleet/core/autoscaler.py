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
from warmfleet.core.budget import ErrorBudget, LoadShares, load_shares
from warmfleet.core.census import CensusTaker
from warmfleet.core.decision import Alert, Census, Decision, Reason, Sizing, Snapshot
from warmfleet.core.demand import REQUEST_RATE, finished_requests, offered_demand
from warmfleet.core.estimator import EngineKnowledge, Estimator
from warmfleet.core.guards import Guards, Symptoms, symptoms
from warmfleet.core.history import DemandHistory
from warmfleet.core.idleness import Idleness, is_quiet
from warmfleet.core.limits import Limiter, Wish
from warmfleet.core.misses import Misses, count_misses, quantile_range
from warmfleet.core.pool import Pool
from warmfleet.core.readings import TTFT
from warmfleet.core.samples import GatewaySample
from warmfleet.core.sizing import Sizer, size_by_concurrency, size_by_work
from warmfleet.core.start_time import StartTimes

_STALE_TICKS = 3
_RECOVERY_TICKS = 8  # slow requests are counted when they end, well after the overload
_FULL = 0.98  # of capacity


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
        self._idleness = Idleness(pool)
        self._limiter = Limiter(pool)
        self._meter = ActivityMeter()
        self._last_gateway: GatewaySample | None = None
        self._recovering_ticks = 0

    def decide(self, snapshot: Snapshot) -> Decision:
        pool, now_s = self.pool, snapshot.now_s
        engines = self._meter.measure(snapshot.readings, now_s - _STALE_TICKS * pool.tick_s)
        gateway = gateway_activity_between(self._last_gateway, snapshot.gateway)
        self._last_gateway = snapshot.gateway
        census = self._census_taker.take(snapshot, engines.ids if engines else ())
        start_s = self._census_taker.start_s

        level, is_counted = self._observe(now_s, census, engines, gateway)
        capacity = self.estimator.capacity
        load = load_shares(level, census.ready, capacity, self.memory.budget.capacity_trust)
        is_hopeless = bool(capacity and not capacity.is_attainable)
        seen = self._symptoms(engines, gateway, load, is_hopeless=is_hopeless)
        self._spend(count_misses(pool.objective, engines, gateway), load, seen)

        is_full = load.trusted > _FULL or bool(seen and seen.breach)
        is_lower_bound = not is_counted and (is_full or census.unmeasured > 0)
        sizing = self._size(level, start_s, seen, is_lower_bound=is_lower_bound)
        awake_s = self._idleness.left_s(snapshot, census, engines, gateway)
        wanted = sizing.replicas if sizing and awake_s else 0
        guard_floor = self._guards.floor(seen, census)
        breach = seen.breach if seen and guard_floor > wanted else None
        if breach:
            wanted = guard_floor
            self.memory.budget.observe_breach(load)

        # A garbled number with no traffic is only the mean of nothing.
        is_garbled = bool(engines and engines.is_garbled and not is_quiet(engines))
        is_blind = bool(census.unmeasured or census.unready or (awake_s and not sizing))
        tried = self.estimator.untried_below(sizing.demand, census.ready) if sizing else 0
        wish = Wish(wanted, tried, start_s, is_blind, is_garbled, awake_s)
        limit = self._limiter.limit(snapshot, census, wish)

        reason = Reason.UNATTAINABLE if is_hopeless else Reason.FORECAST
        reason = reason if awake_s else Reason.IDLE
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
            desired=limit.replicas if limit else wanted,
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

    def _observe(
        self,
        now_s: float,
        census: Census,
        engines: Activity | None,
        gateway: GatewayActivity | None,
    ) -> tuple[float, bool]:
        """Learn from the tick. Returns the level of demand, and whether a gateway counted it."""
        self.estimator.observe(engines, gateway)
        lengths = self.memory.engines.lengths
        demand = offered_demand(engines, gateway, lengths, self.estimator.context_tokens)
        is_counted = bool(gateway and demand[REQUEST_RATE] * gateway.span_s <= 2 * gateway.offered)
        self._sizer.price(self.estimator.capacity)
        self._sizer.observe(now_s, demand, is_partial=census.unmeasured > 0 and not is_counted)
        return self._sizer.level(), is_counted

    def _symptoms(
        self,
        engines: Activity | None,
        gateway: GatewayActivity | None,
        load: LoadShares,
        *,
        is_hopeless: bool,
    ) -> Symptoms | None:
        if not engines:
            return None
        finished = finished_requests(engines, self.memory.engines.lengths)
        seen = self.pool.objective, engines, gateway, finished
        return symptoms(*seen, is_hopeless=is_hopeless, load=load.calculated)

    def _size(
        self, level: float, start_s: float, seen: Symptoms | None, *, is_lower_bound: bool
    ) -> Sizing | None:
        pool, budget, capacity = self.pool, self.memory.budget, self.estimator.capacity
        # An order takes effect a start later, and is placed on numbers up to a tick old.
        horizon_s = start_s + pool.tick_s
        forecast = self._sizer.forecast(level, horizon_s, budget.tail(pool.objective.budget))
        if not forecast:
            return None
        if not capacity:
            limits = self.memory.engines.limits
            return size_by_concurrency(
                forecast, limits, pool.profile, is_lower_bound=is_lower_bound
            )
        return size_by_work(
            forecast,
            capacity,
            trust=budget.capacity_trust,
            waiting=seen.waiting if seen and seen.breach and seen.waiting > 0 else 0.0,
            tick_s=pool.tick_s,
            is_lower_bound=is_lower_bound,
        )

    def _spend(self, misses: Misses, load: LoadShares, seen: Symptoms | None) -> None:
        capacity, budget = self.estimator.capacity, self.memory.budget
        budget.observe(misses, self.pool.tick_s)
        if load.trusted > 1 or (self._recovering_ticks and seen and seen.breach):
            self._recovering_ticks = _RECOVERY_TICKS
        elif self._recovering_ticks:
            self._recovering_ticks -= 1
        elif capacity and capacity.is_attainable and seen:
            budget.observe_calm(misses, capacity.allowed_miss_share, load)
