"""A reward model's step is the plain one, however it is computed, and TRL's."""

from functools import cache

import pytest
import torch
import transformers

import truestep
from support.oracle import flat_gradient, flat_weights, gap
from support.processes import values
from support.rewards import classifier, one_step, plain_rewards, plain_step, rankings, texts_of
from support.rewards import reward_trainer as trainer
from support.runs import NO_CHECKPOINTING, PLAIN, GradientWatcher, StopAt, history
from support.text import rows, tokenizer

RANKINGS, PAIRS = rankings(7), [it | {"margin": number / 4} for number, it in enumerate(rows("pair", 7))]
CENTERED = {"center_rewards_coefficient": 0.1}
slow = pytest.mark.slow


@cache
def expected(family="llama", are_pairs=False):
    model = classifier(family)
    model.config.get_text_config().pad_token_id = 1
    return plain_step(model, PAIRS if are_pairs else RANKINGS, 0.1)


def assert_alike(row, gradient, plain):
    assert gap(gradient, plain[1]) < 1e-5
    assert_figures(row, plain[0])


def assert_figures(row, plain, prefix=""):
    found = {name: row[prefix + name] for name in plain}
    assert found == pytest.approx({name: float(it) for name, it in plain.items()}, rel=1e-5, abs=2e-6)


@pytest.mark.parametrize("layout", ["tree", "packed", "padded"])
@pytest.mark.parametrize(("budget", "are_pairs"), [(150, False), pytest.param(1, True, marks=slow)])
def test_the_step_and_its_metrics_are_the_plain_ones_under_any_split(layout, budget, are_pairs):
    data = PAIRS if are_pairs else RANKINGS
    row, gradient, forwards = one_step(data, layout=layout, max_tokens_per_micro_batch=budget, **CENTERED)
    assert forwards.layouts == {layout}
    assert_alike(row, gradient, expected(are_pairs=are_pairs))


def test_each_prefix_is_computed_once():
    texts = [ids for row in RANKINGS for ids in texts_of(row, tokenizer())]
    prefixes = {tuple(ids[: end + 1]) for ids in texts for end in range(len(ids))}
    row, gradient, forwards = one_step(RANKINGS, max_tokens_per_micro_batch=10_000, **CENTERED)
    assert forwards.sizes == [len(prefixes)]
    assert_alike(row, gradient, expected())


@pytest.mark.parametrize(
    ("family", "layouts"),
    [
        *[(it, {"tree"}) for it in ("gpt2", "mixtral")],
        ("bert", {"padded"}),
        *[pytest.param(it, {"tree"}, marks=slow) for it in ("gemma3", "mistral", "qwen3_5_text")],
        *[pytest.param(it, {"padded"}, marks=slow) for it in ("bloom", "roberta", "deberta-v2", "modernbert")],
    ],
)
def test_other_families_take_the_plain_step(family, layouts):
    row, gradient, forwards = one_step(RANKINGS, classifier(family), max_tokens_per_micro_batch=250, **CENTERED)
    assert forwards.layouts == layouts
    assert 1 < len(forwards.calls) < sum(len(it["answers"]) for it in RANKINGS) / 2
    assert_alike(row, gradient, expected(family))


def test_an_encoder_refuses_the_tree_by_name():
    with pytest.raises(truestep.InputError, match=r"layout='tree' does not suit BertFor.*pools a whole row"):
        trainer(PAIRS, classifier("bert"), layout="tree")


def test_a_hook_on_the_rewards_is_obeyed_on_rows_that_are_padded_with_the_models_token():
    class Squashed(type(classifier())):
        def forward(self, *given, **named):
            output = super().forward(*given, **named)
            output.logits = output.logits.tanh()
            return output

    (model := classifier()).__class__ = Squashed
    row, gradient, forwards = one_step(PAIRS, model)
    assert (forwards.layouts, len(forwards.calls)) == ({"padded"}, 1)
    assert_alike(row, gradient, plain_step(model, PAIRS))


def test_a_head_of_zeros_does_not_hide_that_padding_changes_a_reward():
    class LastToken(transformers.LlamaPreTrainedModel):
        def __init__(self, like):
            super().__init__(like.config)
            self.model, self.value = like.model, like.score

        def forward(self, input_ids, **inputs):
            states = self.model(input_ids, **inputs).last_hidden_state
            return transformers.modeling_outputs.SequenceClassifierOutput(logits=self.value(states[:, -1]))

    torch.nn.init.zeros_((model := LastToken(classifier())).value.weight)
    assert gap(one_step(PAIRS, model)[1], plain_step(model, PAIRS)[1]) < 1e-5


