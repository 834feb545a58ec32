"""What a step does besides the model's arithmetic, counted."""

from collections import Counter

import pytest
import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from transformers import TrainerCallback

from support.models import tiny_model
from support.oracle import flat_gradient, flat_weights, gap
from support.processes import values
from support.runs import trainer
from support.tasks import pad
from support.text import token_rows
from truestep.tracking import run_files


class Operations(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.counts = Counter()

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        self.counts[operation.overloadpacket.__name__] += 1
        return operation(*args, **(kwargs or {}))


def test_clipping_is_one_foreach_kernel_and_reads_the_norm_once():
    class AfterThePasses(TrainerCallback):
        def on_step_begin(self, *_, model, **__):
            model.model.norm.register_forward_hook(lambda *_: seen.counts.clear())
            seen.__enter__()

        def on_pre_optimizer_step(self, *_, **__):
            seen.__exit__(None, None, None)

    def counts(max_grad_norm):
        options = {"data_collator": pad, "max_steps": 1, "max_grad_norm": max_grad_norm}
        trainer("any", token_rows("sft", 8), callbacks=[AfterThePasses()], **options).train()
        return seen.counts.copy()

    seen = Operations()
    clipped, unclipped = counts(1e-3), counts(0)
    assert clipped["_local_scalar_dense"] == 1
    assert (clipped - unclipped)["_foreach_mul_"] == 1
    assert (clipped - unclipped).total() < len(list(tiny_model().parameters())) / 2


@pytest.mark.parametrize("kind", ["sparse", "sharded"])
def test_sparse_and_sharded_gradients_are_clipped_beside_plain_ones(kind):
    def model():
        it = tiny_model()
        it.model.embed_tokens.sparse = kind == "sparse"
        it.scale = nn.Parameter(torch.tensor(1.0))  # which FSDP leaves whole
        it.model.norm.register_forward_hook(lambda _, __, states: states * it.scale)
        return it

    def change(_):
        run = trainer("any", rows, model(), data_collator=pad, max_grad_norm=0.5, global_batch_size=4, **options)
        run.train()
        return flat_weights(model()) - flat_weights(run.model)

    rows, options, plain = token_rows("sft", 4), {"fsdp": kind == "sharded"}, model()
    plain(**pad(rows)).loss.backward()
    gradient = flat_gradient(plain)
    found = values(2, change)[0] if kind == "sharded" else change(0)
    assert gap(found, 0.1 * 0.5 * gradient / gradient.norm()) < 1e-4


def test_evaluations_do_not_each_write_the_report(monkeypatch):
    def reports(steps):
        written.clear()
        rows, options = token_rows("sft", 2), {"eval_strategy": "steps", "eval_steps": 1, "max_steps": steps}
        (run := trainer("sft", rows, eval_dataset=rows, **options)).train()
        during = len(written)
        run.evaluate()
        return during, len(written)

    written = []
    monkeypatch.setattr(run_files, "write_report", lambda *_: written.append(True))
    monkeypatch.setattr(run_files, "_SECONDS_BETWEEN_REPORTS", 3600)
    assert reports(1) == reports(5) == (3, 4)  # the start, the first evaluation, the end


def test_a_step_goes_over_the_models_modules_once():
    class Counting(nn.Module):
        def __init__(self):
            super().__init__()
            self.model = tiny_model()

        def forward(self, input_ids, labels, attention_mask=None):
            return {"loss": self.model(input_ids=input_ids, attention_mask=attention_mask, labels=labels).loss}

        def named_modules(self, *given, **named):
            walks.append(True)
            return super().named_modules(*given, **named)

    def count(steps):
        walks.clear()
        options = {"per_device_train_batch_size": 2, "gradient_accumulation_steps": 2, "max_steps": steps}
        trainer("any", token_rows("sft", 16), Counting(), data_collator=pad, **options).train()
        return len(walks)

    walks = []
    assert count(4) - count(1) == 3
