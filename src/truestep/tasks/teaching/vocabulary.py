"""Checks that a teacher's logits stand for the student's tokens, before any weights are loaded."""

import logging
from contextlib import suppress

from transformers import PreTrainedTokenizerBase

from truestep.errors import InputError, first_few
from truestep.models.loading import ModelSource
from truestep.models.parts import tokenizer_of

log = logging.getLogger(__name__)

_REMEDY = (
    "Distillation compares the two models' probabilities token by token, so it needs a teacher with the student's "
    "tokenizer. Or else have this teacher write the answers, and train on those with SFT."
)


def check_vocabulary(student: ModelSource, tokenizer: PreTrainedTokenizerBase | None, teacher: ModelSource) -> None:
    """Refuse a teacher with other tokens. Padding of the embeddings may differ, as may tokens that were added."""
    subject = f"teacher_model {teacher.name!r}" if teacher.name else "teacher_model"
    sizes = [it.config.get_text_config().vocab_size for it in (teacher, student)]
    if tokenizer is None or (theirs := _tokenizer_of(teacher)) is None:
        if sizes[0] != sizes[1]:
            raise InputError(
                f"{subject} has another vocabulary: {sizes[0]:,} tokens, where the student has {sizes[1]:,}, and no "
                f"pair of tokenizers shows that the rest is padding. {_REMEDY}"
            )
        log.info("Only the sizes of the two vocabularies were compared, as one of the models has no tokenizer.")
        return

    tokens = [{number: token for token, number in it.get_vocab().items()} for it in (theirs, tokenizer)]
    differing = sorted({number for number, _ in tokens[0].items() ^ tokens[1].items()})
    added = {*theirs.get_added_vocab().values(), *tokenizer.get_added_vocab().values()}
    if conflicts := [it for it in differing if it not in added or (it in tokens[0] and it in tokens[1])]:
        first = [repr(it[conflicts[0]]) if conflicts[0] in it else "no token" for it in tokens]
        raise InputError(
            f"{subject} has another vocabulary: {len(conflicts):,} of the ids differ. For instance, {conflicts[0]} is "
            f"{first[0]} to the teacher and {first[1]} to the student. {_REMEDY}"
        )
    for owner, own in zip(("teacher", "student"), tokens, strict=True):
        if alone := [repr(own[number]) for number in differing if number in own]:
            log.warning(f"Only the {owner}'s tokenizer has {first_few(alone, ', ')}, which the other cannot predict.")
    if sizes[0] != sizes[1]:
        log.info(
            f"The teacher's head has {sizes[0]:,} rows and the student's {sizes[1]:,}, for the same tokens. "
            f"Both distributions are taken over the first {min(sizes):,}."
        )


def _tokenizer_of(teacher: ModelSource) -> PreTrainedTokenizerBase | None:
    with suppress(*[InputError] * teacher.is_loaded):  # the place that a loaded model came from may be gone
        return tokenizer_of(teacher.tokenizer())
    return None
