"""A tree under each kind of attention that a user may ask for."""

import re
from dataclasses import replace

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.nn import functional
from torch.nn.attention.flex_attention import flex_attention

from support import flash
from support.models import tiny_model
from support.oracle import gap, loss_and_gradient, token_log_probs
from support.runs import first_step, trainer
from support.text import token_rows
from truestep import InputError
from truestep.data.examples import Example, TokenSequence
from truestep.models.precision import Precision
from truestep.scoring import attention, flex
from truestep.scoring.flex import BLOCK, Blocks
from truestep.scoring.planner import Planner, SequenceBatch
from truestep.scoring.probe import probe
from truestep.scoring.sdpa import Scoring
from truestep.scoring.tree import build_tree

CPU = torch.device("cpu")


def forking(seed, count, longest):
    """Sequences of which each leaves an earlier one at some point."""
    draw, sequences = np.random.RandomState(seed), [np.empty(0, dtype=np.int32)]
    for _ in range(count):
        earlier = sequences[draw.randint(len(sequences))]
        own = draw.randint(400, size=draw.randint(2, longest), dtype=np.int32)
        sequences.append(np.concatenate([earlier[: draw.randint(len(earlier) + 1)], own]))
    return sequences[1:]


def asking_for(implementation, family="llama", **changes):
    model = tiny_model(family, **changes)
    model.config._attn_implementation = implementation
    return model


