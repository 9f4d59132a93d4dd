"""Which headers cross the gateway: the end-to-end ones (RFC 9110, section 7.6.1)."""

from collections.abc import Sequence

Headers = Sequence[tuple[bytes, bytes]]

_HOP_BY_HOP = frozenset(
    b"connection keep-alive proxy-authenticate proxy-authorization proxy-connection te trailer"
    b" transfer-encoding upgrade content-length".split()
)
# The gateway sends the body whole and decompressed, and must be able to read the reply.
_NOT_FOR_REPLICAS = _HOP_BY_HOP | set(
    b"host expect content-type content-encoding accept-encoding".split()
)


def for_replica(headers: Headers) -> bytes:
    """A client's headers as the lines of a request."""
    lines = [b"%b: %b\r\n" % header for header in _without(_NOT_FOR_REPLICAS, headers)]
    return b"Content-Type: application/json\r\nAccept-Encoding: identity\r\n" + b"".join(lines)


def for_client(headers: Headers) -> list[tuple[str, str]]:
    return [
        (name.decode(), value.decode(errors="replace"))
        for name, value in _without(_HOP_BY_HOP, headers)
    ]


def value_of(lowercase_name: bytes, headers: Headers) -> bytes:
    """A header's values in lower case, joined by commas; empty if it is absent."""
    return b",".join([value for name, value in headers if name.lower() == lowercase_name]).lower()


def _without(names: frozenset[bytes], headers: Headers) -> Headers:
    listed = value_of(b"connection", headers).replace(b",", b" ").split()
    dropped = names if names.issuperset(listed) else names.union(listed)
    return [header for header in headers if header[0].lower() not in dropped]
