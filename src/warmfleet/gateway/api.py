"""The gateway's routes, and the shape of its own errors."""

import math
from dataclasses import dataclass
from typing import Any

import msgspec
import numpy as np
from aiohttp import web

MAX_BODY_BYTES = 32 * 2**20
MAX_NESTING = 64

CHAT, COMPLETIONS, EMBEDDINGS = "/v1/chat/completions", "/v1/completions", "/v1/embeddings"
RESPONSES = "/v1/responses"
MODEL_ROUTES = (CHAT, COMPLETIONS, EMBEDDINGS, RESPONSES)

_ERROR_TYPES = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error"}
_LONGEST_RETRY_S = 86_400


class ApiError(Exception):
    """A failure that the client is told about in OpenAI's shape."""

    def __init__(
        self, status: int, code: str, message: str, headers: dict[str, str] | None = None
    ) -> None:
        super().__init__(message)
        self.status = status
        self.code = code
        self.headers = headers or {}

    def as_response(self) -> web.Response:
        return json_response({"error": self._fields()}, self.status, self.headers)

    def as_event(self, route: str, sequence_number: int) -> bytes:
        """The last event of a stream whose status has already been sent."""
        fields = self._fields()
        if route != RESPONSES:
            return b"data: %b\n\n" % msgspec.json.encode({"error": fields})
        # This API's error event is flat, but OpenAI's client raises only on an `error` key.
        event = fields | {"type": "error", "sequence_number": sequence_number, "error": fields}
        return b"event: error\ndata: %b\n\n" % msgspec.json.encode(event)

    def _fields(self) -> dict[str, object]:
        kind = "server_error" if self.status >= 500 else "invalid_request_error"
        kind = _ERROR_TYPES.get(self.status, kind)
        return {"message": str(self), "type": kind, "param": None, "code": self.code}


def retry_later(status: int, code: str, message: str, after_s: float) -> ApiError:
    """Retry-After is in whole seconds. It is rounded up, so that the retry does not come early."""
    whole_s = math.ceil(max(1, min(_LONGEST_RETRY_S, after_s)))
    return ApiError(status, code, message, {"Retry-After": str(whole_s)})


def unavailable(code: str, message: str) -> ApiError:
    return retry_later(503, code, message, 5)


def json_response(
    content: object, status: int = 200, headers: dict[str, str] | None = None
) -> web.Response:
    body = msgspec.json.encode(content)
    return web.Response(body=body, status=status, headers=headers, content_type="application/json")


@dataclass(slots=True)
class Call:
    """A client's request, ready to be sent to a replica."""

    route: str
    model: str
    body: bytes
    streamed: bool
    hides_usage: bool  # the gateway asked for usage and the client did not
    choices: int
    max_output_tokens: int | None  # of one choice


class _Fields(msgspec.Struct):
    model: str
    stream: bool | None = None
    stream_options: dict[str, Any] | None = None
    # Whether these are valid is for the engine to say.
    n: Any = None
    max_tokens: Any = None
    max_completion_tokens: Any = None
    max_output_tokens: Any = None


_decode_fields = msgspec.json.Decoder(_Fields).decode
split_object = msgspec.json.Decoder(dict[str, msgspec.Raw]).decode  # leaves the values unparsed


def read_call(route: str, body: bytes) -> Call:
    """Read the few fields that the gateway acts on. All others stay as the client wrote them."""
    if _is_too_deep(body):
        message = f"The request body is nested more than {MAX_NESTING} levels deep."
        raise ApiError(400, "nested_too_deep", message)
    try:
        fields = _decode_fields(body.decode())
    except msgspec.ValidationError as error:
        raise ApiError(400, "invalid_field", f"The request is not valid: {error}.") from error
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        raise ApiError(400, "invalid_json", f"The request body is not JSON: {error}.") from error

    options = fields.stream_options or {}
    streamed = bool(fields.stream) and route != EMBEDDINGS
    hides_usage = streamed and route != RESPONSES and not options.get("include_usage")
    if hides_usage:
        asking = {"stream_options": options | {"include_usage": True}}
        body = msgspec.json.encode(split_object(body) | asking)

    cap = fields.max_completion_tokens or fields.max_output_tokens or fields.max_tokens
    max_output_tokens = 0 if route == EMBEDDINGS else _as_count(cap)
    choices = _as_count(fields.n) or 1
    return Call(route, fields.model, body, streamed, hides_usage, choices, max_output_tokens)


def _as_count(value: object) -> int | None:
    return value if isinstance(value, int) and 0 < value < 2**31 else None


_DEPTH_STEPS = bytes.maketrans(b'[{]}"', b"\x01\x01\xff\xff\x00")  # as int8: +1, -1, and 0
_OTHER_BYTES = bytes(set(range(256)) - set(b'[{]}"'))


def _is_too_deep(body: bytes) -> bool:
    if body.count(b"{") + body.count(b"[") <= MAX_NESTING:
        return False
    unescaped = body.replace(b"\\\\", b"").replace(b'\\"', b"")
    steps = np.frombuffer(unescaped.translate(_DEPTH_STEPS, _OTHER_BYTES), np.int8)
    in_string = np.logical_xor.accumulate(steps == 0)
    # Depth moves by one, so it passes the limit before int8 can wrap.
    return bool(steps[~in_string].cumsum(dtype=np.int8).max(initial=0) > MAX_NESTING)
