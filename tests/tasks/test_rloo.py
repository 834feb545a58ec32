"""A step of RLOO is its paper's and TRL's. What it shares with GRPO is tested there."""

import peft
import pytest

from support.policy import (
    Given,
    assert_alike,
    assert_evaluated_as,
    build,
    checked,
    constant,
    expected,
    flat_if_even,
    held_out,
    mostly,
    named,
    nodes,
    on_two_ranks,
    sometimes,
    trained,
    trained_by_trl,
    watched,
)
from truestep import InputError, RLOOConfig

slow = pytest.mark.slow
TWICE = {"num_iterations": 2, "max_steps": 3, "learning_rate": 0.005}
EVERYTHING = {"beta": 0.4, "normalize_advantages": True, "reward_clip_range": (0.5, 2.0), "temperature": 0.7}
EVERYTHING |= {"reward_funcs": [mostly, sometimes], "reward_weights": [1.0, 0.5], "epsilon": 0.1, "epsilon_high": 0.3}


def test_on_fresh_and_on_older_samples_with_a_policy_that_has_left_the_reference():
    log = checked("RLOO", **TWICE)
    assert 0 < log[1]["clip_ratio/low_mean"] < log[1]["clip_ratio/region_mean"] < 1
    assert abs(log[2]["kl"]) > 1e-3


@pytest.mark.parametrize(
    "options",
    [
        EVERYTHING,
        {"beta": 0.0, "num_generations": 2, "reward_funcs": [mostly]},
        {"beta": 0.4, "mask_truncated_completions": True, "max_completion_length": 4},
        {"beta": 0.4, "reward_funcs": [flat_if_even]},
        pytest.param({"beta": 0.4, "sync_ref_model": True, "ref_model_sync_steps": 1}, marks=slow),
        pytest.param({"generation_batch_size": 12, "rollout_func": Given(), "max_steps": 6}, marks=slow),
        pytest.param({"family": "mixtral"}, marks=slow),
    ],
    ids=named,
)
def test_each_setting_does_what_it_says(options):
    checked("RLOO", max_tokens_per_micro_batch=24, **TWICE | options)


@pytest.mark.parametrize("options", [EVERYTHING, pytest.param({}, marks=slow)], ids=named)
def test_on_the_same_completions_every_row_of_the_log_is_trls(options):
    ours = trained("RLOO", **TWICE, **options)
    assert_alike(ours, trained_by_trl("RLOO", ours, **TWICE, **options))


@pytest.mark.parametrize("beta", [0.0, 0.05])
def test_a_flat_group_costs_no_pass_while_the_policy_is_the_reference(beta):
    options = {"reward_funcs": [flat_if_even], "beta": beta, "max_steps": 1}
    seen = trained("RLOO", **options)
    assert_alike(seen, expected(seen, "RLOO", **options))
    assert sum(map(len, seen.passes[0])) == nodes(seen.batches[0][3:])


@pytest.mark.parametrize("options", [{}, {"peft_config": peft.LoraConfig(r=4)}], ids=["full", "lora"])
def test_in_bf16_rounding_makes_no_advantage_of_equal_rewards_in_the_first_step(options):
    """Standardising would blow up the least difference between the sampler's and the reference's log-probs."""
    seen = trained("RLOO", reward_funcs=[constant], normalize_advantages=True, bf16=True, max_steps=1, **options)
    assert (seen.log[0]["kl"], seen.log[0]["frac_reward_zero_std"], seen.gradients[0].any()) == (0, 1, False)


def test_the_kl_penalty_does_not_hide_a_flat_group():
    log = trained("RLOO", reward_funcs=[flat_if_even], beta=0.4).log
    assert abs(log[1]["kl"]) > 1e-4
    assert [it["frac_reward_zero_std"] for it in log] == [0.5, 0.5]


@slow
@pytest.mark.parametrize("fsdp", [False, True], ids=["ddp", "fsdp"])
def test_two_processes_take_the_same_steps(fsdp):
    alone = trained("RLOO", **TWICE, **EVERYTHING)
    wanted = expected(alone, "RLOO", **TWICE, **EVERYTHING)
    for seen in on_two_ranks("RLOO", fsdp=fsdp, layout="padded", **TWICE, **EVERYTHING):
        assert seen.completions == alone.completions
        assert_alike(seen, wanted)


def test_it_evaluates_and_verifies():
    run, seen = watched("RLOO", per_device_eval_batch_size=4, max_steps=1, **EVERYTHING)
    run.train()
    assert_evaluated_as([run.evaluate(held_out(5))], run.model, seen.evaluated[0], "RLOO", **EVERYTHING)
    assert {it["same"] for it in build("RLOO").verify()} == {True}


@pytest.mark.parametrize("options", [{"reward_clip_range": (2, 1)}, {"loss_type": "dapo"}], ids=named)
def test_bad_settings_are_refused(options):
    with pytest.raises((InputError, TypeError), match=next(iter(options))):
        RLOOConfig("out", **options)
