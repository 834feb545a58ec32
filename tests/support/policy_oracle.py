"""GRPO and RLOO as their papers have them: plain torch, one sequence at a time. It uses nothing of truestep."""

import copy
import math
import statistics
from dataclasses import dataclass
from types import SimpleNamespace

import torch

from support.oracle import balancing_loss, flat_gradient

# Tiny random models would hardly ever end on EOS alone, so tests give them these as their generation config's.
ENDS = range(1, 60)
_TIE = 1e-5  # a group's first tokens have one entropy, but for rounding
DEFAULTS = {
    **{"temperature": 1.0, "epsilon": 0.2, "epsilon_high": None, "delta": None, "beta": 0.0, "loss_type": "dapo"},
    **{"importance_sampling_level": "token", "use_bias_correction_kl": True, "mask_truncated_completions": False},
    **{"scale_rewards": "group", "multi_objective_aggregation": "sum_then_normalize", "reward_weights": None},
    **{"sapo_temperature_pos": 1.0, "sapo_temperature_neg": 1.05},
    **{"vespo_k_pos": 2.0, "vespo_lambda_pos": 3.0, "vespo_k_neg": 3.0, "vespo_lambda_neg": 2.0},
    **{"top_entropy_quantile": 1.0, "off_policy_mask_threshold": None, "entropy_coef": 0.0},
    **{"use_adaptive_entropy": False, "entropy_target": 0.2, "entropy_coef_delta": 0.005},
    **{"entropy_coef_min": 0.0, "entropy_coef_max": 1.0},
    **{"sync_ref_model": False, "ref_model_mixup_alpha": 0.6, "ref_model_sync_steps": 512},
    **{"vllm_importance_sampling_correction": True, "vllm_importance_sampling_mode": "sequence_mask"},
    **{"vllm_importance_sampling_clip_min": None, "vllm_importance_sampling_clip_max": 3.0},
    **{"normalize_advantages": False, "reward_clip_range": None},
}


@dataclass
class Sample:
    """A completion, with its score from each reward function by name."""

    prompt: list[int]
    ids: list[int]
    scores: dict[str, float | None]
    env_mask: list[int] | None = None
    logprobs: list[float | None] | None = None  # a foreign sampler's
    is_foreign: bool = False
    turns: list["Sample"] | None = None  # whose tokens, joined, are `ids`

    @property
    def is_truncated(self):
        return self.ids[-1] not in ENDS

    @property
    def written(self):
        return torch.tensor(self.env_mask or [1] * len(self.ids), dtype=torch.bool)


def scored(model, sample, temperature=1.0):
    """The log-probability of each token of the completion, and the entropy there."""
    if sample.turns:
        return tuple(map(torch.cat, zip(*(scored(model, it, temperature) for it in sample.turns), strict=True)))
    logits = model(input_ids=torch.tensor([sample.prompt + sample.ids]), use_cache=False).logits[0]
    every = (logits[len(sample.prompt) - 1 : -1].double() / temperature).log_softmax(-1)
    return every[range(len(sample.ids)), sample.ids], -(every.exp() * every).sum(-1)


def _known(values):
    return [it for it in values if it is not None]


def _mean(values):
    return statistics.fmean(known) if (known := _known(values)) else None


def _deviation(values):
    if len(values) == 1:  # as in an evaluation with one completion a prompt
        return 0
    return statistics.stdev(known) if len(known := _known(values)) > 1 else None


def _standardised(values):
    mean, deviation = _mean(values), _deviation(values)
    return [None if None in (it, deviation) else (it - mean) / (deviation + 1e-4) for it in values]


def _in_groups(values, size):
    return [values[start : start + size] for start in range(0, len(values), size)]


