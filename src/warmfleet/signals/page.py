"""The series of a Prometheus text page, read only as far as they are wanted.

prometheus-client needs about 11 ms for a vLLM page, nearly all of it on labels. Labels repeat from
scrape to scrape and from replica to replica, so it is handed each distinct set once.
"""

import re
from collections.abc import Container, Mapping
from functools import lru_cache
from typing import NamedTuple

from prometheus_client.parser import text_string_to_metric_families

from warmfleet.errors import WarmfleetError

_NAMED_LINE = re.compile(r"^[ \t]*([\w:]+)(.*)", re.MULTILINE)
_MAX_LINE_CHARS = 16_384  # vLLM's longest, cache_config_info, has about 1,000


class ScrapeError(WarmfleetError):
    """A replica's metrics could not be fetched or understood."""


class Series(NamedTuple):
    labels: Mapping[str, str]
    value: float


def read_series(text: str, names: Container[str]) -> dict[str, list[Series]]:
    """The series that have one of the names. Other lines are not checked."""
    found: dict[str, list[Series]] = {}
    for name, rest in _NAMED_LINE.findall(text):
        if name in names:
            try:
                found.setdefault(name, []).append(_parse_series(rest))
            except ValueError as error:
                raise ScrapeError(f"unreadable metrics line {(name + rest)[:120]!r}") from error
    return found


def _parse_series(after_name: str) -> Series:
    if len(after_name) > _MAX_LINE_CHARS:
        raise ValueError("line too long")
    labels, brace, numbers = after_name.rpartition("}")
    value, *_timestamp = numbers.split()
    return Series(_parse_labels(labels + brace), float(value))


@lru_cache(maxsize=8192)
def _parse_labels(braces: str) -> Mapping[str, str]:
    (family,) = text_string_to_metric_families(f"series{braces} 0")
    labels = family.samples[0].labels
    float(labels.get("le", 0))  # a bucket's edge must be a number
    return labels
