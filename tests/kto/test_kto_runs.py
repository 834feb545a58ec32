"""KTO's reference, resuming, saving, and what a script for TRL may do with the trainer."""

import dataclasses
import inspect
import shutil
import weakref

import datasets
import numpy as np
import peft
import pytest
import torch
import trl
from transformers import AutoModelForCausalLM

from support.kto import build, labelled_rows, plain_step, trained, worse_reference
from support.models import tiny_model
from support.oracle import flat_weights
from support.processes import values
from support.runs import StopAt, history
from support.text import rows
from truestep import InputError, KTOConfig, KTOTrainer
from truestep.cli.main import main
from truestep.scoring.scorer import Scorer
from truestep.scoring.scores import Detail

ROWS, PAIRS = labelled_rows(7), rows("chat pair", 6)
SHUFFLED = {"train_sampling_strategy": "random", "global_batch_size": 4, "num_train_epochs": 2}


@pytest.fixture
def reference_passes(monkeypatch):
    """The number of sequences in each pass of the reference, which is told by having one layer."""
    passes, score = [], Scorer.__call__

    def counted(scorer, batch, head):
        if scorer.model.config.num_hidden_layers == 1 and head.detail == Detail.LOG_PROBS:
            passes.append(len(batch.sequences))
        return score(scorer, batch, head)

    tiny_model(num_hidden_layers=1).save_pretrained("reference")
    monkeypatch.setattr(Scorer, "__call__", counted)
    return passes


def test_the_reference_scores_all_before_step_1_and_nothing_in_a_second_run(reference_passes):
    def run():
        class Watcher(StopAt):
            def on_step_begin(self, *_, **__):
                seen.append(sum(reference_passes))

        seen, options = [], SHUFFLED | {"global_batch_size": 8, "eval_strategy": "epoch"}
        built = build(PAIRS, ref_model="reference", eval_dataset=ROWS, callbacks=[Watcher(0)], **options)
        reference_passes.clear()
        built.train()
        return history(built), set(seen), sum(reference_passes)

    losses, seen, count = run()
    assert seen == {count} != {0}
    assert count == 2 * 19  # each of 19 rows and its mismatch once, in two epochs
    assert run() == (losses, {0}, 0)


@pytest.mark.parametrize("drops_last", [False, True])
def test_the_reference_is_let_go_unless_later_epochs_have_new_steps(drops_last):
    class Watcher(StopAt):
        def on_step_begin(self, *_, **__):
            held.append(reference() is not None)

    held, reference = [], weakref.ref(model := worse_reference())
    options = SHUFFLED | {"dataloader_drop_last": drops_last, "max_steps": 10**9}
    run = build(ROWS, ref_model=model, callbacks=[Watcher(3)], **options)
    del model
    run.train()
    assert held == [drops_last] * 3


def test_a_sampler_of_the_scripts_decides_the_steps():
    class Backwards(KTOTrainer):
        def _get_train_sampler(self, dataset=None):
            return range(len(dataset))[::-1]

    run, _ = trained(ROWS, kind=Backwards, ref_model=worse_reference(), global_batch_size=4, max_steps=1)
    assert history(run) == pytest.approx([plain_step(tiny_model(), worse_reference(), ROWS[:2:-1])[1]["loss"]])


def _stream():
    return datasets.Dataset.from_list(rows("pair", 128)).to_iterable_dataset()


@pytest.mark.parametrize(
    ("data", "stop", "changes"),
    [
        (lambda: PAIRS, 4, {}),
        pytest.param(lambda: PAIRS, 2, {"train_sampling_strategy": "sequential"}, marks=pytest.mark.slow),
        pytest.param(lambda: PAIRS, 3, {"sync_ref_model": True, "ref_model_sync_steps": 2}, marks=pytest.mark.slow),
        pytest.param(_stream, 3, {"max_steps": 5, "global_batch_size": 45}, marks=pytest.mark.slow),
    ],
    ids=["random", "sequential", "synced", "stream"],
)
def test_it_resumes_bit_for_bit(data, stop, changes):
    settings = SHUFFLED | {"optim": "adamw_torch", "learning_rate": 0.01} | changes
    (whole := build(data(), **settings)).train()
    build(data(), callbacks=[StopAt(stop)], save_strategy="steps", save_steps=stop, **settings).train()
    (resumed := build(data(), overwrite_output_dir=False, **settings)).train(resume_from_checkpoint=True)
    assert torch.equal(flat_weights(resumed.model), flat_weights(whole.model))
    assert (history(resumed), history(resumed, "kl")) == (history(whole), history(whole, "kl"))


