"""`truestep.rewards`, and the strings that name reward functions."""

import doctest
import json
import pickle
import re
import sys
from pathlib import Path

import numpy as np
import pytest

from support.judging import attempts, rewards_of
from support.runs import SHARED_DATA
from support.text import assistant, tokenizer
from truestep import InputError, rewards
from truestep.data.examples import Example
from truestep.data.sets import Prepared
from truestep.rollout.reward_names import RewardFinder


@pytest.fixture(autouse=True)
def _own_imports(monkeypatch, tmp_path):
    monkeypatch.setattr(sys, "path", list(sys.path))
    yield
    for name in [name for name, it in list(sys.modules.items()) if str(tmp_path) in str(vars(it).get("__file__"))]:
        del sys.modules[name]


def test_the_examples_hold():
    assert doctest.testmod(rewards) == (0, 3)


@pytest.mark.parametrize(
    ("text", "number"),
    [
        ("2 + 2 = 4, so\n#### 1,234", 1234),
        ("#### 12 apples in 3 bags", 12),
        ("#### Step 2\nIt is 7.", 7),
        ("#### 2. Add them\nIt is 7.", 7),
        (r"\boxed{5cm}", 5),
        (r"\boxed{1e-3}", 0.001),
        (r"\boxed{1\,000}", 1000),
        (r"\boxed{5 \text{ cm}^2}", 5),
        (r"\boxed{2x}", None),
        (r"\boxed{x + 3}", None),
        ("It costs $1,250.50.", "1250.5"),
        ("He has -$5", -5),
        ("x = \N{MINUS SIGN}3.", -3),
        ("10-3", 3),
        ("1,2,3", 3),
        ("7,1234", 1234),
        ("about .5", 0.5),
        ("Done.5", 5),
        ("3/4 of it", 0.75),
        ("1e-05", 0.00001),
        ("50%", 50),
        (r"\boxed{1} or \boxed{-\dfrac{1}{8}} in 2 steps", "-1/8"),
        (r"\boxed{x_1 = 1{,}000 \text{ m}}", 1000),
        (r"\boxed{2\frac12}", 2.5),
        (r"\boxed{3, or 9", 9),
        (r"\boxed{3 or 4}", None),
        (r"\boxed{2\pi}", None),
        (r"\boxed{\sqrt{2}}", None),
        (r"\boxed{} 3", None),
        ("3/0", None),
        ("none", None),
        pytest.param("9" * 50_000, None, id="many digits"),
    ],
)
def test_the_final_number_is_read_by_value(text, number):
    judge, answers = rewards.final_number("gold"), [number, 0, 2, 3, 4, 9]
    expected = [None if it is None else float(it == number) for it in answers]
    for completion in (text, [assistant(text)]):
        assert judge(completions=[completion] * 6, gold=answers) == expected


def test_gsm8ks_answers_are_read_as_its_own_grader_reads_them():
    if not (path := SHARED_DATA / "gsm8k_test.jsonl").exists():
        pytest.skip("needs the public data in ../shared/data")
    answers = [json.loads(it)["answer"] for it in path.read_text("utf-8").splitlines()]
    numbers, judge = [int(it.split("#### ")[1].replace(",", "")) for it in answers], rewards.final_number()
    assert set(judge(completions=[f"It is {it:,}." for it in numbers], answer=answers)) == {1}
    assert set(judge(completions=[f"It is {it + 1}." for it in numbers], answer=answers)) == {0}


def test_an_answer_without_a_number_is_named():
    with pytest.raises(InputError, match="'final_number' needs 'answer'"):
        rewards_of(rewards.final_number).score(attempts(), 4)
    made = [it._replace(row=it.row | {"answer": "none" if it.row["number"] == 1 else ""}) for it in attempts()]
    with pytest.raises(InputError, match=r"the column 'answer' holds no number, but 'none', for row 2,"):
        rewards_of("final_number").score(made, 4)


@pytest.mark.parametrize(
    "answer", [r"\sqrt{2}", r"2\pi", "x^2", "(1, 2)", "2x", r"$\sin 2$", "1 + 2", "sqrt(2)", "2*pi", "√2"]
)
def test_an_answer_that_is_an_expression_is_not_taken_for_its_last_number(answer):
    with pytest.raises(InputError, match="holds no number"):
        rewards.final_number()(completions=["2"], answer=[answer])


def test_an_answer_may_be_prose_a_sum_or_empty():
    answers = ["1 and 1 make 2.", "1个加1个是2个", "1 + 1 = 2", r"2 \text{ apples}", "$2.00", ["2"], float("nan"), " "]
    assert rewards.final_number()(completions=["2"] * 8, answer=answers) == [1] * 6 + [None] * 2


