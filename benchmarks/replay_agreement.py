"""One trace and one fleet.yaml, live on emulators and through `replay --gateway`.

Live, the client judges attainment, and replica-hours come from polling /status. Two things make
the runs comparable, and neither looks at a result:

- A replay begins with some ready replicas and no memory. So a first `warmfleet run` starts that
  many and leaves them, its state is deleted, and the run that is measured adopts them.
- In a replay, a replica serves exactly `start_time` after the decision. Live, Python must load and
  the controller must notice, so the emulator's own `--start-time` is shorter by both. The table
  shows what the starts then took.

Usage: PYTHONPATH=. python benchmarks/replay_agreement.py [--seed N] [--duration S]
"""

import argparse
import asyncio
import csv
import shlex
import shutil
import time
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path
from statistics import mean, median

import numpy as np
import proxies
import rig as rigs
import uvloop
from client import Call, Client
from proxies import Warmfleet
from rig import Rig, note, print_table

from tests.engines import CHAT, LLAMA_70B
from warmfleet.traffic.generate import log_normal_tokens

PROFILE, OBJECTIVE = rigs.sped_up(LLAMA_70B, CHAT, 2)
MEAN_TOKENS = 1024, 96  # of a prompt, and of an answer
# Requests a second, each until a share of the duration. A replica carries about nine.
STEPS = {0.12: 5, 0.28: 26, 0.46: 6, 0.62: 42, 0.82: 8, 1.0: 34}
FIRST_REQUEST_S = 1.0  # the client needs a moment to see that the controller has begun
MOST_REPLICAS = 8
STARTS_A_RUN = 20  # the duration, in start times
TICK_S = 2.0
# Replicas are tended every second: an order waits for the next turn, a ready one half as long.
NOTICE_S = 1.5
POLL_S = 0.25


@dataclass(frozen=True)
class Run:
    attainment: float
    replica_hours: float
    counts: list[tuple[float, int]]  # the desired count, at the start and at each change
    starts_s: list[float]

    def moves(self, sign: int) -> int:
        return sum(sign * (new - old) > 0 for (_, old), (_, new) in pairwise(self.counts))


def changes(series: list[tuple[float, int]]) -> list[tuple[float, int]]:
    return [series[0], *(new for old, new in pairwise(series) if new[1] != old[1])]


def make_trace(duration_s: float, seed: int) -> list[Call]:
    random = np.random.default_rng(seed)
    edges_s = FIRST_REQUEST_S, *(share * duration_s for share in STEPS)
    steps = [
        random.uniform(from_s, until_s, random.poisson(rate * (until_s - from_s)))
        for (from_s, until_s), rate in zip(pairwise(edges_s), STEPS.values(), strict=True)
    ]
    times_s = np.sort(np.concatenate(steps)).round(6)
    columns = times_s, *(log_normal_tokens(each, len(times_s), random) for each in MEAN_TOKENS)
    return [Call(*row) for row in zip(*(column.tolist() for column in columns), strict=True)]


def loading_s() -> float:
    """From starting an emulator to its first answer: the median of three."""
    times_s = []
    with rigs.new_rig() as rig:
        profile = rig.write("profile.yaml", rigs.profile_document(PROFILE))
        for _ in range(3):
            began_s = time.monotonic()
            rig.emulator(profile).wait_for("/health")
            times_s.append(time.monotonic() - began_s)
    return median(times_s)


def write_fleet(rig: Rig, start_s: float, wait_s: float, fewest: int = 1) -> Path:
    profile = rig.write("profile.yaml", rigs.profile_document(PROFILE))
    command = [*rigs.WARMFLEET, "emulate", f"--profile={profile}", f"--start-time={wait_s:.3f}s"]
    model = {
        "slo": rigs.slo_document(OBJECTIVE),
        "replicas": {"min": fewest, "max": MOST_REPLICAS},
        "start_time": f"{start_s:g}s",
        "profile": str(profile),
        "fleet": {"local": {"command": shlex.join(command) + " --port {port}"}},
    }
    return proxies.write_fleet(rig, model, tick=f"{TICK_S:g}s", state_dir="state")


def replay(rig: Rig, config: Path, calls: list[Call], start_s: float) -> Run:
    log, timeline = rig.folder / "requests.csv", rig.folder / "timeline.csv"
    lines = (f"{call.due_s},{call.prompt_tokens},{call.output_tokens}\n" for call in calls)
    log.write_text("time_s,prompt_tokens,output_tokens\n" + "".join(lines))
    result = rigs.run_warmfleet("replay", log, "-c", config, "--gateway", "--timeline", timeline)
    rows = csv.DictReader(timeline.read_text().splitlines())
    counts = [(float(row["time_s"]), int(row["ready"]) + int(row["starting"])) for row in rows]
    return Run(result["attainment"], result["replica_hours"], changes(counts), [start_s])


