"""The importance correction for a user's sampler, whose probabilities differ a little from the policy's."""

import numpy as np
import torch
from torch import Tensor

from truestep.config.policy import PolicyArguments
from truestep.objective import Sums
from truestep.tasks.policy.padded import Padded


def is_by_token(args: PolicyArguments) -> bool:
    return args.vllm_importance_sampling_mode.startswith("token")


def correction(batch: Padded, args: PolicyArguments, sums: Sums) -> Tensor | None:
    """Give a weight for each token or each completion, if there is a correction, and add its metrics to `sums`."""
    if not (args.vllm_importance_sampling_correction and batch.rollouts[0].needs_pass):
        return None
    if (reported := batch.stored("reported_log_probs")) is None:
        return None
    gaps, of_tokens = (batch.old_log_probs - reported).nan_to_num(0.0), is_by_token(args)
    raw = (gaps if of_tokens else batch.total(gaps)).exp()
    least, most = args.vllm_importance_sampling_clip_min or 0.0, args.vllm_importance_sampling_clip_max or torch.inf
    is_outside, clips = (raw < least) | (raw > most), args.vllm_importance_sampling_mode.endswith("truncate")
    weights = raw.clamp(least, most) if clips else raw.masked_fill(is_outside, 0)

    listed = np.concatenate([it.reported_log_probs for it in batch.rollouts if it.reported_log_probs is not None])
    sums.metrics["sampling/sampling_logp_difference/mean"] = gaps.abs().sum(), int(np.isfinite(listed).sum())
    sums.extremes["sampling/sampling_logp_difference/max"] = gaps.abs().max(), "max"
    sums.metrics["sampling/frac_modified_importance_sampling_ratio"] = batch.metric(is_outside, of_tokens=of_tokens)
    is_padding = batch.mask == 0 if of_tokens else torch.zeros_like(is_outside)
    for kind, values in ("", weights), ("raw_", raw):
        name = f"sampling/{kind}importance_sampling_ratio"
        sums.metrics[f"{name}/mean"] = batch.metric(values, of_tokens=of_tokens)
        sums.extremes[f"{name}/min"] = values.masked_fill(is_padding, torch.inf).min(), "min"
        sums.extremes[f"{name}/max"] = values.masked_fill(is_padding, 0).max(), "max"
    return weights
