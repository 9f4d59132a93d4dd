"""How long a replica takes from the order to ready: measured, once one has been seen to start."""

from dataclasses import dataclass, field

_KEPT_STARTS = 8


@dataclass
class StartTimes:
    recent_s: list[float] = field(default_factory=list)

    def add(self, start_s: float) -> None:
        self.recent_s = [*self.recent_s, start_s][-_KEPT_STARTS:]

    def lead_s(self, guess_s: float) -> float:
        """The upper quartile: a late replica costs misses, an early one only a little money."""
        if not self.recent_s:
            return guess_s
        return sorted(self.recent_s)[round(0.75 * (len(self.recent_s) - 1))]
