"""The fleet that a pool's settings describe."""

from pathlib import Path

import aiohttp

from warmfleet.config.fleet import FleetSettings
from warmfleet.core.pool import Pool
from warmfleet.fleets.base import Fleet
from warmfleet.fleets.local import LocalFleet
from warmfleet.fleets.static import StaticFleet


def build_fleet(
    pool: Pool,
    settings: FleetSettings,
    directory: Path,
    state_dir: Path,
    session: aiohttp.ClientSession,
) -> Fleet:
    """Nothing is started, adopted or contacted until the fleet is first observed."""
    if settings.local:
        return LocalFleet(pool, settings.local, directory, state_dir, session)
    assert settings.static
    return StaticFleet(settings.static, session)
