import re
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal, TextIO

import typer

from warmfleet.cli.options import (
    DEFAULT_CONFIG,
    AsJson,
    Config,
    duration_option,
    print_fields,
    print_json,
)
from warmfleet.errors import InputError

if TYPE_CHECKING:
    from warmfleet.config.settings import Settings
    from warmfleet.core.pool import Pool
    from warmfleet.core.profile import Profile
    from warmfleet.traffic.rows import Model

_MOST_SHOWN = 10  # classes, or tenants


def replay(
    traffic: Annotated[
        Path, typer.Argument(help="A request log, a folder of them, or a demand series.")
    ],
    config: Config = DEFAULT_CONFIG,
    model: Annotated[str | None, typer.Option(help="Which one, if the file has several.")] = None,
    lengths: Annotated[
        Path | None, typer.Option(metavar="LOG", help="Draw a series' token counts from this log.")
    ] = None,
    rate_scale: Annotated[float, typer.Option(help="Multiply the traffic by this.")] = 1.0,
    seed: Annotated[int, typer.Option(help="The same seed gives the same output.")] = 0,
    time_unit: Annotated[
        Literal["s", "ms", "us", "ns"] | None, typer.Option(help="Of the traffic's plain numbers.")
    ] = None,
    skip_s: Annotated[float, duration_option("--skip", "Replay this much unscored.", "0s")] = 0.0,
    learn: Annotated[
        bool, typer.Option("--learn", help="Hide the profile from warmfleet.")
    ] = False,
    gateway: Annotated[
        bool, typer.Option("--gateway", help="Admit and route as the gateway does.")
    ] = False,
    no_prefix_affinity: Annotated[
        bool, typer.Option("--no-prefix-affinity", help="Let the gateway route by load alone.")
    ] = False,
    policy: Annotated[
        str, typer.Option(metavar="NAME", help="warmfleet, fixed:N, or fixed for the best N.")
    ] = "warmfleet",
    timeline: Annotated[
        Path | None, typer.Option(metavar="CSV", help="Write the replicas at every tick.")
    ] = None,
    decisions: Annotated[
        Path | None, typer.Option(metavar="CSV", help="Write each change, with its reason.")
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Simulate the fleet on recorded traffic."""
    from dataclasses import replace

    from warmfleet.config.load import load_settings
    from warmfleet.core.policy import Policy
    from warmfleet.traffic.formats import files_in
    from warmfleet.traffic.load import load_trace

    if no_prefix_affinity and not gateway:
        raise InputError("--no-prefix-affinity changes how the gateway routes. Add --gateway.")
    settings = load_settings(config)
    pool, profile = _pool_to_replay(settings, model)
    if no_prefix_affinity:
        pool = replace(pool, prefix_affinity=False)
    fixed_replicas = _fixed_replicas(policy, pool)
    trace = load_trace(
        traffic,
        model=_as_logged(settings, pool.model),
        lengths=lengths,
        rate_scale=rate_scale,
        seed=seed,
        time_unit=time_unit,
    )
    if settings.models[pool.model].versions:
        note = f"The versions of {pool.model} are left out: its default pool takes all the traffic."
        trace = replace(trace, notes=(*trace.notes, note))

    from warmfleet.replay import fixed, report, run

    setup = run.Setup(
        pool=pool,
        profile=profile,
        skip_s=skip_s,
        learn=learn,
        gateway=gateway,
        policy=settings.gateway.policy() if settings.gateway else Policy(),
        fixed_replicas=fixed_replicas,
    )
    with ExitStack() as files:
        inputs = [traffic, config, lengths]
        inputs += [file for each in inputs if each and each.is_dir() for file in files_in(each)]
        timeline_file = timeline and files.enter_context(_output(timeline, inputs))
        decisions_file = decisions and files.enter_context(_output(decisions, [*inputs, timeline]))
        with _progress() as show:
            if policy == "fixed":
                fixed_replicas, outcome = fixed.best_fixed_fleet(trace, setup, show)
                setup = replace(setup, fixed_replicas=fixed_replicas)
            else:
                outcome = run.replay(trace, setup, show)
        if timeline_file:
            report.write_timeline(outcome, timeline_file)
        if decisions_file:
            report.write_decisions(outcome, decisions_file)
    (print_json if as_json else _print_summary)(report.summary(trace, setup, outcome))


def _pool_to_replay(settings: "Settings", model: str | None) -> tuple["Pool", "Profile"]:
    names = list(settings.models)
    model = names[0] if model is None and len(names) == 1 else model
    if model is None or model not in names:
        problem = f"there is no model {model!r}" if model else "there are several models"
        raise InputError(
            f"{settings.path}: {problem}. Pass --model with one of: {', '.join(names)}."
        )
    (pool, _), *_ = settings.pools(model)
    if pool.profile is None:
        raise InputError(
            f"{settings.path}: models.{model} has no `profile`. A replay needs one to model the "
            "engines, even with --learn; add `profile: FILE`."
        )
    return pool, pool.profile


def _as_logged(settings: "Settings", model: str) -> "Model":
    from warmfleet.traffic.rows import Model

    names = {name: [name, *each.adapters] for name, each in settings.models.items()}
    _, *adapters = names.pop(model)
    return Model(model, adapters, {name for others in names.values() for name in others})


def _fixed_replicas(policy: str, pool: "Pool") -> int | None:
    if policy in ("warmfleet", "fixed"):
        return None
    if not (match := re.fullmatch(r"fixed:([0-9]{1,9})", policy)):
        raise InputError(f"--policy {policy}: expected warmfleet, fixed, or fixed:N as in fixed:8.")
    if not pool.min_replicas <= int(match[1]) <= pool.max_replicas:
        raise InputError(
            f"--policy {policy}: the bounds are {pool.min_replicas} to {pool.max_replicas}. Choose "
            f"a count inside them, or change models.{pool.model}.replicas."
        )
    return int(match[1])


@contextmanager
def _output(path: Path, in_use: list[Path | None]) -> Iterator[TextIO]:
    """Opened before the replay, so that a bad path fails at once; written only after it."""
    import io

    if any(other and other.resolve() == path.resolve() for other in in_use):
        raise InputError(f"{path} is already used by this command. Name another file.")
    text = io.StringIO()
    try:
        path.open("a").close()
        yield text
        path.write_text(text.getvalue(), encoding="utf-8")
    except OSError as error:
        raise InputError(f"Cannot write {path}: {error.strerror}.") from error


@contextmanager
def _progress() -> Iterator[Callable[[float], None]]:
    from rich.console import Console
    from rich.progress import Progress

    if sys.stderr.isatty():
        with Progress(console=Console(stderr=True), transient=True) as bar:
            task = bar.add_task("Replaying", total=1)
            yield lambda share: bar.update(task, completed=share)
        return
    last_fifth = 0

    def log_fifths(share: float) -> None:
        nonlocal last_fifth
        if int(share * 5) > last_fifth:
            print(f"Replayed {share:.0%}", file=sys.stderr)
        last_fifth = int(share * 5)

    yield log_fifths


def _print_summary(result: dict[str, Any]) -> None:
    from warmfleet.core.wording import duration

    verdict = "meets" if result["attainment"] >= result["objective"] else "MISSES"
    mean = result["replica_hours"] / result["hours"]
    span = duration(result["hours"] * 3600)
    print(f"{result['model']} under {result['policy']}, over {span} (simulated)")
    fields = {
        "requests": f"{result['requests']:,}",
        "attainment": f"{result['attainment']:.3%}, which {verdict} {result['objective'] * 100:g}%",
        "replica-hours": f"{result['replica_hours']:,.1f}",
        "replicas": f"{result['fewest_replicas']} to {result['most_replicas']}, mean {mean:.1f}",
    }
    if not result["requests"]:
        del fields["attainment"]
    if result["cost"] is not None:
        fields["cost"] = f"{result['cost']:,.2f}"
    if result["mean_ttft_s"] is not None:
        fields["mean TTFT"] = f"{result['mean_ttft_s']:,.3f} s"
    if result["cache_hit_rate"] is not None:
        fields["cache hits"] = f"{result['cache_hit_rate']:.1%} of prompt tokens"
    print_fields(fields | _gateway_fields(result))
    for kind, key in (("class", "classes"), ("tenant", "tenants")):
        if key in result:
            _print_attainments(kind, result[key])
    for note in result["notes"]:
        print(note)


def _gateway_fields(result: dict[str, Any]) -> dict[str, str]:
    remarks = {
        "shed": "",
        "degraded": "",
        "overflowed": f", at a cost of {result.get('overflow_cost', 0):,.2f}",
        "limited": ", over their tenant's rate and not counted as requests",
    }
    return {key: f"{result[key]:,}{remark}" for key, remark in remarks.items() if result.get(key)}


def _print_attainments(kind: str, scores: dict[str, Any]) -> None:
    from warmfleet.traffic.formats import quoted

    worst = sorted(scores, key=lambda name: scores[name]["attainment"])[:_MOST_SHOWN]
    cut = f", the lowest {len(worst)} of {len(scores):,}" if len(worst) < len(scores) else ""
    print(f"Attainment by {kind}{cut}")
    line = "{attainment:8.3%} of {requests:,}"
    print_fields({quoted(name): line.format_map(scores[name]) for name in worst})
