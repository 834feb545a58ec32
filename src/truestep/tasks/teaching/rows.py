"""Reads the rows of distillation: as text to train on, or as prompts for the student to answer."""

from dataclasses import replace

from truestep.config.distillation import DistillationConfig
from truestep.data.encoding.recipe import TokenRecipe
from truestep.data.formats.catalog import sft_formats
from truestep.data.formats.unanswered import holds_prompts
from truestep.data.sets import ExampleSet, Use
from truestep.errors import InputError, refuse_unsupported
from truestep.randomness import seeded
from truestep.tasks.sequences.prompts import prompt_recipe
from truestep.tasks.sequences.tokenising import Tokenising, rewinder

_OF_ANSWERS = ("completion", "reasoning")


def tokenised(tokenising: Tokenising, args: DistillationConfig, dataset: object, name: str, use: Use) -> ExampleSet:
    """Read the rows as SFT does, unless they are prompts alone or `on_policy` says otherwise."""
    use, of_texts = "eval" if use == "predict" else use, _of_texts(tokenising, args)
    table = tokenising.table(dataset, name, use, of_texts)
    rewind = rewinder(table)
    may_choose = args.on_policy is None and args.dataset_text_field == "text"

    def is_unanswered() -> bool:
        with seeded(0):  # a dataset may draw random numbers as it is read
            found = holds_prompts(table, args._columns, trains_questions=_trains_questions(args))
        rewind()
        return found

    # Looking at a stream beforehand could take rows from the steps, so that is left until SFT's formats have failed.
    is_lazy = table.is_stream and use == "train"
    if not (args.on_policy or (may_choose and not is_lazy and is_unanswered())):
        try:
            examples = tokenising.examples(table, name, use, of_texts)
        except InputError:
            rewind()
            if not (may_choose and is_lazy and is_unanswered()):
                raise
        else:
            reason = f"{table.name} has its own answers, so give its rows a column of that name"
            refuse_unsupported(reason, chat_template_kwargs=args.chat_template_kwargs or None)
            return examples
    return tokenising.examples(table, name, use, _of_prompts(tokenising, args))


def is_of_prompts(examples: ExampleSet | None) -> bool:
    return bool((recipe := getattr(examples, "recipe", None)) and recipe.is_of_prompts)


def _trains_questions(args: DistillationConfig) -> bool:
    """Tell whether the settings train every turn of the dialogues, which then need no answer."""
    return (args.completion_only_loss if args.assistant_only_loss is None else args.assistant_only_loss) is False


def _of_texts(tokenising: Tokenising, args: DistillationConfig) -> TokenRecipe:
    recipe = tokenising.recipe(sft_formats(args.dataset_text_field, args.as_chat))
    return replace(
        recipe,
        truncation=replace(recipe.truncation, splits_text=args.truncation_mode == "keep_start"),
        text_field=args.dataset_text_field,
        completion_only=args.completion_only_loss,
        assistant_only=args.assistant_only_loss,
    )


def _of_prompts(tokenising: Tokenising, args: DistillationConfig) -> TokenRecipe:
    recipe, limit = prompt_recipe(tokenising, args), args._sampled_length
    columns = {role: it for role, it in recipe.columns.items() if role not in _OF_ANSWERS}
    if args.dataset_text_field != "text":
        columns["text"] = args.dataset_text_field
    # A prompt must leave room for a token.
    return replace(recipe, columns=columns, truncation=replace(recipe.truncation, max_length=limit and limit - 1))
