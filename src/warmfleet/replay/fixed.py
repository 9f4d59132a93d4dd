"""The plainest rival: a fleet that never changes, sized in hindsight."""

from collections.abc import Callable
from dataclasses import replace

from warmfleet.replay.run import Outcome, Setup, replay
from warmfleet.traffic.trace import Trace


def best_fixed_fleet(
    trace: Trace, setup: Setup, on_progress: Callable[[float], None] = lambda share: None
) -> tuple[int, Outcome]:
    """The fewest replicas that attain the objective or, if none do, the most allowed."""
    pool = setup.pool
    outcomes: dict[int, Outcome] = {}

    def attains(replicas: int) -> bool:
        outcomes[replicas] = replay(trace, replace(setup, fixed_replicas=replicas), on_progress)
        return outcomes[replicas].attainment >= pool.objective.attainment

    # Doubling first, since small fleets are quick to replay and the maximum is often far off.
    too_few, enough = pool.min_replicas - 1, pool.min_replicas
    while not attains(enough):
        if enough == pool.max_replicas:
            return enough, outcomes[enough]
        too_few, enough = enough, min(max(2 * enough, 1), pool.max_replicas)
    while enough - too_few > 1:
        middle = (too_few + enough) // 2
        too_few, enough = (too_few, middle) if attains(middle) else (middle, enough)
    return enough, outcomes[enough]
