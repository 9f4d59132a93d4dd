"""One model's batch requests at one gateway: sent into idle room, cancelled, and tried again."""

import asyncio
import math
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field
from time import monotonic

from warmfleet.core.filler import Filler
from warmfleet.core.tickets import Ticket, price
from warmfleet.errors import is_own_failure
from warmfleet.gateway.api import ApiError
from warmfleet.gateway.batch import lines
from warmfleet.gateway.batch.records import Batch, Result
from warmfleet.gateway.batch.worker import Held
from warmfleet.gateway.call import Call, read_call
from warmfleet.gateway.ejection import is_in_doubt
from warmfleet.gateway.exchange import WHOLE_REPLY_TIMEOUT_S
from warmfleet.gateway.fetch import Fetched, ReplyTooLargeError, fetch
from warmfleet.gateway.models import Model
from warmfleet.gateway.replicas import Replica
from warmfleet.gateway.replies import Reply
from warmfleet.gateway.verdict import Verdict

MOST_FAILURES = 6
FIRST_BACKOFF_S, _LONGEST_BACKOFF_S = 1.0, 60.0
_FEWEST_IN_HAND = 32
_MOST_IN_HAND_BYTES = 2**26
_NO_REPLY = Fetched(0, b"", Reply(), Verdict.ABORTED)


@dataclass(slots=True, eq=False, kw_only=True)
class _Errand(Ticket):
    held: Held
    call: Call
    estimate: int  # of its prompt tokens, however unlikely
    verdicts: dict[Replica, Verdict] = field(default_factory=dict)  # of those that failed it
    failures: int = 0
    rests: int = 0  # each is twice as long
    replica: Replica | None = None
    pending: asyncio.Task[None] | asyncio.TimerHandle | None = None  # its exchange, or its rest


