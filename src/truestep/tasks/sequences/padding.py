"""What a method checks before it gives up the tree for a collator's padded batches."""

from truestep.config.language_model import LanguageModelArguments
from truestep.errors import InputError


def refuse_settings_of_the_tree(args: LanguageModelArguments, reason: str) -> None:
    """Refuse the settings that padded batches cannot honour. `reason` names what needs those batches."""
    if args.layout not in ("auto", "padded"):
        raise InputError(f"layout={args.layout!r} cannot be used with {reason}, for which rows are padded.")
    if args.max_tokens_per_micro_batch:
        raise InputError(
            f"With {reason}, per_device_train_batch_size sets the micro-batch. Unset max_tokens_per_micro_batch."
        )
