"""The gateway's routes and life cycle, and all that the controller sees of it."""

import asyncio
import time
from collections import Counter
from collections.abc import Iterable, Mapping

from aiohttp import HttpVersion11, web
from prometheus_client import Metric

from warmfleet.core.objective import Objective
from warmfleet.core.samples import GatewaySample
from warmfleet.gateway import api, metrics
from warmfleet.gateway.api import ApiError
from warmfleet.gateway.http_log import BAD_HTTP, http_log
from warmfleet.gateway.ledger import Ledger
from warmfleet.gateway.relay import Relay
from warmfleet.gateway.replicas import ReplicaSet

UPLOAD_TIMEOUT_S = 60.0
SWEEP_INTERVAL_S = 0.5  # one timer serves every timeout, so that a request sets none
_LAST_WRITES_S = 1.0
_METHODS = dict.fromkeys(api.MODEL_ROUTES, "POST") | {"/v1/models": "GET", "/healthz": "GET"}


class Gateway:
    """Relays OpenAI-style requests to each model's replicas. Use it from one event loop."""

    def __init__(self, objectives: Mapping[str, Objective]) -> None:
        self._ledgers = {model: Ledger(objective) for model, objective in objectives.items()}
        self._replicas = {model: ReplicaSet() for model in objectives}
        self._rejected: Counter[str] = Counter()
        self._relays: set[Relay] = set()
        self._created = int(time.time())
        self._closing = False
        self._running: tuple[asyncio.Server, web.Server, asyncio.Task[None]] | None = None

    def set_replicas(self, model: str, urls: Mapping[str, str]) -> None:
        """Name the ready replicas, by id and base URL. Requests on any other carry on."""
        self._replicas[model].update(urls)

    def in_flight(self, model: str) -> Mapping[str, int]:
        """Requests by replica id. A replica that left is listed while it has any."""
        return self._replicas[model].in_flight()

    def sample(self, model: str, now_s: float) -> GatewaySample:
        return self._ledgers[model].sample(now_s)

    def collect(self) -> Iterable[Metric]:
        """The `warmfleet_gateway_*` families, which makes this a prometheus_client collector."""
        in_flight = {model: self.in_flight(model) for model in self._replicas}
        return list(metrics.families(self._ledgers, in_flight, self._rejected))

    async def start(self, host: str, port: int) -> int:
        """Listen, and return the bound port. Raises OSError if the address cannot be had."""
        server = web.Server(
            self._handle, handler_cancellation=True, access_log=None, logger=http_log
        )
        listener = await asyncio.get_running_loop().create_server(server, host, port, backlog=2048)
        self._running = listener, server, asyncio.create_task(self._sweep())
        return int(listener.sockets[0].getsockname()[1])

    async def close(self, drain_s: float) -> None:
        """Stop accepting, give requests `drain_s` to finish, and end the rest with an error."""
        if self._running is None:
            return
        (listener, server, sweeper), self._running = self._running, None
        self._closing = True
        listener.close()
        deadline_s = time.monotonic() + drain_s
        try:
            while self._relays and time.monotonic() < deadline_s:
                await asyncio.sleep(0.02)
        finally:
            sweeper.cancel()
            for relay in self._relays:
                relay.cut(_shutting_down())
            for replicas in self._replicas.values():
                replicas.update({})
            server.pre_shutdown()
            await server.shutdown(_LAST_WRITES_S)

    async def _sweep(self) -> None:
        while True:
            await asyncio.sleep(SWEEP_INTERVAL_S)
            now_s = time.monotonic()
            for relay in self._relays:
                relay.check_progress(now_s)
            for replicas in self._replicas.values():
                for replica in replicas.ready.values():
                    replica.endpoint.expire_idle(now_s)

    async def _handle(self, request: web.BaseRequest) -> web.StreamResponse:
        try:
            response = await self._route(request)
        except ApiError as error:
            self._rejected[error.code] += 1
            response = error.as_response()
        if self._closing:
            response.force_close()
        return response

    async def _route(self, request: web.BaseRequest) -> web.StreamResponse:
        path = request.path
        method = _METHODS.get(path)
        if method is None:
            raise ApiError(404, "unknown_route", f"The routes are {', '.join(_METHODS)}.")
        if request.method != method:
            raise ApiError(405, "wrong_method", f"Use {method} for {path}.", {"Allow": method})
        if method == "POST":
            return await self._relay(request)
        if self._closing:
            raise _shutting_down()
        if path == "/healthz":
            return api.json_response({"status": "ok"})
        card = {"object": "model", "created": self._created, "owned_by": "warmfleet"}
        cards = [{"id": model} | card for model in self._ledgers]
        return api.json_response({"object": "list", "data": cards})

    async def _relay(self, request: web.BaseRequest) -> web.StreamResponse:
        body = await _read_body(request)
        arrived_s = time.monotonic()  # a slow upload is not the fleet's delay
        call = api.read_call(request.path, body)
        if call.model not in self._ledgers:
            message = f"There is no model {call.model[:100]!r}. GET /v1/models lists them."
            raise ApiError(404, "model_not_found", message)

        relay = Relay(request, call, arrived_s)
        if self._closing:
            relay.cut(_shutting_down())
        self._relays.add(relay)
        try:
            return await relay.run(self._replicas[call.model], self._ledgers[call.model])
        finally:
            self._relays.remove(relay)


def _shutting_down() -> ApiError:
    return api.unavailable("shutting_down", "The gateway is shutting down.")


async def _read_body(request: web.BaseRequest) -> bytes:
    _check_size(request.content_length or 0)
    content = request.content
    try:
        body = content.read_nowait()  # usually all of it came with the head
        if not content.at_eof():
            expects = request.headers.get("Expect", "").lower() == "100-continue"
            if expects and request.version >= HttpVersion11 and request.transport:
                request.transport.write(b"HTTP/1.1 100 Continue\r\n\r\n")
            growing = bytearray(body)
            async with asyncio.timeout(UPLOAD_TIMEOUT_S):
                async for piece in content.iter_any():
                    growing += piece
                    _check_size(len(growing))
            body = bytes(growing)
    except TimeoutError as error:
        message = f"The request body did not arrive within {UPLOAD_TIMEOUT_S:g} s."
        raise ApiError(408, "upload_timeout", message) from error
    except BAD_HTTP as error:
        message = "The request body does not match its length or encoding headers."
        raise ApiError(400, "unreadable_body", message) from error
    _check_size(len(body))
    return body


def _check_size(size_bytes: int) -> None:
    if size_bytes > api.MAX_BODY_BYTES:
        message = f"The request body is larger than {api.MAX_BODY_BYTES // 2**20} MiB."
        raise ApiError(413, "body_too_large", message)
