"""Writes the lists at the end of differences.md from the code: `python docs/generate.py`."""

from collections.abc import Iterable
from pathlib import Path

import truestep
from truestep.compat.overrides import NEVER_CALLED
from truestep.config.base import declared_fields
from truestep.config.peers import PeerSetting

MARK = "<!-- From here on, this page is written by docs/generate.py. -->"
CLASSES = (
    *("TrainingArguments", "Seq2SeqTrainingArguments", "SFTConfig", "DPOConfig"),
    *("ModelConfig", "ScriptArguments", "DatasetMixtureConfig", "DatasetConfig"),
)
OF_TRAINERS = CLASSES[:4]


def regenerated(page: str) -> str:
    sections = {
        "Honoured settings": table(["Of", "Settings"], honoured()),
        "Older names": table(["Of", "Name", "Sets"], peers(lambda it: it.newer_name and f"`{it.newer_name}`")),
        "Settings without effect": table(
            ["Of", "Settings", "Why"], peers(lambda it: it.is_without_effect and it.reason)
        ),
        "Refused settings": table(["Of", "Settings", "Instead"], peers(lambda it: it.accepted and it.reason)),
        "Refused overrides": table(["Methods", "Instead"], grouped((it, how) for it, how in NEVER_CALLED.items())),
    }
    return page.partition(MARK)[0] + MARK + "".join(f"\n\n## {title}\n\n{it}" for title, it in sections.items()) + "\n"


def honoured() -> list[list[str]]:
    return [[of, names] for names, of in grouped((name, owners(kinds)) for name, kinds in by_name(declared_fields))]


def peers(remark_on) -> list[list[str]]:
    entries = by_name(lambda kind: [(shown(name, it), remark_on(it)) for name, it in kind.peer_settings.items()])
    rows = grouped((name, (owners(kinds), remark)) for (name, remark), kinds in entries if remark)
    return [[of, names, remark] for names, (of, remark) in rows]


def shown(name: str, peer: PeerSetting) -> str:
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
    return ", ".join(f"`{it}`" for it in kinds if not (it.startswith("Seq2Seq") and "TrainingArguments" in kinds))


def grouped(pairs: Iterable[tuple]) -> list[tuple]:
    groups: dict = {}
    for name, key in pairs:
        groups.setdefault(key, []).append(f"`{name}`")
    return [(", ".join(names), key) for key, names in groups.items()]


def table(header: list[str], rows: Iterable[Iterable[str]]) -> str:
    return "\n".join(
        [f"| {' | '.join(header)} |", "|---" * len(header) + "|", *(f"| {' | '.join(it)} |" for it in rows)]
    )


if __name__ == "__main__":
    path = Path(__file__).with_name("differences.md")
    path.write_text(regenerated(path.read_text(encoding="utf-8")), encoding="utf-8")
