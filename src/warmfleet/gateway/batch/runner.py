"""A gateway's turns at the batch queue. The store is used from threads, so no request waits."""

import asyncio
import logging
import math
import time
from collections import defaultdict
from collections.abc import Awaitable, Callable, Mapping
from contextlib import suppress

from warmfleet.config.gateway import GatewaySettings
from warmfleet.core.decision import Backlog
from warmfleet.errors import WarmfleetError
from warmfleet.gateway.batch import lines
from warmfleet.gateway.batch.batches import Batches
from warmfleet.gateway.batch.records import Batch, Result, Status
from warmfleet.gateway.batch.sender import Sender
from warmfleet.gateway.batch.store import StoreError
from warmfleet.gateway.batch.worker import Held, Worker
from warmfleet.gateway.models import Model

_BUSY_TURN_S, _QUIET_TURN_S = 0.05, 0.5
_TAKE_OVER_EVERY_S, _SWEEP_EVERY_S = 1.0, 60.0
_LAST_TURN_S = 5.0
_MOST_ENDED_BYTES = 2**22  # of the lines of a cancelled or expired batch, in one turn
_BYTES_A_TOKEN = 4  # assumed, until some of a batch has been answered

_log = logging.getLogger(__name__)


class Runner:
    def __init__(
        self, batches: Batches, models: Mapping[str, Model], settings: GatewaySettings
    ) -> None:
        """`models` has them under their adapters' names too."""
        self.batches, self._models = batches, models
        self._most_line_bytes = settings.limits.body_bytes
        self._worker = Worker(batches)
        self._results: list[Result] = []  # until they are in the store
        own = {model.name: model for model in models.values()}
        senders = {name: Sender(model, self._results.append) for name, model in own.items()}
        self._senders = {name: senders[model.name] for name, model in models.items()}
        self._open: list[Batch] = []
        self._taken_over_s = self._swept_s = -math.inf
        self._problems: dict[str, str] = {}
        self._tasks: list[asyncio.Task[None]] = []
        self._is_closing = False

    @property
    def problem(self) -> str | None:
        return " ".join(dict.fromkeys(self._problems.values())) or None

    def start(self, *more_chores: Callable[[], Awaitable[float]]) -> None:
        """A chore returns how long to wait before it is done again."""
        chores = self._turn, self._validate_and_sweep, *more_chores
        self._tasks = [asyncio.create_task(self._repeat(chore)) for chore in chores]

    async def close(self) -> None:
        """Requests in flight are cancelled, and left for the next gateway."""
        self._is_closing = True
        for sender in self._senders.values():
            sender.drop(bool)
        turns, *others = self._tasks
        for task in others:
            task.cancel()
        await asyncio.wait(self._tasks, timeout=_LAST_TURN_S)
        with suppress(StoreError, TimeoutError):
            async with asyncio.timeout(_LAST_TURN_S):
                if turns.done() and self._open:
                    await asyncio.to_thread(self._worker.settle, self._results)
                    await asyncio.to_thread(self._worker.leave)
        turns.cancel()

    async def _repeat(self, chore: Callable[[], Awaitable[float]]) -> None:
        name = chore.__qualname__
        while not self._is_closing:
            try:
                wait_s = await chore()
                self._problems.pop(name, None)
            except Exception as error:  # or accepted work would never be done
                is_known, wait_s = isinstance(error, WarmfleetError), 2 * _QUIET_TURN_S
                problem = f"Batch work is held up: {error if is_known else repr(error)}."
                if problem not in self._problems.values():
                    _log.warning("%s", problem, exc_info=not is_known)
                self._problems[name] = problem
            while wait_s > 0 and not self._is_closing:
                await asyncio.sleep(min(wait_s, 0.1))
                wait_s -= 0.1

    async def _turn(self) -> float:
        if count := len(self._results):
            await asyncio.to_thread(self._worker.settle, self._results[:count])
            del self._results[:count]
        self._open = await asyncio.to_thread(self.batches.open)
        self._end_what_will_not_run()
        now_s = time.time()
        running = [each for each in self._open if each.model in self._senders or each.ending(now_s)]
        if running and time.monotonic() - self._taken_over_s >= _TAKE_OVER_EVERY_S:
            self._taken_over_s = time.monotonic()
            self._hand_out(await asyncio.to_thread(self._worker.take_over, running))
        for batch in running:
            if batch.taken < batch.total and (count := self._wanted(batch)):
                self._hand_out(await asyncio.to_thread(self._worker.take, batch.id, count))
        for sender in self._senders.values() if running else ():
            sender.check_progress(time.monotonic())
        self._report_backlogs()
        return _BUSY_TURN_S if running else _QUIET_TURN_S

    def _wanted(self, batch: Batch) -> int:
        line_bytes = batch.prompt_bytes / batch.total
        if batch.ending(time.time()):
            return min(math.ceil(_MOST_ENDED_BYTES / line_bytes), 1000)
        return self._senders[batch.model or ""].wanted(line_bytes)

    def _hand_out(self, taken: list[Held]) -> None:
        for held in () if self._is_closing else taken:
            batch = held.batch
            if ending := batch.ending(time.time()):
                self._results.append(lines.not_run(batch.id, held.number, held.line, ending))
            else:
                self._senders[batch.model or ""].add(held)
        for name in {each.batch.model for each in taken} & self._models.keys():
            self._models[name or ""].default.advance()

    def _end_what_will_not_run(self) -> None:
        endings = {batch.id: batch.ending(time.time()) for batch in self._open}
        for sender in set(self._senders.values()):
            # One that is no longer open was finished by a gateway that took this one for dead.
            for held in sender.drop(lambda batch: endings.get(batch.id, Status.EXPIRED)):
                ending = endings.get(held.batch.id) or Status.EXPIRED
                self._results.append(lines.not_run(held.batch.id, held.number, held.line, ending))

    def _report_backlogs(self) -> None:
        backlogs, now_s = defaultdict(list), time.time()
        for batch in self._open:
            if batch.model in self._senders and batch.model and not batch.ending(now_s):
                guess = batch.prompt_bytes / batch.total / _BYTES_A_TOKEN
                prompt_tokens = (batch.prompt_tokens + guess) / (batch.completed + 1)
                tokens = prompt_tokens, self._senders[batch.model].output_tokens(batch)
                backlog = Backlog(batch.expires_at - now_s, batch.unanswered, *tokens)
                backlogs[self._models[batch.model].name].append(backlog)
        for model in self._models.values():
            model.default.backlogs = tuple(backlogs[model.name])

    async def _validate_and_sweep(self) -> float:
        if time.monotonic() - self._swept_s >= _SWEEP_EVERY_S:  # first, as it frees room
            self._swept_s = time.monotonic()
            await asyncio.to_thread(self.batches.sweep)
        for batch in self._open:
            if batch.status is Status.VALIDATING:
                limits = self._models.keys(), self._most_line_bytes
                await asyncio.to_thread(self.batches.validate, batch, *limits)
        return _QUIET_TURN_S / 2
