import numpy as np
import pytest

from warmfleet.errors import InputError
from warmfleet.traffic.load import load_trace
from warmfleet.traffic.trace import BATCH_REQUESTS

LOG = "time_s,prompt_tokens,output_tokens\n"
DATED_LOG = "timestamp,prompt_tokens,output_tokens\n"
SERIES = "time_s,requests\n"
TOTALS = "time_s,requests,prompt_tokens,output_tokens\n"


def arrays(trace):
    """Times, prompts and outputs of the whole trace, checked against what a trace promises."""
    batches = list(trace.batches())
    assert all(0 < len(batch) <= BATCH_REQUESTS for batch in batches)
    time_s, prompts, outputs = (
        np.concatenate([np.empty(0, kind), *(getattr(batch, name) for batch in batches)])
        for name, kind in [("time_s", "f8"), ("prompt_tokens", "i4"), ("output_tokens", "i4")]
    )
    assert (time_s.dtype, prompts.dtype, outputs.dtype) == (np.float64, np.int32, np.int32)
    assert (np.diff(time_s, prepend=0, append=trace.duration_s) >= 0).all()
    assert (prompts >= 1).all() and (outputs >= 1).all()
    return time_s, prompts, outputs


def rows(trace):
    return list(zip(*(column.tolist() for column in arrays(trace)), strict=True))


def assert_refused(path, *words, **options):
    with pytest.raises(InputError) as refusal:
        load_trace(path, **options)
    for word in (path.name, *words):
        assert word in str(refusal.value)