class PlainGRPO:
    """`receive` takes a generation batch, and `step` trains on some of it with SGD."""

    defaults = DEFAULTS

    def __init__(self, model, reference=None, **settings):
        self.model, self.reference = copy.deepcopy(model), copy.deepcopy(reference or model)
        self.args = args = SimpleNamespace(**self.defaults | settings)
        if args.epsilon_high is None:
            args.epsilon_high = 5.0 if args.loss_type == "cispo" else args.epsilon
        self.steps, self.tokens_seen, self.entropy_coef, self.last_entropy = 0, 0, args.entropy_coef, math.inf

    def receive(self, batch):
        """Return the metrics of the generation batch, with None for one that is undefined."""
        args, self.batch = self.args, batch
        self.trained = [it.written & (not (args.mask_truncated_completions and it.is_truncated)) for it in batch]
        with torch.no_grad():
            self.old, self.old_entropies = zip(*(scored(self.model, it, args.temperature) for it in batch), strict=True)
            self.ref = [scored(self.reference, it, args.temperature)[0] if args.beta else None for it in batch]
        self.columns = {name: [it.scores[name] for it in batch] for name in batch[0].scores}
        rewards, lengths = self.weighted(self.columns.values()), [int(it.written.sum()) for it in batch]
        metrics = {"reward": _mean(rewards), "reward_std": _deviation(rewards)}
        for name, column in self.columns.items():
            metrics |= {f"rewards/{name}/mean": _mean(column), f"rewards/{name}/std": _deviation(column)}
        ended = [length for length, it in zip(lengths, batch, strict=True) if not it.is_truncated]
        for name, of in (("mean", statistics.fmean), ("min", min), ("max", max)):
            metrics[f"completions/{name}_length"] = of(lengths)
            metrics[f"completions/{name}_terminated_length"] = of(ended) if ended else None
        metrics["completions/clipped_ratio"] = 1 - len(ended) / len(batch)
        self.advantages = [it or 0.0 for it in self.advantages_of(rewards, metrics)]
        return metrics

    def weighted(self, columns):
        weights = self.args.reward_weights or [1] * len(self.columns)
        rows = zip(*columns, strict=True)
        terms = [[weight * it for weight, it in zip(weights, row, strict=True) if it is not None] for row in rows]
        return [sum(it) if it else None for it in terms]

    def advantages_of(self, rewards, metrics):
        args = self.args
        if args.multi_objective_aggregation == "normalize_then_sum":
            columns = [_in_groups(column, args.num_generations) for column in self.columns.values()]
            sums = self.weighted([[it for group in column for it in _standardised(group)] for column in columns])
            sums = [None if reward is None else it or 0.0 for it, reward in zip(sums, rewards, strict=True)]
            metrics["frac_reward_zero_std"] = float(_deviation(sums) == 0)
            return _standardised(sums)
        advantages, deviations = [], []
        for group in _in_groups(rewards, args.num_generations):
            deviations.append(deviation := _deviation(rewards if args.scale_rewards == "batch" else group))
            scale = 1 if args.scale_rewards in ("none", False) else math.inf if deviation is None else deviation + 1e-4
            is_flat = len(set(_known(group))) < 2
            advantages += [None if it is None or is_flat else (it - _mean(group)) / scale for it in group]
        metrics["frac_reward_zero_std"] = deviations.count(0) / len(deviations)
        return advantages

    def step(self, places):
        """Return the gradient and the metrics of a step on these completions of the batch."""
        args = self.args
        self.model.zero_grad()
        loss, metrics = self.loss(places)
        loss.backward()
        gradient = flat_gradient(self.model)
        torch.optim.SGD(self.model.parameters(), args.learning_rate).step()
        self.steps += 1
        samples = [self.batch[place] for place in places]
        self.tokens_seen += sum(len(turn.prompt + turn.ids) for it in samples for turn in it.turns or [it])
        metrics["num_tokens"] = self.tokens_seen
        if args.use_adaptive_entropy:
            self.last_entropy = self.bonus_entropy
            self.entropy_coef = (
                min(self.entropy_coef + args.entropy_coef_delta, args.entropy_coef_max)
                if self.last_entropy <= args.entropy_target
                else max(self.entropy_coef - args.entropy_coef_delta, args.entropy_coef_min)
            )
        if "policy_loss" in metrics:
            metrics["entropy_coef"] = self.entropy_coef
        if args.sync_ref_model and self.steps % args.ref_model_sync_steps == 0:
            for old, new in zip(self.reference.parameters(), self.model.parameters(), strict=True):
                old.data.lerp_(new.data, args.ref_model_mixup_alpha)
        return gradient, metrics

    def loss(self, places):
        args, completions = self.args, [self.trained_part(place) for place in places]
        entropies = torch.cat([it.entropies for it in completions])
        shown = [self.shown_part(*it) for it in zip(places, completions, strict=True)]
        known = torch.cat([it.entropies for it in shown])
        metrics = {"entropy": known.mean().item()} if len(known) else {}
        is_bounded = args.top_entropy_quantile < 1 and len(entropies)
        least_entropy = entropies.quantile(1 - args.top_entropy_quantile).item() - _TIE if is_bounded else -math.inf
        loss = 0
        for it in completions:
            loss = loss + self.token_losses(it, it.entropies >= least_entropy).sum() / self.divisor(it, completions)
        metrics |= self.figures(shown)
        if args.entropy_coef or args.use_adaptive_entropy:
            metrics["policy_loss"], bonus = loss.item(), entropies[entropies >= least_entropy].mean()
            self.bonus_entropy = bonus.item()
            if not args.use_adaptive_entropy or self.last_entropy <= args.entropy_target:
                loss = loss - self.entropy_coef * bonus
        loss = loss + balancing_loss(self.model, [self.batch[it].prompt + self.batch[it].ids for it in places])
        return loss, metrics | {"loss": loss.item()}

    def trained_part(self, place):
        """What a loss reads of a completion, at its trained tokens alone."""
        sample, kept = self.batch[place], self.trained[place]
        log_probs, entropies = (it[kept] for it in scored(self.model, sample, self.args.temperature))
        old, foreign = self.old[place][kept], None
        if sample.logprobs is not None:
            foreign = torch.tensor([math.nan if it is None else it for it in sample.logprobs], dtype=torch.double)[kept]
        return SimpleNamespace(
            **{"log_probs": log_probs, "entropies": entropies, "old": old, "foreign": foreign},
            **{"log_w": log_probs - old, "advantage": self.advantages[place], "length": len(log_probs)},
            ref=self.ref[place][kept] if self.args.beta else None,
        )

    def shown_part(self, place, it):
        """What the metrics read. A completion without a gradient gets no pass, and so counts as it was when sampled."""
        args, has_router = self.args, getattr(self.model.config, "router_aux_loss_coef", 0)
        has_kl_term = args.beta and not isinstance(self, PlainRLOO)
        if it.advantage or has_kl_term or args.entropy_coef or args.use_adaptive_entropy or has_router:
            return it
        entropies = self.old_entropies[place][self.trained[place]]
        if args.top_entropy_quantile < 1:  # for which all are scored
            entropies = it.entropies
        elif self.batch[place].is_foreign and not args.beta:  # for which nothing is scored
            entropies = entropies[:0]
        return SimpleNamespace(**vars(it) | {"log_w": it.log_w * 0, "entropies": entropies, "foreign": None})

    def w(self, it):
        """One ratio a token, or one for the completion."""
        if self.args.importance_sampling_level == "sequence":
            return (it.log_w.sum(0, keepdim=True) / max(1, it.length)).exp()
        return it.log_w.exp()

    def clipped(self, w, advantage):
        args = self.args
        bounded = w if args.delta is None else w.clamp(max=args.delta)
        return -torch.minimum(bounded * advantage, w.clamp(1 - args.epsilon, 1 + args.epsilon_high) * advantage)

    def correction(self, it):
        """The policy's probability over a foreign sampler's, before and after its bounds. None if not applied."""
        args = self.args
        if it.foreign is None or not args.vllm_importance_sampling_correction:
            return None, None
        level, treatment = args.vllm_importance_sampling_mode.split("_")
        differences = (it.old - it.foreign).nan_to_num(0)
        raw = (differences if level == "token" else differences.sum(0, keepdim=True)).exp()
        bounded = raw.clamp(args.vllm_importance_sampling_clip_min or 0, args.vllm_importance_sampling_clip_max)
        return raw, bounded if treatment == "truncate" else raw * (bounded == raw)

    def vespo_weight(self, it):
        args, correction = self.args, self.correction(it)[1]
        correction = torch.ones(1) if correction is None else correction
        kept = (correction > 0).expand(it.length)
        whole = (it.log_w[kept].sum().exp() * correction[correction > 0].prod()).item()
        sign = "pos" if it.advantage >= 0 else "neg"
        power, rate = getattr(args, f"vespo_k_{sign}"), getattr(args, f"vespo_lambda_{sign}")
        return whole**power * math.exp(rate * (1 - whole)), kept

    def kl(self, it):
        difference = it.ref - it.log_probs
        return (difference.exp() - difference - 1) * (it.log_w.exp() if self.args.use_bias_correction_kl else 1)

    def token_losses(self, it, is_uncertain):
        args, w, advantage = self.args, self.w(it), it.advantage
        if args.loss_type == "cispo":
            losses = -w.detach().clamp(max=args.epsilon_high) * advantage * it.log_probs
        elif args.loss_type == "sapo":
            tau = args.sapo_temperature_pos if advantage > 0 else args.sapo_temperature_neg
            losses = -advantage * 4 / tau * torch.sigmoid(tau * (w - 1))
        elif args.loss_type == "vespo":
            weight, kept = self.vespo_weight(it)
            losses = -weight * advantage * it.log_probs * kept
        else:
            losses = self.clipped(w, advantage)
        losses = losses.expand(it.length) * is_uncertain
        if args.loss_type != "vespo" and (correction := self.correction(it)[1]) is not None:
            losses = losses * correction
        if args.off_policy_mask_threshold is not None and advantage < 0:
            drift = ((it.old if it.foreign is None else it.foreign) - it.log_probs).nan_to_num(0).mean()
            losses = losses * (drift <= args.off_policy_mask_threshold)
        return losses + args.beta * self.kl(it) if args.beta else losses

    def divisor(self, it, completions):
        count, kind = len(completions), self.args.loss_type
        if kind in ("grpo", "sapo"):
            return max(1, it.length) * count
        if kind in ("dr_grpo", "luspo"):
            return count * (self.args.max_completion_length if kind == "dr_grpo" else 1)
        if kind == "bnpo":
            return max(1, sum(other.length for other in completions))
        return max(1, sum(int(mask.sum()) for mask in self.trained)) * count / len(self.batch)

    def figures(self, completions):
        args, metrics = self.args, self.correction_figures(completions)
        if not any(it.length for it in completions):
            return metrics
        if args.beta:
            metrics["kl"] = torch.cat([self.kl(it) for it in completions]).mean().item()
        if args.loss_type == "cispo":
            above = [(self.w(it) > args.epsilon_high) & (it.advantage > 0) for it in completions]
            metrics["cispo_clip_ratio"] = torch.cat(above).double().mean().item()
        elif args.loss_type == "vespo":
            metrics["vespo/phi_seq_mean"] = statistics.fmean(self.vespo_weight(it)[0] for it in completions)
        elif args.loss_type != "sapo":
            metrics |= self.clip_figures(completions)
        return metrics

    def clip_figures(self, completions):
        args = self.args
        low = [((self.w(it) < 1 - args.epsilon) & (it.advantage < 0)).double() for it in completions]
        high = [((self.w(it) > 1 + args.epsilon_high) & (it.advantage > 0)).double() for it in completions]
        figures = {
            "low_mean": torch.cat(low).mean(),
            "high_mean": torch.cat(high).mean(),
            "region_mean": torch.cat(low).mean() + torch.cat(high).mean(),
            "low_min": min(it.mean() for it in low if len(it)),
            "high_max": max(it.mean() for it in high if len(it)),
        }
        return {f"clip_ratio/{name}": it.item() for name, it in figures.items()}

    def correction_figures(self, completions):
        if not (completions := [it for it in completions if self.correction(it)[0] is not None]):
            return {}
        raw, used = map(torch.cat, zip(*map(self.correction, completions), strict=True))
        differences = torch.cat([(it.old - it.foreign).abs() for it in completions])
        differences = differences[~differences.isnan()]
        figures = {f"sampling_logp_difference/{name}": getattr(differences, name)() for name in ("mean", "max")}
        for name in ("min", "mean", "max"):
            figures[f"importance_sampling_ratio/{name}"] = getattr(used, name)()
            figures[f"raw_importance_sampling_ratio/{name}"] = getattr(raw, name)()
        figures["frac_modified_importance_sampling_ratio"] = (raw != used).double().mean()
        return {f"sampling/{name}": it.item() for name, it in figures.items()}


