import numpy as np
import pytest

from warmfleet.errors import InputError
from warmfleet.traffic.generate import generate_requests


def test_arrivals_follow_ramps_and_steps():
    rates = [(0, 0), (100, 400), (100, 50), (200, 50), (200, 0), (250, 0)]
    time_s = generate_requests(rates, 500, 100, seed=0).time_s
    assert (np.diff(time_s) >= 0).all()
    expected = np.array([5000, 15_000, 2500, 2500, 0])
    counts, _ = np.histogram(time_s, bins=5, range=(0, 250))
    assert (np.abs(counts - expected) <= 4 * np.sqrt(expected)).all()


def test_arrivals_are_poisson_and_lengths_have_their_means():
    requests = generate_requests([(0, 100), (1000, 100)], 500, 20, seed=0)
    gaps_s = np.diff(requests.time_s)
    assert gaps_s.std() / gaps_s.mean() == pytest.approx(1, abs=0.02)
    assert requests.prompt_tokens.mean() == pytest.approx(500, rel=0.015)
    assert requests.output_tokens.mean() == pytest.approx(20, rel=0.015)
    assert requests.output_tokens.min() >= 1


def test_the_seed_decides_the_requests():
    first, again, other = (generate_requests([(0, 9), (9, 9)], 50, 5, seed) for seed in (1, 1, 2))
    assert np.array_equal(first.time_s, again.time_s)
    assert np.array_equal(first.prompt_tokens, again.prompt_tokens)
    assert not np.array_equal(first.time_s, other.time_s)


@pytest.mark.parametrize(
    ("rates", "mean_tokens"),
    [
        ([], 5),
        ([(5, 1), (0, 1)], 5),
        ([(0, 1), (5, -1)], 5),
        ([(0, 1), (5, np.nan)], 5),
        ([(0, 1e15), (5, 1)], 5),
        ([(0, 1), (5, 1)], 0),
    ],
)
def test_impossible_traffic_is_refused(rates, mean_tokens):
    with pytest.raises(InputError):
        generate_requests(rates, mean_tokens, 5, seed=0)
