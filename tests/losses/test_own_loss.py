"""A function as `loss_type`, and the columns that a loss reads, against the plain computation."""

import copy
import csv
import json
import pickle
from functools import partial
from pathlib import Path

import pytest
import torch
from peft import LoraConfig
from torch.distributions import Categorical
from torch.nn.functional import softplus
from transformers import TrainerCallback

from support.models import tiny_model
from support.oracle import flat_gradient, flat_weights, gap, token_log_probs
from support.processes import values
from support.runs import GradientWatcher, StopAt, first_step, history, trainer
from support.tasks import pad
from support.text import DROPS_EARLIER_REASONING, assistant, rows, token_rows, tokenizer, user
from truestep import DPOConfig, InputError, SFTConfig, losses
from truestep.losses.preference import PAIR_LOSSES

ROWS = [row | {"trust": 0.5 + number % 3, "weight": number % 4} for number, row in enumerate(token_rows("sft", 9))]
PAIRS = [row | {"margin": number / 4, "weight": number % 4} for number, row in enumerate(token_rows("dpo", 7))]
SPLITS = [{}, {"max_tokens_per_micro_batch": 1}, {"max_tokens_per_micro_batch": 45}, {"layout": "padded"}]
on_each_split = pytest.mark.parametrize("split", SPLITS, ids=["whole", "singly", "parts", "padded"])


def focal(tokens, args):
    return -((1 - tokens.log_prob.exp()) ** 2) * tokens.log_prob * tokens.column("trust")


def of_everything(tokens, args):
    drift = (tokens.log_prob - tokens.ref_log_prob).square()
    totals = torch.zeros_like(tokens.log_prob).index_add(0, tokens.example, tokens.log_prob)[tokens.example]
    return -tokens.log_prob * (1 + tokens.id % 3) / tokens.position - 2 * tokens.entropy + drift + totals.square() / 1e3


def plain_focal(model, row):
    log_probs = token_log_probs(model, row["input_ids"], row["labels"].count(-100))
    return -((1 - log_probs.exp()) ** 2) * log_probs * row["trust"]


def plain_of_everything(model, row):
    ids, first = torch.tensor(row["input_ids"]), row["labels"].count(-100)
    log_probs, theirs = (token_log_probs(it, row["input_ids"], first) for it in (model, tiny_model(seed=1)))
    entropies = Categorical(logits=model(ids[None]).logits[0, first - 1 : -1]).entropy()
    own = -log_probs * (1 + ids[first:] % 3) / torch.arange(first, len(ids))
    return own - 2 * entropies + (log_probs - theirs.detach()).square() + log_probs.sum().square() / 1e3


def plain(of_a_row, data=ROWS, model=None, by_example=False):
    model = copy.deepcopy(model or tiny_model())
    each = [of_a_row(model, row) for row in data]
    loss = torch.stack([it.mean() for it in each]).mean() if by_example else torch.cat(each).mean()
    loss.backward()
    return loss.item(), flat_gradient(model)


def streamed(data):
    return type("Stream", (), {"__iter__": lambda _: iter(data)})()


def assert_step(found, expected):
    assert found[0] == pytest.approx(expected[0], rel=1e-5)
    assert gap(found[1], expected[1]) < 1e-5


@on_each_split
@pytest.mark.parametrize("by_example", [False, True], ids=["tokens", "examples"])
def test_a_function_takes_the_plain_step_on_the_tree(split, by_example):
    found = first_step(
        "sft", ROWS, tiny_model(), loss_type=losses.mean_over_examples(focal) if by_example else focal, **split
    )
    assert_step(found, plain(plain_focal, by_example=by_example))
    assert found[2].layouts == {split.get("layout", "tree")}


@on_each_split
@pytest.mark.parametrize("family", ["llama", "gemma2"])
@pytest.mark.slow_unless(lambda split, family: family == "llama" or not split)
def test_every_field_of_the_tokens_is_the_plain_one_and_has_its_gradient(split, family):
    model = tiny_model(family)
    found = first_step("sft", ROWS, model, loss_type=of_everything, ref_model=tiny_model(seed=1), **split)
    assert_step(found, plain(plain_of_everything, model=model))


