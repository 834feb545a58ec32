"""The examples of supervised fine-tuning."""

import logging
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

from truestep.config.roles import ABOUT_TRAINING
from truestep.config.sft import SFTConfig
from truestep.data.encoding.recipe import Truncation
from truestep.data.encoding.response_templates import ResponseTemplates
from truestep.data.formats.catalog import sft_formats
from truestep.data.sets import ExampleSet, Use
from truestep.errors import InputError
from truestep.tasks.sequences.tokenising import Tokenising

log = logging.getLogger(__name__)

FormatRow = Callable[[dict[str, Any]], str]


@dataclass(frozen=True)
class Preparing:
    """What the trainer's arguments and overrides, as opposed to its settings, say about one dataset."""

    format_row: FormatRow | None = None
    keeps_columns: bool = False
    has_collator: bool = False
    templates: ResponseTemplates | None = None
    packs: bool | None = None
    """In place of `packing` and `eval_packing`."""
    is_done: bool = False
    """Whether the rows are the result of the user's own preparation, and so are neither cut nor packed."""


def tokenised_texts(
    tokenising: Tokenising, args: SFTConfig, dataset: object, name: str, use: Use, given: Preparing | None = None
) -> ExampleSet:
    given = given or Preparing()
    format_row, templates = given.format_row, given.templates
    recipe = tokenising.recipe(sft_formats(args.dataset_text_field, args.as_chat))
    if format_row and recipe.columns.keys() - set(ABOUT_TRAINING):
        raise InputError("columns has no effect with formatting_func, which is given the whole row.")
    if format_row and args.dataset_text_field != "text" and use == "train":
        log.info("dataset_text_field has no effect with formatting_func, which is given the whole row.")
    packs = is_packed(args, use) if given.packs is None else given.packs
    # `bfd` only regroups rows, which an evaluation would show in nothing but the order of its predictions.
    packs = packs and not given.is_done and (use == "train" or args.packing_strategy != "bfd")
    if args._skips_preparation or given.is_done or (packs and args.packing_strategy != "bfd"):
        truncation = Truncation(None)
    else:  # a prediction belongs to one row, and packing has its own rule for long ones
        splits = use != "predict" and not args.packing and args.truncation_mode == "keep_start"
        spares_images = recipe.truncation.spares_images and not args.packing
        truncation = replace(recipe.truncation, splits_text=splits and not templates, spares_images=spares_images)
    # Templates are looked for in the whole text, unless a setting asks for a part of it.
    is_whole = bool(templates) and args.completion_only_loss is None and args.assistant_only_loss is None
    recipe = replace(
        recipe,
        truncation=truncation,
        text_field=args.dataset_text_field,
        completion_only=False if is_whole else args.completion_only_loss,
        assistant_only=args.assistant_only_loss,
        templates=templates,
        keeps_columns=given.keeps_columns,
        format_row=format_row,
        shuffle_seed=args._order_seed if args.shuffle_dataset and use == "train" else None,
        packing=(args.max_length, args.packing_strategy) if packs and args.max_length else None,
    )
    return tokenising.examples(dataset, name, use, recipe, given.has_collator)


def is_packed(args: SFTConfig, use: Use) -> bool:
    eval_packs = args.packing if args.eval_packing is None else args.eval_packing
    return {"train": args.packing, "eval": eval_packs, "predict": False}[use]
