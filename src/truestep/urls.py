"""Finds the passwords and tokens inside URLs. Every pattern takes time in proportion to the text."""

import re
from collections.abc import Iterator
from typing import Any

HIDDEN = "<hidden>"

# A URL runs to a space or to the next URL. It may have one slash only, which is what a `Path` makes of two.
_URL = re.compile(r"(?<=[A-Za-z0-9]):/++((?:(?!://)\S)*+)")
PORT = r"\d{1,5}(?:/|\?\w++=)"
"""What follows a host's colon where a later `@` is in the path or the query."""
_PARAMETER = re.compile(
    r"[?&;#][\w.-]{0,40}?(?:token|(?<![a-z])key|(?:api|access|account)key|secret|pass(?:word|wd)?|pwd|sig(?:nature)?"
    r"|credentials?|auth(?:orization)?|jwt)=([^&\s\"']++)",
    re.IGNORECASE,
)


def passwords_in(text: str) -> Iterator[tuple[int, int]]:
    """Yield where each secret starts and ends. A password ends at the last `@`, since it may hold any sign."""
    for url in _URL.finditer(text):
        start, end = url.span(1)
        login, _, _ = url[1].rpartition("@")
        user, colon, password = login.partition(":")
        is_web = text.endswith(("http", "https"), 0, url.start())
        has_login = bool(login) and not re.search(r"/|\?\w++=|^\[", user) and not re.match(PORT, password)
        if has_login and colon and password:
            yield start + len(user) + 1, start + len(login)
        elif has_login and is_web and user:  # a token in place of the user's name
            yield start, start + len(user)
        yield from (found.span(1) for found in _PARAMETER.finditer(text, start, end))


def without_passwords(value: Any) -> Any:
    """Return text, or JSON-like data, with `<hidden>` for each password and token inside a URL."""
    if type(value) is dict:
        return {without_passwords(key): without_passwords(part) for key, part in value.items()}
    if type(value) in (list, tuple):
        return type(value)(map(without_passwords, value))
    if not isinstance(value, str) or ":/" not in value:
        return value
    pieces, shown_from = [], 0
    for start, end in sorted(passwords_in(value)):
        if start >= shown_from:
            pieces += [value[shown_from:start], HIDDEN]
        shown_from = max(shown_from, end)
    return "".join([*pieces, value[shown_from:]])