@pytest.mark.parametrize("adapter", [None, ["lm_head", "q_proj"]], ids=["linear head", "head with an adapter"])
def test_a_loss_of_the_entropy_alone(adapter):
    model = tiny_model()
    if adapter:
        model.add_adapter(LoraConfig(r=2, target_modules=adapter, init_lora_weights=False))

    def entropies(model, row):
        logits = model(torch.tensor([row["input_ids"]])).logits[0, row["labels"].count(-100) - 1 : -1]
        return Categorical(logits=logits).entropy()

    assert_step(first_step("sft", ROWS, model, loss_type=lambda it, _: it.entropy), plain(entropies, model=model))


@pytest.mark.parametrize("fsdp", [False, True], ids=["ddp", "fsdp"])
def test_two_processes_take_the_plain_step_also_where_one_has_no_row(fsdp):
    def run(_):
        options = {"loss_type": losses.mean_over_examples(of_everything), "ref_model": tiny_model(seed=1)}
        options |= {"weight_column": "trust", "global_batch_size": 8, "fsdp": fsdp, "learning_rate": 0}
        (finished := trainer("sft", ROWS, callbacks=[watcher := GradientWatcher()], **options)).train()
        return list(zip(history(finished), watcher.gradients, strict=True))

    for steps in values(2, run):
        for found, data in zip(steps, (ROWS[:8], ROWS[8:]), strict=True):
            assert_step(
                found, plain(lambda model, row: plain_of_everything(model, row) * row["trust"], data, None, True)
            )


def test_rows_keep_their_columns_and_count_as_examples_in_packed_blocks():
    found = first_step(
        "sft", ROWS, tiny_model(), loss_type=losses.mean_over_examples(focal), packing=True, max_length=70
    )
    assert_step(found, plain(plain_focal, by_example=True))


def test_a_dialogue_of_several_sequences_is_one_example():
    seen = []

    def watch(tokens, args):
        seen.append((tokens.example.unique().tolist(), int((tokens.position.diff() < 0).sum())))
        return -tokens.log_prob

    turns = [user("why"), assistant("<think>no</think>yes " * 9), user("why"), assistant("the fox")]
    options = {"processing_class": tokenizer(DROPS_EARLIER_REASONING), "max_tokens_per_micro_batch": 1}
    trainer("sft", [{"messages": turns}], loss_type=watch, **options).train()
    assert seen[-1] == ([0], 1)


@pytest.mark.parametrize("name", ["nll", "dft"])
def test_a_built_in_loss_is_the_same_by_name_and_as_a_function(name):
    by_name, as_function = (first_step("sft", ROWS, tiny_model(), loss_type=it) for it in (name, getattr(losses, name)))
    assert_step(as_function, by_name)


@pytest.mark.parametrize("name", sorted(PAIR_LOSSES.keys() - {"exo_pair", "orpo", "cpo", "simpo"}))
@pytest.mark.slow_unless(lambda name: name in ("sigmoid", "ipo", "robust"))
def test_a_built_in_preference_loss_is_the_same_by_name_and_as_a_function(name):
    options = {"ref_model": tiny_model(seed=1), "overwrite_output_dir": True}
    by_name, as_function = (
        first_step("dpo", PAIRS, tiny_model(), loss_type=it, **options) for it in (name, getattr(losses, name))
    )
    assert_step(as_function, by_name)


@on_each_split
def test_weights_multiply_the_rows_of_sft(split, said):
    def weighted(model, row):
        return -token_log_probs(model, row["input_ids"], row["labels"].count(-100)) * row["weight"]

    assert_step(first_step("sft", ROWS, tiny_model(), weight_column="weight", **split), plain(weighted))
    assert "does not weight" not in said()


def test_weights_are_found_under_a_header_of_another_case(said):
    shouted = [{name.replace("weight", " WEIGHT"): value for name, value in row.items()} for row in ROWS]
    assert_step(*(first_step("sft", data, tiny_model(), weight_column="weight") for data in (shouted, ROWS)))
    assert "does not weight" not in said()


def with_margin(chosen, rejected, args):
    return softplus(chosen.column("margin") - args.beta * (chosen.score - rejected.score))


