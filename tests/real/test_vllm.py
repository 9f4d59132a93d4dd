"""warmfleet on real vLLM, built for CPUs. Run these with `make test-engines`."""

import asyncio
import json
import re
import shlex
import socket
import subprocess
import time
import urllib.request
from collections import Counter
from contextlib import closing, suppress
from pathlib import Path

import openai
import pytest
import yaml

from tests.live import COMMAND as WARMFLEET
from tests.live import Live, free_ports, get

pytestmark = [pytest.mark.engines, pytest.mark.timeout(2400)]

BED = Path(__file__).parents[2] / ".testbed"
MAX_SEQUENCES, PROMPT_TOKENS, OUTPUT_TOKENS = 4, 42, 24
SLO = {"ttft": "5s"}
START_S = 600  # at most, on two busy cores
COMMAND = (
    "env VLLM_NO_USAGE_STATS=1 DO_NOT_TRACK=1 HF_HUB_OFFLINE=1 VLLM_HOST_IP=127.0.0.1 "
    "GLOO_SOCKET_IFNAME=lo VLLM_CPU_OMP_THREADS_BIND=nobind OMP_NUM_THREADS=1 "
    "VLLM_CPU_KVCACHE_SPACE=1 VLLM_SERVER_DEV_MODE=1 PYTHONDONTWRITEBYTECODE= "
    f"{BED}/vllm/bin/vllm serve {BED}/smol --served-model-name smol --host 127.0.0.1 "
    "--port {port} --dtype float32 --enforce-eager --no-enable-prefix-caching "
    f"--max-model-len 1024 --max-num-seqs {MAX_SEQUENCES}"
)
HELLO = [{"role": "user", "content": "Hello"}]


@pytest.fixture(scope="module", autouse=True)
def isolated():
    if not (BED / "smol/installed").exists() or len(socket.if_nameindex()) > 1:
        pytest.fail("run `make test-engines`, which installs vLLM and leaves it only loopback")


def is_healthy(url):
    with suppress(OSError):
        return get(f"{url}/health") == ""
    return False


def post(url):
    get(urllib.request.Request(url, method="POST"))


def sizes(models):
    return tuple(models["smol"][key] for key in ("desired", "ready", "starting", "draining"))


@pytest.fixture(scope="class")
def engine():
    [port] = free_ports(1)
    url = f"http://127.0.0.1:{port}"
    command = shlex.split(COMMAND.format(port=port))
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as process:
        try:
            while not is_healthy(url):
                assert process.poll() is None
                time.sleep(0.5)
            yield url
        finally:
            process.terminate()


@pytest.fixture(scope="module")
def measured():
    """What `measure` has found, once its test has run."""
    return {}


@pytest.fixture(scope="class")
def served(engine, tmp_path_factory):
    model = {"slo": SLO, "replicas": {"max": 1}, "fleet": {"static": {"urls": [engine]}}}
    with closing(Live(tmp_path_factory.mktemp("served"))) as live:
        live.configure({"smol": model}, tick="1s")
        live.start()
        live.wait_until(lambda models: models["smol"]["ready"] == 1)
        with openai.OpenAI(base_url=f"{live.gateway}/v1", api_key="-", max_retries=0) as client:
            yield live, client


