"""The error budget's two corrections.

Misses steer too late to set the margin, so the forecast's errors do that, and misses only adjust:

- Budget left unspent over the last day lets the forecast use a lower quantile, and overspending
  makes it use a higher one.
- Misses at a load that the profile calls safe are not the forecast's fault. They lower the
  capacity that is counted on, until they stop. A long spell without any raises it again.
"""

import math
from dataclasses import dataclass, field

from warmfleet.core.capacity import Capacity
from warmfleet.core.misses import Misses

_MEMORY_S = 86_400
_AIM = 0.7  # of the budget; the rest is kept for the spike that no forecast sees
_NEUTRAL_TAIL = 3.0  # in budgets: demand above the forecast fails only some requests
_MOST_TRIM, _MOST_TAIL = 8.0, 0.4

_CALM_MEMORY_TICKS = 80
_LEAST_TRUST, _MOST_TRUST = 0.5, 4.0
_TRUST_STEP = 0.0004  # a tick, for each budget's worth of misses
_ENOUGH_BUDGETS = 5  # requests enough for this many misses, before their absence means anything


@dataclass(frozen=True, slots=True)
class LoadShares:
    """The present load as a share of capacity: as calculated, and as corrected by trust."""

    calculated: float
    trusted: float
    can_rise: bool  # more trust would give more capacity


def load_shares(work: float, ready: int, capacity: Capacity | None, trust: float) -> LoadShares:
    if not capacity:
        return LoadShares(math.nan, math.nan, can_rise=False)
    ready = max(ready, 1)
    load, trusted_load = work / ready, capacity.load(ready, trust)
    can_rise = capacity.load(ready, 1.01 * trust) > trusted_load
    return LoadShares(load / capacity.load(ready), load / trusted_load, can_rise)


@dataclass
class ErrorBudget:
    day: Misses = field(default_factory=Misses)
    watched: float = 0.0  # the share of a day's memory that has been filled
    calm: Misses = field(default_factory=Misses)
    capacity_trust: float = 1.0

    def observe(self, misses: Misses, span_s: float) -> None:
        if misses.requests > 0:
            kept = 1 - min(span_s / _MEMORY_S, 1)
            self.day.add(misses, kept)
            self.watched = 1 - kept * (1 - self.watched)

    def tail(self, budget: float) -> float:
        """How often demand may exceed the forecast."""
        if self.day.requests <= 0:
            return min(_NEUTRAL_TAIL * budget, _MOST_TAIL)
        allowed = _AIM * budget * self.day.requests
        unspent = max(1 - self.day.possible / allowed, 0) * min(4 * self.watched, 1)
        overspent = min(max(self.day.certain / allowed - 1, 0), 1)
        return min(_NEUTRAL_TAIL * budget * _MOST_TRIM ** (unspent - overspent), _MOST_TAIL)

    def observe_calm(self, misses: Misses, allowed_share: float, load: LoadShares) -> None:
        """Count a tick at a load that should have been safe."""
        self.calm.add(misses, 1 - 1 / _CALM_MEMORY_TICKS)
        allowed, trust = allowed_share * self.calm.requests, self.capacity_trust
        # One request of grace, so that a single miss in light traffic is not a trend.
        excess = min(self.calm.certain / (allowed + 1) - 1, 4)
        if excess > 0:
            if misses.certain > 0 and load.calculated >= _LEAST_TRUST:  # else load is not the cause
                trust *= 1 - _TRUST_STEP * excess * (4 if trust > 1 else 1)
        elif trust < 1:
            trust = min(trust - _TRUST_STEP * excess / 4, 1.0)
        elif load.trusted > 0.6 and allowed > _ENOUGH_BUDGETS and self.calm.possible < allowed / 4:
            trust *= 1 + 8 * _TRUST_STEP if load.can_rise else 1
        self.capacity_trust = min(max(trust, _LEAST_TRUST), _MOST_TRUST)

    def observe_breach(self, load: LoadShares) -> None:
        """A guard had to act. If this load was thought safe, it is not from now on."""
        if load.trusted <= 1 and load.calculated >= _LEAST_TRUST:
            self.capacity_trust = max(
                min(0.95 * load.calculated, self.capacity_trust), _LEAST_TRUST
            )
