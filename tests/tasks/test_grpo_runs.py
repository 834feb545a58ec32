"""Whole runs of GRPO: the order of prompts, resuming, evaluation, saving, warnings and refusals."""

import dataclasses
import inspect
import json
import os
import signal
from pathlib import Path

import datasets
import peft
import pytest
import torch
import trl
from transformers import AutoModelForCausalLM, EarlyStoppingCallback, TrainerCallback

import truestep
from support.models import tiny_model
from support.oracle import flat_weights, gap
from support.policy import (
    ROWS,
    Given,
    assert_alike,
    assert_evaluated_as,
    build,
    constant,
    expected,
    flat_if_even,
    held_out,
    named,
    policy,
    prompt_ids,
    timeless,
    trained,
    varied,
    watched,
)
from support.processes import outcomes, values
from support.runs import StopAt, history
from truestep import GRPOConfig, InputError

slow = pytest.mark.slow
ADAM = {"optim": "adamw_torch", "learning_rate": 0.003}
SHUFFLED = {"shuffle_dataset": True, "train_sampling_strategy": "random"}
SAVING = {"save_strategy": "steps", "save_steps": 1}
# Five prompts make one batch of four an epoch, which serves four steps.
REUSING = {"rows": ROWS[:5], "generation_batch_size": 12, "num_iterations": 2, "beta": 0.3} | SHUFFLED


def numbers(seen):
    """The rows of each generation batch."""
    known = [prompt_ids(row["prompt"]) for row in ROWS]
    return [[known.index(it.prompt) for it in batch[::3]] for batch in seen.batches.values()]


def test_an_epoch_takes_each_prompt_once_and_drops_and_names_those_left_over(said):
    seen = trained(rows=ROWS[:7], max_steps=-1, num_train_epochs=2, num_iterations=2, rollout_func=Given(), **SHUFFLED)
    assert list(seen.batches) == [0, 2, 4, 6, 8, 10]
    assert [row["epoch"] for row in seen.log] == pytest.approx([step / 6 for step in range(1, 13)])
    first, second = ([it for batch in numbers(seen)[at : at + 3] for it in batch] for at in (0, 3))
    assert len(set(first)) == len(set(second)) == 6
    assert first != second
    assert "leaves out 1 of 7" in said()


def test_draws_differ_by_seed_step_place_and_number_and_by_nothing_else():
    def completions(**options):
        found = trained(rows=[ROWS[0]] * 4, learning_rate=0.0, model=tiny_model(), **options)
        return [tuple(ids) for batch in found.completions.values() for ids in batch]

    class Drawing(StopAt):
        def on_step_begin(self, *_, **__):
            torch.rand(3)

    first = completions()
    assert len({*first, *completions(seed=1)}) == 24
    assert completions(callbacks=[Drawing(0)], beta=0.1) == first


def stream():
    return datasets.Dataset.from_list(ROWS[:9]).to_iterable_dataset()


def test_a_stream_is_taken_in_its_order():
    seen = trained(rows=stream(), generation_batch_size=12, num_iterations=2, max_steps=10, rollout_func=Given())
    assert list(seen.batches) == [0, 4, 8]
    assert numbers(seen) == [[0, 1, 2, 3], [4, 5, 6, 7], [0, 1, 2, 3]]


RESUMED = {
    "reused": REUSING | {"max_steps": 6},
    "fresh": {"rows": ROWS[:5], "max_steps": 5} | SHUFFLED,
    "stream": REUSING | {"rows": stream, "max_steps": 10},
    "adaptive and synced": REUSING
    | {"max_steps": 6, "use_adaptive_entropy": True, "entropy_target": 9.0, "entropy_coef_delta": 0.1}
    | {"sync_ref_model": True, "ref_model_sync_steps": 2},
    "rollouts": REUSING | {"max_steps": 5, "rollout_func": Given(noise=0.3, tools=True)},
    "adapter": REUSING | {"max_steps": 5, "peft_config": lambda: peft.LoraConfig(r=4, lora_dropout=0.3)},
    "rloo": REUSING | {"max_steps": 6, "method": "RLOO"},
    "flat groups": REUSING | {"max_steps": 5, "beta": 0.0, "reward_funcs": [flat_if_even]},
}


def settings_of(name):
    made = {it: RESUMED[name][it]() for it in ("rows", "peft_config") if callable(RESUMED[name].get(it))}
    return ADAM | RESUMED[name] | made


