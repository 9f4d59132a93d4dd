"""The secret for routes that change something: from the environment, or else a private file."""

import os
import secrets
from pathlib import Path

from warmfleet.errors import InputError

VARIABLE = "WARMFLEET_ADMIN_TOKEN"
_FILE = "admin-token"


def issue_admin_token(state_dir: Path) -> str:
    """For the controller. Whoever can read its state may then command it."""
    if token := _from_environment():
        return token
    token, path = secrets.token_urlsafe(32), state_dir / _FILE
    path.unlink(missing_ok=True)
    path.touch(mode=0o600)
    path.write_text(token)
    return token


def read_admin_token(state_dir: Path | None) -> str:
    """For a command that calls the controller."""
    if token := _from_environment():
        return token
    if state_dir is None:
        raise InputError(f"With --url, set {VARIABLE} to the controller's admin token.")
    try:
        return (state_dir / _FILE).read_text().strip()
    except OSError as error:
        raise InputError(
            f"Cannot read the admin token, {state_dir / _FILE}: {error.strerror}. Run this as the "
            f"user of a running `warmfleet run`, or set {VARIABLE}."
        ) from error


def _from_environment() -> str | None:
    from warmfleet.config.secret import Secret  # pydantic would slow `--help` down

    return Secret.model_validate({"env": VARIABLE}).reveal() if os.environ.get(VARIABLE) else None
