from pathlib import Path
from typing import Annotated

import typer

from warmfleet.cli.options import duration_option


def emulate(
    profile: Annotated[Path, typer.Option(metavar="FILE", help="How long its steps take.")],
    model: Annotated[str, typer.Option(help="The name that it serves.")] = "chat",
    host: Annotated[str, typer.Option(help="The address to listen on.")] = "127.0.0.1",
    port: Annotated[int, typer.Option(min=1, max=65_535)] = 8000,
    start_s: Annotated[
        float, duration_option("--start-time", "How long it refuses connections first.", "0s")
    ] = 0.0,
) -> None:
    """Serve an emulated engine that behaves as a profile says."""
    import uvloop

    from warmfleet.config.load import load_profile
    from warmfleet.emulator.server import serve

    uvloop.run(serve(load_profile(profile), model, host, port, start_s))
