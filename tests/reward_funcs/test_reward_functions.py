"""How reward functions are called, and what a user is told when one fails."""

import asyncio
import random
import sys
import time
from functools import partial, wraps

import numpy as np
import pytest
import torch

from support.judging import attempts, rewards_of, texts_of
from support.processes import outcomes, values
from support.text import assistant, tokenizer
from truestep.data.examples import Example
from truestep.data.sets import Prepared
from truestep.distributed.joining import join
from truestep.errors import CollectError, InputError


def sizes(completions, scale=1, **_):
    return [scale * len(it) for it in completions]


def failure_of(function, made=None):
    with pytest.raises(CollectError) as caught:
        rewards_of(function).score(made or attempts(), 4)
    return caught.value


@pytest.mark.parametrize("chat", [False, True])
def test_a_function_gets_trls_keywords_with_one_entry_a_completion(chat):
    made, seen = attempts(2, 2, chat=chat), {}
    made[3] = made[3]._replace(row=made[3].row | {"hint": "x", "completion": "withheld"})
    judged = rewards_of(lambda **given: seen.update(given) or [1, None, 0.5, True]).score(made, 2)
    texts = [[assistant(it)] if chat else it for it in texts_of(made)]
    assert [callable(seen.pop(it)) for it in ("log_metric", "log_extra")] == [True, True]
    assert seen.pop("trainer_state").global_step == 0
    assert seen == {
        "prompts": [it.row["prompt"] for it in made],
        "completions": texts,
        "completion_ids": [list(it.completion_ids) for it in made],
        "number": [0, 0, 1, 1],
        "tags": [[0], [0], [1], [1]],
        "hint": [None, None, None, "x"],
    }
    np.testing.assert_array_equal(judged.rewards, [[1], [np.nan], [0.5], [1]])
    assert judged.completions == texts


def test_a_tokenizers_response_template_parses_the_message():
    tok, [made] = tokenizer(), attempts(1, 1, chat=True)
    if not hasattr(tok, "response_template"):
        pytest.skip("needs a transformers with response templates")
    fields = {"thinking": {"open": "<think>", "close": "</think>"}, "content": {"close": "<|close|>"}}
    tok.response_template = {"defaults": {"role": "assistant"}, "start_anchor": "assistant\n", "fields": fields}
    prompt = tok.apply_chat_template(made.row["prompt"], add_generation_prompt=True, return_dict=True).input_ids
    made = made._replace(prompt_ids=np.array(prompt), completion_ids=np.array(tok("<think>a</think>b</s>").input_ids))
    judged = rewards_of(sizes, tok=tok).score([made], 1)
    assert judged.completions == [[assistant("b") | {"thinking": "a"}]]


def test_names_are_trls_and_never_the_same():
    class Judge:
        __call__ = staticmethod(sizes)

    given = [sizes, partial(partial(sizes), scale=2), Judge(), lambda **_: [], lambda **_: [], sizes]
    made = rewards_of(given)
    assert made.names == ["sizes", "sizes_2", "Judge", "<lambda>", "<lambda>_2", "sizes_3"]
    assert (made.functions, made.processing_classes) == (given, [None] * 6)


@pytest.mark.parametrize(
    "form", [tuple, iter, np.array, torch.tensor, lambda it: list(torch.tensor(it)), lambda it: np.array(it)[:, None]]
)
def test_rewards_may_come_in_any_container(form):
    assert rewards_of(lambda number: form(number)).score(attempts(2, 2), 2).rewards.tolist() == [[0], [0], [1], [1]]


def test_a_function_that_changes_its_arguments_changes_nothing_else():
    def spoils(prompts, completions, tags):
        for prompt, completion, its in zip(prompts, completions, tags, strict=True):
            prompt.append(completion.pop())
            its.append(0)
        return [len(it) for it in tags]

    made = attempts(chat=True)
    judged = rewards_of([spoils, spoils]).score(made, 4)
    assert (judged.rewards == 2).all()
    assert (len(made[0].row["prompt"]), made[0].row["tags"], len(judged.completions[0])) == (1, [0], 1)


