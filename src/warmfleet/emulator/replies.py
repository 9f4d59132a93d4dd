"""The bodies that the emulator answers with, in the shapes that vLLM gives them."""

import base64
import math
import random
import struct
import time
import uuid
from typing import Any

import msgspec

from warmfleet.emulator.asks import ChatAsk, Choice, EmbeddingAsk, TextAsk

_WORDS = (" this", " text", " is", " from", " an", " emulated", " engine", " and")
_DEFAULT_DIMENSIONS = 64

_Json = dict[str, Any]


class TextReply:
    """The answer to a chat or a completion: whole, or as the events of a stream."""

    def __init__(self, ask: TextAsk, choices: list[Choice], model: str) -> None:
        self._choices = choices
        self._is_chat = isinstance(ask, ChatAsk)
        options = ask.stream_options
        self._ends_with_usage = bool(options and options.include_usage)
        self._always_has_usage = bool(
            options and options.include_usage and options.continuous_usage_stats
        )
        self._usage = _usage(
            sum(choice.prompt_tokens for choice in choices[:: ask.n or 1]),
            sum(choice.output_tokens for choice in choices),
        )
        chat_object = "chat.completion.chunk" if ask.stream else "chat.completion"
        self._head = _head("chatcmpl" if self._is_chat else "cmpl", model) | {
            "object": chat_object if self._is_chat else "text_completion"
        }

    def whole(self) -> _Json:
        choices = []
        for index, choice in enumerate(self._choices):
            text = "".join(_word(count) for count in range(1, choice.output_tokens + 1))
            message = {"role": "assistant", "content": text}
            content = {"message": message} if self._is_chat else {"text": text}
            choices.append(self._choice(index, choice.output_tokens, content))
        return self._head | {"choices": choices, "usage": self._usage}

    def token_events(self, index: int, count: int) -> bytes:
        """The event of a choice's `count`th token. vLLM holds back the role until the first."""
        if not self._is_chat:
            return self._chunk(index, count, {"text": _word(count)})
        token = self._chunk(index, count, {"delta": {"content": _word(count)}})
        if count > 1:
            return token
        return self._chunk(index, 0, {"delta": {"role": "assistant", "content": ""}}) + token

    def last_events(self) -> bytes:
        usage = self._head | {"choices": [], "usage": self._usage}
        return (_event(usage) if self._ends_with_usage else b"") + b"data: [DONE]\n\n"

    def _chunk(self, index: int, count: int, content: _Json) -> bytes:
        chunk = self._head | {"choices": [self._choice(index, count, content)]}
        if self._always_has_usage:
            chunk["usage"] = _usage(self._choices[index].prompt_tokens, count)
        elif not self._is_chat:
            chunk["usage"] = None
        return _event(chunk)

    def _choice(self, index: int, count: int, content: _Json) -> _Json:
        choice = self._choices[index]
        finish_reason = choice.finish_reason if count == choice.output_tokens else None
        return {"index": index, **content, "logprobs": None, "finish_reason": finish_reason}


def embeddings(ask: EmbeddingAsk, choices: list[Choice], model: str) -> _Json:
    data = [
        {"index": index, "object": "embedding", "embedding": _vector(ask, choice.seed)}
        for index, choice in enumerate(choices)
    ]
    usage = _usage(sum(choice.prompt_tokens for choice in choices), 0)
    return _head("embd", model) | {"object": "list", "data": data, "usage": usage}


def models(model: str, max_model_len: int) -> _Json:
    card = {
        "id": model,
        "object": "model",
        "created": int(time.time()),
        "owned_by": "warmfleet",
        "max_model_len": max_model_len,
    }
    return {"object": "list", "data": [card]}


def error(message: str, status: int, kind: str) -> _Json:
    return {"error": {"message": message, "type": kind, "param": None, "code": status}}


def _vector(ask: EmbeddingAsk, seed: int) -> list[float] | str:
    draw = random.Random(seed)
    vector = [draw.gauss() for _ in range(ask.dimensions or _DEFAULT_DIMENSIONS)]
    norm = math.hypot(*vector)
    vector = [value / norm for value in vector]
    if ask.encoding_format == "base64":
        return base64.b64encode(struct.pack(f"<{len(vector)}f", *vector)).decode()
    return vector


def _head(id_prefix: str, model: str) -> _Json:
    return {"id": f"{id_prefix}-{uuid.uuid4().hex}", "created": int(time.time()), "model": model}


def _usage(prompt_tokens: int, output_tokens: int) -> _Json:
    return {
        "prompt_tokens": prompt_tokens,
        "total_tokens": prompt_tokens + output_tokens,
        "completion_tokens": output_tokens,
    }


def _word(count: int) -> str:
    return _WORDS[(count - 1) % len(_WORDS)]


def _event(chunk: _Json) -> bytes:
    return b"data: " + msgspec.json.encode(chunk) + b"\n\n"
