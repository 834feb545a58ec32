"""KTO as its paper has it, in plain torch, and short ways to run truestep's."""

import copy
import inspect

import torch

from support.models import tiny_model
from support.oracle import balancing_loss, flat_gradient, token_log_probs
from support.runs import PLAIN, GradientWatcher
from support.text import token_rows, tokenizer
from truestep import KTOConfig, KTOTrainer


def labelled_rows(count, seed=0):
    """Tokenised rows with distinct prompts, of which two in three are good."""
    return [
        {"prompt_ids": [*it["prompt_ids"], 100 + number], "completion_ids": it["chosen_ids"], "label": number % 3 > 0}
        for number, it in enumerate(token_rows("dpo", count, seed))
    ]


def worse_reference(family="llama"):
    """A reference with sharper logits, under which any answer is less likely. So the KL estimate is above 0."""
    model = tiny_model(family, seed=1)
    with torch.no_grad():
        model.get_output_embeddings().weight.mul_(2)
    return model


def build(data, model=None, kind=KTOTrainer, **options):
    """Options go to the trainer if it takes them, and otherwise to its settings."""
    arguments = {"processing_class": tokenizer()}
    arguments |= {name: options.pop(name) for name in inspect.signature(KTOTrainer).parameters if name in options}
    args = KTOConfig(options.pop("output_dir", "out"), **(PLAIN | {"overwrite_output_dir": True} | options))
    return kind(tiny_model() if model is None else model, args=args, train_dataset=data, **arguments)


def trained(data, model=None, **options):
    """The finished trainer, and the gradient of each step."""
    run = build(data, model, callbacks=[watcher := GradientWatcher()], **options)
    run.train()
    return run, watcher.gradients


def plain_step(model, reference, step, *, beta=0.1, weights=(1, 1), mismatches=None):
    """The loss and the metrics of these rows. `mismatches` lists (row asked, row answered); by default, a ring."""

    def log_probs(of, asked, answered):
        prompt = asked["prompt_ids"]
        return token_log_probs(of, prompt + answered["completion_ids"], len(prompt)).sum()

    def log_ratio(asked, answered):
        return log_probs(model, asked, answered) - log_probs(reference, asked, answered).detach()

    mismatches = [(place, place - 1) for place in range(len(step))] if mismatches is None else mismatches
    kl = max(0, sum(log_ratio(step[i], step[j]).item() for i, j in mismatches) / max(1, len(mismatches)))
    losses, metrics = [], {"kl": kl}
    for side, label, weight in (("chosen", True, weights[0]), ("rejected", False, weights[1])):
        if own := [row for row in step if row["label"] == label]:
            ratios = torch.stack([log_ratio(row, row) for row in own])
            values = weight * torch.sigmoid(beta * (ratios - kl if label else kl - ratios))
            losses.append((weight - values) * torch.tensor([row.get("w", 1) for row in own]))
            metrics[f"rewards/{side}"] = beta * ratios.mean().item()
            metrics[f"logps/{side}"] = sum(log_probs(model, row, row).item() for row in own) / len(own)
    if len(losses) == 2:
        metrics["rewards/margins"] = metrics["rewards/chosen"] - metrics["rewards/rejected"]
    loss = torch.cat(losses).mean() + balancing_loss(model, [it["prompt_ids"] + it["completion_ids"] for it in step])
    return loss, metrics | {"loss": loss.item()}


def plain_run(model, reference, steps, **options):
    """The gradient and the metrics of each step, under SGD."""
    model, gradients, log = copy.deepcopy(model), [], []
    for step in steps:
        model.zero_grad()
        loss, metrics = plain_step(model, reference, step, **({"mismatches": []} if len(step) == 1 else {}) | options)
        loss.backward()
        gradients.append(flat_gradient(model))
        log.append(metrics)
        torch.optim.SGD(model.parameters(), PLAIN["learning_rate"]).step()
    return gradients, log