@pytest.mark.slow
def test_it_resumes_bit_for_bit_when_all_of_the_references_scores_are_gone(model_folder):
    (whole := build(PAIRS, model_folder, output_dir="whole", **SHUFFLED)).train()
    saving = {"save_strategy": "steps", "save_steps": 2, "ref_cache_dir": "scores"}
    build(PAIRS, model_folder, callbacks=[StopAt(2)], **saving, **SHUFFLED).train()
    for folder in ("scores", "out/reference"):
        shutil.rmtree(folder)
    resumed = build(PAIRS, model_folder, overwrite_output_dir=False, **saving, **SHUFFLED)
    resumed.train(resume_from_checkpoint=True)
    assert torch.equal(flat_weights(resumed.model), flat_weights(whole.model))


def test_a_changed_label_is_noticed_on_resuming():
    build(ROWS, max_steps=1, save_strategy="steps", save_steps=1).train()
    with pytest.raises(InputError, match=r"The data has changed .* 'label'"):
        build([ROWS[0] | {"label": True}, *ROWS[1:]], overwrite_output_dir=False).train(resume_from_checkpoint=True)


@pytest.mark.parametrize("has_adapter", [pytest.param(False, marks=pytest.mark.slow), True])
def test_what_is_saved_is_what_was_trained(model_folder, has_adapter):
    adapter = peft.LoraConfig(r=4, target_modules="all-linear", task_type="CAUSAL_LM") if has_adapter else None
    run, _ = trained(ROWS, model_folder, peft_config=adapter, global_batch_size=4)
    assert (run.ref_model is None) == has_adapter
    run.save_model("saved")
    if has_adapter:
        assert not main(["merge", "--model", "saved", "--output_dir", "merged"])
    loaded = AutoModelForCausalLM.from_pretrained("merged" if has_adapter else "saved")
    figures, plain = run.evaluate(ROWS), plain_step(loaded, tiny_model(), ROWS)[1]
    assert plain["rewards/margins"] > 0.01
    assert {name: figures[f"eval_{name}"] for name in plain} == pytest.approx(plain, rel=1e-4, abs=1e-5)


def test_a_script_may_read_and_replace_the_reference_and_the_settings():
    run = build(None)
    assert torch.equal(flat_weights(run.ref_model), flat_weights(tiny_model()))
    run.ref_model, run.beta, run.undesirable_weight = worse_reference(), 0.3, 2
    plain = plain_step(tiny_model(), worse_reference(), ROWS, beta=0.3, weights=(1, 2))[1]
    assert run.evaluate(ROWS)["eval_loss"] == pytest.approx(plain["loss"], rel=1e-5)
    run.ref_model.load_state_dict(tiny_model().state_dict())
    assert run.evaluate(ROWS)["eval_rewards/chosen"] == pytest.approx(0, abs=1e-5)


def test_compute_metrics_and_predict_get_each_rows_logits_and_tokens():
    def shape(prediction):
        return {"rows": len(prediction.predictions)}

    run = build(None, ref_model=worse_reference(), compute_metrics=shape, per_device_eval_batch_size=3)
    logits, labels, figures = run.predict(ROWS)
    loss = plain_step(tiny_model(), worse_reference(), ROWS)[1]["loss"]
    assert (figures["test_rows"], figures["test_loss"]) == (7, pytest.approx(loss, rel=1e-5))
    assert run.evaluate(ROWS)["eval_rows"] == 7
    for row, its_logits, its_labels in zip(ROWS, logits, labels, strict=True):
        ids = row["prompt_ids"] + row["completion_ids"]
        assert its_labels[: len(ids)].tolist() == ids
        assert np.allclose(its_logits[: len(ids)], tiny_model()(torch.tensor([ids])).logits[0].detach(), atol=1e-5)


