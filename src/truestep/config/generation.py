"""Checks `generation_kwargs`: each option is honoured, named as without effect, or refused by name."""

from collections.abc import Callable, Iterator, Mapping
from numbers import Integral, Real
from typing import Any

from truestep.errors import suggestion

_Check = tuple[Callable[[Any], bool], str]


def _is_count(value: Any) -> bool:
    return isinstance(value, Integral) and not isinstance(value, bool) and int(value) >= 0


def _is_number(value: Any) -> bool:
    return isinstance(value, Real) and not isinstance(value, bool) and value == value


def _are(check: Callable[[Any], bool], values: Any) -> bool:
    return isinstance(values, list | tuple) and all(map(check, values))


def _is_phrase(value: Any) -> bool:
    return _are(_is_count, value) and len(value) > 0


def _is_bias(pair: Any) -> bool:
    return isinstance(pair, list | tuple) and len(pair) == 2 and _is_phrase(pair[0]) and _is_number(pair[1])


def _is_text(value: Any) -> bool:
    return isinstance(value, str) and value != ""


_COUNT: _Check = _is_count, "a whole number from 0"
_POSITIVE: _Check = (lambda it: _is_number(it) and 0 < it < float("inf")), "a number above 0"
_SHARE: _Check = (lambda it: _is_number(it) and 0 < it <= 1), "a number above 0 and at most 1"
_CUTOFF: _Check = (lambda it: _is_number(it) and 0 <= it < 1), "a number from 0 and below 1"
_TOKENS: _Check = (lambda it: _are(_is_count, it)), "a list of token ids"

HONOURED: dict[str, _Check] = {
    "do_sample": (lambda it: isinstance(it, bool), "True or False"),
    "max_new_tokens": (lambda it: _is_count(it) and it > 0, "a whole number from 1"),
    "min_new_tokens": _COUNT,
    "temperature": _POSITIVE,
    "top_k": _COUNT,
    "top_p": _SHARE,
    "min_p": (lambda it: _is_number(it) and 0 <= it <= 1, "a number from 0 to 1"),
    "typical_p": _SHARE,
    "epsilon_cutoff": _CUTOFF,
    "eta_cutoff": _CUTOFF,
    "repetition_penalty": _POSITIVE,
    "no_repeat_ngram_size": _COUNT,
    "eos_token_id": (lambda it: _is_count(it) or _are(_is_count, it), "a token id or a list of them"),
    "stop_strings": (lambda it: _is_text(it) or _are(_is_text, it), "a text or a list of texts, none of them empty"),
    "suppress_tokens": _TOKENS,
    "begin_suppress_tokens": _TOKENS,
    "bad_words_ids": (lambda it: _are(_is_phrase, it), "a list of lists of token ids"),
    "sequence_bias": (
        lambda it: _are(_is_bias, list(it.items()) if isinstance(it, Mapping) else it),
        "a list of pairs, each of a list of token ids and a number",
    ),
}
"""For each option, its check and what that asks for. None turns any of them off."""

_WITHOUT_EFFECT = {
    *("pad_token_id", "bos_token_id", "use_cache", "cache_implementation", "cache_config", "compile_config"),
    *("disable_compile", "renormalize_logits", "low_memory", "prefill_chunk_size", "max_length"),
}
NEUTRAL: dict[str, object] = {
    **dict.fromkeys(["num_beams", "num_return_sequences", "length_penalty", "guidance_scale"], 1),
    **dict.fromkeys(["min_length", "early_stopping", "remove_invalid_values", "token_healing"], 0),
    **dict.fromkeys(["forced_bos_token_id", "forced_eos_token_id", "exponential_decay_length_penalty", "top_h"]),
    **dict.fromkeys(["watermarking_config", "penalty_alpha", "max_time"]),
}
"""Options of `generate` that are not supported, each with the value at which it does nothing."""


def problems_of(options: Mapping[str, Any]) -> Iterator[str]:
    for name, value in options.items():
        if name in HONOURED:
            is_sound, wanted = HONOURED[name]
            if value is not None and not is_sound(value):
                yield f"generation_kwargs: {name} must be {wanted}, not {value!r:.80}."
        elif name not in _WITHOUT_EFFECT and not (name in NEUTRAL and value in (None, NEUTRAL[name])):
            hint = suggestion(str(name), HONOURED) or f" Supported: {', '.join(HONOURED)}."
            yield f"generation_kwargs: {name}={value!r:.80} is not supported.{hint}"


def without_effect(options: Mapping[str, Any]) -> Iterator[str]:
    if names := [name for name in options if name in _WITHOUT_EFFECT]:
        yield f"generation_kwargs: the sampler has no use for {', '.join(names)}."
