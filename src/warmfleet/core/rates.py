"""A tenant's limit on tokens. The gateway calls this source; the replay compiles it."""

import math
from dataclasses import dataclass

BURST_S = 60.0  # a minute's tokens may be used at once


@dataclass(slots=True, eq=False, kw_only=True)
class TokenBucket:
    """It may be overdrawn by one request, so that no request is too large ever to pass."""

    tokens_per_s: float  # this gateway's share of the tenant's rate
    used_tokens: float = 0.0
    at_s: float = 0.0


def limited_for_s(bucket: TokenBucket, now_s: float) -> float:
    """How long until the tenant may send again; zero if it may now."""
    if bucket.tokens_per_s == math.inf:
        return 0.0
    spend(bucket, 0, now_s)
    return max(bucket.used_tokens / bucket.tokens_per_s - BURST_S, 0)


def spend(bucket: TokenBucket, tokens: float, now_s: float) -> None:
    """An estimate on arrival and its error at the end, which is a refund if it is negative."""
    if bucket.tokens_per_s < math.inf:
        earned_tokens = bucket.tokens_per_s * max(now_s - bucket.at_s, 0)
        bucket.used_tokens = max(max(bucket.used_tokens - earned_tokens, 0) + tokens, 0)
        bucket.at_s = max(now_s, bucket.at_s)
