"""The command-line reference, from the parser."""

import argparse

from truestep.cli.methods import METHODS
from truestep.cli.parser import build_parser

from .markup import block, escaped, joined, table

GUIDES = {
    "sft": "sft.md",
    "dpo": "preferences.md",
    "kto": "kto.md",
    "reward": "reward.md",
    "distill": "distillation.md",
    "grpo": "grpo.md",
    "rloo": "grpo.md",
    "plan": "planning.md",
    "verify": "exactness.md",
    "inspect": "data.md",
    "eval": "comparing.md",
    "chat": "serving.md",
    "export": "serving.md",
    "merge": "adapters.md",
    "report": "tracking.md",
}


def sections() -> dict[str, str]:
    choice = subcommands(build_parser())
    summaries = {it.dest: it.help for it in choice._choices_actions}
    overview = table(["Command", "Does"], ([f"[`{it}`](#truestep-{it})", summaries[it]] for it in choice.choices))
    entries = {f"`truestep {name}`": entry(name, summaries[name], it) for name, it in choice.choices.items()}
    return {"Commands": overview} | entries


def subcommands(parser: argparse.ArgumentParser) -> argparse._SubParsersAction | None:
    return next((it for it in parser._actions if isinstance(it, argparse._SubParsersAction)), None)


def entry(name: str, summary: str, parser: argparse.ArgumentParser) -> str:
    guide = f" See [the guide]({GUIDES[name]})." if name in GUIDES else ""
    if methods := subcommands(parser):
        usage = f"{parser.prog} {'|'.join(methods.choices)} <the flags of that command>"
        job = {it.dest for it in subcommands(build_parser()).choices["sft"]._actions}
        own = [it for it in methods.choices["sft"]._actions if it.dest not in job]
        return joined(summary + guide, block(usage, "text"), flags(own))
    usage = block(parser.usage % {"prog": parser.prog}, "text") if parser.usage else ""
    if name not in METHODS:
        return joined(parser.description + guide, usage, flags(parser._actions))
    [main] = (it for it in parser._action_groups if it.title == "main settings")
    config = METHODS[name].config.__name__
    rest = f"Every other setting of [`{config}`](api/configs.md#{config.lower()}) is a flag too, as are those of"
    rest += " [the model and LoRA](settings.md#modelconfig-and-the-command-line)"
    rest += " and [the data](settings.md#the-command-line)."
    return joined(summary + guide, usage, flags(main._group_actions), rest)


def flags(actions: list[argparse.Action]) -> str:
    def row(action: argparse.Action) -> list[str]:
        value = action.metavar or "|".join(action.choices or ())
        value += " ..." * (action.nargs == "+" and bool(action.option_strings))
        if value == "true|false":
            value = f"[{value}]"
        return [f"`{' '.join([*action.option_strings[:1], value])}`", escaped(action.help % {})]

    rows = [row(it) for it in actions if it.help != argparse.SUPPRESS and it.dest != "help"]
    return table(["Flag", "Meaning"], rows) if rows else ""
