"""Weights that a callback freezes or unfreezes are trained as a plain loop trains them, also across a resume."""

import copy

import pytest
import torch
from transformers import TrainerCallback

from support import oracle
from support.models import tiny_model
from support.oracle import flat_weights, gap
from support.processes import values
from support.runs import trainer
from support.text import token_rows
from truestep import InputError

ROWS = token_rows("sft", 10)
SETTINGS = {"global_batch_size": 2, "per_device_train_batch_size": 1, "save_strategy": "steps", "save_steps": 1}
SETTINGS |= {"lr_scheduler_type": "linear", "weight_decay": 0.1}


def partly_frozen():
    """Only matrices of the last layer are trained, so there is no group yet for weights that do not decay."""
    model = tiny_model().requires_grad_(False)
    model.model.layers[1].mlp.requires_grad_()
    return model


def change(model):
    model.model.layers[0].requires_grad_()
    model.model.layers[1].mlp.up_proj.requires_grad_(False)


class Unfreezing(TrainerCallback):
    def __init__(self, adds=None, when=lambda step: step == 2):
        self.adds, self.when, self.is_done = adds, when, False

    def on_step_begin(self, args, state, control, model, optimizer, **_):
        if self.when(state.global_step) and not self.is_done:
            self.is_done = True
            change(model)
            new = list(model.model.layers[0].parameters())
            if self.adds == "a group":
                optimizer.add_param_group({"params": new, "lr": 0.05, "weight_decay": 0.0})
            elif self.adds == "to a group":
                optimizer.param_groups[0]["params"].extend(new)


def plain_loop():
    model = partly_frozen()
    for step in range(5):
        if step == 2:
            change(model)
        model.zero_grad()
        oracle.sft_loss(model, ROWS[2 * step : 2 * step + 2]).backward()
        for name, weight in model.named_parameters():
            if weight.grad is not None:
                weight.data -= 0.1 * (1 - step / 5) * (weight.grad + ("norm" not in name) * 0.1 * weight.data)
    return flat_weights(model)


def trained(callback, resume=None, model=None, **options):
    run = trainer("sft", ROWS, model or partly_frozen(), callbacks=[callback], **SETTINGS, **options)
    run.train(resume)
    return flat_weights(run.model)


@pytest.mark.parametrize("launch", ["alone", "ddp", "fsdp"])
def test_a_layer_that_is_unfrozen_at_step_2_is_trained_from_there(launch):
    def job(_):
        return trained(Unfreezing(), fsdp=launch == "fsdp"), trained(
            Unfreezing(), "out/checkpoint-3", fsdp=launch == "fsdp"
        )

    first = flat_weights(partly_frozen())
    for weights in job(0) if launch == "alone" else values(2, job)[0]:
        assert gap(weights - first, plain_loop() - first) < 1e-5


@pytest.mark.parametrize("adds", [None, "a group", "to a group"])
@pytest.mark.parametrize("when", [lambda step: step == 2, lambda step: step >= 2], ids=["at step 2", "from step 2"])
@pytest.mark.slow_unless(lambda adds, when: when(3) == (adds != "a group"))
def test_such_a_run_resumes_as_the_unbroken_one(adds, when):
    unbroken = trained(Unfreezing(adds, when), optim="adamw_torch")
    assert (unbroken != flat_weights(partly_frozen())).sum() > 7000
    for step in (4, 3, 2):
        assert torch.equal(trained(Unfreezing(adds, when), f"out/checkpoint-{step}", optim="adamw_torch"), unbroken)


def test_it_resumes_on_the_model_that_is_unfrozen_already():
    unbroken = trained(Unfreezing("a group"), model=(model := partly_frozen()), optim="adamw_torch")
    assert torch.equal(
        trained(Unfreezing("a group"), "out/checkpoint-3", copy.deepcopy(model), optim="adamw_torch"), unbroken
    )


def test_other_trained_weights_are_still_refused():
    trained(Unfreezing())
    (other := partly_frozen()).lm_head.requires_grad_()
    with pytest.raises(InputError, match="trained other weights than this run does: lm_head"):
        trained(Unfreezing(), "out/checkpoint-3", other)


def test_the_users_optimizer_is_left_alone_and_the_user_is_told(said):
    model = partly_frozen()
    optimizer = torch.optim.SGD(model.model.layers[1].parameters(), 0.1)
    trained(Unfreezing(), model=model, optimizers=(optimizer, None))
    assert torch.equal(flat_weights(model.model.layers[0]), flat_weights(partly_frozen().model.layers[0]))
    assert said().count("unfrozen, but not in your optimizer") == 1


class FreezesAtFirst(TrainerCallback):
    def on_train_begin(self, args, state, control, model, **_):
        model.model.layers[1].mlp.up_proj.requires_grad_(False)

    def on_step_end(self, args, state, control, model, optimizer, **_):
        if state.global_step == 2:
            model.model.layers[1].mlp.up_proj.requires_grad_()
            optimizer.add_param_group({"params": model.lm_head.requires_grad_().parameters(), "lr": 0.05})


@pytest.mark.parametrize("schedule", [None, "lambda", "one cycle"])
def test_a_callback_that_sets_things_up_again_does_not_undo_a_resume(schedule):
    def run(resume=None):
        optimizer = torch.optim.AdamW((model := partly_frozen()).model.layers[1].mlp.parameters(), 0.01)
        schedules = torch.optim.lr_scheduler
        if schedule == "lambda":
            own = optimizer, schedules.LambdaLR(optimizer, lambda step: 1 / (1 + step))
        else:
            own = (optimizer, schedules.OneCycleLR(optimizer, 0.01, total_steps=6)) if schedule else (None, None)
        return trained(FreezesAtFirst(), resume, model, optimizers=own)

    unbroken = run()
    for step in (3, 2, 1):
        assert torch.equal(run(f"out/checkpoint-{step}"), unbroken), step