def leave_replicas_running(rig: Rig, config: Path, count: int) -> None:
    controller = proxies.warmfleet(rig, config, "--keep-replicas")
    try:
        controller.wait_until_ready(count)
    finally:
        rig.exits.callback(rigs.kill, controller.family())
    controller.process.terminate()
    controller.process.wait()
    shutil.rmtree(rig.folder / "state")


async def live(controller: Warmfleet, calls: list[Call]) -> Run:
    client, status = Client(controller.port), controller.status()
    # The trace starts at the first decision, as in a replay.
    client.origin_s -= time.time() - status["pools"]["default"]["decided_at_s"]
    playing = asyncio.create_task(client.play(calls))
    end_s, polls = calls[-1].due_s, [(0.0, status)]
    while client.now_s < end_s:
        await asyncio.sleep(POLL_S)
        status = await asyncio.to_thread(controller.status)
        status["pools"] = None  # most of its size
        polls.append((min(client.now_s, end_s), status))
    await playing

    billed_s = sum(
        (until_s - from_s) * (status["ready"] + status["starting"] + status["draining"])
        for (from_s, status), (until_s, _) in pairwise(polls)
    )
    for problem in {problem for _, status in polls for problem in status["problems"][:1]}:
        note(f"/status said: {problem}")
    return Run(
        attainment=mean(call.is_inside(OBJECTIVE) for call in calls),
        replica_hours=billed_s / 3600,
        counts=changes([(at_s, status["desired"]) for at_s, status in polls]),
        starts_s=starts_s(polls),
    )


def starts_s(polls: list[tuple[float, dict]]) -> list[float]:
    """From each rise in the desired count until the replicas that it started were ready."""
    orders_s, found_s = [], []
    for (_, old), (at_s, new) in pairwise(polls):
        for _ in range(min(new["ready"] - old["ready"], old["starting"], len(orders_s))):
            found_s.append(at_s - orders_s.pop(0))
        lacking = max(new["desired"] - new["ready"] - new["draining"], 0)
        orders_s = (orders_s + [at_s] * lacking)[:lacking]
    return found_s


def report(real: Run, replayed: Run) -> None:
    def row(title: str, show, *rest: str) -> list[str]:
        return [title, show(real), show(replayed), *(rest or ("", ""))]

    def verdict(is_met: bool) -> str:
        return "met" if is_met else "MISSED"

    def start(run: Run) -> str:
        return f"{median(run.starts_s):.1f} s" if run.starts_s else ""

    points = 100 * (replayed.attainment - real.attainment)
    excess = replayed.replica_hours / real.replica_hours - 1
    attainment = f"{points:+.2f} points", f"2 points: {verdict(abs(points) <= 2)}"
    hours = f"{excess:+.1%}", f"5%: {verdict(abs(excess) <= 0.05)}"
    rows = [
        row("Attainment", lambda run: f"{run.attainment:.2%}", *attainment),
        row("Replica-hours", lambda run: f"{run.replica_hours:.4f}", *hours),
        row("Scale-ups", lambda run: run.moves(+1)),
        row("Scale-ins", lambda run: run.moves(-1)),
        row("Median start", start),
    ]
    print_table(["", "Live", "Replay", "Difference", "Target"], rows)
    for name, run in (("Live", real), ("Replay", replayed)):
        print(f"{name}:", ", ".join(f"{count} at {at_s:.0f} s" for at_s, count in run.counts))
        if not (run.moves(+1) >= 3 and run.moves(-1) and 0.8 <= run.attainment <= 0.98):
            rigs.warn(f"{name}: the test needs three scale-ups, a scale-in, and 80% to 98%.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--duration", type=float, default=600, help="seconds of traffic")
    options = parser.parse_args()

    start_s, load_s = options.duration / STARTS_A_RUN, loading_s()
    if (wait_s := start_s - load_s - NOTICE_S) < 0:
        parser.error(f"--duration must be at least {STARTS_A_RUN * (load_s + NOTICE_S):.0f}")
    calls = make_trace(options.duration, options.seed)
    print(
        f"{len(calls):,} requests in {options.duration:g} s, seed {options.seed}. A start takes "
        f"{start_s:g} s: {load_s:.1f} to load, {wait_s:.1f} to wait and {NOTICE_S:g} to notice."
    )
    with rigs.new_rig() as rig:
        replayed = replay(rig, write_fleet(rig, start_s, wait_s), calls, start_s)
        _, first_count = replayed.counts[0]
        note(
            f"The replay attains {replayed.attainment:.2%}. Live now, from {first_count} replicas."
        )
        leave_replicas_running(rig, write_fleet(rig, start_s, wait_s, first_count), first_count)
        controller = proxies.warmfleet(rig, write_fleet(rig, start_s, wait_s))
        if (ready := controller.status()["ready"]) != first_count:
            raise SystemExit(f"The live run began with {ready} ready replicas, not {first_count}.")
        report(uvloop.run(live(controller, calls)), replayed)


if __name__ == "__main__":
    main()
