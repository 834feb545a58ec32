import numpy as np
import pytest
import torch
from hypothesis import example, given
from hypothesis import strategies as st

from support.counting import peak_bytes
from truestep.data.examples import Example, TokenSequence
from truestep.scoring.layouts import lay_out
from truestep.scoring.planner import Budget, Planner
from truestep.scoring.sdpa import Scoring, Tiles
from truestep.scoring.tree import build_tree

CPU = torch.device("cpu")
# Few tokens, so that sequences collide; 256 and 1 sort differently as bytes than as numbers.
TOKENS = st.sampled_from([0, 1, 256])
SEQUENCES = st.lists(st.lists(TOKENS, min_size=1, max_size=12), min_size=1, max_size=10)
DUPLICATES = [[1, 0, 1], [1, 0, 1], [1, 0, 1]]
PREFIXES = [[1, 0, 1, 1], [1, 0], [1], [1, 0, 1]]
ONE_TOKEN = [[1]]
DEEP_FORKS = [[0] * depth + [1, 256] for depth in range(40)]


def tree_of(sequences):
    return build_tree([np.array(sequence, dtype=np.int32) for sequence in sequences])


@given(SEQUENCES)
@example(DUPLICATES)
@example(PREFIXES)
@example(ONE_TOKEN)
@example(DEEP_FORKS)
def test_each_distinct_prefix_is_one_node_that_sees_exactly_its_own_prefixes(sequences):
    tree = tree_of(sequences)
    assert len(tree) == len({tuple(s[: depth + 1]) for s in sequences for depth in range(len(s))})
    for sequence, path in zip(sequences, tree.paths, strict=True):
        assert tree.tokens[path].tolist() == sequence
        assert tree.depths[path].tolist() == list(range(len(sequence)))
        for depth, node in enumerate(path):
            assert [j for j in range(len(tree)) if j <= node < tree.ends[j]] == path[: depth + 1].tolist()


@given(SEQUENCES, st.integers(1, 9), st.sampled_from([None, 1, 3]), st.sampled_from([None, 0.8]))
@example(DUPLICATES, 2, None, None)
@example(PREFIXES, 1, 2, None)
@example(ONE_TOKEN, 4, None, 0.8)
@example(DEEP_FORKS, 5, 7, None)
def test_attention_over_the_tree_is_causal_attention_over_each_sequence(sequences, tile_size, window, softcap):
    tree = tree_of(sequences)
    generator = torch.Generator().manual_seed(0)
    query, key, value = (torch.randn(1, heads, len(tree), 4, generator=generator) for heads in (4, 2, 2))
    found = Tiles(tree, CPU, tile_size).attend(query, key, value, Scoring(0.5, window=window, softcap=softcap))

    for path in tree.paths:
        keys, values = (states[0, [0, 0, 1, 1]][:, path] for states in (key, value))
        scores = query[0][:, path] @ keys.mT / 2
        scores = scores if softcap is None else softcap * torch.tanh(scores / softcap)
        distance = torch.arange(len(path))[:, None] - torch.arange(len(path))
        scores[:, (distance < 0) | (distance >= (window or len(path)))] = -torch.inf
        torch.testing.assert_close(found[0, path].transpose(0, 1), scores.softmax(-1) @ values)


@pytest.mark.parametrize("dtype", [torch.float32, pytest.param(torch.bfloat16, marks=pytest.mark.slow)])
def test_memory_is_linear_in_a_rows_tokens(dtype):
    def peak(length):
        inputs = [torch.randn(1, heads, length, 8, dtype=dtype, requires_grad=True) for heads in (2, 1, 1)]
        return peak_bytes(lambda: Tiles(tree_of([[0] * length]), CPU).attend(*inputs, Scoring(0.5)).sum().backward())

    short, long = peak(2_000), peak(8_000)
    assert long < min(4 * short, 8_000**2 / 2)  # a causal mask of one byte a pair


@pytest.mark.parametrize("layout", ["tree", "packed", "padded"])
@given(SEQUENCES, st.integers(1, 3), st.integers(1, 60))
def test_a_plan_keeps_every_group_whole_once_and_within_the_budget(layout, contexts, group_size, budget):
    sequences = [TokenSequence([*context, 7], [True] * (len(context) + 1)) for context in contexts]
    groups = [sequences[start : start + group_size] for start in range(0, len(sequences), group_size)]
    batches = Planner(layout).plan([Example(tuple(group), "") for group in groups], Budget(budget))

    assert sorted(id(s) for batch in batches for s in batch.sequences) == sorted(map(id, sequences))
    for batch in batches:
        members = [group for group in groups if group[0] in batch.sequences]
        assert sum(map(len, members)) == len(batch.sequences)
        size = lay_out([s.context for s in batch.sequences], layout, CPU).model_inputs["input_ids"].numel()
        assert size <= budget or len(members) == 1


@given(SEQUENCES)
def test_a_tree_that_just_fits_the_budget_is_not_cut(contexts):
    examples = [Example((TokenSequence([*context, 7], [True] * (len(context) + 1)),), "") for context in contexts]
    assert len(Planner("tree").plan(examples, Budget(len(tree_of(contexts))))) == 1