def test_async_functions_run_together_on_one_loop_also_inside_a_running_one():
    meeting, loops = asyncio.Barrier(3), set()

    async def waits(number, **_):
        loops.add(asyncio.get_running_loop())
        await asyncio.wait_for(meeting.wait(), 10)
        return number

    class Judge:
        async def __call__(self, number):
            return await waits(number)

    async def as_in_a_notebook():
        return made.score(attempts(2, 2), 2)

    made = rewards_of([waits, Judge(), sizes, lambda number: waits(number)])
    for judged in (made.score(attempts(2, 2), 2), asyncio.run(as_in_a_notebook())):
        assert judged.rewards[:, [0, 1, 3]].T.tolist() == [[0, 0, 1, 1]] * 3
    assert len(loops) == 1


@pytest.mark.parametrize("is_async", [False, True])
@pytest.mark.parametrize("fail", [lambda: {}["key"], lambda: sys.exit(3)])
def test_an_exception_is_named_with_its_row_and_line(is_async, fail):
    wanted = texts_of(attempts())[6]

    def judge(completions):
        return [fail() if it == wanted else 0 for it in completions]

    async def later(completions):
        return judge(completions)

    error = failure_of(later if is_async else judge)
    assert f"{'later' if is_async else 'judge'}' raised {type(error.__cause__).__name__}: " in str(error)
    assert f"(at {__file__}, line {fail.__code__.co_firstlineno}), for row 2, completion 3 of 4: {wanted!r}" in str(
        error
    )
    assert "Later rows" not in str(error)


def test_a_function_that_takes_messages_for_text_is_told_where_the_text_is():
    def judge(completions, tags):
        return [it.strip() == tags.strip() for it in completions]

    assert "[0]['content']" in str(failure_of(judge, attempts(chat=True)))
    assert "[0]['content']" not in str(failure_of(judge))


def test_no_completion_is_blamed_for_failing_on_parts_in_another_way():
    def by_group(number):
        return (np.reshape(number, (-1, 4)) * [{0: 1, 1: 1}[number[-1]]]).flatten()

    assert "KeyError: 2" in (message := str(failure_of(by_group)))
    assert "the completions of row 3; no part" in message
    calls = iter([ZeroDivisionError])
    assert "of row 1; row 2; row 3; no part" in str(failure_of(lambda number: [1 / 0] if next(calls, 0) else number))
    assert "Later rows fail in the same way." in str(failure_of(lambda: 1 / 0))


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda number: [it for it in number if it != 2], "returned 8 rewards for 12 completions, for row 3,"),
        (lambda number: [np.nan if it else 0 for it in number], "returned nan, which is neither .* for row 2,"),
        (lambda number: torch.tensor(number).sub(2).reciprocal(), "returned inf, .* for row 3, completion 1 of 4"),
        (lambda number: list(map(str, number)), "returned '0', .* for row 1,"),
        (lambda number: [10**400] * len(number), "neither a finite number"),
        (lambda number: None, "returned None, not a list"),
        (lambda number: 1.0, "returned 1.0, not a list"),
        (lambda: sizes, "returned a function, not rewards"),
        (lambda numbers: numbers, "needs 'numbers', but .* the columns number, tags. Did you mean 'number'"),
        (lambda prompt, completion: 0, "needs 'prompt', .* Did you mean 'prompts'"),
    ],
)
def test_a_wrong_result_or_signature_is_named(function, message):
    with pytest.raises(CollectError, match=f"reward function '<lambda>' .*{message}"):
        rewards_of(function).score(attempts(), 4)


@pytest.mark.parametrize(
    ("given", "options", "message"),
    [
        ([], {}, "There is no reward"),
        ([sizes, 3], {}, "not 3"),
        (len, {}, "'len' takes arguments by position"),
        (lambda *texts: texts, {}, "by position"),
        (sizes, {"reward_weights": [1, 2]}, "reward_weights must have one entry for each of 1 rewards, not 2"),
        ([sizes, sizes], {"classes": object()}, "reward_processing_classes must have one entry"),
    ],
)
def test_mistakes_show_at_once(given, options, message):
    with pytest.raises(InputError, match=message):
        rewards_of(given, **options)


