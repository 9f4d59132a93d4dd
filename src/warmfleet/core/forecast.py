"""An upper quantile of the peak demand during the coming start time.

The expected peak is the current level plus a weighted sum of clues: how the level stands against
longer averages and recent peaks, whether it is climbing, and what followed at this time on earlier
days and a week ago. The weights are fitted by replaying the history against itself, so a clue that
has not helped on this traffic gets none. The errors of that same backtest give the margin.

Errors usually scale with demand, but not in a lull, from which demand may come back all at once.
Those are kept apart, and weighed by the demand that came.
"""

import math
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from warmfleet.core.readings import Floats

Indexes = NDArray[np.int64]

_DAY_S = 86_400
_BACKTEST_DAYS = 8
_MOST_BACKTESTS = 1500
# For: a constant, two averages, three peaks, a steady climb, the daily shape and the weekly one.
_PRIOR_WEIGHTS = np.array([0, 0, 0, 0, 0, 0, 1, 0.8, 0.8])
_WEIGHT_SPREAD = 0.25  # how far a weight is expected to lie from its prior
_LEAST_NOISE = 0.08  # assumed even of flat traffic, or a single blip would set the weights
_LULL = 0.4  # of the recent peak
_LULL_COST = 8  # demand that comes back to a shrunken fleet fails outright, not by a little
_FIRST_MARGIN = 0.08  # until there are errors to go by
_FREAK_HORIZONS = 2  # so many of the worst errors never set the margin: one step is no pattern


@dataclass(frozen=True, slots=True)
class Forecast:
    """In the unit of the series."""

    level: float
    expected_peak: float
    upper: float


@dataclass(frozen=True)
class Forecaster:
    """Weights and errors fitted to a series with one value a bucket."""

    horizon: int  # in buckets, as is the day
    day: int
    weights: Floats
    clue_bounds: Floats  # the lowest and the highest of each, as multiples of `_Clues.size`
    errors: "_Errors"  # as multiples of `_Clues.unrest`
    lull_errors: "_Errors"  # unforeseen rises, as shares of `_Clues.lull`
    horizons_tested: float

    @classmethod
    def fit(cls, series: Floats, bucket_s: float, horizon_s: float) -> "Forecaster":
        horizon, day = max(math.ceil(horizon_s / bucket_s), 2), round(_DAY_S / bucket_s)
        past = _Past(series, horizon, day)
        last = len(series) - 1 - past.reach
        first = max(last - _BACKTEST_DAYS * day, horizon)
        stride = max(math.ceil((last - first) / _MOST_BACKTESTS), 1)
        at = np.arange(last, first, -stride)
        at = at[np.isfinite(series[at] + series[at + past.reach])]
        clues = past.clues(at)
        clues, at = clues.where(clues.size > 0), at[clues.size > 0]  # long silence teaches nothing

        coming = past.coming_peak(at)
        rises = coming - clues.level
        # Clipped, so that one leap from near silence does not outweigh a week.
        scaled = (np.c_[clues.values, rises] / clues.size[:, None]).clip(-3, 3)
        inputs, outputs = scaled[:, :-1], scaled[:, -1]
        weights = _fit_weights(inputs, outputs, repeats=max(horizon / stride, 1))
        # A weight is trusted only for values that it was fitted on, unless it rests on its prior.
        bounds = np.array([inputs.min(axis=0, initial=0), inputs.max(axis=0, initial=0)])
        bounds[:, _PRIOR_WEIGHTS > 0] = [[-np.inf], [np.inf]]
        errors = coming - clues.expected_peak(weights, bounds)
        is_lull = clues.lull > 0
        usual = errors[~is_lull] / clues.unrest[~is_lull]
        unforeseen = rises * (errors > 0.2 * coming)
        returns = (unforeseen[is_lull] / clues.lull[is_lull]).clip(max=1)
        shares = coming / (coming.sum() or 1)
        horizons = len(at) * stride / horizon
        return cls(
            horizon,
            day,
            weights,
            bounds,
            _Errors.of(usual, np.full(len(usual), 1 / max(len(usual), 1)), horizon / stride),
            _Errors.of(returns, shares[is_lull], horizon / stride),
            horizons,
        )

    def forecast(self, series: Floats, tail: float) -> Forecast:
        """The peak that is exceeded with probability `tail`."""
        clues = _Past(series, self.horizon, self.day).clues(np.array([len(series) - 1]))
        level = float(clues.level[0])
        peak = float(clues.expected_peak(self.weights, self.clue_bounds)[0])
        trust = min(self.horizons_tested / (12 * _FREAK_HORIZONS), 1.0)
        margin = max(
            (1 - trust) * _FIRST_MARGIN * peak,
            self.errors.exceeded_by(tail) * float(clues.unrest[0]),
        )
        comeback = self.lull_errors.exceeded_by(tail / _LULL_COST) * float(clues.lull[0])
        return Forecast(level, peak, max(peak + margin, level + comeback if comeback > 0 else 0))


@dataclass(frozen=True)
class _Errors:
    """A backtest's errors, largest first, each with the share of cases at or above it."""

    sizes: Floats
    shares: Floats
    freaks: int

    @classmethod
    def of(cls, sizes: Floats, shares: Floats, tests_a_horizon: float) -> "_Errors":
        order = np.argsort(-sizes)
        return cls(sizes[order], shares[order].cumsum(), round(_FREAK_HORIZONS * tests_a_horizon))

    def exceeded_by(self, share: float) -> float:
        rank = max(int(self.shares.searchsorted(share)), self.freaks)
        is_known = rank < len(self.sizes) and len(self.sizes) > 2 * self.freaks
        return float(self.sizes[rank]) if is_known else 0.0


