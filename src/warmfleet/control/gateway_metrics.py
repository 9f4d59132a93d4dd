"""The sum of the gateways' metrics, whose counters neither fall nor leap as they come and go."""

from collections.abc import Collection, Iterator

from prometheus_client import Metric

from warmfleet.gateway.link import Family


class SummedMetrics:
    def __init__(self) -> None:
        self._sums: dict[str, Family] = {}  # a gauge's has no samples
        self._latest: dict[str, dict[str, Family]] = {}  # by gateway
        self._taken_s: dict[str, float] = {}

    def note(self, gateway: str, families: list[Family], taken_s: float) -> None:
        if taken_s < self._taken_s.get(gateway, taken_s):
            return
        self._taken_s[gateway] = taken_s
        latest = {family.name: family for family in families}
        earlier = self._latest.get(gateway, latest)
        self._latest[gateway] = latest
        for name, family in latest.items():
            sums = self._sums.setdefault(
                name, Family(name, family.meaning, family.kind, {})
            ).samples
            if family.kind != "gauge":
                before = earlier[name].samples if name in earlier else {}
                for series, value in family.samples.items():
                    sums[series] = sums.get(series, 0) + max(value - before.get(series, 0), 0)

    def forget(self, gateway: str) -> None:
        self._latest.pop(gateway, None)
        self._taken_s.pop(gateway, None)

    def collect(self, live: Collection[str]) -> Iterator[Metric]:
        for name, family in self._sums.items():
            sums = dict(family.samples)
            for gateway in live if family.kind == "gauge" else ():
                if own := self._latest.get(gateway, {}).get(name):
                    for series, value in own.samples.items():
                        sums[series] = sums.get(series, 0) + value
            metric = Metric(name, family.meaning, family.kind)
            for (sample_name, labels), value in sums.items():
                metric.add_sample(sample_name, dict(labels), value)
            yield metric
