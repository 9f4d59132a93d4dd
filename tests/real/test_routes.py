"""The official client, through the gateway, on every route of a real llama.cpp."""

import openai
import pytest

pytestmark = [pytest.mark.real, pytest.mark.filterwarnings("ignore::DeprecationWarning")]

ASKED = [{"role": "user", "content": "What is the capital of France?"}]
SHORT = {"model": "smol", "max_tokens": 8, "temperature": 0}
WEATHER = {"name": "weather", "parameters": {"type": "object", "properties": {}}}


def test_every_route_works_with_keys_on_both_sides(live, llama_example, monkeypatch):
    monkeypatch.setenv("LLAMA_API_KEY", "the-engines-key")
    monkeypatch.setenv("CLIENT_KEY", "the-clients-key")
    smol = llama_example["models"]["smol"] | {"api_key": {"env": "LLAMA_API_KEY"}}
    smol |= {"slo": {"ttft": "60s"}, "replicas": {"max": 1}}
    command = smol["fleet"]["local"]["command"] + " --embeddings --pooling mean"
    models = {"smol": smol, "embed": smol | {"fleet": {"local": {"command": command}}}}
    live.configure(models, tenants={"app": {"keys": [{"env": "CLIENT_KEY"}]}})
    live.start()
    live.wait_until(lambda models: all(each["ready"] for each in models.values()))
    client = openai.OpenAI(base_url=f"{live.gateway}/v1", api_key="the-clients-key", max_retries=0)

    assert {each.id for each in client.models.list()} == {"smol", "embed"}
    assert client.models.retrieve("smol").id == "smol"

    chat = client.chat.completions.create(messages=ASKED, **SHORT)
    assert "Paris" in chat.choices[0].message.content
    stream = client.chat.completions.create(messages=ASKED, stream=True, **SHORT)
    assert "Paris" in "".join(each.choices[0].delta.content or "" for each in stream)
    tools = [{"type": "function", "function": WEATHER}]
    assert client.chat.completions.create(messages=ASKED, tools=tools, **SHORT).usage.total_tokens

    prompt = "The capital of France is"
    assert "Paris" in client.completions.create(prompt=prompt, **SHORT).choices[0].text
    stream = client.completions.create(prompt=prompt, stream=True, **SHORT)
    assert "Paris" in "".join(each.choices[0].text for each in stream)

    short = {"model": "smol", "input": ASKED, "max_output_tokens": 16, "temperature": 0}
    assert "Paris" in client.responses.create(**short).output_text
    events = list(client.responses.create(stream=True, **short))
    assert "Paris" in "".join(each.delta for each in events if each.type.endswith("text.delta"))

    vectors = client.embeddings.create(model="embed", input=["Paris", "Rome"]).data
    assert [len(each.embedding) for each in vectors] == [576, 576]

    with pytest.raises(openai.AuthenticationError):
        client.with_options(api_key="the-engines-key").models.list()
    with pytest.raises(openai.BadRequestError):
        client.completions.create(prompt="word " * 5000, **SHORT)
    live.wait_until(lambda _: live.outcomes("smol") == {"met": 7, "invalid": 1})
    assert live.outcomes("embed") == {"met": 1}
    assert "-key" not in live.log.read_text()
