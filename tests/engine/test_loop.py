import json
import math
from pathlib import Path

import pytest
import torch
from transformers import TrainerCallback

from support.models import tiny_model
from support.oracle import flat_weights, gap, loss_and_gradient, sft_loss
from support.runs import GradientWatcher, history, trainer
from support.text import rows, token_rows
from truestep import InputError, NonFiniteError


def steps_with(run, key):
    return [row["step"] for row in run.state.log_history if key in row]


@pytest.mark.parametrize(
    ("settings", "steps", "epochs"),
    [
        ({"num_train_epochs": 2}, 6, 2),
        ({"num_train_epochs": 1.5}, 5, 5 / 3),
        ({"max_steps": 7}, 7, 7 / 3),
        ({"num_train_epochs": 2, "dataloader_drop_last": True}, 4, 2),
        ({"gradient_accumulation_steps": 2}, 2, 1),
        ({"global_batch_size": 2}, 5, 1),
    ],
)
def test_how_long_a_run_is(settings, steps, epochs):
    output = trainer("sft", rows("text", 10), per_device_train_batch_size=4, **settings).train()
    assert (output.global_step, output.metrics["epoch"]) == (steps, pytest.approx(epochs))


@pytest.mark.parametrize(
    ("settings", "logged", "evaluated"),
    [
        ({"logging_steps": 4, "eval_strategy": "steps"}, [4], [4, 6]),
        ({"logging_steps": 0.5, "logging_first_step": True, "eval_on_start": True}, [1, 3, 6], [0]),
        ({"logging_strategy": "epoch", "eval_strategy": "epoch"}, [3, 6], [3, 6]),
        ({"logging_strategy": "no", "eval_strategy": "steps", "eval_steps": 2, "eval_delay": 3}, [], [4, 6]),
    ],
)
def test_when_a_run_logs_and_evaluates(settings, logged, evaluated):
    data = rows("text", 6)
    run = trainer("sft", data, eval_dataset=data, per_device_train_batch_size=2, num_train_epochs=2, **settings)
    run.train()
    assert (steps_with(run, "loss"), steps_with(run, "eval_loss")) == (logged, evaluated)


def test_the_log_ends_with_the_mean_loss_and_is_on_disk():
    run = trainer("sft", rows("text", 6), per_device_train_batch_size=2)
    output = run.train()
    assert run.state.log_history[-1]["train_loss"] == output.training_loss == pytest.approx(sum(history(run)) / 3)
    run.evaluate(rows("text", 2))
    assert [json.loads(line) for line in Path("out/metrics.jsonl").read_text().splitlines()] == run.state.log_history


@pytest.mark.parametrize("batch_size", [1, 2, 5])
def test_the_eval_loss_is_total_over_total(batch_size):
    data = [{"input_ids": list(range(5, 5 + n)), "labels": [-100, *range(6, 5 + n)]} for n in (2, 3, 30, 31, 7) * 3]
    run = trainer("sft", None, eval_dataset={"all": data, "one": data[:1]}, per_device_eval_batch_size=batch_size)
    metrics = run.evaluate()
    assert metrics["eval_all_loss"] == pytest.approx(sft_loss(run.model, data).item(), rel=1e-6)
    assert metrics["eval_one_loss"] == pytest.approx(sft_loss(run.model, data[:1]).item(), rel=1e-6)
    assert run.evaluate("one", metric_key_prefix="test")["test_loss"] == metrics["eval_one_loss"]


def test_a_seed_fixes_a_run_and_evaluating_does_not_disturb_it():
    def weights(**settings):
        data, model = rows("text", 12), tiny_model(attention_dropout=0.3)
        run = trainer("sft", data, model, eval_dataset=data, train_sampling_strategy="random", **settings)
        run.train()
        return flat_weights(run.model)

    assert torch.equal(weights(), weights(eval_strategy="steps", eval_on_start=True))
    assert not torch.equal(weights(), weights(data_seed=1))
    assert not torch.equal(weights(), weights(seed=1, data_seed=42))


def test_the_update_is_the_clipped_gradient():
    data, before = token_rows("sft", 4), flat_weights(tiny_model())
    _, gradient = loss_and_gradient(tiny_model(), data)
    run = trainer("sft", data, max_grad_norm=0.5, learning_rate=1.0)
    run.train()
    assert history(run, "grad_norm") == pytest.approx([gradient.norm().item()], rel=1e-5)
    assert gap(before - flat_weights(run.model), 0.5 * gradient / gradient.norm()) < 1e-5


