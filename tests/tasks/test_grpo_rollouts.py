"""A `rollout_func` brings the completions, with a mask for what the policy did not write and its own log-probs."""

import math
import random

import numpy as np
import pytest
import torch
from transformers import TrainerCallback

from support.models import tiny_model
from support.oracle import flat_weights, gap
from support.policy import (
    ROWS,
    Given,
    assert_alike,
    assert_evaluated_as,
    build,
    checked,
    expected,
    flat_if_even,
    held_out,
    named,
    nodes,
    on_two_ranks,
    policy,
    prompt_ids,
    trained,
    trained_by_trl,
    varied,
    watched,
)
from support.policy_oracle import Sample, scored
from support.text import tokenizer, user
from truestep import InputError

slow = pytest.mark.slow
MODES = ["token_truncate", "token_mask", "sequence_truncate", "sequence_mask"]
_BY_TOKEN = ("ids", "env_mask", "logprobs")
BOUNDS = {"vllm_importance_sampling_clip_min": 0.7, "vllm_importance_sampling_clip_max": 1.4}


def changed(change, given=None):
    """A `rollout_func` whose output goes through `change`."""
    given = given or Given(noise=0.1, tools=True)
    return lambda prompts, trainer: change(given(prompts, trainer))


@pytest.mark.parametrize(
    "options",
    [
        {"beta": 0.3, "entropy_coef": 0.1},
        {"loss_type": "grpo", "importance_sampling_level": "sequence", "reward_funcs": [flat_if_even]},
        pytest.param({"top_entropy_quantile": 0.5, "mask_truncated_completions": True}, marks=slow),
        pytest.param({"method": "RLOO", "beta": 0.3}, marks=slow),
    ],
    ids=named,
)
def test_tokens_that_the_policy_did_not_write_are_read_and_not_trained(options):
    checked(rollout_func=Given(tools=True), num_iterations=2, max_steps=3, **options)


def test_the_run_is_trls_with_the_same_function():
    options = {"rollout_func": Given(tools=True), "beta": 0.3, "num_iterations": 2, "max_steps": 3}
    assert_alike(ours := trained(**options), trained_by_trl("GRPO", ours, **options))


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("loss_type", ["dapo", pytest.param("vespo", marks=slow), pytest.param("cispo", marks=slow)])
def test_each_mode_of_the_importance_correction(mode, loss_type):
    options = {"vllm_importance_sampling_mode": mode, "loss_type": loss_type, "num_iterations": 2, "beta": 0.3}
    log = checked(rollout_func=Given(noise=0.3, tools=True), max_tokens_per_micro_batch=24, **options, **BOUNDS)
    assert all(0 < row["sampling/frac_modified_importance_sampling_ratio"] < 1 for row in log)


@pytest.mark.parametrize(
    "options",
    [
        {"vllm_importance_sampling_correction": False, "off_policy_mask_threshold": 0.0},
        {"temperature": 0.6, "reward_funcs": [flat_if_even]},
        {"method": "RLOO", "vllm_importance_sampling_mode": "sequence_truncate", **BOUNDS},
        pytest.param({"method": "RLOO", "vllm_importance_sampling_mode": "token_truncate", **BOUNDS}, marks=slow),
    ],
    ids=named,
)
@pytest.mark.parametrize("num_iterations", [1, pytest.param(2, marks=slow)])
def test_a_samplers_log_probs_with_other_settings(options, num_iterations):
    checked(rollout_func=Given(noise=0.3), num_iterations=num_iterations, **options)


def test_a_token_without_a_log_prob_is_not_corrected():
    class Forgetful(Given):
        def sample(self, *arguments):
            sample = super().sample(*arguments)
            sample.logprobs[1] = None
            return sample

    checked(rollout_func=Forgetful(noise=0.3), vllm_importance_sampling_mode="token_truncate", **BOUNDS)


