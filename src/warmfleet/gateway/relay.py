"""One request from arrival to outcome: choose a replica, try another if need be, count it once."""

import logging
from time import monotonic

from aiohttp import web

from warmfleet.gateway import headers
from warmfleet.gateway.api import ApiError, Call, unavailable
from warmfleet.gateway.exchange import Exchange
from warmfleet.gateway.ledger import Ledger, Outcome
from warmfleet.gateway.replicas import Replica, ReplicaSet
from warmfleet.gateway.replies import Reply
from warmfleet.gateway.upstream import Connection, Endpoint

MAX_REPLICAS_TRIED = 3

_log = logging.getLogger(__name__)


class Relay:
    def __init__(self, request: web.BaseRequest, call: Call, arrived_s: float) -> None:
        self._request = request
        self._call = call
        self._arrived_s = arrived_s
        self._exchange: Exchange | None = None  # none while no replica has the request
        self._refusal: ApiError | None = None

    async def run(self, replicas: ReplicaSet, ledger: Ledger) -> web.StreamResponse:
        """Cancelling this, as aiohttp does when the client leaves, hangs up on the replica."""
        ledger.offered += 1
        try:
            return await self._route(replicas, ledger)
        finally:
            self._record(ledger)

    def cut(self, error: ApiError) -> None:
        self._refusal = error
        if self._exchange:
            self._exchange.cut(error)

    def check_progress(self, now_s: float) -> None:
        if self._exchange:
            self._exchange.check_progress(now_s)

    async def _route(self, replicas: ReplicaSet, ledger: Ledger) -> web.StreamResponse:
        tried: list[Replica] = []
        while len(tried) < MAX_REPLICAS_TRIED and not self._refusal:
            replica = replicas.acquire(monotonic(), tried)
            if replica is None:
                break
            ledger.retries += bool(tried)
            tried.append(replica)
            try:
                response = await self._send(replica.endpoint)
            except OSError as error:
                self._rest(replica, str(error) or "no connection in time")
            else:
                self._note_health(replica)
                return response
            finally:
                replicas.release(replica)

        model = self._call.model
        self._refusal = self._refusal or (
            unavailable("no_replica_reachable", f"No replica of {model!r} could be reached.")
            if tried
            else unavailable("no_replica_ready", f"No replica of {model!r} is ready.")
        )
        return self._refusal.as_response()

    async def _send(self, endpoint: Endpoint) -> web.StreamResponse:
        """Raises OSError if the replica sent not one byte, so that another may be tried."""
        request = self._request
        message = endpoint.request(
            request.rel_url.raw_path_qs.encode(errors="surrogateescape"),
            headers.for_replica(request.raw_headers),
            self._call.body,
        )
        if idle := endpoint.take_idle():
            try:
                return await self._send_on(idle, message)
            except ConnectionError:
                pass  # a healthy server may close an idle connection just as it is taken
        return await self._send_on(await endpoint.connect(), message)

    async def _send_on(self, connection: Connection, message: bytes) -> web.StreamResponse:
        if self._refusal:  # cut while connecting
            connection.close()
            return self._refusal.as_response()
        exchange = self._exchange = Exchange(self._request, self._call, self._arrived_s)
        response = await exchange.run(connection, message)
        if exchange.unheard:
            self._exchange = None
            raise ConnectionError("it closed the connection without a reply")
        return response

    def _note_health(self, replica: Replica) -> None:
        exchange = self._exchange
        if exchange is None or self._refusal:
            return
        if exchange.error:
            self._rest(replica, exchange.error.code)
        elif exchange.reply.failed or _is_failure(exchange.status):
            replica.note_error_reply(monotonic())
        elif exchange.status < 300:
            replica.note_success()

    def _rest(self, replica: Replica, why: str) -> None:
        now_s = monotonic()
        if now_s >= replica.rests_until_s:
            _log.warning("%s: replica %s failed a request: %s", self._call.model, replica.id, why)
        replica.rest(now_s)

    def _record(self, ledger: Ledger) -> None:
        call, exchange = self._call, self._exchange
        if exchange is None:
            if self._refusal:
                ledger.record(Outcome.REFUSED, Reply())
            else:
                ledger.record_abandoned(call, Reply(), monotonic() - self._arrived_s)
            return
        reply = exchange.reply
        if exchange.error or reply.failed or _is_failure(exchange.status):
            ledger.record(Outcome.FAILED, reply)
        elif exchange.status >= 300:
            ledger.record(Outcome.INVALID, reply)
        elif reply.finished_s is not None:
            ledger.record_whole(call, reply, reply.finished_s)
        else:
            ledger.record_abandoned(call, reply, exchange.elapsed_s)


def _is_failure(status: int) -> bool:
    """Whether a status blames the replica. 501 is a route that no replica of this engine has."""
    return status in (408, 429) or (status >= 500 and status != 501)
