import numpy as np
import pytest

from warmfleet.core.forecast import Forecaster
from warmfleet.core.history import DemandHistory

DAY = 1440


def forecast(series, tail=0.03):
    series = np.asarray(series, float)
    return Forecaster.fit(series, bucket_s=60, horizon_s=600).forecast(series, tail)


def noisy(level, spread, seed=0):
    return level * np.random.default_rng(seed).lognormal(0, spread, len(level))


def test_steady_demand_needs_no_margin_once_that_is_known():
    assert forecast([10] * 5).upper == pytest.approx(10.8)
    assert forecast([10] * DAY).upper == pytest.approx(10)


def test_the_margin_grows_with_the_errors_and_with_the_quantile():
    calm, wild = (noisy(np.full(2 * DAY, 10.0), spread) for spread in (0.02, 0.3))
    assert 10 < forecast(calm).upper < 11 < 13 < forecast(wild).upper
    assert forecast(wild, tail=0.3).upper < forecast(wild, tail=0.01).upper


@pytest.mark.parametrize("tail", [0.03, 0.2])
def test_the_upper_bound_is_exceeded_about_as_often_as_asked_on_unseen_data(tail):
    minutes = np.arange(7 * DAY)
    series = noisy(10 + 4 * np.sin(2 * np.pi * minutes / DAY), 0.1)
    forecaster = Forecaster.fit(series[: 4 * DAY], 60, 600)
    levels = np.convolve(series, [0.5, 0.5])
    exceeded = [
        levels[now : now + 11].max() > forecaster.forecast(series[:now], tail).upper
        for now in range(4 * DAY, 7 * DAY - 11, 5)
    ]
    assert tail / 2 < np.mean(exceeded) < tail * 1.6


def test_a_daily_jump_is_seen_coming_and_only_then():
    series = noisy(np.where(np.arange(5 * DAY) % DAY // 60 == 9, 30.0, 10.0), 0.03)
    nine = 4 * DAY + 9 * 60
    assert forecast(series[: nine - 9]).upper > 28
    assert forecast(series[: nine - 60]).upper < 13


def test_a_weekly_jump_is_seen_coming_and_only_then():
    series = noisy(np.where(np.arange(15 * DAY) % (7 * DAY) // 60 == 9, 30.0, 10.0), 0.03)
    assert forecast(series[: 14 * DAY + 9 * 60 - 9]).upper > 25
    assert forecast(series[: 13 * DAY + 9 * 60 - 9]).upper < 13


def test_a_climb_is_continued_and_a_step_is_not():
    assert forecast([10] * 60 + list(range(10, 40))).upper > 46
    assert max(forecast([10] * 60 + [20] * minutes).upper for minutes in range(2, 60)) < 24


def test_demand_that_has_fallen_is_let_go_even_if_it_only_ever_rose():
    series = noisy(np.array([*np.linspace(5, 45, 300), *[4] * 25]), 0.1)
    assert forecast(series).upper < 9


def test_a_gap_is_not_a_fall_in_demand():
    assert forecast([10] * 600 + [np.nan] * 300 + [10] * 3).upper == pytest.approx(10)


def test_silence_is_forecast_as_silence():
    assert forecast([0] * DAY).upper == 0


def test_history_marks_downtime_as_unknown_and_is_bounded():
    history = DemandHistory()
    for now_s in (15, 30, 45, 60, 75, 250):
        history.add(now_s, (now_s,) * 5)
    assert history.rows[:, 0] == pytest.approx([37.5, 75, np.nan, np.nan], nan_ok=True)
    history.add(1e9, (1.0,) * 5)
    assert len(history.rows) == 15 * DAY


@pytest.mark.parametrize(("bucket_s", "expected"), [(120, [2, 4]), (30, [1, 1, 2, 2, 3, 3, 4, 4])])
def test_history_survives_a_change_of_tick(bucket_s, expected):
    history = DemandHistory(rows=np.arange(1.0, 5)[:, None] * np.ones(6))
    history.rebucket(bucket_s)
    assert history.rows[:, 0].tolist() == expected