@given(st.integers(0, 999), st.integers(1, 6), st.sampled_from([None, 1, 200, 500]))
def test_the_block_mask_shows_each_node_exactly_its_ancestors(seed, count, window):
    tree = build_tree(forking(seed, count, 500))
    mask, size = Blocks(tree, CPU).mask(window), Blocks(tree, CPU).size
    expected = np.zeros((size, size), dtype=bool)
    for path in tree.paths:
        expected[np.ix_(path, path)] = np.tri(len(path), dtype=bool) & ~np.tri(
            len(path), k=-(window or size), dtype=bool
        )

    def covered(counts, indices):
        pairs = np.zeros((size // BLOCK,) * 2, dtype=bool)
        for row, number, columns in zip(pairs, counts[0, 0], indices[0, 0].numpy(), strict=True):
            row[columns[:number]] = True
        return pairs.repeat(BLOCK, 0).repeat(BLOCK, 1)

    partly, wholly = (
        covered(mask.kv_num_blocks, mask.kv_indices),
        covered(mask.full_kv_num_blocks, mask.full_kv_indices),
    )
    by_function = mask.mask_mod(0, 0, torch.arange(size)[:, None], torch.arange(size)).numpy()
    assert not (partly & wholly).any()
    assert ((partly & by_function | wholly) == expected).all()
    if window is None:  # no block is computed in vain
        assert (partly | wholly)[::BLOCK, ::BLOCK].sum() == expected.reshape(-1, BLOCK, size // BLOCK, BLOCK).any(
            (1, 3)
        ).sum()


def test_trees_of_any_size_fall_into_a_few_buckets():
    sizes = {Blocks(build_tree([np.zeros(n, dtype=np.int32)]), CPU).size for n in range(1, 16_384, 97)}
    assert sizes == {1024, 2048, 4096, 8192, 16_384}


@pytest.mark.filterwarnings("ignore:flex_attention called without torch.compile")
@pytest.mark.parametrize("family", ["llama", "mistral", "gemma2", "gpt_oss"])
@torch.no_grad()
def test_flexattention_gives_the_plain_log_probs(family, monkeypatch):
    calls = []
    monkeypatch.setattr(flex, "compiled_kernel", lambda: calls.append(1) or flex_attention)
    monkeypatch.setattr(attention, "passes", lambda *_: True)  # whose backward pass a CPU lacks
    model, sequences = asking_for("eager", family), forking(0, 5, 60)
    scorer = replace(probe(model, Precision(CPU), "tree"), planner=Planner("tree", attention="flex_attention"))
    batch = SequenceBatch("tree", [Example((TokenSequence(it, [True] * len(it)),), "") for it in sequences])
    with scorer.ready_for(batch):
        found = scorer(batch, scorer.head)[0].log_probs
    assert len(calls) == model.config.num_hidden_layers
    torch.testing.assert_close(found, torch.cat([token_log_probs(model, it.tolist(), 1) for it in sequences]))


@pytest.mark.real
@torch.no_grad()
def test_compiled_flexattention_is_right_and_compiles_once_for_a_bucket():
    for seed, window in enumerate([None, 150, None]):
        tree = build_tree(forking(seed, 3, 330))
        query, key, value = (torch.randn(1, heads, len(tree), 16) for heads in (4, 2, 2))
        with torch.compiler.set_stance("fail_on_recompile" if seed else "default"):
            found = Blocks(tree, CPU).attend(query, key, value, Scoring(0.25, window=window))
        for path in tree.paths:
            sees = torch.ones(len(path), len(path), dtype=torch.bool).tril().triu(1 - (window or len(path)))
            own = (it[:, :, path] for it in (query, key, value))
            expected = functional.scaled_dot_product_attention(*own, sees, enable_gqa=True)
            torch.testing.assert_close(found[:, path], expected.transpose(1, 2))


@pytest.mark.parametrize("layout", ["tree", "packed", "padded"])
@pytest.mark.parametrize("family", ["llama", "mistral", "gemma2"])
def test_flashattention_is_used_in_every_layout(family, layout, monkeypatch, said):
    calls, rows = flash.install(monkeypatch), token_rows("sft", 6)
    expected = loss_and_gradient(asking_for("eager", family), rows)[1]
    with_sdpa = first_step("sft", rows, asking_for("eager", family), bf16=True, layout=layout)[1]
    found = first_step("sft", rows, asking_for("flash_attention_2", family), bf16=True, layout=layout)[1]
    assert max(calls) > 30  # more than the probe has
    assert re.search(f"model: {layout}.* Attention: flash_attention_2", said())
    assert gap(found, expected) < 2 * gap(with_sdpa, expected) < 0.1  # as close as bf16 is anyway


def test_flashattention_can_be_verified_and_is_refused_in_fp32(monkeypatch):
    flash.install(monkeypatch)
    run = trainer("dpo", token_rows("dpo", 4), asking_for("flash_attention_2"), bf16=True)
    assert all(row["same"] for row in run.verify())
    assert run.model.config._attn_implementation == "flash_attention_2"
    with pytest.raises(InputError, match="'flash_attention_2' cannot run in fp32"):
        trainer("sft", None, asking_for("flash_attention_2"))


def test_a_flashattention_that_aligns_its_mask_at_the_first_key_is_caught(monkeypatch):
    flash.install(monkeypatch, aligns_at_the_end=False)
    with pytest.raises(InputError, match="fails in the tree layout"):
        trainer("sft", None, asking_for("flash_attention_2"), bf16=True)


@pytest.mark.parametrize("implementation", ["eager", "sdpa"])
def test_eager_attention_is_written_out(implementation, monkeypatch, said):
    calls, fused = [], functional.scaled_dot_product_attention
    monkeypatch.setattr(functional, "scaled_dot_product_attention", lambda *a, **k: calls.append(1) or fused(*a, **k))
    rows = token_rows("sft", 4)
    found = first_step("sft", rows, asking_for(implementation))[1]
    assert bool(calls) == (implementation == "sdpa")
    assert f"tree. Attention: {implementation}." in said()
    assert gap(found, loss_and_gradient(tiny_model(), rows)[1]) < 1e-5


def test_flexattention_on_a_cpu_gives_way_to_sdpa_and_says_so(said):
    rows = token_rows("sft", 4)
    found = first_step("sft", rows, asking_for("flex_attention"))[1]
    assert "cannot use attn_implementation='flex_attention' on cpu" in said()
    assert gap(found, loss_and_gradient(tiny_model(), rows)[1]) < 1e-5