@on_each_split
def test_dpo_reads_columns_and_weights_every_term(split):
    model, reference = tiny_model(), tiny_model(seed=1)

    def log_probs(of, pair, side):
        return token_log_probs(of, pair["prompt_ids"] + pair[side], len(pair["prompt_ids"]))

    def ratio(pair, side):
        return (log_probs(model, pair, side) - log_probs(reference, pair, side).detach()).sum()

    options = {"loss_type": [with_margin, "sft"], "loss_weights": [1, 0.3], "weight_column": "weight"}
    found = first_step("dpo", PAIRS, model, ref_model=copy.deepcopy(reference), **options, **split)
    margins = [
        it["weight"] * softplus(it["margin"] - 0.1 * (ratio(it, "chosen_ids") - ratio(it, "rejected_ids")))
        for it in PAIRS
    ]
    nll = torch.cat([-it["weight"] * log_probs(model, it, "chosen_ids") for it in PAIRS])
    (loss := torch.stack(margins).mean() + 0.3 * nll.mean()).backward()
    assert_step(found, (loss.item(), flat_gradient(model)))


def test_evaluation_and_prediction_report_the_loss_that_is_trained():
    expected = pytest.approx(plain(plain_focal)[0], rel=1e-5)
    assert trainer("sft", None, loss_type=focal).evaluate(ROWS)["eval_loss"] == expected
    run = trainer("sft", None, loss_type=focal, compute_metrics=lambda it: {"rows": len(it.predictions)})
    metrics = run.evaluate(ROWS)
    assert (metrics["eval_loss"], metrics["eval_rows"]) == (expected, 9)
    assert run.predict(ROWS).metrics["test_loss"] == expected
    assert "test_loss" not in run.predict(token_rows("sft", 3)).metrics


def test_verify_covers_a_function_and_its_reference():
    run = trainer("sft", ROWS, loss_type=of_everything, ref_model=tiny_model(seed=1))
    assert [row["same"] for row in run.verify()] == [True] * 4


def test_a_csv_a_stream_and_the_cache_give_the_numbers_of_a_list(said):
    data = [row | {"trust": number / 3} for number, row in enumerate(rows("text", 6))]
    with Path("rows.csv").open("w", newline="") as file:
        writer = csv.DictWriter(file, ["text", "trust"])
        writer.writeheader()
        writer.writerows(data)

    def step(source):
        (run := trainer("sft", source, loss_type=focal, max_steps=1, global_batch_size=6)).train()
        return history(run)

    assert step("rows.csv") == step("rows.csv") == step(streamed(data)) == step(data)
    assert "come from the cache" in said()
    assert step([row | {"trust": 2 * row["trust"]} for row in data]) == pytest.approx([2 * step(data)[0]])


@pytest.mark.parametrize("setting", [{"loss_type": focal}, {"weight_column": "trust"}], ids=["read", "weights"])
def test_a_run_resumes_unless_a_column_that_it_reads_has_changed(setting):
    options = {"global_batch_size": 3, **setting}
    (whole := trainer("sft", ROWS, **options)).train()
    trainer(
        "sft", ROWS, callbacks=[StopAt(1)], save_strategy="steps", save_steps=1, overwrite_output_dir=True, **options
    ).train()
    with pytest.raises(InputError, match=r"The data has changed .* 'trust'"):
        trainer("sft", [*ROWS[:-1], ROWS[-1] | {"trust": 7}], **options).train(resume_from_checkpoint=True)
    (resumed := trainer("sft", [row | {"weight": 0} for row in ROWS], **options)).train(resume_from_checkpoint=True)
    assert torch.equal(flat_weights(resumed.model), flat_weights(whole.model))


def test_a_stream_does_not_resume_with_other_weights_in_its_first_rows():
    options = {"global_batch_size": 3, "max_steps": 3, "weight_column": "trust"}
    trainer("sft", streamed(ROWS), callbacks=[StopAt(1)], save_strategy="steps", save_steps=1, **options).train()
    with pytest.raises(InputError, match=r"The data has changed .* 'trust'"):
        trainer("sft", streamed(changed(5, trust=9)), **options).train(resume_from_checkpoint=True)
    assert trainer("sft", streamed(ROWS), **options).train(resume_from_checkpoint=True).global_step == 3


def test_ranks_whose_streams_have_other_weights_are_refused():
    def run(rank):
        with pytest.raises(InputError) as refusal:
            trainer("sft", streamed(changed(5, trust=rank)), max_steps=1, weight_column="trust").train()
        return str(refusal.value)

    assert all("different data: the checksum of 'trust'" in it for it in values(2, run))


