"""The rows, settings and methods of `DistillationTrainer`, as a user who comes from TRL meets them."""

import dataclasses
import inspect
import json
from pathlib import Path

import datasets
import pytest
import trl

from support.distilling import ROWS, distiller, plain_step, tiny_teacher
from support.images import image_rows
from support.models import tiny_model
from support.oracle import flat_weights
from support.runs import history, trainer
from support.text import rows, user
from truestep import DistillationConfig, DistillationTrainer, InputError


def test_it_has_trls_arguments_and_the_fields_and_defaults_of_its_config():
    assert [*inspect.signature(DistillationTrainer).parameters] == [
        *inspect.signature(trl.DistillationTrainer).parameters
    ]
    ours, theirs = DistillationConfig(), {it.name: it for it in dataclasses.fields(trl.DistillationConfig) if it.init}
    assert [name for name in theirs if not hasattr(ours, name)] == []
    own = trl.DistillationConfig.__annotations__
    assert {name: getattr(ours, name) for name in own} == {name: theirs[name].default for name in own}


@pytest.mark.parametrize(
    ("kind", "settings"),
    [("messages", {}), ("text", {"max_length": 4}), ("chat completion", {"completion_only_loss": False})],
)
def test_rows_become_the_tokens_that_they_do_in_sft(kind, settings, said):
    def tokens(run):
        examples = run._task.train_set.fetch(list(range(run._task.train_set.count)))
        return [(it.ids.tolist(), it.trained.tolist()) for example in examples for it in example.sequences]

    data = rows(kind, 6)
    assert tokens(distiller(rows=data, **settings)) == tokens(trainer("sft", data, **settings))
    assert said().count("it samples no answers") == 1


def test_rows_with_images_are_refused():
    with pytest.raises(InputError, match=r"row 1.*image"):
        distiller(rows=image_rows("messages"))


def test_a_bad_row_is_named_with_its_line():
    Path("rows.jsonl").write_text(
        "\n".join(map(json.dumps, [*rows("completion", 2), {"prompt": "a", "completion": None}]))
    )
    with pytest.raises(InputError, match=r"rows.jsonl.*3.*'completion' is null") as caught:
        distiller(rows="rows.jsonl")
    assert "sample" not in str(caught.value)


@pytest.mark.parametrize(
    "options",
    [
        *({"beta": 1.5}, {"temperature": 0}, {"use_vllm": True}, {"chat_template_kwargs": {"enable_thinking": False}}),
        *({"tools": [len]}, {"environment_factory": dict}, {"label_smoothing_factor": 0.1}, {"torch_compile": True}),
    ],
    ids=lambda it: next(iter(it)),
)
def test_what_cannot_be_honoured_is_refused_by_name(options):
    with pytest.raises(InputError, match=next(iter(options))):
        distiller(**options)


def test_settings_of_sampling_and_of_batches_are_named_as_without_effect(said):
    idle = {"top_p": 0.9, "max_completion_length": 64, "log_completions": True, "dataloader_num_workers": 2}
    distiller(**idle)
    assert {it.split()[0] for it in said().splitlines() if "has no effect" in it} == set(idle)


@pytest.mark.parametrize("name", ["compute_loss", "_compute_loss", "_generate", "training_step", "prediction_step"])
def test_an_override_that_would_not_run_is_refused_by_name(name):
    kind = type("Own", (DistillationTrainer,), {name: lambda *_, **__: None})
    with pytest.raises(InputError, match=name):
        distiller(kind=kind, eval_dataset=ROWS, eval_on_start=True).train()


def test_without_a_teacher_it_says_how_to_give_one():
    with pytest.raises(InputError, match="Pass teacher_model, or set teacher_model_name_or_path"):
        DistillationTrainer(tiny_model(), args=DistillationConfig("out"), train_dataset=ROWS)


def test_it_evaluates_at_any_batch_size_under_the_beta_that_is_assigned_and_verifies():
    run = distiller(eval_dataset=ROWS, temperature=2)
    for run.beta, run.args.per_device_eval_batch_size in ((0, 1), (0.5, 64)):
        metrics, expected = run.evaluate(), plain_step(tiny_model(), tiny_teacher(), ROWS, run.beta, 2)
        assert (metrics["eval_loss"], metrics["eval_entropy"]) == pytest.approx(expected[:2], rel=1e-5)
    predictions, _, metrics = run.predict(ROWS)
    assert (predictions, metrics["test_loss"]) == (None, pytest.approx(expected[0], rel=1e-5))
    assert [it["same"] for it in run.verify()] == [True] * 4


@pytest.mark.slow
def test_verify_sees_a_wrong_gradient_in_the_head(monkeypatch):
    monkeypatch.setattr("truestep.scoring.linear_divergence.slope", lambda *_: 1.0)
    assert [it["same"] for it in distiller(temperature=2).verify()] == [True, False, False, False]


@pytest.mark.slow
def test_a_stream_and_unshuffled_rows_train_as_rows_in_order_do():
    settings = {"global_batch_size": 4, "max_steps": 2, "overwrite_output_dir": True}
    runs = [
        distiller(**settings),
        distiller(train_sampling_strategy="random", shuffle_dataset=False, **settings),
        distiller(rows=datasets.Dataset.from_list(ROWS).to_iterable_dataset(), **settings),
    ]
    for run in runs:
        run.train()
        assert history(run) == history(runs[0])
        assert flat_weights(run.model).equal(flat_weights(runs[0].model))


def test_the_weights_of_turns_apply_as_in_sft():
    def loss(weight):
        messages = [user("why"), {"role": "assistant", "content": "rain falls", "weight": weight}]
        return distiller(rows=None).evaluate([{"messages": messages}])["eval_loss"]

    assert loss(0.25) == pytest.approx(loss(1) / 4, rel=1e-5)
