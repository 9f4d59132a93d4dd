import time

import aiohttp
import pytest
from prometheus_client.parser import text_string_to_metric_families

from tests.emulator.rig import FAST, SLOW, chat, emulator, root_of
from warmfleet.emulator.server import Options, make_app
from warmfleet.errors import InputError


async def test_adapters_are_listed_as_children_of_the_model():
    async with emulator(adapters=("sql", "law")) as client:
        cards = [(card.id, card.parent) for card in (await client.models.list()).data]
    assert cards == [("chat", None), ("sql", "chat"), ("law", "chat")]


async def test_a_request_for_an_adapter_is_answered_and_published_in_its_name():
    async with emulator(SLOW, adapters=("sql", "law")) as client:
        began_s = time.time()
        async with await chat(client, model="sql", stream=True) as stream:
            assert (await anext(stream)).model == "sql"
            async with aiohttp.request("GET", root_of(client) + "/metrics") as response:
                *_, family = text_string_to_metric_families(await response.text())
    series = family.samples[0]
    assert series.name == "vllm:lora_requests_info"
    assert (series.labels["running_lora_adapters"], series.labels["max_lora"]) == ("sql", "1")
    assert began_s < series.value < time.time()


@pytest.mark.parametrize("names", [("a,b",), ("",), ("chat",), ("a", "a")])
def test_a_name_that_could_be_mistaken_is_refused(names):
    with pytest.raises(InputError, match=f"--adapter '{names[0]}'"):
        make_app(FAST, "chat", Options(adapters=names))
