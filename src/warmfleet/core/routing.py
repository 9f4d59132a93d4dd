"""Which replica takes a request. The gateway calls this source, and the replay compiles it."""

from typing import Protocol


class Counts(Protocol):
    """A list in the gateway, an array in the replay."""

    def __getitem__(self, index: int, /) -> int: ...


def least_loaded(in_flight: Counts, count: int, turn: int) -> int:
    """The index of the fewest requests among the first `count` replicas.

    Ties go to the first at or after `turn`, so that a caller who counts its requests spreads
    light traffic instead of piling it on one replica.
    """
    best = index = turn % count
    fewest = in_flight[best]
    for _ in range(count - 1):
        index = index + 1 if index + 1 < count else 0
        if in_flight[index] < fewest:
            best, fewest = index, in_flight[index]
    return best
