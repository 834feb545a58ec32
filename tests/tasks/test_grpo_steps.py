"""Given its completions, a step of GRPO has the gradient and the metrics of the papers, however it is computed."""

import copy
from functools import cache

import peft
import pytest
import torch

from support.oracle import flat_weights, gap
from support.policy import (
    ROWS,
    TOKENIZER,
    Given,
    Seen,
    assert_alike,
    build,
    checked,
    constant,
    expected,
    flat_if_even,
    mostly,
    named,
    nodes,
    on_two_ranks,
    policy,
    prompt_ids,
    sometimes,
    trained,
    trained_by_trl,
    varied,
    watched,
)
from support.text import user

slow = pytest.mark.slow
LOSSES = ["dapo", "grpo", "dr_grpo", "bnpo", "luspo", "cispo", "sapo", "vespo"]
TWICE = {"num_iterations": 2}


def is_clipped_in_part(log):
    return any(0 < row["clip_ratio/low_mean"] < row["clip_ratio/region_mean"] < 1 for row in log)


@pytest.mark.parametrize("beta", [0.0, 0.3])
@pytest.mark.parametrize("loss_type", LOSSES)
def test_each_loss_on_fresh_and_on_older_samples(loss_type, beta):
    """Steps 1 and 3 are on fresh samples, and by step 3 the policy has left the reference."""
    bound = {"epsilon_high": 1.1} if loss_type == "cispo" else {}
    log = checked(loss_type=loss_type, beta=beta, max_steps=3, **TWICE, **bound)
    assert not beta or log[2]["kl"] > 1e-3
    assert loss_type in ("cispo", "sapo", "vespo") or is_clipped_in_part(log)
    assert log[1].get("cispo_clip_ratio", 1) > 0


@pytest.mark.parametrize("loss_type", [it if it in ("dapo", "bnpo") else pytest.param(it, marks=slow) for it in LOSSES])
def test_a_generation_batch_is_dealt_to_its_steps_in_order(loss_type):
    options = {"loss_type": loss_type, "beta": 0.3, "generation_batch_size": 12, "max_steps": 4, **TWICE}
    seen = trained(rollout_func=Given(), **options)
    assert_alike(seen, expected(seen, **options))
    assert list(seen.batches) == [0]


def test_steps_per_generation_counts_micro_batches_and_the_samplers_own_log_probs_are_the_old_ones():
    options = {"per_device_train_batch_size": 3, "gradient_accumulation_steps": 2, "steps_per_generation": 4}
    seen = trained(max_steps=3, **options)
    assert {step: len(batch) for step, batch in seen.batches.items()} == {0: 12, 2: 12}
    assert_alike(seen, expected(seen, **options))


SETTINGS = [
    {"importance_sampling_level": "sequence", "epsilon": 0.05, "beta": 0.3},
    {"importance_sampling_level": "sequence", "epsilon": 0.05, "loss_type": "luspo"},
    {"delta": 1.03, "epsilon": 0.01, "epsilon_high": 0.02},
    {"beta": 0.3, "use_bias_correction_kl": False},
    {"temperature": 0.6, "beta": 0.3, "top_k": 50, "top_p": 0.9},
    {"scale_rewards": "batch"},
    {"scale_rewards": False, "reward_funcs": [mostly, sometimes], "reward_weights": [1.0, -2.0]},
    {"reward_funcs": [sometimes]},
    {
        "multi_objective_aggregation": "normalize_then_sum",
        "reward_funcs": [varied, sometimes],
        "reward_weights": [1, 3],
    },
    {"mask_truncated_completions": True, "max_completion_length": 4},
    {"mask_truncated_completions": True, "max_completion_length": 4, "loss_type": "grpo", "beta": 0.3},
    {"entropy_coef": 0.2, "loss_type": "dr_grpo", "reward_funcs": [flat_if_even]},
    {"top_entropy_quantile": 0.4, "reward_funcs": [flat_if_even]},
    {"top_entropy_quantile": 0.4, "entropy_coef": 0.2, "beta": 0.3, "temperature": 0.6},
    {"use_adaptive_entropy": True, "entropy_target": 9.0, "entropy_coef_delta": 0.2, "entropy_coef_max": 0.3}
    | {"max_steps": 3},
    {"off_policy_mask_threshold": 0.15, "epsilon": 0.9, "beta": 0.3},
    {"sync_ref_model": True, "ref_model_sync_steps": 1, "ref_model_mixup_alpha": 0.3, "beta": 0.3, "max_steps": 4},
]
FURTHER_SETTINGS = [
    {
        "importance_sampling_level": "sequence",
        "loss_type": "sapo",
        "sapo_temperature_pos": 2,
        "sapo_temperature_neg": 5,
    },
    {"importance_sampling_level": "sequence", "loss_type": "cispo", "epsilon_high": 1.05},
    {"loss_type": "vespo", "vespo_k_pos": 1, "vespo_lambda_pos": 0.5, "vespo_k_neg": 4, "vespo_lambda_neg": 1.5},
    {"scale_rewards": "batch", "reward_funcs": [sometimes], "loss_type": "grpo"},
    {"multi_objective_aggregation": "normalize_then_sum", "reward_funcs": [mostly, sometimes]},
    {"mask_truncated_completions": True, "max_completion_length": 4, "loss_type": "dr_grpo", "entropy_coef": 0.2},
    {"mask_truncated_completions": True, "max_completion_length": 4, "importance_sampling_level": "sequence"}
    | {"epsilon": 0.05},
    {"use_adaptive_entropy": True, "entropy_coef": 0.3, "entropy_coef_delta": 0.2, "entropy_coef_min": 0.05},
    {"sync_ref_model": True, "ref_model_sync_steps": 2, "beta": 0.3, "max_steps": 4, "num_iterations": 1},
]