def test_a_completion_may_have_no_token_of_the_policys():
    class Silent(Given):
        def sample(self, prompt, rng, trainer):
            sample = super().sample(prompt, rng, trainer)
            sample.env_mask = [sample.ids[0] % 2] * len(sample.ids)
            return sample

    log = checked(rollout_func=Silent(tools=True), loss_type="grpo", beta=0.3)
    assert log[0]["completions/min_length"] == 0 < log[0]["completions/max_length"]


def test_it_is_given_each_prompt_once_a_completion_and_its_further_keys_reach_the_rewards():
    def rollout(prompts, trainer):
        calls.append((prompts, trainer))
        count = len(prompts)
        return {
            "prompt_ids": [prompt_ids(it) for it in prompts],
            "completion_ids": [[100 + it, 1] for it in range(count)],
            "logprobs": None,
            "turns": list(range(count)),
            "engine": "own",
        }

    def reward(turns, engine, number, completions, **_):
        calls.append((turns, engine, number, completions[0][0]["role"]))
        return turns

    calls, rows = [], [row | {"prompt": [user(row["prompt"])]} for row in ROWS]
    (run := build(rows=rows, reward_funcs=reward, rollout_func=rollout, max_steps=1)).train()
    assert calls == [
        ([rows[0]["prompt"]] * 3 + [rows[1]["prompt"]] * 3, run),
        ([0, 1, 2, 3, 4, 5], ["own"] * 6, [0, 0, 0, 1, 1, 1], "assistant"),
    ]


def test_it_may_change_the_prompts_that_it_is_given():
    def talking(prompts, trainer):
        lengths.append([len(it) for it in prompts])
        output = Given()([it[0]["content"] for it in prompts], trainer)
        for it in prompts:
            it.append(user("more"))
        lengths.append([len(it) for it in prompts])
        return output

    lengths, rows = [], [{"prompt": [user(row["prompt"])]} for row in ROWS[:2]]
    build(rows=rows, rollout_func=talking).train()
    assert lengths == [[1] * 6, [2] * 6] * 2


class Dialogues(Given):
    """Makes each completion the last of one to three turns, whose prompts keep only the start of earlier answers."""

    @torch.no_grad()
    def __call__(self, prompts, trainer):
        self.samples = []
        for at, prompt in enumerate(prompts):
            rng, turns = random.Random(at), []
            for _ in range(1 + at % 3):
                turn = self.sample(prompt, rng, trainer)
                turn.prompt = [*turns[-1].prompt, *turns[-1].ids[:2], 300] if turns else [0, *turn.prompt]
                turn.logprobs = [it + rng.gauss(0, 0.2) for it in scored(trainer.model, turn)[0].tolist()]
                turns.append(turn)
            ids, mask, logprobs = ([it for turn in turns for it in getattr(turn, name)] for name in _BY_TOKEN)
            self.samples.append(Sample(turns[0].prompt, ids, {"varied": varied([ids])[0]}, mask, logprobs, True, turns))
        names = {"prompt_ids": "prompt", "completion_ids": "ids", "env_mask": "env_mask", "logprobs": "logprobs"}
        return {key: [[getattr(turn, name) for turn in it.turns] for it in self.samples] for key, name in names.items()}


@pytest.mark.parametrize(
    "options",
    [
        {"loss_type": "grpo", "importance_sampling_level": "sequence"},
        {"method": "RLOO", "max_tokens_per_micro_batch": 1},
        pytest.param({"layout": "padded", "max_tokens_per_micro_batch": 90, "top_entropy_quantile": 0.5}, marks=slow),
    ],
    ids=named,
)
def test_turns_are_one_completion_after_their_own_prompt_ids_and_share_their_prefixes(options):
    options = {"beta": 0.3, "num_iterations": 2} | options
    seen = trained(rollout_func=(dialogues := Dialogues(tools=True)), **options)
    assert seen.completions == {0: [it.ids for it in dialogues.samples]}
    seen.batches[0] = dialogues.samples
    assert_alike(seen, expected(seen, **options))
    if "max_tokens_per_micro_batch" not in options:
        assert sum(map(len, seen.passes[0])) == nodes(turn for it in dialogues.samples for turn in it.turns)