def test_rows_are_weighted():
    data = [it | {"w": number} for number, it in enumerate(RANKINGS)]
    assert_alike(*one_step(data, weight_column="w")[:2], plain_step(classifier(), data))


def test_activation_checkpointing_changes_nothing_and_bf16_little():
    assert_alike(*one_step(RANKINGS, gradient_checkpointing=True, **CENTERED)[:2], expected())
    assert 1e-5 < gap(one_step(RANKINGS, bf16=True, **CENTERED)[1], expected()[1]) < 5e-2


@pytest.mark.parametrize("family", ["llama", pytest.param("bert", marks=slow)])
def test_verify_finds_every_way_the_same(family):
    table = trainer(RANKINGS, classifier(family), **CENTERED).verify()
    assert [row["same"] for row in table] == [True] * 4
    assert table[0]["loss"] == pytest.approx(expected(family)[0]["loss"], rel=1e-5)


@pytest.mark.parametrize("size", [1, 3])
def test_evaluation_gives_the_plain_figures_at_any_batch_size(size):
    found = trainer(None, eval_dataset=RANKINGS, per_device_eval_batch_size=size, **CENTERED).evaluate()
    assert_figures(found, expected()[0], "eval_")


def test_the_extremes_are_those_of_the_whole_logging_window():
    (run := trainer(RANKINGS, global_batch_size=2, learning_rate=0, logging_steps=4)).train()
    assert_figures(run.state.log_history[0], {it: expected()[0][it] for it in ("min_reward", "max_reward")})


def test_predictions_are_each_rows_rewards_in_the_order_of_its_answers():
    def compute_metrics(found):
        return {"best": (found.predictions.argmax(axis=1) == found.label_ids).mean(), "losses": found.losses.mean()}

    run = trainer(None, compute_metrics=compute_metrics, per_device_eval_batch_size=1, include_for_metrics=["loss"])
    found, plain = run.predict(RANKINGS), [plain_rewards(classifier(), it).tolist() for it in RANKINGS]
    for rewards, wanted in zip(found.predictions.tolist(), plain, strict=True):
        assert rewards == pytest.approx(wanted + [-100] * (len(rewards) - len(wanted)), abs=1e-5)
    best = [it["scores"].index(max(it["scores"])) for it in RANKINGS]
    assert found.label_ids.tolist() == best
    hits = [rewards.index(max(rewards)) == place for rewards, place in zip(plain, best, strict=True)]
    assert run.evaluate(RANKINGS)["eval_best"] == pytest.approx(sum(hits) / len(hits))
    assert found.metrics["test_losses"] == pytest.approx(found.metrics["test_loss"])


def test_single_answers_of_any_length_are_predicted():
    pairs = rows("chat pair", 3)
    found = trainer(None, max_length=5).predict([{"messages": it["prompt"] + it["rejected"]} for it in pairs])
    assert found.predictions[:, 0] == pytest.approx(
        [plain_rewards(classifier(), it)[1].item() for it in pairs], abs=1e-5
    )
    assert found.label_ids is None
    assert "test_loss" not in found.metrics


@pytest.mark.parametrize(
    ("family", "fsdp"),
    [("llama", True), *[pytest.param(*it, marks=slow) for it in (("llama", False), ("bert", False), ("bert", True))]],
)
def test_two_processes_take_the_plain_steps_also_where_one_has_no_row(family, fsdp):
    data = [*RANKINGS, RANKINGS[0]]

    def train(_):
        options = {"global_batch_size": 7, "learning_rate": 0, "callbacks": [watcher := GradientWatcher()]}
        run = trainer(data, classifier(family), fsdp=fsdp, **options, **CENTERED)
        run.train()
        return run.state.log_history, watcher.gradients, run.predict(RANKINGS)

    for log, gradients, predicted in values(2, train):
        assert_alike(log[0], gradients[0], expected(family))
        assert_alike(log[1], gradients[1], plain_step(classifier(family), RANKINGS[:1], 0.1))
        assert_figures(predicted.metrics, expected(family)[0], "test_")
        firsts = [plain_rewards(classifier(family), it)[0].item() for it in RANKINGS]
        assert predicted.predictions[:, 0] == pytest.approx(firsts, abs=1e-5)


def test_it_resumes_bit_for_bit_but_not_on_other_ranks():
    settings = {"global_batch_size": 2, "optim": "adamw_torch", "learning_rate": 1e-3, "logging_steps": 2}
    (whole := trainer(RANKINGS, output_dir="whole", **settings)).train()
    trainer(RANKINGS, callbacks=[StopAt(1)], save_strategy="steps", save_steps=1, **settings).train()
    reversed_ranks = [*RANKINGS[:-1], RANKINGS[-1] | {"scores": [-it for it in RANKINGS[-1]["scores"]]}]
    with pytest.raises(truestep.InputError, match=r"data has changed.*ranks"):
        trainer(reversed_ranks, **settings).train(resume_from_checkpoint=True)
    (resumed := trainer(RANKINGS, **settings)).train(resume_from_checkpoint=True)
    assert torch.equal(flat_weights(resumed.model), flat_weights(whole.model))
    for name in ("loss", "min_reward", "max_reward"):
        assert history(resumed, name) == history(whole, name)