@pytest.mark.parametrize("name", [it if it == "reused" else pytest.param(it, marks=slow) for it in RESUMED])
def test_it_resumes_bit_for_bit_from_every_step(name):
    whole, of_whole = watched(**settings_of(name), **SAVING)
    whole.train()
    for stop in range(1, whole.state.global_step):
        resumed, seen = watched(**settings_of(name), output_dir=f"from-{stop}")
        resumed.train(f"out/checkpoint-{stop}")
        assert seen.completions == {step: it for step, it in of_whole.completions.items() if step >= stop}, stop
        assert timeless(seen.log) == timeless(of_whole.log[stop:]), stop
        assert torch.equal(flat_weights(resumed.model), flat_weights(whole.model)), stop


def test_a_killed_process_ends_with_the_unbroken_runs_weights():
    class Kill(TrainerCallback):
        def on_pre_optimizer_step(self, args, state, control, **_):
            if state.global_step == 4:
                os.kill(os.getpid(), signal.SIGKILL)

    options = settings_of("reused") | SAVING | {"save_steps": 3, "overwrite_output_dir": False}
    (whole := build(output_dir="whole", **options)).train()
    [killed] = outcomes(1, lambda _: build(callbacks=[Kill()], **options).train())
    assert killed.exit_code == -signal.SIGKILL
    (resumed := build(**options)).train(resume_from_checkpoint=True)
    assert torch.equal(flat_weights(resumed.model), flat_weights(whole.model))
    ours, unbroken = (map(json.loads, Path(it, "metrics.jsonl").read_text().splitlines()) for it in ("out", "whole"))
    assert [row.get("reward") for row in ours] == [row.get("reward") for row in unbroken]


@pytest.mark.parametrize(
    ("before", "after"),
    [
        ({}, {"layout": "padded", "per_device_train_batch_size": 2, "gradient_accumulation_steps": 3}),
        pytest.param({}, {"fsdp": True}, marks=slow),
        pytest.param({"fsdp": False}, {}, marks=slow),
    ],
    ids=["another layout", "one to fsdp", "ddp to one"],
)
def test_it_resumes_on_another_split_in_the_middle_of_a_generation_batch(before, after):
    def update(stop=0, resumes=False, **split):
        def run(_=0):
            built = build(callbacks=[StopAt(stop)], overwrite_output_dir=not resumes, **options, **split)
            built.train(resume_from_checkpoint=resumes)
            return flat_weights(built.model) - flat_weights(policy())

        return values(2, run)[0] if "fsdp" in split else run()

    options = REUSING | {"max_steps": 5}
    unbroken = update()
    update(1, **SAVING, **before)
    assert gap(update(resumes=True, **after), unbroken) < 1e-5


@pytest.mark.parametrize(
    "change", [{"num_generations": 6}, {"num_iterations": 1}, {"generation_batch_size": 6}], ids=named
)
def test_a_resume_with_other_groups_or_generation_batches_is_refused(change):
    build(max_steps=1, rollout_func=Given(), **REUSING, **SAVING).train()
    with pytest.raises(InputError, match="allow_changed"):
        build(overwrite_output_dir=False, rollout_func=Given(), **REUSING | change).train(resume_from_checkpoint=True)


@pytest.mark.parametrize(
    ("change", "first_rows"),
    [
        ({"global_batch_size": 3, "allow_changed": ["batch"]}, {5: 4}),
        pytest.param({"num_iterations": 1, "allow_changed": ["batch"]}, {5: 4, 7: 0, 9: 4, 11: 0}, marks=slow),
        pytest.param({"generation_batch_size": 6, "allow_changed": ["batch"]}, {5: 4, 7: 6, 9: 0, 11: 2}, marks=slow),
        pytest.param({"num_generations": 6, "allow_changed": ["batch"]}, {5: 4, 9: 6}, marks=slow),
        pytest.param({"rows": ROWS[4:], "allow_changed": ["data"]}, {5: 4, 9: 8}, marks=slow),
        pytest.param({"ignore_data_skip": True}, {5: 0, 9: 4}, marks=slow),
    ],
    ids=["batch", "iterations", "generation batch", "groups", "data", "no skip"],
)
def test_after_an_allowed_change_a_whole_generation_batch_is_sampled_and_no_prompt_is_left_out(change, first_rows):
    """The run stops after one of the four steps that the rows from 4 to 7 serve."""
    options = {"rows": ROWS[:9], "generation_batch_size": 12, "num_iterations": 2, "rollout_func": Given()}
    build(max_steps=5, save_strategy="steps", **options).train()
    run, seen = watched(overwrite_output_dir=False, max_steps=12, **options | change)
    run.train(resume_from_checkpoint=True)
    assert {step: rows[0] for step, rows in zip(seen.batches, numbers(seen), strict=True)} == first_rows


