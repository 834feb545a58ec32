"""Gathers how to sample from the settings, `generation_kwargs` and the model's own generation config."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from transformers import PreTrainedTokenizerBase

from truestep.config.generation import HONOURED, NEUTRAL, problems_of
from truestep.config.sampling import SamplingArguments
from truestep.errors import InputError
from truestep.models.generation import positions_of
from truestep.models.parts import base_model_of, tokenizer_of, uncompiled
from truestep.scoring.scorer import Scorer


@dataclass(frozen=True, kw_only=True)
class Rules:
    """The options have the names and the meanings that `generate` gives them."""

    max_new_tokens: int
    positions: int | None = None
    """The most tokens in a prompt and its completion together."""
    loss_temperature: float = 1.0
    """That of the log-probs, which `generation_kwargs` does not change."""
    do_sample: bool = True
    min_new_tokens: int = 0
    temperature: float = 1.0
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0
    typical_p: float = 1.0
    epsilon_cutoff: float = 0.0
    eta_cutoff: float = 0.0
    repetition_penalty: float = 1.0
    no_repeat_ngram_size: int = 0
    eos_token_id: Sequence[int] = ()
    stop_strings: Sequence[str] = ()
    suppress_tokens: Sequence[int] = ()
    begin_suppress_tokens: Sequence[int] = ()
    bad_words_ids: Sequence[Sequence[int]] = ()
    sequence_bias: Sequence[tuple[Sequence[int], float]] = ()
    tokenizer: PreTrainedTokenizerBase | None = None

    def room_after(self, prompt_length: int) -> int:
        """Return the most tokens that a completion of such a prompt may have."""
        return min(self.max_new_tokens, self.positions - prompt_length) if self.positions else self.max_new_tokens


def rules_for(scorer: Scorer, args: SamplingArguments, tokenizer: Any, say: Callable[[str], None]) -> Rules:
    """`generation_kwargs` comes first, then the settings. As in TRL, the model's config fills in what those leave."""
    model, tokenizer, given = base_model_of(uncompiled(scorer.model)), tokenizer_of(tokenizer), args.generation_kwargs
    config, positions = getattr(model, "generation_config", None), positions_of(model)
    options: dict[str, Any] = {"temperature": args.temperature, "top_k": max(0, args.top_k or 0), "top_p": args.top_p}
    options |= {"repetition_penalty": args.repetition_penalty, "max_new_tokens": args.max_completion_length}
    options |= {"do_sample": True, "eos_token_id": None} | ({} if args.min_p is None else {"min_p": args.min_p})
    options |= {name: it for name, it in (given or {}).items() if name in HONOURED}
    options = _inherited(config, options, say) | options
    options = {name: it for name, it in options.items() if it is not None}

    if not options.setdefault("max_new_tokens", positions):
        raise InputError(f"Set max_completion_length: {type(model).__name__} names no limit to its positions.")
    if isinstance(bias := options.get("sequence_bias"), Mapping):
        options["sequence_bias"] = list(bias.items())
    options |= {name: _listed(options.get(name)) for name in ("eos_token_id", "stop_strings", "suppress_tokens")}
    if options["stop_strings"] and tokenizer is None:
        raise InputError("stop_strings needs a tokenizer. Pass it as processing_class.")
    size = scorer.head.vocabulary_size
    _check_tokens(options, size)
    stops = [*_listed(getattr(config, "eos_token_id", None)), *_listed(getattr(tokenizer, "eos_token_id", None))]
    options["eos_token_id"] += [it for it in stops if 0 <= it < size]
    if scorer.images:  # its placeholder would be a token without an image
        options["suppress_tokens"] += [it for it in _listed(getattr(model.config, "image_token_id", None)) if it < size]
    return Rules(**options, positions=positions, loss_temperature=args.temperature, tokenizer=tokenizer)


def _inherited(config: object, options: Mapping[str, Any], say: Callable[[str], None]) -> dict[str, Any]:
    own = {name: it for name in (*HONOURED, *NEUTRAL) if (it := getattr(config, name, None)) and name not in options}
    left = [name for name, it in own.items() if any(problems_of({name: it}))]
    taken = {name: it for name, it in own.items() if name in HONOURED and name not in left}
    if taken := {name: it for name, it in taken.items() if it != getattr(Rules, name)}:
        say(f"Sampling takes {', '.join(taken)} from the model's generation config.")
    if left:
        say(f"Sampling does not apply {', '.join(left)} of the model's generation config.")
    return taken


def _check_tokens(options: Mapping[str, Any], size: int) -> None:
    named = {name: options.get(name, ()) for name in ("eos_token_id", "suppress_tokens", "begin_suppress_tokens")}
    named["bad_words_ids"] = [token for phrase in options.get("bad_words_ids", ()) for token in phrase]
    named["sequence_bias"] = [token for phrase, _ in options.get("sequence_bias", ()) for token in phrase]
    for name, tokens in named.items():
        if max(tokens, default=0) >= size:
            raise InputError(f"{name} has the token id {max(tokens)}, but the model has only {size:,} tokens.")


def _listed(values: Any) -> list[Any]:
    return [] if values is None else list(values) if isinstance(values, list | tuple) else [values]
