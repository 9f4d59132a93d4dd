"""From the wanted count to the desired one: the highest floor, within bounds, unless pinned."""

from collections import deque

from warmfleet.core.decision import Limit, Reason, Snapshot
from warmfleet.core.pool import Pool

_LEAST_HOLD_TICKS = 8


class RecentNeed:
    """The most replicas wanted lately.

    Giving up a replica and taking it back costs a start and a release. Keeping it for that long
    first can never cost more than twice what knowing the future would (the ski-rental rule).
    """

    def __init__(self) -> None:
        self._needs: deque[tuple[float, int, Reason]] = deque()  # counts falling, times rising

    def add(self, now_s: float, replicas: int, reason: Reason = Reason.RECENT_NEED) -> None:
        while self._needs and self._needs[-1][1] <= replicas:
            self._needs.pop()
        self._needs.append((now_s, replicas, reason))

    def hold(self, now_s: float, window_s: float, standing: int) -> Limit:
        """The floor that the window sets. It keeps replicas, and never orders one."""
        while len(self._needs) > 1 and now_s - self._needs[0][0] >= window_s:
            self._needs.popleft()
        at_s, replicas, reason = self._needs[0]
        if at_s > now_s:  # the clock was set back
            at_s = now_s
            self._needs[0] = at_s, replicas, reason
        return Limit(reason, min(replicas, standing), seconds=at_s + window_s - now_s)


def hold_window_s(pool: Pool, start_s: float) -> float:
    return max(start_s + pool.release_s, _LEAST_HOLD_TICKS * pool.tick_s)


def schedule_floors(pool: Pool, snapshot: Snapshot, start_s: float, standing: int) -> list[Limit]:
    now_s = snapshot.epoch_s + snapshot.now_s
    # The next tick would be too late for a window that opens in under this.
    lead_s = start_s + pool.tick_s
    floors = []
    for schedule in pool.schedules:
        opening_s = schedule.opening_s(now_s, lead_s + start_s + pool.release_s)
        if opening_s is not None:
            # A little earlier still, replicas are kept for it but not yet ordered.
            is_due = opening_s < now_s + lead_s
            replicas = schedule.replicas if is_due else min(schedule.replicas, standing)
            floors.append(Limit(Reason.SCHEDULE, replicas, schedule.name, opening_s - now_s))
    return floors


def binding_limit(pool: Pool, snapshot: Snapshot, wanted: int, floors: list[Limit]) -> Limit | None:
    """The limit that sets the count, or None if the wanted count stands."""
    if (pin := snapshot.pin) and snapshot.now_s < pin.until_s:
        pinned = min(max(pin.replicas, pool.min_replicas), pool.max_replicas)
        return Limit(Reason.PIN, pinned, seconds=pin.until_s - snapshot.now_s)
    minimum = Limit(Reason.MINIMUM, pool.min_replicas)
    highest = max([minimum, *floors], key=lambda floor: floor.replicas)
    if max(wanted, highest.replicas) > pool.max_replicas:
        return Limit(Reason.MAXIMUM, pool.max_replicas)
    return highest if highest.replicas > wanted else None
