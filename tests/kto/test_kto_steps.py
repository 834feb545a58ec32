"""KTO's step is the paper's, however it is split, and TRL's where TRL has it in one micro-batch."""

from functools import cache

import datasets
import peft
import pytest
import torch
import trl

from support.kto import build, labelled_rows, plain_run, plain_step, trained, worse_reference
from support.models import tiny_model
from support.oracle import flat_weights, gap
from support.processes import values
from support.runs import NO_CHECKPOINTING, PLAIN, ForwardWatcher, history
from support.text import rows
from truestep import KTOConfig, KTOTrainer

ROWS = labelled_rows(11)
SETTINGS = {"global_batch_size": 5, "beta": 0.2, "desirable_weight": 0.7, "undesirable_weight": 1.3}
ORACLE = {"beta": 0.2, "weights": (0.7, 1.3)}


def steps_of(data, size=5):
    """The rows of each step under `sequential`, which shuffles as `datasets` does. Of `ROWS`, the last has one."""
    order = datasets.Dataset.from_dict({"place": range(len(data))}).shuffle(seed=42)["place"]
    return [[data[place] for place in order[start : start + size]] for start in range(0, len(data), size)]


@cache
def expected(family="llama"):
    gradients, log = plain_run(tiny_model(family), worse_reference(family), steps_of(ROWS), **ORACLE)
    assert [row["kl"] > 1 for row in log] == [True, True, False]
    return gradients, log


def outcome(family="llama", **options):
    run, gradients = trained(ROWS, tiny_model(family), ref_model=worse_reference(family), **SETTINGS | options)
    return gradients, run.state.log_history[:-1]


def assert_alike(found, wanted):
    assert max(gap(*pair) for pair in zip(found[0], wanted[0], strict=True)) < 1e-5
    for row, plain in zip(found[1], wanted[1], strict=True):
        assert {name: row[name] for name in plain} == pytest.approx(plain, rel=1e-5, abs=1e-5)
        assert {name for name in row if "rewards" in name} == {name for name in plain if "rewards" in name}


@pytest.mark.parametrize(
    "options",
    [
        {"layout": "tree"},
        {"layout": "tree", "per_device_train_batch_size": 1, "max_tokens_per_micro_batch": 1},
        {"layout": "packed", "max_tokens_per_micro_batch": 45, "precompute_ref_log_probs": False},
        {"layout": "padded", "max_tokens_per_micro_batch": 60, "precompute_ref_batch_size": 3},
        {"activation_checkpointing": True, "precompute_ref_log_probs": True},
    ],
    ids=str,
)
def test_it_takes_the_papers_steps_however_they_are_split(options):
    assert_alike(outcome(**options), expected())


def test_a_mixture_of_experts_gets_its_router_loss_on_the_true_rows_alone():
    assert_alike(outcome("mixtral", max_tokens_per_micro_batch=45), expected("mixtral"))


@pytest.mark.parametrize("fsdp", [False, pytest.param(True, marks=pytest.mark.slow)], ids=["ddp", "fsdp"])
def test_two_processes_take_them_too_and_evaluate_alike(fsdp):
    """In the last step, one rank has no row."""

    def on_a_rank(_):
        run = build(None, ref_model=worse_reference(), fsdp=fsdp, per_device_eval_batch_size=2, **SETTINGS)
        return run.evaluate(ROWS[:7]), outcome(fsdp=fsdp, max_tokens_per_micro_batch=30)

    plain = plain_step(tiny_model(), worse_reference(), ROWS[:7], **ORACLE)[1]
    for figures, found in values(2, on_a_rank):
        assert_alike(found, expected())
        assert {name: figures[f"eval_{name}"] for name in plain} == pytest.approx(plain, rel=1e-5)


def test_apo_zero_unpaired_has_no_estimate_and_rows_are_weighted():
    data = [row | {"w": 1 + number % 3} for number, row in enumerate(ROWS)]
    options = SETTINGS | {"loss_type": "apo_zero_unpaired", "weight_column": "w"}
    run, gradients = trained(data, ref_model=worse_reference(), **options)
    plain = plain_run(tiny_model(), worse_reference(), steps_of(data), mismatches=[], **ORACLE)
    assert_alike((gradients, run.state.log_history[:-1]), plain)


def test_a_negative_estimate_is_raised_to_0():
    run, gradients = trained(ROWS, worse_reference(), ref_model=tiny_model(), max_steps=1, **SETTINGS)
    assert history(run, "kl") == [0]
    assert gap(gradients[0], plain_run(worse_reference(), tiny_model(), steps_of(ROWS)[:1], **ORACLE)[0][0]) < 1e-5


def test_a_function_may_be_the_loss():
    def own(answers, args):
        lead = args.beta * (answers.log_ratio - answers.kl)
        return answers.column("w") * (1 - torch.where(answers.label, lead, -lead).sigmoid())

    data = [row | {"w": 1 + number % 3} for number, row in enumerate(ROWS)]
    run, gradients = trained(data, ref_model=worse_reference(), loss_type=own, **SETTINGS)
    plain = plain_run(tiny_model(), worse_reference(), steps_of(data), **ORACLE)
    assert_alike((gradients, run.state.log_history[:-1]), plain)


def test_a_stream_is_taken_in_its_order():
    stream = datasets.Dataset.from_list(ROWS).to_iterable_dataset()
    run, gradients = trained(stream, ref_model=worse_reference(), max_steps=2, **SETTINGS)
    plain = plain_run(tiny_model(), worse_reference(), [ROWS[:5], ROWS[5:10]], **ORACLE)
    assert_alike((gradients, run.state.log_history[:-1]), plain)


