"""Error messages quote fleet.yaml, and end up in logs. A secret pasted there must not follow.

Such a secret is in the wrong place by definition, so it is known only by the words before it.
"""

import re

_WORD = r"(?:keys?|password|secret|token|auth(?:orization)?)"
_AFTER_WORD = re.compile(rf"({_WORD}[\"']?[\s:=]).+", re.IGNORECASE | re.DOTALL)
_URL_USER = re.compile(r"\A(\w+://)?.*@", re.DOTALL)
_URL_QUERY = re.compile(r"[?#]\S.*", re.DOTALL)


def is_secret_key(key: str) -> bool:
    return bool(re.search(rf"{_WORD}$", key, re.IGNORECASE))


def may_hold_secret(text: str) -> bool:
    return bool(_AFTER_WORD.search(text)) or "@" in text


def conceal(text: str) -> str:
    """The text without a URL's credentials and query, or what follows a word such as `key`."""
    text = _URL_USER.sub(r"\1...@", text)
    if "://" in text:
        text = _URL_QUERY.sub(lambda query: f"{query[0][0]}...", text)
    return _AFTER_WORD.sub(r"\1...", text)
