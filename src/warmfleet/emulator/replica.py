"""An engine laid out in time, and counted when and how vLLM counts. The caller owns the clock.

A step begins when the one before it ends, or when a request finds the replica idle. However late
`advance` is called, the steps keep those times, so the caller's jitter never adds up.
"""

from dataclasses import dataclass
from typing import Literal, NamedTuple

from warmfleet.core.prefixes import BLOCK_TOKENS
from warmfleet.core.profile import Profile
from warmfleet.emulator.adapters import Adapters
from warmfleet.emulator.engine import Engine, Job, Step
from warmfleet.emulator.metrics import Metrics

FinishReason = Literal["stop", "length"]


class Emission(NamedTuple):
    """The end of a step, at which each of `jobs` gained one token."""

    at_s: float
    jobs: list[Job]


@dataclass(slots=True)
class _Progress:
    finish_reason: FinishReason
    arrived_s: float
    adapter: str | None
    is_embedding: bool
    queue_s: float | None = None
    first_token_s: float = 0.0
    last_token_s: float = 0.0


class EmulatedReplica:
    """The `now_s` of successive calls must not go back."""

    def __init__(
        self,
        profile: Profile,
        model: str,
        block_tokens: int = BLOCK_TOKENS,
        *,
        has_prefix_cache: bool = True,
        max_adapters: int = 0,
    ) -> None:
        self._engine = Engine(profile, block_tokens)
        self._has_prefix_cache = has_prefix_cache
        self._adapters = Adapters(max_adapters)
        self._metrics = Metrics(self._engine, model, has_prefix_cache, max_adapters)
        self._progress: dict[Job, _Progress] = {}
        self._step: Step | None = None
        self._step_end_s = 0.0
        self._unreported: list[Emission] = []

    @property
    def in_flight(self) -> int:
        return self._engine.in_flight

    @property
    def next_step_end_s(self) -> float | None:
        """When `advance` next has something to do; None while idle."""
        return self._step_end_s if self._step else None

    def submit(
        self,
        prompt_tokens: int,
        output_tokens: int,
        now_s: float,
        finish_reason: FinishReason = "length",
        *,
        blocks: tuple[int, ...] = (),
        adapter: str | None = None,
    ) -> Job:
        """No output means an embedding: a job that ends with its prefill, and counts no token."""
        job = Job(prompt_tokens, output_tokens or 1, blocks if self._has_prefix_cache else ())
        if min(prompt_tokens, job.output_tokens) < 1 or not self._engine.fits(job):
            raise ValueError(f"cannot run {prompt_tokens} prompt and {output_tokens} output tokens")
        self._run_until(now_s)  # or the job would join steps that began before it arrived
        self._engine.add(job)
        self._progress[job] = _Progress(finish_reason, now_s, adapter, output_tokens == 0)
        if adapter:
            self._adapters.enter(adapter)
        if self._step is None:
            self._begin_step(now_s)
        return job

    def abort(self, job: Job) -> None:
        """Drops the job, unless it has ended. Like vLLM, counts no finished request for it."""
        if job in self._progress:
            self._forget(job)
            self._engine.abort(job)

    def advance(self, now_s: float) -> list[Emission]:
        """Runs the steps that end by `now_s`, and returns all tokens since the last call."""
        self._run_until(now_s)
        emissions, self._unreported = self._unreported, []
        return emissions

    def metrics_page(self, epoch_s: float = 0.0) -> str:
        """`epoch_s` is the Unix time at which the caller's clock read zero."""
        return self._metrics.page(epoch_s)

    def _forget(self, job: Job) -> None:
        if adapter := self._progress.pop(job).adapter:
            self._adapters.leave(adapter)

    def _run_until(self, now_s: float) -> None:
        while self._step and self._step_end_s <= now_s:
            if jobs := self._engine.end_step(self._step):
                self._count_tokens(jobs, self._step_end_s)
                self._unreported.append(Emission(self._step_end_s, jobs))
            if self._adapters.most_loaded:
                self._metrics.note_adapters(self._adapters.in_flight, self._step_end_s)
            self._step = None
            if self._engine.in_flight:
                self._begin_step(self._step_end_s)

    def _begin_step(self, at_s: float) -> None:
        self._step = self._engine.begin_step()
        self._step_end_s = at_s + self._step.duration_s
        self._metrics.preemptions += len(self._step.preempted)
        for job in self._step.admitted:
            progress = self._progress[job]
            if progress.adapter:  # as in vLLM, the whole batch waits for a load
                self._step_end_s += self._adapters.use(progress.adapter)
            if progress.queue_s is None:  # a return after an eviction is not counted
                progress.queue_s = at_s - progress.arrived_s
                self._metrics.prefix_queries += job.prompt_tokens if self._has_prefix_cache else 0
                self._metrics.prefix_hits += job.cached_tokens

    def _count_tokens(self, jobs: list[Job], at_s: float) -> None:
        # vLLM counts from a step's output. It never sees a step that only read part of a prompt,
        # and books a whole prompt to the step that gave its first token.
        metrics, prompt_tokens, cached_tokens, output_tokens = self._metrics, 0, 0, len(jobs)
        for job in jobs:
            progress = self._progress[job]
            if job.generated == 1:
                prompt_tokens += job.prompt_tokens
                cached_tokens += job.cached_tokens
                output_tokens -= progress.is_embedding
                progress.first_token_s = at_s
                metrics.ttft_s.observe(at_s - progress.arrived_s)
            else:
                metrics.gap_s.observe(at_s - progress.last_token_s)
            progress.last_token_s = at_s
            if job.is_finished:
                self._count_request(job, progress)
                self._forget(job)
        metrics.prompt_tokens += prompt_tokens
        metrics.output_tokens += output_tokens
        metrics.cached_tokens += cached_tokens
        metrics.step_tokens.observe(prompt_tokens - cached_tokens + output_tokens)

    def _count_request(self, job: Job, progress: _Progress) -> None:
        assert progress.queue_s is not None
        scheduled_s = progress.arrived_s + progress.queue_s
        decode_s = progress.last_token_s - progress.first_token_s
        metrics = self._metrics
        metrics.finished[progress.finish_reason] += 1
        metrics.prompt_lengths.observe(job.prompt_tokens)
        metrics.output_lengths.observe(0 if progress.is_embedding else job.output_tokens)
        metrics.latency_s.observe(progress.last_token_s - progress.arrived_s)
        metrics.queue_s.observe(progress.queue_s)
        metrics.inference_s.observe(progress.last_token_s - scheduled_s)
        metrics.prefill_s.observe(progress.first_token_s - scheduled_s)
        metrics.decode_s.observe(decode_s)
        metrics.tpot_s.observe(decode_s / max(job.output_tokens - 1, 1))
