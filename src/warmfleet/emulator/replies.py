"""The bodies that the emulator answers with, in the shapes that vLLM gives them."""

import base64
import math
import random
import struct
import time
import uuid
from collections.abc import Sequence
from typing import Any

import msgspec

from warmfleet.emulator.asks import Ask, ChatAsk, Choice, EmbeddingAsk, TextAsk

_WORDS = (" this", " text", " is", " from", " an", " emulated", " engine", " and")
_DEFAULT_DIMENSIONS = 64

Json = dict[str, Any]


class TextReply:
    """The answer to a chat or a completion: whole, or as the events of a stream."""

    def __init__(self, ask: TextAsk, choices: list[Choice]) -> None:
        self._choices = choices
        self._is_chat = isinstance(ask, ChatAsk)
        options = ask.stream_options
        self._ends_with_usage = bool(options and options.include_usage)
        self._always_has_usage = bool(
            options and options.include_usage and options.continuous_usage_stats
        )
        self._copies = ask.n or 1
        self._encoded: dict[tuple[int, str], bytes] = {}
        chat_object = "chat.completion.chunk" if ask.stream else "chat.completion"
        self._head = _head("chatcmpl" if self._is_chat else "cmpl", ask) | {
            "object": chat_object if self._is_chat else "text_completion"
        }

    def whole(self, cached_tokens: list[int]) -> Json:
        choices = []
        for index, choice in enumerate(self._choices):
            text = text_of(choice.output_tokens)
            message = {"role": "assistant", "content": text}
            content = {"message": message} if self._is_chat else {"text": text}
            choices.append(self._choice(index, choice.output_tokens, content))
        return self._head | {"choices": choices, "usage": self._last_usage(cached_tokens)}

    def first_events(self) -> bytes:
        return b""  # vLLM holds back the role until the first token

    def token_events(self, index: int, count: int) -> bytes:
        """The events of a choice's `count`th token."""
        if self._always_has_usage or count in (1, self._choices[index].output_tokens):
            return self._encode_token(index, count)
        key = (index, word(count))  # in mid-stream, nothing else tells two chunks apart
        if key not in self._encoded:
            self._encoded[key] = self._encode_token(index, count)
        return self._encoded[key]

    def last_events(self, cached_tokens: list[int]) -> bytes:
        usage = self._head | {"choices": [], "usage": self._last_usage(cached_tokens)}
        return (event(usage) if self._ends_with_usage else b"") + b"data: [DONE]\n\n"

    def _last_usage(self, cached_tokens: list[int]) -> Json:
        """The choices of one prompt count it once."""
        usage = _usage(
            sum(choice.prompt_tokens for choice in self._choices[:: self._copies]),
            sum(choice.output_tokens for choice in self._choices),
        )
        details = {"cached_tokens": sum(cached_tokens[:: self._copies])}
        return usage | {"prompt_tokens_details": details}

    def _encode_token(self, index: int, count: int) -> bytes:
        if not self._is_chat:
            return self._chunk(index, count, {"text": word(count)})
        token = self._chunk(index, count, {"delta": {"content": word(count)}})
        if count > 1:
            return token
        return self._chunk(index, 0, {"delta": {"role": "assistant", "content": ""}}) + token

    def _chunk(self, index: int, count: int, content: Json) -> bytes:
        chunk = self._head | {"choices": [self._choice(index, count, content)]}
        if self._always_has_usage:
            chunk["usage"] = _usage(self._choices[index].prompt_tokens, count)
        elif not self._is_chat:
            chunk["usage"] = None
        return event(chunk)

    def _choice(self, index: int, count: int, content: Json) -> Json:
        choice = self._choices[index]
        finish_reason = choice.finish_reason if count == choice.output_tokens else None
        return {"index": index, **content, "logprobs": None, "finish_reason": finish_reason}


def embeddings(ask: EmbeddingAsk, choices: list[Choice]) -> Json:
    data = [
        {"index": index, "object": "embedding", "embedding": _vector(ask, choice.seed)}
        for index, choice in enumerate(choices)
    ]
    usage = _usage(sum(choice.prompt_tokens for choice in choices), 0)
    return _head("embd", ask) | {"object": "list", "data": data, "usage": usage}


def models(model: str, adapters: Sequence[str], max_model_len: int) -> Json:
    def card(name: str, parent: str | None, length: int | None) -> Json:
        return {
            "id": name,
            "object": "model",
            "created": int(time.time()),
            "owned_by": "warmfleet",
            "root": name,
            "parent": parent,
            "max_model_len": length,
        }

    cards = [card(model, None, max_model_len), *(card(name, model, None) for name in adapters)]
    return {"object": "list", "data": cards}


def error(message: str, status: int, kind: str) -> Json:
    return {"error": {"message": message, "type": kind, "param": None, "code": status}}


def word(count: int) -> str:
    return _WORDS[(count - 1) % len(_WORDS)]


def text_of(tokens: int) -> str:
    return "".join(map(word, range(1, tokens + 1)))


def event(chunk: Json) -> bytes:
    return b"data: " + msgspec.json.encode(chunk) + b"\n\n"


def _vector(ask: EmbeddingAsk, seed: int) -> list[float] | str:
    draw = random.Random(seed)
    vector = [draw.gauss() for _ in range(ask.dimensions or _DEFAULT_DIMENSIONS)]
    norm = math.hypot(*vector)
    vector = [value / norm for value in vector]
    if ask.encoding_format == "base64":
        return base64.b64encode(struct.pack(f"<{len(vector)}f", *vector)).decode()
    return vector


def _head(id_prefix: str, ask: Ask) -> Json:
    reply_id = f"{id_prefix}-{uuid.uuid4().hex}"
    return {"id": reply_id, "created": int(time.time()), "model": ask.model}


def _usage(prompt_tokens: int, output_tokens: int) -> Json:
    return {
        "prompt_tokens": prompt_tokens,
        "total_tokens": prompt_tokens + output_tokens,
        "completion_tokens": output_tokens,
    }