def _fit_weights(inputs: Floats, outputs: Floats, repeats: float) -> Floats:
    """Ridge regression in which outliers count less. Each test is there `repeats` times over."""
    weights = _PRIOR_WEIGHTS
    for _ in range(4 if len(outputs) else 0):
        errors = np.abs(outputs - inputs @ weights)
        usual = 2 * np.median(errors) + 0.01
        counted = inputs.T * usual / np.maximum(errors, usual)
        pull = repeats * (max(usual, _LEAST_NOISE) / _WEIGHT_SPREAD) ** 2
        normal = counted @ inputs + pull * np.eye(len(weights))
        weights = np.linalg.solve(normal, counted @ outputs + pull * _PRIOR_WEIGHTS)
    return weights


@dataclass(frozen=True)
class _Clues:
    """What was known at some moments, a row each."""

    level: Floats
    size: Floats  # of demand around then
    unrest: Floats  # how far demand was apt to move
    lull: Floats  # how far it was below its recent peak, if it was far below; else zero
    values: Floats

    def expected_peak(self, weights: Floats, bounds: Floats) -> Floats:
        size = np.maximum(self.size, 1e-300)[:, None]
        values = self.values.clip(bounds[0] * size, bounds[1] * size)
        peaks: Floats = np.maximum(self.level + values @ weights, 0)
        return peaks

    def where(self, is_kept: NDArray[np.bool_]) -> "_Clues":
        return _Clues(*(column[is_kept] for column in vars(self).values()))


class _Past:
    """Windows on a series. The backtest and the forecast see it through the same code."""

    def __init__(self, series: Floats, horizon: int, day: int) -> None:
        self._horizon, self._day = horizon, day
        self._series = _bridged(series)
        # Shorter bursts are absorbed by the engines' batches, and capacity allows for them.
        self._smoothing = max(round(horizon / 5), 1)
        self.reach = horizon + self._smoothing - 1

    def coming_peak(self, at: Indexes) -> Floats:
        peaks: Floats = self._levels(at + self.reach, self.reach).max(axis=-1)
        return peaks

    def clues(self, at: Indexes) -> _Clues:
        horizon = self._horizon
        levels = self._levels(at, 36 * horizon)
        level = levels[:, 0]
        mean, long_mean = levels[:, :horizon].mean(axis=1), levels[:, : 4 * horizon].mean(axis=1)
        peaks = [levels[:, : count * horizon].max(axis=1) for count in (1, 6, 36)]
        daily, weekly = self._seasonal_rises(at)
        size = np.max([level, mean, daily, daily + weekly], axis=0) + 0.05 * peaks[-1]
        lull = (peaks[-1] - level) * (level < _LULL * peaks[-1])
        # How much its moves differ from one to the next: a steady climb is not unrest.
        moves = levels[:, : 8 * horizon] - levels[:, horizon : 9 * horizon]
        turns = np.sort(np.abs(moves[:, : 6 * horizon] - moves[:, horizon : 7 * horizon]))
        unrest = np.minimum(turns[:, 3 * horizon] / 2, 0.2 * size) + 0.05 * size
        # The least of three rises in a row, so that a single step is not taken for a climb.
        lag = max(horizon // 2, self._smoothing)
        rises = -np.diff(levels[:, : 3 * lag + 1 : lag])
        climb = rises.min(axis=1).clip(0) * self.reach / lag
        weekly *= np.abs(weekly) > 0.25 * size  # a single day is mostly noise
        values = [size, *(np.array([mean, long_mean, *peaks]) - level), climb, daily, weekly]
        return _Clues(level, size, unrest, lull, np.array(values).T)

    def _seasonal_rises(self, at: Indexes) -> tuple[Floats, Floats]:
        """The usual rise at this time of day, and by how much last week's differed."""
        then = at[:, None] - self._day * np.arange(1, 8)
        is_seen = (then >= self._horizon) & (self._day > self.reach)
        rises = self.coming_peak(then) - self._levels(then, self._horizon).mean(axis=-1)
        ordered, days = np.sort(np.where(is_seen, rises, np.inf)), is_seen.sum(axis=1)
        rows = np.arange(len(at))
        median = (ordered[rows, (days - 1) // 2] + ordered[rows, days // 2]) / 2
        daily = np.where(days > 0, median, 0)
        return daily, np.where(is_seen[:, -1], rises[:, -1] - daily, 0)

    def _levels(self, at: Indexes, count: int) -> Floats:
        """The smoothed series at each moment and before it, newest first."""
        back = np.arange(count + self._smoothing)
        sums = self._series.take(at[..., None] - back, mode="clip").cumsum(axis=-1)
        ends = sums[..., self._smoothing - 1 : -1].copy()
        ends[..., 1:] -= sums[..., : count - 1]
        levels: Floats = ends / self._smoothing
        return levels


def _bridged(series: Floats) -> Floats:
    """Carry the last known value across gaps."""
    is_known = np.isfinite(series)
    if is_known.all():
        return series
    known_at = np.where(is_known, np.arange(len(series)), is_known.argmax())
    return series[np.maximum.accumulate(known_at)]