def test_every_rows_answer_is_checked_before_the_run():
    examples = [Example((), f"row {at}", source={"answer": r"\pi" if at in (7, 8) else at}) for at in range(50)]
    with pytest.raises(InputError, match=r"cannot read 2 rows:\nrow 7: the column 'answer' holds no number"):
        rewards_of("final_number").expect(Prepared(examples), "train_dataset")


def test_the_answer_may_be_nested_or_in_a_column_that_other_functions_do_not_get():
    def scored(*functions):
        row = {"verl": {"style": "rule", "truth": 7}, "completion": "7", "a.b": 7, "a": None}
        made = attempts(1, 1)[0]._replace(completion_ids=np.array(tokenizer()("7").input_ids))
        return rewards_of(functions).score([made._replace(row=made.row | row)], 1).rewards.tolist()

    columns = "verl.truth", "completion", "a.b"
    assert scored(*map(rewards.final_number, columns), lambda **given: ["completion" in given]) == [[1, 1, 1, 0]]
    for function, message in [
        (rewards.final_number("verl"), "'verl.style' or 'verl.truth'"),
        (rewards.final_number("verl.true"), "has no 'true'"),
        (rewards.final_number(), "as in final_number('NAME')"),
        (lambda completion: [0], "The column 'completion' is given to no function"),
    ]:
        with pytest.raises(InputError, match=re.escape(message)):
            scored(function)


@pytest.mark.parametrize(
    ("given", "expected"),
    [
        ("final_number", rewards.final_number()),
        ("final_number(column='a:b, c')", rewards.final_number("a:b, c")),
        ("truestep.rewards.length( 7 )", rewards.length(7)),
        ("truestep.rewards:final_number", rewards.final_number()),
        (r"pattern('^\d+(a.py:b)$')", rewards.pattern(r"^\d+(a.py:b)$")),
        ("json.dumps", json.dumps),
        ("owner/name-1.5B", "owner/name-1.5B"),
        ("reward-model", "reward-model"),
    ],
)
def test_a_string_names_a_function_or_a_model(given, expected):
    assert RewardFinder()(given) == expected


def test_a_file_is_run_once_with_its_neighbours_and_again_once_mended():
    Path("a (b)").mkdir()
    Path("a (b)/beside.py").write_text("ONE = 1")
    source = "from beside import ONE\nclass Judge:\n def __call__(self): return ONE + {}\ndef of(x): return lambda: x"
    for name, number in [("mine", 1), ("mine", 2), ("json", 3)]:
        Path(f"a (b)/{name}.py").write_text(source.format(number))
        find = RewardFinder()
        first, second = find(f"a (b)/{name}.py:Judge"), find(f"a (b)/{name}.py:of([5])")
        assert (pickle.loads(pickle.dumps(first))(), second()) == (1 + number, [5])
        assert type(first).__call__.__globals__ is second.__globals__
    assert sys.modules["json"] is json


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ("final_numbr", "Did you mean 'final_number'?"),
        ("accuracy", "Did you mean 'accuracy_reward'?"),
        ("format", "Did you mean 'think_format_reward'?"),
        ("length", "builds a reward function from (tokens): missing"),
        ("length(0)", "above 0"),
        ("length(40", "cannot be read"),
        ("final_number(answer)", "text in quotes"),
        ("pattern('(')", "no regular expression"),
        (r"pattern('\boxed')", "Write r'...'"),
        ("mine.py", "Write mine.py:name"),
        ("absent.py:f", "there is no file"),
        ("mine.py:judg", "has no 'judg'. Did you mean 'judge'?"),
        ("mine.ONE", "gives 1, which is no function"),
        ("no_such_module.f", "there is no module 'no_such_module'"),
        ("broken.py:f", "broken.py, line 2)"),
        ("unread.py:f", "unread.py, line 1)"),
    ],
)
def test_a_wrong_string_is_explained(given, message):
    Path("mine.py").write_text("ONE = 1\ndef judge(): ...")
    Path("broken.py").write_text("\nimport no_such_module")
    Path("unread.py").write_text("def f(:")
    with pytest.raises(InputError, match=re.escape(message)):
        RewardFinder()(given)


def test_trls_functions_work_as_they_are_and_by_name():
    theirs = pytest.importorskip("trl.rewards")
    given = [theirs.think_format_reward, "think_format_reward", "get_soft_overlong_punishment"]
    given += [rewards.get_soft_overlong_punishment(8, 4), "trl.rewards.get_soft_overlong_punishment(8, 4)"]
    made = attempts(chat=True)
    found = rewards_of(given).score(made, 4).rewards.T.tolist()
    assert found[:3] == [[0] * 12] * 3
    assert found[3] == found[4] == [min(0, max(-1, (4 - len(it.completion_ids)) / 4)) for it in made]
