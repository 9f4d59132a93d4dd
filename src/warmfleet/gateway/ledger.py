"""How each request is judged, and one model's counts of them."""

import enum
import sys

from warmfleet.core.buckets import LENGTH_EDGES, REQUEST_EDGES_S, TOKEN_GAP_EDGES_S, TTFT_EDGES_S
from warmfleet.core.objective import Objective, is_met, time_per_output_token_s
from warmfleet.core.samples import GatewaySample, Tally
from warmfleet.gateway.api import Call
from warmfleet.gateway.replies import Reply


class Outcome(enum.StrEnum):
    MET = "met"
    LATE = "late"  # whole, but outside the objective
    FAILED = "failed"  # an engine's error, or a reply that was cut
    REFUSED = "refused"  # no replica took it
    ABANDONED_LATE = "abandoned_late"  # the client left a request that had already missed
    ABANDONED = "abandoned"
    INVALID = "invalid"  # the engine turned the request itself down


_MISSES = (Outcome.LATE, Outcome.FAILED, Outcome.REFUSED, Outcome.ABANDONED_LATE)


class Ledger:
    """A request is counted in `offered` on arrival, and under exactly one outcome at its end."""

    def __init__(self, objective: Objective) -> None:
        self._limits_s = objective.limits_s
        self.offered = 0
        self.retries = 0
        self._presumed_met = 0
        self.outcomes = dict.fromkeys(Outcome, 0)
        self.prompt_lengths = Tally(LENGTH_EDGES)
        self.output_lengths = Tally(LENGTH_EDGES)
        self.ttft_s = Tally(TTFT_EDGES_S)
        self.first_answer_s = Tally(TTFT_EDGES_S)
        self.tpot_s = Tally(TOKEN_GAP_EDGES_S)
        self.latency_s = Tally(REQUEST_EDGES_S)

    def record(self, outcome: Outcome, reply: Reply) -> None:
        self.outcomes[outcome] += 1
        if reply.first_token_s is not None:
            self.ttft_s.observe(reply.first_token_s)
        if reply.first_answer_s is not None:
            self.first_answer_s.observe(reply.first_answer_s)

    def record_whole(self, call: Call, reply: Reply, latency_s: float) -> None:
        ttft_s = reply.first_token_s
        if reply.output_tokens is not None:
            tokens = reply.output_tokens // max(reply.choices, 1)  # choices are written in parallel
        elif call.streamed:
            tokens = reply.token_events // max(reply.choices, 1)
        else:
            tokens = _most_tokens(call)

        met = self._could_meet(call, ttft_s, latency_s, tokens)
        self.record(Outcome.MET if met else Outcome.LATE, reply)
        self._presumed_met += met and ttft_s is None and tokens > 1
        self.latency_s.observe(latency_s)
        if ttft_s is not None and tokens > 1:
            self.tpot_s.observe(time_per_output_token_s(ttft_s, latency_s, tokens))
        if reply.prompt_tokens is not None and reply.output_tokens is not None:
            self.prompt_lengths.observe(reply.prompt_tokens)
            self.output_lengths.observe(reply.output_tokens)

    def record_abandoned(self, call: Call, reply: Reply, elapsed_s: float) -> None:
        """It had already missed if even its longest answer, delivered now, would be late."""
        in_time = self._could_meet(call, reply.first_token_s, elapsed_s, _most_tokens(call))
        self.record(Outcome.ABANDONED if in_time else Outcome.ABANDONED_LATE, reply)

    def sample(self, now_s: float) -> GatewaySample:
        return GatewaySample(
            at_s=now_s,
            offered=self.offered,
            met=self.outcomes[Outcome.MET],
            presumed_met=self._presumed_met,
            invalid=self.outcomes[Outcome.INVALID],
            missed=sum(self.outcomes[outcome] for outcome in _MISSES),
            prompt_lengths=self.prompt_lengths.histogram(),
            output_lengths=self.output_lengths.histogram(),
        )

    def _could_meet(self, call: Call, ttft_s: float | None, latency_s: float, tokens: int) -> bool:
        if ttft_s is None:
            # A reply in one piece hides its first token, so it gets the time that a stream of
            # its length would have had: the first token is taken to have come at the limit.
            hidden = not call.streamed and tokens > 1
            ttft_s = min(latency_s, self._limits_s[0]) if hidden else latency_s
        tpot_s = time_per_output_token_s(ttft_s, latency_s, tokens)
        return is_met(ttft_s, tpot_s, latency_s, self._limits_s)


def _most_tokens(call: Call) -> int:
    return sys.maxsize if call.max_output_tokens is None else call.max_output_tokens
