"""A GPU's attention kernels on the CPU, so that all the code around them runs."""

import inspect
from itertools import pairwise

import torch
from torch.nn.attention import flex_attention
from torch.nn.attention.varlen import varlen_attn

from truestep.scoring import attention, flash, flex, kernel_check


def plain_varlen_attn(*given, **named):
    """What torch documents of `varlen_attn`, computed plainly. It takes what the installed one takes."""
    bound = inspect.signature(varlen_attn).bind(*given, **named)
    bound.apply_defaults()
    query, key, value, query_bounds, key_bounds, most_queries, most_keys = given
    (left, right), group = bound.arguments["window_size"], query.shape[1] // key.shape[1]
    assert query.dtype == key.dtype == value.dtype in (torch.bfloat16, torch.float16)
    assert query_bounds.dtype == key_bounds.dtype == torch.int32
    assert (query_bounds.diff().max(), key_bounds.diff().max(), right) == (most_queries, most_keys, 0)
    assert group == 1 or bound.arguments.get("enable_gqa", True)
    outputs = []
    for (a, b), (c, d) in zip(pairwise(query_bounds.tolist()), pairwise(key_bounds.tolist()), strict=True):
        keys, values = (it[c:d].float().repeat_interleave(group, dim=1) for it in (key, value))
        distance = torch.arange(a - b, 0)[:, None] - torch.arange(c - d, 0)
        with torch.autocast("cpu", enabled=False):
            scores = torch.einsum("qhd,khd->hqk", query[a:b].float(), keys) * bound.arguments["scale"]
            scores = scores.masked_fill((distance < 0) | ((distance > left) & (left >= 0)), -torch.inf)
            outputs.append(torch.einsum("hqk,khd->qhd", scores.softmax(dim=-1), values))
    return torch.cat(outputs).to(query.dtype)


def plain_flex_attention(query, key, value, score_mod, block_mask, scale, enable_gqa, return_aux):
    """The same for FlexAttention, which has no backward pass on a CPU. It leaves out the rows that see nothing."""
    count = int(block_mask.mask_mod(0, 0, *[torch.arange(query.shape[2])] * 2).sum())
    keys, values = (it[:, :, :count].float().repeat_interleave(query.shape[1] // it.shape[1], 1) for it in (key, value))
    sees = block_mask.mask_mod(0, 0, torch.arange(count)[:, None], torch.arange(count))
    with torch.autocast("cpu", enabled=False):
        scores = query[:, :, :count].float() @ keys.mT * scale
        scores = (score_mod(scores, 0, 0, 0, 0) if score_mod else scores).masked_fill(~sees, -torch.inf)
        output = (scores.softmax(dim=-1) @ values).to(query.dtype)
    return (output, flex_attention.AuxOutput(lse=scores.logsumexp(dim=-1))) if return_aux else output


def install(monkeypatch, varlen=plain_varlen_attn, flex_kernel=plain_flex_attention):
    """Has the CPU choose kernels as a GPU does. Returns a list that gets the name of each kernel that is called."""
    calls = []
    monkeypatch.setattr(flash, "varlen_attn", lambda *a, **k: calls.append("varlen_attn") or varlen(*a, **k))
    monkeypatch.setattr(flex, "compiled_kernel", lambda: calls.append("flex_attention") or flex_kernel)
    monkeypatch.setattr(kernel_check, "_verdicts", {})
    monkeypatch.setattr(attention, "is_a_gpu", lambda _: True)
    return calls