def test_an_epoch_that_a_callback_ends_takes_its_generation_batch_with_it():
    class Ending(TrainerCallback):
        def on_step_end(self, args, state, control, **_):
            control.should_epoch_stop = state.global_step == 1

    seen = trained(rows=ROWS[:4], num_iterations=2, max_steps=8, callbacks=[Ending()], rollout_func=Given())
    assert dict(zip(seen.batches, numbers(seen), strict=True)) == {0: [0, 1], 1: [0, 1], 3: [2, 3]}


@pytest.mark.parametrize("name", ["num_iterations", "num_generations", "global_batch_size"])
def test_what_decides_the_prompts_of_a_step_cannot_be_changed_during_a_run(name):
    class Changing(TrainerCallback):
        def on_step_end(self, args, state, control, **_):
            setattr(args, name, 6 if name == "num_generations" else 3)

    with pytest.raises(InputError, match=f"{name} cannot be changed"):
        build(generation_batch_size=12, callbacks=[Changing()], rollout_func=Given()).train()


@pytest.mark.parametrize(
    "options",
    [
        {"save_only_model": True},
        pytest.param({}, marks=slow),
        pytest.param({"save_steps": 9}, marks=slow),
        pytest.param({"save_only_model": True, "eval_strategy": "steps", "eval_steps": 2}, marks=slow),
    ],
    ids=named,
)
def test_a_run_goes_on_after_a_reward_function_has_failed(options):
    def failing(trainer_state, **others):
        return varied(**others) if trainer_state.global_step < 2 else 1 / 0

    failing.__name__ = "varied"
    options = ADAM | SAVING | {"max_steps": 3, "overwrite_output_dir": False, "eval_dataset": held_out(1)} | options
    (whole := build(output_dir="whole", **options)).train()
    with pytest.raises(InputError, match="varied"):
        build(reward_funcs=failing, **options).train()
    resumed, seen = watched(**options)
    resumed.train(resume_from_checkpoint=True)
    assert list(seen.batches) == [2]
    assert history(resumed, "eval_reward") == history(whole, "eval_reward")
    assert torch.equal(flat_weights(resumed.model), flat_weights(whole.model))


def test_a_loss_that_is_not_finite_names_each_prompt_once():
    def spoil(_, __, output):
        return output * torch.nan if seen.passes and torch.is_grad_enabled() else output

    run, seen = watched()
    run.model.model.norm.register_forward_hook(spoil)
    with pytest.raises(FloatingPointError) as raised:
        run.train()
    assert [str(raised.value).count(f"row {it} ") for it in (1, 2, 3)] == [1, 1, 0]


@pytest.mark.parametrize(
    ("method", "changes"),
    [
        ("GRPO", {"epsilon_high": 0.01, "entropy_coef": 0.2, "top_entropy_quantile": 0.5, "beta": 0.4}),
        ("RLOO", {"normalize_advantages": True, "reward_clip_range": (1, 2), "temperature": 0.5}),
    ],
    ids=["GRPO", "RLOO"],
)
def test_assigning_to_an_attribute_of_the_trainer_changes_its_setting(method, changes):
    run, seen = watched(method, num_iterations=2, beta=0.1)
    assert run.epsilon_high == run.epsilon_low == 0.2
    for name, value in changes.items():
        setattr(run, name, value)
    run.train()
    assert_alike(seen, expected(seen, method, **{"beta": 0.1} | changes))


def test_assigned_weights_must_match_the_reward_functions():
    (run := build()).reward_weights = [1, 2, 3]
    with pytest.raises(InputError, match="each of 1 rewards, not 3"):
        run.train()