class TestOneEngine:
    def test_measure_finds_the_sequence_limit_and_a_capacity(self, engine, measured, tmp_path):
        lengths = f"--prompt-tokens {PROMPT_TOKENS} --output-tokens {OUTPUT_TOKENS}"
        options = f"{lengths} --ttft {SLO['ttft']} --tpot 10s --time-limit 5m --json"
        command = ["measure", engine, *options.split(), "--out", tmp_path / "profile.yaml"]
        run = subprocess.run([*WARMFLEET, *command], capture_output=True, text=True)
        assert run.returncode == 0, run.stderr
        result = json.loads(run.stdout)
        profile = yaml.safe_load((tmp_path / "profile.yaml").read_text())
        measured.update(rate=result["capacity_requests_per_s"], limit=profile["max_sequences"])
        print(f"\nmeasure: {result['verdict']} Its profile: {profile}")
        assert not any(step["errors"] for step in result["steps"] if step["is_whole"])
        assert measured["limit"] == MAX_SEQUENCES

    def test_clients_mistakes_are_invalid_and_every_answer_is_met(self, served):
        live, client = served
        schema = {"name": "x", "schema": {"type": "no such type"}}
        chat = client.chat.completions.create
        for _ in range(8):
            with pytest.raises(openai.APIError, match="Grammar error"):
                asked = {"type": "json_schema", "json_schema": schema}
                list(chat(model="smol", messages=HELLO, stream=True, response_format=asked))
        with pytest.raises(openai.APIError):
            text = {"format": {"type": "json_schema"} | schema}
            list(client.responses.create(model="smol", input="Hi", stream=True, text=text))
        with pytest.raises(openai.NotFoundError):
            client.embeddings.create(model="smol", input="Hello")
        for words, code in ((2000, 400), (400_000, "context_length_exceeded")):
            with pytest.raises(openai.BadRequestError) as refusal:
                chat(model="smol", messages=[{"role": "user", "content": "word " * words}])
            assert str(refusal.value.code) == str(code)
        for _ in range(3):
            chat(model="smol", messages=HELLO, max_tokens=4)
            list(chat(model="smol", messages=HELLO, max_tokens=4, stream=True))
        live.wait_until(lambda _: live.outcomes("smol") == {"invalid": 12, "met": 6})
        live.wait_until(lambda _: live.pool("smol")["observed"]["attainment_range"] == [1, 1])
        assert "ejected" not in live.log.read_text()

    def test_a_sleep_aborts_no_batch_line_for_good_and_hangs_no_request(self, engine, served):
        live, client = served
        body = {"model": "smol", "messages": HELLO, "max_tokens": 60, "ignore_eos": True}
        line = {"method": "POST", "url": "/v1/chat/completions", "body": body}
        content = "\n".join(json.dumps(line | {"custom_id": str(at)}) for at in range(4))
        file = client.files.create(file=("in.jsonl", content.encode()), purpose="batch")
        batch = client.batches.create(
            input_file_id=file.id, endpoint=line["url"], completion_window="24h"
        )
        live.wait_until(lambda _: live.pool("smol")["batch"]["running"])
        time.sleep(1)
        post(f"{engine}/sleep")
        live.wait_until(lambda _: live.pool("smol")["replicas"][0]["holdup"] == "asleep")
        assert is_healthy(engine) and live.models()["smol"]["ready"] == 0
        time.sleep(2)
        with pytest.raises(openai.InternalServerError) as refusal:
            client.chat.completions.create(model="smol", messages=HELLO, timeout=20)
        assert refusal.value.code == "no_replica_ready"

        post(f"{engine}/wake_up")
        live.wait_until(lambda _: client.batches.retrieve(batch.id).status == "completed", 300)
        output = client.files.content(client.batches.retrieve(batch.id).output_file_id)
        answers = [json.loads(row)["response"]["body"] for row in output.content.splitlines()]
        assert [each["usage"]["completion_tokens"] for each in answers] == [60] * 4
        metrics = get(f"{live.url}/metrics")
        assert float(re.search(r"batch_dropped_requests_total{.*} (.*)", metrics)[1]) > 0


