"""Finds what the prompts of all rows have in common, so that the trained model can be prompted in the same way."""

import json
from typing import Any

from truestep.data.encoding.dialogues import turned_on
from truestep.data.encoding.encoder import PLAIN, Encoder
from truestep.data.encoding.reasoning import SWITCHES
from truestep.data.examples import shared_length
from truestep.data.formats.content import Completions, Content, turns_of
from truestep.data.formats.prompts import CONTINUES

_FORMS = ("text", "plain dialogue", "chat")
"""Where rows differ in form, only those of the latest in this order count."""


def narrowed(shared: dict[str, Any], content: Content, encoder: Encoder) -> dict[str, Any]:
    """Reduce what the earlier rows share to what the row that was planned last has too."""
    if isinstance(content, tuple):  # tokens do not show how they were made
        return shared
    own = _of_row(content, encoder)
    if own["form"] != shared.get("form"):
        return own if not shared or _FORMS.index(own["form"]) > _FORMS.index(shared["form"]) else shared
    if own["form"] == "text":
        return shared | {
            "opening": _common_start(shared["opening"], own["opening"]),
            "ending": _common_start(shared["ending"][::-1], own["ending"][::-1])[::-1],
            "shortest": min(shared["shortest"], own["shortest"]),
        }
    return shared | {
        "system": shared["system"] if shared["system"] == own["system"] else None,
        "systems_differ": shared["systems_differ"] or shared["system"] != own["system"],
        "template_kwargs": {
            name: it for name, it in shared["template_kwargs"].items() if own["template_kwargs"].get(name) == it
        },
    }


def for_the_record(shared: dict[str, Any]) -> dict[str, Any]:
    """Part the text around plain prompts into what lies on other lines, and what is typed with each turn."""
    if shared.get("form") != "text":
        return shared
    if len(shared["opening"]) + len(shared["ending"]) > shared["shortest"]:  # as when the rows have one prompt
        return {"form": "text"}
    lines_before, break_before, start = shared["opening"].rpartition("\n")
    end, break_after, lines_after = shared["ending"].partition("\n")
    around = {"opening": lines_before + break_before, "ending": break_after + lines_after}
    return {"form": "text", **around, "typed": [start, end]}


def _of_row(content: Content, encoder: Encoder) -> dict[str, Any]:
    turns = turns_of(content)
    if encoder.style == PLAIN and not turns:
        prompt = content.prompt if isinstance(content, Completions) else ""
        if len(getattr(content, "completions", ())) > 1:  # an implicit prompt runs on into words that answers share
            prompt = "".join(prompt.rpartition("\n\nAssistant:")[:2]) or prompt
        return {"form": "text", "opening": prompt, "ending": prompt, "shortest": len(prompt)}
    arguments = getattr(content, "template_arguments", {}) if turns and encoder.style != PLAIN else {}
    switches = {name: it for name, it in SWITCHES.items() if encoder.remarks and turned_on(name, it) in encoder.remarks}
    return {
        "form": "plain dialogue" if encoder.style == PLAIN else "chat",
        "system": turns[0]["content"] if turns and turns[0]["role"] == "system" else None,
        "systems_differ": False,
        "template_kwargs": {name: it for name, it in arguments.items() if name != CONTINUES and _is_json(it)}
        | switches,
    }


def _common_start(first: str, second: str) -> str:
    return first if second.startswith(first) else first[: shared_length(first, second)]


def _is_json(value: object) -> bool:
    try:
        json.dumps(value)
    except (TypeError, ValueError, RecursionError):
        return False
    return True
