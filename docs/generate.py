"""Writes the pages that come from the code, each from its `MARK` on: `make docs`."""

from collections.abc import Iterable
from pathlib import Path

import truestep
from building import api, commands
from building.markup import escaped, table
from truestep.cli.job import Job, ModelFlags
from truestep.compat.overrides import NEVER_CALLED
from truestep.config.base import declared_fields
from truestep.config.training import RunArguments, by_topic
from truestep.config.upstream import UpstreamSetting
from truestep.config.values import choices_of, kind_of

MARK = "<!-- From here on, this page is written by docs/generate.py. -->"
OF_METHODS = tuple(
    f"{it}Config" for it in ("SFT", "DPO", "ORPO", "CPO", "KTO", "Reward", "Distillation", "GRPO", "RLOO")
)
OF_TRAINERS = ("TrainingArguments", "Seq2SeqTrainingArguments", *OF_METHODS)
CLASSES = (*OF_TRAINERS, "ModelConfig", "ScriptArguments", "DatasetMixtureConfig", "DatasetConfig")


def pages() -> dict[Path, str]:
    own = {"settings.md": of_settings(), "differences.md": of_differences(), "commands.md": commands.sections()}
    found = {Path(__file__).parent / name: it for name, it in (own | api.pages(setting_groups())).items()}
    return {page: with_sections(page, sections) for page, sections in found.items()}


def with_sections(page: Path, sections: dict[str, str]) -> str:
    opening = page.read_text(encoding="utf-8").partition(MARK)[0]
    return opening + MARK + "".join(f"\n\n## {title}\n\n{it}" for title, it in sections.items()) + "\n"


def fields_by_method() -> dict[str, dict]:
    return {name.removesuffix("Config"): declared_fields(getattr(truestep, name)) for name in OF_METHODS}


def setting_groups() -> dict[str, dict]:
    run, general, model = (declared_fields(it) for it in (RunArguments, truestep.TrainingArguments, ModelFlags))
    return {f"Every trainer: {topic}": fields for topic, fields in by_topic(run.values()).items()} | {
        "Every trainer: batches and predictions": without(general, run),
        **by_owners(fields_by_method(), general),
        "`ModelConfig` and the command line": {name: it for name, it in model.items() if name != "device_map"},
        "`DatasetMixtureConfig` and the command line": declared_fields(truestep.DatasetMixtureConfig),
        "`DatasetConfig`": declared_fields(truestep.DatasetConfig),
        "`ScriptArguments`": declared_fields(truestep.ScriptArguments),
        "The command line": declared_fields(Job) | {"device_map": model["device_map"]},
    }


def of_settings() -> dict[str, str]:
    methods, general = fields_by_method(), declared_fields(truestep.TrainingArguments)

    def row(name, field) -> list[str]:
        own = [(method, its[name].default) for method, its in methods.items() if general.get(name) is field]
        changed = grouped((method, repr(it)) for method, it in own if it != field.default)
        others = "".join(f"; {names.replace('`', '')}: `{default}`" for names, default in changed)
        choices = ", ".join(f"`{it}`" for it in choices_of(kind_of(field)))
        meaning = escaped(field.metadata["help"]) + (f" One of {choices}." if choices else "")
        return [f"`{name}`", f"`{field.default!r}`{others}" if field.default != "" else "", meaning]

    header = ["Setting", "Default", "Meaning"]
    return {title: table(header, (row(*it) for it in fields.items())) for title, fields in setting_groups().items()}


def by_owners(methods: dict[str, dict], general: dict) -> dict[str, dict]:
    """Put each setting under the configs that have it alike, those that many share first."""
    owned: dict = {}
    for method, fields in methods.items():
        for name, field in without(fields, general).items():
            owned.setdefault((name, repr(field.default), field.metadata["help"]), (field, []))[1].append(method)
    groups: dict = {}
    for field, names in sorted(owned.values(), key=lambda it: -len(it[1])):
        title = "Every method" if len(names) == len(methods) else ", ".join(f"`{it}Config`" for it in names)
        groups.setdefault(title, {})[field.name] = field
    return groups


def without(fields: dict, *others: dict) -> dict:
    return {name: field for name, field in fields.items() if not any(name in it for it in others)}


def of_differences() -> dict[str, str]:
    return {
        "Older names": table(["Of", "Name", "Sets"], peers(lambda it: it.newer_name and f"`{it.newer_name}`")),
        "Settings without effect": table(
            ["Of", "Settings", "Why"], peers(lambda it: it.is_without_effect and it.reason)
        ),
        "Refused settings": table(["Of", "Settings", "Instead"], peers(lambda it: it.accepted and it.reason)),
        "Refused overrides": table(["Methods", "Instead"], grouped((it, how) for it, how in NEVER_CALLED.items())),
    }


def peers(remark_on) -> list[list[str]]:
    entries = by_name(lambda kind: [(shown(name, it), remark_on(it)) for name, it in kind._upstream_settings.items()])
    rows = grouped((name, (owners(kinds), remark)) for (name, remark), kinds in entries if remark)
    return [[of, names, remark] for names, (of, remark) in rows]


def shown(name: str, peer: UpstreamSetting) -> str:
    passing = [repr(value) for value in peer.accepted or () if value not in (None, False, "", [], {})]
    return f"{name}` other than `{'` or `'.join(passing)}" if passing else name


def by_name(entries_of) -> Iterable[tuple]:
    found: dict = {}
    for kind in CLASSES:
        for entry in entries_of(getattr(truestep, kind)):
            found.setdefault(entry, []).append(kind)
    return found.items()


def owners(kinds: list[str]) -> str:
    if tuple(kinds) == OF_TRAINERS:
        return "Every trainer's"
    if tuple(kinds) == OF_METHODS:
        return "Every method's"
    return ", ".join(f"`{it}`" for it in kinds if not (it.startswith("Seq2Seq") and "TrainingArguments" in kinds))


def grouped(pairs: Iterable[tuple]) -> list[tuple]:
    groups: dict = {}
    for name, key in pairs:
        groups.setdefault(key, []).append(f"`{name}`")
    return [(", ".join(names), key) for key, names in groups.items()]


if __name__ == "__main__":
    for path, text in pages().items():
        path.write_text(text, encoding="utf-8")
