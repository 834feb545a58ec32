"""The settings that cannot be honoured on padded rows, or on rows that are left as they are."""

import logging

from torch import nn

from truestep.config.sft import ABOUT_SPECIAL_TOKENS, SFTConfig
from truestep.data.formats.fields import Fields
from truestep.data.formats.flags import flag_meaning, may_be_about_training
from truestep.errors import InputError, refuse_unsupported
from truestep.tasks.sequences.padding import refuse_settings_of_the_tree
from truestep.versions import is_checkpointing

log = logging.getLogger(__name__)

_AS_A_CACHE = ("PREFIX_TUNING", "CARTRIDGE")


def setting_that_changes_the_loss(args: SFTConfig) -> str | None:
    """Name the setting, if any, under which the loss is not the model's own."""
    return "loss_type" if args._has_user_loss or args.loss_type == "dft" else args.weight_column and "weight_column"


def check_can_pad(args: SFTConfig, reasons: str) -> None:
    refuse_settings_of_the_tree(args, reasons)
    if setting := setting_that_changes_the_loss(args):
        raise InputError(f"{setting} cannot be used with {reasons}, under which the model computes the loss.")


def check_prefix(model: nn.Module, args: SFTConfig) -> None:
    """Refuse checkpointing for a prefix, which reaches the layers as a cache that checkpointing throws away."""
    if any(it.peft_type in _AS_A_CACHE for it in getattr(model, "peft_config", {}).values()):
        if args._checkpoints_activations or is_checkpointing(model):
            raise InputError("gradient_checkpointing cannot be used with prefix tuning. Turn it off.")
        vars(model)["supports_gradient_checkpointing"] = False  # or a step that runs out of memory would turn it on


def check_preparation(args: SFTConfig, format_row: object, *, collates_raw_rows: bool) -> None:
    if given := [name for name in ABOUT_SPECIAL_TOKENS if name in (args.dataset_kwargs or ())]:
        log.info(f"dataset_kwargs: {', '.join(given)} has no effect: BOS and EOS are added only where missing.")
    if args._skips_preparation:
        refuse_unsupported("skip_prepare_dataset leaves rows as they are", formatting_func=format_row)
        log.info("With skip_prepare_dataset, no row is cut to max_length.")
    if collates_raw_rows and args.completion_only_loss:
        raise InputError(
            "completion_only_loss has no effect with skip_prepare_dataset: your collator makes the labels."
        )


def check_for_images(args: SFTConfig, format_row: object, *, has_collator: bool) -> None:
    names = ["packing", "eval_packing", "shuffle_dataset", "columns", "as_chat"]
    given = {name: getattr(args, name) or None for name in names} | {"formatting_func": format_row}
    refuse_unsupported("rows with images reach the collator as they are", **given)
    if has_collator:
        masks = {name: getattr(args, name) or None for name in ("completion_only_loss", "assistant_only_loss")}
        refuse_unsupported("your collator makes the labels of rows with images", **masks)


def warn_of_flags(name: str, row: Fields) -> None:
    """Name the columns that would drop or weight a row without images."""
    for column, value in row.items():
        if isinstance(value, str | int | float) and (
            flag_meaning(column, [value], beside_an_answer=True) is not None
            or may_be_about_training(column, [value], beside_an_answer=True)
        ):
            log.warning(
                f"{name}: {column!r} may say whether or how much to train a row, but every row with images is trained. "
                "Filter the rows first."
            )