@pytest.mark.parametrize("settings", [*SETTINGS, *(pytest.param(it, marks=slow) for it in FURTHER_SETTINGS)], ids=named)
def test_each_setting_does_what_its_paper_says(settings):
    checked(max_tokens_per_micro_batch=24, **TWICE | settings)


def test_when_every_completion_is_truncated_and_masked_the_gradient_is_0(said):
    log = checked(rollout_func=Given(truncated=1), mask_truncated_completions=True, beta=0.3)
    assert [(row["loss"], row["completions/clipped_ratio"]) for row in log] == [(0, 1)] * 2
    assert "max_completion_length" in said()


@pytest.mark.parametrize(
    "settings",
    [
        {"beta": 0.3, "temperature": 0.6, "reward_funcs": [mostly, sometimes], "reward_weights": [1.0, -2.0]},
        *(pytest.param({"loss_type": it, "beta": 0.3}, marks=slow) for it in LOSSES[1:]),
        *(pytest.param(SETTINGS[it], marks=slow) for it in (0, 8, 10, 13, 14, 16)),
    ],
    ids=named,
)
def test_on_the_same_completions_every_row_of_the_log_is_trls(settings):
    options = TWICE | {"max_steps": 3} | settings
    ours = trained(**options)
    assert_alike(ours, trained_by_trl("GRPO", ours, **options))


SPLIT = TWICE | {"beta": 0.3, "max_steps": 3, "top_entropy_quantile": 0.5, "entropy_coef": 0.1, "loss_type": "bnpo"}


@cache
def whole():
    seen = trained(**SPLIT)
    return seen.completions, expected(seen, **SPLIT)


@pytest.mark.parametrize(
    "split",
    [
        {"layout": "tree", "max_tokens_per_micro_batch": 1},
        {"layout": "packed", "per_device_train_batch_size": 2, "gradient_accumulation_steps": 3},
        {"layout": "padded", "max_tokens_per_micro_batch": 50},
        {"activation_checkpointing": True},
    ],
    ids=named,
)
def test_the_completions_and_the_step_do_not_depend_on_the_split(split):
    seen = trained(**SPLIT, **split)
    assert seen.completions == whole()[0]
    assert_alike(seen, whole()[1])


@pytest.mark.parametrize("with_gradients", [True, False], ids=["in training", "in sampling and scoring"])
def test_nor_on_running_out_of_memory(with_gradients):
    def refuse_large(_, inputs):
        if seen.passes and torch.is_grad_enabled() == with_gradients and inputs[0].numel() > longest:
            refused.append(inputs)
            raise torch.OutOfMemoryError

    (run, seen), refused = watched(**SPLIT), []
    longest = max(len(prompt_ids(row["prompt"])) for row in ROWS[:4]) + 7
    run.model.get_input_embeddings().register_forward_pre_hook(refuse_large)
    run.train()
    assert refused
    assert seen.completions == whole()[0]
    assert_alike(seen, whole()[1])


@pytest.mark.parametrize("fsdp", [False, pytest.param(True, marks=slow)], ids=["ddp", "fsdp"])
def test_nor_on_the_number_of_processes(fsdp):
    for seen in on_two_ranks(fsdp=fsdp, max_tokens_per_micro_batch=24, **SPLIT):
        assert seen.completions == whole()[0]
        assert_alike(seen, whole()[1])


def by_step(completion_ids, number, **_):
    """In steps of two prompts: one group is flat, then both are, then one is unscored."""
    scores = varied(completion_ids)
    return [it if row in (0, 5) else None if row == 4 else 1.0 for it, row in zip(scores, number, strict=True)]


@pytest.mark.parametrize("fsdp", [pytest.param(False, marks=slow), True], ids=["ddp", "fsdp"])
def test_a_rank_may_have_nothing_to_pass(fsdp):
    options = {"reward_funcs": [by_step], "max_steps": 3}
    ranks = on_two_ranks(fsdp=fsdp, **options)
    wanted = expected(ranks[0], **options)
    assert [bool(it.any()) for it in wanted.gradients] == [True, False, True]
    for seen in ranks:
        assert_alike(seen, wanted)


@slow
@pytest.mark.parametrize("fsdp", [False, True], ids=["ddp", "fsdp"])
def test_two_ranks_may_share_one_group_and_a_batch_of_several_steps(fsdp):
    options = {"global_batch_size": 3, "generation_batch_size": 9, "max_steps": 4, "beta": 0.3, "sync_ref_model": True}
    options |= {"ref_model_sync_steps": 2}
    alone = trained(**options)
    for seen in on_two_ranks(fsdp=fsdp, **options):
        assert seen.completions == alone.completions
        assert_alike(seen, Seen(gradients=alone.gradients, log=alone.log))