@pytest.mark.parametrize("family", ["gpt2", "qwen3", "gemma2", "phi"])
def test_weight_decay_spares_norms_and_biases(family):
    run = trainer("sft", rows("text", 2), tiny_model(family), optim="adamw_torch_fused", weight_decay=0.1)
    run.train()
    decay = {weight: group["weight_decay"] for group in run.optimizer.param_groups for weight in group["params"]}
    assert all(decay[weight] == (0.1 if weight.ndim > 1 else 0) for weight in run.model.parameters())
    assert run.optimizer.defaults["fused"]


@pytest.mark.parametrize(
    ("settings", "rates"),
    [
        ({"lr_scheduler_type": "linear", "warmup_steps": 2}, [0, 0.5, 1, 0.5]),
        ({"lr_scheduler_type": "constant_with_warmup", "warmup_steps": 0.5}, [0, 0.5, 1, 1]),
        (
            {"lr_scheduler_type": "cosine_with_min_lr", "lr_scheduler_kwargs": {"min_lr_rate": 0.5}},
            [0.75 + math.cos(math.pi * step / 4) / 4 for step in range(4)],
        ),
        (
            {
                "lr_scheduler_type": "reduce_lr_on_plateau",
                "lr_scheduler_kwargs": {"patience": 0, "factor": 0.5, "threshold": 0.9},
                "eval_strategy": "steps",
            },
            [1, 1, 0.5, 0.25],
        ),
    ],
)
def test_the_schedule(settings, rates):
    run = trainer("sft", rows("text", 2), eval_dataset=rows("text", 2), max_steps=4, learning_rate=0.01, **settings)
    run.train()
    assert history(run, "learning_rate") == pytest.approx([0.01 * rate for rate in rates])


def test_the_users_optimizer_is_used_and_a_foreign_one_refused():
    model = tiny_model()
    before = {name: weight.clone() for name, weight in model.named_parameters()}
    optimizers = (torch.optim.SGD([model.lm_head.weight], lr=1), None)
    trainer("sft", rows("text", 2), model, optimizers=optimizers).train()
    assert [name for name, weight in model.named_parameters() if not weight.equal(before[name])] == ["lm_head.weight"]
    with pytest.raises(InputError, match="optimizers: the optimizer holds none of the model's weights"):
        trainer("sft", rows("text", 2), optimizers=optimizers).train()


def test_a_callback_sees_the_events_in_order_and_can_generate_and_stop():
    events = []

    class Recorder:
        def __getattr__(self, event):
            return lambda *_, **__: events.append(event.removeprefix("on_"))

    class Stopper(TrainerCallback):
        def on_step_end(self, args, state, control, model, **_):
            events.append(model.generate(torch.tensor([[5, 6]]), min_new_tokens=3, max_new_tokens=3).shape[1])
            control.should_training_stop = control.should_evaluate = True

    data = rows("text", 6)
    settings = {"per_device_train_batch_size": 2, "max_tokens_per_micro_batch": 1, "save_strategy": "epoch"}
    assert trainer("sft", data, eval_dataset=data, callbacks=[Recorder(), Stopper], **settings).train().global_step == 1
    assert " ".join(map(str, events)) == (
        "init_end train_begin epoch_begin step_begin substep_end pre_optimizer_step optimizer_step step_end 5 "
        "log {predictions}log evaluate epoch_end save log train_end"
    ).format(predictions="prediction_step " * 6)


def poisoned_at(token, model):
    with torch.no_grad():
        model.get_input_embeddings().weight[token] = torch.nan
    return model


@pytest.mark.parametrize("fp16", [False, True])
@pytest.mark.parametrize("objective", ["sft", "dpo"])
def test_a_non_finite_loss_names_its_row_and_never_reaches_the_weights(objective, fp16):
    data, watcher = token_rows(objective, 6), GradientWatcher()
    data[4]["input_ids" if objective == "sft" else "prompt_ids"][0] = 399
    model = poisoned_at(399, tiny_model())
    run = trainer(objective, data, model, per_device_train_batch_size=3, callbacks=[watcher], fp16=fp16)
    with pytest.raises(NonFiniteError, match=r"loss of step 2 .* It comes from: train_dataset, row 5 \(index 4\)\. "):
        run.train()
    assert len(watcher.gradients) == 1
    assert flat_weights(model).isnan().sum() == model.config.hidden_size
    with pytest.raises(NonFiniteError, match=r"eval loss .* eval_dataset, row 5"):
        run.evaluate(data)


@pytest.mark.parametrize("fp16", [False, True])
def test_a_non_finite_gradient_stops_before_the_update(fp16):
    model = tiny_model()
    model.lm_head.weight.register_hook(lambda gradient: gradient * torch.inf)
    with pytest.raises(NonFiniteError, match="gradient of step 1"):
        trainer("sft", rows("text", 2), model, fp16=fp16).train()
    assert torch.equal(flat_weights(model), flat_weights(tiny_model()))