def test_a_boolean_is_the_same_number_as_a_spreadsheet_spells_it():
    spelt, as_numbers = (
        first_step(
            "sft",
            [row | {"trust": flags[number % 2]} for number, row in enumerate(ROWS)],
            tiny_model(),
            loss_type=focal,
        )
        for flags in (("TRUE", "False"), (1, 0))
    )
    assert_step(spelt, as_numbers)


def test_the_columns_are_those_of_the_loss_that_is_assigned_now():
    (run := trainer("sft", ROWS, loss_type=losses.nll, max_steps=1)).train()
    run.args.loss_type = focal
    assert "test_loss" not in run.predict(token_rows("sft", 3)).metrics


def test_a_mean_over_examples_is_pickled_and_named_with_the_settings():
    args = pickle.loads(pickle.dumps(SFTConfig("out", loss_type=losses.mean_over_examples(losses.nll))))
    assert json.loads(args.to_json_string())["loss_type"] == "mean_over_examples(nll)"
    with pytest.raises(InputError, match="nll must be a function"):
        losses.mean_over_examples("nll")


def test_a_misspelt_field_of_the_tokens_is_raised_before_the_reference_runs(said):
    with pytest.raises(AttributeError, match="logprob"):
        trainer("sft", ROWS, loss_type=lambda it, _: it.logprob, ref_model=tiny_model(seed=1)).train()
    assert "to score" not in said()


def test_a_function_that_fails_only_before_training_begins_is_named_and_runs(said):
    def scheduled(tokens, args):
        return -tokens.log_prob * begun[0]

    begun, starter = [], {"on_train_begin": lambda *_, **__: begun.append(True)}
    run = trainer(
        "sft", ROWS, loss_type=scheduled, max_steps=1, callbacks=[type("Starter", (TrainerCallback,), starter)()]
    )
    assert run.train().global_step == 1
    assert "could not be checked before step 1" in said()


@pytest.mark.parametrize(
    ("loss", "message"),
    [
        (lambda chosen, *_: chosen.score.detach(), "has no gradient"),
        (losses.nll, r"nll must be a function of \(chosen, rejected, args\)"),
        (losses.mean_over_examples(losses.nll), "the whole loss_type of an SFTConfig"),
    ],
)
def test_a_mistake_in_a_preference_loss_is_a_clear_error(loss, message):
    with pytest.raises(InputError, match=message):
        trainer("dpo", PAIRS, loss_type=loss).train()


def test_unread_weights_get_a_warning_under_formatting_func_and_in_evaluation(said):
    trainer("sft", [{"question": "why", "weight": 2}], formatting_func=lambda row: row["question"])
    trainer("sft", None, loss_type=focal).evaluate(ROWS)
    assert said().count("'weight' does not weight the rows") == 2


@pytest.mark.parametrize(
    ("objective", "options", "warns"),
    [
        ("sft", {}, True),
        ("dpo", {}, True),
        ("sft", {"loss_type": focal}, True),
        ("dpo", {"loss_type": with_margin}, True),
        ("sft", {"loss_type": lambda it, _: -it.log_prob * it.column("weight")}, False),
        ("dpo", {"weight_column": "weight"}, False),
    ],
)
def test_a_weight_column_that_nothing_reads_gets_a_warning(objective, options, warns, said):
    trainer(objective, ROWS if objective == "sft" else PAIRS, max_steps=1, **options).train()
    assert said().count("'weight' does not weight the rows. If it should, set weight_column='weight'.") == warns
    assert ("'trust'" in said()) == (objective == "sft" and options.get("loss_type") is not focal)


def test_a_function_that_mixes_examples_is_named_at_the_start(said):
    trainer("sft", ROWS, loss_type=losses.mean_over_examples(focal), max_steps=1).train()
    assert "depends on how it is split" not in said()
    trainer("sft", ROWS, loss_type=lambda it, _: -it.log_prob / it.entropy.mean(), max_steps=1).train()
    assert "depends on how it is split" in said()


def changed(place, **fields):
    return [row | fields if number == place else row for number, row in enumerate(ROWS)]


