"""Short ways to run GRPO and RLOO, to watch them from outside, and to compare them with the oracle."""

import inspect
import random
from dataclasses import dataclass, field

import pytest
import torch
from transformers import TrainerCallback

import truestep
from support.models import tiny_model
from support.oracle import flat_gradient, gap
from support.policy_oracle import ENDS, PlainGRPO, PlainRLOO, Sample, scored
from support.processes import values
from support.runs import NO_CHECKPOINTING, PLAIN
from support.text import WORDS, tokenizer

SETTINGS = PLAIN | {"num_generations": 3, "max_completion_length": 7, "max_steps": 2, "shuffle_dataset": False}
SETTINGS |= {"learning_rate": 0.02}  # at which one step takes some ratios past the clip, and not all
STEP = 6
TOKENIZER = tokenizer()
_OF_THE_MACHINE = ("time", "per_second", "_gb")


def prompt_rows(count):
    """Distinct prompts of uneven length, which open alike."""
    rng = random.Random(0)
    phrases = (" ".join(rng.choices(WORDS, k=rng.randint(1, 5))) for _ in range(count))
    return [{"prompt": f"the red {phrase} {number}", "number": number} for number, phrase in enumerate(phrases)]


ROWS = prompt_rows(12)


def policy(family="llama", **changes):
    model = tiny_model(family, **changes)
    model.generation_config.eos_token_id = list(ENDS)
    return model


def prompt_ids(prompt):
    if isinstance(prompt, str):
        return TOKENIZER(prompt)["input_ids"]
    return TOKENIZER.apply_chat_template(prompt, add_generation_prompt=True, return_dict=True)["input_ids"]


def varied(completion_ids, **_):
    """A reward under which hardly any two completions tie."""
    return [sum(ids) * 37 % 101 / 32 for ids in completion_ids]


def constant(completion_ids, **_):
    return [0.1] * len(completion_ids)


class Given:
    """A `rollout_func` whose completions depend only on the step, the prompt and their number in the group.

    With `noise` it reports log-probs that are off by about that much. With `tools` it masks some tokens.
    """

    def __init__(self, noise=None, tools=False, truncated=0.3):
        self.noise, self.tools, self.truncated, self.extras = noise, tools, truncated, {}

    def __call__(self, prompts, trainer):
        samples = [
            self.sample(
                prompt, random.Random(f"{trainer.state.global_step} {prompt} {prompts[:at].count(prompt)}"), trainer
            )
            for at, prompt in enumerate(prompts)
        ]
        self.extras |= {tuple(it.ids): (it.env_mask, it.logprobs, True) for it in samples}
        return {
            "prompt_ids": [it.prompt for it in samples],
            "completion_ids": [it.ids for it in samples],
            "logprobs": None if self.noise is None else [it.logprobs for it in samples],
        } | ({"env_mask": [it.env_mask for it in samples]} if self.tools else {})

    def sample(self, prompt, rng, trainer):
        ids = rng.sample(range(ENDS.stop, 260), 7)
        sample = Sample(
            prompt_ids(prompt), ids if rng.random() < self.truncated else [*ids[: rng.randint(3, 6)], 1], {}
        )
        if self.tools:
            sample.env_mask = [1, *(int(rng.random() < 0.6) for _ in sample.ids[2:]), 1]
        if self.noise is not None:
            with torch.no_grad():
                own = scored(trainer.model, sample, trainer.args.temperature)[0].tolist()
            sample.logprobs = [it + rng.gauss(0, self.noise) for it in own]
        return sample


