import numpy as np
import pytest
import torch
from torch import nn

from support.counting import peak_bytes
from support.oracle import gap
from truestep.scoring import head as head_module
from truestep.scoring.head import VocabularyHead
from truestep.scoring.scores import LogitTransform

TRANSFORMS = {
    "plain": (LogitTransform(), lambda x: x),
    "scale": (LogitTransform(scale=0.25), lambda x: x / 4),
    "soft cap": (LogitTransform(scale=2.0, cap=1.5), lambda x: 1.5 * torch.tanh(2 * x / 1.5)),
}


@pytest.mark.parametrize("autocast", [False, True])
@pytest.mark.parametrize("wrap", [lambda linear: linear, nn.Sequential], ids=["linear", "module"])
@pytest.mark.parametrize("name", TRANSFORMS)
def test_chunks_give_the_scores_and_gradients_of_whole_logits(monkeypatch, name, wrap, autocast):
    monkeypatch.setattr(head_module, "LOGITS_PER_CHUNK", 50 * 3)
    torch.manual_seed(0)
    transform, formula = TRANSFORMS[name]
    linear, states, weights = nn.Linear(8, 50), torch.randn(30, 8, requires_grad=True), torch.randn(60)
    places, tokens = np.random.RandomState(0).randint(30, size=60), np.random.RandomState(1).randint(3, size=60)

    with torch.autocast("cpu", torch.bfloat16, enabled=autocast):
        scores = VocabularyHead(wrap(linear), transform, 50).score(states, places, tokens)
        logits = formula(linear(states).float())[places]
    expected = logits.log_softmax(-1)[range(60), tokens]
    torch.testing.assert_close(scores.log_probs, expected)
    torch.testing.assert_close(scores.entropies, torch.distributions.Categorical(logits=logits).entropy())
    torch.testing.assert_close(scores.mean_logits, logits.mean(-1))
    assert scores.is_top.tolist() == (logits.argmax(-1).numpy() == tokens).tolist()

    inputs = [states, linear.weight, linear.bias]
    for found, plain in zip(
        *(torch.autograd.grad(v @ weights, inputs) for v in (scores.log_probs, expected)), strict=True
    ):
        assert gap(found, plain) < (2 * torch.finfo(torch.bfloat16).eps if autocast else 1e-6)


def test_a_confident_token_keeps_its_small_gradient_in_bf16():
    """It is the difference of two numbers near 1, which bf16 cannot tell apart."""
    linear, states = nn.Linear(8, 8, bias=False), (8 * torch.eye(8)).requires_grad_()
    nn.init.eye_(linear.weight)
    with torch.autocast("cpu", torch.bfloat16):
        scores = VocabularyHead(linear, LogitTransform(), 8).score(states, np.arange(8), np.arange(8))
    expected = torch.autograd.grad(states.log_softmax(-1).trace(), states)[0]
    assert gap(torch.autograd.grad(scores.log_probs.sum(), states)[0], expected) < torch.finfo(torch.bfloat16).eps


@pytest.mark.parametrize("name", TRANSFORMS)
@pytest.mark.slow
def test_4096_tokens_with_a_large_vocabulary_take_under_600_mb(name):
    """Whole, their logits alone would take 2,458 MB."""
    linear, states = nn.Linear(16, 150_000, bias=False), torch.randn(4096, 16, requires_grad=True)
    head = VocabularyHead(linear, TRANSFORMS[name][0], 150_000)
    peak = peak_bytes(lambda: head.score(states, np.arange(4096), np.arange(4096)).log_probs.sum().backward())
    assert 64e6 < peak - linear.weight.grad.nbytes < 600e6


def test_chunks_share_one_weight_gradient(monkeypatch):
    monkeypatch.setattr(head_module, "LOGITS_PER_CHUNK", 2000 * 4)
    linear, states = nn.Linear(512, 2000, bias=False), torch.randn(64, 512, requires_grad=True)
    head = VocabularyHead(linear, LogitTransform(), 2000)
    peak = peak_bytes(lambda: head.score(states, np.arange(64), np.arange(64)).log_probs.sum().backward())
    assert 1 < peak / linear.weight.nbytes < 1.5
