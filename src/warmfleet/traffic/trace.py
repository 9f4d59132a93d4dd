"""Traffic as the replay takes it, whatever file it came from."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

BATCH_REQUESTS = 250_000  # the most in one batch


@dataclass(frozen=True)
class Requests:
    """Requests in order of arrival, one array a field."""

    time_s: NDArray[np.float64]  # from the trace's start
    prompt_tokens: NDArray[np.int32]  # at least 1
    output_tokens: NDArray[np.int32]  # at least 1

    def __len__(self) -> int:
        return len(self.time_s)

    def split_at(self, time_s: float) -> tuple["Requests", "Requests"]:
        """Those before a time, and the rest."""
        end = self.time_s.searchsorted(time_s)
        early = Requests(self.time_s[:end], self.prompt_tokens[:end], self.output_tokens[:end])
        return early, Requests(
            self.time_s[end:], self.prompt_tokens[end:], self.output_tokens[end:]
        )

    def followed_by(self, later: "Requests") -> "Requests":
        pairs = zip(vars(self).values(), vars(later).values(), strict=True)
        return Requests(*map(np.concatenate, pairs))


NO_REQUESTS = Requests(np.zeros(0), np.zeros(0, np.int32), np.zeros(0, np.int32))


@dataclass(frozen=True)
class Trace:
    """A stretch of traffic that is handed out in pieces, since a week of it may not fit memory."""

    duration_s: float  # no request arrives later
    origin_unix_s: float | None  # when `time_s` is zero; None if the file has no dates
    expected_requests: float  # the mean over seeds, with those that bridge gaps
    gaps_s: tuple[tuple[float, float], ...]  # from, until: the traffic here is made up
    notes: tuple[str, ...]  # assumptions worth telling the user
    batches: Callable[[], Iterator[Requests]]  # in time order, never empty, the same on every call