class PlainRLOO(PlainGRPO):
    """A completion is one action: its KL is part of its reward, and it has one ratio."""

    defaults = DEFAULTS | {"beta": 0.05}

    def advantages_of(self, rewards, metrics):
        args = self.args
        if args.reward_clip_range:
            low, high = args.reward_clip_range
            rewards = [None if it is None else min(max(it, low), high) for it in rewards]
        deviations = map(_deviation, _in_groups(rewards, args.num_generations))
        metrics["frac_reward_zero_std"] = statistics.fmean(it == 0 for it in deviations)
        if args.beta:
            kls = [(old - ref)[kept] for old, ref, kept in zip(self.old, self.ref, self.trained, strict=True)]
            metrics["kl"] = torch.cat(kls).mean().item() if any(map(len, kls)) else None
            penalties = [args.beta * it.sum().item() for it in kls]
            rewards = [None if it is None else it - less for it, less in zip(rewards, penalties, strict=True)]
        advantages, groups = [], _in_groups(rewards, args.num_generations)
        for group in groups:
            baselines = [_mean(group[:number] + group[number + 1 :]) for number in range(len(group))]
            advantages += [None if None in pair else pair[0] - pair[1] for pair in zip(group, baselines, strict=True)]
        return _standardised(advantages) if args.normalize_advantages else advantages

    def w(self, it):
        return it.log_w.sum(0, keepdim=True).exp()

    def token_losses(self, it, is_uncertain):
        if (correction := self.correction(it)[1]) is None:
            return self.clipped(self.w(it), it.advantage)
        if self.args.vllm_importance_sampling_mode.startswith("sequence"):
            return self.clipped(self.w(it), it.advantage) * correction
        # The same ratio, but with each token's part of its gradient weighted.
        weighted = (correction * it.log_probs).sum()
        return self.clipped(self.w(it).detach() * (weighted - weighted.detach()).exp(), it.advantage)

    def divisor(self, it, completions):
        return len(completions)

    def figures(self, completions):
        return self.clip_figures(completions) | self.correction_figures(completions)
