"""Attainment and replica-hours of warmfleet, untuned, beside the best fixed fleet.

Usage: python benchmarks/replay_cost.py [CASE...]
"""

import sys
from concurrent.futures import ThreadPoolExecutor

from cases import CASES, replay, require_data


def row(name: str) -> str:
    ours = replay(CASES[name], "--learn", "--skip", "24h")
    fixed = replay(CASES[name], "--policy", "fixed", "--skip", "24h")
    return (
        f"| {name} | {ours['requests']:,} | {ours['attainment']:.2%} | {ours['replica_hours']:,.0f}"
        f" | {fixed['most_replicas']} | {fixed['attainment']:.2%} | {fixed['replica_hours']:,.0f}"
        f" | {ours['replica_hours'] / fixed['replica_hours']:.2f} |"
    )


require_data()
print("| Case | Requests | Attained | Replica-hours | Fixed fleet | Attained | Hours | Ratio |")
with ThreadPoolExecutor(2) as threads:
    for line in threads.map(row, sys.argv[1:] or CASES):
        print(line, flush=True)
