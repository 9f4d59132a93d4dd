"""Request logs: one row a request, replayed as it is, thinned or multiplied."""

import re
from collections.abc import Iterator
from functools import partial

import numpy as np
from numpy.typing import NDArray

from warmfleet.errors import InputError
from warmfleet.traffic.columns import MISSPELT, Field, key
from warmfleet.traffic.limits import MAX_RATE, MAX_TOKENS, check_requests
from warmfleet.traffic.table import Table
from warmfleet.traffic.times import TimeUnit, read_times
from warmfleet.traffic.trace import BATCH_REQUESTS, Requests, Trace

# Copies come after their original, never before, so that the future does not leak into the past.
_COPIES_WITHIN_S = 10.0
_OWN_ZERO_WITHIN_S = 86_400.0

Lengths = tuple[NDArray[np.int32], NDArray[np.int32]]  # prompts and their outputs


def read_log(table: Table, time_unit: TimeUnit | None, rate_scale: float, seed: int) -> Trace:
    table.require(Field.TIME)
    if Field.PROMPT not in table and Field.OUTPUT not in table:
        meant_as_log = Field.PROMPT.lookalike(table.names) or Field.OUTPUT.lookalike(table.names)
        table.refuse_missing(Field.PROMPT if meant_as_log else Field.REQUESTS)
    table.require(Field.PROMPT, Field.OUTPUT)
    times = read_times(table, time_unit)
    order = np.argsort(times.since_first_s, kind="stable")
    time_s = times.since_first_s[order]
    _refuse_demand_series(table, time_s)
    if key(table.name(Field.TIME)) == key("time_s") and not times.is_unix:
        if times.first_s <= _OWN_ZERO_WITHIN_S:
            time_s = (time_s + times.first_s).round(6)
        else:
            table.note(f"time counts from the first request, at {times.first_s:,.0f} s")
    prompt_tokens, output_tokens = read_lengths(table)
    log = Requests(time_s, prompt_tokens[order], output_tokens[order])

    check_requests(table.path, len(log) * rate_scale)
    duration_s = max(float(time_s[-1]), 1.0)
    if rate_scale > 1:
        _check_peak(table, time_s, rate_scale)
        table.note(f"the copies of a request arrive within {_COPIES_WITHIN_S:g} s after it")
        duration_s += _COPIES_WITHIN_S
    return Trace(
        duration_s=duration_s,
        origin_unix_s=times.first_s if times.is_unix else None,
        expected_requests=len(log) * rate_scale,
        gaps_s=(),
        notes=tuple(table.notes),
        batches=partial(_batches, log, rate_scale, seed),
    )


def read_lengths(table: Table) -> Lengths:
    return _tokens(table, Field.PROMPT), _tokens(table, Field.OUTPUT)


def scale_counts(
    counts: NDArray[np.int64], rate_scale: float, random: np.random.Generator
) -> NDArray[np.int64]:
    """At 2.3, every request counts twice and three in ten, by chance, a third time."""
    whole, chance = divmod(rate_scale, 1)
    return counts * int(whole) + random.binomial(counts, chance)


def _tokens(table: Table, field: Field) -> NDArray[np.int32]:
    tokens = table.counts(field)
    table.refuse(
        field,
        tokens > MAX_TOKENS,
        f"is past the limit of {MAX_TOKENS:,} tokens. Correct it or, if rows are totals for an "
        "interval, add a requests column",
    )
    if zeros := np.count_nonzero(tokens == 0):
        table.note(f"{field} is 0 in {zeros:,} of the rows, and is replayed as 1")
    return np.maximum(tokens, 1).astype(np.int32)


def _refuse_demand_series(table: Table, time_s: NDArray[np.float64]) -> None:
    """A series whose `requests` is misspelt would pass for a log of a few huge requests."""
    counts_requests = any(re.search(r"requests|requestcount|^count$", key(n)) for n in table.names)
    if counts_requests or Field.REQUESTS.lookalike(table.names, MISSPELT):
        spacings_s = np.diff(time_s).round(3)
        if len(spacings_s) and np.mean(spacings_s == spacings_s.min()) > 0.5:
            table.refuse_missing(Field.REQUESTS)


def _check_peak(table: Table, time_s: NDArray[np.float64], rate_scale: float) -> None:
    busiest = np.bincount((time_s / _COPIES_WITHIN_S).astype(np.int64)).max()
    if (rate := busiest * rate_scale / _COPIES_WITHIN_S) > MAX_RATE:
        raise InputError(
            f"{table.path}: at --rate-scale {rate_scale:g} it peaks at {rate:,.0f} requests a "
            f"second, and the limit is {MAX_RATE:,}. Lower --rate-scale."
        )


def _batches(log: Requests, rate_scale: float, seed: int) -> Iterator[Requests]:
    copying, delaying = np.random.default_rng(seed).spawn(2)
    rows_a_turn = int(BATCH_REQUESTS / max(rate_scale, 1))
    rows, time_s = np.empty(0, np.int64), np.empty(0)  # made, but not yet handed out
    for first in range(0, len(log), rows_a_turn):
        end = min(first + rows_a_turn, len(log))
        copies = scale_counts(np.ones(end - first, np.int64), rate_scale, copying)
        new_rows = np.repeat(np.arange(first, end), copies)
        is_copy = np.diff(new_rows, prepend=-1) == 0
        delay_s = is_copy * delaying.uniform(0, _COPIES_WITHIN_S, len(new_rows))

        rows = np.concatenate([rows, new_rows])
        time_s = np.concatenate([time_s, log.time_s[new_rows] + delay_s])
        order = np.argsort(time_s, kind="stable")
        next_s = log.time_s[end] if end < len(log) else np.inf
        due, later = np.split(order, [np.count_nonzero(time_s <= next_s)])
        for at in range(0, len(due), BATCH_REQUESTS):
            batch = due[at : at + BATCH_REQUESTS]
            yield Requests(
                time_s[batch], log.prompt_tokens[rows[batch]], log.output_tokens[rows[batch]]
            )
        rows, time_s = rows[later], time_s[later]
