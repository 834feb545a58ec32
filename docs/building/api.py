"""The API reference: which page each public name is on, and what its entry holds."""

import inspect
import re
from collections.abc import Callable

import truestep
from truestep.config.base import Settings, declared_fields
from truestep.losses.preference import PAIR_LOSSES

from .docstrings import MODULES, entry, parts, signature, source_link, without_docstring
from .markup import CODE_SPAN, anchor, escaped, joined, table

PAGES = {
    "trainers": "Trainers",
    "configs": "Configs",
    "losses": "Losses",
    "rewards": "Reward functions",
    "scripts": "Helpers for scripts",
    "errors": "Errors",
}
MAIN_METHODS = ("train", "evaluate", "predict", "save_model", "push_to_hub", "verify", "add_callback", "log")
ORDER = (
    *("SFT", "DPO", "ORPO", "CPO", "KTO", "Reward", "Distillation", "GRPO", "RLOO", "Train", "Seq2Seq"),
    *("Tokens", "nll", "dft", "mean_over", "Answers", "sigmoid"),
)
"""How names begin, in the order of a page. Others follow, by the file that has them."""


def public() -> dict[str, object]:
    found = {name: getattr(module, name) for module in MODULES for name in module.__all__}

    def place(name: str) -> tuple[int, bool, str, bool]:
        first = next((at for at, it in enumerate(ORDER) if name.startswith(it)), len(ORDER))
        return first, name not in PAIR_LOSSES, found[name].__module__, name.islower()

    return {name: found[name] for name in sorted((it for it in found if callable(found[it])), key=place)}


def page_of(name: str, thing: object) -> str:
    if name.endswith("Trainer"):
        return "trainers"
    package = thing.__module__.split(".")[1]
    return {"config": "configs", "compat": "scripts"}.get(package, package)


def methods(kind: type) -> dict[str, Callable]:
    """Find a class's public methods that truestep wrote, also those that it inherits."""
    found = inspect.getmembers(kind, lambda it: inspect.isfunction(it) or inspect.ismethod(it))
    return {name: it for name, it in found if name[0] != "_" and it.__module__.startswith("truestep")}


def pages(settings: dict[str, dict]) -> dict[str, dict[str, str]]:
    """Return the sections of each page. `settings` has the fields under each heading of settings.md."""
    found: dict[str, dict[str, str]] = {page: {} for page in PAGES}
    for name, thing in public().items():
        found[page_of(name, thing)][f"`{name}`"] = of_name(name, thing, settings)
    of_configs = methods(truestep.TrainingArguments) | {"validate": Settings.validate}
    found["configs"]["Methods of every config"] = of_methods(of_configs)
    others = methods(truestep.Trainer)
    main = {name: others.pop(name) for name in MAIN_METHODS}
    found["methods"] = {"Main methods": of_methods(main), "Other methods": of_methods(others)}
    by_path = {f"api/{page}.md": {title: linked(title, it) for title, it in its.items()} for page, its in found.items()}
    return by_path | {"api.md": overview()}


def overview() -> dict[str, str]:
    def row(name: str, thing: object, page: str) -> list[str]:
        first_sentence = re.split(r"(?<!et al\.)(?<=\.)\s", " ".join(parts(thing)[""].split()))[0]
        return [f"[`{name}`](api/{page}.md#{anchor(name)})", escaped(first_sentence)]

    rows = {title: [row(*it, page) for it in public().items() if page_of(*it) == page] for page, title in PAGES.items()}
    main = [row(name, getattr(truestep.Trainer, name), "methods") for name in MAIN_METHODS]
    rows = {"Trainers": rows["Trainers"], "Methods of every trainer": main} | rows
    return {title: table(["Name", "Summary"], it) for title, it in rows.items()}


def of_name(name: str, thing: object, settings: dict[str, dict]) -> str:
    if inspect.isfunction(thing):  # a loss is a line or two, which say more than its signature
        is_formula = page_of(name, thing) == "losses" and "Example" not in parts(thing)
        code = without_docstring(thing) if is_formula else signature(name, thing)
        return joined(entry(thing, code), source_link(thing))
    if issubclass(thing, Exception):
        bases = " and ".join(f"`{it.__name__}`" for it in thing.__bases__)
        return joined(entry(thing), f"A subclass of {bases}.")
    if issubclass(thing, Settings):
        return joined(entry(thing), settings_of(thing, settings), source_link(thing))
    own, about = methods(thing), []
    if name.endswith("Trainer"):
        general = {} if thing is truestep.Trainer else methods(truestep.Trainer)
        own = {method: it for method, it in own.items() if general and it is not general.get(method)}
        config = {"Trainer": "TrainingArguments", "Seq2SeqTrainer": "Seq2SeqTrainingArguments"}.get(name)
        main = ", ".join(f"[`{it}`](methods.md#{it})" for it in MAIN_METHODS)
        about = [
            f"**Settings:** `{config or thing._config_class.__name__}`",
            f"**Methods:** {main}, and [others](methods.md#other-methods)",
        ]
    else:
        own |= {member: it for member, it in vars(thing).items() if isinstance(it, property) and member[0] != "_"}
    return joined(entry(thing, signature(name, thing)), *about, source_link(thing), of_methods(own, f"{name}."))


def of_methods(functions: dict[str, object], owner: str = "") -> str:
    return "\n\n".join(
        joined(f"### `{owner}{name}`", entry(it, "" if isinstance(it, property) else signature(name, it)))
        for name, it in functions.items()
    )


def settings_of(config: type, settings: dict[str, dict]) -> str:
    """Link the config's own settings by name, and those that all trainers have by topic."""
    fields, own, topics = declared_fields(config), set(), []
    for title, listed in settings.items():
        link = f"(../settings.md#{anchor(title)})"
        if f"`{config.__name__}`" in title or (title == "Every method" and listed.keys() <= fields.keys()):
            own |= {f"[`{name}`]{link}" for name in listed}
        elif title.startswith("Every trainer: ") and issubclass(config, truestep.TrainingArguments):
            topics.append(f"[{title.removeprefix('Every trainer: ')}]{link}")
    return joined(
        f"**Settings:** {', '.join(sorted(own))}" if own else "",
        f"**Settings of every trainer:** {', '.join(topics)}" if topics else "",
    )


def linked(title: str, text: str) -> str:
    """Link the classes, and the pages of the manual, that a section names."""
    classes = {f"`{name}`": page_of(name, it) for name, it in public().items() if name[0].isupper()}

    def link(found: re.Match) -> str:
        if page := found["page"]:
            return f"[{page.replace('-', ' ')}](../{page}.md)"
        name = found[0]
        return f"[{name}]({classes[name]}.md#{anchor(name)})" if name in classes and name != title else name

    return re.sub(rf"(?ms)^```.*?^```|\[{CODE_SPAN}\]|{CODE_SPAN}|docs/(?P<page>[\w-]+)\.md", link, text)
