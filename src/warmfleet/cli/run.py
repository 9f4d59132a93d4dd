import signal
from collections.abc import Callable
from typing import Annotated

import typer

from warmfleet.cli.options import DEFAULT_CONFIG, Config


def run(
    config: Config = DEFAULT_CONFIG,
    keep_replicas: Annotated[
        bool,
        typer.Option(
            "--keep-replicas", help="On exit, leave local replicas for the next run to adopt."
        ),
    ] = False,
) -> None:
    """Run the autoscaler, and the gateway if one is configured."""
    import asyncio
    import logging

    import uvloop

    from warmfleet.config.load import load_settings

    settings = load_settings(config)
    logging.basicConfig(level=logging.INFO, format="%(asctime)s %(levelname)s %(message)s")

    from warmfleet.control.run import running

    async def until_signalled() -> None:
        stop, hurry = asyncio.Event(), asyncio.Event()
        on_stop_signals(lambda: hurry.set() if stop.is_set() else stop.set())
        async with running(settings, keep_replicas=keep_replicas, hurry=hurry):
            await stop.wait()
            logging.info("Stopping once requests have finished. Signal again to cut them off.")

    uvloop.run(until_signalled())


def on_stop_signals(handle: Callable[[], object]) -> None:
    import asyncio

    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        if number is not signal.SIGHUP or signal.getsignal(number) is not signal.SIG_IGN:  # nohup
            asyncio.get_running_loop().add_signal_handler(number, handle)
