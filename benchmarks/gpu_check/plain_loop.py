"""The peer where there is no TRL: padded micro-batches through a transformers model, under autocast, with AdamW."""

import torch
from torch.nn import functional
from torch.nn.utils.rnn import pad_sequence
from transformers import AutoModelForCausalLM

BETA = 0.1


def train(folder, steps, method, trial, learning_rate, device, clock):
    """Gives the loss of each step."""
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32).to(device).train()
    if method == "DPO":
        reference = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.bfloat16).to(device).requires_grad_(False)
    if trial.checkpointing:
        model.gradient_checkpointing_enable()
    optimizer = torch.optim.AdamW(model.parameters(), learning_rate, weight_decay=0, fused=True)
    losses = []
    for rows in steps:
        clock.on_step_begin()
        total = 0
        for start in range(0, len(rows), trial.micro_batch):
            batch = _collate(rows[start : start + trial.micro_batch], device)
            if method == "DPO":
                chosen, rejected = (_log_probs(model, *batch) - _log_probs(reference, *batch)).view(-1, 2).T
                loss = -functional.logsigmoid(BETA * (chosen - rejected)).sum() / len(rows)
            else:
                loss = -_log_probs(model, *batch).sum() / sum(len(row.answers[0]) for row in rows)
            loss.backward()
            total += loss.detach()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        losses.append(total.item())
        clock.on_step_end()
    return losses


def _collate(rows, device):
    parts = [(row.prompt, answer) for row in rows for answer in row.answers]
    ids = [torch.tensor(prompt + answer) for prompt, answer in parts]
    targets = [torch.tensor([-100] * (len(prompt) - 1) + answer + [-100]) for prompt, answer in parts]
    return [pad_sequence(it, True, fill).to(device) for it, fill in [(ids, 0), (targets, -100)]]


def _log_probs(model, ids, targets):
    """Of each sequence's answer. Padding comes last, so causal attention needs no mask for it."""
    with torch.autocast(ids.device.type, torch.bfloat16):
        logits = model(input_ids=ids, use_cache=False).logits
    losses = functional.cross_entropy(logits.flatten(0, 1).float(), targets.flatten(), reduction="none")
    return -losses.view_as(targets).sum(dim=1)