def test_a_beta_that_rises_from_0_within_a_generation_batch_counts_at_once():
    class WarmingUp(TrainerCallback):
        def on_step_begin(self, args, state, control, **_):
            args.beta = 0.3 * state.global_step

    options = {"num_iterations": 2, "beta": 0.3}
    seen = trained(callbacks=[WarmingUp()], **options)
    wanted = expected(seen, **options)  # in the first step the policy is the reference, and beta changes nothing
    assert seen.log[1]["kl"] == pytest.approx(wanted.log[1]["kl"], rel=1e-4)
    assert gap(seen.gradients[1], wanted.gradients[1]) < 1e-5


def test_a_schedule_free_optimizer_takes_the_gradient_of_the_weights_that_sampled():
    class Watching(Given, TrainerCallback):
        def __call__(self, prompts, trainer):
            self.sampled = flat_weights(trainer.model)
            return super().__call__(prompts, trainer)

        def on_pre_optimizer_step(self, *_, model, **__):
            gaps.append(gap(flat_weights(model), self.sampled))

    gaps, watching = [], Watching()
    build(rollout_func=watching, callbacks=[watching], optim="schedule_free_adamw", max_steps=3).train()
    assert max(gaps) < 1e-6


def test_a_step_begins_before_its_completions_are_sampled():
    class Cooling(TrainerCallback):
        def on_step_begin(self, args, state, control, **_):
            assert state.global_step not in seen.batches
            args.max_completion_length = 1 + state.global_step

    run, seen = watched(callbacks=[Cooling()])
    run.train()
    assert [max(map(len, it)) for it in seen.completions.values()] == [1, 2]


@slow
def test_loader_workers_change_nothing():
    plain, seen = (trained(dataloader_num_workers=it, **settings_of("reused")) for it in (0, 2))
    assert timeless(seen.log) == timeless(plain.log)


def test_a_stream_without_one_generation_batch_is_named():
    with pytest.raises(InputError, match=r"train_dataset.*(prompts|step)"):
        build(rows=stream(), global_batch_size=30).train()


def test_named_eval_sets_a_stream_and_predict_give_the_same_figures():
    run = build(eval_dataset={"list": ROWS[:9], "stream": stream()})
    figures, predicted = run.evaluate(), run.predict(ROWS[:9])
    for name in ("reward", "loss", "entropy"):
        assert figures[f"eval_list_{name}"] == figures[f"eval_stream_{name}"] == predicted.metrics[f"test_{name}"]


def test_a_second_train_call_samples_anew():
    run, seen = watched(num_iterations=2, max_steps=1)
    run.train()
    first = seen.batches.pop(0)
    run.train()
    assert len(seen.batches[0]) == len(first)


@pytest.mark.parametrize(
    "options",
    [
        {"loss_type": "dapo", "num_generations_eval": 2},
        {"loss_type": "grpo", "reward_funcs": [flat_if_even], "beta": 0.0, "temperature": 0.7},
        pytest.param({"top_entropy_quantile": 0.5, "entropy_coef": 0.1, "scale_rewards": "batch"}, marks=slow),
        pytest.param({"num_generations_eval": 1, "mask_truncated_completions": True}, marks=slow),
    ],
    ids=named,
)
def test_an_eval_set_is_one_generation_batch_at_any_batch_size(options):
    options = {"beta": 0.3, "max_steps": 1} | options
    run, seen = watched(**options)
    run.train()
    found = []
    for run.args.per_device_eval_batch_size, run.args.max_tokens_per_micro_batch in ((1, 1), (4, 40), (64, None)):
        found.append(run.evaluate(held_out(5)))
    assert len(seen.evaluated) == 3
    assert seen.evaluated[0] == seen.evaluated[1] == seen.evaluated[2]
    assert len(seen.evaluated[0]) == 5 * options.get("num_generations_eval", 3)
    assert_evaluated_as(found, run.model, seen.evaluated[0], **options)
    assert timeless([run.evaluate(held_out(5))]) == timeless(found[-1:])


@slow
@pytest.mark.parametrize("fsdp", [False, True], ids=["ddp", "fsdp"])
@pytest.mark.parametrize("count", [1, 5])
def test_two_processes_evaluate_as_one(fsdp, count):
    def figures(**options):
        run = build(eval_dataset=held_out(count), beta=0.3, max_steps=1, per_device_eval_batch_size=2, **options)
        run.train()
        return timeless([run.evaluate()])[0]

    alone = figures()
    assert values(2, lambda _: figures(fsdp=fsdp)) == [pytest.approx(alone, rel=1e-5, abs=1e-5)] * 2


