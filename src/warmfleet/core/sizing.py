"""From the history of demand to a number of replicas."""

import math
from collections import deque

import numpy as np

from warmfleet.core.capacity import Capacity
from warmfleet.core.decision import Basis, Sizing
from warmfleet.core.demand import CONCURRENCY, REQUEST_RATE, UNKNOWN, Demand, known_mean
from warmfleet.core.engine_limits import EngineLimits
from warmfleet.core.estimator import BEYOND_SEEN
from warmfleet.core.forecast import Forecast, Forecaster
from warmfleet.core.history import TOP_RATE, DemandHistory
from warmfleet.core.pool import Pool
from warmfleet.core.profile import Profile
from warmfleet.core.readings import Floats

BUCKET_TICKS = 4
_LEVEL_TICKS = 8
_BACKLOG_TICKS = 40  # the time allowed for clearing a queue: 10 minutes at the default tick
_REFIT_BUCKETS = 60
_CAPACITY_TO_SATURATION = 0.85
_SLOT_USE = 0.7  # of an engine's slots, when nothing else is known about it


class Sizer:
    """Forecasts once a bucket. Between those, only the current level can raise the answer."""

    def __init__(self, history: DemandHistory, pool: Pool) -> None:
        history.rebucket(BUCKET_TICKS * pool.tick_s)
        self._history, self._tick_s = history, pool.tick_s
        # A burst may fill replicas to saturation, and leave a queue that is still in time.
        wait_s = pool.objective.first_token_s
        self._burst_weight = _CAPACITY_TO_SATURATION * pool.tick_s / (pool.tick_s + wait_s)
        self._before_outage: float | None = None
        self._recent: deque[Demand] = deque(maxlen=_LEVEL_TICKS)
        self._forecaster: Forecaster | None = None
        self._forecast: Forecast | None = None
        self._is_stale = True
        self._buckets_since_fit = 0
        self._capacity: Capacity | None = None

    def observe(self, now_s: float, demand: Demand, *, is_partial: bool) -> None:
        """Demand seen on only some replicas is news if it is higher than before, else unknown."""
        column = REQUEST_RATE if self._capacity else CONCURRENCY
        if not is_partial:
            self._before_outage = None
        elif self._before_outage is None:
            self._before_outage = known_mean([each[column] for each in self._recent])
        if self._before_outage is not None and demand[column] < self._before_outage:
            demand = UNKNOWN
        self._recent.append(demand)
        if self._history.add(now_s, demand):
            self._is_stale = True
            self._buckets_since_fit += 1

    def price(self, capacity: Capacity | None) -> None:
        """Measure demand in work from now on or, without a capacity, in requests in flight."""
        if capacity is self._capacity:
            return
        if (capacity is None) != (self._capacity is None):
            self._forecaster = None
        self._capacity, self._is_stale = capacity, True

    def level(self) -> float:
        """The demand of the last few ticks; NaN if none of them is known."""
        if self._capacity:
            _, prompt_s, output_s, context_s = self._capacity.profile.coefficients_s
            values = [p * prompt_s + o * output_s + c * context_s for p, o, c, _, _ in self._recent]
        else:
            values = [demand[CONCURRENCY] for demand in self._recent]
        return known_mean(values)

    def forecast(self, level: float, horizon_s: float, tail: float) -> Forecast | None:
        if self._is_stale:
            self._is_stale = False
            self._forecast = self._fresh_forecast(horizon_s, tail)
        made = self._forecast
        if math.isnan(level):
            return None
        if not made or level > made.upper:
            return Forecast(level, level, level)
        return Forecast(level, made.expected_peak, made.upper)

    def _fresh_forecast(self, horizon_s: float, tail: float) -> Forecast | None:
        rows = self._history.rows
        series = (
            self._work(rows, self._capacity.profile) if self._capacity else rows[:, CONCURRENCY]
        )
        if not np.isfinite(series[-2:]).any():
            return None
        if not self._forecaster or self._buckets_since_fit >= min(len(rows) / 8, _REFIT_BUCKETS):
            self._forecaster = Forecaster.fit(series, self._history.bucket_s, horizon_s)
            self._buckets_since_fit = 0
        return self._forecaster.forecast(series, tail)

    def _work(self, rows: Floats, profile: Profile) -> Floats:
        """Each bucket's work or, if more, the steady work that needs as much as its burst does."""
        work = np.asarray(rows[:, :3] @ profile.coefficients_s[1:], np.float64)
        top_rate = rows[:, TOP_RATE]
        # Capacity already allows for the bunching of random arrivals.
        burst_rate = self._burst_weight * (top_rate - 2 * np.sqrt(top_rate / self._tick_s))
        bursts = work * burst_rate / np.maximum(rows[:, REQUEST_RATE], 1e-9)
        work[:] = np.maximum(work, np.nan_to_num(bursts))
        work[1:] = np.maximum(work[1:], np.nan_to_num(bursts[:-1]))  # or smoothing would halve it
        return work


def size_by_work(
    forecast: Forecast,
    capacity: Capacity,
    *,
    trust: float,
    waiting: float,
    tick_s: float,
    is_lower_bound: bool,
) -> Sizing:
    backlog = waiting / (_BACKLOG_TICKS * tick_s)
    work_s = capacity.work_s
    replicas = capacity.replicas_for(forecast.upper + backlog * work_s, trust)
    per_replica = capacity.requests_per_s(max(replicas, 1), trust)
    rates = forecast.level / work_s, forecast.expected_peak / work_s, forecast.upper / work_s
    return Sizing(Basis.WORK, *rates, backlog, per_replica, replicas, is_lower_bound)


def size_by_concurrency(
    forecast: Forecast, limits: EngineLimits, prior: Profile | None, *, is_lower_bound: bool
) -> Sizing:
    slots, _, _ = limits.as_profile_limits(prior)
    per_replica = _SLOT_USE * slots
    if not limits.max_sequences:
        per_replica = min(per_replica, BEYOND_SEEN * max(limits.plateau, 1))
    replicas = math.ceil(forecast.upper / per_replica)
    numbers = forecast.level, forecast.expected_peak, forecast.upper, 0.0, per_replica
    return Sizing(Basis.CONCURRENCY, *numbers, replicas, is_lower_bound)
