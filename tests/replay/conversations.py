"""Seeded traffic with senders and shared prefixes."""

from itertools import count

import numpy as np

from warmfleet.traffic.trace import DETAILS, Prefixes, Requests, Sender, Trace


def with_conversations(requests, block_tokens, *, senders=(Sender(),), users=20, turns=5, seed=0):  # noqa: B008
    """Each request is a user's next turn, and its prompt is added to the conversation so far."""
    random, fresh, ids = np.random.default_rng(seed), count(1), []
    histories = [(0, [])] * users
    details, prompts = np.zeros(len(requests), DETAILS), requests.prompt_tokens.copy()
    for row, user in enumerate(random.integers(users, size=len(requests))):
        tokens, blocks = histories[user] if random.random() > 1 / turns else (0, [])
        prompts[row] += tokens
        blocks = blocks + [next(fresh) for _ in range(prompts[row] // block_tokens - len(blocks))]
        histories[user] = prompts[row] + requests.output_tokens[row], blocks
        details[row] = user % len(senders), len(ids), len(blocks), 0
        ids += blocks
    made = Requests(requests.time_s, prompts, requests.output_tokens, details)
    prefixes = Prefixes(np.array(ids, np.int64), block_tokens)
    duration_s = float(made.time_s[-1]) + 1
    return Trace(duration_s, None, len(made), (), (), lambda: iter([made]), senders, prefixes)


def rows_of(requests, prefixes=None):
    """Each request as (time, prompt tokens, output tokens, blocks)."""
    blocks = [()] * len(requests)
    if prefixes:
        spans = requests.details[["first_block", "blocks"]].tolist()
        blocks = [tuple(prefixes.ids[first : first + size].tolist()) for first, size in spans]
    columns = requests.time_s, requests.prompt_tokens, requests.output_tokens
    return list(zip(*(column.tolist() for column in columns), blocks, strict=True))