@dataclass
class Seen(TrainerCallback):
    """What a run showed: the samples by the step that drew them, and each step's gradient and passes with gradients."""

    batches: dict = field(default_factory=dict)
    evaluated: list = field(default_factory=list)
    gradients: list = field(default_factory=list)
    passes: list = field(default_factory=list)
    log: list = field(default_factory=list)

    def on_step_begin(self, *_, **__):
        self.passes.append([])

    def on_pre_optimizer_step(self, args, state, control, model, **_):
        self.gradients.append(flat_gradient(model))

    def on_log(self, args, state, control, logs, **_):
        if "loss" in logs:
            self.log.append(dict(logs))

    def see_tokens(self, _, inputs):
        if torch.is_grad_enabled() and len(self.passes) > len(self.gradients):
            self.passes[-1].append(inputs[0].flatten().tolist())

    @property
    def completions(self):
        return {step: [it.ids for it in batch] for step, batch in self.batches.items()}


def build(method="GRPO", rows=ROWS, model=None, reward_funcs=varied, library=truestep, kind=None, **options):
    """Options go to the trainer if it takes them, and otherwise to its settings."""
    plain = getattr(library, f"{method}Trainer")
    arguments = {"processing_class": tokenizer()}
    arguments |= {name: options.pop(name) for name in inspect.signature(plain).parameters if name in options}
    if library is truestep:
        options = {"overwrite_output_dir": True} | options
    if "per_device_train_batch_size" not in options:
        options = {"global_batch_size": STEP} | options
    args = getattr(library, f"{method}Config")(options.pop("output_dir", "out"), **SETTINGS | options)
    return (kind or plain)(policy() if model is None else model, reward_funcs, args, rows, **arguments)


def watched(method="GRPO", reward_funcs=(varied,), callbacks=(), **options):
    """A trainer, and what it will show."""

    def spy(prompts, completion_ids, trainer_state, **others):
        columns = {it.__name__: it(prompts=prompts, completion_ids=completion_ids, **others) for it in reward_funcs}
        extras = getattr(options.get("rollout_func"), "extras", {})
        batch = [
            Sample(prompt_ids(prompt), ids, dict(zip(columns, scores, strict=True)), *extras.get(tuple(ids), ()))
            for prompt, ids, *scores in zip(prompts, completion_ids, *columns.values(), strict=True)
        ]
        if any(others.get("held_out", [])):
            seen.evaluated.append(batch)
        else:
            assert trainer_state.global_step not in seen.batches, "A step was judged twice."
            seen.batches[trainer_state.global_step] = batch
        return columns[spy.__name__]

    seen, spy.__name__ = Seen(), reward_funcs[0].__name__
    run = build(method, reward_funcs=[spy, *reward_funcs[1:]], callbacks=[seen, *callbacks], **options)
    run.model.get_input_embeddings().register_forward_pre_hook(seen.see_tokens)
    return run, seen


def trained(method="GRPO", **options):
    run, seen = watched(method, **options)
    run.train()
    return seen


def oracle(method="GRPO", model=None, reference=None, **options):
    kind = PlainGRPO if method == "GRPO" else PlainRLOO
    return kind(policy() if model is None else model, reference, **SETTINGS | options)


def expected(seen, method="GRPO", **options):
    """What the oracle does with the samples of a run."""
    plain, found, size = oracle(method, **options), Seen(), options.get("global_batch_size", STEP)
    for step in range(len(seen.gradients)):
        metrics = plain.receive(seen.batches[step]) if step in seen.batches else {}
        start = step * size % len(plain.batch)
        gradient, of_the_step = plain.step(range(start, start + size))
        found.gradients.append(gradient)
        found.log.append(metrics | of_the_step)
    return found


def _differing(found, wanted):
    pairs = {name: (found.get(name), it) for name, it in wanted.items()}
    return {
        name: (ours, plain)
        for name, (ours, plain) in pairs.items()
        if ours != (plain if plain is None else pytest.approx(plain, rel=1e-5, abs=1e-5))
    }