def test_evaluating_has_the_same_draws_each_time_and_does_not_change_training():
    options = settings_of("adaptive and synced") | {"max_steps": 5}
    plain = trained(**options)
    seen = trained(eval_dataset=held_out(2), eval_strategy="steps", eval_steps=1, eval_on_start=True, **options)
    assert len(seen.evaluated) == len(seen.gradients) + 1
    assert timeless(seen.log) == timeless(plain.log)
    assert all(map(torch.equal, seen.gradients, plain.gradients))
    still = trained(eval_dataset=held_out(2), eval_strategy="steps", eval_steps=1, learning_rate=0.0)
    assert still.evaluated == seen.evaluated[:1] * 2


def test_the_best_reward_is_the_highest():
    options = {"eval_strategy": "steps", "eval_steps": 1, "load_best_model_at_end": True, "max_steps": 4} | SAVING
    options |= {"metric_for_best_model": "reward", "callbacks": [EarlyStoppingCallback(9)], "learning_rate": 0.1}
    (run := build(eval_dataset=held_out(3), **options)).train()
    rewards = history(run, "eval_reward")
    assert run.evaluate()["eval_reward"] == run.state.best_metric == max(rewards) > min(rewards)


def test_picking_the_best_by_the_loss_is_warned_of(said):
    build(max_steps=1, eval_dataset=held_out(1), eval_strategy="steps", load_best_model_at_end=True, **SAVING).train()
    assert "metric_for_best_model is 'loss'" in said()


def test_a_row_of_the_log_averages_its_steps():
    each, both = (trained(logging_steps=it, rollout_func=Given()).log for it in (1, 2))
    for name in ("reward", "rewards/varied/mean", "completions/mean_length", "completions/clipped_ratio", "loss"):
        assert both[0][name] == pytest.approx((each[0][name] + each[1][name]) / 2)
    assert both[0]["completions/min_length"] == min(row["completions/min_length"] for row in each)
    assert both[0]["num_tokens"] == each[1]["num_tokens"]


@pytest.mark.parametrize("has_adapter", [False, pytest.param(True, marks=slow)])
def test_what_is_saved_is_what_was_trained(has_adapter):
    policy().save_pretrained("first")
    adapter = peft.LoraConfig(r=4, target_modules="all-linear", task_type="CAUSAL_LM") if has_adapter else None
    (run := build(model="first", peft_config=adapter, beta=0.1, temperature=0.7, top_k=5, **ADAM)).train()
    run.save_model("saved")
    loaded = (peft.AutoPeftModelForCausalLM if has_adapter else AutoModelForCausalLM).from_pretrained("saved")
    ids = torch.tensor([[70, 80, 90]])
    assert gap(loaded(ids).logits, run.model(ids).logits) < 1e-6 < 1e-3 < gap(loaded(ids).logits, policy()(ids).logits)
    assert (loaded.config.use_cache, loaded.config._attn_implementation) == (True, "sdpa")
    assert {"temperature", "top_k", "do_sample"}.isdisjoint(loaded.generation_config.to_diff_dict())
    run.create_model_card()
    assert "GRPO" in Path("out/README.md").read_text()


@pytest.mark.parametrize("method", ["GRPO", "RLOO"])
def test_it_learns_to_be_brief(method):
    def brevity(completion_ids, **_):
        return [-len(ids) for ids in completion_ids]

    options = {"optim": "adamw_torch", "learning_rate": 0.02, "global_batch_size": 24, "max_steps": 12, "beta": 0.0}
    run = build(method, ROWS[:8], reward_funcs=brevity, eval_dataset=ROWS[8:], num_generations_eval=8, **options)
    before = run.evaluate()["eval_completions/mean_length"]
    run.train()
    assert run.evaluate()["eval_completions/mean_length"] < 2 < 4 < before


def test_equal_rewards_and_cut_completions_are_named_early_and_once(said):
    def warnings(**options):
        before = len(said())
        build(max_steps=8, **options).train()
        return [line for line in said()[before:].splitlines() if "teach nothing" in line or "cut off" in line]

    assert warnings(rollout_func=Given()) == []
    assert len(warnings(rollout_func=Given(), reward_funcs=constant)) == 1

    def flat_from(first):
        def reward(trainer_state, **others):
            return (constant if trainer_state.global_step + 1 >= first else varied)(**others)

        return reward

    assert warnings(rollout_func=Given(), reward_funcs=flat_from(5)) == []
    assert warnings(rollout_func=Given(), reward_funcs=flat_from(4))[0].startswith("In step 8, after 4 such")
    [cut] = warnings(rollout_func=Given(truncated=1))
    assert "max_completion_length" in cut