def test_a_stream_takes_the_same_step():
    class Stream:
        def __iter__(self):
            return iter(RANKINGS)

    run = trainer(Stream(), callbacks=[watcher := GradientWatcher()], global_batch_size=7, max_steps=1, **CENTERED)
    run.train()
    assert_alike(run.state.log_history[0], watcher.gradients[0], expected())


class WithOwnLoss(truestep.RewardTrainer):
    def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
        outputs = model(input_ids=inputs["input_ids"], attention_mask=inputs["attention_mask"])
        chosen, rejected = outputs.logits.squeeze(-1).chunk(2)
        loss = (1 + inputs["margin"] - chosen + rejected).square().mean()
        return (loss, outputs) if return_outputs else loss


def test_an_override_of_compute_loss_is_trained_on_trls_batches_under_any_split():
    model = classifier()
    leads = [(it["margin"], *plain_rewards(model, it)) for it in PAIRS]
    torch.stack([(1 + margin - chosen + rejected).square() for margin, chosen, rejected in leads]).mean().backward()
    assert gap(one_step(PAIRS, kind=WithOwnLoss, per_device_train_batch_size=3)[1], flat_gradient(model)) < 1e-5
    found = trainer(None, kind=WithOwnLoss, per_device_eval_batch_size=3).predict(PAIRS).predictions
    assert found.flatten() == pytest.approx([it.item() for _, *pair in leads for it in pair], abs=1e-5)
    with pytest.raises(truestep.InputError, match=r"row \d.*holds only pairs"):
        one_step(RANKINGS, kind=WithOwnLoss)
    with pytest.raises(truestep.InputError, match="rows have weights"):
        one_step(PAIRS, kind=WithOwnLoss, weight_column="margin")


@slow
def test_trls_collator_gives_the_same_step_and_metrics():
    from trl.trainer.reward_trainer import DataCollatorForPreference

    found = one_step(PAIRS, data_collator=DataCollatorForPreference(1), per_device_train_batch_size=3, **CENTERED)
    assert_alike(*found[:2], expected(are_pairs=True))


@slow
def test_overrides_of_the_steps_keep_the_metrics():
    class Own(truestep.RewardTrainer):
        def training_step(self, *given, **named):
            return super().training_step(*given, **named)

        def prediction_step(self, *given, **named):
            return super().prediction_step(*given, **named)

    row, gradient, _ = one_step(PAIRS, kind=Own, per_device_train_batch_size=3, **CENTERED)
    plain = expected(are_pairs=True)
    assert_alike(row, gradient, plain)
    found = trainer(None, kind=Own, per_device_eval_batch_size=3, **CENTERED).evaluate(PAIRS)
    assert_figures(found, plain[0], "eval_")


@pytest.mark.parametrize("kind", ["pair", pytest.param("chat pair", marks=slow)])
def test_it_starts_from_trls_head_and_takes_trls_steps(model_folder, kind):
    import datasets
    import trl

    data = datasets.Dataset.from_list([it | {"margin": number / 4} for number, it in enumerate(rows(kind, 12))])
    longest = sorted(max(map(len, texts_of(it, tokenizer()))) for it in data)
    settings = {"per_device_train_batch_size": 4, "max_length": longest[-3], "seed": 3} | CENTERED
    args = trl.RewardConfig("theirs", **PLAIN | NO_CHECKPOINTING | settings, report_to="none")
    theirs = trl.RewardTrainer(model_folder, args, train_dataset=data)
    ours = trainer(data, model_folder, max_tokens_per_micro_batch=40, **settings)
    assert torch.equal(first := flat_weights(ours.model), flat_weights(theirs.model))
    kept = [it for it in ours.train_dataset if it["chosen_ids"]]
    assert len(data) > len(kept) == len(theirs.train_dataset)
    for side in ("chosen_ids", "rejected_ids"):
        assert [it[side] for it in kept] == list(theirs.train_dataset[side])
    theirs.train()
    ours.train()
    assert gap(flat_weights(ours.model) - first, flat_weights(theirs.model) - first) < 1e-5
    for name in ("loss", "accuracy", "margin", "min_reward", "mean_reward", "max_reward", "num_tokens"):
        assert history(ours, name)[:3] == pytest.approx(history(theirs, name)[:3], abs=1e-4)
