"""The plain computation: one sequence at a time, through the model's own forward pass. It uses nothing of truestep."""

import copy

import torch
from torch.nn import functional


def token_log_probs(model, ids, first_trained):
    logits = model(input_ids=torch.tensor([ids]), use_cache=False).logits[0]
    log_probs = -functional.cross_entropy(logits[:-1].float(), torch.tensor(ids[1:]), reduction="none")
    return log_probs[first_trained - 1 :]


def sft_loss(model, rows):
    log_probs = [token_log_probs(model, row["input_ids"], row["labels"].count(-100)) for row in rows]
    return -torch.cat(log_probs).mean() + balancing_loss(model, [row["input_ids"] for row in rows])


def balancing_loss(model, sequences):
    """A mixture of experts' own term, for each sequence alone."""
    if not (coefficient := getattr(model.config, "router_aux_loss_coef", 0)):
        return 0
    terms = [model(input_ids=torch.tensor([ids]), output_router_logits=True).aux_loss for ids in sequences]
    return coefficient * torch.stack(terms).mean()


def dpo_loss(model, reference, rows, beta=0.1):
    def log_ratio(row, side):
        ids, first = row["prompt_ids"] + row[side], len(row["prompt_ids"])
        return (token_log_probs(model, ids, first) - token_log_probs(reference, ids, first).detach()).sum()

    margins = torch.stack([log_ratio(row, "chosen_ids") - log_ratio(row, "rejected_ids") for row in rows])
    sequences = [row["prompt_ids"] + row[side] for row in rows for side in ("chosen_ids", "rejected_ids")]
    return -torch.log(torch.sigmoid(beta * margins)).mean() + balancing_loss(model, sequences)


def loss_and_gradient(model, rows, reference=None):
    model = copy.deepcopy(model)
    loss = sft_loss(model, rows) if reference is None else dpo_loss(model, reference, rows)
    loss.backward()
    return loss.item(), flat_gradient(model)


def flat_gradient(model):
    trained = [weight for weight in model.parameters() if weight.requires_grad]
    return torch.cat([_flat(torch.zeros_like(w) if w.grad is None else w.grad) for w in trained])


def flat_weights(model):
    return torch.cat([_flat(weight) for weight in model.parameters()])


def _flat(tensor):
    whole = tensor.full_tensor() if hasattr(tensor, "full_tensor") else tensor.to_dense()
    return whole.detach().flatten().double().cpu()


def gap(found, expected):
    return ((found - expected).norm() / expected.norm()).item()
