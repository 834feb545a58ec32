"""Refuses tokens and positions for which a model has no embedding."""

from collections.abc import Sequence

from transformers import PreTrainedConfig

from truestep.data.examples import Example
from truestep.errors import InputError


def check_fits(
    examples: Sequence[Example], config: PreTrainedConfig, argument: str, least_vocabulary: int, virtual_tokens: int
) -> None:
    """Check rows against the text config of a model that messages call `argument`."""
    are_relative = getattr(config, "rope_parameters", None) or not getattr(config, "position_biased_input", True)
    positions = 0 if are_relative else getattr(config, "max_position_embeddings", 0)
    positions = positions and positions - virtual_tokens
    vocabulary = max(config.vocab_size, least_vocabulary)
    for example in examples:
        for sequence in example.sequences:
            for token in (sequence.ids.min(), sequence.ids.max()):
                if not 0 <= token < vocabulary:
                    raise InputError(
                        f"{example.origin}: token id {token} is outside the {vocabulary:,} tokens of the "
                        f"{argument}. Use the model's own tokenizer, or resize its embeddings."
                    )
            if positions and 0 < positions < len(sequence):
                raise InputError(
                    f"{example.origin}: {len(sequence):,} tokens do not fit the {positions:,} positions of the "
                    f"{argument}{' after its virtual tokens' * bool(virtual_tokens)}. "
                    f"Set max_length={positions}."
                )
