"""The example in examples/llama-cpp, as a user would run it."""

import re
import subprocess
import sys
import time
from pathlib import Path

import pytest

pytestmark = [pytest.mark.real, pytest.mark.timeout(600)]

EXAMPLE = Path(__file__).parents[2] / "examples/llama-cpp"


def load(live, clients, seconds):
    options = [f"--url={live.gateway}/v1", f"--clients={clients}", f"--seconds={seconds}"]
    command = [sys.executable, EXAMPLE / "load.py", *options]
    return subprocess.Popen(command, stdout=subprocess.PIPE, text=True)


def whole_requests(client):
    printed, _ = client.communicate(timeout=200)
    assert re.fullmatch(r"\d+ whole, 0 cut, 0 failed\n", printed)
    return int(printed.split()[0])


def sizes(models):
    return tuple(models["smol"][key] for key in ("desired", "ready", "starting", "draining"))


def test_it_scales_up_from_one_and_back_without_a_failed_or_cut_request(live, llama_example):
    example = llama_example
    assert not {"profile", "schedules"} & example["models"]["smol"].keys()
    live.configure(example["models"], example["tick"], classes=example["gateway"]["classes"])
    live.start()
    live.wait_until(lambda models: sizes(models) == (1, 1, 0, 0))

    heavy = load(live, clients=10, seconds=45)
    live.wait_until(lambda models: sizes(models) == (2, 2, 0, 0))
    assert len(live.engine_pids()) == 2
    live.wait_until(lambda _: all(each["in_flight"] for each in live.pool("smol")["replicas"]))
    served = whole_requests(heavy)
    assert live.pool("smol")["learned"]["profile"]["max_sequences"] == 4

    # Requests keep coming while the fleet shrinks, so that the drain has something to protect.
    while sizes(live.models()) != (1, 1, 0, 0):
        served += whole_requests(load(live, clients=1, seconds=1))
        time.sleep(2)
    assert len(live.engine_pids()) == 1

    counted = live.outcomes("smol")
    assert counted.keys() <= {"met", "late"}
    assert sum(counted.values()) == served > 20
    assert live.stop() == 0
    assert not live.replica_processes()