def test_columns_are_checked_on_the_dataset_and_a_batch_may_lack_one():
    @wraps(lambda hint, client: 0)
    def decorated(**given):
        return [0] * len(given["hint"])

    made = rewards_of([lambda hint: [it is None for it in hint], decorated])
    examples = [Example((), "", source={"prompt": "a"}), Example((), "", source={"prompt": "a", "hint": 1})]
    with pytest.raises(InputError, match="eval_dataset: the reward function '<lambda>' needs 'hint'"):
        made.expect(Prepared(examples[:1]), "eval_dataset")
    made.expect(Prepared(examples[:1]), "eval_dataset", may_gain_columns=True)
    made.expect(Prepared(examples[1:]), "train_dataset")
    assert made.score(attempts(1), 4).rewards.tolist() == [[1, 0]] * 4


def test_a_script_may_replace_a_function_but_not_add_one():
    made = rewards_of(sizes)
    made.functions[0] = lambda number: number
    assert made.score(attempts(2, 2), 2).rewards.T.tolist() == [[0, 0, 1, 1]]
    for functions, message in [(["a/b"], "Only a function can replace"), ([sizes] * 2, "must keep its 1 entries")]:
        made.functions[:] = functions
        with pytest.raises(CollectError, match=message):
            made.score(attempts(), 4)


def logs(number, log_metric, log_extra):
    log_metric("once", np.mean(number))
    for it in filter(None, number):
        log_metric("each", torch.tensor(it))
    log_extra("twice", np.array(number) * 2)
    log_extra("short", [])
    return number


def draws(completions):
    return [random.random() + np.random.rand() + torch.rand(()).item() for _ in completions]


def scored(_=None):
    counts, made = [], attempts(5, 2)
    rewards = rewards_of([logs, draws, lambda number: counts.append(len(number)) or number, logs])
    return [rewards.score(made, 2), rewards.score(made[:2], 2)], counts


def test_the_result_is_the_same_on_any_number_of_processes(said):
    state = random.getstate(), np.random.get_state()[1].tolist()
    alone, counts = scored()
    assert (random.getstate(), np.random.get_state()[1].tolist()) == state
    assert (counts, alone[0].metrics) == ([10, 2], {"once": 2, "each": 2.5})
    assert alone[0].extra == {name: [0, 0, 2, 2, 4, 4, 6, 6, 8, 8] for name in ("twice", "logs_2/twice")}
    assert len(set(alone[0].rewards[:, 1])) == 10
    assert said().count("'short' is left out") == 1
    results = values(2, scored)
    assert [counts for _, counts in results] == [[6, 2], [4]]
    for judged, expected in ((it, expected) for found, _ in results for it, expected in zip(found, alone, strict=True)):
        np.testing.assert_array_equal(judged.rewards, expected.rewards)
        assert (judged.metrics, judged.extra) == (pytest.approx(expected.metrics), expected.extra)


def test_all_ranks_raise_together_and_can_go_on():
    def run(_):
        error = failure_of(lambda number: [1 / (2 - it) for it in number])
        return join().gather("afterwards", str(error)), type(error.__cause__), getattr(error, "__notes__", [""])[0]

    (messages, _, note), (_, cause, _) = values(2, run)
    assert messages[0] == messages[1]
    assert "for row 3," in messages[0]
    assert cause is ZeroDivisionError
    assert "On rank 1: Traceback" in note


@pytest.mark.slow
def test_a_slow_function_on_one_rank_does_not_time_the_other_out():
    def run(rank):
        rewards = rewards_of(lambda number: time.sleep(5 * rank) or number)
        join().set_timeout(2)
        return rewards.score(attempts(2, 2), 2).rewards.sum()

    assert [(it.error, it.value) for it in outcomes(2, run)] == [(None, 2)] * 2
