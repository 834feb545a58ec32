"""Every loss and modifier: against TRL or its paper's formula, and unchanged by splitting."""

import copy

import datasets
import pytest
import torch
import trl
from torch.nn.functional import logsigmoid

from support.models import tiny_model
from support.oracle import gap, token_log_probs
from support.processes import values
from support.runs import NO_CHECKPOINTING, PLAIN, GradientWatcher, first_step, history, trainer
from support.text import rows, token_rows, tokenizer
from truestep import DPOConfig, InputError

_PLAIN_LOSSES = "sigmoid hinge ipo nca_pair bco_pair sppo_hard aot aot_unpaired apo_zero apo_down sft sigmoid_norm udpo"
IN_TRL = [
    *({"loss_type": [name]} for name in _PLAIN_LOSSES.split()),
    *({"loss_type": [name], "label_smoothing": 0.2} for name in ("exo_pair", "robust", "udpo", "aot", "aot_unpaired")),
    *({"f_divergence_type": name} for name in ("forward_kl", "js_divergence", "alpha_divergence")),
    {"loss_type": ["ipo"], "f_divergence_type": "alpha_divergence", "f_alpha_divergence_coef": 1.3},
    {"loss_type": ["discopop"], "beta": 0.1},
    {"loss_type": ["discopop"], "discopop_tau": 0.4},
    {"loss_type": ["sigmoid", "bco_pair", "sft"], "loss_weights": [0.8, 0.2, 1.0]},
    {"loss_type": ["sigmoid", "aot", "aot_unpaired", "sft"], "ld_alpha": 0.3},
    {"loss_type": ["hinge", "apo_zero"], "use_weighting": True},
    {"use_weighting": True, "ld_alpha": 0.0},
]
REFERENCE_FREE = [{"loss_type": name} for name in ("simpo", "orpo", "cpo")]
BY_PAIR_ALONE = [it for it in IN_TRL[1:] if not any(name in str(it) for name in ("aot", "sft", "use_weighting"))]
PAIRS = rows("chat pair", 7)


def near_reference():
    """Log-ratios of the order of 1, where every loss still has a slope."""
    model = tiny_model()
    with torch.no_grad():
        for weight in model.parameters():
            weight += 0.015 * torch.randn_like(weight)
    return model


def step(settings, **options):
    reference = {} if settings in REFERENCE_FREE else {"ref_model": near_reference()}
    return first_step("dpo", PAIRS, tiny_model(), **({"beta": 0.5} | settings), **reference, **options)[:2]


@pytest.mark.parametrize("settings", IN_TRL, ids=str)
def test_loss_and_gradient_are_trls(settings):
    options = PLAIN | NO_CHECKPOINTING | {"per_device_train_batch_size": 7, "disable_tqdm": True}
    theirs = trl.DPOTrainer(
        tiny_model().double(),  # so that the oracle's own rounding is not what is measured
        near_reference().double(),
        trl.DPOConfig("trl", report_to="none", **options, **({"beta": 0.5} | settings)),
        train_dataset=datasets.Dataset.from_list(PAIRS),
        processing_class=tokenizer(),
        callbacks=[watcher := GradientWatcher()],
    )
    loss, gradient = step(settings)
    assert loss == pytest.approx(theirs.train().training_loss, rel=1e-5)
    assert gap(gradient, watcher.gradients[0]) < 1e-5


@pytest.mark.parametrize("settings", IN_TRL + REFERENCE_FREE, ids=str)
@pytest.mark.slow_unless(lambda settings: settings not in BY_PAIR_ALONE)
def test_splitting_changes_nothing(settings):
    (loss, gradient), (split_loss, split_gradient) = step(settings), step(settings, max_tokens_per_micro_batch=1)
    assert split_loss == pytest.approx(loss, rel=1e-5)
    assert gap(split_gradient, gradient) < 1e-5


@pytest.mark.parametrize("fsdp", [False, True])
def test_sorting_is_over_all_processes_and_over_a_whole_eval_set(fsdp):
    def train(_, **more):
        settings = {"loss_type": ["aot", "aot_unpaired", "sft"], "global_batch_size": 5, "beta": 0.5}
        run = trainer(
            "dpo", PAIRS[:6], ref_model=near_reference(), callbacks=[it := GradientWatcher()], **settings, **more
        )
        run.train()
        return torch.cat(it.gradients), run.evaluate(rows("chat pair", 19))["eval_loss"]

    gradients, eval_loss = train(0)
    for found, found_loss in values(2, lambda rank: train(rank, fsdp=fsdp, per_device_eval_batch_size=1)):
        assert gap(found, gradients) < 1e-5
        assert found_loss == pytest.approx(eval_loss, rel=1e-5)


