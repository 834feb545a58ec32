"""Everything public on the installed peers' trainers and settings works here, or is on the page of differences."""

import dataclasses
import inspect
import re
import shutil
from functools import cache, wraps
from pathlib import Path

import datasets
import pytest
import transformers
import trl

import truestep
from support.models import tiny_model
from support.oracle import flat_weights, gap
from support.policy import varied
from support.rewards import classifier
from support.runs import NO_CHECKPOINTING, PLAIN
from support.tasks import pad, task
from support.text import rows, tokenizer
from truestep.compat.overrides import NEVER_CALLED

ROOT = Path(__file__).parents[2]
ON_THE_PAGE = set(re.findall(r"`(?:\w+\.)?(\w+)`", (ROOT / "docs/differences.md").read_text(encoding="utf-8")))
TRAINERS = {
    "Trainer": (transformers, "TrainingArguments", None),
    "Seq2SeqTrainer": (transformers, "Seq2SeqTrainingArguments", None),
    "SFTTrainer": (trl, "SFTConfig", "text"),
    "DPOTrainer": (trl, "DPOConfig", "pair"),
}
FURTHER = {
    "KTOTrainer": (trl, "KTOConfig", "pair"),
    "RewardTrainer": (trl, "RewardConfig", "pair"),
    "DistillationTrainer": (trl, "DistillationConfig", "completion"),
    "GRPOTrainer": (trl, "GRPOConfig", "completion"),
    "RLOOTrainer": (trl, "RLOOConfig", "completion"),
}


def build(library, name, subclass=lambda it: it):
    _, config, kind = (TRAINERS | FURTHER)[name]
    settings = PLAIN | {"report_to": "none", "disable_tqdm": True, "max_steps": 2, "per_device_train_batch_size": 4}
    settings |= {"eval_strategy": "steps", "save_strategy": "steps", "save_steps": 1, "load_best_model_at_end": True}
    settings |= {"dataloader_pin_memory": False} | NO_CHECKPOINTING
    if has_rewards := name in ("GRPOTrainer", "RLOOTrainer"):
        settings |= {"num_generations": 2, "beta": 0.0}
    args = getattr(library, config)(f"{library.__name__}-{name}", **settings)
    model = classifier() if name == "RewardTrainer" else tiny_model()
    if kind:
        data, given = datasets.Dataset.from_list(rows(kind, 8)), {"processing_class": tokenizer()}
        given |= {"ref_model": tiny_model()} if name in ("DPOTrainer", "KTOTrainer") else {}
        given |= {"teacher_model": tiny_model(seed=1)} if name == "DistillationTrainer" else {}
        given |= {"reward_funcs": varied} if has_rewards else {}
    else:
        data, given = datasets.Dataset.from_list(task("causal LM").rows), {"data_collator": pad}
    return subclass(getattr(library, name))(model, args=args, train_dataset=data, eval_dataset=data, **given)


def parameters(function):
    every = inspect.signature(function).parameters.values()
    return {it.name: it for it in every if it.kind not in (it.VAR_POSITIONAL, it.VAR_KEYWORD)}


def takes(function, name):
    every = inspect.signature(function).parameters
    return name in every or any(it.kind is it.VAR_KEYWORD for it in every.values())


@cache
def surface(name):
    """Say of each public name of a peer's trainer and of its settings whether it works here."""
    peer, ours = build((TRAINERS | FURTHER)[name][0], name), build(truestep, name)
    works = {("argument", it): it in parameters(type(ours)) for it in parameters(type(peer))}
    fields, refused = {it.name for it in dataclasses.fields(peer.args)}, ours.args._upstream_settings
    for owner, theirs, mine in (("trainer", peer, ours), ("args", peer.args, ours.args)):
        for public in (it for it in dir(theirs) if it[0] != "_" and not it.startswith("is_torch_")):
            is_there = hasattr(mine, public) and public not in NEVER_CALLED
            if owner == "args" and public in fields:
                is_there &= public not in refused or bool(refused[public].newer_name)
            elif is_there and inspect.isfunction(getattr(type(theirs), public, None)):
                is_there = all(takes(getattr(mine, public), it) for it in parameters(getattr(theirs, public)))
            works[owner, public] = is_there
    return works