class Sender:
    """Every line that is `add`ed ends in one call of `on_result`, unless it is `drop`ped."""

    def __init__(self, model: Model, on_result: Callable[[Result], None]) -> None:
        self._model, self._pool, self._on_result = model, model.default, on_result
        self._filler: Filler[_Errand] = Filler(self._pool.dispatcher)
        self._errands: set[_Errand] = set()
        self._ready: deque[_Errand] = deque()
        self._held_bytes = 0

    def wanted(self, line_bytes: float) -> int:
        """Enough in hand to replace those that run, and few enough to leave others theirs."""
        if not self._pool.dispatcher.targets:
            return 0
        in_hand = len(self._errands) - (running := self._pool.ledger.batch_running)
        fitting = math.ceil((_MOST_IN_HAND_BYTES - self._held_bytes) / line_bytes)
        return max(min(max(running, _FEWEST_IN_HAND) - in_hand, fitting), 0)

    def add(self, held: Held) -> None:
        batch = held.batch
        try:
            call = read_call(batch.endpoint, held.line.body)
            if too_long := self._pool.context.refusal(call):
                raise too_long
        except ApiError as error:
            self._on_result(lines.failed(batch.id, held.number, held.line, error.code, str(error)))
            return
        allowance = self._pool.dispatcher.allowance
        sequences = min(call.sequences, allowance.max_sequences)
        most = math.inf if call.max_output_tokens is None else call.max_output_tokens
        estimate = self._model.estimators[batch.tenant].estimate(call.prompt)
        errand = _Errand(
            held=held,
            call=call,
            estimate=estimate,
            prompt_tokens=self._pool.context.credible_tokens(call, estimate),
            output_tokens=min(self.output_tokens(batch), sequences * most),
            sequences=sequences,
            is_streamed=False,
        )
        price(allowance, errand, 0, monotonic())
        self._errands.add(errand)
        self._ready.append(errand)
        self._held_bytes += len(call.body)
        self._pool.batch = self

    def output_tokens(self, batch: Batch) -> float:
        """Of a mean line."""
        usual = self._pool.dispatcher.allowance.output_tokens
        return (batch.output_tokens + usual) / (batch.completed + 1)

    def drop(self, is_unwanted: Callable[[Batch], object]) -> list[Held]:
        dropped = [errand for errand in self._errands if is_unwanted(errand.held.batch)]
        for errand in dropped:
            if errand.pending:
                errand.pending.cancel()
            if errand.replica:
                self._filler.finish(errand.replica, errand, monotonic())
                self._leave(errand, is_answered=False)
            self._forget(errand)
        if dropped:
            self._ready = deque(each for each in self._ready if each in self._errands)
            self._pool.advance()
        return [errand.held for errand in dropped]

    def check_progress(self, now_s: float) -> None:
        """With no other traffic, nothing else would find a replica that has hung."""
        for replica, errands in list(self._filler.running.items()):
            oldest = next(iter(errands))
            assert oldest.replica
            allowance, silent_s = self._pool.dispatcher.allowance_of(replica), now_s - oldest.sent_s
            self._pool.ejector.note_silence(
                oldest.replica, oldest.call.route, allowance, silent_s, is_streamed=False
            )

    # Called by the pool.

    def fill(self, now_s: float) -> float:
        if self._pool.dispatcher.waiting:
            return self._filler.flush_at_s
        while self._ready:
            replica, room_s = self._filler.send(self._ready[0], now_s)
            if not isinstance(replica, Replica):
                return room_s
            errand = self._ready.popleft()
            errand.replica, errand.pending = (
                replica,
                asyncio.create_task(self._run(errand, replica)),
            )
            self._pool.replicas.take(replica)
            self._pool.ledger.batch_sent += 1
        return math.inf

    def give_way(self, now_s: float) -> bool:
        if errand := self._filler.give_way(now_s):
            self._put_back(errand)
        return errand is not None

    def evict(self, now_s: float) -> None:
        for errand in self._filler.evict(now_s):
            self._put_back(errand)

    def _put_back(self, errand: _Errand) -> None:
        assert errand.pending
        errand.pending.cancel()
        self._leave(errand, is_answered=False)
        self._ready.appendleft(errand)

    async def _run(self, errand: _Errand, replica: Replica) -> None:
        route, outcome = errand.call.route, await self._send(errand.call, replica)
        self._filler.finish(replica, errand, monotonic())
        is_answered = isinstance(outcome, Fetched) and outcome.verdict is Verdict.ANSWERED
        self._leave(errand, is_answered=is_answered)
        if isinstance(outcome, Fetched):
            self._conclude(errand, replica, outcome)
        elif isinstance(outcome, ReplyTooLargeError):
            self._fail(errand, "reply_too_large", str(outcome))
        else:
            if not is_own_failure(outcome):
                self._pool.ejector.note_unreachable(replica, route)
            self._rest(errand)
        self._pool.advance()

    @staticmethod
    async def _send(call: Call, replica: Replica) -> Fetched | OSError:
        endpoint = replica.endpoint
        try:
            async with asyncio.timeout(WHOLE_REPLY_TIMEOUT_S) as limit:
                # A healthy server may close an idle connection just as it is taken.
                idle = endpoint.take_idle()
                if idle and (fetched := await fetch(idle, endpoint, call.route, call.body)).status:
                    return fetched
                return await fetch(await endpoint.connect(), endpoint, call.route, call.body)
        except OSError as error:
            return _NO_REPLY if limit.expired() else error

    def _conclude(self, errand: _Errand, replica: Replica, fetched: Fetched) -> None:
        call, held, verdict = errand.call, errand.held, fetched.verdict
        if verdict is Verdict.WRONG_MODEL and call.model != self._model.name:  # an adapter
            verdict = Verdict.NOT_FOUND
        self._pool.ejector.note_reply(replica, call.route, verdict, errand.verdicts)
        self._pool.context.note(call, errand.estimate, verdict)
        if verdict is not Verdict.ANSWERED:
            errand.verdicts[replica] = verdict
            # What a replica does while it is known to be failing is not held against the line.
            errand.failures += verdict is not Verdict.BUSY and not replica.ejected_for
            has_peers = len(self._pool.dispatcher.targets) > 1
            most_failures = _most_failures(replica, verdict, has_peers=has_peers)
            if errand.failures < most_failures or (most_failures > 1 and replica.probing):
                self._rest(errand)
                return
        result = lines.answered(held.batch.id, held.number, held.line, fetched)
        if result.prompt_tokens:
            self._model.estimators[held.batch.tenant].correct(call.prompt, result.prompt_tokens)
        self._forget(errand)
        self._on_result(result)

    def _rest(self, errand: _Errand) -> None:
        rest_s = min(FIRST_BACKOFF_S * 2 ** min(errand.rests, 10), _LONGEST_BACKOFF_S)
        errand.rests += 1
        errand.pending = asyncio.get_running_loop().call_later(rest_s, self._retry, errand)

    def _fail(self, errand: _Errand, code: str, message: str) -> None:
        held = errand.held
        self._forget(errand)
        self._on_result(lines.failed(held.batch.id, held.number, held.line, code, message))

    def _retry(self, errand: _Errand) -> None:
        self._ready.appendleft(errand)
        self._pool.advance()

    def _leave(self, errand: _Errand, *, is_answered: bool) -> None:
        assert errand.replica
        self._pool.replicas.release(errand.replica)
        self._pool.ledger.batch_answered += is_answered
        self._pool.ledger.batch_dropped += not is_answered
        errand.replica = errand.pending = None

    def _forget(self, errand: _Errand) -> None:
        self._errands.remove(errand)
        self._held_bytes -= len(errand.call.body)
        if not self._errands:
            self._pool.batch = None


def _most_failures(replica: Replica, verdict: Verdict, *, has_peers: bool) -> int:
    """A second try lets a probe show whether a refusal was the replica's fault."""
    if verdict is Verdict.INVALID:
        is_proven = replica.has_answered and not is_in_doubt(replica, verdict)
        return 2 if has_peers and not is_proven else 1
    return 2 if verdict is Verdict.NOT_FOUND else MOST_FAILURES
