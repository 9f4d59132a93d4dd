"""Requests whose clients left after the first token. vLLM counts no finish for them.

First tokens less finishes are those that have left plus those still decoding, and the gauge of
running requests also holds those in prefill. So the number that have left is known within a range,
and it is raised only when it falls below that range: where nobody leaves, it never moves.
"""

import math

import numpy as np

from warmfleet.core.readings import (
    DECODE_GAPS,
    FINISHED,
    OUTPUT_TOKENS,
    PROMPT_TOKENS,
    RUNNING,
    TTFT,
    Floats,
    Layout,
)

_ROUNDING = 1e-6


class DepartureCounter:
    """Keeps each replica's total, to difference the next against."""

    def __init__(self) -> None:
        self._totals: dict[str, float] = {}

    def count(self, ids: tuple[str, ...], layout: Layout, before: Floats, after: Floats) -> float:
        """Those that left between the two readings."""
        first_tokens = layout.count_column(TTFT)
        most = after[:, first_tokens] - after[:, FINISHED]
        least = most - after[:, RUNNING]
        earlier, self._totals, departures = self._totals, {}, 0.0
        # An engine may count a finish with no first token, which makes the total negative.
        rows = range(len(ids)) if earlier else np.flatnonzero((least > _ROUNDING) | (most < 0))
        for row in rows:
            was_most = before[row, first_tokens] - before[row, FINISHED]
            total = earlier.get(ids[row], max(was_most - before[row, RUNNING], 0))
            total = min(total, was_most)
            change = after[row] - before[row]
            if not math.isfinite(least[row] + total):
                continue
            # First tokens that no other counter bears out are not requests.
            signs = change[[PROMPT_TOKENS, OUTPUT_TOKENS, DECODE_GAPS]]
            possible = np.fmax.reduce(signs, initial=0) + before[row, RUNNING]
            if least[row] - total > _ROUNDING and least[row] - total <= possible:
                departures += float(least[row] - total)
            if abs(total := min(max(total, least[row]), most[row])) > _ROUNDING:
                self._totals[ids[row]] = total
        return departures
