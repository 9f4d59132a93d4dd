import asyncio
import json
import socket

import aiohttp
import pytest
import uvloop
from prometheus_client import CollectorRegistry

from tests.gateway.engines import Engine
from warmfleet.core.objective import Objective
from warmfleet.gateway import server


@pytest.hookimpl(optionalhook=True)  # an older pytest-asyncio runs these on the default loop
def pytest_asyncio_loop_factories(config, item):
    return {"uvloop": uvloop.new_event_loop}


class Rig:
    """A gateway for the model `smol`, its engines and a client."""

    def __init__(self):
        self.engines = []
        self.http = aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0))

    async def start(self, *scripts, objective=None):
        self.gateway = server.Gateway({"smol": objective or Objective(ttft_s=30)})
        self.port = await self.gateway.start("127.0.0.1", 0)
        self.url = f"http://127.0.0.1:{self.port}"
        engines = [await self.add_engine(script) for script in scripts]
        self.route_to(**{name: one.url for name, one in zip("abcde", engines, strict=False)})
        return engines

    async def add_engine(self, script, tls=None):
        engine = Engine(script)
        await engine.start(tls)
        self.engines.append(engine)
        return engine

    def route_to(self, **urls):
        self.gateway.set_replicas("smol", urls)

    def post(self, route="/v1/chat/completions", headers=None, **fields):
        return self.http.post(self.url + route, json={"model": "smol"} | fields, headers=headers)

    async def ask(self, *args, **fields):
        async with self.post(*args, **fields) as response:
            return response.status, await response.read()

    async def send_raw(self, version="1.1", **fields):
        body = json.dumps({"model": "smol"} | fields)
        reader, writer = await asyncio.open_connection("127.0.0.1", self.port)
        head = f"POST /v1/chat/completions HTTP/{version}\r\nHost: x\r\nContent-Length: {len(body)}"
        writer.write(f"{head}\r\n\r\n{body}".encode())
        return reader, writer

    def metric(self, name, **labels):
        registry = CollectorRegistry()
        registry.register(self.gateway)
        return registry.get_sample_value(f"warmfleet_gateway_{name}", {"model": "smol"} | labels)

    @property
    def outcomes(self):
        [family] = [one for one in self.gateway.collect() if one.name.endswith("gateway_requests")]
        return {one.labels["outcome"]: one.value for one in family.samples if one.value}

    @property
    def sample(self):
        return self.gateway.sample("smol", 0)

    @property
    def in_flight(self):
        return self.gateway.in_flight("smol")


@pytest.fixture
async def rig(monkeypatch, caplog):
    monkeypatch.setattr(server, "SWEEP_INTERVAL_S", 0.02)
    rig = Rig()
    yield rig
    await rig.http.close()
    await rig.gateway.close(0)
    for engine in rig.engines:
        await engine.stop()
    assert [one for one in caplog.get_records("call") if one.levelname == "ERROR"] == []


@pytest.fixture
def refusing_url():
    """A port that is ours and that nothing listens on."""
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        yield f"http://127.0.0.1:{unused.getsockname()[1]}"
