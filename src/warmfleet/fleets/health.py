"""Health checks that run beside the control loop, so that a slow replica does not hold it up."""

import asyncio
from collections.abc import Collection

import aiohttp

from warmfleet.config.secret import KEY_STATUSES, describe_engine_status

_TIMEOUT_S = 10.0  # a busy engine on a CPU answers slowly
_PROMPT_S = 0.2  # an answer within this counts in the same turn
_TOLERATED_FAILURES = 2


class Health:
    """One replica's checks, of which at most one is under way."""

    def __init__(self, session: aiohttp.ClientSession, url: str) -> None:
        self._session = session
        self.url = url
        self.has_passed = False
        self.wants_key = False
        self.last_failure = "no answer yet"
        self._failures = 0
        self._check: asyncio.Task[None] | None = None

    @property
    def is_good(self) -> bool:
        return self.has_passed and self._failures <= _TOLERATED_FAILURES

    def begin(self) -> asyncio.Task[None] | None:
        """Start a check, unless the last one is still waiting for its answer."""
        if self._check and not self._check.done():
            return None
        self._check = asyncio.create_task(self._ask())
        return self._check

    async def close(self) -> None:
        if self._check:
            self._check.cancel()
            await asyncio.wait([self._check])

    async def _ask(self) -> None:
        timeout = aiohttp.ClientTimeout(total=_TIMEOUT_S)
        try:
            # The session may carry the model's key, which a redirect would take elsewhere.
            async with self._session.get(self.url, timeout=timeout, allow_redirects=False) as reply:
                self.wants_key = reply.status in KEY_STATUSES
                failure = "" if reply.status == 200 else describe_engine_status(reply.status)
        except TimeoutError:
            failure = f"no answer in {_TIMEOUT_S:g} s"
        except (aiohttp.ClientError, ValueError) as error:
            failure = " ".join(str(error).split())[:200] or type(error).__name__
        if failure:
            self._failures += 1
            self.last_failure = failure
        else:
            self._failures = 0
            self.has_passed = True


async def check_all(healths: Collection[Health], *, wait_for_slow: bool) -> None:
    """Begin a check of each. A late answer counts in a later turn, unless `wait_for_slow`."""
    if checks := [check for health in healths if (check := health.begin())]:
        await asyncio.wait(checks, timeout=None if wait_for_slow else _PROMPT_S)
