"""FlashAttention's documented interface, computed plainly, behind transformers' real wrapper."""

from itertools import pairwise

import torch
from transformers import modeling_flash_attention_utils as wrapper


def install(monkeypatch, aligns_at_the_end=True):
    """Returns a list that gets the number of keys of each call on sequences of varying length."""
    calls = []

    def of_one_length(q, k, v, dropout_p=0.0, softmax_scale=None, causal=False, window_size=(-1, -1), softcap=0.0):
        assert causal
        assert q.dtype == k.dtype == v.dtype == torch.bfloat16
        k, v = (it.repeat_interleave(q.shape[2] // k.shape[2], dim=2) for it in (k, v))
        with torch.autocast("cpu", enabled=False):
            scores = torch.einsum("bqhd,bkhd->bhqk", q.float(), k.float()) * softmax_scale
            scores = softcap * torch.tanh(scores / softcap) if softcap else scores
            distance = torch.arange(q.shape[1])[:, None] - torch.arange(k.shape[1])
            distance += (k.shape[1] - q.shape[1]) * aligns_at_the_end  # as it has since version 2.1
            is_hidden = (distance < 0) | ((distance > window_size[0]) & (window_size[0] >= 0))
            weights = scores.masked_fill(is_hidden, -torch.inf).softmax(dim=-1)
            return torch.einsum("bhqk,bkhd->bqhd", weights, v.float()).to(q.dtype).contiguous()

    def of_varying_length(
        q, k, v, cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k,
        dropout_p=0.0, softmax_scale=None, causal=False, window_size=(-1, -1), softcap=0.0,
    ):  # fmt: skip
        assert (cu_seqlens_q.diff().max(), cu_seqlens_k.diff().max()) == (max_seqlen_q, max_seqlen_k)
        assert cu_seqlens_q.dtype == cu_seqlens_k.dtype == torch.int32
        calls.append(len(k))
        options = dropout_p, softmax_scale, causal, window_size, softcap
        parts = zip(pairwise(cu_seqlens_q.tolist()), pairwise(cu_seqlens_k.tolist()), strict=True)
        return torch.cat(
            [of_one_length(q[None, a:b], k[None, c:d], v[None, c:d], *options)[0] for (a, b), (c, d) in parts]
        )

    kernels = of_one_length, of_varying_length, None, wrapper._pad_input, wrapper._unpad_input
    for name in ("_loaded_implementation", "_flash_fn", "_flash_varlen_fn", "_process_flash_kwargs_fn"):
        monkeypatch.setattr(wrapper, name, None)
    monkeypatch.setattr(wrapper, "_lazy_imports", lambda name, *_, **__: {"flash_attention_2": kernels}[name])
    return calls
