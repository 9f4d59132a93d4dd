"""Inferring an engine's limits, and remembering how hard it has been seen to work."""

from dataclasses import dataclass

import numpy as np

from warmfleet.core.activity import Activity
from warmfleet.core.profile import Profile
from warmfleet.core.readings import (
    CACHED_TOKENS,
    FULL_KV,
    KV_TOKENS,
    KV_USE,
    OUTPUT_TOKENS,
    PROMPT_TOKENS,
    RUNNING,
    STEPS,
    WAITING,
    Floats,
)

# Until something is seen: vLLM's defaults on its smallest GPUs, and a cache that never fills.
_USUAL_LIMITS = 256, 2048, 10**9
_MANY_STEPS, _LONG_QUEUE = 20, 5
_ENOUGH_EVIDENCE = 8


@dataclass
class EngineLimits:
    """No engine publishes its sequence limit. It shows as a count at which requests queue.

    A request also waits for the current step to end, so one sighting proves nothing.
    """

    plateau: int = 0  # the most requests seen running on one replica
    evidence: int = 0  # that requests queue at the plateau
    max_sequences: int | None = None
    step_tokens: float = 0.0  # the most that a mean step has carried
    has_filled_steps: bool = False  # so that step_tokens is the token budget itself
    kv_tokens: int | None = None

    @property
    def is_near(self) -> bool:
        """Whether there are signs, short of proof, that the plateau is the limit."""
        return self.evidence >= _ENOUGH_EVIDENCE / 4

    def observe(self, engines: Activity) -> None:
        running = engines.after[:, RUNNING]
        highest = np.fmax.reduce(running)
        if highest > self.plateau:
            self.plateau, self.evidence = int(highest), 0
        if self.max_sequences and highest > self.max_sequences:
            self.max_sequences = None
        if not (engines.waiting > 0 and highest > 0):
            return
        is_queueing = (engines.after[:, WAITING] > 0) & ~(engines.after[:, KV_USE] > FULL_KV)
        # A long queue with slots and memory to spare can only be waiting for the token budget.
        both = np.array([engines.before, engines.after])
        is_starved = (both[..., WAITING] >= _LONG_QUEUE) & (both[..., RUNNING] < 0.9 * self.plateau)
        is_starved &= both[..., KV_USE] < FULL_KV / 2
        self.has_filled_steps |= self._observe_steps(engines.change[is_starved.all(axis=0)])

        is_queueing &= running == highest
        if not is_queueing.any():
            return
        before = engines.before[is_queueing]
        has_lasted = ((before[:, WAITING] > 0) & (before[:, RUNNING] == highest)).any()
        if highest == self.plateau:
            self.evidence = min(self.evidence + (4 if has_lasted else 1), _ENOUGH_EVIDENCE)
        elif has_lasted and engines.waiting > engines.running / 4:  # the limit may now be lower
            self.plateau, self.evidence = int(highest), 0
        if self.evidence >= _ENOUGH_EVIDENCE:
            self.max_sequences = self.plateau

    def observe_sizes(self, engines: Activity, window: Floats) -> None:
        """`window` is the change of their counters over many steps."""
        kv_tokens = np.fmin.reduce(engines.after[:, KV_TOKENS])
        if kv_tokens >= 1:
            self.kv_tokens = int(kv_tokens)
        self._observe_steps(window)

    def _observe_steps(self, change: Floats) -> bool:
        """False if there were too few: vLLM books a whole prompt to one, so only a mean tells."""
        busy = change[change[:, STEPS] >= _MANY_STEPS]
        if len(busy):
            tokens = busy[:, PROMPT_TOKENS] - busy[:, CACHED_TOKENS] + busy[:, OUTPUT_TOKENS]
            self.step_tokens = float(
                np.fmax.reduce(tokens / busy[:, STEPS], initial=self.step_tokens)
            )
        return len(busy) > 0 and self.step_tokens >= 1

    def as_profile_limits(self, prior: Profile | None) -> tuple[int, int, int]:
        """Sequences, tokens a step and KV tokens: what was seen, else the prior, else the usual."""
        assumed = _USUAL_LIMITS
        if prior:
            assumed = prior.max_sequences, prior.max_batch_tokens, prior.kv_tokens
        step_tokens = round(self.step_tokens)
        return (
            self.max_sequences or max(assumed[0], self.plateau),
            step_tokens if self.has_filled_steps else max(assumed[1], step_tokens),
            self.kv_tokens or assumed[2],
        )
