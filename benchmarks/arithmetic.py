"""How much arithmetic a workload needs, and how much the machine can do."""

import time

import torch

from truestep.scoring.products import linear
from truestep.scoring.tree import build_tree


def matmul_rate(device, dtype):
    """FLOP/s: the best of ten short trials, so that a share of it errs on the low side."""
    rates = []
    for rows, inner, columns in [(8192,) * 3] * 10 if device == "cuda" else [(2048,) * 3, (1024, 576, 1536)] * 5:
        left, right = (torch.randn(count, inner, device=device, dtype=dtype) for count in (rows, columns))
        started, count = time.perf_counter(), 0
        while (seconds := time.perf_counter() - started) < 0.2:
            linear(left, right)[0, 0].item()
            count += 1
        rates.append(2 * rows * inner * columns * count / seconds)
    return max(rates)


def necessary_work(model, steps, has_reference):
    """For steps given as lists of token sequences: each prefix once a step, and the head only where it is read."""
    config, head = model.config, model.get_output_embeddings()
    matrices = [it.weight for it in model.modules() if isinstance(it, torch.nn.Linear) and it is not head]

    def per_use(weight):  # a multiply-add forward, one for the input's gradient, and one for the weight's
        return 2 * weight.numel() * (2 + weight.requires_grad + has_reference)

    per_key = 2 * 2 * config.num_hidden_layers * config.num_attention_heads * config.head_dim * (3 + has_reference)
    work = {"flop": 0, "tokens": 0, "nodes": 0}
    for sequences in steps:
        tree = build_tree([sequence.context for sequence in sequences])
        read = {
            node for sequence, path in zip(sequences, tree.paths, strict=True) for node in path[sequence.targets - 1]
        }
        work["flop"] += len(tree) * sum(map(per_use, matrices)) + len(read) * per_use(head.weight)
        work["flop"] += int((tree.depths + 1).sum()) * per_key
        work["tokens"] += sum(map(len, sequences))
        work["nodes"] += len(tree)
    return work