def test_it_may_generate_with_the_trainers_model_and_return_arrays_and_tensors():
    def rollout(prompts, trainer):
        asked = [torch.tensor(prompt_ids(it)) for it in prompts]
        answers = [trainer.model.generate(it[None], do_sample=True, max_new_tokens=4)[0, len(it) :] for it in asked]
        return {"prompt_ids": [np.array(it) for it in asked], "completion_ids": answers, "logprobs": None}

    checked(rollout_func=rollout, activation_checkpointing=True)


def test_it_finds_the_model_without_dropout_and_cannot_leave_it_so():
    def rollout(prompts, trainer):
        assert not any(it.training for it in trainer.model.modules())
        trainer.model.eval()
        return Given()(prompts, trainer)

    seen = trained(model=policy(attention_dropout=0.5), rollout_func=rollout, max_steps=1)
    assert gap(seen.gradients[0], expected(seen).gradients[0]) > 0.1


def test_a_completion_that_gains_a_gradient_later_does_not_cost_the_others_their_ratios():
    class Bonus(TrainerCallback):
        def on_step_end(self, args, *_, **__):
            args.entropy_coef = 0.3

    options = {"num_iterations": 2, "rollout_func": Given(), "reward_funcs": [flat_if_even], "callbacks": [Bonus()]}
    assert_alike(trained(**options), trained(max_tokens_per_micro_batch=1, **options))


def test_evaluation_calls_it_too():
    options = {"rollout_func": Given(noise=0.2, tools=True), "beta": 0.3, "max_steps": 1}
    run, seen = watched(per_device_eval_batch_size=5, **options)
    run.train()
    assert_evaluated_as([run.evaluate(held_out(4))], run.model, seen.evaluated[0], **options)


@slow
@pytest.mark.parametrize("fsdp", [False, True], ids=["ddp", "fsdp"])
def test_each_of_two_ranks_brings_its_share(fsdp):
    options = {"beta": 0.3, "num_iterations": 2, "max_steps": 3}
    wanted = expected(alone := trained(rollout_func=Given(noise=0.2, tools=True), **options), **options)
    for seen in on_two_ranks(rollout_func=Given(noise=0.2, tools=True), fsdp=fsdp, **options):
        assert seen.completions == alone.completions
        assert_alike(seen, wanted)


@slow
def test_one_rank_may_return_no_log_probs():
    class Partly(Given):
        """Has none for the second group, which is the second rank's."""

        def __call__(self, prompts, trainer):
            output = super().__call__(prompts, trainer)
            known = [None if it == ROWS[1]["prompt"] else output["logprobs"][at] for at, it in enumerate(prompts)]
            return output | {"logprobs": known if any(known) else None}

    options = {"max_steps": 1, "layout": "padded"}  # under which each rank trains some of both groups
    alone = trained(rollout_func=Partly(noise=0.2), **options)
    for seen in on_two_ranks(rollout_func=Partly(noise=0.2), **options):
        assert_alike(seen, alone)


@slow
def test_under_fsdp_ranks_may_generate_with_the_model_for_different_lengths():
    def rollout(prompts, trainer):
        asked = [torch.tensor(prompt_ids(it)) for it in prompts]
        most = 2 + 3 * trainer.accelerator.process_index
        answers = [trainer.model.generate(it[None], do_sample=True, max_new_tokens=most)[0, len(it) :] for it in asked]
        return {"prompt_ids": asked, "completion_ids": answers, "logprobs": None}

    ranks = on_two_ranks(rollout_func=rollout, fsdp=True)
    assert_alike(ranks[0], expected(ranks[0]))