@pytest.mark.parametrize(
    ("prompts", "mismatches"),
    [
        ("abcdef", [(0, 5), (1, 0), (2, 1), (3, 2), (4, 3), (5, 4)]),
        ("aabbcc", [(0, 5), (2, 0), (4, 2), (1, 4), (3, 1), (5, 3)]),
        ("aaaabc", [(4, 0), (5, 4), (1, 5)]),
        ("aaaaaa", []),
    ],
)
def test_an_eval_set_is_one_step_in_which_no_prompt_gets_one_of_its_own_answers(prompts, mismatches):
    data = [row | {"prompt_ids": ROWS[ord(it) - 97]["prompt_ids"]} for row, it in zip(ROWS, prompts, strict=False)]
    plain = plain_step(tiny_model(), worse_reference(), data, mismatches=mismatches)[1]
    run = build(None, ref_model=worse_reference(), eval_dataset=data)
    for run.args.per_device_eval_batch_size, run.args.max_tokens_per_micro_batch in ((1, 1), (8, None)):
        figures = run.evaluate()
        assert {name: figures[f"eval_{name}"] for name in plain} == pytest.approx(plain, rel=1e-5)


def test_a_step_of_one_row_is_named(said):
    run, _ = trained(ROWS, ref_model=worse_reference(), global_batch_size=1, max_steps=1)
    assert history(run, "kl") == [0]
    assert "A step has one row" in said()


def test_a_long_prompt_with_a_long_answer_is_cut_to_the_models_positions():
    data = [
        {"prompt_ids": [5] * 30, "completion_ids": [6], "label": True},
        {"prompt_ids": [7], "completion_ids": [8] * 30, "label": False},
    ]
    assert build(None, tiny_model("gpt2", n_positions=32)).evaluate(data)["eval_loss"] == pytest.approx(0.5)


def test_it_verifies():
    outcomes = build(ROWS, ref_model=worse_reference(), **SETTINGS).verify()
    assert [it["same"] for it in outcomes] == [True] * 4


def test_the_estimate_is_taken_in_halves_where_memory_runs_out():
    def refuse_large(_, __, inputs):
        if not torch.is_grad_enabled() and run.is_in_train and inputs["input_ids"].numel() > 40:
            refused.append(inputs)
            raise torch.OutOfMemoryError

    run, refused = build(ROWS, ref_model=worse_reference(), max_steps=1, **SETTINGS), []
    run.model.register_forward_pre_hook(refuse_large, with_kwargs=True)
    run.train()
    assert refused
    assert history(run, "kl") == pytest.approx([expected()[1][0]["kl"]], rel=1e-5)


def test_by_default_the_answers_to_a_prompt_share_it():
    data = [{"prompt_ids": [10 + it] * 50, "chosen_ids": [5, 6], "rejected_ids": [7, 8]} for it in range(8)]
    run = build(data, global_batch_size=4, train_sampling_strategy=KTOConfig.train_sampling_strategy)
    forwards = ForwardWatcher(run.model)
    run.train()
    assert forwards.sizes == [2 * (50 + 2)] * 4


@pytest.mark.slow
def test_an_adapter_in_bf16_moves_as_in_fp32():
    def moved(bf16):
        adapter = peft.LoraConfig(r=4, target_modules="all-linear", task_type="CAUSAL_LM")
        run = build(ROWS, peft_config=adapter, bf16=bf16, **SETTINGS)
        first = flat_weights(run.model)
        run.train()
        assert history(run)[0] == pytest.approx(sum(1.3 - 0.6 * it["label"] for it in steps_of(ROWS)[0]) / 10, abs=0.01)
        return flat_weights(run.model) - first

    assert 0 < gap(moved(True), moved(False)) < 0.05


def labelled(kind, count, seed=0):
    return [row | {"label": number % 3 > 0} for number, row in enumerate(rows(kind, count, seed))]


@pytest.mark.parametrize(
    ("data", "changes"),
    [
        (rows("chat pair", 12), {}),
        (labelled("completion", 24), {"max_length": 12, "desirable_weight": 0.6, "beta": 0.3}),
        pytest.param(labelled("chat completion", 24), {"loss_type": "apo_zero_unpaired"}, marks=pytest.mark.slow),
        pytest.param(rows("pair", 1020), {"seed": 7}, marks=pytest.mark.slow),
        pytest.param(
            rows("chat pair", 12), {"sync_ref_model": True, "ref_model_sync_steps": 2}, marks=pytest.mark.slow
        ),
    ],
    ids=["pairs", "cut", "apo", "many pairs", "synced"],
)
def test_every_row_of_the_log_is_trls(model_folder, data, changes):
    settings = PLAIN | NO_CHECKPOINTING | {"max_steps": 6, "report_to": "none", "disable_tqdm": True} | changes
    settings |= {"per_device_train_batch_size": 6, "eval_strategy": "steps", "eval_steps": 6}
    held_out = data[:3] if "chosen" in data[0] else data[:6]
    logs = []
    for kind, config in ((KTOTrainer, KTOConfig), (trl.KTOTrainer, trl.KTOConfig)):
        sets = {"train_dataset": datasets.Dataset.from_list(data), "eval_dataset": datasets.Dataset.from_list(held_out)}
        run = kind(model_folder, worse_reference(), config(kind.__module__, **settings), **sets)
        run.train()
        logs.append(run.state.log_history)
    assert (logs[1][0]["kl"] > 1) == ("loss_type" not in changes)
    for ours, theirs in zip(*logs, strict=True):
        assert theirs.keys() <= ours.keys()
        for name in theirs.keys() - {"total_flos"}:  # in which TRL counts padding
            if not name.endswith(("runtime", "per_second")):
                assert ours[name] == pytest.approx(theirs[name], rel=1e-4, abs=1e-5), (name, ours["step"])
