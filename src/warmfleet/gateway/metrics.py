"""The gateway's counts as Prometheus metric families."""

from collections.abc import Iterator, Mapping

from prometheus_client import Metric
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily

from warmfleet.core.samples import Tally
from warmfleet.gateway.ledger import Ledger, Outcome

_PREFIX = "warmfleet_gateway_"


def families(
    ledgers: Mapping[str, Ledger],
    in_flight: Mapping[str, Mapping[str, int]],
    rejected: Mapping[str, int],
) -> Iterator[Metric]:
    def counter(name: str, meaning: str, values: list[float]) -> Metric:
        family = CounterMetricFamily(_PREFIX + name, meaning, labels=["model"])
        for model, value in zip(ledgers, values, strict=True):
            family.add_metric([model], value)
        return family

    def histogram(name: str, meaning: str, tallies: list[Tally]) -> Metric:
        family = HistogramMetricFamily(_PREFIX + name, meaning, labels=["model"])
        for model, tally in zip(ledgers, tallies, strict=True):
            counts = tally.histogram()
            buckets = zip(map(str, counts.edges), counts.at_most, strict=True)
            family.add_metric([model], [*buckets, ("+Inf", counts.count)], counts.total)
        return family

    each = ledgers.values()
    yield counter("offered_requests", "Requests that arrived.", [one.offered for one in each])
    yield counter(
        "requests_inside_objective",
        "Requests that ended whole and in time.",
        [one.outcomes[Outcome.MET] for one in each],
    )
    yield counter("retries", "Requests sent to another replica.", [one.retries for one in each])
    yield counter(
        "prompt_tokens",
        "Prompt tokens of whole replies.",
        [one.prompt_lengths.histogram().total for one in each],
    )
    yield counter(
        "output_tokens",
        "Output tokens of whole replies.",
        [one.output_lengths.histogram().total for one in each],
    )
    yield histogram("ttft_seconds", "Time to a stream's first token.", [one.ttft_s for one in each])
    yield histogram(
        "first_answer_seconds",
        "Time to a stream's first token that is not reasoning.",
        [one.first_answer_s for one in each],
    )
    yield histogram(
        "tpot_seconds", "Mean gap between a whole stream's tokens.", [one.tpot_s for one in each]
    )
    yield histogram(
        "latency_seconds", "Time to the end of a whole reply.", [one.latency_s for one in each]
    )

    ended = CounterMetricFamily(
        _PREFIX + "requests", "Requests that ended.", labels=["model", "outcome"]
    )
    for model, ledger in ledgers.items():
        for outcome, count in ledger.outcomes.items():
            ended.add_metric([model, outcome.value], count)
    yield ended

    busy = GaugeMetricFamily(
        _PREFIX + "in_flight_requests", "Requests at a replica now.", labels=["model", "replica"]
    )
    for model, counts in in_flight.items():
        for replica_id, count in counts.items():
            busy.add_metric([model, replica_id], count)
    yield busy

    unread = CounterMetricFamily(
        _PREFIX + "rejected_requests", "Requests turned down before routing.", labels=["code"]
    )
    for code, count in rejected.items():
        unread.add_metric([code], count)
    yield unread