def test_a_completion_is_whole_if_it_ends_as_the_tokenizer_or_the_template_ends_one():
    def rollout(prompts, trainer):
        return {"prompt_ids": [[70]] * 6, "completion_ids": [[80, it] for it in (1, 3, 0, 9, 80, 90)], "logprobs": None}

    (padded := tokenizer()).pad_token = "<s>"
    model = tiny_model(eos_token_id=9)
    run = build(model=model, processing_class=padded, rollout_func=rollout)
    assert run.evaluate(ROWS[:2])["eval_completions/clipped_ratio"] == pytest.approx(2 / 6)


def test_if_it_raises_the_rows_are_named_and_the_run_can_go_on():
    def failing(prompts, trainer):
        return Given()(prompts, trainer) if trainer.state.global_step < 1 else {}["engine"]

    options = {"overwrite_output_dir": False, "save_strategy": "steps", "save_steps": 100}
    (whole := build(rollout_func=Given(), output_dir="whole", **options)).train()
    with pytest.raises(InputError, match=r"rollout_func raised KeyError.*row 3.*row 4"):
        build(rollout_func=failing, **options).train()
    resumed, seen = watched(rollout_func=Given(), **options)
    resumed.train(resume_from_checkpoint=True)
    assert list(seen.batches) == [1]
    assert torch.equal(flat_weights(resumed.model), flat_weights(whole.model))


def test_log_probs_that_are_not_the_policys_are_named_once(said):
    trained(rollout_func=Given(noise=0.02))
    assert "off from the policy's" not in said()
    trained(rollout_func=Given(noise=2))
    assert said().count("off from the policy's") == 1


def with_first(name, value):
    return lambda output: output | {name: [value(output[name][0]), *output[name][1:]]}


BAD = {
    "no mapping": (lambda output: output["completion_ids"], "a dict"),
    "no logprobs": (lambda output: {name: it for name, it in output.items() if name != "logprobs"}, "logprobs"),
    "too few": (lambda output: {name: it[::3] for name, it in output.items()}, r"\b2\b.*\b6\b|\b6\b.*\b2\b"),
    "too few masks": (lambda output: output | {"env_mask": output["env_mask"][1:]}, "env_mask"),
    "too few extras": (lambda output: output | {"turns": [1, 2]}, "turns"),
    "short mask": (with_first("env_mask", lambda it: it[1:]), "env_mask"),
    "mask of weights": (with_first("env_mask", lambda it: [0.5] * len(it)), "env_mask"),
    "short logprobs": (with_first("logprobs", lambda it: it[1:]), "logprobs"),
    "infinite logprobs": (with_first("logprobs", lambda it: [math.inf] * len(it)), "infinite log-prob"),
    "text": (with_first("completion_ids", lambda it: "x" * len(it)), "completion_ids"),
    "fractions": (with_first("completion_ids", lambda it: [7.5] * len(it)), "completion_ids"),
    "beyond the vocabulary": (with_first("completion_ids", lambda it: [400] * len(it)), "token id 400"),
    "negative": (with_first("prompt_ids", lambda it: [-100, *it]), "prompt_ids"),
    "no prompt": (with_first("prompt_ids", lambda _: []), "prompt_ids"),
    "no completion": (lambda it: with_first("completion_ids", lambda _: [])(it | {"logprobs": None}), "completion_ids"),
}


@pytest.mark.parametrize(("change", "problem"), BAD.values(), ids=BAD)
def test_a_bad_return_is_named_before_any_update(change, problem):
    run = build(rollout_func=changed(change), reward_funcs=varied)
    with pytest.raises(InputError, match=problem) as refusal:
        run.train()
    assert "rollout_func" in str(refusal.value)
    assert torch.equal(flat_weights(run.model), flat_weights(policy()))


def test_a_rollout_beyond_the_models_positions_is_named():
    long = changed(with_first("prompt_ids", lambda it: it * 20), Given())
    with pytest.raises(InputError, match=r"rollout_func.*\b64\b"):
        build(model=policy("gpt2", n_positions=64), rollout_func=long).train()
