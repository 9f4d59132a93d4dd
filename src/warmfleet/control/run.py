"""Bring the controller and its gateway up, and take them down in the order that cuts no request."""

import asyncio
import logging
import time
from collections.abc import AsyncIterator, Awaitable
from contextlib import AsyncExitStack, asynccontextmanager

import aiohttp
from aiohttp import web

from warmfleet.config.admin_token import issue_admin_token
from warmfleet.config.secret import Secret
from warmfleet.config.settings import Settings
from warmfleet.config.units import Address
from warmfleet.control.api import make_app
from warmfleet.control.controller import Controller
from warmfleet.control.pool_loop import PoolLoop
from warmfleet.control.store import Store
from warmfleet.errors import InputError
from warmfleet.fleets.build import build_fleet
from warmfleet.fleets.launcher import stop_strays
from warmfleet.gateway.http_log import http_log
from warmfleet.gateway.server import Gateway

DRAIN_S = 600.0

_log = logging.getLogger(__name__)


@asynccontextmanager
async def running(
    settings: Settings, *, keep_replicas: bool = False, hurry: asyncio.Event | None = None
) -> AsyncIterator[Controller]:
    """On the way out, requests get `DRAIN_S` to finish, or until `hurry` is set."""
    async with AsyncExitStack() as stack:
        store = Store(settings.state_dir)  # first: its lock makes this the only writer
        stack.callback(store.close)
        gateway = Gateway(settings) if settings.gateway else None
        models = {}
        for name, model in settings.models.items():
            session = await stack.enter_async_context(_engine_session(model.api_key))
            models[name] = _loops(settings, name, store, session, gateway)
        loops = [loop for pools in models.values() for loop in pools]
        store.forget_all_but({(loop.pool.model, loop.pool.name) for loop in loops}, time.time())

        # If the start fails, replicas that were found running are left as they were.
        has_started = False

        @stack.push_async_callback
        async def close_fleets() -> None:
            stop_replicas = has_started and not keep_replicas
            await asyncio.gather(*(loop.fleet.close(stop_replicas) for loop in loops))

        await asyncio.gather(*(loop.start() for loop in loops))
        controller = Controller(models, store, gateway)
        runner = web.AppRunner(
            make_app(controller, issue_admin_token(settings.state_dir)),
            access_log=None,
            logger=http_log,
        )
        await runner.setup()
        stack.push_async_callback(runner.cleanup)
        if gateway and settings.gateway:
            address = settings.gateway.listen
            await _listen(gateway.start(address.host, address.port), "gateway.listen", address)
            stack.push_async_callback(gateway.close, 0)
            _log.info("Gateway at http://%s/v1", address)
        # Last, so that a healthy controller means that its gateway listens too.
        site = web.TCPSite(runner, settings.listen.host, settings.listen.port)
        await _listen(site.start(), "listen", settings.listen)
        _log.info("Status at http://%s/status", settings.listen)

        has_started = True
        local = [loop.pool for loop in loops if loop.fleet.can_resize]
        if strays := await stop_strays(settings.state_dir, local):
            _log.info("Stopped replicas of models or versions that are gone: %s", ", ".join(strays))
        tasks = [asyncio.create_task(loop.run()) for loop in loops]
        stack.push_async_callback(_stop_loops, tasks, loops)
        stack.push_async_callback(_drain, loops, gateway, keep_replicas, hurry or asyncio.Event())
        yield controller


def _engine_session(key: Secret | None) -> aiohttp.ClientSession:
    headers = {"Authorization": f"Bearer {key.reveal()}"} if key else {}
    # Without keep-alive: an idle connection holds one of llama.cpp's few HTTP threads.
    connector = aiohttp.TCPConnector(force_close=True, limit=0)
    return aiohttp.ClientSession(connector=connector, headers=headers)


def _loops(
    settings: Settings,
    model: str,
    store: Store,
    session: aiohttp.ClientSession,
    gateway: Gateway | None,
) -> list[PoolLoop]:
    loops = []
    for pool, fleet_settings in settings.pools(model):
        if fleet_settings is None:
            raise InputError(
                f"{settings.path}: models.{model} has no `fleet`, so there is nothing to run. Add "
                'fleet: {local: {command: "... --port {port}"}} or fleet: {static: {urls: [...]}}.'
            )
        fleet = build_fleet(pool, fleet_settings, settings.directory, settings.state_dir, session)
        loops.append(PoolLoop(pool, fleet, store, session, gateway))
    return loops


async def _listen(listening: Awaitable[object], key: str, address: Address) -> None:
    try:
        await listening
    except OSError as error:
        raise InputError(
            f"Cannot listen on {address}: {error.strerror}. Set `{key}` to a free port on an "
            "address of this machine."
        ) from error


async def _stop_loops(tasks: list[asyncio.Task[None]], loops: list[PoolLoop]) -> None:
    for task in tasks:
        task.cancel()
    await asyncio.wait(tasks)
    await asyncio.gather(*(loop.save() for loop in loops))


async def _drain(
    loops: list[PoolLoop], gateway: Gateway | None, keep_replicas: bool, hurry: asyncio.Event
) -> None:
    async def finish_requests() -> None:
        if gateway:
            await gateway.close(DRAIN_S)
        if not keep_replicas:  # clients may go round the gateway
            await asyncio.gather(
                *(loop.wait_until_idle() for loop in loops if loop.fleet.can_resize)
            )

    for loop in loops:
        loop.is_stopping = True
    tasks = [asyncio.create_task(finish_requests()), asyncio.create_task(hurry.wait())]
    await asyncio.wait(tasks, timeout=DRAIN_S, return_when=asyncio.FIRST_COMPLETED)
    for task in tasks:
        task.cancel()  # a cancelled drain ends the remaining requests with an error
    await asyncio.wait(tasks)
