"""Markdown that a git host and the site show alike."""

import re
from collections.abc import Iterable

CODE_SPAN = r"`[^`]+`"


def table(header: list[str], rows: Iterable[Iterable[str]]) -> str:
    def line(cells: Iterable[str]) -> str:
        return "| " + " | ".join(it.replace("|", r"\|") for it in cells) + " |"

    return "\n".join([line(header), "|---" * len(header) + "|", *map(line, rows)])


def block(code: str, language: str = "python") -> str:
    return f"```{language}\n{code}\n```"


def escaped(text: str) -> str:
    """Keep what looks like a tag, such as <think>, from being read as one."""
    return re.sub(rf"({CODE_SPAN})|<", lambda found: found[1] or "&lt;", text)


def anchor(title: str) -> str:
    return re.sub(r"[^\w\- ]", "", title.lower()).replace(" ", "-")


def joined(*parts: str) -> str:
    return "\n\n".join(filter(None, parts))
