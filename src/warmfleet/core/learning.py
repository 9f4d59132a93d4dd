"""Learning a profile from what engines count, by non-negative least squares.

Each window of one replica gives equations that are linear in the profile's four coefficients:

- *Busy throughout*, its elapsed time is the sum of its steps. This is exact.
- Otherwise it may have idled, so its requests' own clocks are used: the gaps between their tokens,
  and the time their prompts took. These need a guess at what shared their steps, and weigh less.

Under a steady mix the last two coefficients cannot be told apart. A weak pull toward a prior
settles that, and does not change the work of a request of that mix.
"""

import math
from dataclasses import dataclass, field

import numpy as np
from scipy.optimize import nnls

from warmfleet.core.profile import Profile
from warmfleet.core.readings import (
    AT_S,
    CACHED_TOKENS,
    DECODE_GAPS,
    DECODE_S,
    FINISHED,
    OUTPUT_TOKENS,
    PREFILL_S,
    PROMPT_TOKENS,
    STEPS,
    Floats,
)

# Without a prior only these proportions are assumed, and only where the data is silent.
_USUAL_SHAPE = np.array([1, 4e-3, 8e-3, 4e-6])
_PULL_TO_USUAL, _PULL_TO_PRIOR = 0.003, 0.1
_LOOSE_WEIGHT = 0.1
_PROMPT_SHARING = 0.4  # fitted to the request-level model
_NEVER_IDLE_CONCURRENCY = 6
_HALF_LIFE_WINDOWS = 120
_CHANGE_OF_SPEED = 0.06
_FEWEST_EQUATIONS = 3


@dataclass(frozen=True, slots=True)
class Window:
    """Some seconds of several replicas, and what is known of their requests."""

    change: Floats  # a row a replica, in the columns of `Readings`
    always_running: Floats  # the fewest requests seen running
    finished_prompt_tokens: Floats  # of the requests that ended, leaving out the cached
    most_running: float
    prompt_tokens: float  # of a mean request, leaving out the cached
    context_tokens: float
    batch_tokens: float


@dataclass
class StepFit:
    """The sums that least squares needs, with older windows fading out."""

    moments: Floats = field(default_factory=lambda: np.zeros((5, 5)))
    equations: float = 0.0
    windows: int = 0
    drift: float = 0.0  # how much slower than fitted the last few busy windows were

    @property
    def is_ready(self) -> bool:
        return max(self.equations, self.windows) >= _FEWEST_EQUATIONS

    def add(self, window: Window, fitted: Profile | None) -> bool:
        """Returns True if the engines have changed speed, so that `fitted` is out of date."""
        exact, loose = _equations(window)
        if not len(exact) + len(loose):
            return False
        kept, has_changed = 0.5 ** (1 / _HALF_LIFE_WINDOWS), False
        if fitted and len(exact):
            slowdown = 1 / float((exact[:, :4] @ fitted.coefficients_s).mean())
            self.drift += 0.3 * (slowdown - 1 - self.drift)
            has_changed = min(abs(self.drift), abs(slowdown - 1)) > _CHANGE_OF_SPEED
            if has_changed:
                # Two speeds in one fit give nonsense, so restate the past at the new speed.
                restating = np.array([1, 1, 1, 1, slowdown])
                self.moments = self.moments * np.outer(restating, restating)
                kept, self.drift = 0.3, 0.0
        self.moments = kept * self.moments + exact.T @ exact + loose.T @ loose
        self.equations = kept * self.equations + len(exact) + len(loose)
        self.windows += 1
        return has_changed

    def solve(self, prior: Profile | None, tokens: Floats) -> tuple[Floats, float]:
        """The coefficients, and the relative standard error of the work of these `tokens`."""
        gram, sums, squares = self.moments[:4, :4], self.moments[:4, 4], self.moments[4, 4]
        shape = np.array(prior.coefficients_s) if prior else _USUAL_SHAPE
        # Keep the prior's proportions, but at the speed that was seen.
        centre = shape * (shape @ sums) / (shape @ gram @ shape)
        units = np.maximum(centre, 0.1 * centre[0] * _USUAL_SHAPE)
        pull = (_PULL_TO_PRIOR if prior else _PULL_TO_USUAL) ** 2
        normal = gram * np.outer(units, units) + pull * np.eye(4)
        root = np.linalg.cholesky(normal)
        target = np.linalg.solve(root, sums * units + pull * centre / units)
        # A little of each is kept, since a step or a token that is free has no capacity.
        fitted: Floats = np.maximum(nnls(root.T, target)[0], [1e-3, 1e-3, 1e-3, 0]) * units

        misfit = squares - 2 * fitted @ sums + fitted @ gram @ fitted
        variance = max(misfit / max(self.equations - 4, 1), 0.01**2)
        direction = np.array([0, *tokens]) * units
        error_s = math.sqrt(variance * direction @ np.linalg.solve(normal, direction))
        return fitted, error_s / float(tokens @ fitted[1:])


def _equations(window: Window) -> tuple[Floats, Floats]:
    """Rows of steps, prompt tokens, sequences, context tokens and seconds: exact, then loose."""
    change, context = window.change, window.context_tokens
    span_s, decode_s = change[:, AT_S], change[:, DECODE_S]
    prefilled = change[:, PROMPT_TOKENS] - np.nan_to_num(change[:, CACHED_TOKENS])
    gaps = np.fmin(change[:, DECODE_GAPS], change[:, OUTPUT_TOKENS])
    decoding = np.minimum(decode_s / span_s, window.most_running)

    is_busy = (decoding >= _NEVER_IDLE_CONCURRENCY) & (window.always_running > 0)
    is_busy &= change[:, STEPS] > 0
    exact = _relative(
        [change[:, STEPS], prefilled, gaps, gaps * context, span_s], is_busy.astype(float)
    )
    if is_busy.all():
        return exact, exact[:0]

    # A token shares its step with the requests that decode at an average moment, and its own.
    sequences = gaps * np.minimum(decoding + 1, window.most_running)
    decodes = [gaps, prefilled * decoding, sequences, sequences * context, decode_s]
    # vLLM adds a prompt's time when the request ends, llama.cpp together with its tokens.
    is_timed_at_end = ~np.isnan(change[:, FINISHED])
    prompts = np.where(is_timed_at_end, window.finished_prompt_tokens, prefilled)
    requests = np.where(is_timed_at_end, change[:, FINISHED], prefilled / window.prompt_tokens)
    steps = np.maximum(requests, requests / 2 + prompts / window.batch_tokens)
    beside = steps * np.nan_to_num(decoding)
    # The more of the time goes on prompts, the more often two of them share a step.
    sharing = 1 + _PROMPT_SHARING * np.minimum(change[:, PREFILL_S] / span_s, 1)
    prefills = [steps, prompts * sharing, beside, beside * context, change[:, PREFILL_S]]
    weight = ~is_busy * _LOOSE_WEIGHT
    return exact, np.concatenate(
        [
            _relative(decodes, weight * np.sqrt(np.minimum(gaps / 200, 1))),
            _relative(prefills, weight * np.sqrt(np.minimum(requests / 5, 1))),
        ]
    )


def _relative(columns: list[Floats], weights: Floats) -> Floats:
    """The usable rows, scaled so that each one's error counts as a share of its seconds."""
    rows = np.array(columns).T
    is_usable = (weights > 0) & (rows[:, 4] > 0) & np.isfinite(rows.sum(axis=1))
    rows = rows[is_usable]
    scaled: Floats = rows * (weights[is_usable] / rows[:, 4])[:, None]
    return scaled
