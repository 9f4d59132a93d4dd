import aiohttp
from openai.types.responses import Response

from tests.emulator.rig import EXACT, chat


async def test_a_response_is_valid_and_says_what_a_chat_would(client):
    response = await client.responses.create(model="chat", input="say hello, please")
    Response.model_validate(response.to_dict())
    reply = await chat(client)
    assert response.status == "completed"
    assert response.output_text == reply.choices[0].message.content
    usage = response.usage
    assert (usage.input_tokens, usage.output_tokens) == (4, reply.usage.completion_tokens)


async def test_the_clients_helper_assembles_a_stream(client):
    ask = {"model": "chat", "instructions": "word " * 70, "input": "hi"}
    whole = await client.responses.create(**ask)
    async with client.responses.stream(**ask) as stream:
        events = [event async for event in stream]
        final = await stream.get_final_response()
    assert [event.type.removeprefix("response.") for event in events] == [
        *("created", "in_progress", "output_item.added", "content_part.added"),
        *["output_text.delta"] * whole.usage.output_tokens,
        *("output_text.done", "content_part.done", "output_item.done", "completed"),
    ]
    assert [event.sequence_number for event in events] == list(range(len(events)))
    assert events[-5].snapshot == final.output_text == whole.output_text
    assert (final.usage.input_tokens, final.usage.input_tokens_details.cached_tokens) == (71, 64)


async def test_a_stream_cut_by_its_limit_ends_as_incomplete(client):
    stream = await client.responses.create(
        model="chat", input="hi", max_output_tokens=300, stream=True, extra_body=EXACT
    )
    last = [event async for event in stream][-1]
    assert (last.type, last.response.usage.output_tokens) == ("response.incomplete", 300)
    assert last.response.incomplete_details.reason == "max_output_tokens"


async def test_events_are_named_and_no_done_follows_them(client):
    body = {"input": "hi", "stream": True}
    async with aiohttp.request("POST", f"{client.base_url}responses", json=body) as response:
        events = (await response.text()).removesuffix("\n\n").split("\n\n")
    assert events[0].startswith("event: response.created\ndata: {")
    assert events[-1].startswith("event: response.completed\ndata: {")


async def test_input_may_hold_messages_images_and_tool_results(client):
    picture = {"type": "input_image", "image_url": "data:image/png;base64,AAAA"}
    items = [
        {"role": "user", "content": [{"type": "input_text", "text": "what is this"}, picture]},
        {"type": "function_call", "call_id": "1", "name": "look", "arguments": "{}"},
        {"type": "function_call_output", "call_id": "1", "output": "a cat"},
        {"role": "assistant", "content": [{"type": "output_text", "text": "cat"}]},
    ]
    response = await client.responses.create(model="chat", input=items, max_output_tokens=1)
    assert response.usage.input_tokens == 1006
