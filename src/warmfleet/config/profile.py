"""A profile file."""

from pydantic import Field

from warmfleet.config.fields import Section, Version
from warmfleet.core.profile import Profile

_SLOWEST_MS = 600_000


class StepMilliseconds(Section):
    base: float = Field(gt=0, le=_SLOWEST_MS, examples=[28.8])
    per_prompt_token: float = Field(ge=0, le=_SLOWEST_MS, examples=[0.11])
    per_sequence: float = Field(ge=0, le=_SLOWEST_MS, examples=[0.28])
    per_context_token: float = Field(ge=0, le=_SLOWEST_MS, examples=[0.0001])


class ProfileFile(Section):
    version: Version = 1
    step_ms: StepMilliseconds
    max_sequences: int = Field(ge=1, le=100_000, examples=[128])
    max_batch_tokens: int = Field(ge=1, le=10**9, examples=[2048])
    kv_tokens: int = Field(ge=1, le=10**12, examples=[440_000])

    def profile(self) -> Profile:
        return Profile(
            base_s=self.step_ms.base / 1000,
            per_prompt_token_s=self.step_ms.per_prompt_token / 1000,
            per_sequence_s=self.step_ms.per_sequence / 1000,
            per_context_token_s=self.step_ms.per_context_token / 1000,
            max_sequences=self.max_sequences,
            max_batch_tokens=self.max_batch_tokens,
            kv_tokens=self.kv_tokens,
        )