class Clients:
    """Conversations through the official client. Without a gateway they act as a Service would."""

    def __init__(self, live, has_gateway):
        self.endings, self.wanted = Counter(), 0
        self._live, self._has_gateway, self._open = live, has_gateway, Counter()

    async def converse(self, number, pause_s=0.0):
        while number < self.wanted:
            url = await asyncio.to_thread(self._address)
            self._open[url] += 1
            self.endings[await self._ask(url)] += 1
            self._open[url] -= 1
            await asyncio.sleep(pause_s)

    def _address(self):
        if self._has_gateway:
            return self._live.gateway
        replicas = self._live.pool("smol")["replicas"]
        return min(
            (e["url"] for e in replicas if e["state"] == "ready"), key=self._open.__getitem__
        )

    async def _ask(self, url):
        question = f"Tell me a short story about {self.endings.total() + 100} lighthouses."
        async with openai.AsyncOpenAI(base_url=f"{url}/v1", api_key="-", max_retries=0) as client:
            try:
                stream = await client.chat.completions.create(
                    model="smol",
                    messages=[{"role": "user", "content": question}],
                    max_tokens=OUTPUT_TOKENS,
                    stream=True,
                    extra_body={"ignore_eos": True},
                )
                reasons = [e.choices[0].finish_reason async for e in stream if e.choices]
            except openai.APIError as error:
                return f"failed: {error}"
        return "whole" if reasons[-1:] == ["length"] else "cut"


@pytest.mark.parametrize("has_gateway", [True, False], ids=["gateway", "metrics alone"])
async def test_it_learns_a_capacity_and_scales_out_and_in_with_the_load(
    live, measured, has_gateway
):
    async def until(condition, timeout_s=START_S):
        return await asyncio.to_thread(live.wait_until, condition, timeout_s)

    def learned():
        found = live.pool("smol")["learned"]
        return found["requests_per_s"], (found["profile"] or {}).get("max_sequences")

    segments = set(Path("/dev/shm").iterdir())
    model = {"slo": SLO, "replicas": {"min": 1, "max": 2}, "start_time": "60s"}
    patient = {"classes": {"default": {"deadline": "2m"}}} if has_gateway else {}
    fleet = {"fleet": {"local": {"command": COMMAND}}}
    live.configure({"smol": model | fleet}, "3s", has_gateway, **patient)
    live.start()
    await until(lambda models: sizes(models) == (1, 1, 0, 0))

    clients = Clients(live, has_gateway)
    clients.wanted = 2
    steady = asyncio.gather(*(clients.converse(at, pause_s=1.5) for at in range(2)))
    await until(lambda _: live.pool("smol")["learned"]["windows"] >= 5)
    assert sizes(live.models()) == (1, 1, 0, 0)

    clients.wanted = 10
    heavy = asyncio.gather(steady, *map(clients.converse, range(2, clients.wanted)))
    await until(lambda _: learned()[1] == MAX_SEQUENCES)
    alone = learned()
    await until(lambda models: sizes(models) == (2, 2, 0, 0))
    await until(lambda _: all(each["in_flight"] for each in live.pool("smol")["replicas"]))
    await asyncio.sleep(60)
    growth = next(each for each in live.pool("smol")["decisions"] if each["desired"] == 2)
    rate, limit = learned()
    clients.wanted = 0
    await heavy

    # Requests keep coming while the fleet shrinks, so that the drain has something to protect.
    clients.wanted = 1
    light = asyncio.create_task(clients.converse(0, pause_s=10))
    await until(lambda models: sizes(models) == (1, 1, 0, 0), 1500)
    clients.wanted = 0
    await light

    print(f"\nRequests/s and sequences learned: {alone} alone, {rate, limit} beside a second.")
    print(f"measure found {measured}. Streams: {dict(clients.endings)}.")
    print(*(each["reason"] for each in live.pool("smol")["decisions"]), sep="\n")
    assert "requests/s" in growth["reason"]  # by the learned capacity
    assert (limit, rate > 0) == (MAX_SEQUENCES, True)
    assert clients.endings.keys() == {"whole"}
    if has_gateway:
        await until(lambda _: sum(live.outcomes("smol").values()) == clients.endings["whole"], 10)
        assert live.outcomes("smol").keys() <= {"met", "late"}
    assert live.stop() == 0
    assert not live.replica_processes()
    assert set(Path("/dev/shm").iterdir()) <= segments