@pytest.mark.parametrize("method", ["GRPO", "RLOO"])
def test_it_takes_trls_arguments_and_defaults(method):
    ours, theirs = (list(inspect.signature(getattr(it, f"{method}Trainer")).parameters) for it in (truestep, trl))
    assert ours[: len(theirs)] == theirs
    config, peer = (getattr(it, f"{method}Config") for it in (truestep, trl))
    defaults = {it.name: it.default for it in dataclasses.fields(peer) if it.name in vars(peer)["__annotations__"]}
    defaults.pop("_VALID_DICT_FIELDS", None)
    assert {name for name, default in defaults.items() if getattr(config("out"), name) != default} == set()
    config("out", **defaults)


class NoStep(StopAt):
    def on_step_begin(self, *_, **__):
        pytest.fail("A step began.")


@pytest.mark.parametrize(
    ("options", "problem"),
    [
        ({"use_vllm": True}, "use_vllm.*rollout_func"),
        ({"tools": [len]}, "tools.*rollout_func"),
        ({"environment_factory": dict}, "environment_factory.*rollout_func"),
        ({"reward_funcs": None}, "reward_funcs"),
        ({"reward_funcs": []}, "reward_funcs"),
        ({"reward_weights": [1.0, 2.0]}, "reward_weights"),
        ({"num_generations": 1}, "num_generations"),
        ({"num_generations": 4}, "num_generations=4 must divide"),
        ({"generation_batch_size": 9}, "multiple of a step"),
        ({"generation_batch_size": 12, "steps_per_generation": 7}, "not both"),
        ({"loss_type": "ppo"}, "loss_type"),
        ({"loss_type": "dr_grpo", "max_completion_length": None}, "max_completion_length"),
        ({"temperature": 0}, "temperature"),
        ({"weight_column": "number"}, "weight_column"),
        ({"rollout_func": "vllm"}, "rollout_func"),
        ({"rows": ROWS[:1]}, "takes 2 prompts, but train_dataset has 1"),
        ({"rows": [{"answer": "x", "other": "y"}] * 4}, "prompt"),
    ],
    ids=lambda it: it if isinstance(it, str) else "",
)
def test_what_cannot_be_honoured_is_refused_before_any_step(options, problem):
    with pytest.raises(InputError, match=problem):
        build(callbacks=[NoStep(0)], **options).train()


@pytest.mark.parametrize(
    "name",
    [
        *("compute_loss", "_compute_loss", "training_step", "prediction_step", "_prepare_inputs", "_generate"),
        *("_generate_and_score_completions", "_generate_single_turn", "_calculate_rewards", "_tokenize_prompts"),
        *("_get_per_token_logps_and_entropies", "get_high_entropy_mask", "get_off_policy_mask", "get_gamma_weights"),
        *("get_train_dataloader", "_get_train_sampler"),
    ],
)
def test_an_override_that_would_not_be_called_is_refused_by_name(name):
    assert hasattr(trl.GRPOTrainer, name)
    kind = type("Own", (truestep.GRPOTrainer,), {name: lambda *_, **__: pytest.fail("It was called.")})
    with pytest.raises(InputError, match=name):
        build(kind=kind, eval_dataset=ROWS, eval_strategy="epoch", callbacks=[NoStep(0)]).train()


@pytest.mark.parametrize(
    "options",
    [
        {"loss_type": "sapo", "epsilon": 0.1},
        {"beta": 0.0, "sync_ref_model": True},
        {"use_adaptive_entropy": False, "entropy_target": 1.0},
        {"rollout_func": None, "vllm_importance_sampling_mode": "token_mask"},
        {"vllm_gpu_memory_utilization": 0.5},
    ],
    ids=named,
)
def test_a_setting_without_effect_is_named(options, said):
    build(max_steps=1, **options).train()
    assert f"{list(options)[-1]} has no effect" in said()


def test_scale_rewards_takes_trls_older_values():
    assert [GRPOConfig(scale_rewards=it).scale_rewards for it in (True, False)] == ["group", "none"]