def test_each_public_name_works_or_is_on_the_page_and_the_readme_gives_the_share():
    found = {}
    for name in TRAINERS:
        for key, works in surface(name).items():
            found[key] = found.get(key, True) and works
    assert sorted(key for key, works in found.items() if not works and key[1] not in ON_THE_PAGE) == []
    pinned = (ROOT / "constraints.txt").read_text(encoding="utf-8")
    if all(f"{it.__name__}=={it.__version__}\n" in pinned for it in (transformers, trl)):
        readme = " ".join((ROOT / "README.md").read_text(encoding="utf-8").split())
        idle = sum(it.is_without_effect for key, it in _upstream().items() if ("args", key) in found)
        stated = re.search(r"Of the (\w+) public .*? (\w+) work \((\w+)%\), and (\w+) more", readme).groups()
        working = sum(found.values())
        assert stated == tuple(map(str, (len(found), working, round(100 * working / len(found)), idle)))


@pytest.mark.parametrize("name", FURTHER)
def test_so_does_each_of_the_further_methods(name):
    assert sorted(key for key, works in surface(name).items() if not works and key[1] not in ON_THE_PAGE) == []


def _upstream():
    return {
        key: it
        for _, config, _ in TRAINERS.values()
        for key, it in getattr(truestep, config)._upstream_settings.items()
    }


def recording(calls, names):
    def passing_on(base, name):
        @wraps(method := inspect.getattr_static(base, name))
        def override(self, *positional, **named):
            calls.add(name)
            return method.__get__(self, base)(*positional, **named)

        override.__signature__ = inspect.Signature([inspect.Parameter(it, kind) for it, kind in _ANY])
        return override

    return lambda base: type("Recording", (base,), {it: passing_on(base, it) for it in names if hasattr(base, it)})


_ANY = [("positional", inspect.Parameter.VAR_POSITIONAL), ("named", inspect.Parameter.VAR_KEYWORD)]


def exercised(library, name, methods):
    """Train, predict, save and resume with overrides that only pass on. Return those called, and the update."""
    subclass = recording(calls := set(), methods)
    (run := build(library, name, subclass)).train()
    run.predict(run.eval_dataset)
    run.save_model()
    build(library, name, subclass).train(f"{run.args.output_dir}/checkpoint-1")
    shutil.rmtree(run.args.output_dir)
    return calls, flat_weights(run.model) - flat_weights(tiny_model())


def called_by_the_peer(name):
    peer = TRAINERS[name][0]
    methods = {it for it, _ in inspect.getmembers(getattr(peer, name), inspect.isfunction) if it[:2] != "__"}
    calls, update = exercised(peer, name, methods)
    return calls - NEVER_CALLED.keys(), update


@pytest.mark.parametrize("name", ["Trainer", *(pytest.param(it, marks=pytest.mark.slow) for it in [*TRAINERS][1:])])
def test_with_every_method_overridden_each_is_called_or_on_the_page_and_the_run_is_the_peers(name):
    methods, expected = called_by_the_peer(name)
    calls, update = exercised(truestep, name, methods)
    assert not (missed := methods - calls - ON_THE_PAGE), sorted(missed)
    assert gap(update, expected) < 1e-5


@pytest.mark.slow
@pytest.mark.parametrize("name", ["Trainer", "SFTTrainer", "DPOTrainer"])
def test_so_is_each_when_it_is_the_only_override(name):
    methods, expected = called_by_the_peer(name)
    results = {it: exercised(truestep, name, [it]) for it in sorted(exercised(truestep, name, methods)[0])}
    assert not (missed := [it for it, (calls, _) in results.items() if not calls]), missed
    assert not (moved := [it for it, (_, update) in results.items() if gap(update, expected) > 1e-5]), moved
