"""The error budget's two corrections.

Misses steer too late to set the margin, so the forecast's errors do that, and misses only adjust:

- Budget left unspent over the last day lets the forecast use a lower quantile, and overspending
  makes it use a higher one.
- Misses at a load that the profile calls safe are not the forecast's fault. They lower the
  capacity that is counted on, until they stop.
"""

from dataclasses import dataclass, field

from warmfleet.core.misses import Misses

_MEMORY_S = 86_400
_AIM = 0.7  # of the budget; the rest is kept for the spike that no forecast sees
_NEUTRAL_TAIL = 3.0  # in budgets: demand above the forecast fails only some requests
_MOST_TRIM, _MOST_TAIL = 8.0, 0.4

_CALM_MEMORY_TICKS = 80
_LEAST_TRUST = 0.5
_TRUST_STEP = 0.0004  # a tick, for each budget's worth of misses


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

    def observe_calm(self, misses: Misses, allowed_share: float, share_of_capacity: float) -> None:
        """Count a tick at a load that should have been safe."""
        self.calm.add(misses, 1 - 1 / _CALM_MEMORY_TICKS)
        # One request of grace, so that a single miss in light traffic is not a trend.
        excess = min(self.calm.certain / (allowed_share * self.calm.requests + 1) - 1, 4)
        if excess > 0 and (misses.certain == 0 or share_of_capacity < _LEAST_TRUST):
            return  # it is over, or load is not the cause
        step = _TRUST_STEP * excess if excess > 0 else _TRUST_STEP * excess / 4
        self.capacity_trust = min(max(self.capacity_trust - step, _LEAST_TRUST), 1.0)