def test_the_sampled_tokens_are_trained_where_their_text_would_give_others():
    rows = [{"prompt": [user(row["prompt"])]} for row in ROWS]
    seen = trained(rows=rows, max_steps=1)
    again = [TOKENIZER(TOKENIZER.decode(it.ids))["input_ids"] for it in seen.batches[0]]
    assert sum(ids != it.ids for ids, it in zip(again, seen.batches[0], strict=True)) >= 3
    assert_alike(seen, expected(seen))


def test_training_reads_a_prompt_once_for_its_group_and_a_shared_opening_once():
    rows = [{"prompt": "why rain falls over a quiet hill " * 5 + row["prompt"]} for row in ROWS]
    seen = trained(rows=rows, global_batch_size=12)
    assert [sum(map(len, it)) for it in seen.passes] == [nodes(it) for it in seen.batches.values()]


@pytest.mark.parametrize("loss_type", ["dapo", "grpo"])
def test_a_flat_group_costs_no_pass_and_counts_in_every_divisor_and_metric(loss_type):
    options = {"reward_funcs": [flat_if_even], "loss_type": loss_type, **TWICE}
    seen = trained(**options)
    assert [sum(map(len, it)) for it in seen.passes] == [nodes(seen.batches[0][3:])] * 2
    assert_alike(seen, expected(seen, **options))


def test_a_flat_group_has_its_kl_term():
    assert checked(reward_funcs=[flat_if_even], beta=0.3)[1]["kl"] > 1e-4


def test_a_step_of_flat_groups_moves_adam_as_a_gradient_of_0_does():
    run, seen = watched(reward_funcs=[by_step], optim="adamw_torch", learning_rate=0.01, weight_decay=0.0, max_steps=3)
    run.train()
    assert sum(map(len, seen.passes[1])) <= 8 < sum(map(len, seen.passes[0]))
    assert [bool(it.any()) for it in seen.gradients] == [True, False, True]
    weights = (first := flat_weights(policy())).clone().requires_grad_()
    adam = torch.optim.AdamW([weights], 0.01, weight_decay=0.0)
    for weights.grad in seen.gradients:
        adam.step()
    assert gap(flat_weights(run.model) - first, weights.detach() - first) < 1e-5


@pytest.mark.parametrize("family", ["mixtral", "lfm2", pytest.param("qwen3_5_text", marks=slow), "gemma2"])
def test_experts_hybrids_and_soft_caps(family):
    """With experts, a flat group has its router loss."""
    checked(family=family, reward_funcs=[flat_if_even], temperature=0.8, max_tokens_per_micro_batch=30, **TWICE)


def test_under_an_adapter_the_reference_is_the_base_and_no_second_model_is_held():
    adapter = peft.LoraConfig(r=4, target_modules="all-linear", task_type="CAUSAL_LM")
    run, seen = watched(peft_config=adapter, beta=0.3, learning_rate=0.3, max_steps=3)
    first = copy.deepcopy(run.model)
    first.get_input_embeddings()._forward_pre_hooks.clear()
    run.train()
    assert run.ref_model is None
    assert_alike(seen, wanted := expected(seen, model=first, beta=0.3, learning_rate=0.3))
    assert wanted.log[2]["kl"] > 1e-3


def test_the_reference_is_the_model_as_given_and_not_its_files(model_folder):
    model = type(policy()).from_pretrained(model_folder)
    model.load_state_dict(policy(seed=1).state_dict())
    assert trained(model=model, beta=0.3, max_steps=1).log[0]["kl"] == pytest.approx(0, abs=1e-8)


def test_in_bf16_fresh_samples_have_a_ratio_of_exactly_1_and_the_gradient_is_near():
    options = {"epsilon": 1e-6, "beta": 0.3, "max_steps": 1}
    seen = trained(bf16=True, **options)
    assert seen.log[0]["clip_ratio/region_mean"] == 0
    assert 1e-5 < gap(seen.gradients[0], expected(seen, **options).gradients[0]) < 0.05


def test_sampling_is_without_dropout_and_fresh_samples_are_not_clipped_for_it():
    seen = trained(model=policy(attention_dropout=0.5), max_steps=1, epsilon=1e-6)
    assert seen.completions == {0: whole()[0][0]}
    assert seen.log[0]["clip_ratio/region_mean"] == 0
    assert gap(seen.gradients[0], expected(seen).gradients[0]) > 0.1
    seen = trained(model=policy(attention_dropout=0.5), max_steps=1, disable_dropout=True)
    assert_alike(seen, expected(seen))


@pytest.mark.parametrize("options", [{}, pytest.param(SPLIT, marks=slow), {"reward_funcs": constant}], ids=named)
def test_it_verifies(options):
    outcomes = (run := build(**options)).verify()
    assert outcomes
    assert all(it["same"] for it in outcomes)
    assert torch.equal(flat_weights(run.model), flat_weights(policy()))
