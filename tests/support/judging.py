"""A run's `Rewards` without a trainer, and completions for it to score."""

from types import SimpleNamespace

import numpy as np
from transformers import TrainerState

from support.models import tiny_model
from support.text import rows, tokenizer, user
from truestep.config.grpo import GRPOConfig
from truestep.distributed.joining import join
from truestep.models.precision import choose_precision
from truestep.parallel.placing import place
from truestep.rollout.records import Attempt
from truestep.tasks.base import Context
from truestep.tasks.policy.rewards import Rewards
from truestep.tasks.sequences.causal_lm import CausalLM
from truestep.tracking.progress import Display


def rewards_of(functions, classes=None, tok=None, **settings):
    args = GRPOConfig("out", **{"bf16": False} | settings)
    host, precision, processes = SimpleNamespace(args=args, state=TrainerState()), choose_precision(args), join()
    lm = CausalLM(tiny_model(), tok or tokenizer(), GRPOConfig("out"), precision)
    made = Rewards(functions, classes, Context(host, processes, precision, Display(), host), lm)
    made.set_up(lambda model: place(model, processes, precision.device, in_shards=args._is_sharded))
    return made


def attempts(groups=3, size=4, *, chat=False):
    """Model-written completions that end with the EOS. Each row has its `number`, and a list as its `tags`."""
    tok, phrases = tokenizer(), (it["text"] for it in rows("text", groups * (size + 1)))
    made = []
    for number in range(groups):
        text = "why the quiet rain falls over a hill today, " + next(phrases) + " "
        row = {"prompt": [user(text)] if chat else text, "number": number, "tags": [number]}
        for _ in range(size):
            ids = [np.array(it, np.int32) for it in (tok(text).input_ids, [*tok(next(phrases)).input_ids, 1])]
            made.append(Attempt(f"row {number + 1}", row, *ids))
    return made


def texts_of(made):
    return [tokenizer().decode(it.completion_ids[:-1]) for it in made]