def assert_alike(found, wanted):
    assert found.gradients
    for step, (ours, plain) in enumerate(zip(found.gradients, wanted.gradients, strict=True)):
        assert gap(ours, plain) < 1e-5 if plain.any() else not ours.any(), f"step {step + 1}: {gap(ours, plain)}"
    for step, (row, plain) in enumerate(zip(found.log, timeless(wanted.log), strict=True)):
        assert not (wrong := _differing(row, plain)), f"step {step + 1}: {wrong}"


def checked(method="GRPO", family="llama", **options):
    """Train, compare every step with the oracle, and return the oracle's log."""
    seen = trained(method, model=policy(family), **options)
    assert len(seen.gradients) == (SETTINGS | options)["max_steps"]
    assert_alike(seen, wanted := expected(seen, method, model=policy(family), **options))
    return wanted.log


def on_two_ranks(method="GRPO", **options):
    """What each rank saw, with the samples of both."""
    ranks = values(2, lambda _: trained(method, **options))
    batches = {step: [it for rank in ranks for it in rank.batches.get(step, [])] for step in ranks[0].batches}
    for rank in ranks:
        rank.batches = batches
    return ranks


def trained_by_trl(method, seen, **options):
    """TRL's run on the completions of another, with each step in one micro-batch."""
    import datasets  # not at the top, since the CUDA tests run without these two
    import trl

    class Replaying(getattr(trl, f"{method}Trainer")):
        def _generate_single_turn(self, *_, **__):
            completions = seen.completions[self.state.global_step]
            return (completions, None, None) if method == "GRPO" else completions

    policy().save_pretrained("first")  # TRL loads its reference from the model's folder
    options |= NO_CHECKPOINTING | {"per_device_train_batch_size": STEP, "report_to": "none", "disable_tqdm": True}
    rows = datasets.Dataset.from_list(ROWS)
    theirs = trained(method, library=trl, kind=Replaying, model="first", rows=rows, **options)
    for row in theirs.log:
        row.pop("num_tokens", None)  # TRL counts a completion once, however many steps it serves
        if "reward" not in row and not (method == "GRPO" and options.get("beta")):
            del row["entropy"]  # an older completion without a gradient counts here as it was when sampled
    return theirs


def named(settings):
    """A test's id."""
    return ",".join(f"{name}={it}" for name, it in settings.items() if not name.endswith(("func", "funcs"))) or "plain"


def mostly(completion_ids, **_):
    return [None if sum(ids) % 3 == 0 else len(ids) / 4 for ids in completion_ids]


def sometimes(completion_ids, **_):
    return [None if sum(ids) % 2 == 0 else sum(ids) % 7 / 4 for ids in completion_ids]


def flat_if_even(completion_ids, number, **_):
    """The mean of three times 0.1 is not 0.1 in floating point."""
    return [it if row % 2 else 0.1 for it, row in zip(varied(completion_ids), number, strict=True)]


def nodes(samples):
    """The distinct prefixes, but for each sequence's last token, which is only predicted."""
    sequences = [tuple(it.prompt + it.ids[:-1]) for it in samples]
    return len({ids[:end] for ids in sequences for end in range(1, len(ids) + 1)})


def held_out(count):
    """Rows for evaluation, which `watched` tells by their column."""
    return [row | {"held_out": True} for row in ROWS[-count:]]


def timeless(log):
    """The rows without what depends on the clock or on the machine."""
    return [{name: it for name, it in row.items() if not name.endswith(_OF_THE_MACHINE)} for row in log]


def assert_evaluated_as(evaluations, model, batch, method="GRPO", **options):
    """Compare the figures of evaluations with the oracle's, for a model that began as `policy()`."""
    (now := policy()).load_state_dict(model.state_dict())
    group = options.get("num_generations_eval", SETTINGS["num_generations"])
    plain = oracle(method, now, policy(), **options | {"num_generations": group})
    wanted = plain.receive(batch) | plain.loss(range(len(batch)))[1]
    for figures in evaluations:
        assert not (wrong := _differing(figures, {f"eval_{name}": it for name, it in wanted.items()})), wrong
