"""Bring the controller and its gateways up, and take them down in an order that cuts nothing."""

import asyncio
import logging
import time
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager, suppress

import aiohttp
from aiohttp import web

from warmfleet.config.admin_token import issue_admin_token
from warmfleet.config.secret import Secret
from warmfleet.config.settings import Settings
from warmfleet.control.api import make_app
from warmfleet.control.controller import Controller
from warmfleet.control.gateways import Gateways
from warmfleet.control.pool_loop import PoolLoop
from warmfleet.control.store import Store
from warmfleet.control.versions import Versions
from warmfleet.control.workers import Workers
from warmfleet.errors import InputError
from warmfleet.fleets.build import build_fleet
from warmfleet.fleets.launcher import stop_strays
from warmfleet.gateway.alone import unless
from warmfleet.gateway.http_log import http_log
from warmfleet.gateway.server import Gateway
from warmfleet.gateway.uplink import DRAIN_S, Uplink, cannot_listen

_log = logging.getLogger(__name__)


@asynccontextmanager
async def running(
    settings: Settings, *, keep_replicas: bool = False, hurry: asyncio.Event | None = None
) -> AsyncIterator[Controller]:
    """On the way out, requests get `DRAIN_S` to finish, or until `hurry` is set."""
    async with AsyncExitStack() as stack:
        store = Store(settings.state_dir)  # first: its lock makes this the only writer
        stack.callback(store.close)
        gateways = Gateways(settings, store) if settings.gateway else None
        own = _own_gateways(settings, gateways) if gateways else None
        models = {}
        for name, model in settings.models.items():
            session = await stack.enter_async_context(_engine_session(model.api_key))
            models[name] = _loops(settings, name, store, session, gateways)
        loops = [loop for pools in models.values() for loop in pools]
        store.forget_all_but({(loop.pool.model, loop.pool.name) for loop in loops}, time.time())

        # If the start fails, replicas that were found running are left as they were.
        has_started = False

        @stack.push_async_callback
        async def close_fleets() -> None:
            stop_replicas = has_started and not keep_replicas
            await asyncio.gather(*(loop.fleet.close(stop_replicas) for loop in loops))

        await asyncio.gather(*(loop.start() for loop in loops))
        workers = own if isinstance(own, Workers) else None
        controller = Controller(models, store, gateways, workers)
        runner = web.AppRunner(
            make_app(controller, issue_admin_token(settings.state_dir)),
            access_log=None,
            logger=http_log,
        )
        await runner.setup()
        stack.push_async_callback(runner.cleanup)
        if own:
            stack.push_async_callback(own.close, 0)
            await (own.check_port() if isinstance(own, Workers) else own.start())
        # After that, so that a healthy controller means that a gateway inside it listens too.
        try:
            await web.TCPSite(runner, settings.listen.host, settings.listen.port).start()
        except OSError as error:
            raise cannot_listen(settings.listen, "listen", error) from error
        if workers:
            workers.start()
        if own and settings.gateway:
            _log.info("Gateway at http://%s/v1", settings.gateway.listen)
        _log.info("Status at http://%s/status", settings.listen)

        has_started = True
        local = [loop.pool for loop in loops if loop.fleet.can_resize]
        if strays := await stop_strays(settings.state_dir, local):
            _log.info("Stopped replicas of models or versions that are gone: %s", ", ".join(strays))
        tasks = [asyncio.create_task(loop.run()) for loop in loops]
        tasks += [asyncio.create_task(gateways.watch())] if gateways else []
        stack.push_async_callback(_stop_loops, tasks, loops)
        stack.push_async_callback(_drain, loops, own, keep_replicas, hurry or asyncio.Event())
        yield controller


def _own_gateways(settings: Settings, gateways: Gateways) -> Uplink | Workers | None:
    assert settings.gateway
    if settings.gateway.workers == 0:
        return None
    gateway = Gateway(settings)  # even for workers: a missing secret is then an error here, once
    if settings.gateway.workers > 1:
        return Workers(settings)
    gateways.own = Uplink(gateway, settings.gateway.listen, gateways.answer)
    return gateways.own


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
    gateways: Gateways | None,
) -> list[PoolLoop]:
    loops, versions = [], Versions(settings, model, store)
    for pool, fleet_settings in settings.pools(model):
        if fleet_settings is None:
            raise InputError(
                f"{settings.path}: models.{model} has no `fleet`, so there is nothing to run. Add "
                'fleet: {local: {command: "... --port {port}"}} or fleet: {static: {urls: [...]}}.'
            )
        fleet = build_fleet(pool, fleet_settings, settings.directory, settings.state_dir, session)
        loops.append(PoolLoop(pool, fleet, store, session, versions, gateways))
    return loops


async def _stop_loops(tasks: list[asyncio.Task[None]], loops: list[PoolLoop]) -> None:
    for task in tasks:
        task.cancel()
    await asyncio.wait(tasks)
    await asyncio.gather(*(loop.save() for loop in loops))


async def _drain(
    loops: list[PoolLoop], own: Uplink | Workers | None, keep_replicas: bool, hurry: asyncio.Event
) -> None:
    async def finish_requests() -> None:
        with suppress(TimeoutError):
            async with asyncio.timeout(DRAIN_S):
                if own:
                    await own.close(DRAIN_S)
                if not keep_replicas:  # clients may use another gateway, or none
                    local = (loop for loop in loops if loop.fleet.can_resize)
                    await asyncio.gather(*(loop.withdraw() for loop in local))

    for loop in loops:
        loop.is_stopping = True
    await unless(hurry, finish_requests())  # a cancelled drain ends requests with an error
