"""What the divergence costs, counted; and its public function."""

import math

import numpy as np
import pytest
import torch
from torch import nn

from support.counting import Operations, peak_bytes
from truestep.data.examples import TokenSequence
from truestep.losses.distillation import generalized_jsd
from truestep.models.precision import Precision
from truestep.scoring import linear_divergence
from truestep.scoring.divergence_head import DivergenceHead
from truestep.scoring.head import VocabularyHead
from truestep.scoring.planner import Planner
from truestep.scoring.scorer import Scorer
from truestep.scoring.scores import LogitTransform
from truestep.scoring.teacher import TeacherStates


def backward_through(module, count, *, beta=0.5, copies=1, device="cpu"):
    """Make the work of the head alone, on `copies` of a sequence of `count` trained tokens. The teacher is 12 wide."""
    size, places = module(torch.zeros(8, device=device)).numel(), np.arange(count + 1)
    heads = [VocabularyHead(it, LogitTransform(), size) for it in (module, nn.Linear(12, size, device=device))]
    sequences = [TokenSequence(places % size, places > 0) for _ in range(copies)]
    teacher = Scorer(None, heads[1], Planner("tree"), Precision(torch.device(device)))
    taught = TeacherStates(teacher, torch.randn(count, 12, device=device), dict.fromkeys(sequences, places[:-1]))
    head = DivergenceHead(heads[0], taught, beta, 1.0, generalized_jsd)
    states = torch.randn(count, 8, device=device, requires_grad=True)
    return lambda: head(states, sequences, [places] * copies).totals.sum().backward()


@pytest.mark.parametrize("is_linear", [True, False], ids=["linear", "another module"])
def test_memory_stays_far_below_one_models_logits(is_linear, monkeypatch):
    monkeypatch.setattr("truestep.scoring.divergence_head._BYTES_ON_A_CPU", 2**20)
    monkeypatch.setattr("truestep.scoring.linear_divergence._LOGITS_IN_A_CPU_CACHE", 2**16)
    module = nn.Linear(8, 4096) if is_linear else nn.Sequential(nn.Linear(8, 4096))
    assert peak_bytes(backward_through(module, 2048)) < 2048 * 4096 * 4 / 6


@pytest.mark.slow
def test_memory_at_a_real_vocabulary_is_bounded_whatever_the_tokens():
    assert peak_bytes(backward_through(nn.Linear(8, 49152), 4096, beta=0)) < 4096 * 49152 * 4 / 5


@pytest.mark.parametrize("beta", [0, 0.5, 1])
def test_each_product_is_made_once_for_all_who_share_a_row(beta):
    work = backward_through(nn.Linear(8, 300), 50, beta=beta, copies=3)
    with Operations() as operations:
        work()
    products = operations.named("aten::mm", "aten::addmm", "aten::addmm_")
    multiplications = sum(it.inputs[-2].numel() * it.inputs[-1].shape[1] for it in products)
    assert multiplications == 50 * 300 * (3 * 8 + 12)


def test_a_gpu_gets_a_few_large_kernels_and_is_never_waited_for():
    work = backward_through(nn.Linear(8, 150_000, device="meta"), 2000, device="meta")
    with Operations() as operations:
        work()  # a meta tensor has no values, so reading one would raise
    assert len(operations.named("truestep::row_divergences")) == math.ceil(2000 * 150_000 * 4 / 2**28)


def test_the_divergences_of_two_coins():
    q, p = torch.tensor([0.5, 0.5]).log(), torch.tensor([0.9, 0.1]).log()
    forward, reverse = 0.9 * math.log(1.8) + 0.1 * math.log(0.2), 0.5 * math.log(5 / 9) + 0.5 * math.log(5)
    entropies = [-it * math.log(it) - (1 - it) * math.log(1 - it) for it in (0.6, 0.9, 0.5)]
    mixed = entropies[0] - 0.25 * entropies[1] - 0.75 * entropies[2]
    found = [generalized_jsd(3 * q + 7, 3 * p, beta, temperature=3).item() for beta in (0, 1, 0.25)]
    assert found == pytest.approx([forward, reverse, mixed], rel=1e-5)


@pytest.mark.parametrize("beta", [0.0, 0.3, 1.0])
def test_tokens_that_both_rule_out_change_nothing(beta):
    torch.manual_seed(0)
    student, teacher = torch.randn(2, 5, 9)
    (expected := generalized_jsd(student.requires_grad_(), teacher, beta)).sum().backward()
    wider = [nn.functional.pad(it.detach(), (0, 3), value=-math.inf) for it in (student, teacher)]
    found, by_hand = linear_divergence.row_divergences(*wider, torch.ones(5), 1.0, None, 1.0, None, beta, True)
    (public := generalized_jsd(wider[0].requires_grad_(), wider[1], beta)).sum().backward()
    for values, gradient in ((found[:, 0], by_hand), (public, wider[0].grad)):
        torch.testing.assert_close(values, expected)
        torch.testing.assert_close(gradient, nn.functional.pad(student.grad, (0, 3)))


def test_no_digits_are_lost_over_a_real_vocabulary():
    torch.manual_seed(0)
    student, teacher = 3 * torch.randn(2, 8, 49152)
    student[:, 0], teacher[:, 0] = 18, 17
    log_q, log_p = (it.double().log_softmax(dim=1) for it in (student, teacher))
    expected = (log_q.exp() * (log_q - log_p)).sum(dim=1).float()
    [by_hand] = linear_divergence.row_divergences(student, teacher, torch.ones(8), 1.0, None, 1.0, None, 1.0, False)
    for found in (by_hand[:, 0], generalized_jsd(student, teacher)):
        torch.testing.assert_close(found, expected, rtol=2e-6, atol=0)