def test_it_takes_trls_arguments_and_settings():
    assert list(inspect.signature(KTOTrainer).parameters) == list(inspect.signature(trl.KTOTrainer).parameters)
    theirs = {
        it.name: it.default
        for it in dataclasses.fields(trl.KTOConfig)
        if it.name in vars(trl.KTOConfig)["__annotations__"]
    }
    theirs.pop("_VALID_DICT_FIELDS", None)
    other = {name for name, default in theirs.items() if getattr(KTOConfig("out"), name) != default}
    assert other == {"train_sampling_strategy", "precompute_ref_log_probs", "pad_to_multiple_of"}
    KTOConfig("out", **theirs)


@pytest.mark.parametrize(
    "name",
    [
        *("compute_loss", "_compute_loss", "compute_ref_log_probs", "_compute_kl_logps", "_precompute_ref_logps"),
        *("_prepare_dataset", "training_step", "prediction_step"),
    ],
)
def test_an_override_that_needs_batches_is_refused_by_name_before_any_step(name):
    assert hasattr(trl.KTOTrainer, name)
    kind = type("Own", (KTOTrainer,), {name: lambda *_, **__: pytest.fail("It was called.")})
    with pytest.raises(InputError, match=name):
        build(ROWS, kind=kind, eval_dataset=ROWS, eval_strategy="epoch", callbacks=[NoStep(0)]).train()


def test_a_loader_says_why_it_has_no_batches():
    with pytest.raises(InputError, match="KTO makes no padded batches"):
        next(iter(build(ROWS).get_train_dataloader()))


class NoStep(StopAt):
    def on_step_begin(self, *_, **__):
        pytest.fail("A step began.")


@pytest.mark.parametrize(
    ("options", "problem"),
    [
        ({"data_collator": list}, "data_collator"),
        ({"include_for_metrics": ["loss"]}, "include_for_metrics"),
        ({"loss_type": "sigmoid"}, "loss_type"),
        ({"loss_type": lambda chosen, rejected, args: 0}, r"function of \(answers, args\)"),
        ({"desirable_weight": 0, "undesirable_weight": 0}, "both 0"),
        ({"sync_ref_model": True, "precompute_ref_log_probs": True}, "cannot be used with sync_ref_model"),
        ({"eval_dataset": ROWS, "metric_for_best_model": "rewards/accuracies"}, "gives no 'rewards/accuracies'"),
        ({"eval_dataset": ROWS[1:3], "metric_for_best_model": "rewards/margins"}, "gives no 'rewards/margins'"),
    ],
)
def test_what_cannot_be_honoured_is_refused(options, problem):
    with pytest.raises(InputError, match=problem):
        build(ROWS, **options)


@pytest.mark.slow
@pytest.mark.parametrize("fsdp", [False, True], ids=["ddp", "fsdp"])
@pytest.mark.parametrize("is_stream", [False, True], ids=["list", "stream"])
def test_two_processes_resume_a_run_of_one_against_the_models_own_first_weights(fsdp, is_stream):
    def run(stop=0, resumes=False, **options):
        data = datasets.Dataset.from_list(PAIRS).to_iterable_dataset() if is_stream else PAIRS
        built = build(data, callbacks=[StopAt(stop)], max_steps=5, **SHUFFLED, **options)
        built.train(resume_from_checkpoint=resumes)
        return history(built), history(built, "rewards/margins")

    losses, margins = run()
    run(2, save_strategy="steps", save_steps=2)
    for found in values(2, lambda _: run(resumes=True, fsdp=fsdp, overwrite_output_dir=False)):
        assert found == (pytest.approx(losses, rel=1e-5), pytest.approx(margins, abs=1e-5))
