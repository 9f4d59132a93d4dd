"""The errors that warmfleet reports to a person, without a traceback."""


class WarmfleetError(Exception):
    """Something failed that the message explains. The command exits with `exit_code`."""

    exit_code = 1


class InputError(WarmfleetError):
    """A file or option is wrong. The message names the file, place, value and likely fix."""

    exit_code = 2
