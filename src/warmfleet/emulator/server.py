"""An emulated replica on the real clock, behind vLLM's HTTP routes."""

import asyncio
import signal
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import partial

import msgspec
from aiohttp import web
from aiohttp.typedefs import Handler

from warmfleet.core.profile import Profile
from warmfleet.emulator import replies
from warmfleet.emulator.asks import (
    ChatAsk,
    Choice,
    CompletionAsk,
    EmbeddingAsk,
    Refusal,
    TextAsk,
    read_ask,
)
from warmfleet.emulator.engine import Job
from warmfleet.emulator.replica import EmulatedReplica
from warmfleet.errors import InputError

_MAX_BODY_BYTES = 32 * 2**20
_KEEP_ALIVE_S = 5  # vLLM's
_TIMER_GRAIN_S = 0.001  # uvloop rounds a shorter delay to none, and would spin
_STOP_SIGNALS = (signal.SIGTERM, signal.SIGINT)


async def serve(profile: Profile, model: str, host: str, port: int, start_s: float) -> None:
    """Listens once `start_s` has passed. On SIGTERM or SIGINT, cuts every request and returns."""
    loop, stopped = asyncio.get_running_loop(), asyncio.Event()
    # To aiohttp, a shutdown timeout of 0 means no limit.
    runner = web.AppRunner(make_app(profile, model), access_log=None, shutdown_timeout=0.001)
    await runner.setup()
    for stop_signal in _STOP_SIGNALS:
        loop.add_signal_handler(stop_signal, stopped.set)
    try:
        with suppress(TimeoutError):
            await asyncio.wait_for(stopped.wait(), start_s)
        if not stopped.is_set():
            await _listen(runner, host, port)
            await stopped.wait()
    finally:
        await runner.cleanup()
        for stop_signal in _STOP_SIGNALS:
            loop.remove_signal_handler(stop_signal)


async def _listen(runner: web.AppRunner, host: str, port: int) -> None:
    try:
        await web.TCPSite(runner, host, port, backlog=2048).start()
    except (OSError, OverflowError) as error:
        raise InputError(
            f"cannot listen on {host}:{port}: {error}. Choose a free port on this machine."
        ) from error


def make_app(profile: Profile, model: str) -> web.Application:
    """The emulator's routes over a fresh replica, ready at once."""
    api = _Api(profile, model)
    app = web.Application(
        middlewares=[_refusals_as_json],
        client_max_size=_MAX_BODY_BYTES,
        # Cancelling the handler of a client that left is what aborts its request.
        handler_args={"handler_cancellation": True, "keepalive_timeout": _KEEP_ALIVE_S},
    )
    app.router.add_post("/v1/chat/completions", partial(api.generate, ChatAsk))
    app.router.add_post("/v1/completions", partial(api.generate, CompletionAsk))
    app.router.add_post("/v1/embeddings", api.embed)
    app.router.add_get("/v1/models", api.models)
    app.router.add_get("/health", api.health)
    app.router.add_get("/metrics", api.metrics)
    return app


class _Pacer:
    """Advances a replica with one timer, and wakes the requests whose jobs gained a token.

    It never waits for them: a slow reader falls behind its job and holds up nobody else.
    """

    def __init__(self, replica: EmulatedReplica) -> None:
        self._replica = replica
        self._watchers: dict[Job, tuple[asyncio.Event, bool]] = {}
        self._timer: asyncio.TimerHandle | None = None

    @contextmanager
    def running(
        self, choices: list[Choice], progress: asyncio.Event, *, every_token: bool
    ) -> Iterator[list[Job]]:
        """Runs the choices, setting `progress` as they go. Leaving early aborts them."""
        now_s = time.monotonic()
        jobs = [
            self._replica.submit(one.prompt_tokens, one.output_tokens, now_s, one.finish_reason)
            for one in choices
        ]
        self._watchers.update(dict.fromkeys(jobs, (progress, every_token)))
        if self._timer is None:
            self._advance()
        try:
            yield jobs
        finally:
            for job in jobs:
                self._replica.abort(job)
                del self._watchers[job]

    async def finish(self, choices: list[Choice]) -> None:
        progress = asyncio.Event()
        with self.running(choices, progress, every_token=False) as jobs:
            while not all(job.is_finished for job in jobs):
                await progress.wait()
                progress.clear()

    def _advance(self) -> None:
        for emission in self._replica.advance(time.monotonic()):
            for job in emission.jobs:
                if watcher := self._watchers.get(job):
                    progress, every_token = watcher
                    if every_token or job.is_finished:
                        progress.set()
        self._timer = None
        if (end_s := self._replica.next_step_end_s) is not None:
            delay_s = max(end_s - time.monotonic(), _TIMER_GRAIN_S)
            self._timer = asyncio.get_running_loop().call_later(delay_s, self._advance)


class _Api:
    def __init__(self, profile: Profile, model: str) -> None:
        self._model = model
        self._max_model_len = profile.kv_tokens
        self._replica = EmulatedReplica(profile, model)
        self._pacer = _Pacer(self._replica)

    async def generate(self, kind: type[TextAsk], request: web.Request) -> web.StreamResponse:
        ask = read_ask(await request.read(), kind, self._model)
        choices = ask.choices(self._max_model_len)
        reply = replies.TextReply(ask, choices, self._model)
        if not ask.stream:
            await self._pacer.finish(choices)
            return _json(reply.whole())

        response = web.StreamResponse(headers={"Content-Type": "text/event-stream; charset=utf-8"})
        with suppress(ConnectionError):  # a write can meet the disconnect before the cancel does
            await response.prepare(request)
            await self._stream(response, reply, choices)
        return response

    async def _stream(
        self, response: web.StreamResponse, reply: replies.TextReply, choices: list[Choice]
    ) -> None:
        progress, sent = asyncio.Event(), [0] * len(choices)
        lengths = [choice.output_tokens for choice in choices]
        with self._pacer.running(choices, progress, every_token=True) as jobs:
            while sent != lengths:
                await progress.wait()
                progress.clear()
                events = bytearray()
                for index, job in enumerate(jobs):
                    while sent[index] < job.generated:
                        sent[index] += 1
                        events += reply.token_events(index, sent[index])
                await response.write(events)
        await response.write_eof(reply.last_events())

    async def embed(self, request: web.Request) -> web.Response:
        ask = read_ask(await request.read(), EmbeddingAsk, self._model)
        choices = ask.choices(self._max_model_len)
        await self._pacer.finish(choices)
        return _json(replies.embeddings(ask, choices, self._model))

    async def models(self, _: web.Request) -> web.Response:
        return _json(replies.models(self._model, self._max_model_len))

    async def health(self, _: web.Request) -> web.Response:
        return web.Response()

    async def metrics(self, _: web.Request) -> web.Response:
        content_type = "text/plain; version=0.0.4; charset=utf-8"
        return web.Response(
            text=self._replica.metrics_page(), headers={"Content-Type": content_type}
        )


@web.middleware
async def _refusals_as_json(request: web.Request, handler: Handler) -> web.StreamResponse:
    try:
        return await handler(request)
    except Refusal as refusal:
        return _json(replies.error(str(refusal), refusal.status, refusal.kind), refusal.status)
    except web.HTTPClientError as error:
        return _json(replies.error(error.text or "", error.status, error.reason), error.status)


def _json(body: object, status: int = 200) -> web.Response:
    return web.Response(
        body=msgspec.json.encode(body), status=status, content_type="application/json"
    )
