"""Time and memory of the azure-conv replay on one core, and how they grow with the trace.

Usage: python benchmarks/replay_speed.py   (Linux)
"""

import csv
import os
import tempfile
from dataclasses import replace
from pathlib import Path

from cases import CASES, replay, require_data

INTERVAL_S = 10
SHORT_ROWS = 6048  # a tenth of the week


def repeated(counts: list[str], times: int, folder: str) -> Path:
    """The same stretch over and over, so that only the length differs."""
    path = Path(folder, f"times-{times}.csv")
    rows = (f"{row * INTERVAL_S},{count}\n" for row, count in enumerate(counts * times))
    path.write_text("time_s,requests\n" + "".join(rows))
    return path


def show(name: str, result: dict) -> None:
    print(f"| {name} | {result['requests']:,} | {result['wall_s']:.1f} | {result['peak_mb']:.0f} |")


require_data()
os.sched_setaffinity(0, {min(os.sched_getaffinity(0))})
week = CASES["azure-conv"]
with tempfile.TemporaryDirectory() as folder, week.demand.open() as file:
    cache = {"NUMBA_CACHE_DIR": folder}
    print("| Trace | Requests | Seconds | Peak MB |")
    show("azure-conv, first run (compiles)", replay(week, "--learn", environment=cache))
    show("azure-conv", replay(week, "--learn", environment=cache))

    counts = [row["requests"] for row in csv.DictReader(file)][-SHORT_ROWS:]
    short, long = (
        replay(replace(week, demand=repeated(counts, times, folder)), "--learn", environment=cache)
        for times in (1, 10)
    )
    show("its last 16.8 hours", short)
    show("those, ten times over", long)
    times = (f"{long[key] / short[key]:.1f}x" for key in ("wall_s", "peak_mb"))
    print("Ten times the trace costs {} the time and {} the memory.".format(*times))
