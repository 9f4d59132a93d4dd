"""A request of the gateway's own, which asks a replica for one token."""

import asyncio

from warmfleet.gateway import headers
from warmfleet.gateway.api import blames_upstream
from warmfleet.gateway.call import probe_body
from warmfleet.gateway.upstream import Endpoint

PROBE_TIMEOUT_S = 10.0


async def answers(endpoint: Endpoint, route: str, model: str) -> bool:
    probe = _Probe()
    message = endpoint.request(route.encode(), headers.for_replica(()), probe_body(route, model))
    try:
        async with asyncio.timeout(PROBE_TIMEOUT_S):
            connection = await endpoint.connect()
            try:
                connection.send(message, probe)
                await probe.ended.wait()
            finally:
                if not probe.ended.is_set():
                    connection.close()
    except OSError:
        return False
    return probe.is_good


class _Probe:
    def __init__(self) -> None:
        self.ended = asyncio.Event()
        self.is_good = False

    def on_head(self, status: int, received: headers.Headers) -> None:
        self.is_good = not blames_upstream(status)

    def on_data(self, data: bytes, is_last: bool) -> None:
        """What the token is does not matter."""

    def on_end(self, complete: bool) -> None:
        self.is_good &= complete
        self.ended.set()