@pytest.mark.parametrize("name", ["simpo", "orpo", "cpo"])
def test_reference_free_losses_follow_their_formulas_and_load_no_reference(name, tmp_path):
    model, pairs, beta, gamma = tiny_model(), token_rows("dpo", 5), 0.7, 0.3
    oracle = copy.deepcopy(model)
    chosen, rejected = (
        [token_log_probs(oracle, row["prompt_ids"] + row[side], len(row["prompt_ids"])) for row in pairs]
        for side in ("chosen_ids", "rejected_ids")
    )

    def odds(answer):
        return answer.mean().exp() / (1 - answer.mean().exp())

    formula = {
        "simpo": lambda w, l: -logsigmoid(beta * w.mean() - beta * l.mean() - gamma),  # noqa: E741
        "orpo": lambda w, l: -beta * logsigmoid(torch.log(odds(w) / odds(l))),  # noqa: E741
        "cpo": lambda w, l: -logsigmoid(beta * w.sum() - beta * l.sum()),  # noqa: E741
    }[name]
    expected = torch.stack(list(map(formula, chosen, rejected))).mean() - (name != "simpo") * torch.cat(chosen).mean()
    expected.backward()

    loss, gradient, forwards = first_step(
        "dpo", pairs, model, loss_type=name, beta=beta, **({"simpo_gamma": gamma} if name == "simpo" else {})
    )
    assert loss == pytest.approx(expected.item(), rel=1e-5)
    assert gap(gradient, torch.cat([weight.grad.flatten() for weight in oracle.parameters()])) < 1e-5
    assert (len(forwards.calls), (tmp_path / "out/reference").exists()) == (1, False)
    with pytest.raises(InputError, match=r"ref_model is not supported: .* needs no reference"):
        trainer("dpo", pairs, ref_model="a name that is never looked up", loss_type=name)


def test_a_callable_is_a_loss_and_each_term_is_logged():
    def doubled(chosen, rejected, args):
        return -2 * logsigmoid(args.beta * (chosen.log_ratio - rejected.log_ratio))

    run = trainer(
        "dpo", PAIRS, ref_model=near_reference(), loss_type=["sigmoid", doubled, "sft"], loss_weights=[1, 3, 0.5]
    )
    run.train()
    [sigmoid], [own], [sft] = (history(run, f"loss/{name}") for name in ("sigmoid", "doubled", "sft"))
    assert (own, history(run)) == (pytest.approx(2 * sigmoid), [pytest.approx(7 * sigmoid + 0.5 * sft)])
    assert "eval_loss/doubled" in run.evaluate(PAIRS)
    with pytest.raises(InputError, match=r"one loss a pair, of shape \(\d,\) here, not one of shape \(\)"):
        trainer("dpo", PAIRS, loss_type=lambda *given: doubled(*given).mean()).train()


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"label_smoothing": 0.1}, "label_smoothing has no effect on sigmoid; it is read by .*robust"),
        (
            {"loss_type": "apo_zero", "f_divergence_type": "js_divergence"},
            "f_divergence_type has no effect on apo_zero",
        ),
        ({"loss_type": ["ipo", "aot"], "f_divergence_type": "forward_kl"}, "cannot be used with aot"),
        ({"f_alpha_divergence_coef": 0.2}, "no effect without f_divergence_type"),
        ({"discopop_tau": 0.1}, "discopop_tau has no effect"),
        ({"simpo_gamma": 1}, "simpo_gamma has no effect"),
        ({"loss_type": "sft", "ld_alpha": 0.5}, "ld_alpha has no effect"),
        ({"ld_alpha": 2}, "at most 1"),
        ({"loss_type": ["sigmoid", "sft"], "use_weighting": True}, "use_weighting cannot be used with sft"),
        ({"loss_type": "exo_pair"}, "needs label_smoothing above 0"),
        ({"loss_type": "robust", "label_smoothing": 0.5}, "below 0.5"),
        ({"loss_type": ["ipo", "sft"], "loss_weights": [1]}, "1 weights, but loss_type has 2"),
        ({"loss_type": "kto"}, "each item one of 'sigmoid'"),
        ({"loss_type": []}, "at least one loss"),
        ({"loss_type": "orpo", "precompute_ref_log_probs": True}, "orpo needs no reference"),
        ({"precompute_ref_batch_size": 0}, "at least 1"),
        ({"sync_ref_model": True, "precompute_ref_log_probs": True}, "cannot be used with sync_ref_model"),
        ({"ref_model_sync_steps": 3}, "no effect without sync_ref_model"),
    ],
)
def test_what_would_have_no_effect_or_no_meaning_is_refused(settings, message):
    with pytest.raises(InputError, match=message):
        DPOConfig(**settings)
