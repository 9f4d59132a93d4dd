"""What a request body asks of the engine: how long each prompt is, and how long its answer."""

import re
import zlib
from dataclasses import dataclass
from itertools import islice
from typing import Annotated, Literal, TypeVar

import msgspec
from msgspec import Meta, Struct

from warmfleet.emulator.replica import FinishReason

_TOKEN = re.compile(r"\w{1,8}|[^\w\s]")
_MEDIA_TOKENS = 1000  # for a part that is not text, whatever its size
_NATURAL_LENGTHS = range(16, 257)
_MAX_CHOICES = 1024
_DEFAULT_COMPLETION_TOKENS = 16

_Positive = Annotated[int, Meta(ge=1)]
_Prompts = str | list[int | str | list[int]]
_Prompt = list[str | list[int] | None]  # its pieces: text, token ids, or None for a media part


class Refusal(Exception):
    """A request that vLLM would answer with an error."""

    def __init__(self, message: str, status: int = 400, kind: str = "BadRequestError") -> None:
        super().__init__(message)
        self.status, self.kind = status, kind


@dataclass(frozen=True, slots=True)
class Choice:
    """One sequence for the engine to run."""

    prompt_tokens: int
    output_tokens: int
    finish_reason: FinishReason
    seed: int  # the same for the same prompt


class Ask(Struct, kw_only=True):
    """A request body. As in vLLM, unknown fields are ignored and `model` may be left out."""

    model: str | None = None


class _StreamOptions(Struct):
    include_usage: bool | None = None
    continuous_usage_stats: bool | None = None


class TextAsk(Ask, kw_only=True):
    max_tokens: _Positive | None = None
    min_tokens: Annotated[int, Meta(ge=0)] = 0
    ignore_eos: bool = False
    n: _Positive | None = None
    temperature: Annotated[float, Meta(ge=0)] | None = None
    top_p: Annotated[float, Meta(gt=0, le=1)] | None = None
    stream: bool | None = None
    stream_options: _StreamOptions | None = None

    def __post_init__(self) -> None:
        if self.stream_options and not self.stream:
            raise ValueError("Stream options can only be defined when `stream=True`.")

    def choices(self, max_model_len: int) -> list[Choice]:
        prompts, copies = self._prompts(), self.n or 1
        _limit_choices(len(prompts) * copies)
        choices = [self._choice(prompt, max_model_len) for prompt in prompts]
        return [choice for choice in choices for _ in range(copies)]

    def _prompts(self) -> list[_Prompt]:
        raise NotImplementedError

    def _output_limit(self) -> int | None:
        raise NotImplementedError

    def _choice(self, prompt: _Prompt, max_model_len: int) -> Choice:
        limit = self._output_limit()
        prompt_tokens = _count_tokens(prompt, limit or 1, max_model_len)
        limit = limit or max_model_len - prompt_tokens
        if self.min_tokens > limit:
            raise Refusal(f"min_tokens must be at most max_tokens={limit}, got {self.min_tokens}.")
        seed = _seed(prompt)
        natural = max(_NATURAL_LENGTHS[seed % len(_NATURAL_LENGTHS)], self.min_tokens)
        if self.ignore_eos or natural >= limit:
            return Choice(prompt_tokens, limit, "length", seed)
        return Choice(prompt_tokens, natural, "stop", seed)


class _Part(Struct):
    type: str = "text"
    text: str = ""


class _Message(Struct):
    role: str
    content: str | list[_Part | str] | None = None


class ChatAsk(TextAsk, kw_only=True):
    messages: Annotated[list[_Message], Meta(min_length=1)]
    max_completion_tokens: _Positive | None = None

    def _output_limit(self) -> int | None:
        return self.max_completion_tokens or self.max_tokens

    def _prompts(self) -> list[_Prompt]:
        prompt: _Prompt = []
        for message in self.messages:
            content = message.content or ""
            for part in [content] if isinstance(content, str) else content:
                if isinstance(part, str):
                    prompt.append(part)
                else:
                    prompt.append(part.text if part.type == "text" else None)
        return [prompt]


class CompletionAsk(TextAsk, kw_only=True):
    prompt: _Prompts

    def _output_limit(self) -> int:
        return self.max_tokens or _DEFAULT_COMPLETION_TOKENS

    def _prompts(self) -> list[_Prompt]:
        return _split(self.prompt)


class EmbeddingAsk(Ask, kw_only=True):
    input: _Prompts
    encoding_format: Literal["float", "base64"] = "float"
    dimensions: Annotated[int, Meta(ge=1, le=4096)] | None = None

    def choices(self, max_model_len: int) -> list[Choice]:
        """An embedding is a prefill, which to the engine is a request for one token."""
        prompts = _split(self.input)
        _limit_choices(len(prompts))
        return [
            Choice(_count_tokens(prompt, 1, max_model_len), 1, "stop", _seed(prompt))
            for prompt in prompts
        ]


_A = TypeVar("_A", bound=Ask)


def read_ask(body: bytes, kind: type[_A], model: str) -> _A:
    try:
        ask = msgspec.json.decode(body, type=kind, strict=False)
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
        raise Refusal(str(error), kind="Bad Request") from error
    if ask.model and ask.model != model:
        raise Refusal(f"The model `{ask.model}` does not exist.", 404, "NotFoundError")
    return ask


def _split(prompts: _Prompts) -> list[_Prompt]:
    """The API takes a text, a list of token ids, or a list of either."""
    if isinstance(prompts, str):
        batch: list[str | list[int]] = [prompts]
    else:
        token_ids = [item for item in prompts if isinstance(item, int)]
        batch = [item for item in prompts if not isinstance(item, int)]
        if token_ids and batch:
            raise Refusal("A list of token ids cannot also hold texts or lists.")
        batch = batch or [token_ids]
    if not all(batch):
        raise Refusal("The prompt cannot be empty.")
    return [[prompt] for prompt in batch]


def _limit_choices(count: int) -> None:
    if count > _MAX_CHOICES:
        raise Refusal(f"The request needs {count} sequences; the limit is {_MAX_CHOICES}.")


def _count_tokens(prompt: _Prompt, output_tokens: int, max_model_len: int) -> int:
    """Refuses a prompt that leaves no room for its output, without counting on to its end."""
    count = 0
    for piece in prompt:
        if isinstance(piece, str):
            count += sum(1 for _ in islice(_TOKEN.finditer(piece), max_model_len))
        else:
            count += _MEDIA_TOKENS if piece is None else len(piece)
        if count >= max_model_len:
            break
    count = max(count, 1)
    if count + output_tokens > max_model_len:
        raise Refusal(
            f"This model's maximum context length is {max_model_len} tokens. Your request has "
            f"at least {count} input tokens and needs room for {output_tokens} output tokens. "
            "Shorten the prompt or lower max_tokens."
        )
    return count


def _seed(prompt: _Prompt) -> int:
    return zlib.crc32(msgspec.json.encode(prompt))
