"""Dividing a step among processes by what it costs."""

from hypothesis import given
from hypothesis import strategies as st

from truestep.data.examples import Example, TokenSequence
from truestep.scoring.planner import Planner


def examples_of(sequences):
    return [Example((TokenSequence([*ids, 0], [True] * (len(ids) + 1)),), "") for ids in sequences]


def nodes(sequences):
    return len({tuple(ids[:end]) for ids in sequences for end in range(1, len(ids) + 1)})


@given(st.lists(st.lists(st.integers(0, 2), min_size=1, max_size=12), min_size=1, max_size=12), st.integers(1, 5))
def test_each_example_is_in_one_share_and_no_share_is_far_above_the_mean(sequences, parts):
    shares = Planner("tree").divide(examples_of(sequences), parts)
    assert (len(shares), sorted(place for share in shares for place in share)) == (parts, list(range(len(sequences))))
    costliest = max(nodes([sequences[place] for place in share]) for share in shares)
    assert costliest <= nodes(sequences) / parts + 2 * max(map(len, sequences))


def test_examples_with_a_long_prefix_in_common_stay_together():
    sequences = [[system] * 100 + [number] * 10 for number in range(10, 14) for system in (1, 2)]
    assert sorted(Planner("tree").divide(examples_of(sequences), 2)) == [[0, 2, 4, 6], [1, 3, 5, 7]]


def test_unrelated_examples_are_balanced_by_length_not_by_number():
    sequences = [[number] * length for number, length in enumerate([30, 10, 10, 60, 10], 1)]
    assert sorted(Planner("tree").divide(examples_of(sequences), 2)) == [[0, 1, 2, 4], [3]]