@pytest.mark.parametrize(
    ("data", "options", "message"),
    [
        (
            ROWS,
            {"loss_type": lambda it, _: it.log_prob.mean()},
            r"one loss a token, of shape \(\d+,\) here, not one of shape \(\)",
        ),
        (ROWS, {"loss_type": lambda it, _: it.log_prob[:, None]}, r"not one of shape \(\d+, 1\)"),
        (ROWS, {"loss_type": lambda it, _: 1.0}, "not a float"),
        (ROWS, {"loss_type": lambda it, _: it.log_prob.detach()}, "has no gradient"),
        (ROWS, {"loss_type": of_everything}, "given no ref_model"),
        (
            ROWS,
            {"loss_type": lambda it, _: it.log_prob * it.column("thrust")},
            "column 'thrust', .* Did you mean 'trust'",
        ),
        (changed(7, trust="high"), {"loss_type": focal}, "row 8.*field 'trust' must be a number, not 'high'"),
        (changed(0, trust=None), {"loss_type": focal}, "row 1.*field 'trust' must be a number, not None"),
        (changed(8, trust=float("nan")), {"loss_type": focal}, "row 9.*must be a number, not nan"),
        ([*ROWS, *token_rows("sft", 1)], {"loss_type": focal}, "row 10.*field 'trust' is missing"),
        (
            ROWS,
            {"loss_type": focal, "eval_dataset": token_rows("sft", 2, seed=1)},
            "'trust', which the first row of eval_dataset lacks",
        ),
        (ROWS, {"loss_type": focal, "packing": True, "packing_strategy": "wrapped"}, "'wrapped' joins the rows"),
        (changed(4, weight="x"), {"weight_column": "weight"}, "row 5.*field 'weight' must be a number"),
        (changed(4, weight=-1), {"weight_column": "weight"}, "row 5.*at least 0, not -1"),
        (ROWS, {"weight_column": "thrust"}, "the weight_column 'thrust' is missing. Did you mean 'trust'"),
        (changed(4, weight=1e39), {"weight_column": "weight"}, "row 5.*field 'weight' must be a number"),
        (ROWS, {"loss_type": lambda it, _: it.log_prob.log()}, "gives NaN or infinity"),
        (ROWS, {"loss_type": lambda it: -it.log_prob}, r"<lambda> must be a function of \(tokens, args\)"),
        (ROWS, {"loss_type": losses.sigmoid}, "sigmoid must be a function of"),
        (ROWS, {"loss_type": partial(losses.mean_over_examples(focal))}, "must be the whole loss_type"),
        (
            ROWS,
            {"loss_type": lambda it, args: losses.mean_over_examples(focal)(it, args) - it.entropy},
            r"mean_over_examples\(focal\) must be the whole loss_type",
        ),
        (ROWS, {"loss_type": focal, "data_collator": pad}, "loss_type cannot be used with data_collator"),
        (
            ROWS,
            {"weight_column": "weight", "label_smoothing_factor": 0.1},
            "weight_column cannot be used with label_smoothing",
        ),
        (ROWS, {"ref_model": "anything"}, "ref_model has no effect"),
        (ROWS, {"loss_type": focal, "loss_averages_over": "examples"}, "mean_over_examples"),
    ],
)
def test_a_mistake_is_a_clear_error_before_step_1(data, options, message):
    with pytest.raises(InputError, match=message):
        trainer("sft", data, global_batch_size=1, **options).train()
    assert not Path("out/metrics.jsonl").exists()


def test_a_missing_column_of_dpo_is_an_error_before_the_reference_runs(said):
    with pytest.raises(InputError, match="column 'margin', which the first row of train_dataset lacks"):
        trainer("dpo", token_rows("dpo", 3), loss_type=with_margin).train()
    assert "pairs to score" not in said()


def test_a_late_row_of_a_stream_without_its_number_is_named():
    stream = streamed([*[ROWS[0]] * 399, ROWS[0] | {"trust": ""}, *ROWS])
    with pytest.raises(InputError, match=r"row 400\b.*the loss reads the column 'trust'"):
        trainer("sft", stream, loss_type=focal, max_steps=1, global_batch_size=409).train()


def test_a_function_is_named_in_the_record_of_the_run():
    trainer("sft", ROWS, loss_type=focal, max_steps=1).train()
    assert "focal" in json.loads(Path("out/run.json").read_bytes())["settings"]["loss_type"]


@pytest.mark.parametrize(
    ("kind", "settings"),
    [(SFTConfig, {"packing": True, "packing_strategy": "wrapped"}), (DPOConfig, {"loss_type": "aot"})],
)
def test_weights_are_refused_where_rows_are_mixed(kind, settings):
    with pytest.raises(InputError, match="weight_column cannot be used with"):
        kind("out", weight_column="weight", **settings)
