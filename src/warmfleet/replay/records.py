"""The flat records that the compiled model works on."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

Records = NDArray[Any]
Record = Any  # one element of `Records`; compiled code reads its fields as attributes

NONE = -1  # the end of a list of jobs
WHEEL_STEPS = 256


def _record(floats: str, integers: str, *others: tuple[str, str, int]) -> np.dtype[Any]:
    fields: list[Any] = [(name, "f8") for name in floats.split()]
    fields += [(name, "i8") for name in integers.split()]
    return np.dtype([*fields, *others], align=True)


# One request in flight. `next` links it into whichever list it is on.
JOB = _record(
    "arrived_s scheduled_s first_token_s evicted_s",
    "prompt_tokens output_tokens generated last_step admission is_scored next",
)

# One replica's scheduler. A job is on one of its lists:
#   waiting     first come first served, with evicted jobs put back at the head
#   prefilling  a single job whose prompt did not fit in the last step
#   prefilled   jobs whose prompt ends in this step
#   wheel       decoding jobs, filed under their last step modulo the wheel's size, so that a step
#               costs the same however many requests it carries
ENGINE = _record(
    "step_ends_s step_s idle_since_s",
    "steps in_flight running decoding context_tokens kv_used_tokens admissions"
    " waiting waiting_tail prefilling to_prefill prefilled",
    ("wheel", "i4", WHEEL_STEPS),
)

# What all replicas share: the profile, the objective, the free jobs and the score.
WORLD = _record(
    "base_s per_prompt_token_s per_sequence_s per_context_token_s ttft_s tpot_s latency_s",
    "max_sequences max_batch_tokens kv_tokens"
    " free_job offered met missed too_long scored scored_met",
)
